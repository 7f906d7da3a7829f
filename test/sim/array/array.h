/* The simulator's scenario for arrays: what its files share.
 *
 * Most promises hold "while a current member works". So each mirror has a keeper: a member that the engine
 * has called current, and that is spared all trouble. Hosts may then see no error, whatever befalls the other
 * members. The keeper changes often. In an outage there is none, and only the data is judged. */
#pragma once

#include "../../../app/check/array.h"
#include "../crash.h"
#include "../load.h"
#include "../machine.h"
#include "../random.h"
#include "../trace.h"
#include "raid/raid.h"
#include "util/clock.h"

#define GROUPS 2
#define MEMBERS 3
/* The side disk's place among a group's disks. */
#define SIDE MEMBERS
#define ALL_MEMBERS ((1U << MEMBERS) - 1)
#define REGIONS_MAX (4064 + SIM_CONTENT_BLOCKS)
#define BITMAP_OFFSET (512 * KIB)
#define ALL_REGIONS UINT32_MAX

#define MEMBER_TIMEOUT (300 * MSEC)
#define PATIENCE ((layout.window ? 1200 : 60) * SEC)

/* What a run keeps to. */
struct layout {
	enum sim_event kind;	 /* from SIM_MIRROR to SIM_STRIPED_MIRRORS */
	enum sim_event metadata; /* from SIM_WITH_WITNESS to SIM_WITH_NO_METADATA */
	bool is_mirrored, has_superblock, has_side;
	unsigned groups, members;
	/* The rest is in blocks. */
	uint32_t block_size, data_offset, strip, region;
	uint32_t window; /* comes before the model's blocks, so that these lie in two sectors of the bitmap */
	uint32_t capacity; /* no member has more data than the window and this */
	uint64_t sweep_period;
};
extern struct layout layout;

/* The model, which a crash turns back with the disks. */
struct knowledge {
	struct group_knowledge {
		bool exists;
		bool witness_may_lag;
		uint32_t blocks; /* it has at least these */
		/* The regions that were written since the mirror was last known to be clean. */
		bool is_touched[REGIONS_MAX];
		/* So many other regions may be dirty too: background work can meet the loss of a member
		 * anywhere. */
		unsigned allowance;
		struct {
			uint32_t given;	      /* so many regions need no copy, unless they are touched */
			bool may_be_stranger; /* the engine need not know it */
		} members[MEMBERS];
	} groups[GROUPS];
	/* 0, or the moment when a member lost writes that no flush has made up for yet. After a crash before
	 * the engine has recorded that, nobody could know. */
	uint32_t cache_lost_at;
	uint16_t old_bytes; /* the write that stands for whatever the disks held */
	struct sim_contents contents;
};
extern struct knowledge known;

/* An array that lies on simulated disks. A stripe over mirrors has two. Disk N is always in slot N. */
struct group {
	struct sim_volatile_disk disks[MEMBERS + 1];
	struct group_knowledge *known;
	unsigned index;
	struct nvl_bdev *bdev; /* NULL while it is closed */
	unsigned keeper;
	struct {
		uint64_t calm_since; /* SIM_NEVER while it has trouble */
		bool was_away;
	} members[MEMBERS + 1];
	uint32_t scrub_began; /* a moment; 0 if the last scrub has been judged */
};
extern struct group groups[GROUPS];

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is declared */
#define for_each_group(group) for (struct group *group = groups; group < groups + layout.groups; group++)
#define for_each_slot(slot) for (unsigned slot = 0; slot < layout.members; slot++)
#define for_each_disk(place)                                                                                 \
	for (unsigned place = 0; place <= SIDE; place++)                                                     \
		if (place < layout.members || (place == SIDE && layout.has_side))
/* NOLINTEND(bugprone-macro-parentheses) */

/* One life of the process. */
struct life {
	struct nvl_reactors reactors;
	struct nvl_bdev *top;
	uint32_t outage_until; /* a moment, or SIM_ONGOING; a failure of what began before has a cause */
	uint32_t last_trouble; /* the moment of the last rest, or SIM_ONGOING after trouble or a removal */
	bool has_lost_writes;  /* with their last copy */
	bool is_staged;	       /* the disks hold what no crash could explain, so there is none */
	unsigned changes;      /* how often a disk has begun or ended anything but a read or a flush */
	bool has_met_bad_block;
};
extern struct life life;

static inline bool is_outage(void)
{
	return life.outage_until == SIM_ONGOING;
}

static inline struct group *group_of(const struct sim_volatile_disk *disk)
{
	return &groups[disk->number / (MEMBERS + 1)];
}

static inline unsigned place_of(const struct sim_volatile_disk *disk)
{
	return disk->number % (MEMBERS + 1);
}

static inline struct nvl_raid_info info_of(const struct group *group)
{
	struct nvl_raid_info info;

	nvl_raid_get_info(group->bdev, &info);
	return info;
}

static inline enum nvl_raid_member_state state_of(const struct group *group, unsigned slot)
{
	struct nvl_raid_member_info info;

	nvl_raid_get_member(group->bdev, slot, &info);
	return info.state;
}

static inline bool is_attached(const struct group *group, unsigned slot)
{
	return nvl_raid_slot_of(group->bdev, group->disks[slot].bdev) == slot;
}

/* hosts.c: what hosts may see, beyond what contents.h judges. */
void watch_hosts(void);
void forget_readings(void);
void interrupt_hosts(bool loses_unflushed);
void lose_unflushed_writes(void);
void note_flush(uint32_t begun);
/* Returns NULL if a member that is current after a crash may hold this value. */
const char *judge_survivor(uint32_t block, uint64_t value, bool after_power_cut);
void touch_blocks(struct group *group, uint64_t first, uint64_t end);
/* Returns false if a mirror's block is outside the model. */
bool find_model_block(const struct group *group, uint32_t block, uint32_t *in_model);
bool is_being_written(const struct group *group, uint32_t block);
void read_everything(void);

/* steps.c: what the disks are asked to do, and when to crash. */
void plan_array_crash(bool is_last_life);
bool aims_at_stop(void);
void begin_work(enum sim_event work);
void watch_member(struct sim_volatile_disk *disk, const struct nvl_bdev_io *io);

/* view.c: what nvlane-check sees on some of a group's disks. */
struct view {
	const struct sim_media *media[MEMBERS + 1];
	struct check_array headers[MEMBERS + 1];
	const struct check_array *newest;      /* NULL if none of them has a header */
	enum check_standing standing[MEMBERS]; /* also of those that are not present */
	unsigned present, current;	       /* a bit for each slot */
	unsigned missing_current, missing_rebuilding;
	bool has_torn_bitmap;
	uint32_t dirty_regions;
};

/* Both end the run unless a start from the members in `present` would keep every promise. A view lasts until
 * the next one. */
const struct view *view_disks(const struct group *group, unsigned present, const char *when);
void view_after_crash(const struct group *group, bool cuts_power);

/* assembly.c: starting and stopping. */
void start_life(void);
void end_life(void);
void start_arrays(void);
void stop_arrays(void);
void expose_top(void);
struct nvl_raid_opts opts_of(const struct group *group);
int assemble(struct group *group, const struct nvl_raid_opts *opts, unsigned present, struct nvl_error *err);

/* trouble.c */
void trouble_member(struct group *group);
void hang_disk(struct group *group, unsigned place);
void spoil_block(struct group *group);
void heal_disk(struct group *group, unsigned place);
void heal_disks(void);
void await_idle_disks(void);
void choose_keeper(struct group *group);
void begin_outage(void);
void end_outage(void);
void note_lost_member_cache(struct sim_volatile_disk *disk);
/* Returns false if the keeper is the only member that `fits`, which may be NULL. */
bool pick_other_member(const struct group *group, bool (*fits)(const struct group *, unsigned),
		       unsigned *slot);

/* admin.c */
void administer(void);
void bring_back(struct group *group, unsigned slot);
void judge_scrub(struct group *group);

/* rest.c: when all is well again. */
void bring_to_rest(void);
void decay_and_scrub(struct group *group);

/* split.c */
void split_brain(struct group *group);
