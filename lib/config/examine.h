/* Which disks are examined for a store of volumes.
 *
 * A host can write anything to its disk, also a store whose volumes have the names of other people's. So a
 * disk is examined unasked only if no host has had it, as far as the target can know, and none is about to.
 */
#pragma once

#include "config/change.h"

/* The disks that a file is about to give to hosts, or to build others on. They are not examined while this
 * is on the table's list. A zeroed one is empty. */
struct nvl_spared_disks {
	struct nvl_list link;
	struct json_object *names; /* its keys are the names, as the file has them */
};

/* Returns false without memory. */
bool nvl_spared_disks_add(struct nvl_config *config, struct nvl_spared_disks *spared, const char *name);
void nvl_spared_disks_clear(struct nvl_spared_disks *spared);

struct nvl_examination_params {
	char name[NVL_BDEV_NAME_SIZE];
};
extern const struct nvl_kind nvl_examination_kind;
extern const struct nvl_param nvl_examination_params[];

/* bdev_examine. It has the disk examined now if it is there, and from then on whenever it comes. */
int nvl_config_examine(struct nvl_change *change, const struct nvl_examination_params *params);
/* Takes that back. */
void nvl_disk_stop_examining(struct nvl_config *config, const char *name);
/* Whether a disk's first examination has not ended. */
bool nvl_config_is_examining(const struct nvl_config *config);

/* The rest is private to lib/config. */

/* Queues the examination of a disk that has just become live, if it is to have one. */
void nvl_disk_arrived(struct nvl_object *disk);
/* Notes the export of the namespace's disk. In a draft that only takes back a bdev_examine. */
void nvl_namespace_arrived(const struct nvl_object *namespace);
/* Makes sure that a disk which has been given a store is examined whenever it comes. */
void nvl_disk_note_store(struct nvl_object *disk);
/* Keeps the disk from being examined, until bdev_examine names it. */
void nvl_disk_distrust(struct nvl_object *disk);
/* Records that hosts can write to the disk, and so to those below it. */
void nvl_disk_note_exported(struct nvl_object *disk);
bool nvl_disk_was_exported(const struct nvl_object *disk);
/* Whether a disk of this kind, on the disks that it is built on, may bring a store along. */
bool nvl_disk_may_hold_store(const struct nvl_object *disk);
/* Whether an object other than a store uses the disk. */
bool nvl_disk_has_user(const struct nvl_object *disk);
