/* Changing stores and volumes. Their disk says what they are, so nothing about them is saved, and a change to
 * one goes to its disk and not through nvl_config_update.
 *
 * A store is named after its disk, and a volume by its UUID. An object's `live` is its struct
 * nvl_target_store or its struct nvl_lvol. A change lets others run while it waits for the disk, with the
 * store marked busy. Except where it says otherwise, a function needs a target, and objects from the two
 * look-ups. */
#pragma once

#include "config/kinds.h"
#include "target/stores.h"

/* What bdev_lvol_create_lvstore asks for. */
struct nvl_store_format {
	char bdev_name[NVL_BDEV_NAME_SIZE], lvs_name[NVL_BDEV_NAME_SIZE];
	uint32_t cluster_sz, md_page_size, clear_method;
	bool force;
};

/* These record a mistake and return NULL if there is no such object, or if its store is busy. A store is
 * given by its UUID, or else by its name. A volume is given by its UUID or as STORE/VOLUME. */
struct nvl_object *nvl_store_get(struct nvl_change *change, const char *uuid, const char *name,
				 const char *param);
struct nvl_object *nvl_volume_get(struct nvl_change *change, const char *name, const char *param,
				  bool is_to_be_deleted);

/* Works on a draft too. The new store is the change's outcome. */
int nvl_store_create(struct nvl_change *change, const struct nvl_store_format *format);
/* Closes the store. It stays on its disk, unless `erases`. */
int nvl_store_remove(struct nvl_change *change, struct nvl_object *store, bool erases);
int nvl_store_rename(struct nvl_change *change, struct nvl_object *store, const char *name);
int nvl_store_grow(struct nvl_change *change, struct nvl_object *store);
/* Works on a draft too. */
int nvl_check_lvol_name(struct nvl_change *change, const char *param, const char *name);

/* These give the UUIDs of the new volumes. */
int nvl_volume_create(struct nvl_change *change, struct nvl_object *store, const struct nvl_lvol_opts *opts,
		      struct nvl_uuid *made);
int nvl_volumes_snapshot(struct nvl_change *change, struct nvl_object *const *volumes,
			 const char *const *names, unsigned count, struct nvl_uuid *made);
int nvl_volume_clone(struct nvl_change *change, struct nvl_object *source, const char *name,
		     struct nvl_uuid *made);
int nvl_volume_clone_disk(struct nvl_change *change, struct nvl_object *store, const char *disk_name,
			  const char *name, struct nvl_uuid *made);

int nvl_volume_delete(struct nvl_change *change, struct nvl_object *volume);
int nvl_volume_rename(struct nvl_change *change, struct nvl_object *volume, const char *name);
int nvl_volume_resize(struct nvl_change *change, struct nvl_object *volume, uint64_t size);
int nvl_volume_set_read_only(struct nvl_change *change, struct nvl_object *volume);
int nvl_volume_inflate(struct nvl_change *change, struct nvl_object *volume);
int nvl_volume_decouple(struct nvl_change *change, struct nvl_object *volume);
int nvl_volume_revert(struct nvl_change *change, struct nvl_object *volume, struct nvl_object *snapshot);
int nvl_volume_set_parent(struct nvl_change *change, struct nvl_object *volume, struct nvl_object *parent);
int nvl_volume_set_parent_disk(struct nvl_change *change, struct nvl_object *volume, const char *disk_name);
/* As nvl_lvol_diff. `from` may be NULL. */
int nvl_volume_diff(struct nvl_change *change, struct nvl_object *from, struct nvl_object *to,
		    uint64_t *offset, struct nvl_lvol_range *ranges, unsigned room);

int nvl_copy_start(struct nvl_change *change, struct nvl_object *source, const char *disk_name, bool force,
		   uint32_t *id);
/* A copy that has ended is forgotten by this. */
int nvl_copy_check(struct nvl_change *change, uint32_t id, struct nvl_lvol_copy_progress *progress);
/* Releases the disks of the copies that have ended. Call it before a change, which may need them. */
void nvl_copies_release(struct nvl_config *config);

/* The rest is private to lib/config. */

/* How long a disk may take to answer the reads that tell what it holds. */
#define NVL_EXAMINE_TIMEOUT (10 * SEC)

static inline struct nvl_target_store *nvl_live_store(const struct nvl_object *store)
{
	return store->live;
}

static inline struct nvl_lvs *nvl_lvs_of(const struct nvl_object *store)
{
	return nvl_live_store(store)->lvs;
}

/* Asks the call that keeps a store busy to give way, if it is one that copies for long. */
static inline void nvl_store_ask_for_turn(const struct nvl_object *store)
{
	if (store->live)
		nvl_store(nvl_live_store(store)->is_wanted, true);
}

/* Gives the value of `slow`, a call of the engine that fails into `change->next`, and records its failure. */
#define nvl_store_run(change, store, slow)                                                                   \
	({                                                                                                   \
		(store)->is_busy = true;                                                                     \
		int nvl_store_rc = nvl_yielding((change)->config->target, (slow));                           \
		(store)->is_busy = false;                                                                    \
		nvl_store_rc < 0 ? nvl_blame((change), NULL, nvl_store_rc) : nvl_store_rc;                   \
	})

/* While a live disk is held, it gains no user and is not deleted, not even by its controller. */
void nvl_disk_hold(struct nvl_object *disk, bool holds);
/* Finds a live disk that is free for a user in this role, NVL_USES or NVL_OWNS, or records a mistake. */
struct nvl_object *nvl_disk_get_free(struct nvl_change *change, const char *name, const char *param,
				     enum nvl_role role);
/* Fails with EEXIST if the disk holds anything that is worth keeping, other than `harmless`, which is a
 * signature's phrase or NULL. It blocks. */
int nvl_disk_check_blank(struct nvl_bdev *bdev, const char *harmless, struct nvl_error *err);
/* While a volume is reserved, other calls that name it wait, except one that deletes it. */
void nvl_volume_reserve(struct nvl_object *volume, bool reserves);
/* Makes the table agree with a volume of the store that is new or has changed. */
void nvl_volume_follow(struct nvl_object *store, struct nvl_lvol *lvol);
void nvl_volumes_follow(struct nvl_object *store);
/* Starts the copies again that an upgrade has interrupted. Returns whether any still waits for a disk. */
bool nvl_copies_go_on(struct nvl_config *config);
