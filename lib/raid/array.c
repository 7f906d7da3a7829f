/* Queries and growth, for all levels. */
#include "raid/mirror.h"

#include <stdlib.h>

const char *const nvl_raid_level_names[] = { "raid0", "raid1", "concat" };
const char *const nvl_raid_process_names[] = { "none", "resync", "rebuild", "scrub" };
const char *const nvl_raid_member_state_names[] = { "empty",   "missing",    "failed",
						    "refused", "rebuilding", "current" };

bool nvl_bdev_is_raid(const struct nvl_bdev *bdev)
{
	return bdev->driver == &nvl_mirror_driver || bdev->driver == &nvl_stripe_driver;
}

void nvl_rd_describe_slot(const struct rd_header *header, unsigned slot, struct nvl_raid_member_info *info)
{
	const struct rd_slot *stored = &header->slots[slot];

	*info = (struct nvl_raid_member_info){ .uuid = stored->disk,
					       .data_offset = header->data_offset * header->block_size,
					       .data_size =
						       nvl_rd_slot_blocks(header, slot) * header->block_size,
					       .is_remote = stored->flags & RD_REMOTE,
					       .is_retired = stored->flags & RD_RETIRED };
}

void nvl_raid_get_info(const struct nvl_bdev *bdev, struct nvl_raid_info *info)
{
	struct rd_array *array = rd_array_of(bdev);

	pthread_mutex_lock(&array->info_lock);
	if (bdev->driver == &nvl_mirror_driver) {
		const struct rd_mirror *mirror = rd_mirror_of(bdev);

		*info = mirror->info;
		info->window = nvl_load(mirror->sync.window);
		info->rate = nvl_load(mirror->sync.rate);
		info->unreadable_blocks = nvl_load(mirror->unreadable_blocks);
	} else {
		*info = (struct nvl_raid_info){ .attached = bdev->lower_count, .current = bdev->lower_count };
		nvl_rd_fill_label(&array->header, &info->label);
	}
	pthread_mutex_unlock(&array->info_lock);
}

void nvl_raid_get_member(const struct nvl_bdev *bdev, unsigned slot, struct nvl_raid_member_info *info)
{
	struct rd_array *array = rd_array_of(bdev);

	*info = (struct nvl_raid_member_info){ .state = NVL_RAID_EMPTY };
	pthread_mutex_lock(&array->info_lock);
	if (bdev->driver == &nvl_mirror_driver && slot < NVL_RAID_MIRRORS_MAX) {
		*info = rd_mirror_of(bdev)->member_info[slot];
		info->read_errors = nvl_load(rd_mirror_of(bdev)->members[slot].read_errors);
	} else if (bdev->driver == &nvl_stripe_driver && slot < bdev->lower_count) {
		nvl_rd_describe_slot(&array->header, slot, info);
		info->state = NVL_RAID_CURRENT;
		info->disk = nvl_bdev_lower(bdev, slot);
	}
	pthread_mutex_unlock(&array->info_lock);
}

unsigned nvl_raid_slot_of(const struct nvl_bdev *bdev, const struct nvl_bdev *disk)
{
	bool is_mirror = bdev->driver == &nvl_mirror_driver;
	unsigned count = is_mirror ? NVL_RAID_MIRRORS_MAX : bdev->lower_count;

	for (unsigned slot = 0; disk && slot < count; slot++)
		if (disk ==
		    (is_mirror ? nvl_load(rd_mirror_of(bdev)->disks[slot]) : nvl_bdev_lower(bdev, slot)))
			return slot;
	return NVL_RAID_ANY_SLOT;
}

static int grow_stripe(struct rd_array *array, struct rd_header *grown, struct nvl_error *err)
{
	struct nvl_bdev *disks[NVL_RAID_MEMBERS_MAX] = { NULL };

	for (unsigned slot = 0; slot < grown->slot_count; slot++)
		disks[slot] = nvl_bdev_lower(&array->base, slot);
	nvl_rd_use_room(grown, disks);
	if (grown->blocks == array->header.blocks)
		return 0;
	grown->stamp.generation++;

	int rc = nvl_rd_write_headers(array, grown, err);

	/* Some disks may have the new header after a failure, so the next attempt must outrank it. */
	pthread_mutex_lock(&array->info_lock);
	if (rc)
		array->header.stamp = grown->stamp;
	else
		array->header = *grown;
	pthread_mutex_unlock(&array->info_lock);
	if (rc)
		return rc;
	nvl_stripe_follow_growth(array);
	nvl_bdev_resize(&array->base, grown->blocks);
	return 0;
}

int nvl_raid_grow(struct nvl_bdev *bdev, struct nvl_error *err)
{
	struct rd_array *array = rd_array_of(bdev);

	if (bdev->driver == &nvl_mirror_driver)
		return nvl_rd_grow_mirror(array, err);

	struct rd_header *grown = malloc(sizeof(*grown));

	if (!grown)
		return nvl_fail_no_memory(err);
	*grown = array->header;

	int rc = grow_stripe(array, grown, err);

	free(grown);
	return rc;
}
