/* The target's open stores of volumes, and the shallow copies that run on them. */
#pragma once

#include "lvol/lvol.h"
#include "target/target.h"

/* Copies that run, or whose end nobody has asked for yet. */
#define NVL_COPIES_MAX 1024U

struct nvl_target_store {
	struct nvl_list link;
	struct nvl_lvs *lvs;
	/* Copies, since nvl_lvs_get_info takes a pass over all volumes. */
	char name[NVL_LVOL_NAME_SIZE];
	struct nvl_uuid uuid;
	const struct nvl_bdev *base;
	uint32_t cluster_size;
	bool is_to_be_erased; /* when it is closed */
	bool is_wanted;	      /* by something that found it busy, so a long copy should give way */
	const bool *is_stopping;
};

struct nvl_target_copy {
	struct nvl_list link;
	uint32_t id;
	struct nvl_lvol_copy *running; /* NULL once its disks have been released */
	const struct nvl_lvol *source;
	const struct nvl_target_store *store;
	struct nvl_lvol_copy_progress outcome; /* once it is not running */
	struct nvl_reader interrupted; /* its part of the heritage, until it goes on after an upgrade */
};

/* Looks for the volume that is called STORE/VOLUME. Readers may call it too. */
bool nvl_target_find_alias(struct nvl_target *target, const char *alias, struct nvl_uuid *uuid);

/* Returns NULL without memory, and has then closed `lvs`. */
struct nvl_target_store *nvl_target_adopt_store(struct nvl_target *target, struct nvl_lvs *lvs);
/* Fails with EBUSY if a volume has a user or is being copied. */
int nvl_target_check_store_unused(struct nvl_target *target, const struct nvl_target_store *store,
				  struct nvl_error *err);
/* Deletes the bdevs of its volumes, and closes and frees the store. It yields. After ETIMEDOUT the store is
 * still open, since its disk has I/O of it. After EIO it is closed, and may have lost its last writes. */
int nvl_target_close_store(struct nvl_target *target, struct nvl_target_store *store, struct nvl_error *err);
/* Closes every store and array that can be closed, with all that is built on them. */
int nvl_target_close_stores(struct nvl_target *target, struct nvl_error *err);

/* The caller keeps other changes away from the store during these two. The first yields. */
int nvl_target_start_copy(struct nvl_target *target, const struct nvl_target_store *store,
			  struct nvl_lvol *source, struct nvl_bdev *to, uint32_t *id, struct nvl_error *err);
/* For a copy that an upgrade has interrupted. The first does not yield. */
int nvl_target_go_on_copying(struct nvl_target *target, struct nvl_target_copy *copy,
			     const struct nvl_target_store *store, struct nvl_lvol *source,
			     struct nvl_bdev *to, struct nvl_error *err);
void nvl_target_abandon_copy(struct nvl_target_copy *copy, int error);
/* Stops a copy if it still runs, and releases its disks. */
int nvl_target_end_copy(struct nvl_target *target, struct nvl_target_copy *copy, struct nvl_error *err);

struct nvl_target_copy *nvl_target_find_copy(struct nvl_target *target, uint32_t id);
/* Fails with EBUSY if a copy reads from this volume, or with a NULL `source` from any volume of the store. */
int nvl_target_check_not_copied(struct nvl_target *target, const struct nvl_target_store *store,
				const struct nvl_lvol *source, struct nvl_error *err);
/* For one that is not running. */
void nvl_target_forget_copy(struct nvl_target_copy *copy);
