/* Reads and writes of a layer's bytes where the map has them, on the caller's reactor. */
#include "lvol/store.h"

#include <stdlib.h>

#define FREE_PARTS_MAX 1024U

/* One I/O to the store's disk or to an external parent. */
struct lv_part {
	struct nvl_bdev_io io;
	struct lv_channel *channel;
	union {
		struct nvl_bdev_io *upper;
		struct lv_transfer *transfer;
		struct lv_part *next_free;
	};
	unsigned phase;
	struct lv_external *external;
	struct nvl_buf *bounce; /* if `data` is not aligned as the disk asks */
	uint8_t *data;
};

static inline struct lv_part *get_part(struct lv_channel *channel)
{
	struct lv_part *part = channel->free_parts;

	if (likely(part)) {
		channel->free_parts = part->next_free;
		channel->free_count--;
		return part;
	}
	part = calloc(1, sizeof(*part));
	if (part)
		part->channel = channel;
	return part;
}

static inline void put_part(struct lv_channel *channel, struct lv_part *part)
{
	if (unlikely(channel->free_count == FREE_PARTS_MAX)) {
		free(part);
		return;
	}
	part->next_free = channel->free_parts;
	channel->free_parts = part;
	channel->free_count++;
}

void nvl_lv_free_parts(struct nvl_bdev_channel *base)
{
	struct lv_channel *channel = nvl_container_of(base, struct lv_channel, base);

	while (channel->free_parts)
		free(get_part(channel));
}

/* A part's I/O starts out zeroed, and its holders leave it ready for the next use. */
static inline void describe(struct lv_part *part, const struct nvl_bdev_io *wanted, uint64_t offset)
{
	part->io.op = wanted->op;
	part->io.flags = wanted->flags & (NVL_BDEV_FUA | NVL_BDEV_MUST_RUN);
	part->io.status = NVL_SC_SUCCESS;
	part->io.offset = offset;
	part->io.len = wanted->len;
	part->io.data = wanted->data;
	part->io.is_orphan = wanted->is_orphan;
	part->io.origin = wanted->origin;
}

static inline void submit_to_disk(struct lv_channel *channel, struct lv_part *part)
{
	part->phase = channel->phase;
	channel->active[part->phase]++;
	nvl_bdev_submit(channel->disk, &part->io);
}

static inline void leave_disk(struct lv_channel *channel, const struct lv_part *part)
{
	nvl_lv_note_status(channel->store, part->io.status);
	channel->active[part->phase]--;
	if (unlikely(channel->ends_grace) && !channel->active[!channel->phase])
		nvl_lv_grace_move_on(channel);
}

static void pass_up(struct nvl_bdev_io *io)
{
	struct lv_part *part = nvl_container_of(io, struct lv_part, io);
	struct nvl_bdev_io *upper = part->upper;
	uint16_t status = io->status;

	upper->cancel = NULL;
	leave_disk(part->channel, part);
	put_part(part->channel, part);
	nvl_bdev_complete(upper, status);
}

void nvl_lv_pass_down(struct lv_channel *channel, struct nvl_bdev_io *upper, uint64_t offset)
{
	struct lv_part *part = get_part(channel);

	if (unlikely(!part)) {
		nvl_bdev_complete(upper, NVL_SC_INTERNAL);
		return;
	}
	describe(part, upper, offset);
	part->io.done = pass_up;
	part->upper = upper;
	nvl_bdev_delegate(upper, &part->io);
	submit_to_disk(channel, part);
}

static void end_one(struct lv_transfer *transfer, uint16_t status)
{
	transfer->status = transfer->status ?: status;
	if (!--transfer->pending)
		transfer->done(transfer);
}

static void part_done(struct nvl_bdev_io *io)
{
	struct lv_part *part = nvl_container_of(io, struct lv_part, io);
	struct lv_transfer *transfer = part->transfer;
	uint16_t status = io->status;

	if (part->bounce && io->op == NVL_BDEV_READ)
		memcpy(part->data, io->data, io->len);
	if (part->bounce)
		nvl_buf_put(&part->channel->base.reactor->pool, part->bounce);
	if (part->external)
		nvl_atomic_add(part->external->reads, -1U);
	else
		leave_disk(part->channel, part);
	put_part(part->channel, part);
	end_one(transfer, status);
}

static bool align_data(struct lv_part *part, const struct nvl_bdev *disk)
{
	part->bounce = NULL;
	if (!((uintptr_t)part->io.data & (disk->alignment - 1)))
		return true;
	part->bounce = nvl_buf_get(&part->channel->base.reactor->pool, part->io.len);
	if (!part->bounce)
		return false;
	part->data = part->io.data;
	part->io.data = part->bounce->data;
	if (part->io.op == NVL_BDEV_WRITE)
		memcpy(part->io.data, part->data, part->io.len);
	return true;
}

/* Returns a status if the part could not be started. */
static uint16_t start_part(struct lv_channel *channel, const struct nvl_bdev_io *wanted, uint8_t *data,
			   const struct lv_run *run, struct lv_transfer *transfer)
{
	struct lv_external *external = run->kind == LV_RUN_EXTERNAL ? run->external : NULL;
	const struct nvl_bdev *disk = external ? nvl_load(external->bdev) : channel->store->base;

	if (external && (!disk || run->offset + run->len > nvl_load(disk->blocks) * disk->block_size))
		return NVL_SC_READ_ERROR;

	struct lv_part *part = get_part(channel);

	if (!part)
		return NVL_SC_INTERNAL;
	describe(part, wanted, run->offset);
	part->io.len = run->len;
	part->io.data = data;
	part->io.done = part_done;
	if (!align_data(part, disk)) {
		put_part(channel, part);
		return NVL_SC_INTERNAL;
	}
	part->transfer = transfer;
	part->external = external;
	transfer->pending++;
	/* A slow external parent must not hold up the store's grace periods. */
	if (external) {
		nvl_atomic_add(external->reads, 1);
		nvl_bdev_submit(disk->channel[channel->base.reactor->index], &part->io);
	} else {
		submit_to_disk(channel, part);
	}
	return NVL_SC_SUCCESS;
}

void nvl_lv_transfer(struct lv_channel *channel, const struct lv_layer *layer,
		     const struct nvl_bdev_io *wanted, struct lv_transfer *transfer)
{
	uint16_t status = NVL_SC_SUCCESS;
	struct lv_run run;

	*transfer = (struct lv_transfer){ .done = transfer->done, .pending = 1 };
	for (uint64_t at = 0; at < wanted->len && !status; at += run.len) {
		run = nvl_lv_locate(&channel->store->map, layer, wanted->offset + at,
				    NVL_MIN(wanted->len - at, NVL_BUF_MAX));
		if (wanted->op == NVL_BDEV_WRITE && run.kind != LV_RUN_OWN)
			transfer->is_incomplete = true;
		else if (run.kind == LV_RUN_ZEROS)
			memset(wanted->data + at, 0, run.len);
		else
			status = start_part(channel, wanted, wanted->data + at, &run, transfer);
	}
	end_one(transfer, status);
}
