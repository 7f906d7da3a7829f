/* Arrays. An array is a declared disk whose members may be missing. It waits until the engine can open it,
 * and its `live` is then its struct nvl_target_array.
 *
 * Declaring an array opens the one that its members belong to, and makes a new one only if there is none. So
 * the same call works at every start. */
#pragma once

#include "config/kinds.h"
#include "target/arrays.h"

/* The choices of raid_level. SPDK has two names for most, and settling keeps the first. */
enum nvl_level_name { NVL_NAMED_RAID0 = 0, NVL_NAMED_RAID1 = 2, NVL_NAMED_RAID5F = 4, NVL_NAMED_CONCAT = 6 };
extern const char *const nvl_level_names[];

/* In base_bdevs, this and a number stand for an empty slot. */
#define NVL_EMPTY_SLOT "removed_base_bdev_"

struct nvl_array_params {
	struct nvl_bdev_opts disk;
	uint32_t raid_level, strip_size_kb;
	bool superblock, force;

	bool was_assembled;   /* so its metadata must exist, and it is never made anew */
	bool was_found;	      /* by an examination, and no call has declared it since */
	struct nvl_uuid side; /* the name of its side file, or null */
	uint64_t waits_since; /* for missing members; 0 while it has none at all */
	/* These two are set during an attempt that the admin has asked for. */
	bool is_urgent;
	struct nvl_bdev *winner;

	unsigned count;
	/* By slot, once it has been open. The name of an empty slot is empty. */
	char members[NVL_RAID_MEMBERS_MAX][NVL_BDEV_NAME_SIZE];
};

extern const struct nvl_kind nvl_array_kind, nvl_array_options_kind;
extern const struct nvl_param nvl_array_params[];

static inline enum nvl_raid_level nvl_array_level(const struct nvl_array_params *params)
{
	return params->raid_level == NVL_NAMED_RAID0   ? NVL_RAID0
	       : params->raid_level == NVL_NAMED_RAID1 ? NVL_RAID1
						       : NVL_RAID_CONCAT;
}

static inline bool nvl_array_is_mirror(const struct nvl_array_params *params)
{
	return params->raid_level == NVL_NAMED_RAID1;
}

/* These four work on a draft too. `params` may be changed. */
int nvl_array_declare(struct nvl_change *change, struct nvl_array_params *params);
int nvl_array_delete(struct nvl_change *change, const char *name, bool erases);
int nvl_array_add_member(struct nvl_change *change, const char *name, const char *disk_name, bool force);
int nvl_array_remove_member(struct nvl_change *change, const char *disk_name);

/* Serves the array that the disk belongs to, without waiting for other members. A free disk with a superblock
 * brings its array along. With `force`, the disk's data counts, whatever the metadata says. */
int nvl_array_assemble(struct nvl_change *change, const char *disk_name, bool force);

/* These record a mistake and return NULL if there is no such array. The second also wants it open and idle.
 */
struct nvl_object *nvl_array_get(struct nvl_change *change, const char *name, const char *param);
struct nvl_object *nvl_array_get_open(struct nvl_change *change, const char *name, const char *param);
int nvl_array_grow(struct nvl_change *change, struct nvl_object *array);
/* `source` names the member that a repair copies from, or is empty. */
int nvl_array_scrub(struct nvl_change *change, struct nvl_object *array, enum nvl_raid_scrub kind,
		    const char *source);

/* NULL if the slot is empty, or if an examination has not yet found out the name of its disk. */
const char *nvl_array_member_name(const struct nvl_array_params *params, unsigned slot);
/* NULL unless the slot's disk is live. */
struct nvl_object *nvl_array_member(const struct nvl_object *array, unsigned slot);
void nvl_config_record_folders(const struct nvl_config *config, struct nvl_record_folders *folders);
/* Whether an array waits, so that a file's objects which need it should wait too. */
bool nvl_config_awaits_array(const struct nvl_config *config);
/* Logs the members that nothing in a checked file makes. */
void nvl_arrays_warn_of_missing_members(const struct nvl_config *draft);

/* The rest is private to lib/config. */

/* Gives the value of `slow`, a call of the engine that fails into `change->next`, and records its failure. */
#define nvl_array_run(change, array, slow)                                                                   \
	({                                                                                                   \
		nvl_disk_hold((array), true);                                                                \
		int nvl_array_rc = nvl_yielding((change)->config->target, (slow));                           \
		nvl_disk_hold((array), false);                                                               \
		nvl_blame((change), NULL, nvl_array_rc);                                                     \
	})

/* The array that names this disk as a member, or NULL. */
struct nvl_object *nvl_array_of_member(const struct nvl_name *disk);
/* Returns NVL_RAID_ANY_SLOT if no slot has this name. */
unsigned nvl_array_slot_named(const struct nvl_array_params *params, const char *name);
void nvl_array_swap_slots(struct nvl_array_params *params, unsigned one, unsigned other);
void nvl_array_name_unknown_member(struct nvl_array_params *params, unsigned slot);
/* Renews the links and the record of an array whose members have been changed in place. */
void nvl_array_note_members(struct nvl_object *array);
/* The `create` of the kind. */
int nvl_array_open(struct nvl_change *change, struct nvl_object *array);
/* Has the members that are live, and not in the open array, join it. */
void nvl_array_gather(struct nvl_object *array);
/* Drops the attempt of a disk to join. */
void nvl_member_stop_joining(struct nvl_config *config, const char *disk_name);
/* Notes that a live disk has left the array with these parameters, and holds its data. */
void nvl_array_let_go(const struct nvl_array_params *params, struct nvl_object *disk);
/* The `update` of the kind. */
int nvl_array_update_members(struct nvl_object *array, const struct nvl_object *old, struct nvl_error *err);
/* Whether a label is that of the array which these parameters describe. */
bool nvl_array_has_label(const struct nvl_array_params *params, const struct nvl_raid_label *label);
/* Fails with EEXIST if the disk holds anything that an array must not overwrite unforced. It blocks. */
int nvl_array_check_disk_blank(const struct nvl_record_folders *folders, struct nvl_bdev *disk,
			       struct nvl_error *err);
/* Declares the array of a free disk, or gives the disk its slot in one that is declared. */
struct nvl_object *nvl_array_claim(struct nvl_object *disk, const struct nvl_raid_label *label,
				   struct nvl_error *err);
