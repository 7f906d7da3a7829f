/* A mirror as a disk: opening, starting and closing. */
#include "raid/mirror.h"

#include "util/clock.h"

#include <stdlib.h>

static void free_maps(struct rd_mirror *mirror)
{
	free(mirror->regions);
	free(mirror->lacking);
	free(mirror->bitmap);
}

uint32_t nvl_rd_atomic_size(const struct rd_mirror *mirror, const struct nvl_bdev *disk)
{
	return (uint32_t)NVL_MIN(
		disk->atomic_write_size,
		nvl_lowest_bit(mirror->region_size | mirror->data_offset | mirror->piece_max));
}

/* A member that is added later may have a cache, so the mirror always takes flushes. */
static void inherit_traits(struct rd_mirror *mirror)
{
	struct nvl_bdev *bdev = &mirror->array.base;

	bdev->has_cache = bdev->unmapped_reads_zero = true;
	bdev->lends = false;
	bdev->atomic_write_size = NVL_BDEV_BLOCK_MAX;
	for (unsigned i = 0; i < bdev->lower_count; i++) {
		const struct nvl_bdev *disk = nvl_bdev_lower(bdev, i);

		bdev->node = i ? bdev->node : disk->node;
		bdev->atomic_write_size = NVL_MIN(bdev->atomic_write_size, nvl_rd_atomic_size(mirror, disk));
		bdev->physical_block_size = NVL_MAX(bdev->physical_block_size, disk->physical_block_size);
		bdev->discard_granularity = NVL_MAX(bdev->discard_granularity, disk->discard_granularity);
		bdev->unmapped_reads_zero &= disk->unmapped_reads_zero || disk->is_thin;
		bdev->lends |= disk->driver->lend && !(disk->lacks & NVL_BDEV_LACKS_LOANS);
	}
	if (bdev->physical_block_size && mirror->data_offset % bdev->physical_block_size)
		bdev->physical_block_size = 0;
	if (bdev->discard_granularity && mirror->data_offset % bdev->discard_granularity)
		bdev->discard_granularity = 0;
	/* An unmap becomes a zeroing, which would take far too long on a disk that has to write the zeros. */
	bdev->lacks = (bdev->unmapped_reads_zero ? 0 : NVL_BDEV_LACKS_UNMAP) |
		      (bdev->lends ? 0 : NVL_BDEV_LACKS_LOANS);
}

/* The maps have room for the largest size, so growth moves nothing. Pages that are not used take no memory.
 */
static int mirror_open(struct nvl_bdev *bdev, struct nvl_error *err)
{
	struct rd_mirror *mirror = rd_mirror_of(bdev);
	const struct rd_header *header = &mirror->array.header;

	mirror->regions = calloc(NVL_RAID_REGIONS_MAX, 1);
	mirror->lacking = calloc(NVL_RAID_REGIONS_MAX, 1);
	mirror->bitmap = calloc(RD_BITMAP_MAX, 1);
	if (!mirror->regions || !mirror->lacking || !mirror->bitmap) {
		free_maps(mirror);
		return nvl_fail_no_memory(err);
	}
	mirror->home = bdev->reactors->at[header->uuid.bytes[0] % bdev->reactors->count];
	mirror->needs_locks = bdev->reactors->count > 1;
	mirror->region_size = header->region_blocks * header->block_size;
	mirror->region_count = rd_region_count(header);
	mirror->data_offset = header->data_offset * header->block_size;
	mirror->piece_max = NVL_BUF_MAX - NVL_BUF_MAX % header->block_size;
	mirror->disks[RD_SIDE] = mirror->array.side;
	mirror->is_settled = true;
	mirror->told_availability = NVL_BDEV_BACK;
	nvl_list_init(&mirror->commit.waiting);
	nvl_list_init(&mirror->commit.batch);
	for (unsigned i = 0; i < RD_BUCKETS; i++)
		pthread_mutex_init(&mirror->buckets[i].mutex, NULL);
	inherit_traits(mirror);
	nvl_bdev_set_redundant(bdev);
	return 0;
}

void nvl_rd_set_disk(struct rd_mirror *mirror, unsigned slot, struct nvl_bdev *disk)
{
	bool is_in_ram = disk && (disk->driver == &nvl_malloc_driver || disk->driver == &nvl_null_driver);

	nvl_store(mirror->in_ram, (uint8_t)((mirror->in_ram & ~rd_bit(slot)) | (unsigned)is_in_ram << slot));
	nvl_store(mirror->disks[slot], disk);
}

static void take_members(struct rd_mirror *mirror, const struct rd_plan *plan)
{
	for (unsigned slot = 0; slot < plan->header.slot_count; slot++) {
		struct rd_member *member = &mirror->members[slot];
		enum rd_slot_state stored = plan->header.slots[slot].state;

		nvl_rd_set_disk(mirror, slot, plan->disks[slot]);
		member->mirror = mirror;
		member->reason = stored == RD_SEPARATE ? RD_SEPARATE_REASON : NULL;
		if (!plan->disks[slot])
			member->state = stored == RD_EMPTY ? NVL_RAID_EMPTY : NVL_RAID_MISSING;
		else if (stored == RD_CURRENT)
			member->state = NVL_RAID_CURRENT;
		else
			member->state = stored == RD_SEPARATE ? NVL_RAID_REFUSED : NVL_RAID_FAILED;
		if (member->state == NVL_RAID_CURRENT)
			mirror->current |= (uint8_t)rd_bit(slot);
	}
	mirror->writable = mirror->current;
	memcpy(mirror->commit.older_copies, plan->older_copies, sizeof(plan->older_copies));
}

/* Adds the disk's bitmap to `bits`. What cannot be read counts as set. */
static int read_bitmap(const struct rd_mirror *mirror, struct nvl_bdev *disk, uint8_t *bits,
		       struct nvl_error *err)
{
	uint32_t sectors = rd_sector_count(mirror->region_count);
	uint64_t len = rd_whole_blocks((uint64_t)sectors * RD_SECTOR, disk->block_size);
	uint8_t *bytes = malloc(len);
	int rc = bytes ? nvl_bdev_read(disk, rd_bitmap_offset(disk->block_size), bytes, len,
				       mirror->array.timeout, err)
		       : nvl_fail_no_memory(err);

	for (uint32_t sector = 0; sector < sectors; sector++) {
		size_t start = (size_t)sector * RD_SECTOR;
		bool is_sound =
			!rc && nvl_rd_sector_is_sound(&mirror->array.header.uuid, sector, bytes + start);

		for (size_t at = start; at < start + RD_SECTOR; at++)
			bits[at] |= is_sound ? bytes[at] : UINT8_MAX;
	}
	free(bytes);
	return rc == -EIO ? 0 : rc;
}

static int load_bitmap(struct rd_mirror *mirror, bool is_new, const struct nvl_raid_opts *opts,
		       struct nvl_error *err)
{
	bool may_differ = !nvl_is_power_of_2(mirror->current) && !nvl_saved_bool(opts->saved, "in_sync");
	unsigned holders = mirror->data_offset ? mirror->current : rd_bit(RD_SIDE);
	size_t size = (size_t)rd_sector_count(mirror->region_count) * RD_SECTOR;
	uint8_t *bits = calloc(1, size);
	int rc = bits ? 0 : nvl_fail_no_memory(err);

	/* Without any metadata, only an upgrade brings a mirror back. */
	if (bits && !is_new && !mirror->data_offset && !mirror->array.side) {
		holders = 0;
		if (!nvl_saved_copy(opts->saved, "bitmap", bits, size))
			memset(bits, UINT8_MAX, size);
	}
	rd_for_each_slot(slot, is_new ? 0 : holders) rc =
		rc ?: read_bitmap(mirror, mirror->disks[slot], bits, err);
	for (uint32_t region = 0; !rc && region < mirror->region_count; region++)
		if (is_new ? may_differ && !opts->are_equal : nvl_rd_bit_is_set(bits, region))
			nvl_rd_make_dirty(mirror, region, may_differ);
	free(bits);
	return rc;
}

/* After a crash, a bit may be on only some of the members, and what was read may still be in a cache. So a
 * mirror that is not clean writes all its metadata, and flushes, before it serves. */
static void begin_serving(struct rd_mirror *mirror, void *arg)
{
	const struct rd_plan *plan = arg;
	const struct nvl_bdev *side = mirror->array.side;

	mirror->is_started = true;
	mirror->commit.is_side_behind = side && nvl_bdev_in_flight(side);
	if (plan->needs_header || mirror->dirty_count)
		nvl_rd_unsettle(mirror);
	mirror->has_written = mirror->needs_confirmation = mirror->dirty_count && mirror->data_offset;
	if (plan->is_new || mirror->dirty_count)
		nvl_rd_note_changed(mirror, 0, rd_sector_count(mirror->region_count));
	mirror->sweep.is_wanted = true;
	for (unsigned slot = 0; slot < plan->header.slot_count && !plan->is_taken; slot++)
		if (mirror->members[slot].state == NVL_RAID_FAILED)
			nvl_rd_join(mirror, slot);
	nvl_rd_run(mirror);
}

int nvl_rd_start_mirror(struct rd_array *array, const struct nvl_raid_opts *opts, const struct rd_plan *plan,
			struct nvl_error *err)
{
	struct rd_mirror *mirror = rd_mirror_of(&array->base);

	take_members(mirror, plan);
	mirror->is_superseded = plan->is_taken;
	mirror->timeout = opts->timeout ?: NVL_RAID_TIMEOUT_DEFAULT;
	mirror->sweep_period = opts->sweep_period ?: NVL_RAID_SWEEP_DEFAULT;
	nvl_raid_set_pace(&array->base, opts->window, opts->rate);
	nvl_store(mirror->takes_events, true);

	int rc = plan->is_taken ? 0 : load_bitmap(mirror, plan->is_new, opts, err);

	if (rc)
		return rc;
	nvl_rd_call(mirror, begin_serving, (void *)plan);
	if (!nvl_wait_until(nvl_load(mirror->is_quiet), rd_patience(mirror)))
		return nvl_fail(err, ETIMEDOUT, "the disks of raid bdev '%s' do not answer", rd_name(mirror));
	return nvl_rd_commit(mirror, err);
}

static void begin_closing(struct rd_mirror *mirror, NVL_UNUSED void *arg)
{
	union rd_view view = rd_view_of(mirror);

	mirror->is_paused = false;
	mirror->is_closing = mirror->sweep.is_wanted = true;
	nvl_store(mirror->is_quiet, !mirror->is_started);
	nvl_rd_run(mirror);
	/* There is no use in waiting for members that are known to be out of reach. */
	if (view.current && !(view.current & ~view.unavailable)) {
		nvl_store(mirror->sweep.has_failed, mirror->dirty_count > 0);
		mirror->is_stopped = true;
		nvl_store(mirror->is_quiet, true);
	}
}

static void hold_still(struct rd_mirror *mirror, void *is_quiet)
{
	nvl_rd_run(mirror);
	*(bool *)is_quiet = mirror->is_paused = mirror->is_quiet;
}

static void begin_pause(struct rd_mirror *mirror, NVL_UNUSED void *arg)
{
	nvl_rd_run(mirror);
	mirror->is_closing = true;
	mirror->sweep.is_wanted |= rd_rebuilding(mirror) || nvl_load(mirror->unsynced_count);
	nvl_rd_run(mirror);
}

int nvl_raid_pause(struct nvl_bdev *array, uint64_t deadline, struct nvl_error *err)
{
	struct rd_mirror *mirror = rd_mirror_of(array);
	bool is_quiet = false;

	if (array->driver != &nvl_mirror_driver)
		return 0;
	nvl_rd_call(mirror, begin_pause, NULL);
	do {
		uint64_t now = nvl_clock_now();

		if (!nvl_wait_until(nvl_load(mirror->is_quiet), deadline - NVL_MIN(now, deadline))) {
			nvl_raid_resume(array);
			return nvl_fail(err, ETIMEDOUT, "a member has not finished its I/O");
		}
		nvl_rd_call(mirror, hold_still, &is_quiet);
	} while (!is_quiet);
	return 0;
}

static void go_on(struct rd_mirror *mirror, NVL_UNUSED void *arg)
{
	mirror->is_closing = mirror->is_paused = false;
	nvl_rd_run(mirror);
}

void nvl_raid_resume(struct nvl_bdev *array)
{
	if (array->driver == &nvl_mirror_driver)
		nvl_rd_call(rd_mirror_of(array), go_on, NULL);
}

static void stop(struct rd_mirror *mirror, NVL_UNUSED void *arg)
{
	struct rd_channel *channel = rd_channel_of(mirror, mirror->home);

	mirror->is_stopped = true;
	nvl_timer_cancel(&mirror->home->timers, &mirror->timer);
	for (unsigned slot = 0; slot < NVL_RAID_MIRRORS_MAX; slot++) {
		nvl_rd_stop_probe(&mirror->members[slot]);
		rd_put(channel, &mirror->sync.request.copies[slot]);
	}
	nvl_list_drain(op, &channel->ops, struct rd_op, link)
		nvl_rd_op_discard(op);
	nvl_list_remove(&mirror->sync.request.link);
}

static void close_channel(struct nvl_reactor *reactor, void *mirror)
{
	nvl_rd_close_channel(rd_channel_of(mirror, reactor));
}

static int mirror_close(struct nvl_bdev *bdev)
{
	struct rd_mirror *mirror = rd_mirror_of(bdev);

	nvl_rd_call(mirror, begin_closing, NULL);

	bool is_clean = nvl_wait_until(nvl_load(mirror->is_quiet), rd_patience(mirror));

	nvl_rd_call(mirror, stop, NULL);
	/* After this no event can come, and the next call finds the last message delivered. */
	nvl_bdev_drop_lower(bdev);
	while (nvl_load(mirror->is_visiting))
		nvl_reactors_sync(bdev->reactors);
	nvl_reactors_call(bdev->reactors, close_channel, mirror);
	free_maps(mirror);
	return is_clean && !mirror->sweep.has_failed && !mirror->has_untold_loss ? 0 : -EIO;
}

const struct nvl_bdev_driver nvl_mirror_driver = {
	.name = "raid",
	.product = "Raid Volume",
	.size = sizeof(struct rd_mirror),
	.channel_size = sizeof(struct rd_channel),
	.handover = &nvl_rd_mirror_handover,
	.open = mirror_open,
	.open_channel = nvl_rd_open_channel,
	.close = mirror_close,
	.submit = nvl_rd_submit,
	.lend = nvl_rd_lend,
	.follow_lower = nvl_rd_follow_lower,
};
