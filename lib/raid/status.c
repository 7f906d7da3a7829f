/* What the home tells queries and the mirror's users about its state. */
#include "raid/mirror.h"

static void describe_process(const struct rd_mirror *mirror, struct nvl_raid_info *info)
{
	const struct rd_sync *sync = &mirror->sync;
	uint64_t size = mirror->array.header.blocks * mirror->array.header.block_size;
	uint64_t left = info->unsynced_regions * mirror->region_size;

	info->process = left ? NVL_RAID_RESYNC : sync->scrub.is_running ? NVL_RAID_SCRUB : NVL_RAID_IDLE;
	if (rd_rebuilding(mirror)) {
		info->process = NVL_RAID_REBUILD;
		info->target = rd_first(rd_rebuilding(mirror));
		left = mirror->members[info->target].lacking_count * mirror->region_size;
	}
	left -= NVL_MIN(left, sync->done_in_region);
	info->process_size = info->process ? size : 0;
	info->process_done = info->process == NVL_RAID_SCRUB
				     ? sync->scrubbed
				     : info->process_size - NVL_MIN(left, info->process_size);
}

static void describe_member(const struct rd_mirror *mirror, unsigned slot, struct nvl_raid_member_info *info)
{
	const struct rd_member *member = &mirror->members[slot];

	nvl_rd_describe_slot(&mirror->array.header, slot, info);
	info->state = member->state;
	info->disk = member->state > NVL_RAID_MISSING ? mirror->disks[slot] : NULL;
	info->reason =
		member->state == NVL_RAID_FAILED || member->state == NVL_RAID_REFUSED ? member->reason : NULL;
	info->failures = member->failures;
}

static void describe(struct rd_mirror *mirror)
{
	const struct rd_header *header = &mirror->array.header;
	struct nvl_raid_info *info = &mirror->info;

	*info = (struct nvl_raid_info){ .current = (unsigned)__builtin_popcount(mirror->current),
					.is_superseded = nvl_load(mirror->is_superseded),
					.is_failing = mirror->commit.status || mirror->commit.is_side_behind,
					.region_size = mirror->region_size,
					.max_size = NVL_RAID_REGIONS_MAX * mirror->region_size,
					.regions = mirror->region_count,
					.dirty_regions = mirror->dirty_count,
					.unsynced_regions = nvl_load(mirror->unsynced_count),
					.scrub = mirror->sync.scrub,
					.bitmap_writes = mirror->bitmap_writes,
					.synced_bytes = mirror->synced_bytes };
	info->is_degraded = info->current < header->slot_count;
	nvl_rd_fill_label(header, &info->label);
	describe_process(mirror, info);
	for (unsigned slot = 0; slot < header->slot_count; slot++) {
		describe_member(mirror, slot, &mirror->member_info[slot]);
		info->attached += mirror->member_info[slot].disk != NULL;
	}
}

/* Only the current members count: a stale one that is in reach is of no use. */
static enum nvl_bdev_event availability(const struct rd_mirror *mirror)
{
	union rd_view view = rd_view_of(mirror);

	if (view.current & ~view.unavailable)
		return NVL_BDEV_BACK;
	rd_for_each_slot(
		slot, view.current) if (!nvl_load(mirror->disks[slot]->is_gone)) return NVL_BDEV_UNAVAILABLE;
	return NVL_BDEV_GONE;
}

void nvl_rd_publish_status(struct rd_mirror *mirror)
{
	struct nvl_bdev *bdev = &mirror->array.base;
	enum nvl_bdev_event event = availability(mirror);
	bool is_degraded = __builtin_popcount(mirror->current) < mirror->array.header.slot_count;
	struct nvl_health health = { .critical_warning = is_degraded ? NVL_WARNING_RELIABILITY : 0 };

	/* Users hear first, so that whoever finds a state in a query can rely on its effects. */
	if (event != mirror->told_availability)
		nvl_bdev_set_availability(bdev, event);
	mirror->told_availability = (uint8_t)event;
	if (health.critical_warning != mirror->told_warning)
		nvl_bdev_set_health(bdev, &health);
	mirror->told_warning = health.critical_warning;

	pthread_mutex_lock(&mirror->array.info_lock);
	describe(mirror);
	pthread_mutex_unlock(&mirror->array.info_lock);
}
