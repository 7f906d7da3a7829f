/* Arrays: stripes (raid0), concatenations and mirrors (raid1). docs/raid-format.md describes what is stored,
 * and mirror.h how a mirror works.
 *
 * An array is a bdev, and its members are its lower disks. It exists only while it can serve: until then the
 * caller keeps the disks, and tries nvl_raid_assemble again. The caller destroys it like any other bdev,
 * which leaves it clean. Background work does not count in nvl_bdev_in_flight of the array.
 *
 * Functions that take an `err` block, so no reactor may call them. The caller runs at most one of them at a
 * time on each array. They take no lock of the target, and the engine has no thread. Any of them can fail
 * with EIO, ETIMEDOUT or ENOMEM. Sizes are in bytes.
 *
 * A member or a side disk that hangs keeps the array's I/O, also after it has been removed or the array has
 * been destroyed. As in blocking.h, it must not be closed until its nvl_bdev_in_flight is 0. Until then no
 * array takes it, because a late write could land on newer data. */
#pragma once

#include "bdev/bdev.h"
#include "handover/record.h"

#define NVL_RAID_NAME_SIZE 64
#define NVL_RAID_MEMBERS_MAX 255U
#define NVL_RAID_MIRRORS_MAX 8U
/* The size of a side disk. With a superblock, a member's data starts here, rounded up to a block. */
#define NVL_RAID_METADATA_SIZE MIB
/* A mirror's bitmap has a bit for each region. This many limit how far it can grow. */
#define NVL_RAID_REGIONS_MAX 2080768U

#define NVL_RAID_TIMEOUT_DEFAULT (8 * SEC)
#define NVL_RAID_SWEEP_DEFAULT (5 * SEC)
#define NVL_RAID_WINDOW_DEFAULT MIB

/* These values are stored. */
enum nvl_raid_level { NVL_RAID0, NVL_RAID1, NVL_RAID_CONCAT };

/* What a superblock or a side disk says. */
struct nvl_raid_label {
	char name[NVL_RAID_NAME_SIZE];
	struct nvl_uuid uuid;
	enum nvl_raid_level level;
	bool has_superblock;
	bool was_remote; /* this disk was another machine's namespace to whoever wrote the header */
	bool has_remote_member;
	unsigned slot_count;
	unsigned slot; /* of this disk; `slot_count` for a side disk */
	uint32_t block_size;
	uint64_t strip_size, size, generation;
};

/* Only reads. ENOENT if the disk has no superblock, EUCLEAN if both copies are damaged, and ENOTSUP if it
 * needs a newer release. It reads side disks too. */
int nvl_raid_probe(struct nvl_bdev *disk, uint64_t timeout, struct nvl_raid_label *label,
		   struct nvl_error *err);

/* Erases the superblock of a disk that is in no open array, or what a side disk holds. */
int nvl_raid_erase(struct nvl_bdev *disk, uint64_t timeout, struct nvl_error *err);

struct nvl_raid_opts {
	const char *name;     /* of the bdev; 1 to 63 bytes */
	struct nvl_uuid uuid; /* null for a random one, or when assembling for that of the first disk */
	bool has_superblock;

	/* May be NULL. A disk of NVL_RAID_METADATA_SIZE, with blocks of 512 or 4096 bytes, that stays with
	 * the machine. The caller owns it, and keeps it open for as long as the array is.
	 *
	 * Without a superblock it holds all the metadata. If there is none either, the metadata is only in
	 * memory: the array can only be created, and a mirror then makes all members equal to the first.
	 *
	 * With a superblock it is a mirror's witness. A member that has failed cannot know that it is stale,
	 * so only a witness lets a mirror start without a current member and without force. Stripes with a
	 * superblock ignore it. */
	struct nvl_bdev *side;

	/* These only matter to nvl_raid_create. */
	enum nvl_raid_level level;
	uint64_t strip_size;  /* a power of 2 of at least a block; 0 for a mirror */
	uint64_t region_size; /* rounded up to a power of 2 of blocks; 0 to choose it by the size */
	bool are_equal;	      /* the members are known to hold the same bytes, so no resync is needed */
	bool copies_first; /* a mirror's first disk holds data: only it is read until the others are rebuilt
			    */

	/* These only matter to nvl_raid_assemble. */
	bool may_degrade;	 /* the caller has waited long enough for missing members */
	bool force;		 /* the admin vouches for the disks; see nvl_raid_assemble */
	struct nvl_bdev *winner; /* with `force`: NULL, or the member whose history counts */
	bool ram_has_survived;	 /* volatile members still hold their data, as after a live upgrade */
	struct nvl_reader saved; /* the array's object in the record of that upgrade, or absent */

	/* These only matter to mirrors, and 0 stands for the default. A member is dropped once it is
	 * `timeout` behind another. A region's bit is cleared after one or two `sweep_period` without a
	 * write. */
	uint64_t timeout, sweep_period;
	uint64_t window, rate; /* as for nvl_raid_set_pace */
};

/* Makes a new array of `count` disks, in this order. It is open, and usable at once. For a mirror all but
 * one may be NULL, which makes empty slots.
 *
 * It overwrites the side disk, and with a superblock the start of each member: the caller has checked that
 * they hold nothing of value. A new mirror's members are all current, and become equal to
 * the first that works; see `copies_first`.
 *
 * EINVAL for a bad name, count or strip, unequal block sizes, or a shared disk in a mirror or under a
 * superblock. EROFS for such a disk that is read-only. ENOSPC if a disk is too small, EBUSY if it has a user.
 */
int nvl_raid_create(const struct nvl_raid_opts *opts, struct nvl_bdev *const *disks, unsigned count,
		    struct nvl_bdev **out, struct nvl_error *err);

/* Opens an array from whichever of its disks are there. Entries of `disks` may be NULL. With a superblock
 * their order does not matter. Without one, `disks[i]` is for slot i, and must have the UUID that it had.
 *
 * Disks that are not members (any more), or that cannot be read, count as missing and are not claimed;
 * nvl_raid_slot_of tells, and the caller may nvl_raid_add them. Stale members catch up by themselves. A
 * volatile member without a superblock is rebuilt, unless `ram_has_survived`.
 *
 * After these errors nothing has been written, except a note that another machine has taken over. `err` has
 * the reason in words for the admin:
 *
 *   ENOENT   There is no metadata of this array, or all its data was in RAM. The caller may create it.
 *   EAGAIN   A current member of a mirror is missing, and `may_degrade` would start it.
 *   ENODEV   It must wait for a member, however long that takes. A stripe needs all of them. A mirror waits
 *            if only stale members are there, if no witness tells that the missing ones are not newer, or if
 *            another machine may have taken it over: a missing current member is remote, or this is the
 *            machine of the remote member. `force` starts a mirror if any member was ever complete.
 *   EUCLEAN  The members were written separately, or the metadata is damaged. `force` with a `winner` settles
 *            the first; the others are then REFUSED until nvl_raid_add overwrites them.
 *   ENOTSUP  It needs a newer release. */
int nvl_raid_assemble(const struct nvl_raid_opts *opts, struct nvl_bdev *const *disks, unsigned count,
		      struct nvl_bdev **out, struct nvl_error *err);

/* After an upgrade, in place of nvl_raid_assemble, for an array whose metadata was only in memory. That is so
 * if `opts->saved` has a "header". ENODEV if a current member is missing. */
int nvl_raid_take_over(const struct nvl_raid_opts *opts, struct nvl_bdev *const *disks, unsigned count,
		       struct nvl_bdev **out, struct nvl_error *err);

/* Uses the space that all members have gained, and resizes the bdev. Succeeds if there is none. A
 * concatenation with a superblock appends what any member has gained; without one, only what the last has. */
int nvl_raid_grow(struct nvl_bdev *array, struct nvl_error *err);

/* The calls from here to the queries are for mirrors. They fail with EINVAL for other arrays, or do nothing.
 */

#define NVL_RAID_ANY_SLOT UINT_MAX

enum nvl_raid_admission {
	NVL_RAID_RETURNING, /* only a member that is known; ENOENT for other disks, and for retired ones */
	NVL_RAID_NEW,	    /* also any other disk, which is overwritten: the caller has checked it */
	NVL_RAID_OVERWRITE, /* any disk, also one that was written separately; it is always rebuilt whole */
};

/* Gives the mirror a disk, which then catches up in the background. A member that returns goes to its old
 * slot and gets only what it missed. Another disk takes `slot`, which must have no disk; NVL_RAID_ANY_SLOT
 * prefers an empty one. The disk may be a FAILED or REFUSED member, which is then tried again at once.
 *
 * EUCLEAN if it was written separately, EXFULL if there is no such slot, EEXIST if it is a working member,
 * and otherwise as nvl_raid_create. A member that stays attached needs no call: it is taken back when it
 * works. */
int nvl_raid_add(struct nvl_bdev *array, struct nvl_bdev *disk, unsigned slot,
		 enum nvl_raid_admission admission, struct nvl_error *err);

/* Whether the slot's member should have the mirror's present data at this offset. It blocks. */
bool nvl_raid_has_given(struct nvl_bdev *array, unsigned slot, uint64_t offset);

enum nvl_raid_removal {
	NVL_RAID_LOST,	    /* the disk goes away, and is welcome back */
	NVL_RAID_RETIRED,   /* only nvl_raid_add with NVL_RAID_NEW takes it back, still with what it missed */
	NVL_RAID_FORGOTTEN, /* the slot becomes empty, and the bitmap no longer keeps what it misses */
};

/* Releases the slot's disk, if it has one. EBUSY for the last current member: destroy the array instead. It
 * does not wait for a member that hangs. If the metadata cannot be written, the disk is released all the
 * same, and writes wait or fail until it can. */
int nvl_raid_remove(struct nvl_bdev *array, unsigned slot, enum nvl_raid_removal removal,
		    struct nvl_error *err);

enum nvl_raid_scrub { NVL_RAID_SCRUB_STOP, NVL_RAID_SCRUB_CHECK, NVL_RAID_SCRUB_REPAIR };

/* Starts or stops comparing the current members in the background. Both kinds rewrite blocks that a member
 * cannot read. A repair takes each block from slot `source`, or with NVL_RAID_ANY_SLOT from the majority, or
 * else from the first. EBUSY while a scrub, a resync or a rebuild runs; ENODEV with one current member. A
 * scrub pauses for a later rebuild, and does not go on after a restart. */
int nvl_raid_scrub(struct nvl_bdev *array, enum nvl_raid_scrub kind, unsigned source, struct nvl_error *err);

/* Background work goes in steps of `window` (at most 2 MiB; 0 for the default), at `rate` bytes a second (0
 * for no limit). It applies at once, also to work that runs. Any thread may call it. */
void nvl_raid_set_pace(struct nvl_bdev *array, uint64_t window, uint64_t rate);

/* For a live upgrade, once the array has no I/O. Pausing stores how far a rebuild or a resync has come, and
 * otherwise flushes nothing. The mirror then sends its disks nothing until it is resumed. After ETIMEDOUT it
 * is not paused. Resuming is harmless then.
 */
int nvl_raid_pause(struct nvl_bdev *array, uint64_t deadline, struct nvl_error *err);
void nvl_raid_resume(struct nvl_bdev *array);

/* Stops the mirror because another machine has taken it over. All I/O then fails, and only force assembles it
 * again. The mirror does this by itself when it finds that a remote member was forced elsewhere. */
int nvl_raid_supersede(struct nvl_bdev *array, struct nvl_error *err);

/* Queries. Any thread may call them, and they never wait for a disk. */

enum nvl_raid_process { NVL_RAID_IDLE, NVL_RAID_RESYNC, NVL_RAID_REBUILD, NVL_RAID_SCRUB };

struct nvl_raid_scrub_report {
	enum nvl_raid_scrub kind; /* of the running or the last one; STOP if there has been none */
	bool is_running, is_complete;
	uint64_t differing_blocks, repaired_blocks;
	uint64_t first_difference; /* an offset; only valid with `differing_blocks` */
};

struct nvl_raid_info {
	struct nvl_raid_label label; /* `slot` has no meaning */
	unsigned attached, current;  /* members that have a disk, and those of them that have all the data */
	bool is_degraded;	     /* a mirror with fewer current members than slots */
	bool is_superseded;
	bool is_failing; /* its last attempt to write metadata failed, on the side disk or on all members */

	/* The rest is for mirrors. */
	uint64_t region_size, max_size;
	uint64_t regions, dirty_regions, unsynced_regions;
	enum nvl_raid_process process;
	unsigned target;		     /* the first slot that is being rebuilt */
	uint64_t process_done, process_size; /* in bytes */
	uint64_t window, rate;
	struct nvl_raid_scrub_report scrub;

	/* These count from when it was opened. */
	uint64_t bitmap_writes;
	uint64_t synced_bytes;	    /* that resyncs and rebuilds have gone through */
	uint64_t unreadable_blocks; /* how often no member could read a block */
};

enum nvl_raid_member_state {
	NVL_RAID_EMPTY,
	NVL_RAID_MISSING, /* it has no disk, and the bitmap keeps what it misses */
	NVL_RAID_FAILED,  /* it gets no I/O, and is tried again after 1/8 to 8 times the timeout */
	NVL_RAID_REFUSED, /* it was written separately, or holds something else now; see `reason` */
	NVL_RAID_REBUILDING,
	NVL_RAID_CURRENT,
};

struct nvl_raid_member_info {
	enum nvl_raid_member_state state;
	struct nvl_bdev *disk; /* NULL if it has none; valid until the slot is changed */
	struct nvl_uuid uuid;  /* of the disk, when it was last seen */
	uint64_t data_offset, data_size;
	bool is_remote, is_retired;
	const char *reason;		/* a constant phrase that says why it is FAILED or REFUSED, or NULL */
	uint64_t read_errors, failures; /* since the array was opened; a failure is being dropped */
};

extern const char *const nvl_raid_level_names[], *const nvl_raid_process_names[],
							 *const nvl_raid_member_state_names[];

bool nvl_bdev_is_raid(const struct nvl_bdev *bdev);
void nvl_raid_get_info(const struct nvl_bdev *array, struct nvl_raid_info *info);
void nvl_raid_get_member(const struct nvl_bdev *array, unsigned slot, struct nvl_raid_member_info *info);
/* Returns NVL_RAID_ANY_SLOT if the disk is not attached to the array. */
unsigned nvl_raid_slot_of(const struct nvl_bdev *array, const struct nvl_bdev *disk);
