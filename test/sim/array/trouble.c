/* What befalls the disks, and which member is spared. */
#include "array.h"

/* By then the engine has heard of every failure that a healed disk had. */
#define AFTERMATH (200 * MSEC)
#define HANG (20 * MEMBER_TIMEOUT)
#define ATTEMPTS_MAX 8

bool pick_other_member(const struct group *group, bool (*fits)(const struct group *, unsigned),
		       unsigned *slot)
{
	for (unsigned i = 0, first = (unsigned)sim_below(layout.members); i < layout.members; i++) {
		*slot = (first + i) % layout.members;
		if (*slot != group->keeper && (!fits || fits(group, *slot)))
			return true;
	}
	return false;
}

static bool is_sound(const struct group *group, unsigned slot)
{
	uint64_t calm_since = group->members[slot].calm_since;

	return calm_since != SIM_NEVER && sim_now >= calm_since + AFTERMATH &&
	       !group->disks[slot].owes_failed_flush && state_of(group, slot) == NVL_RAID_CURRENT;
}

void choose_keeper(struct group *group)
{
	unsigned slot;

	/* With no metadata, each start goes by the first member. */
	if (!layout.is_mirrored || layout.metadata == SIM_WITH_NO_METADATA)
		group->keeper = 0;
	else if (pick_other_member(group, is_sound, &slot))
		group->keeper = slot;
	sim_require(!layout.is_mirrored || is_sound(group, group->keeper),
		    "the mirror has dropped disk %u without a cause", group->disks[group->keeper].number);
}

static void lose_last_copy(void)
{
	sim_note(SIM_LAST_COPY_LOST, 0, 0);
	life.has_lost_writes = true;
	lose_unflushed_writes();
}

void note_lost_member_cache(struct sim_volatile_disk *disk)
{
	if (place_of(disk) == SIDE)
		return;
	known.cache_lost_at = sim_moment();
	if (is_outage())
		lose_last_copy();
}

static void begin_trouble(struct group *group, unsigned place)
{
	group->members[place].calm_since = SIM_NEVER;
	group->members[place].was_away = true;
	group->known->witness_may_lag |= place == SIDE && layout.has_superblock;
	group->known->allowance++;
	life.last_trouble = SIM_ONGOING;
}

static void trouble_disk(struct group *group, unsigned place, uint64_t hang)
{
	struct sim_volatile_disk *disk = &group->disks[place];
	enum sim_event event =
		(enum sim_event)SIM_PICK(SIM_MEMBER_FAILS, SIM_MEMBER_FAILS, SIM_MEMBER_FAILS,
					 SIM_MEMBER_HANGS, SIM_MEMBER_GONE, SIM_MEMBER_REBOOTS);

	if (group->members[place].calm_since == SIM_NEVER)
		return;
	begin_trouble(group, place);
	sim_note(event, disk->number, 0);
	if (event == SIM_MEMBER_FAILS) {
		sim_volatile_disturb(disk, 2 * MEMBER_TIMEOUT);
	} else if (event == SIM_MEMBER_HANGS) {
		disk->stuck_until = sim_now + hang;
	} else if (event == SIM_MEMBER_REBOOTS) {
		disk->reboots = true;
	} else {
		disk->failure_odds = 1;
		disk->failing_ops = ~0U;
		disk->loses_cache = sim_one_in(2);
		nvl_bdev_set_availability(disk->bdev, NVL_BDEV_GONE);
	}
}

void hang_disk(struct group *group, unsigned place)
{
	heal_disk(group, place);
	begin_trouble(group, place);
	sim_note(SIM_MEMBER_HANGS, group->disks[place].number, 0);
	group->disks[place].stuck_until = sim_now + HANG;
}

void trouble_member(struct group *group)
{
	unsigned slot;

	if (layout.metadata == SIM_WITH_WITNESS && sim_one_in(8)) {
		sim_note(SIM_WITNESS_FAILS, group->index, 0);
		trouble_disk(group, SIDE, HANG);
	} else if (pick_other_member(group, is_attached, &slot)) {
		trouble_disk(group, slot, HANG);
		/* Otherwise most hangs would end long before the engine's patience. */
		if (group->disks[slot].stuck_until && !sim_one_in(4)) {
			nvl_clock_sleep(10 * group->disks[slot].latency);
			sim_load_drain();
		}
	}
}

void heal_disk(struct group *group, unsigned place)
{
	struct sim_volatile_disk *disk = &group->disks[place];

	if (group->members[place].calm_since != SIM_NEVER)
		return;
	sim_note(SIM_MEMBER_HEALS, disk->number, 0);
	sim_volatile_heal(disk);
	if (disk->bdev->is_gone)
		nvl_bdev_set_availability(disk->bdev, NVL_BDEV_BACK);
	group->members[place].calm_since = sim_now;
}

void heal_disks(void)
{
	sim_memory.failure_odds = sim_memory.heap_failure_odds = 0;
	for_each_group(group)
		for_each_disk(place)
			heal_disk(group, place);
}

void await_idle_disks(void)
{
	for_each_group(group)
		for_each_disk(place)
			sim_require(nvl_wait_until(!nvl_bdev_in_flight(group->disks[place].bdev), PATIENCE),
				    "disk %u never gets idle", group->disks[place].number);
}

/* A read that meets a bad block is served from another member, and written back. */
void spoil_block(struct group *group)
{
	uint32_t block = layout.window + (uint32_t)sim_below(group->known->blocks - layout.window), in_model;
	unsigned slot;

	if (!pick_other_member(group, is_sound, &slot) || !find_model_block(group, block, &in_model) ||
	    in_model >= sim_load.disks[0].blocks)
		return;

	struct sim_volatile_disk *disk = &group->disks[slot];

	begin_trouble(group, slot);
	life.has_met_bad_block = false;
	disk->bad_block = 1 + layout.data_offset + block;
	for (unsigned reads = 0; reads < 6 && disk->bad_block; reads++)
		sim_load_run(0, NVL_BDEV_READ, (struct sim_blocks){ in_model, 1 });
	if (life.has_met_bad_block) {
		sim_require(nvl_wait_until(!disk->bad_block, PATIENCE),
			    "disk %u keeps a block that it cannot read", disk->number);
		sim_note(SIM_BAD_BLOCK_REWRITTEN, disk->number, block);
	}
	heal_disk(group, slot);
}

void begin_outage(void)
{
	sim_note(SIM_OUTAGE, 0, 0);
	life.outage_until = life.last_trouble = SIM_ONGOING;
	life.has_lost_writes = false;
	if (known.cache_lost_at)
		lose_last_copy();
	if (sim_one_in(6)) {
		/* A read that finds no memory counts as failed, so it may be written back anywhere. */
		for_each_group(group)
			touch_blocks(group, 0, UINT32_MAX);
		*(sim_one_in(2) ? &sim_memory.heap_failure_odds : &sim_memory.failure_odds) =
			(unsigned)sim_between(2, 6);
		return;
	}
	for_each_group(group)
		for_each_disk(place)
			if (place == SIDE ? sim_one_in(3) : !sim_one_in(3))
				trouble_disk(group, place, 3 * MEMBER_TIMEOUT);
}

static bool serves_again(void)
{
	struct sim_blocks all = { 0, sim_load.disks[0].blocks }, one = { (uint32_t)sim_below(all.count), 1 };
	unsigned slot;

	if (sim_load_run(0, NVL_BDEV_WRITE, one) || sim_load_run(0, NVL_BDEV_FLUSH, one) ||
	    sim_load_run(0, NVL_BDEV_READ, all))
		return false;
	for_each_group(group)
		if (layout.is_mirrored &&
		    (info_of(group).is_failing ||
		     !(is_sound(group, group->keeper) || pick_other_member(group, is_sound, &slot))))
			return false;
	return true;
}

void end_outage(void)
{
	heal_disks();
	sim_load_drain();
	nvl_clock_sleep(AFTERMATH);
	for (unsigned attempt = 1; !serves_again(); attempt++) {
		sim_require(attempt < ATTEMPTS_MAX, "the disks work again, but the array does not");
		/* The first flush may only have told of lost writes. */
		nvl_clock_sleep((attempt - 1) * MEMBER_TIMEOUT);
	}
	life.outage_until = sim_moment();
	for_each_group(group)
		choose_keeper(group);
}
