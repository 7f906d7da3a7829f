/* Once every disk works and is back, an array must become whole and clean by itself. */
#include "array.h"

#define DECAYED UINT64_C(0x0dec0dec0dec0dec)
#define DECAYED_MAX 3

static bool is_at_rest(const struct group *group)
{
	struct nvl_raid_info info = info_of(group);

	if (info.current != layout.members || info.is_degraded || info.is_failing ||
	    info.process != NVL_RAID_IDLE || info.dirty_regions || info.unsynced_regions ||
	    info.scrub.is_running)
		return false;
	for_each_disk(place)
		if (nvl_bdev_in_flight(group->disks[place].bdev))
			return false;
	return true;
}

static void await_rest(const struct group *group)
{
	/* A message may be on its way when everything looks idle. */
	for (unsigned looks = 0; looks < 2; looks++) {
		bool rests = nvl_wait_until(is_at_rest(group), PATIENCE);
		struct nvl_raid_info info = info_of(group);

		sim_require(rests,
			    "the mirror does not come to rest: %u current members, process %u, %" PRIu64
			    " dirty regions",
			    info.current, info.process, info.dirty_regions);
		nvl_reactors_sync(&life.reactors);
	}
}

static void require_equal_members(const struct group *group)
{
	const uint64_t *first = group->disks[0].media.cached + layout.data_offset;

	for_each_slot(slot) for (uint32_t block = 0; block < group->bdev->blocks; block++)
		sim_require(group->disks[slot].media.cached[layout.data_offset + block] == first[block],
			    "at rest, the members differ in block %u", block);
}

static void settle_mirror(struct group *group)
{
	nvl_raid_set_pace(group->bdev, 0, 0);
	for_each_slot(slot) if (!is_attached(group, slot)) bring_back(group, slot);
	begin_work(SIM_CRASH_IN_SERVICE);
	await_rest(group);
	judge_scrub(group);
	require_equal_members(group);
	if (!group->known->exists)
		return;

	const struct view *view = view_disks(group, ALL_MEMBERS, "at rest");

	sim_require(view->current == view->present && !view->dirty_regions,
		    "at rest, the metadata has a stale member or %u dirty regions", view->dirty_regions);
	for_each_slot(slot)
	{
		group->known->members[slot].given = ALL_REGIONS;
		group->known->members[slot].may_be_stranger = group->members[slot].was_away = false;
	}
	group->known->witness_may_lag = false;
	/* Cleared bits may be unflushed. From when the caches have written them back, no copy has a reason.
	 */
	if (sim_one_in(4))
		return;
	for_each_disk(place)
		sim_media_persist(&group->disks[place].media, 0, sim_moment());
	memset(group->known->is_touched, 0, sizeof(group->known->is_touched));
	group->known->allowance = 0;
}

void bring_to_rest(void)
{
	heal_disks();
	if (sim_one_in(2))
		nvl_clock_sleep(sim_skewed(MEMBER_TIMEOUT / MSEC) * MSEC);
	sim_load_drain();
	/* This shows the engine any cache that was lost. */
	sim_load_run(0, NVL_BDEV_FLUSH, (struct sim_blocks){ 0 });
	for_each_group(group)
		if (layout.is_mirrored)
			settle_mirror(group);
		else if (group->known->exists)
			view_disks(group, ALL_MEMBERS, "at rest");
	life.last_trouble = sim_moment();
	sim_note(SIM_ARRAY_AT_REST, 0, 0);
	read_everything();
}

static struct nvl_raid_scrub_report run_scrub(const struct group *group, enum nvl_raid_scrub kind,
					      unsigned source)
{
	must(nvl_raid_scrub(group->bdev, kind, source, &err));
	await_rest(group);
	return info_of(group).scrub;
}

/* Some blocks of one member change behind the engine's back. The mirror must be at rest. */
void decay_and_scrub(struct group *group)
{
	uint32_t blocks = (uint32_t)group->bdev->blocks, count = (uint32_t)sim_between(1, DECAYED_MAX);
	uint32_t first = (uint32_t)sim_below(blocks / 2),
		 gap = (uint32_t)sim_skewed(blocks / 2 / DECAYED_MAX);
	unsigned slot, changes = life.changes;

	pick_other_member(group, NULL, &slot);
	life.is_staged = true;
	touch_blocks(group, first, first + count * gap);
	sim_media_persist(&group->disks[slot].media, 0, sim_moment());
	for (uint32_t i = 0, at = layout.data_offset + first; i < count; i++, at += gap)
		group->disks[slot].media.cached[at] = group->disks[slot].media.durable[at] = DECAYED;

	struct nvl_raid_scrub_report report = run_scrub(group, NVL_RAID_SCRUB_CHECK, NVL_RAID_ANY_SLOT);

	sim_require(report.is_complete && report.differing_blocks == count &&
			    report.first_difference == (uint64_t)first * layout.block_size,
		    "a scrub finds %" PRIu64 " of %u blocks that differ", report.differing_blocks, count);
	sim_require(life.changes == changes, "a scrub that should only compare writes");
	report = run_scrub(group, NVL_RAID_SCRUB_REPAIR,
			   layout.members > 2 && sim_one_in(2) ? NVL_RAID_ANY_SLOT : group->keeper);
	sim_require(report.repaired_blocks == count, "a scrub repairs %" PRIu64 " of %u blocks",
		    report.repaired_blocks, count);
	require_equal_members(group);
	sim_note(SIM_DECAY_REPAIRED, group->disks[slot].number, count);
	life.is_staged = false;
	if (group->known->exists)
		view_after_crash(group, true);
	read_everything();
}
