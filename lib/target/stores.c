#include "target/stores.h"

#include "raid/raid.h"
#include "target/heritage.h"
#include "util/text.h"

#include <stdlib.h>

static bool find_volume(struct nvl_lvs *lvs, const char *name, struct nvl_uuid *uuid)
{
	struct nvl_lvol_info info;

	nvl_lvs_lock(lvs);

	const struct nvl_lvol *volume = nvl_lvs_find(lvs, name);

	if (volume) {
		nvl_lvol_get_info(volume, &info);
		*uuid = info.uuid;
	}
	nvl_lvs_unlock(lvs);
	return volume;
}

/* Both names may have slashes of their own, so each store is asked whether the alias begins with its name. */
bool nvl_target_find_alias(struct nvl_target *target, const char *alias, struct nvl_uuid *uuid)
{
	nvl_list_for_each(store, &target->stores, struct nvl_target_store, link) {
		size_t len = strlen(store->name);

		if (!strncmp(alias, store->name, len) && alias[len] == '/' &&
		    find_volume(store->lvs, alias + len + 1, uuid))
			return true;
	}
	return false;
}

static bool is_wanted(void *arg)
{
	const struct nvl_target_store *store = arg;

	return nvl_load(store->is_wanted) || nvl_load(*store->is_stopping);
}

struct nvl_target_store *nvl_target_adopt_store(struct nvl_target *target, struct nvl_lvs *lvs)
{
	struct nvl_target_store *store = calloc(1, sizeof(*store));
	struct nvl_lvs_info info;
	struct nvl_error ignored;

	if (!store) {
		nvl_unlocked(target, nvl_lvs_close(lvs, &ignored));
		return NULL;
	}
	nvl_lvs_get_info(lvs, &info);
	*store = (struct nvl_target_store){
		.lvs = lvs, .uuid = info.uuid, .base = info.base, .cluster_size = info.cluster_size
	};
	NVL_TEXT_COPY(store->name, info.name);
	store->is_stopping = &target->stopping;
	if (target->heritage)
		nvl_lvs_restore(lvs, nvl_heritage_store(target, store->name));
	nvl_lvs_set_interrupter(lvs, is_wanted, store);
	nvl_list_append(&target->stores, &store->link);
	return store;
}

static struct nvl_bdev *bdev_of(const struct nvl_lvol *volume)
{
	struct nvl_lvol_info info;

	nvl_lvol_get_info(volume, &info);
	return info.bdev;
}

int nvl_target_check_store_unused(struct nvl_target *target, const struct nvl_target_store *store,
				  struct nvl_error *err)
{
	for (const struct nvl_lvol *volume = NULL; (volume = nvl_lvs_next_volume(store->lvs, volume));) {
		const struct nvl_bdev *bdev = bdev_of(volume);

		if (bdev && nvl_target_check_deletable(bdev, err))
			return -EBUSY;
	}
	return nvl_target_check_not_copied(target, store, NULL, err);
}

int nvl_target_close_store(struct nvl_target *target, struct nvl_target_store *store, struct nvl_error *err)
{
	struct nvl_lvs *lvs = store->lvs;

	/* Closing the store flushes what a volume could not. */
	for (const struct nvl_lvol *volume = NULL; (volume = nvl_lvs_next_volume(lvs, volume));)
		if (bdev_of(volume))
			nvl_target_delete_bdev(target, bdev_of(volume), NULL);
	nvl_list_remove(&store->link); /* so that no query looks into it while it is freed */

	int rc = nvl_yielding(target,
			      store->is_to_be_erased ? nvl_lvs_destroy(lvs, err) : nvl_lvs_close(lvs, err));

	if (rc == -EBUSY) {
		nvl_list_append(&target->stores, &store->link);
		err->code = ETIMEDOUT;
		return -ETIMEDOUT;
	}
	free(store);
	return rc ? -EIO : 0;
}

/* NOLINTNEXTLINE(misc-no-recursion): no deeper than NVL_BDEV_HEIGHT_MAX */
static bool must_close_early(const struct nvl_bdev *bdev)
{
	if (nvl_bdev_is_raid(bdev)) /* a member that has joined it is newer than it */
		return true;
	for (unsigned i = 0; i < bdev->lower_count; i++)
		if (nvl_lvol_of_bdev(nvl_bdev_lower(bdev, i)) || must_close_early(nvl_bdev_lower(bdev, i)))
			return true;
	return false;
}

/* Returns whether it has closed anything. A store can be built on a disk that is built on a volume, or have
 * one as an external parent, so closing one thing may free another. */
static bool close_unused(struct nvl_target *target, struct nvl_list *stuck, int *rc, struct nvl_error *err)
{
	bool has_closed = false;

	nvl_list_for_each(bdev, &target->bdevs, struct nvl_bdev, link) {
		if (!must_close_early(bdev) || nvl_target_check_deletable(bdev, NULL))
			continue;
		*rc = nvl_target_delete_bdev(target, bdev, err) ?: *rc;
		has_closed = true;
	}
	nvl_list_for_each(store, &target->stores, struct nvl_target_store, link) {
		if (nvl_target_check_store_unused(target, store, NULL))
			continue;

		int its_rc = nvl_target_close_store(target, store, err);

		if (its_rc == -ETIMEDOUT) {
			nvl_list_remove(&store->link);
			nvl_list_append(stuck, &store->link);
		}
		*rc = its_rc ?: *rc;
		has_closed = true;
	}
	return has_closed;
}

int nvl_target_close_stores(struct nvl_target *target, struct nvl_error *err)
{
	struct nvl_error cause;
	struct nvl_list stuck;
	int rc = 0;

	nvl_list_init(&stuck);
	nvl_list_for_each(copy, &target->copies, struct nvl_target_copy, link)
		if (!nvl_target_end_copy(target, copy, &cause))
			nvl_target_forget_copy(copy);
	while ((!nvl_list_empty(&target->stores) || !nvl_list_empty(&target->arrays)) &&
	       close_unused(target, &stuck, &rc, &cause))
		continue;
	nvl_list_drain(store, &stuck, struct nvl_target_store, link)
		nvl_list_append(&target->stores, &store->link);
	return rc ? nvl_fail(err, -rc, "%s", cause.message) : 0;
}
