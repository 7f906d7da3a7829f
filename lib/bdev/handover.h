/* What a kind of disk does in an upgrade; see target/handover.h for the order of all steps. */
#pragma once

#include "bdev/bdev.h"
#include "handover/record.h"

/* What the previous program has left of one disk. It lasts while the disk opens. */
struct nvl_bdev_heritage {
	struct nvl_reader saved; /* it gives no descriptors */
	int fd;			 /* the member "file", or -1; `open` sets it to -1 if it keeps it */
};

/* Each function is optional, and runs on the control thread. A message need not name the disk. */
struct nvl_bdev_handover {
	/* Its `open` waits for no device if it has a heritage. Other disks are opened after the pause. */
	bool opens_at_once;

	/* Hosts are still served. It may refuse the upgrade. After -EINPROGRESS it is called again, for up to
	 * a second, so that less is left for the pause. */
	int (*prepare)(struct nvl_bdev *bdev, struct nvl_error *err);
	/* No host's I/O is left, and the disks above have paused. It ends the disk's own work, and leaves
	 * what is stored as the next program needs it. The disks below still work. */
	int (*pause)(struct nvl_bdev *bdev, uint64_t deadline, struct nvl_error *err);
	/* No disk has any I/O. It lets go of what cannot be handed over. After -EINPROGRESS it is called
	 * again until the deadline, when its message calls the upgrade off. */
	int (*release)(struct nvl_bdev *bdev, uint64_t deadline, struct nvl_error *err);
	/* The upgrade is called off. It undoes as much of those three as has been done, which may be nothing.
	 * The disks below have resumed. */
	void (*resume)(struct nvl_bdev *bdev);

	/* Adds to the disk's object, while the reactors are parked. */
	void (*save)(struct nvl_bdev *bdev, struct nvl_writer *writer);
	/* The disk is open, and has no user yet. */
	void (*restore)(struct nvl_bdev *bdev, struct nvl_reader saved);
	/* Hosts are served again, and the other disks are back. It does what could wait. */
	void (*settle)(struct nvl_bdev *bdev);
};

/* For a disk that is no more than its parameters. */
extern const struct nvl_bdev_handover nvl_bdev_stateless;

/* Adds all of the disk's members to the open object. */
void nvl_bdev_save(struct nvl_bdev *bdev, struct nvl_writer *writer);
/* The disk must have no I/O. */
void nvl_bdev_restore_counters(struct nvl_bdev *bdev, struct nvl_reader saved);
