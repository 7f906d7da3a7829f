#include "bdev/stack.h"

#include <stdlib.h>

int nvl_stack_open(struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	const struct nvl_bdev *lower = nvl_bdev_lower(bdev, 0);
	char text[NVL_UUID_TEXT_SIZE];

	bdev->blocks = lower->blocks;
	bdev->block_size = lower->block_size;
	bdev->physical_block_size = lower->physical_block_size;
	bdev->atomic_write_size = lower->atomic_write_size;
	bdev->discard_granularity = lower->discard_granularity;
	bdev->alignment = lower->alignment;
	bdev->read_only = lower->read_only;
	bdev->unmapped_reads_zero = lower->unmapped_reads_zero;
	bdev->node = lower->node;
	/* A writable stacked disk gets every flush, whether or not the disk below has a cache. */
	bdev->has_cache = !lower->read_only;
	/* Hosts store the UUID, so the text that it is derived from must never change. */
	if (nvl_uuid_is_null(&bdev->uuid))
		nvl_uuid_derive(&bdev->uuid, "nvlane %s on %s", bdev->driver->name,
				nvl_uuid_format(&lower->uuid, text));
	return 0;
}

void nvl_stack_close_channel(struct nvl_bdev_channel *base)
{
	struct nvl_stack_channel *channel = nvl_container_of(base, struct nvl_stack_channel, base);

	for (struct nvl_stack_io *io; (io = channel->free);) {
		channel->free = io->next_free;
		free(io);
	}
}

static struct nvl_stack_channel *channel_of(const struct nvl_bdev_io *upper)
{
	return nvl_container_of(upper->channel, struct nvl_stack_channel, base);
}

void nvl_stack_end(struct nvl_stack_io *io, uint16_t status)
{
	struct nvl_bdev_io *upper = io->upper;

	upper->cancel = NULL;
	io->next_free = channel_of(upper)->free;
	channel_of(upper)->free = io;
	nvl_bdev_complete(upper, status);
}

static void lower_done(struct nvl_bdev_io *lower)
{
	nvl_stack_end(nvl_container_of(lower, struct nvl_stack_io, lower), lower->status);
}

struct nvl_stack_io *nvl_stack_begin(struct nvl_bdev_io *upper)
{
	struct nvl_stack_channel *channel = channel_of(upper);
	struct nvl_stack_io *io = channel->free ? channel->free : calloc(1, sizeof(*io));

	if (!io) {
		nvl_bdev_complete(upper, NVL_SC_INTERNAL);
		return NULL;
	}
	channel->free = io->next_free;
	io->upper = upper;
	io->lower = (struct nvl_bdev_io){ .op = upper->op,
					  .flags = upper->flags & (uint8_t)~NVL_BDEV_STEP,
					  .offset = upper->offset,
					  .len = upper->len,
					  .data = upper->data,
					  .expected = upper->expected,
					  .is_orphan = upper->is_orphan,
					  .origin = upper->origin,
					  .done = lower_done };
	nvl_bdev_delegate(upper, &io->lower);
	return io;
}

void nvl_stack_pass_down(struct nvl_stack_io *io)
{
	const struct nvl_bdev_channel *channel = io->upper->channel;
	const struct nvl_bdev *lower = nvl_bdev_lower(channel->bdev, 0);

	nvl_bdev_submit(lower->channel[channel->reactor->index], &io->lower);
}

static void delay_over(struct nvl_timer *timer)
{
	nvl_stack_pass_down(nvl_container_of(timer, struct nvl_stack_io, timer));
}

void nvl_stack_pass_down_after(struct nvl_stack_io *io, uint64_t delay)
{
	io->timer.fire = delay_over;
	if (delay)
		nvl_after(io->upper->channel->reactor, &io->timer, delay);
	else
		nvl_stack_pass_down(io);
}
