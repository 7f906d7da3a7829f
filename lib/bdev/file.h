/* A disk on a file or a block device: what the back ends that use one share.
 *
 * A back end tries reads and writes without blocking. Everything else goes to the workers. */
#pragma once

#include "bdev/bdev.h"
#include "reactor/workers.h"

#include <sys/stat.h>

struct nvl_file_disk {
	struct nvl_bdev base;
	int fd;
	bool is_device, direct;
	/* The kernel reports lost writes once, and to one caller. So syncs take turns, and an error is kept.
	 */
	pthread_mutex_t sync_lock;
	uint64_t syncs_begun;
	int sync_error;
	struct nvl_workers workers; /* its own, so that a slow disk delays no other */
	unsigned with_workers;
	bool in_memory; /* on tmpfs */
};

static inline struct nvl_file_disk *nvl_file_of(struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct nvl_file_disk, base);
}

int nvl_file_open(struct nvl_bdev *bdev, struct nvl_error *err);
int nvl_file_close(struct nvl_bdev *bdev);
int nvl_file_rescan(struct nvl_bdev *bdev, uint64_t *blocks, struct nvl_error *err);

/* The size in bytes, or a negative errno value. */
int64_t nvl_file_size(const struct nvl_file_disk *disk);

/* Does any I/O with blocking calls. */
uint16_t nvl_file_run(struct nvl_bdev_io *io);
void nvl_file_start_workers(struct nvl_file_disk *disk);
void nvl_file_give_to_workers(struct nvl_bdev_io *io);

/* Makes every completed write durable. Returns 0 or an errno value; after one failure, always that one. */
int nvl_file_sync(struct nvl_file_disk *disk);

/* Completes a FUA write that the kernel has failed. */
void nvl_file_fail_durable_write(struct nvl_bdev_io *io, int error);

/* Ends a transfer that the reactor tried. A worker repeats one that would have blocked, fell short or failed,
 * and finds out why. A failed FUA write is not repeated: the kernel reports a failed flush only once. */
static inline void nvl_file_finish_attempt(struct nvl_bdev_io *io, long result)
{
	if (likely(result == (long)io->len))
		nvl_bdev_complete(io, NVL_SC_SUCCESS);
	else if (result < 0 && result != -EAGAIN && result != -EOPNOTSUPP && io->flags & NVL_BDEV_FUA)
		nvl_file_fail_durable_write(io, (int)-result);
	else
		nvl_file_give_to_workers(io);
}

/* A transfer on tmpfs is only a copy, far cheaper than handing it to a thread. It could wait for a worker
 * that is punching a large hole, though. Returns whether it has completed `io`. */
static inline bool nvl_file_copy_in_place(struct nvl_bdev_io *io)
{
	struct nvl_file_disk *disk = nvl_file_of(io->channel->bdev);

	if (!disk->in_memory || io->op > NVL_BDEV_WRITE || io->flags & NVL_BDEV_FUA ||
	    nvl_load(disk->with_workers))
		return false;
	nvl_bdev_complete(io, nvl_file_run(io));
	return true;
}

/* Fills in the physical block, the atomic write size and the discard granularity, as far as they are known.
 */
void nvl_file_describe_storage(struct nvl_file_disk *disk, const struct statx *about);

/* A UUID that is the same for this file or device after a restart, under whatever name. */
void nvl_file_identify(const struct statx *about, const char *path, struct nvl_uuid *uuid);

/* Checks that opts->filename is what opts->identity says, or fills that in. The first leads a filename to a
 * device that has only changed its name. The second is for the file that has been opened. */
int nvl_file_locate(struct nvl_bdev_opts *opts, struct nvl_error *err);
int nvl_file_check_identity(struct nvl_bdev_opts *opts, const struct statx *about, struct nvl_error *err);

/* clang-format off */
#define NVL_FILE_PARAMS \
	NVL_BDEV_OPT(TEXT, name, .flags = NVL_REQUIRED, .help = "Name of the new disk"), \
	NVL_BDEV_OPT(TEXT, filename, .flags = NVL_REQUIRED, .help = "A file or a block device"), \
	NVL_BDEV_OPT(UINT, block_size, .flags = NVL_POWER_OF_2, .max = NVL_BDEV_BLOCK_MAX, \
		     .help = "Block size in bytes; 0 for the device's, or 512 for a file"), \
	NVL_BDEV_OPT(UUID, uuid, .flags = NVL_SAVE_IF_SET, .cli = "-u", \
		     .help = "UUID; derived from the file or device if left out"), \
	NVL_BDEV_OPT(BOOL, readonly, .flags = NVL_SAVE_IF_SET, .cli = "-r", .help = "Refuse writes"), \
	NVL_BDEV_OPT(BOOL, shared, .flags = NVL_SAVE_IF_SET, \
		     .help = "Let other disks that also say so, in any daemon, write to the same file")
/* clang-format on */
