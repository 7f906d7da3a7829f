/* A run on an array: several lives of a process, most of which end in a crash. */
#include "array.h"

#include "../scenario.h"

#define LIVES_MAX 4
#define TURNS_MAX 12
#define CREDIT_MAX 16
#define LONG_BITMAP_PERIOD 200
#define REGIONS_PER_SECTOR 4064

struct layout layout;
struct knowledge known;
struct group groups[GROUPS];

static void draw_layout(bool has_long_bitmap)
{
	layout = (struct layout){ .kind = sim_one_in(4) ? (enum sim_event)sim_between(SIM_STRIPE,
										      SIM_STRIPED_MIRRORS)
							: SIM_MIRROR };
	if (has_long_bitmap)
		layout.kind = SIM_MIRROR;
	layout.metadata =
		(enum sim_event)SIM_PICK(SIM_WITH_WITNESS, SIM_WITH_WITNESS, SIM_WITH_SUPERBLOCK_ONLY,
					 SIM_WITH_SIDE_FILE_ONLY, SIM_WITH_SIDE_FILE_ONLY);
	/* A concatenation without metadata cannot know what its members' sizes were. */
	if (layout.kind != SIM_CONCAT && sim_one_in(16))
		layout.metadata = SIM_WITH_NO_METADATA;
	layout.is_mirrored = layout.kind == SIM_MIRROR || layout.kind == SIM_STRIPED_MIRRORS;
	layout.has_superblock = layout.metadata <= SIM_WITH_SUPERBLOCK_ONLY;
	layout.has_side = layout.metadata == SIM_WITH_WITNESS || layout.metadata == SIM_WITH_SIDE_FILE_ONLY;
	layout.groups = layout.kind == SIM_STRIPED_MIRRORS ? GROUPS : 1;
	layout.members = layout.groups == 1 && sim_one_in(3) ? MEMBERS : 2;
	layout.block_size = (uint32_t)SIM_PICK(512, 512, 512, 4096);
	layout.strip = (uint32_t)SIM_PICK(2, 4, 8);
	layout.region = (uint32_t)SIM_PICK(2, 4, 8, 16);
	if (has_long_bitmap) {
		layout.block_size = 512;
		layout.region = 1;
		layout.window = REGIONS_PER_SECTOR - 24;
		sim_note(SIM_LONG_BITMAP, 0, 0);
	}
	layout.data_offset =
		layout.has_superblock ? (uint32_t)(NVL_RAID_METADATA_SIZE / layout.block_size) : 0;
	layout.capacity = SIM_CONTENT_BLOCKS / (layout.is_mirrored ? GROUPS : layout.members);
	layout.sweep_period =
		has_long_bitmap ? 200 * MSEC : SIM_PICK(300 * USEC, 2 * MSEC, 20 * MSEC, 200 * MSEC);
	sim_note(layout.kind, layout.block_size, layout.region);
	sim_note(layout.metadata, 0, 0);
	if (layout.members == MEMBERS)
		sim_note(SIM_THREE_MEMBERS, 0, 0);
}

static void make_disks(struct group *group)
{
	uint32_t least = (uint32_t)sim_between(layout.capacity / 4, layout.capacity / 2);

	group->index = (unsigned)(group - groups);
	group->known = &known.groups[group->index];
	group->keeper = 0;
	for_each_disk(place) {
		struct sim_volatile_disk *disk = &group->disks[place];
		unsigned number = group->index * (MEMBERS + 1) + place;
		uint32_t block_size = place == SIDE ? (uint32_t)SIM_PICK(512, 4096, 4096) : layout.block_size;
		uint32_t blocks = layout.data_offset + layout.window + least + (uint32_t)sim_below(8);

		sim_volatile_init(disk, number, block_size,
				  place == SIDE ? (uint32_t)(NVL_RAID_METADATA_SIZE / block_size) : blocks,
				  SIM_OLD_BYTES + number);
		disk->media.garbles_from = 0;
		disk->on_step = watch_member;
		disk->on_cache_lost = note_lost_member_cache;
		sim_crash_keep_disk(disk);
	}
}

/* A new array holds anything, except that a mirror without a superblock keeps its first member's data. */
static void fill_disks(void)
{
	uint16_t adopted = sim_write_begin(false);

	sim_write_end(adopted, true, true);
	known.old_bytes = sim_write_begin(true);
	sim_write_allow_old_bytes(known.old_bytes);
	sim_write_end(known.old_bytes, true, true);
	sim_contents_add(&known.contents, (struct sim_blocks){ 0, SIM_CONTENT_BLOCKS }, known.old_bytes);
	for (uint32_t block = 0;
	     layout.kind == SIM_MIRROR && !layout.has_superblock && block < layout.capacity / 4; block++) {
		struct sim_media *media = &groups[0].disks[0].media;

		media->cached[layout.window + block] = media->durable[layout.window + block] =
			sim_write_value(adopted, block);
		sim_contents_settle(&known.contents, block, sim_write_value(adopted, block));
	}
}

static void take_turn(void)
{
	uint64_t latency = groups[0].disks[0].latency;

	begin_work(SIM_CRASH_IN_SERVICE);
	sim_load_grant((unsigned)sim_between(2, CREDIT_MAX));
	if (sim_one_in(4)) {
		unsigned reactor = (unsigned)sim_below(life.reactors.count);

		sim_stall_reactor(reactor, sim_skewed(30) * latency);
	}
	nvl_clock_sleep(sim_skewed(40) * latency);
	if (sim_one_in(6))
		read_everything();
	administer();
}

static void stop_clean(void)
{
	sim_load_grant((unsigned)sim_between(2, CREDIT_MAX));
	nvl_clock_sleep(10 * groups[0].disks[0].latency);
	stop_arrays();
	for_each_group(group)
		sim_require(!group->known->exists ||
				    !view_disks(group, ALL_MEMBERS, "after a stop")->dirty_regions,
			    "a clean stop leaves dirty regions");
	sim_note(SIM_CLEAN_STOP, 0, 0);
}

static void end_last_life(void)
{
	bring_to_rest();
	if (layout.kind == SIM_MIRROR && sim_one_in(4))
		decay_and_scrub(&groups[0]);
	if (layout.kind == SIM_MIRROR && groups[0].known->exists && sim_one_in(3))
		split_brain(&groups[0]);
	stop_clean();
}

static void live(bool is_last)
{
	plan_array_crash(is_last);
	start_life();
	start_arrays();
	if (sim_one_in(2))
		read_everything();
	/* Otherwise few mirrors would ever be whole before their trouble begins. */
	if (!is_last && sim_one_in(2))
		bring_to_rest();
	for (uint64_t left = is_last ? sim_below(TURNS_MAX / 2) : TURNS_MAX; left && !sim_has_crashed();
	     left--)
		take_turn();
	if (is_last) {
		end_last_life();
	} else {
		if (!sim_has_crashed() && !aims_at_stop() && sim_one_in(2))
			sim_crash(sim_one_in(2));
		stop_arrays();
	}
	/* After a clean stop, the power may go. */
	sim_crash(sim_one_in(2));
	end_life();
	interrupt_hosts(sim_crash_turn_back());
}

uint64_t sim_run_array(uint64_t seed, bool print_trace)
{
	sim_random_state = sim_scramble(seed + UINT64_C(0x6a09e667f3bcc909));
	sim_scheduler_reset();
	sim_trace_begin(seed, print_trace);
	sim_memory = (struct sim_memory){ 0 };
	sim_values_reset();
	sim_crash_reset();
	sim_writes_reset();
	known = (struct knowledge){ .contents.as_of = SIM_ONGOING };
	sim_crash_keep(&known, sizeof(known));
	/* These are slow, so they are few, and chance must not leave them out. */
	draw_layout(seed % LONG_BITMAP_PERIOD == 0);
	for_each_group(group)
		make_disks(group);
	fill_disks();
	watch_hosts();
	for (uint64_t lives = sim_between(2, LIVES_MAX); lives; lives--)
		live(lives == 1);
	return sim_trace_end();
}
