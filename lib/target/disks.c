/* Creating and removing bdevs. */
#include "target/target.h"

#include "util/log.h"
#include "util/text.h"

#include <stdio.h>

static uint32_t hash_of_uuid(const struct nvl_uuid *uuid)
{
	char text[NVL_UUID_TEXT_SIZE];

	return nvl_text_hash(nvl_uuid_format(uuid, text));
}

static void list_bdev(struct nvl_target *target, struct nvl_bdev *bdev)
{
	nvl_list_append(&target->bdevs, &bdev->link);
	nvl_index_add(&target->bdevs_by_name, &bdev->by_name, nvl_text_hash(bdev->opts.name));
	nvl_index_add(&target->bdevs_by_uuid, &bdev->by_uuid, hash_of_uuid(&bdev->uuid));
	target->bdev_count++;
}

static void unlist_bdev(struct nvl_target *target, struct nvl_bdev *bdev)
{
	nvl_list_remove(&bdev->link);
	nvl_index_remove(&target->bdevs_by_name, &bdev->by_name);
	nvl_index_remove(&target->bdevs_by_uuid, &bdev->by_uuid);
	target->bdev_count--;
	target->malloc_names_taken = 0;
}

struct nvl_bdev *nvl_target_find_bdev(struct nvl_target *target, const char *name, struct nvl_error *err)
{
	struct nvl_uuid uuid;
	uint32_t hash = nvl_text_hash(name);

	nvl_index_for_each(bdev, &target->bdevs_by_name, hash, struct nvl_bdev, by_name)
		if (!strcmp(bdev->opts.name, name))
			return bdev;
	if (nvl_uuid_parse(name, &uuid)) {
		hash = hash_of_uuid(&uuid);
		nvl_index_for_each(bdev, &target->bdevs_by_uuid, hash, struct nvl_bdev, by_uuid)
			if (nvl_uuid_equal(&bdev->uuid, &uuid))
				return bdev;
	}
	nvl_error_set(err, ENODEV, "No such device: there is no bdev '%s'; bdev_get_bdevs lists them", name);
	return NULL;
}

static int check_name(struct nvl_target *target, const char *name, struct nvl_error *err)
{
	if (nvl_target_find_bdev(target, name, NULL))
		return nvl_fail(err, EEXIST, "File exists: a bdev with the name '%s' already exists", name);
	if (target->bdev_count == NVL_BDEVS_MAX)
		return nvl_fail(err, ENOSPC, "No space left: there are %u bdevs, the most there can be",
				NVL_BDEVS_MAX);
	return 0;
}

int nvl_target_adopt_bdev(struct nvl_target *target, struct nvl_bdev *bdev, struct nvl_error *err)
{
	char uuid[NVL_UUID_TEXT_SIZE];
	const struct nvl_bdev *twin = nvl_target_find_bdev(target, nvl_uuid_format(&bdev->uuid, uuid), NULL);
	int rc = check_name(target, bdev->opts.name, err);

	if (!rc && twin && !(twin->opts.shared && bdev->opts.shared))
		rc = nvl_fail(err, EEXIST, "uuid %s of '%s' already exists: bdev '%s' has it", uuid,
			      bdev->opts.name, twin->opts.name);
	if (rc) {
		nvl_unlocked(target, nvl_bdev_destroy(bdev));
		return rc;
	}
	list_bdev(target, bdev);
	nvl_debug(NVL_DEBUG_BDEV, "bdev '%s' has %" PRIu64 " blocks of %u bytes, and UUID %s",
		  bdev->opts.name, bdev->blocks, bdev->block_size, uuid);
	return 0;
}

/* For the two kinds of disk that may come without a name. */
static int make_up_name(struct nvl_target *target, struct nvl_bdev_opts *opts, struct nvl_error *err)
{
	if (opts->base_bdev_name[0]) {
		if (snprintf(opts->name, sizeof(opts->name), "EE_%s", opts->base_bdev_name) >=
		    NVL_BDEV_NAME_SIZE)
			return nvl_fail(err, EINVAL, "the name '%s' leaves no room for EE_",
					opts->base_bdev_name);
		return 0;
	}
	for (;; target->malloc_names_taken++) {
		snprintf(opts->name, sizeof(opts->name), "Malloc%u", target->malloc_names_taken);
		if (!nvl_target_find_bdev(target, opts->name, NULL))
			return 0;
	}
}

static int find_lower(struct nvl_target *target, const char *name, struct nvl_bdev **lower,
		      struct nvl_error *err)
{
	unsigned height = 1;

	*lower = nvl_target_find_bdev(target, name, err);
	if (!*lower)
		return -ENODEV;
	for (const struct nvl_bdev *below = *lower; below->lower_count; below = nvl_bdev_lower(below, 0))
		height++;
	if (height >= NVL_BDEV_HEIGHT_MAX)
		return nvl_fail(err, EINVAL,
				"bdev '%s' is the top of %u stacked disks, the most there can be", name,
				height);
	return nvl_bdev_check_unused(*lower, err);
}

int nvl_target_create_bdev(struct nvl_target *target, const struct nvl_bdev_driver *driver,
			   const struct nvl_bdev_opts *opts, struct nvl_bdev **out, struct nvl_error *err)
{
	struct nvl_bdev_opts named = *opts;
	struct nvl_bdev *lower = NULL;
	const struct nvl_bdev *base = nvl_target_find_bdev(target, opts->base_bdev_name, NULL);

	if (base) /* it may have been found by a UUID that it will not have after a restart */
		NVL_TEXT_COPY(named.base_bdev_name, base->opts.name);

	int rc = named.name[0] ? 0 : make_up_name(target, &named, err);

	if (!rc)
		rc = check_name(target, named.name, err);
	if (!rc && opts->base_bdev_name[0])
		rc = find_lower(target, opts->base_bdev_name, &lower, err);
	if (!rc && target->is_rehearsal)
		rc = nvl_rehearse_lock(target, &named, err);
	if (rc)
		return rc;

	struct nvl_bdev *bdev = nvl_bdev_new(driver, &named, &target->reactors);

	if (!bdev)
		return nvl_fail_no_memory(err);
	rc = lower ? nvl_bdev_add_lower(bdev, lower, false, err) : 0;
	if (!rc)
		rc = nvl_unlocked(target, nvl_bdev_open(bdev, err));
	if (rc) {
		nvl_bdev_free(bdev);
		return rc;
	}
	*out = bdev;
	return nvl_target_adopt_bdev(target, bdev, err);
}

int nvl_target_delete_bdev(struct nvl_target *target, struct nvl_bdev *bdev, struct nvl_error *err)
{
	char name[NVL_BDEV_NAME_SIZE];
	int rc = nvl_bdev_check_unused(bdev, err);

	if (rc)
		return rc;
	NVL_TEXT_COPY(name, bdev->opts.name);
	unlist_bdev(target, bdev);
	rc = nvl_unlocked(target, nvl_bdev_close(bdev));
	nvl_bdev_free(bdev);
	if (rc)
		return nvl_fail(err, EIO,
				"bdev '%s' is closed, but its last writes may be lost: flushing failed",
				name);
	return 0;
}

int nvl_target_resize_bdev(NVL_UNUSED struct nvl_target *target, struct nvl_bdev *bdev, uint64_t blocks)
{
	nvl_bdev_resize(bdev, blocks);
	bdev->opts.num_blocks = blocks;
	return 0;
}

int nvl_target_rescan_bdev(struct nvl_target *target, struct nvl_bdev *bdev, struct nvl_error *err)
{
	uint64_t blocks = bdev->blocks;
	int rc = target->is_rehearsal ? 0 : nvl_unlocked(target, bdev->driver->rescan(bdev, &blocks, err));

	return rc ? rc : nvl_target_resize_bdev(target, bdev, blocks);
}
