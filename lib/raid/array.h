/* What all levels share. Each level's bdev starts with a struct rd_array. */
#pragma once

#include "raid/format.h"

struct rd_array {
	struct nvl_bdev base;
	struct nvl_bdev *side; /* may be NULL */
	struct rd_header header;
	pthread_mutex_t info_lock; /* held by queries, and by whoever changes what they read */
};

static inline struct rd_array *rd_array_of(const struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct rd_array, base);
}

extern const struct nvl_bdev_driver nvl_mirror_driver;

/* For raid0 and concat. When its `open` runs, lower disk i is the member in slot i, `header` is filled in,
 * and the bdev has its `blocks`, `block_size`, `uuid` and `keeps_size`. `open` describes the rest. */
extern const struct nvl_bdev_driver nvl_stripe_driver;

/* Tells a stripe's I/O path that `header` has more blocks, or more or longer extents. No block has moved. It
 * runs on a thread that may block, before the bdev is resized. */
void nvl_stripe_follow_growth(struct rd_array *array);
