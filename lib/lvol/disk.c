/* A volume as a disk. */
#include "lvol/control.h"

struct volume_channel {
	struct nvl_bdev_channel base;
	struct lv_channel *store_channel;
	const struct nvl_lvol *volume;
};

_Static_assert(sizeof(struct lv_transfer) <= sizeof(((struct nvl_bdev_io *)NULL)->scratch), "it lives there");

/* A volume may shrink before its user hears of that. Ask after the look-up, which may have met the shrinking.
 */
static inline bool is_within(const struct lv_layer *layer, uint64_t offset, uint64_t len)
{
	return likely(offset + len <= nvl_load(layer->readable));
}

static void transfer_done(struct lv_transfer *transfer)
{
	struct nvl_bdev_io *io = nvl_container_of(transfer, struct nvl_bdev_io, scratch);

	if (!is_within(nvl_load(nvl_lv_disk_of(io)->volume->layer), io->offset, io->len))
		transfer->status = NVL_SC_LBA_OUT_OF_RANGE | NVL_SC_DNR;
	/* A discard has taken pieces away since owns_all looked. */
	if (transfer->is_incomplete && !transfer->status)
		nvl_lv_send_home(io);
	else
		nvl_bdev_complete(io, transfer->status);
}

static void split(struct lv_channel *channel, const struct lv_layer *layer, struct nvl_bdev_io *io)
{
	struct lv_transfer *transfer = (struct lv_transfer *)io->scratch;

	transfer->done = transfer_done;
	nvl_lv_transfer(channel, layer, io, transfer);
}

static bool owns_all(const struct lv_map *map, const struct lv_layer *layer, const struct nvl_bdev_io *io)
{
	struct lv_run run = { .kind = LV_RUN_OWN };

	for (uint64_t at = 0; at < io->len && run.kind == LV_RUN_OWN; at += run.len)
		run = nvl_lv_locate(map, layer, io->offset + at, io->len - at);
	return run.kind == LV_RUN_OWN;
}

static inline void start_read(struct lv_channel *channel, const struct nvl_lvol *volume,
			      struct nvl_bdev_io *io)
{
	const struct lv_layer *layer = nvl_load(volume->layer);
	struct lv_run run = nvl_lv_locate(&channel->store->map, layer, io->offset, io->len);

	if (likely(run.len == io->len && run.kind <= LV_RUN_INHERITED &&
		   is_within(layer, io->offset, io->len)))
		nvl_lv_pass_down(channel, io, run.offset);
	else
		split(channel, layer, io);
}

static inline void start_write(struct lv_channel *channel, const struct nvl_lvol *volume,
			       struct nvl_bdev_io *io)
{
	const struct nvl_lvs *store = channel->store;

	/* The gate is read first, because a snapshot changes the layer while the gate is closed. */
	if (unlikely(nvl_load(volume->is_gated) || nvl_load(store->has_ghost))) {
		nvl_lv_send_home(io);
		return;
	}

	const struct lv_layer *layer = nvl_load(volume->layer);
	struct lv_run run = nvl_lv_locate(&store->map, layer, io->offset, io->len);
	bool is_fua = io->flags & NVL_BDEV_FUA;

	/* FUA on the data is not enough while the commit that leads to the data is not durable. */
	if (likely(run.len == io->len && run.kind == LV_RUN_OWN && (!is_fua || nvl_load(store->is_durable))))
		nvl_lv_pass_down(channel, io, run.offset);
	else if (!is_fua && run.kind == LV_RUN_OWN && owns_all(&store->map, layer, io))
		split(channel, layer, io);
	else
		nvl_lv_send_home(io);
}

static void volume_submit(struct nvl_bdev_io *io)
{
	const struct volume_channel *channel = nvl_container_of(io->channel, struct volume_channel, base);

	if (io->op == NVL_BDEV_READ)
		start_read(channel->store_channel, channel->volume, io);
	else if (likely(io->op == NVL_BDEV_WRITE))
		start_write(channel->store_channel, channel->volume, io);
	else
		nvl_lv_send_home(io);
}

static struct lv_disk *disk_of(const struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct lv_disk, base);
}

/* The store's disk keeps the bytes unchanged until they are taken back. The cluster cannot go to another
 * volume before that, because a grace period waits for the end of the turn. */
static const uint8_t *volume_lend(struct nvl_bdev *bdev, uint64_t offset, uint32_t len,
				  struct nvl_region **region)
{
	const struct lv_disk *disk = disk_of(bdev);
	struct nvl_bdev *base = disk->store->base;
	const struct lv_layer *layer = nvl_load(disk->volume->layer);
	struct lv_run run = nvl_lv_locate(&disk->store->map, layer, offset, len);

	if (unlikely(run.len != len || run.kind > LV_RUN_INHERITED || !is_within(layer, offset, len) ||
		     !nvl_load(base->lends)))
		return NULL;
	return base->driver->lend(base, run.offset, len, region);
}

static int volume_open(struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	struct lv_disk *disk = disk_of(bdev);
	const struct nvl_lvs *store = disk->store;
	const struct nvl_bdev *base = store->base;

	bdev->block_size = store->bdev.block_size;
	bdev->blocks = disk->volume->info.size / bdev->block_size;
	bdev->physical_block_size = store->map.page_size;
	bdev->atomic_write_size = NVL_MIN(base->atomic_write_size, store->map.page_size);
	bdev->discard_granularity = store->map.cluster_size;
	bdev->alignment = base->alignment;
	bdev->node = base->node;
	bdev->read_only = disk->volume->info.is_read_only || store->is_read_only;
	bdev->has_cache = base->has_cache && !bdev->read_only;
	bdev->keeps_size = true;
	/* A flush in place of FUA has to be the log's, which must hear of every failed one. */
	bdev->lacks = base->lacks & NVL_BDEV_LACKS_FUA;
	if (!base->driver->lend || base->lacks & NVL_BDEV_LACKS_LOANS)
		bdev->lacks |= NVL_BDEV_LACKS_LOANS;
	bdev->lends = !(bdev->lacks & NVL_BDEV_LACKS_LOANS);
	disk->losses_told = nvl_load(store->losses);
	return 0;
}

static void volume_open_channel(struct nvl_bdev_channel *base)
{
	struct volume_channel *channel = nvl_container_of(base, struct volume_channel, base);
	const struct lv_disk *disk = disk_of(base->bdev);

	channel->store_channel = nvl_lv_channel(disk->store, base->reactor);
	channel->volume = disk->volume;
}

static void set_bdev(struct nvl_lvol *volume, struct nvl_bdev *bdev)
{
	nvl_lvs_lock(volume->info.store);
	volume->info.bdev = bdev;
	nvl_lvs_unlock(volume->info.store);
}

static int volume_close(struct nvl_bdev *bdev)
{
	set_bdev(disk_of(bdev)->volume, NULL);
	return 0;
}

const struct nvl_bdev_driver nvl_lvol_driver = {
	.name = "lvol",
	.product = "Logical Volume",
	.size = sizeof(struct lv_disk),
	.channel_size = sizeof(struct volume_channel),
	.handover = &nvl_lv_volume_handover,
	.open = volume_open,
	.open_channel = volume_open_channel,
	.close = volume_close,
	.submit = volume_submit,
	.lend = volume_lend,
};

int nvl_lvol_open_bdev(struct nvl_lvol *volume, struct nvl_bdev **out, struct nvl_error *err)
{
	struct nvl_lvs *store = volume->info.store;
	struct nvl_bdev_opts opts = { .uuid = volume->info.uuid };
	int rc = nvl_lv_check_complete(volume, err);

	if (rc)
		return rc;
	if (volume->info.bdev)
		return nvl_fail(err, EEXIST, "volume '%s' has a bdev already", volume->info.name);
	nvl_uuid_format(&opts.uuid, opts.name);

	struct nvl_bdev *bdev = nvl_bdev_new(&nvl_lvol_driver, &opts, store->bdev.reactors);

	if (!bdev)
		return nvl_fail_no_memory(err);
	disk_of(bdev)->store = store;
	disk_of(bdev)->volume = volume;
	rc = nvl_bdev_add_lower(bdev, &store->bdev, false, err) ?: nvl_bdev_open(bdev, err);
	if (rc) {
		nvl_bdev_free(bdev);
		return rc;
	}
	set_bdev(volume, bdev);
	*out = bdev;
	return 0;
}

struct nvl_lvol *nvl_lvol_of_bdev(const struct nvl_bdev *bdev)
{
	return bdev->driver == &nvl_lvol_driver ? disk_of(bdev)->volume : NULL;
}

uint64_t nvl_lvol_allocated_bytes(const struct nvl_bdev *bdev)
{
	const struct lv_disk *disk = disk_of(bdev);
	const struct lv_layer *layer = nvl_load(disk->volume->layer);

	return nvl_lv_bytes(&disk->store->map, nvl_load(layer->cluster_count));
}
