/* A disk on a file or a block device. A reactor makes no system call for it: reads and writes go to the
 * submitters of file_queue.c, and everything else to the workers of file_workers.c. */
#pragma once

#include "bdev/bdev.h"
#include "bdev/file_layers.h"
#include "bdev/file_unplug.h"

#include <sys/stat.h>

/* How a disk's reads and writes are done. */
enum nvl_file_access {
	NVL_FILE_BY_AIO,     /* direct I/O that the kernel does asynchronously */
	NVL_FILE_BY_COPYING, /* on tmpfs, where the submitter does the whole transfer */
	NVL_FILE_BY_WORKERS, /* each takes a thread until it has ended */
};

struct nvl_file_disk {
	struct nvl_bdev base;
	int fd;
	bool is_device, direct;
	enum nvl_file_access access;
	bool uses_nowait[2]; /* for reads, and for writes */
	struct nvl_file_engine *engine;
	/* The kernel reports lost writes once, and to one caller. So syncs take turns, and an error is kept.
	 */
	pthread_mutex_t sync_lock;
	uint64_t syncs_begun;
	int sync_error;
	uint64_t writes_synced;	 /* how many had completed when the last sync began that succeeded */
	bool has_untold_loss;	 /* its device was unplugged with writes that were not synced */
	unsigned calls;		 /* that workers are running for it */
	struct nvl_list waiting; /* I/O that waits for one of those to end */
	struct nvl_extents extents;
	struct nvl_plugs plugs;
	struct nvl_list writer_link;
};

/* A channel's reads, or its writes. They are apart so that a frozen file system can still be read. */
struct nvl_file_way {
	struct nvl_list pending;
	bool has_batch_out;
	bool uses_nowait; /* until the kernel says that it does not support the flag */
};

struct nvl_file_channel {
	struct nvl_bdev_channel base;
	struct nvl_file_queue *queue;
	struct nvl_file_way way[2];
	unsigned in_kernel; /* its part of the queue's count */
	bool writes_go_first;
};

static inline struct nvl_file_channel *nvl_file_channel_of(struct nvl_bdev_channel *channel)
{
	return nvl_container_of(channel, struct nvl_file_channel, base);
}

static inline struct nvl_file_disk *nvl_file_of(struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct nvl_file_disk, base);
}

int nvl_file_open(struct nvl_bdev *bdev, struct nvl_error *err);
/* For a disk whose device has been removed. Returns true if that is back, and the disk now has it open. */
bool nvl_file_reopen(struct nvl_file_disk *disk);
int nvl_file_close(struct nvl_bdev *bdev);
int nvl_file_rescan(struct nvl_bdev *bdev, uint64_t *blocks, struct nvl_error *err);
void nvl_file_open_channel(struct nvl_bdev_channel *base);
void nvl_file_close_channel(struct nvl_bdev_channel *base);
void nvl_file_submit(struct nvl_bdev_io *io);

/* Fails with EBUSY if the disk overlaps another, unless both are shared or one is read-only. The disk must
 * have locked its own file. Release the extents after a failure too. */
int nvl_file_claim_extents(struct nvl_file_disk *disk, const struct statx *about, struct nvl_error *err);
/* The same without the checks, for a disk that has had its lock all along. */
int nvl_file_keep_extents(struct nvl_file_disk *disk, const struct statx *about, struct nvl_error *err);
void nvl_file_release_extents(struct nvl_file_disk *disk);
void nvl_file_swap_extents(struct nvl_file_disk *one, struct nvl_file_disk *other);

/* Opens the disk from its heritage, and joins the engine. */
int nvl_file_inherit(struct nvl_file_disk *disk, struct nvl_error *err);
extern const struct nvl_bdev_handover nvl_file_handover;

/* Sets `access` and `uses_nowait`, once `direct` is known. */
void nvl_file_choose_access(struct nvl_file_disk *disk, const struct statx *about);

/* These block. The first disk starts the engine of its target, and the last one stops it. */
int nvl_file_join_engine(struct nvl_file_disk *disk, struct nvl_error *err);
void nvl_file_leave_engine(struct nvl_file_disk *disk);

/* The size in bytes, or a negative errno value. */
int64_t nvl_file_size(const struct nvl_file_disk *disk);

/* Does any I/O with blocking calls. */
uint16_t nvl_file_run(struct nvl_bdev_io *io);
void nvl_file_give_to_workers(struct nvl_bdev_io *io);

/* Makes every completed write durable. Returns 0 or an errno value; after one failure, always that one. */
int nvl_file_sync(struct nvl_file_disk *disk);
/* Tells the disk's users that writes may be lost, unless all have been synced. */
void nvl_file_report_unsynced(struct nvl_file_disk *disk);

/* Completes a FUA write that the kernel has failed. */
void nvl_file_fail_durable_write(struct nvl_bdev_io *io, int error);

/* Fills in the physical block, the atomic write size and the discard granularity, as far as they are known.
 */
void nvl_file_describe_storage(struct nvl_file_disk *disk, const struct statx *about);

/* A UUID that is the same for this file or device after a restart, under whatever name. */
void nvl_file_identify(const struct statx *about, const char *path, struct nvl_uuid *uuid);

/* Checks that opts->filename is what opts->identity says, or fills that in. The first leads a filename to a
 * device that has only changed its name. The second is for the file that has been opened. */
int nvl_file_locate(struct nvl_bdev_opts *opts, struct nvl_error *err);
int nvl_file_check_identity(struct nvl_bdev_opts *opts, const struct statx *about, struct nvl_error *err);
/* Whether the identity is one that a device carries with it. Another device could not have it. */
bool nvl_file_has_own_identity(const struct nvl_bdev_opts *opts);
