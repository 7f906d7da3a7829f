/* A file disk on io_uring. As with aio, only transfers that cannot block start on the reactor. */
#include "bdev/file.h"

#include "util/log.h"

#include <liburing.h>

#define DEPTH 256U
#define BATCH 64U

struct uring_channel {
	struct nvl_bdev_channel base;
	struct io_uring ring;
	bool has_ring;
	unsigned in_kernel;
	struct nvl_list pending;
};

static struct uring_channel *uring_of(struct nvl_bdev_channel *channel)
{
	return nvl_container_of(channel, struct uring_channel, base);
}

static void describe(struct io_uring_sqe *sqe, struct nvl_bdev_io *io)
{
	const struct nvl_file_disk *disk = nvl_file_of(io->channel->bdev);

	io_uring_prep_rw(io->op == NVL_BDEV_READ ? IORING_OP_READ : IORING_OP_WRITE, sqe, disk->fd, io->data,
			 (unsigned)io->len, io->offset);
	io_uring_sqe_set_data(sqe, io);
	/* The kernel has threads of its own for a read that would block. A write must not grow a shrunken
	 * file. */
	if (io->op == NVL_BDEV_WRITE)
		sqe->rw_flags = RWF_NOWAIT | (io->flags & NVL_BDEV_FUA ? RWF_DSYNC : 0);
}

static void submit_pending(struct nvl_task *task)
{
	struct uring_channel *channel = nvl_container_of(task, struct uring_channel, base.task);

	for (; channel->in_kernel < DEPTH && !nvl_list_empty(&channel->pending); channel->in_kernel++)
		describe(io_uring_get_sqe(&channel->ring),
			 nvl_container_of(nvl_list_pop(&channel->pending), struct nvl_bdev_io, link));
	io_uring_submit(&channel->ring);
	nvl_poller_start(channel->base.reactor, &channel->base.poller);
}

static enum nvl_progress poll_completions(struct nvl_poller *poller)
{
	struct uring_channel *channel = nvl_container_of(poller, struct uring_channel, base.poller);
	struct io_uring_cqe *cqes[BATCH];
	unsigned count = io_uring_peek_batch_cqe(&channel->ring, cqes, BATCH);

	for (unsigned i = 0; i < count; i++)
		nvl_file_finish_attempt(io_uring_cqe_get_data(cqes[i]), cqes[i]->res);
	io_uring_cq_advance(&channel->ring, count);
	channel->in_kernel -= count;
	if ((count && !nvl_list_empty(&channel->pending)) || io_uring_sq_ready(&channel->ring))
		nvl_defer(channel->base.reactor, &channel->base.task);
	if (count)
		return NVL_WORKED;
	return channel->in_kernel ? NVL_WAITING : NVL_IDLE;
}

static void uring_submit(struct nvl_bdev_io *io)
{
	struct uring_channel *channel = uring_of(io->channel);
	struct nvl_file_disk *disk = nvl_file_of(io->channel->bdev);
	bool is_done = nvl_file_copy_in_place(io);

	if (is_done)
		return;
	if (io->op > NVL_BDEV_WRITE || !channel->has_ring || (io->op == NVL_BDEV_WRITE && !disk->direct)) {
		nvl_file_give_to_workers(io);
		return;
	}
	nvl_list_append(&channel->pending, &io->link);
	nvl_defer(channel->base.reactor, &channel->base.task);
}

static void uring_open_channel(struct nvl_bdev_channel *base)
{
	struct uring_channel *channel = uring_of(base);
	/* From Linux 5.19 a completion need not interrupt the reactor. */
	int rc = io_uring_queue_init(DEPTH, &channel->ring,
				     IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG);

	if (rc == -EINVAL)
		rc = io_uring_queue_init(DEPTH, &channel->ring, 0);
	if (rc)
		nvl_warn_limited("bdev '%s' gets no io_uring (%s) and uses threads, which is slower; try "
				 "bdev_aio_create",
				 base->bdev->opts.name, strerrordesc_np(-rc));
	channel->has_ring = !rc;
	base->poller.poll = poll_completions;
	base->task.run = submit_pending;
	nvl_list_init(&channel->pending);
}

static void uring_close_channel(struct nvl_bdev_channel *base)
{
	if (uring_of(base)->has_ring)
		io_uring_queue_exit(&uring_of(base)->ring);
}

const struct nvl_param nvl_uring_params[] = { NVL_FILE_PARAMS, NVL_PARAMS_END };

const struct nvl_bdev_driver nvl_uring_driver = {
	.name = "uring",
	.product = "URING bdev",
	.params = nvl_uring_params,
	.size = sizeof(struct nvl_file_disk),
	.channel_size = sizeof(struct uring_channel),
	.open = nvl_file_open,
	.opens_slowly = true,
	.open_channel = uring_open_channel,
	.close_channel = uring_close_channel,
	.close = nvl_file_close,
	.rescan = nvl_file_rescan,
	.submit = uring_submit,
};
