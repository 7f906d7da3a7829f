/* A file disk's reads and writes, on their way from a reactor to the kernel and back.
 *
 * No call that starts file I/O is safe on a reactor, not even with RWF_NOWAIT. io_submit waits for a frozen
 * file system to thaw. File systems do not pass the flag to the block layer, so both AIO and io_uring wait
 * for a free request of a slow disk. The I/O controllers of cgroups ignore it, and tmpfs waits for its inode
 * lock.
 *
 * So at the end of a turn the reactor hands each disk's new transfers, as a batch, to a submitter: a thread
 * on the reactor's own core. The work stays in that core's cache and scales with the number of reactors. If
 * the submitter sleeps, the kernel gives the core back to the reactor, which wakes another for the other
 * disks.
 *
 * The completions come straight to the reactor, through AIO's ring. io_uring cannot do that, because it
 * finishes a request on the thread that submitted it, and that thread may be asleep in another disk. */
#include "bdev/file_engine.h"

#include "util/clock.h"

#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

#define CHANNEL_DEPTH 256U
#define BATCH_MAX 64U
/* The replies to a batch of copies wait for its end. */
#define COPY_BYTES_MAX (512 * KIB)
/* The kernel passes transfers to the disk only when io_submit returns. Few at a time keep the disk busy. */
#define SUBMIT_MAX 8U
#define IS_IN_KERNEL LONG_MIN

/* The submitter uses nothing of an I/O but what is copied here, because the reactor may complete the I/O
 * before the batch is back. */
struct batch {
	struct nvl_list link;
	struct nvl_msg msg;
	struct nvl_file_channel *channel;
	enum nvl_bdev_op op;
	unsigned count;
	long results[BATCH_MAX];
	struct iocb iocbs[BATCH_MAX];
};

static bool uses_aio(const struct nvl_file_channel *channel)
{
	return nvl_file_of(channel->base.bdev)->access == NVL_FILE_BY_AIO;
}

/* Writing past the end of a file that has shrunk would grow it, and hide the loss behind zeros. */
static int64_t end_for(const struct batch *batch, const struct nvl_file_disk *disk)
{
	return batch->op == NVL_BDEV_WRITE && !disk->is_device ? nvl_file_size(disk) : INT64_MAX;
}

static bool ends_within(const struct iocb *iocb, int64_t end)
{
	return iocb->u.c.offset + (int64_t)iocb->u.c.nbytes <= end;
}

static void copy_batch(struct batch *batch, const struct nvl_file_disk *disk)
{
	int64_t end = end_for(batch, disk);

	for (unsigned i = 0; i < batch->count; i++) {
		const struct iocb *iocb = &batch->iocbs[i];
		struct iovec data = { iocb->u.c.buf, iocb->u.c.nbytes };
		ssize_t done;

		if (!ends_within(iocb, end))
			done = 0;
		else if (batch->op == NVL_BDEV_WRITE)
			done = pwrite(disk->fd, data.iov_base, data.iov_len, iocb->u.c.offset);
		else if (iocb->aio_rw_flags)
			done = preadv2(disk->fd, &data, 1, iocb->u.c.offset, RWF_NOWAIT);
		else
			done = pread(disk->fd, data.iov_base, data.iov_len, iocb->u.c.offset);
		batch->results[i] = done < 0 ? -errno : done;
	}
}

/* Submits some transfers from `first` on, or marks that one for the workers. Returns how many it has dealt
 * with. */
static unsigned submit_some(struct batch *batch, unsigned first, const struct nvl_file_disk *disk)
{
	unsigned most = NVL_MIN(batch->count - first, SUBMIT_MAX), count = 0;
	int64_t end = end_for(batch, disk);
	struct iocb *iocbs[SUBMIT_MAX];

	for (; count < most && ends_within(&batch->iocbs[first + count], end); count++)
		iocbs[count] = &batch->iocbs[first + count];

	int taken = count ? io_submit(batch->channel->queue->aio.context, count, iocbs) : 0;

	if (taken <= 0) {
		batch->results[first] = taken == -EOPNOTSUPP ? taken : -EAGAIN;
		return 1;
	}
	for (int i = 0; i < taken; i++)
		batch->results[first + (unsigned)i] = IS_IN_KERNEL;
	return (unsigned)taken;
}

static void take_back(struct nvl_msg *msg);

static void run_on_submitter(struct nvl_list *job)
{
	struct batch *batch = nvl_container_of(job, struct batch, link);
	const struct nvl_file_disk *disk = nvl_file_of(batch->channel->base.bdev);

	if (disk->access == NVL_FILE_BY_AIO) {
		for (unsigned at = 0; at < batch->count;)
			at += submit_some(batch, at, disk);
	} else {
		copy_batch(batch, disk);
	}
	nvl_post(batch->channel->base.reactor, &batch->msg, take_back);
}

static void resume(struct nvl_file_channel *channel)
{
	for (unsigned op = 0; op < NVL_COUNT(channel->way); op++)
		if (!nvl_list_empty(&channel->way[op].pending) && !channel->way[op].has_batch_out)
			nvl_defer(channel->base.reactor, &channel->base.task);
}

/* A worker repeats a transfer that would have blocked, fell short or failed, and finds out why. A failed FUA
 * write is not repeated: the kernel reports a failed flush only once. */
static void finish(struct nvl_bdev_io *io, long result)
{
	struct nvl_file_channel *channel = nvl_file_channel_of(io->channel);

	if (uses_aio(channel)) {
		channel->in_kernel--;
		channel->queue->in_kernel--;
		resume(channel);
	}
	if (likely(result == (long)io->len)) {
		nvl_bdev_complete(io, NVL_SC_SUCCESS);
		return;
	}
	if (result == -EOPNOTSUPP)
		channel->way[io->op].uses_nowait = false;
	if (result < 0 && result != -EAGAIN && result != -EOPNOTSUPP && io->flags & NVL_BDEV_FUA)
		nvl_file_fail_durable_write(io, (int)-result);
	else
		nvl_file_give_to_workers(io);
}

static void take_back(struct nvl_msg *msg)
{
	struct batch *batch = nvl_container_of(msg, struct batch, msg);
	struct nvl_file_channel *channel = batch->channel;
	struct nvl_file_way *way = &channel->way[batch->op];

	for (unsigned i = 0; i < batch->count; i++)
		if (batch->results[i] != IS_IN_KERNEL)
			finish(batch->iocbs[i].data, batch->results[i]);
	channel->queue->batches_out--;
	nvl_list_append(&channel->queue->free_batches, &batch->link);
	if (!nvl_list_empty(&way->pending))
		nvl_defer(channel->base.reactor, &channel->base.task);
	nvl_store(way->has_batch_out, false); /* from here on the channel may be closed */
}

/* A channel takes no more of the context than it leaves to the others, so stuck disks hardly ever fill it. */
static unsigned room_of(const struct nvl_file_channel *channel)
{
	if (!uses_aio(channel))
		return BATCH_MAX;

	unsigned without_others =
		nvl_load(channel->queue->aio.depth) - (channel->queue->in_kernel - channel->in_kernel);
	unsigned share = NVL_MIN((without_others + 1) / 2, CHANNEL_DEPTH);

	return NVL_MIN(share - NVL_MIN(share, channel->in_kernel), BATCH_MAX);
}

static void fill(struct batch *batch, struct nvl_file_way *way, unsigned room)
{
	int fd = nvl_file_of(batch->channel->base.bdev)->fd;
	uint64_t bytes = 0, bytes_max = uses_aio(batch->channel) ? UINT64_MAX : COPY_BYTES_MAX;

	for (batch->count = 0; batch->count < room && bytes < bytes_max && !nvl_list_empty(&way->pending);) {
		struct nvl_bdev_io *io =
			nvl_container_of(nvl_list_pop(&way->pending), struct nvl_bdev_io, link);
		struct iocb *iocb = &batch->iocbs[batch->count++];

		if (io->op == NVL_BDEV_READ)
			io_prep_pread(iocb, fd, io->data, io->len, (long long)io->offset);
		else
			io_prep_pwrite(iocb, fd, io->data, io->len, (long long)io->offset);
		iocb->data = io;
		iocb->aio_rw_flags =
			(way->uses_nowait ? RWF_NOWAIT : 0) | (io->flags & NVL_BDEV_FUA ? RWF_DSYNC : 0);
		bytes += io->len;
	}
}

static struct batch *new_batch(struct nvl_file_queue *queue)
{
	struct batch *batch = nvl_list_at(&queue->free_batches, queue->free_batches.prev, struct batch, link);

	if (!batch)
		return calloc(1, sizeof(*batch));
	nvl_list_remove(&batch->link);
	return batch;
}

static void hand_over(struct nvl_file_channel *channel, enum nvl_bdev_op op)
{
	struct nvl_file_queue *queue = channel->queue;
	struct nvl_file_way *way = &channel->way[op];
	unsigned room = room_of(channel);

	/* The return of the batch, or a completion, resumes the channel. */
	if (nvl_list_empty(&way->pending) || way->has_batch_out || (!room && channel->in_kernel))
		return;

	struct batch *batch = room ? new_batch(queue) : NULL;

	if (!batch) {
		nvl_list_drain(io, &way->pending, struct nvl_bdev_io, link)
			nvl_file_give_to_workers(io);
		return;
	}
	batch->channel = channel;
	batch->op = op;
	fill(batch, way, room);
	if (uses_aio(channel)) {
		channel->in_kernel += batch->count;
		queue->in_kernel += batch->count;
	}
	nvl_store(way->has_batch_out, true);
	queue->batches_out++;
	nvl_workers_enqueue(&queue->submitters, &batch->link);
	nvl_poller_start(queue->reactor, &queue->poller);
}

/* Reads and writes take turns at going first, so that neither can keep all of the channel's room. */
static void hand_over_both(struct nvl_task *task)
{
	struct nvl_file_channel *channel = nvl_container_of(task, struct nvl_file_channel, base.task);

	channel->writes_go_first = !channel->writes_go_first;
	hand_over(channel, channel->writes_go_first ? NVL_BDEV_WRITE : NVL_BDEV_READ);
	hand_over(channel, channel->writes_go_first ? NVL_BDEV_READ : NVL_BDEV_WRITE);
}

/* The submitters need the reactor's core. It gives way when one has been woken and has not begun, and when
 * it would otherwise spin while one may have been preempted. Giving way is no sleep: the reactor goes on at
 * once if no other thread is ready to run. */
static void let_submitters_run(struct nvl_file_queue *queue)
{
	bool is_spinning = queue->reactor->pace.last_work < queue->polled_at;

	nvl_workers_nudge(&queue->submitters);
	if (nvl_load(queue->submitters.queued) || (is_spinning && !nvl_load(queue->reactor->mailbox.newest)))
		sched_yield();
}

static enum nvl_progress poll_queue(struct nvl_poller *poller)
{
	struct nvl_file_queue *queue = nvl_container_of(poller, struct nvl_file_queue, poller);
	struct io_event events[BATCH_MAX];

	if (queue->batches_out)
		let_submitters_run(queue);
	queue->polled_at = queue->reactor->now;

	unsigned count = queue->in_kernel ? nvl_aio_reap(&queue->aio, events, BATCH_MAX) : 0;

	for (unsigned i = 0; i < count; i++)
		finish(events[i].data, (long)events[i].res);
	if (count)
		return NVL_WORKED;
	return queue->in_kernel || queue->batches_out ? NVL_WAITING : NVL_IDLE;
}

static bool goes_to_submitter(const struct nvl_file_channel *channel, const struct nvl_bdev_io *io)
{
	if (io->op > NVL_BDEV_WRITE)
		return false;
	switch (nvl_file_of(channel->base.bdev)->access) {
	case NVL_FILE_BY_AIO:
		return true;
	case NVL_FILE_BY_COPYING:
		return !(io->flags & NVL_BDEV_FUA);
	default: /* with the flag, a read that the page cache cannot serve comes back at once */
		return io->op == NVL_BDEV_READ && channel->way[NVL_BDEV_READ].uses_nowait;
	}
}

void nvl_file_submit(struct nvl_bdev_io *io)
{
	struct nvl_file_channel *channel = nvl_file_channel_of(io->channel);

	if (!goes_to_submitter(channel, io)) {
		nvl_file_give_to_workers(io);
		return;
	}
	nvl_list_append(&channel->way[io->op].pending, &io->link);
	nvl_defer(channel->base.reactor, &channel->base.task);
}

void nvl_file_open_channel(struct nvl_bdev_channel *base)
{
	struct nvl_file_channel *channel = nvl_file_channel_of(base);
	const struct nvl_file_disk *disk = nvl_file_of(base->bdev);

	channel->queue = disk->engine->queue[base->reactor->index];
	base->task.run = hand_over_both;
	for (unsigned op = 0; op < NVL_COUNT(channel->way); op++) {
		nvl_list_init(&channel->way[op].pending);
		channel->way[op].uses_nowait = disk->uses_nowait[op];
	}
}

/* All I/O has ended, but the last batch can come back after the completions of its transfers. */
void nvl_file_close_channel(struct nvl_bdev_channel *base)
{
	struct nvl_file_channel *channel = nvl_file_channel_of(base);

	for (unsigned op = 0; op < NVL_COUNT(channel->way); op++)
		while (!nvl_wait_until(!nvl_load(channel->way[op].has_batch_out), SEC))
			continue;
}

int nvl_file_queue_open(struct nvl_reactor *reactor, struct nvl_file_queue **out)
{
	struct nvl_file_queue *queue = *out = nvl_alloc_lines(sizeof(*queue));

	if (!queue)
		return -ENOMEM;
	queue->reactor = reactor;
	queue->poller.poll = poll_queue;
	nvl_list_init(&queue->free_batches);
	/* A channel has one batch of reads and one of writes out at most, which bounds the threads. */
	nvl_workers_init(&queue->submitters, "nvl-submit", UINT_MAX, run_on_submitter);
	queue->submitters.cpus = &reactor->core.cpus;
	queue->submitters.wakes_one = true;
	return nvl_workers_keep_one(&queue->submitters);
}

void nvl_file_queue_close(struct nvl_file_queue *queue)
{
	nvl_workers_stop(&queue->submitters);
	nvl_aio_close(&queue->aio);
	nvl_list_drain(batch, &queue->free_batches, struct batch, link)
		free(batch);
	free(queue);
}
