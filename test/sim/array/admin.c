/* What an admin does to an array under load. */
#include "array.h"

static bool is_detached(const struct group *group, unsigned slot)
{
	return !is_attached(group, slot);
}

static void remove_member(struct group *group)
{
	enum nvl_raid_removal removal = (enum nvl_raid_removal)SIM_PICK(NVL_RAID_LOST, NVL_RAID_LOST,
									NVL_RAID_RETIRED, NVL_RAID_FORGOTTEN);
	unsigned slot;

	if (!pick_other_member(group, is_attached, &slot))
		return;
	sim_note(SIM_MEMBER_REMOVED, group->disks[slot].number, removal);
	begin_work(SIM_CRASH_IN_REMOVAL);
	group->members[slot].was_away = true;
	group->known->allowance++;
	life.last_trouble = SIM_ONGOING;
	group->known->members[slot].may_be_stranger |= removal != NVL_RAID_LOST;
	if (removal == NVL_RAID_FORGOTTEN)
		group->known->members[slot].given = 0;
	must(nvl_raid_remove(group->bdev, slot, removal, &err));
	sim_require(!nvl_bdev_first_user(group->disks[slot].bdev), "a removed member is still claimed");
	/* It is unplugged. */
	if (!nvl_bdev_in_flight(group->disks[slot].bdev) && sim_one_in(2))
		sim_media_lose_cache(&group->disks[slot].media);
}

static void await_member(struct group *group, unsigned slot)
{
	heal_disk(group, slot);
	sim_require(nvl_wait_until(!nvl_bdev_in_flight(group->disks[slot].bdev), PATIENCE),
		    "a disk that is no member still gets I/O");
}

void bring_back(struct group *group, unsigned slot)
{
	struct nvl_bdev *disk = group->disks[slot].bdev;
	struct nvl_error err;

	await_member(group, slot);
	begin_work(SIM_CRASH_IN_ADDING);

	int rc = nvl_raid_add(group->bdev, disk, slot, NVL_RAID_RETURNING, &err);

	if (rc == -ENOENT && group->known->members[slot].may_be_stranger) {
		sim_note(SIM_STRANGER_ADDED, group->disks[slot].number, 0);
		rc = nvl_raid_add(group->bdev, disk, slot, NVL_RAID_NEW, &err);
	} else {
		sim_note(SIM_MEMBER_RETURNS, group->disks[slot].number, 0);
	}
	sim_require(!rc, "disk %u is not taken back: %s", group->disks[slot].number, err.message);
}

/* A write that the disk still holds could land on newer data. */
static void offer_busy_disk(struct group *group, unsigned slot)
{
	const struct sim_volatile_disk *disk = &group->disks[slot];
	const struct sim_operation *last =
		nvl_container_of(disk->device.pending.prev, struct sim_operation, link);
	struct nvl_error err;

	if (nvl_list_empty(&disk->device.pending) || last->due < sim_now + 10 * MEMBER_TIMEOUT)
		return;
	sim_note(SIM_MEMBER_STILL_BUSY, disk->number, 0);
	sim_require(nvl_raid_add(group->bdev, disk->bdev, slot, NVL_RAID_RETURNING, &err),
		    "a disk is taken back while it still has old I/O");
}

static void return_member(struct group *group)
{
	unsigned slot;

	if (!pick_other_member(group, is_detached, &slot))
		return;
	offer_busy_disk(group, slot);
	bring_back(group, slot);
}

static void remove_hanging_member(struct group *group)
{
	unsigned slot;

	if (!pick_other_member(group, is_attached, &slot))
		return;
	hang_disk(group, slot);
	nvl_clock_sleep(10 * group->disks[slot].latency);
	remove_member(group);
	return_member(group);
}

static void replace_member(struct group *group)
{
	unsigned slot;

	if (!pick_other_member(group, is_detached, &slot))
		remove_member(group);
	if (!pick_other_member(group, is_detached, &slot))
		return;

	struct sim_volatile_disk *disk = &group->disks[slot];
	uint32_t blocks = disk->media.blocks;

	sim_note(SIM_MEMBER_REPLACED, disk->number, 0);
	offer_busy_disk(group, slot);
	await_member(group, slot);
	sim_volatile_close(disk);
	group->known->members[slot].may_be_stranger = true;
	group->known->members[slot].given = 0;
	disk->media.serial++;
	disk->media.blocks = disk->media.unflushed_count = 0;
	sim_media_grow(&disk->media, blocks, SIM_OLD_BYTES + GROUPS * (MEMBERS + 1) + disk->media.serial % 8);
	sim_volatile_open(disk, &life.reactors);
	bring_back(group, slot);
}

/* Returns the data of the smallest member. */
static uint32_t grow_disks(struct group *group)
{
	uint32_t most = layout.data_offset + layout.window + layout.capacity, smallest = most;

	for_each_slot(slot)
	{
		struct sim_volatile_disk *disk = &group->disks[slot];
		uint32_t blocks = disk->media.blocks + (uint32_t)sim_below(layout.capacity / 4);

		/* A member that is away must fit when it returns. */
		blocks = layout.is_mirrored && !is_attached(group, slot) ? most : NVL_MIN(blocks, most);
		sim_media_grow(&disk->media, blocks, SIM_OLD_BYTES + disk->number);
		nvl_bdev_resize(disk->bdev, blocks);
		smallest = NVL_MIN(smallest, blocks);
	}
	return smallest - layout.data_offset;
}

static void grow(NVL_UNUSED struct group *any)
{
	uint64_t before = life.top->blocks;

	begin_work(SIM_CRASH_IN_GROWTH);
	for_each_group(group) {
		uint32_t smallest = grow_disks(group);

		touch_blocks(group, group->known->blocks, UINT32_MAX);
		/* Nothing else flushes a stripe's side disk, so its old failure would fail the growth. */
		group->disks[SIDE].owes_failed_flush &= layout.is_mirrored;
		must(nvl_raid_grow(group->bdev, &err));
		sim_require(layout.kind == SIM_CONCAT ||
				    group->bdev->blocks == (layout.is_mirrored
								    ? smallest
								    : smallest / layout.strip * layout.strip *
									      layout.members),
			    "the array grows to %" PRIu64 " blocks, and its smallest member has %u",
			    group->bdev->blocks, smallest);
	}
	if (layout.kind == SIM_STRIPED_MIRRORS)
		must(nvl_raid_grow(life.top, &err));
	if (life.top->blocks > before)
		sim_note(SIM_ARRAY_GROWS, 0, life.top->blocks);
	expose_top();
}

static void set_pace(struct group *group)
{
	struct nvl_raid_opts opts = opts_of(group);

	sim_note(SIM_PACE, opts.window, opts.rate);
	nvl_raid_set_pace(group->bdev, opts.window, opts.rate);
}

/* Hosts' writes that are under way must not look like differences. */
void judge_scrub(struct group *group)
{
	struct nvl_raid_scrub_report report = info_of(group).scrub;

	if (!group->scrub_began || report.is_running)
		return;
	if (group->scrub_began > life.last_trouble) {
		sim_note(SIM_SCRUB_UNDER_LOAD_ENDS, group->index, report.is_complete);
		sim_require(!report.differing_blocks,
			    "a scrub finds that the members differ at byte %" PRIu64,
			    report.first_difference);
	}
	group->scrub_began = 0;
}

static void scrub(struct group *group)
{
	enum nvl_raid_scrub kind = (enum nvl_raid_scrub)SIM_PICK(NVL_RAID_SCRUB_STOP, NVL_RAID_SCRUB_CHECK,
								 NVL_RAID_SCRUB_CHECK, NVL_RAID_SCRUB_REPAIR);
	uint32_t began = sim_moment();
	struct nvl_error err;
	int rc = nvl_raid_scrub(group->bdev, kind, NVL_RAID_ANY_SLOT, &err);

	sim_require(!rc || rc == -EBUSY || rc == -ENODEV, "a scrub is refused: %s", err.message);
	if (!rc && kind != NVL_RAID_SCRUB_STOP) {
		sim_note(SIM_SCRUB, group->index, kind);
		group->scrub_began = began;
	}
}

static void heal_member(struct group *group)
{
	for_each_disk(place)
		if (!sim_one_in(4))
			heal_disk(group, place);
}

static void wait_a_while(NVL_UNUSED struct group *group)
{
	nvl_clock_sleep(sim_skewed(2 * MEMBER_TIMEOUT / MSEC) * MSEC);
}

/* As for a live upgrade that is called off. A member in trouble, or a removed one, may still finish what it
 * had. */
static void pause_mirror(struct group *group)
{
	struct nvl_error err;

	if (layout.groups > 1)
		return;
	sim_load_drain();
	begin_work(SIM_CRASH_IN_STOP);

	int rc = nvl_raid_pause(group->bdev, sim_now + 10 * MEMBER_TIMEOUT, &err);
	unsigned changes = life.changes;

	sim_require(!rc || life.last_trouble == SIM_ONGOING, "the mirror does not pause: %s", err.message);
	wait_a_while(group);
	sim_require(life.changes == changes || life.last_trouble == SIM_ONGOING,
		    "a mirror that is paused writes");
	sim_note(SIM_MIRROR_PAUSED, 0, (uint64_t)-rc);
	nvl_raid_resume(group->bdev);
}

static void rest(NVL_UNUSED struct group *group)
{
	bring_to_rest();
}

static void suffer_outage(struct group *group)
{
	/* With no metadata, a start after the first member has failed cannot know that. */
	if (layout.is_mirrored && layout.metadata == SIM_WITH_NO_METADATA)
		return;
	begin_work(SIM_CRASH_IN_OUTAGE);
	begin_outage();
	sim_load_grant((unsigned)sim_between(8, 40));
	nvl_clock_sleep(sim_skewed(60) * group->disks[0].latency);
	if (sim_one_in(3))
		wait_a_while(group);
	end_outage();
}

void administer(void)
{
	static void (*const for_stripes[])(struct group *) = { grow, suffer_outage, rest };
	static void (*const for_mirrors[])(struct group *) = {
		trouble_member,
		trouble_member,
		trouble_member,
		trouble_member,
		heal_member,
		heal_member,
		heal_member,
		remove_member,
		remove_member,
		return_member,
		return_member,
		return_member,
		remove_hanging_member,
		replace_member,
		spoil_block,
		suffer_outage,
		grow,
		set_pace,
		pause_mirror,
		scrub,
		scrub,
		wait_a_while,
		wait_a_while,
		rest,
		rest,
	};
	struct group *group = &groups[sim_below(layout.groups)];

	if (!layout.is_mirrored) {
		for_stripes[sim_below(NVL_COUNT(for_stripes))](group);
		return;
	}
	choose_keeper(group);
	judge_scrub(group);
	for_mirrors[sim_below(NVL_COUNT(for_mirrors))](group);
}
