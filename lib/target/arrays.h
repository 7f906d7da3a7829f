/* The target's open arrays. Each is a bdev like any other; this keeps its side file open beside it. */
#pragma once

#include "raid/raid.h"
#include "target/array_records.h"
#include "target/target.h"

struct nvl_target_array {
	struct nvl_list link;
	struct nvl_bdev *bdev;
	struct nvl_bdev *side; /* or NULL */
	struct nvl_side_id side_id;
};

/* Adds a copy of `opened` to the target, and its bdev too. After a failure both of its disks are closed. */
int nvl_target_adopt_array(struct nvl_target *target, const struct nvl_target_array *opened,
			   struct nvl_target_array **out, struct nvl_error *err);
/* For nvl_target_delete_bdev, before and after it closes an array's bdev. The first may return NULL. */
struct nvl_target_array *nvl_target_unlist_array(struct nvl_target *target, const struct nvl_bdev *bdev);
void nvl_target_free_array(struct nvl_target *target, struct nvl_target_array *array);
/* Gives all open arrays the window and the rate of the settings. */
void nvl_target_pace_arrays(struct nvl_target *target);

static inline uint64_t nvl_array_window(const struct nvl_array_settings *settings)
{
	return NVL_MIN((uint64_t)settings->process_window_size_kb * KIB, 2 * MIB);
}

static inline uint64_t nvl_array_rate(const struct nvl_array_settings *settings)
{
	return (uint64_t)settings->process_max_bandwidth_mb_sec * MIB;
}
