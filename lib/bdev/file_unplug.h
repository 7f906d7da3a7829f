/* Notices that a block device under a file disk has been removed from the machine.
 *
 * The kernel then fails I/O with EIO, as it does for a bad sector, and tells an idle user nothing. But the
 * device's entry in sysfs is gone, and its number is not given out again while it is open. One thread looks
 * at each device that has disks, every 2 s.
 *
 * A disk is gone with any device that it uses directly or through a linear mapping. Below a file system or
 * md, which may have redundancy, it is gone only with the last of the devices at the bottom.
 *
 * A device that is plugged in again is a new one to the kernel, so the same thread then reopens the disk. */
#pragma once

#include "bdev/bdev.h"
#include "bdev/file_layers.h"

/* Part of a disk, and zeroed at first. */
struct nvl_plugs {
	struct nvl_bdev *bdev;
	struct nvl_plug *at; /* one for each device that is watched */
	unsigned count;
	struct nvl_layer_id top;
	bool is_watched; /* it does not change while the disk is open, so it needs no lock */
	bool had_bottom, is_gone;
	bool is_held;
	uint64_t tried_in; /* the round of the last attempt to reopen it */
};

/* These three may block. A file on tmpfs or NFS has no device to watch. */
void nvl_plugs_watch(struct nvl_plugs *plugs, struct nvl_bdev *bdev, const struct nvl_extents *extents);
void nvl_plugs_unwatch(struct nvl_plugs *plugs);

/* For an I/O that has failed. If it returns true, the disk's users have been told that it is gone. */
bool nvl_plugs_are_pulled(struct nvl_plugs *plugs);

/* A disk that is held is not reopened. Holding returns false if an attempt still runs at the deadline. */
bool nvl_plugs_hold(struct nvl_plugs *plugs, uint64_t deadline);
void nvl_plugs_let_go(struct nvl_plugs *plugs);
