/* What the blocking calls share. Every change has this form:
 *
 *	nvl_lv_begin; look at the map, and add records; nvl_lv_commit; nvl_lv_end */
#pragma once

#include "lvol/store.h"

/* control.c */

/* Runs `fn` on the home reactor, and waits for that. */
void nvl_lv_call(struct nvl_lvs *store, void (*fn)(struct nvl_lvs *store, void *arg), void *arg);

/* Makes the map the caller's. With `drains`, it also waits for the writes that had passed their gates. */
int nvl_lv_hold(struct nvl_lvs *store, bool drains, struct nvl_error *err);
/* The same for a change, so it fails if the store cannot be written. */
int nvl_lv_begin(struct nvl_lvs *store, bool drains, struct nvl_error *err);
/* The same for a change that takes at most this many clusters. It first waits for pending ones that it needs.
 */
int nvl_lv_begin_taking(struct nvl_lvs *store, uint64_t clusters, struct nvl_error *err);

static inline void nvl_lv_add(struct nvl_lvs *store, const struct lv_record *record)
{
	nvl_lv_records_add(&store->control.records, record);
}

/* Makes the records durable, and then applies them to the map and the volumes. */
int nvl_lv_commit(struct nvl_lvs *store, struct nvl_error *err);
/* Releases the store. Returns `rc`. */
int nvl_lv_end(struct nvl_lvs *store, int rc);

/* Releases the store, has the job done, and holds the store again. After a failure the store is not held. */
int nvl_lv_order(struct nvl_lvs *store, struct lv_job job, struct nvl_error *err);

/* Adds ASSIGN records that give a layer free clusters, or holes, at rising indexes. */
struct lv_filler {
	struct nvl_lvs *store;
	uint32_t layer;
	uint32_t next_cluster, holes;
	uint64_t clusters_wanted;
	bool lacks_space;
	struct lv_assign_record run;
};

void nvl_lv_fill(struct lv_filler *filler, uint32_t index, uint32_t flags);
/* Takes a cluster instead if there can be no more holes. */
void nvl_lv_fill_with_hole(struct lv_filler *filler, uint32_t index);
int nvl_lv_finish_filling(struct lv_filler *filler, struct nvl_error *err);

/* describe.c */

/* These two bring the volumes up to date with a change, and are called before and after it is applied. The
 * caller has the map and the lock. A NULL `change` stands for all that the loader has applied. The second
 * fails with ENOMEM, or with EUCLEAN if two volumes have the same name or UUID. */
void nvl_lv_foresee(struct nvl_lvs *store, const struct lv_records *change);
int nvl_lv_describe(struct nvl_lvs *store, const struct lv_records *change, struct nvl_error *err);
void nvl_lv_free_volumes(struct nvl_lvs *store);

/* A layer's parent as users see it. At most one of the first two is set. */
struct lv_parent {
	struct lv_layer *layer;
	struct lv_external *external;
};
struct lv_parent nvl_lv_parent_of(const struct lv_layer *layer);

/* Fails with ENODEV if the volume is degraded. */
int nvl_lv_check_complete(const struct nvl_lvol *volume, struct nvl_error *err);
int nvl_lv_check_name(const char *name, struct nvl_error *err);
/* Fills a name field. */
void nvl_lv_set_name(char field[NVL_LVOL_NAME_SIZE], const char *name);

/* external.c */

/* Checks the disk, and makes the store its user. It is released again unless a layer comes to name it.
 * Returns its size in clusters. The caller has the map. */
int nvl_lv_use_external(struct nvl_lvs *store, struct nvl_bdev *bdev, uint32_t *size, struct nvl_error *err);
/* Releases the external parents that no layer names. */
void nvl_lv_release_externals(struct nvl_lvs *store);

/* load.c. Both only read. */

int nvl_lv_read_super(struct nvl_bdev *base, uint64_t timeout, struct lv_super *super, unsigned *copy,
		      struct nvl_error *err);
int nvl_lv_replay(struct nvl_lvs *store, struct nvl_error *err);

/* handover.c */

extern const struct nvl_bdev_handover nvl_lv_store_handover, nvl_lv_volume_handover;
