/* A file disk on Linux AIO. Only transfers that cannot block start on the reactor. */
#include "bdev/file.h"

#include "util/log.h"

#include <libaio.h>
#include <sys/uio.h>

#define DEPTH 256
#define BATCH 64
/* The kernel passes a batch to the disk only when io_submit returns. Small batches keep the disk busy. */
#define SUBMIT_BATCH 8
#define RING_MAGIC 0xa10a10a1U

/* The start of the kernel's completion ring, which is mapped at the context's address. */
struct completion_ring {
	unsigned id, size, head, tail, magic, compatible, incompatible, header_size;
	struct io_event events[];
};

struct aio_channel {
	struct nvl_bdev_channel base;
	io_context_t context;
	bool usable;
	unsigned in_kernel;
	struct nvl_list pending;
};

static struct aio_channel *aio_of(struct nvl_bdev_channel *channel)
{
	return nvl_container_of(channel, struct aio_channel, base);
}

static void describe(struct iocb *iocb, struct nvl_bdev_io *io)
{
	int fd = nvl_file_of(io->channel->bdev)->fd;

	if (io->op == NVL_BDEV_READ)
		io_prep_pread(iocb, fd, io->data, io->len, (long long)io->offset);
	else
		io_prep_pwrite(iocb, fd, io->data, io->len, (long long)io->offset);
	iocb->data = io;
	iocb->aio_rw_flags = RWF_NOWAIT | (io->flags & NVL_BDEV_FUA ? RWF_DSYNC : 0);
}

static void submit_batch(struct aio_channel *channel)
{
	struct iocb iocbs[SUBMIT_BATCH], *batch[SUBMIT_BATCH];
	int count = 0;

	for (; count < SUBMIT_BATCH && channel->in_kernel + (unsigned)count < DEPTH &&
	       !nvl_list_empty(&channel->pending);
	     count++) {
		batch[count] = &iocbs[count];
		describe(batch[count],
			 nvl_container_of(nvl_list_pop(&channel->pending), struct nvl_bdev_io, link));
	}
	for (int at = 0; at < count;) {
		int taken = io_submit(channel->context, count - at, batch + at);

		if (taken > 0) {
			channel->in_kernel += (unsigned)taken;
			at += taken;
			continue;
		}
		if (taken == -EOPNOTSUPP) /* this file system cannot promise not to block */
			channel->usable = false;
		nvl_file_give_to_workers(batch[at++]->data);
	}
}

static void submit_pending(struct nvl_task *task)
{
	struct aio_channel *channel = nvl_container_of(task, struct aio_channel, base.task);

	while (!nvl_list_empty(&channel->pending) && channel->in_kernel < DEPTH)
		submit_batch(channel);
	nvl_poller_start(channel->base.reactor, &channel->base.poller);
}

/* Reading the ring here saves a system call in every turn. */
static int reap(struct aio_channel *channel, struct io_event *events)
{
	struct completion_ring *ring = (struct completion_ring *)channel->context;
	unsigned head = ring->head, tail = nvl_load(ring->tail);
	int count = 0;

	if (unlikely(ring->magic != RING_MAGIC || ring->incompatible))
		return io_getevents(channel->context, 0, BATCH, events, &(struct timespec){ 0 });
	for (; count < BATCH && head != tail; head = head + 1 == ring->size ? 0 : head + 1)
		events[count++] = ring->events[head];
	if (count)
		nvl_store(ring->head, head);
	return count;
}

static enum nvl_progress poll_completions(struct nvl_poller *poller)
{
	struct aio_channel *channel = nvl_container_of(poller, struct aio_channel, base.poller);
	struct io_event events[BATCH];
	int count = reap(channel, events);

	if (count <= 0)
		return channel->in_kernel ? NVL_WAITING : NVL_IDLE;
	channel->in_kernel -= (unsigned)count;
	for (int i = 0; i < count; i++)
		nvl_file_finish_attempt(events[i].data, (long)events[i].res);
	if (!nvl_list_empty(&channel->pending))
		nvl_defer(channel->base.reactor, &channel->base.task);
	return NVL_WORKED;
}

static void aio_submit(struct nvl_bdev_io *io)
{
	struct aio_channel *channel = aio_of(io->channel);
	bool is_done = nvl_file_copy_in_place(io);

	if (is_done)
		return;
	if (io->op > NVL_BDEV_WRITE || !channel->usable) {
		nvl_file_give_to_workers(io);
		return;
	}
	nvl_list_append(&channel->pending, &io->link);
	nvl_defer(channel->base.reactor, &channel->base.task);
}

static void aio_open_channel(struct nvl_bdev_channel *base)
{
	struct aio_channel *channel = aio_of(base);

	base->poller.poll = poll_completions;
	base->task.run = submit_pending;
	nvl_list_init(&channel->pending);
	if (!nvl_file_of(base->bdev)->direct)
		return;
	channel->usable = !io_setup(DEPTH, &channel->context);
	if (!channel->usable)
		nvl_warn_limited("bdev '%s' gets no AIO context and uses threads, which is slower; raise "
				 "fs.aio-max-nr",
				 base->bdev->opts.name);
}

static void aio_close_channel(struct nvl_bdev_channel *base)
{
	if (aio_of(base)->context)
		io_destroy(aio_of(base)->context);
}

const struct nvl_param nvl_aio_params[] = {
	NVL_FILE_PARAMS,
	NVL_IGNORED(BOOL, "fallocate", .help = "Discard always works"),
	NVL_IGNORED(BOOL, "nowait", .cli = "--no-wait", .help = "A reactor never waits for the disk"),
	NVL_PARAMS_END,
};

const struct nvl_bdev_driver nvl_aio_driver = {
	.name = "aio",
	.product = "AIO disk",
	.params = nvl_aio_params,
	.size = sizeof(struct nvl_file_disk),
	.channel_size = sizeof(struct aio_channel),
	.open = nvl_file_open,
	.opens_slowly = true,
	.open_channel = aio_open_channel,
	.close_channel = aio_close_channel,
	.close = nvl_file_close,
	.rescan = nvl_file_rescan,
	.submit = aio_submit,
};
