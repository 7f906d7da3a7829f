/* The calls that only read volumes: the list of differences, and shallow copies. */
#include "store.h"

#include "util/clock.h"

#define RANGES_MAX 4

static uint64_t value_of(const struct volume *volume, uint32_t block)
{
	return volume && block < blocks_of(volume)
		       ? sim_contents_value(&model.contents[volume->contents], block)
		       : 0;
}

/* Between the ranges, nothing may differ. */
static void check_gap(const struct volume *from, const struct volume *to, uint64_t start, uint64_t end)
{
	for (uint64_t at = NVL_MAX(start, size_of(0)); at < end; at += shape.block_size) {
		uint32_t block = (uint32_t)((at - size_of(0)) / shape.block_size);

		sim_require(value_of(from, block) == value_of(to, block),
			    "block %u of %s differs from %s, and is not listed", block, to->name,
			    from ? from->name : "zeros");
	}
}

void list_differences(void)
{
	unsigned from_slot = 0, to_slot;

	if (!pick_volume(is_read_only, &to_slot))
		return;

	bool has_from = !sim_one_in(4) && pick_volume(is_read_only, &from_slot);
	const struct volume *from = has_from ? &model.now.volumes[from_slot] : NULL,
			    *to = &model.now.volumes[to_slot];
	uint64_t offset = 0, listed_to = 0, size = size_of(to->clusters);

	while (offset < size) {
		struct nvl_lvol_range ranges[RANGES_MAX];
		struct nvl_error err;
		uint64_t before = offset;
		int count = nvl_lvol_diff(has_from ? process.handles[from_slot].volume : NULL,
					  process.handles[to_slot].volume, &offset, ranges,
					  (unsigned)sim_between(1, RANGES_MAX), &err);

		if (count < 0 && is_troubled())
			return;
		sim_require(count >= 0, "listing differences fails: %s", err.message);
		sim_require(offset > before && offset <= size, "listing differences does not advance");
		for (const struct nvl_lvol_range *range = ranges; range < ranges + count; range++) {
			sim_note(SIM_DIFFERENCE, range->offset, range->len);
			sim_require(from != to, "a volume differs from itself");
			sim_require(range->offset >= listed_to && range->len &&
					    range->offset + range->len <= offset &&
					    (range->offset | range->len) % shape.page_size == 0,
				    "a range of differences is out of order, or not whole pages");
			check_gap(from, to, listed_to, range->offset);
			listed_to = range->offset + range->len;
		}
	}
	check_gap(from, to, listed_to, size);
}

/* Returns a bit for each cluster that the volume owns. */
static uint64_t owned_clusters(const struct volume *volume)
{
	struct image image;
	uint64_t owned = 0;

	load_whole_image(&image);
	for (uint32_t index = 0; index < volume->clusters; index++)
		owned |= (uint64_t)(check_entries_find(&layer_of(&image, volume)->entries, index) != NULL)
			 << index;
	check_store_free(&image.store);
	return owned;
}

/* The volume may get more clusters from a deleted parent while it is copied. */
static void check_copy(const struct volume *volume, uint64_t owned_before)
{
	for (uint32_t block = 0; block < blocks_of(volume); block++) {
		uint64_t value = copy_disk.media.durable[block];
		bool was_owned = owned_before >> block / shape.blocks_per_cluster & 1;

		sim_require(value == value_of(volume, block) || (!was_owned && value == SIM_OLD_BYTES),
			    "a shallow copy of %s has %#" PRIx64 " in block %u", volume->name, value, block);
	}
}

void copy_shallowly(void)
{
	struct nvl_lvol_copy *copy;
	unsigned slot;

	if (shape.window || is_troubled() || !pick_volume(is_read_only, &slot))
		return;

	const struct volume *volume = &model.now.volumes[slot];
	uint64_t owned = owned_clusters(volume);

	sim_volatile_init(&copy_disk, 2, shape.block_size, blocks_of(volume), SIM_OLD_BYTES);
	sim_volatile_open(&copy_disk, &process.reactors);
	copy_disk.failure_odds = sim_one_in(4) ? 3 : 0;
	copy_disk.failing_ops = ~0U;
	must(nvl_lvol_copy_start(process.handles[slot].volume, copy_disk.bdev, NULL, NULL, &copy, &err));
	if (sim_one_in(4)) {
		nvl_clock_sleep(sim_below(4 * base_disk.latency));
		sim_note(SIM_SHALLOW_COPY_STOPPED, slot, 0);
	} else {
		sim_require(nvl_wait_until(nvl_lvol_copy_progress(copy).has_ended, 60 * SEC),
			    "a shallow copy hangs");

		struct nvl_lvol_copy_progress progress = nvl_lvol_copy_progress(copy);

		sim_note(SIM_SHALLOW_COPY, slot, (uint64_t)progress.error);
		sim_require(progress.error ? copy_disk.failure_odds
					   : progress.copied_clusters == progress.total_clusters,
			    "a shallow copy ends early");
		if (!progress.error)
			check_copy(volume, owned);
	}
	must(nvl_lvol_copy_free(copy, &err));
	sim_volatile_close(&copy_disk);
}
