#include "bdev/emulate.h"

#include <stdlib.h>

#define ZEROS_SIZE NVL_BDEV_BLOCK_MAX

struct nvl_emulation {
	struct nvl_bdev_io step;
	struct nvl_bdev_io *original;
	uint64_t bytes_begun;
	struct nvl_buf *zeros; /* NULL unless zeroing is done by writing */
	bool needs_flush;
	struct nvl_emulation *next_free;
};

static bool must_emulate_fua(const struct nvl_bdev_io *io)
{
	return io->flags & NVL_BDEV_FUA && io->channel->bdev->lacks & NVL_BDEV_LACKS_FUA;
}

static bool must_emulate_zeroing(const struct nvl_bdev_io *io)
{
	return io->op == NVL_BDEV_ZERO && io->channel->bdev->lacks & NVL_BDEV_LACKS_ZERO;
}

/* A channel's zeroings share one buffer, because no budget counts it and hosts can have many at a time. */
static struct nvl_buf *hold_zeros(struct nvl_bdev_channel *channel, uint64_t len)
{
	if (channel->zeros) {
		nvl_buf_hold(channel->zeros);
	} else {
		channel->zeros = nvl_buf_get(&channel->reactor->pool, ZEROS_SIZE);
		channel->zeros_len = 0;
	}
	if (channel->zeros && channel->zeros_len < NVL_MIN(len, ZEROS_SIZE)) {
		uint32_t filled = channel->zeros_len;

		channel->zeros_len = (uint32_t)NVL_MIN(len, ZEROS_SIZE);
		memset(channel->zeros->data + filled, 0, channel->zeros_len - filled);
	}
	return channel->zeros;
}

static void end(struct nvl_emulation *emulation, uint16_t status)
{
	struct nvl_bdev_io *original = emulation->original;
	struct nvl_bdev_channel *channel = original->channel;

	if (emulation->zeros && emulation->zeros->holders == 1)
		channel->zeros = NULL;
	if (emulation->zeros)
		nvl_buf_put(&channel->reactor->pool, emulation->zeros);
	emulation->next_free = channel->free_emulations;
	channel->free_emulations = emulation;
	nvl_bdev_complete(original, status);
}

static void begin_step(struct nvl_emulation *emulation);

static void deliver_next_step(struct nvl_msg *msg)
{
	begin_step(nvl_container_of(msg, struct nvl_emulation, step.msg));
}

/* The next step follows by message, so that a long series does not hold up the reactor's other work. */
static void step_done(struct nvl_bdev_io *step)
{
	struct nvl_emulation *emulation = nvl_container_of(step, struct nvl_emulation, step);
	bool has_more = emulation->bytes_begun < emulation->original->len || emulation->needs_flush;

	emulation->original->cancel = NULL; /* only the first step can be cancelled without any effect */
	if (has_more && !step->status)
		nvl_post(step->channel->reactor, &step->msg, deliver_next_step);
	else
		end(emulation, step->status);
}

/* Makes the step cover the rest of the original I/O, or as much of it as the buffer of zeros does. */
static void take_next_bytes(struct nvl_emulation *emulation)
{
	const struct nvl_bdev_io *original = emulation->original;
	uint32_t block_size = original->channel->bdev->block_size;
	struct nvl_bdev_io *step = &emulation->step;

	step->op = original->op;
	step->flags |= must_emulate_fua(original) ? original->flags & ~NVL_BDEV_FUA : original->flags;
	step->offset = original->offset + emulation->bytes_begun;
	step->len = original->len - emulation->bytes_begun;
	step->data = original->data;
	step->expected = original->expected;
	if (emulation->zeros) {
		step->op = NVL_BDEV_WRITE;
		step->flags &= (uint8_t)~NVL_BDEV_DEALLOCATE;
		step->len = NVL_MIN(step->len, ZEROS_SIZE - ZEROS_SIZE % block_size);
		step->data = emulation->zeros->data;
	}
	emulation->bytes_begun += step->len;
}

static void begin_step(struct nvl_emulation *emulation)
{
	const struct nvl_bdev_io *original = emulation->original;
	struct nvl_bdev_channel *channel = original->channel;

	emulation->step =
		(struct nvl_bdev_io){ .op = NVL_BDEV_FLUSH,
				      .flags = NVL_BDEV_STEP | (original->flags & NVL_BDEV_MUST_RUN),
				      .done = step_done,
				      .channel = channel,
				      .is_orphan = original->is_orphan,
				      .origin = original->origin };
	if (emulation->bytes_begun < original->len)
		take_next_bytes(emulation);
	else
		emulation->needs_flush = false;
	channel->bdev->driver->submit(&emulation->step);
}

static struct nvl_emulation *allocate(struct nvl_bdev_channel *channel)
{
	struct nvl_emulation *emulation = channel->free_emulations;

	if (!emulation)
		return malloc(sizeof(*emulation));
	channel->free_emulations = emulation->next_free;
	return emulation;
}

static void emulate(struct nvl_bdev_io *io)
{
	struct nvl_bdev_channel *channel = io->channel;
	struct nvl_emulation *emulation = io->len ? allocate(channel) : NULL;

	if (!emulation) {
		nvl_bdev_complete(io, io->len ? NVL_SC_INTERNAL : NVL_SC_SUCCESS);
		return;
	}
	*emulation =
		(struct nvl_emulation){ .original = io,
					.needs_flush = must_emulate_fua(io) && channel->bdev->has_cache };
	if (must_emulate_zeroing(io)) {
		emulation->zeros = hold_zeros(channel, io->len);
		if (!emulation->zeros) {
			end(emulation, NVL_SC_INTERNAL);
			return;
		}
	}
	nvl_bdev_delegate(io, &emulation->step);
	begin_step(emulation);
}

void nvl_emulate_transfer(struct nvl_bdev_io *io)
{
	if (unlikely(io->flags & NVL_BDEV_FUA))
		emulate(io);
	else
		io->channel->bdev->driver->submit(io);
}

/* Without a cache there is nothing to flush, and unmapping is only advice. */
static bool needs_no_work(const struct nvl_bdev_io *io)
{
	const struct nvl_bdev *bdev = io->channel->bdev;

	if (io->op == NVL_BDEV_FLUSH)
		return !bdev->has_cache;
	return io->op == NVL_BDEV_UNMAP && bdev->lacks & NVL_BDEV_LACKS_UNMAP;
}

void nvl_bdev_start_without_data(struct nvl_bdev_io *io)
{
	if (needs_no_work(io))
		nvl_bdev_complete(io, NVL_SC_SUCCESS);
	else if (must_emulate_zeroing(io) || (io->op == NVL_BDEV_ZERO && must_emulate_fua(io)))
		emulate(io);
	else
		io->channel->bdev->driver->submit(io);
}

void nvl_emulate_close_channel(struct nvl_bdev_channel *channel)
{
	while (channel->free_emulations)
		free(allocate(channel));
}
