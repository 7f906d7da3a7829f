/* Blocking I/O, for threads that may block. A disk can use it on its lower disks while it opens or closes.
 *
 * `data` may be any memory. The disk only sees a copy, so the caller may reuse `data` as soon as the call
 * returns, even after a timeout. An I/O that times out is cancelled if it only waits. Otherwise it stays in
 * flight, so its disk must not be closed until nvl_bdev_in_flight is 0. Such a write keeps a range lock in
 * `bdev->ranges` until it ends, so that it cannot land after a later write to the same blocks.
 *
 * Offsets and lengths are in bytes, and are whole blocks. `timeout` is for the whole call. The functions
 * return 0, -ETIMEDOUT, -EIO if the disk fails, -EINVAL for a bad range, -EROFS, -ENOMEM, -EREMOTE for
 * NVL_BDEV_TAKEN, or -ENODEV for a stand-in that has no reactors. */
#pragma once

#include "bdev/bdev.h"

int nvl_bdev_read(struct nvl_bdev *bdev, uint64_t offset, void *data, uint64_t len, uint64_t timeout,
		  struct nvl_error *err);

/* The data is durable only after a flush. */
int nvl_bdev_write(struct nvl_bdev *bdev, uint64_t offset, const void *data, uint64_t len, uint64_t timeout,
		   struct nvl_error *err);

/* `op` is NVL_BDEV_UNMAP or NVL_BDEV_ZERO. */
int nvl_bdev_clear(struct nvl_bdev *bdev, enum nvl_bdev_op op, uint64_t offset, uint64_t len,
		   uint64_t timeout, struct nvl_error *err);

int nvl_bdev_flush(struct nvl_bdev *bdev, uint64_t timeout, struct nvl_error *err);
