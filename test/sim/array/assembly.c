/* Starting and stopping the process and its arrays, from all of their disks or from some. */
#include "array.h"

struct life life;

void start_life(void)
{
	life = (struct life){ 0 };
	sim_start_reactors(&life.reactors);
	for_each_group(group) {
		group->scrub_began = 0;
		for_each_disk(place) {
			group->members[place].calm_since = 0;
			group->members[place].was_away = false;
			sim_volatile_open(&group->disks[place], &life.reactors);
		}
	}
	sim_load_start(&life.reactors, groups[0].disks[0].latency);
}

void end_life(void)
{
	sim_load_stop();
	for_each_group(group)
		for_each_disk(place)
			sim_volatile_close(&group->disks[place]);
	sim_stop_reactors(&life.reactors);
}

struct nvl_raid_opts opts_of(const struct group *group)
{
	enum nvl_raid_level stripe = layout.kind == SIM_CONCAT ? NVL_RAID_CONCAT : NVL_RAID0;
	struct nvl_raid_opts opts = {
		.name = group->index ? "second" : "first",
		.uuid.bytes = { 0xa1, (uint8_t)group->index },
		.has_superblock = layout.has_superblock,
		.side = layout.has_side ? group->disks[SIDE].bdev : NULL,
		.level = layout.is_mirrored ? NVL_RAID1 : stripe,
		.strip_size = layout.is_mirrored ? 0 : layout.strip * layout.block_size,
		.region_size = layout.is_mirrored ? layout.region * layout.block_size : 0,
		.copies_first = !layout.has_superblock,
		.timeout = MEMBER_TIMEOUT,
		.sweep_period = layout.sweep_period,
	};

	opts.window = layout.window ? 0 : SIM_PICK(0, 4, 16) * layout.block_size;
	/* A slow pace lets hosts, trouble and crashes meet a copy that is half done. */
	opts.rate = layout.window ? 0 : SIM_PICK(0, 0, 400, 10000) * layout.block_size;
	return opts;
}

static void create(struct group *group)
{
	struct nvl_raid_opts opts = opts_of(group);
	struct nvl_bdev *disks[MEMBERS];

	begin_work(SIM_CRASH_IN_CREATION);
	touch_blocks(group, 0, UINT32_MAX);
	for_each_slot(slot)
	{
		disks[slot] = group->disks[slot].bdev;
		group->known->members[slot].given = opts.copies_first && slot ? 0 : ALL_REGIONS;
	}
	must(nvl_raid_create(&opts, disks, layout.members, &group->bdev, &err));
	group->known->exists = layout.metadata != SIM_WITH_NO_METADATA;
}

int assemble(struct group *group, const struct nvl_raid_opts *opts, unsigned present, struct nvl_error *err)
{
	unsigned shift = layout.has_superblock ? (unsigned)sim_below(layout.members) : 0,
		 changes = life.changes;
	struct nvl_bdev *disks[MEMBERS];

	for_each_slot(slot) disks[(slot + shift) % layout.members] =
		present >> slot & 1 ? group->disks[slot].bdev : NULL;

	int rc = nvl_raid_assemble(opts, disks, layout.members, &group->bdev, err);

	sim_note(opts->force ? SIM_START_FORCED : SIM_ASSEMBLY, group->index * 10 + present, (uint64_t)-rc);
	if (rc)
		group->bdev = NULL;
	/* The first of two mirrors may be writing meanwhile. */
	sim_require(!rc || is_outage() || group->index || life.changes == changes,
		    "a start that is refused writes to the disks: %s", err->message);
	return rc;
}

/* Returns 1 if the promises demand a start, -1 if they forbid one, and otherwise 0. */
static int must_start(const struct view *view, bool may_degrade)
{
	if (!view->current)
		return -1;
	if (!view->missing_current && !view->missing_rebuilding)
		return 1;
	if (view->present == (1U << layout.members) - 1)
		return may_degrade;
	if (layout.is_mirrored && layout.has_side && may_degrade)
		return 1;
	return view->missing_current ? -1 : 0;
}

static void learn_from(struct group *group, const struct view *view)
{
	if (view->dirty_regions)
		sim_note(SIM_START_UNCLEAN, group->index, view->dirty_regions);
	if (view->has_torn_bitmap) {
		sim_note(SIM_START_WITH_TORN_BITMAP, group->index, 0);
		touch_blocks(group, 0, UINT32_MAX);
	}
	for_each_slot(slot)
	{
		uint32_t *given = &group->known->members[slot].given;
		uint64_t recorded = view->newest->slots[slot].given;

		group->members[slot].was_away = !(view->current >> slot & 1);
		if (view->standing[slot] < CHECK_CURRENT || view->standing[slot] > CHECK_REBUILDING ||
		    !(view->present >> slot & 1))
			continue;
		if (recorded && recorded < check_array_regions(view->newest))
			sim_note(SIM_REBUILD_RESUMES, slot, recorded);
		*given = (uint32_t)NVL_MAX(*given, NVL_MIN(recorded, ALL_REGIONS));
	}
}

static bool try_to_start(struct group *group, unsigned present, bool may_degrade)
{
	const struct view *view = view_disks(group, present, "at a start");
	struct nvl_raid_opts opts = opts_of(group);
	int expected = must_start(view, may_degrade);
	bool has_only_stale = !view->current, lacks_one = view->missing_current;
	struct nvl_error err;

	if (expected >= 0 && layout.is_mirrored)
		learn_from(group, view);
	opts.may_degrade = may_degrade;

	int rc = assemble(group, &opts, present, &err);

	sim_require(rc || expected >= 0, "the array starts %s",
		    has_only_stale ? "from stale members"
				   : "without a current member, too early or unforced");
	sim_require(!rc || is_outage() ||
			    (expected <= 0 && (rc == -EAGAIN || rc == -ENODEV || rc == -ENOENT)) ||
			    (has_only_stale && rc == -EUCLEAN && !layout.has_side),
		    "the array does not start: %s", err.message);
	if (rc)
		sim_note(has_only_stale ? SIM_START_WITH_ONLY_STALE : SIM_START_WAITS, group->index, present);
	else if (lacks_one)
		sim_note(SIM_START_DEGRADED, group->index, present);
	return !rc;
}

/* Members that cannot be read count as missing, so only the data is judged. */
static bool start_in_outage(struct group *group)
{
	bool has_started;

	sim_note(SIM_START_IN_OUTAGE, group->index, 0);
	/* The engine may go by any of the bitmaps. */
	touch_blocks(group, 0, UINT32_MAX);
	begin_outage();
	has_started = try_to_start(group, ALL_MEMBERS, true);
	heal_disks();
	if (!has_started)
		await_idle_disks();
	return has_started;
}

/* A power cut does this too, but rarely. */
static void tear_bitmap(struct group *group)
{
	unsigned place = layout.has_superblock ? (unsigned)sim_below(layout.members) : SIDE;

	sim_media_flip(&group->disks[place].media, BITMAP_OFFSET + sim_below(512), 1);
	touch_blocks(group, 0, UINT32_MAX);
}

static void start_group(struct group *group)
{
	bool has_all = group->known->witness_may_lag || sim_one_in(2);
	unsigned present = has_all ? ALL_MEMBERS : (unsigned)sim_between(1, (1U << layout.members) - 1);

	if (!group->known->exists) {
		create(group);
		return;
	}
	if (layout.is_mirrored && sim_one_in(12))
		tear_bitmap(group);
	begin_work(SIM_CRASH_IN_ASSEMBLY);
	if (layout.groups == 1 && !group->known->witness_may_lag && sim_one_in(10) && start_in_outage(group))
		return;
	if (group->known->witness_may_lag)
		present = ALL_MEMBERS;
	if (try_to_start(group, present, false) || try_to_start(group, present, true))
		return;
	sim_require(try_to_start(group, ALL_MEMBERS, true), "the array does not start from all its disks");
}

void expose_top(void)
{
	for_each_group(group) {
		sim_require(group->bdev->blocks >= group->known->blocks, "the array has shrunk");
		group->known->blocks = (uint32_t)group->bdev->blocks;
	}
	sim_load.disks[0] = (struct sim_loaded){ .bdev = life.top,
						 .contents = &known.contents,
						 .blocks = (uint32_t)life.top->blocks - layout.window };
}

void start_arrays(void)
{
	for_each_group(group)
		start_group(group);
	life.top = groups[0].bdev;
	if (layout.kind == SIM_STRIPED_MIRRORS) {
		struct nvl_raid_opts opts = { .name = "top",
					      .level = NVL_RAID0,
					      .strip_size = layout.strip * layout.block_size };
		struct nvl_bdev *mirrors[] = { groups[0].bdev, groups[1].bdev };

		must(nvl_raid_create(&opts, mirrors, GROUPS, &life.top, &err));
	}
	expose_top();
	if (is_outage())
		end_outage();
	else
		for_each_group(group)
			choose_keeper(group);
}

/* Members may still fail or hang. */
void stop_arrays(void)
{
	uint32_t begun;

	sim_load_drain();
	sim_load.disks[0].bdev = NULL;
	nvl_reactors_sync(&life.reactors);
	sim_require(!nvl_bdev_in_flight(life.top), "the array counts I/O that no host has");
	begin_work(SIM_CRASH_IN_STOP);
	begun = sim_moment();
	if (layout.kind == SIM_STRIPED_MIRRORS)
		sim_require(!nvl_bdev_destroy(life.top), "the stripe does not close");
	for_each_group(group) {
		sim_require(!nvl_bdev_destroy(group->bdev),
			    "the array does not close, though a current member works");
		group->bdev = NULL;
	}
	/* A stripe leaves flushing to whoever closes its members. */
	if (layout.is_mirrored) {
		sim_contents_flushed(&known.contents, begun);
		note_flush(begun);
	}
	life.top = NULL;
	heal_disks();
	await_idle_disks();
}
