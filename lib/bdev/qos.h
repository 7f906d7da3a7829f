/* Limits on a disk's rate, over all reactors. nvl_bdev_cancel can cancel an I/O that a limit holds back. */
#pragma once

#include "bdev/bdev.h"

#define NVL_QOS_RATE_MAX UINT64_C(1000000000)

/* Call it on the control thread. The new limits hold at once, also for the I/O that is waiting. */
int nvl_qos_set(struct nvl_bdev *bdev, const uint64_t limits[NVL_QOS_LIMITS], struct nvl_error *err);

static inline bool nvl_qos_is_set(const struct nvl_bdev *bdev)
{
	return !nvl_all_zero(bdev->limits, sizeof(bdev->limits));
}
