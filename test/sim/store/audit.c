/* Compares what the engine says and does with the model and with nvlane-check. */
#include "store.h"

void judge_failure(unsigned slot, const struct nvl_bdev_io *io, uint32_t begun)
{
	const struct handle *handle = &process.handles[slot];
	uint16_t status = io->status & NVL_SC_MASK;
	bool needs_space = io->op == NVL_BDEV_WRITE || io->op == NVL_BDEV_ZERO;

	if (status == NVL_SC_CAPACITY_EXCEEDED && needs_space) {
		sim_note(SIM_STORE_FULL, slot, 0);
		sim_require(begun < handle->thick_since, "a write to thick volume %u finds no space", slot);
	} else if (status == NVL_SC_LBA_OUT_OF_RANGE && handle->is_shrinking) {
		sim_note(SIM_IO_BEYOND_NEW_SIZE, slot, 0);
		sim_require(io->offset + io->len > size_of(model.next.volumes[slot].clusters),
			    "an I/O within volume %u is out of range", slot);
	} else if (status == NVL_SC_WRITE_PROTECTED && handle->is_turning_read_only &&
		   io->op != NVL_BDEV_READ) {
		sim_note(SIM_IO_TO_READ_ONLY, slot, 0);
	} else {
		sim_note(SIM_VOLUME_IO_FAILS, slot, io->status);
		sim_require(begun < process.troubled_until ||
				    (io->status == NVL_BDEV_WRITES_LOST && process.has_lost_cache),
			    "an I/O of volume %u fails with status %#x, and no cause", slot, io->status);
	}
}

static void audit_volume(struct volume *volume)
{
	struct nvl_lvol *found = nvl_lvs_find(process.store, volume->name);
	struct nvl_lvol_info info;

	sim_require(found, "the engine does not find volume %s", volume->name);
	nvl_lvol_get_info(found, &info);
	if (nvl_uuid_is_null(&volume->uuid))
		volume->uuid = info.uuid;
	sim_require(nvl_lvs_find_uuid(process.store, &volume->uuid) == found, "volume %s has another UUID",
		    volume->name);
	sim_require(info.size == size_of(volume->clusters) && info.is_read_only == volume->is_read_only &&
			    info.is_snapshot == volume->is_snapshot &&
			    (volume->is_snapshot || info.is_thin == volume->is_thin),
		    "the engine gives volume %s a wrong size or kind", volume->name);
	sim_require(
		info.parent == (volume->parent < VOLUMES
					? nvl_lvs_find(process.store, model.now.volumes[volume->parent].name)
					: NULL) &&
			nvl_uuid_is_null(&info.external) == (volume->parent != EXTERNAL_PARENT),
		"the engine gives volume %s a wrong parent", volume->name);
}

void audit_catalog(void)
{
	struct nvl_lvs_info info;
	unsigned count = 0, listed = 0;

	for (struct volume *volume = model.now.volumes; volume < model.now.volumes + VOLUMES; volume++) {
		if (volume->exists)
			audit_volume(volume);
		count += volume->exists;
	}
	for (struct nvl_lvol *volume = NULL; (volume = nvl_lvs_next_volume(process.store, volume));)
		listed++;
	nvl_lvs_get_info(process.store, &info);
	sim_require(info.volumes == count && listed == count,
		    "the engine counts %u volumes and lists %u, not %u", info.volumes, listed, count);
	sim_require(!strcmp(info.name, model.now.name), "the engine calls the store %s", info.name);
}

void audit_data(void)
{
	for (unsigned slot = 0; slot < VOLUMES; slot++)
		if (model.now.volumes[slot].exists)
			sim_load_run(slot, NVL_BDEV_READ,
				     (struct sim_blocks){ 0, blocks_of(&model.now.volumes[slot]) });
}

/* A write that needs one more cluster must succeed exactly if one is free. */
static void probe_space(const struct image *image, uint64_t free_clusters)
{
	for (unsigned slot = 0; slot < VOLUMES; slot++) {
		const struct volume *volume = &model.now.volumes[slot];

		if (!volume->exists || volume->is_read_only)
			continue;

		uint32_t index = (uint32_t)sim_below(volume->clusters);
		const struct check_entry *entry =
			check_entries_find(&layer_of(image, volume)->entries, shape.window + index);
		bool has_room = free_clusters || (entry && entry->cluster != CHECK_NONE);
		uint16_t status = sim_load_run(slot, NVL_BDEV_WRITE,
					       (struct sim_blocks){ index * shape.blocks_per_cluster, 1 });

		sim_require(!has_room || (status & NVL_SC_MASK) != NVL_SC_CAPACITY_EXCEEDED,
			    "a write finds no space, with %" PRIu64 " clusters free", free_clusters);
		return;
	}
}

static void audit_space(const struct image *image)
{
	const struct check_store *found = &image->store;
	struct nvl_lvs_info store;
	uint64_t owned = 0;

	nvl_lvs_get_info(process.store, &store);
	sim_require(store.total_clusters == found->super.cluster_count &&
			    store.free_clusters == store.total_clusters - found->used_clusters,
		    "the engine has %" PRIu64 " of %" PRIu64
		    " clusters free, but nvlane-check finds %u of %u used",
		    store.free_clusters, store.total_clusters, found->used_clusters,
		    found->super.cluster_count);
	for (uint32_t i = 0; i < found->volume_count; i++) {
		const struct check_layer *layer = found->volumes[i];
		struct nvl_lvol_info info;

		nvl_lvol_get_info(nvl_lvs_find(process.store, layer->name), &info);
		sim_require(info.allocated_clusters == layer->clusters,
			    "the engine gives volume %s %" PRIu64 " clusters, and nvlane-check %u",
			    layer->name, info.allocated_clusters, layer->clusters);
		owned += layer->clusters;
	}
	if (owned < found->used_clusters)
		sim_note(SIM_DELETED_SNAPSHOT_STAYS, 0, found->used_clusters - owned);
	sim_require(found->volume_count || !found->used_clusters, "a store with no volumes leaks clusters");
	sim_require(!store.is_failing && !store.is_tidying, "the store does not come to rest");
	probe_space(image, store.free_clusters);
}

void come_to_rest(void)
{
	struct image image;

	if (is_troubled())
		end_trouble();
	begin_activity(SIM_CRASH_IN_BACKGROUND);
	sim_load_drain();
	settle_store();
	sim_note(SIM_STORE_AT_REST, 0, 0);
	load_whole_image(&image);
	judge_image(&image, false, "at rest");
	audit_space(&image);
	check_store_free(&image.store);
	audit_data();
}

static void flip_some_metadata(const struct check_store *store)
{
	uint64_t page = check_log_offset(&store->super) +
			sim_below(store->log_end / shape.page_size) * shape.page_size;
	uint64_t start = SIM_PICK(0, 64 * KIB, 128 * KIB, page, page, page, page);
	uint64_t offset = start + sim_skewed(start == page ? shape.page_size : 512) - 1;
	uint8_t bit = (uint8_t)(1U << sim_below(8));

	sim_media_flip(&base_disk.media, offset, bit);
	if (start == 64 * KIB && sim_one_in(2))
		sim_media_flip(&base_disk.media, offset + 64 * KIB, bit);
}

/* A bit flips in a store that was closed. That must be harmless, or be refused and left as it is. */
void damage_metadata(void)
{
	struct nvl_lvs_opts opts = store_opts();
	struct nvl_error err;
	struct image image;

	load_whole_image(&image);
	sim_require(image.store.is_sealed, "a store that was changed and closed has no seal");
	flip_some_metadata(&image.store);
	check_store_free(&image.store);
	load_image(&image, &base_disk.media);
	check_store_free(&image.store);
	if (image.result.verdict == CHECK_WHOLE) {
		sim_note(SIM_DAMAGE_IS_HARMLESS, 0, 0);
		open_store();
		close_store(false);
		return;
	}
	sim_note(SIM_DAMAGE_IS_FOUND, 0, image.result.verdict);
	process.must_not_write = true;

	int rc = nvl_lvs_open(base_disk.bdev, &opts, &process.store, &err);

	sim_require(rc == (image.result.verdict == CHECK_DAMAGED ? -EUCLEAN : -ENOENT),
		    "opening gives %d, but nvlane-check says: %s", rc, image.result.finding);
}
