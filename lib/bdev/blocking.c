#include "bdev/blocking.h"

#include "env/memory.h"
#include "util/clock.h"

#include <stdlib.h>

/* One I/O, which runs on the first reactor. It is on the heap, because it may outlast the call. */
struct transfer {
	struct nvl_bdev_io io;
	struct nvl_range range;
	struct nvl_msg start;
	struct nvl_bdev *bdev;
	bool has_ended, is_orphan;
	bool is_abandoned; /* the caller has returned, so the reactor frees the transfer when it ends */
};

/* What the caller learns from the reactor when it stops waiting. */
struct outcome {
	struct transfer *transfer;
	bool has_timed_out, is_abandoned;
};

static const char *const op_names[NVL_BDEV_OPS] = { [NVL_BDEV_READ] = "read",
						    [NVL_BDEV_WRITE] = "write",
						    [NVL_BDEV_UNMAP] = "discard",
						    [NVL_BDEV_ZERO] = "zeroing",
						    [NVL_BDEV_FLUSH] = "flush" };

static void free_transfer(struct transfer *transfer)
{
	if (transfer->io.data)
		nvl_dma_free(transfer->io.data, transfer->io.len);
	free(transfer);
}

static void note_end(struct nvl_bdev_io *io)
{
	struct transfer *transfer = nvl_container_of(io, struct transfer, io);

	if (nvl_range_is_active(&transfer->range))
		nvl_range_end(&transfer->range);
	if (transfer->is_abandoned)
		free_transfer(transfer);
	else
		nvl_store(transfer->has_ended, true);
}

static void submit(struct nvl_range *range)
{
	struct transfer *transfer = nvl_container_of(range, struct transfer, range);

	nvl_bdev_submit(transfer->bdev->channel[0], &transfer->io);
}

static void start(struct nvl_msg *msg)
{
	struct transfer *transfer = nvl_container_of(msg, struct transfer, start);
	struct nvl_bdev *bdev = transfer->bdev;

	if (transfer->io.op != NVL_BDEV_READ && transfer->io.op != NVL_BDEV_FLUSH)
		nvl_range_lock(bdev->ranges, bdev->channel[0]->reactor, &transfer->range, transfer->io.offset,
			       transfer->io.len, NULL, submit);
	else
		submit(&transfer->range);
}

static void cancel(struct transfer *transfer)
{
	bool waited_for_lock = nvl_range_cancel(&transfer->range);

	nvl_store(transfer->is_orphan, true);
	if (waited_for_lock) {
		nvl_range_end(&transfer->range);
		nvl_store(transfer->has_ended, true);
	} else {
		nvl_bdev_cancel(&transfer->io);
	}
}

/* The transfer's own reactor decides who frees it, so that the decision cannot race with its end. */
static void stop_waiting(struct nvl_reactor *reactor, void *arg)
{
	struct outcome *outcome = arg;
	struct transfer *transfer = outcome->transfer;

	if (reactor->index || transfer->has_ended)
		return;
	cancel(transfer);
	outcome->has_timed_out = true;
	outcome->is_abandoned = transfer->is_abandoned = !transfer->has_ended;
}

static struct transfer *new_transfer(struct nvl_bdev *bdev, const struct nvl_bdev_io *wanted)
{
	struct transfer *transfer = calloc(1, sizeof(*transfer));

	if (!transfer)
		return NULL;
	transfer->bdev = bdev;
	transfer->io = *wanted;
	transfer->io.done = note_end;
	transfer->io.is_orphan = &transfer->is_orphan;
	transfer->io.data = wanted->data ? nvl_dma_alloc(wanted->len, bdev->channel[0]->reactor->node) : NULL;
	if (wanted->data && !transfer->io.data) {
		free(transfer);
		return NULL;
	}
	return transfer;
}

static int report(const struct nvl_bdev *bdev, const struct nvl_bdev_io *io, bool has_timed_out,
		  struct nvl_error *err)
{
	if (has_timed_out)
		return nvl_fail(err, ETIMEDOUT, "bdev '%s' did not answer a %s in time", bdev->opts.name,
				op_names[io->op]);
	if (io->status == NVL_BDEV_TAKEN)
		return nvl_fail(err, EREMOTE, "bdev '%s' has been taken over by its own machine",
				bdev->opts.name);
	if (io->status && io->op == NVL_BDEV_FLUSH)
		return nvl_fail(err, EIO, "bdev '%s': a flush failed with status %#x", bdev->opts.name,
				io->status & NVL_SC_MASK);
	if (io->status)
		return nvl_fail(err, EIO, "bdev '%s': a %s at byte %" PRIu64 " failed with status %#x",
				bdev->opts.name, op_names[io->op], io->offset, io->status & NVL_SC_MASK);
	return 0;
}

/* Runs one I/O, with at most NVL_BUF_MAX bytes of data. `wanted.data` is the caller's memory. */
static int run(struct nvl_bdev *bdev, struct nvl_bdev_io wanted, uint64_t deadline, struct nvl_error *err)
{
	nvl_assert_may_block();
	if (!bdev->reactors->count)
		return nvl_fail(err, ENODEV, "bdev '%s' is only a stand-in, and takes no I/O",
				bdev->opts.name);

	struct transfer *transfer = new_transfer(bdev, &wanted);
	struct outcome outcome = { .transfer = transfer };
	uint64_t now = nvl_clock_now();

	if (!transfer)
		return nvl_fail_no_memory(err);
	if (wanted.op == NVL_BDEV_WRITE)
		memcpy(transfer->io.data, wanted.data, wanted.len);
	nvl_post(bdev->channel[0]->reactor, &transfer->start, start);
	nvl_wait_until(nvl_load(transfer->has_ended), deadline - NVL_MIN(now, deadline));
	/* This also lets the turn that completed the I/O end, so the disk no longer counts it as in flight.
	 */
	nvl_reactors_call(bdev->reactors, stop_waiting, &outcome);

	int rc = report(bdev, outcome.has_timed_out ? &wanted : &transfer->io, outcome.has_timed_out, err);

	if (!rc && wanted.op == NVL_BDEV_READ)
		memcpy(wanted.data, transfer->io.data, wanted.len);
	if (!outcome.is_abandoned)
		free_transfer(transfer);
	return rc; /* NOLINT(clang-analyzer-unix.Malloc): the reactor frees an abandoned transfer */
}

static int check(const struct nvl_bdev *bdev, const struct nvl_bdev_io *io, struct nvl_error *err)
{
	uint64_t size = nvl_load(bdev->blocks) * bdev->block_size;
	bool is_aligned = io->offset % bdev->block_size == 0 && io->len % bdev->block_size == 0;

	if (!is_aligned || io->offset > size || io->len > size - io->offset)
		return nvl_fail(err, EINVAL,
				"bdev '%s': %" PRIu64 " bytes at byte %" PRIu64
				" are not whole blocks within the disk",
				bdev->opts.name, io->len, io->offset);
	if (io->op != NVL_BDEV_READ && bdev->read_only)
		return nvl_fail(err, EROFS, "bdev '%s' is read-only", bdev->opts.name);
	return 0;
}

static uint64_t deadline_after(uint64_t timeout)
{
	uint64_t now = nvl_clock_now();

	return now + NVL_MIN(timeout, (uint64_t)INT64_MAX - now);
}

static int run_in_pieces(struct nvl_bdev *bdev, const struct nvl_bdev_io *whole, uint64_t timeout,
			 struct nvl_error *err)
{
	uint64_t deadline = deadline_after(timeout), piece_max = NVL_BUF_MAX - NVL_BUF_MAX % bdev->block_size;
	int rc = check(bdev, whole, err);

	for (uint64_t at = 0; !rc && at < whole->len; at += piece_max) {
		struct nvl_bdev_io piece = { .op = whole->op,
					     .offset = whole->offset + at,
					     .len = NVL_MIN(whole->len - at, piece_max),
					     .data = whole->data + at };

		rc = run(bdev, piece, deadline, err);
	}
	return rc;
}

int nvl_bdev_read(struct nvl_bdev *bdev, uint64_t offset, void *data, uint64_t len, uint64_t timeout,
		  struct nvl_error *err)
{
	struct nvl_bdev_io whole = { .op = NVL_BDEV_READ, .offset = offset, .len = len, .data = data };

	return run_in_pieces(bdev, &whole, timeout, err);
}

int nvl_bdev_write(struct nvl_bdev *bdev, uint64_t offset, const void *data, uint64_t len, uint64_t timeout,
		   struct nvl_error *err)
{
	struct nvl_bdev_io whole = {
		.op = NVL_BDEV_WRITE, .offset = offset, .len = len, .data = (void *)data
	};

	return run_in_pieces(bdev, &whole, timeout, err);
}

int nvl_bdev_clear(struct nvl_bdev *bdev, enum nvl_bdev_op op, uint64_t offset, uint64_t len,
		   uint64_t timeout, struct nvl_error *err)
{
	struct nvl_bdev_io io = { .op = op, .offset = offset, .len = len };

	return check(bdev, &io, err) ?: run(bdev, io, deadline_after(timeout), err);
}

int nvl_bdev_flush(struct nvl_bdev *bdev, uint64_t timeout, struct nvl_error *err)
{
	return run(bdev, (struct nvl_bdev_io){ .op = NVL_BDEV_FLUSH }, deadline_after(timeout), err);
}
