/* External parents: disks outside the store, which its clones read. */
#include "lvol/control.h"

#include "util/clock.h"

#include <stdlib.h>

/* Disks, stores and external parents may be stacked this high, all together. */
#define DEPTH_MAX 32U
#define READS_PATIENCE SEC

/* NOLINTNEXTLINE(misc-no-recursion): no deeper than DEPTH_MAX */
static bool may_lead_to(const struct nvl_bdev *bdev, const struct nvl_lvs *store, unsigned depth)
{
	const struct nvl_lvol *volume = nvl_lvol_of_bdev(bdev);
	struct nvl_bdev *parent = NULL, *lower;

	if (bdev == &store->bdev || depth == DEPTH_MAX)
		return true;
	for (unsigned i = 0; (lower = nvl_bdev_find_lower(bdev, i)); i++)
		if (may_lead_to(lower, store, depth + 1))
			return true;
	if (volume) {
		nvl_lvs_lock(volume->info.store);
		parent = volume->layer->origin ? nvl_load(volume->layer->origin->bdev) : NULL;
		nvl_lvs_unlock(volume->info.store);
	}
	return parent && may_lead_to(parent, store, depth + 1);
}

static int attach(struct nvl_lvs *store, struct lv_external *external, struct nvl_bdev *bdev,
		  struct nvl_error *err)
{
	if (!bdev->reactors->count)
		return nvl_fail(err, ENODEV, "bdev '%s' is only a stand-in", bdev->opts.name);
	if (store->bdev.block_size % bdev->block_size)
		return nvl_fail(
			err, EINVAL,
			"the blocks of bdev '%s' have %u bytes, which does not divide the %u of lvstore '%s'",
			bdev->opts.name, bdev->block_size, store->bdev.block_size, store->described.name);
	/* A read could otherwise go round in a circle. */
	if (may_lead_to(bdev, store, 0))
		return nvl_fail(
			err, EINVAL,
			"bdev '%s' is built on lvstore '%s', so it cannot be an external parent there",
			bdev->opts.name, store->described.name);
	if (external->bdev)
		return 0;
	external->user = (struct nvl_bdev_user){ NVL_USER_JOB, true, store->bdev.opts.name };

	int rc = nvl_bdev_attach(bdev, &external->user, err);

	if (!rc)
		nvl_store(external->bdev, bdev);
	return rc;
}

int nvl_lv_use_external(struct nvl_lvs *store, struct nvl_bdev *bdev, uint32_t *size, struct nvl_error *err)
{
	uint64_t bytes = nvl_load(bdev->blocks) * bdev->block_size,
		 clusters = bytes / store->map.cluster_size;

	if (bytes % store->map.cluster_size)
		return nvl_fail(err, EINVAL,
				"bdev '%s' has %" PRIu64
				" bytes, which is no multiple of the cluster size, %u",
				bdev->opts.name, bytes, store->map.cluster_size);
	if (clusters > NVL_LVS_CLUSTERS_MAX)
		return nvl_fail(err, EINVAL, "bdev '%s' is larger than a volume can be, which is %u clusters",
				bdev->opts.name, NVL_LVS_CLUSTERS_MAX);

	struct lv_external *external = nvl_lv_get_external(&store->map, &bdev->uuid);

	*size = (uint32_t)clusters;
	return external ? attach(store, external, bdev, err) : nvl_fail_no_memory(err);
}

int nvl_lvs_attach_parent(struct nvl_lvs *store, struct nvl_bdev *parent, struct nvl_error *err)
{
	struct lv_external *external = nvl_lv_find_external(&store->map, &parent->uuid);

	if (!external || external->bdev)
		return nvl_fail(err, ENOENT, "no volume of lvstore '%s' misses bdev '%s'",
				store->described.name, parent->opts.name);

	int rc = attach(store, external, parent, err);

	if (rc)
		return rc;
	nvl_lvs_lock(store);
	nvl_list_for_each(volume, &store->volumes, struct nvl_lvol, link)
		if (nvl_uuid_equal(&volume->info.missing, &parent->uuid))
			volume->info.missing = (struct nvl_uuid){ 0 };
	nvl_lvs_unlock(store);
	return 0;
}

/* One that does not return its reads stays until the next change. */
void nvl_lv_release_externals(struct nvl_lvs *store)
{
	nvl_list_for_each(external, &store->map.externals, struct lv_external, link) {
		if (nvl_load(external->layers) || nvl_load(store->is_broken))
			continue;
		if (!store->map.is_loading)
			nvl_reactors_sync(store->bdev.reactors);
		if (!nvl_wait_until(!nvl_load(external->reads), READS_PATIENCE))
			continue;
		if (external->bdev)
			nvl_bdev_detach(&external->user);
		nvl_list_remove(&external->link);
		free(external);
	}
}
