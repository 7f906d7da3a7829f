#include "target/arrays.h"

#include <stdlib.h>

#define OPTION(field, ...) NVL_PARAM(UINT, struct nvl_array_settings, field, __VA_ARGS__)

const struct nvl_param nvl_array_settings_params[] = {
	OPTION(process_window_size_kb, .cli = "-w", .dflt = NVL_RAID_WINDOW_DEFAULT / KIB, .min = 1,
	       .help = "KiB that a rebuild, a resync or a scrub takes in one step; lowered to 2048"),
	OPTION(process_max_bandwidth_mb_sec, .cli = "-b",
	       .help = "MiB a second for that work, in each array; 0 for no limit"),
	OPTION(member_wait_ms, .dflt = 5000, .max = 3600000,
	       .help = "How long a mirror waits for a missing member before it starts degraded"),
	OPTION(member_timeout_ms, .dflt = NVL_RAID_TIMEOUT_DEFAULT / MSEC, .min = 100, .max = 3600000,
	       .help = "How far a member may lag behind another before it is dropped; for mirrors that "
		       "start from now on"),
	NVL_PARAMS_END,
};

int nvl_target_adopt_array(struct nvl_target *target, const struct nvl_target_array *opened,
			   struct nvl_target_array **out, struct nvl_error *err)
{
	struct nvl_target_array *array = malloc(sizeof(*array));

	if (!array)
		nvl_unlocked(target, nvl_bdev_destroy(opened->bdev));

	int rc = array ? nvl_target_adopt_bdev(target, opened->bdev, err) : nvl_fail_no_memory(err);

	if (rc) {
		nvl_unlocked(target, (nvl_side_close(opened->side), 0));
		free(array);
		return rc;
	}
	*array = *opened;
	nvl_list_append(&target->arrays, &array->link);
	*out = array;
	/* The settings may have changed while it was opened. */
	nvl_raid_set_pace(array->bdev, nvl_array_window(&target->settings.arrays),
			  nvl_array_rate(&target->settings.arrays));
	return 0;
}

struct nvl_target_array *nvl_target_unlist_array(struct nvl_target *target, const struct nvl_bdev *bdev)
{
	nvl_list_for_each(array, &target->arrays, struct nvl_target_array, link) {
		if (array->bdev == bdev) {
			nvl_list_remove(&array->link);
			return array;
		}
	}
	return NULL;
}

void nvl_target_free_array(struct nvl_target *target, struct nvl_target_array *array)
{
	nvl_unlocked(target, (nvl_side_close(array->side), 0));
	free(array);
}

void nvl_target_pace_arrays(struct nvl_target *target)
{
	const struct nvl_array_settings *settings = &target->settings.arrays;

	nvl_list_for_each(array, &target->arrays, struct nvl_target_array, link)
		nvl_raid_set_pace(array->bdev, nvl_array_window(settings), nvl_array_rate(settings));
}
