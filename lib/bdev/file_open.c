/* Opening a file or block device as a disk. */
#include "bdev/file.h"

#include "bdev/handover.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define SECTOR 512U
#define OLD_IO_PATIENCE (2 * SEC)

/* The kernel refuses an exclusive open of a device that is mounted, or part of a RAID, LVM or swap. */
static int claim_device(const char *path, struct nvl_error *err)
{
	int fd = open(path, O_RDONLY | O_EXCL | O_CLOEXEC);

	if (fd >= 0)
		return fd;
	if (errno != EBUSY)
		return nvl_fail(err, errno, "cannot open filename '%s': %m", path);
	return nvl_fail(err, EBUSY,
			"filename '%s' is mounted or otherwise in use; unmount or release it first", path);
}

static int open_exclusively(struct nvl_file_disk *disk, struct statx *about, struct nvl_error *err)
{
	const struct nvl_bdev_opts *opts = &disk->base.opts;
	const char *path = opts->filename;
	bool sole_user = !opts->shared && !opts->readonly;

	if (statx(AT_FDCWD, path, 0, STATX_BASIC_STATS, about))
		return nvl_fail(err, errno, "cannot open filename '%s': %m", path);
	disk->is_device = S_ISBLK(about->stx_mode);
	if (!disk->is_device && !S_ISREG(about->stx_mode))
		return nvl_fail(err, EINVAL, "filename '%s' is neither a file nor a block device", path);

	int claim = disk->is_device ? claim_device(path, err) : 0;

	if (claim < 0)
		return claim;
	if (disk->is_device)
		close(claim);
	disk->fd = open(path, (opts->readonly ? O_RDONLY : O_RDWR) | O_CLOEXEC |
				      (disk->is_device && sole_user ? O_EXCL : 0));
	if (disk->fd < 0)
		return nvl_fail(err, errno, "cannot open filename '%s' for %s: %m", path,
				opts->readonly ? "reading" : "writing");
	/* Not flock, which udev takes while it probes a disk. This kind also meets the locks of QEMU. */
	if (!opts->readonly &&
	    fcntl(disk->fd, F_OFD_SETLK, &(struct flock){ .l_type = sole_user ? F_WRLCK : F_RDLCK }) &&
	    (errno == EAGAIN || errno == EACCES))
		return nvl_fail(
			err, EBUSY,
			"filename '%s' is in use by another disk or program; if both must write to it, "
			"create both with shared: true",
			path);
	if (statx(disk->fd, "", AT_EMPTY_PATH, STATX_BASIC_STATS | STATX_BTIME | STATX_DIOALIGN, about))
		return nvl_fail(err, errno, "cannot examine filename '%s': %m", path);
	return 0;
}

/* Only trying tells whether direct I/O of this size works: older kernels do not say. */
static bool enable_direct_io(int fd, uint32_t block_size)
{
	void *block = aligned_alloc(4096, NVL_MAX(block_size, 4096));
	int flags = fcntl(fd, F_GETFL);
	bool works = block && !fcntl(fd, F_SETFL, flags | O_DIRECT) &&
		     (pread(fd, block, block_size, 0) >= 0 || errno != EINVAL);

	if (!works)
		fcntl(fd, F_SETFL, flags);
	free(block);
	return works;
}

static int settle_block_size(struct nvl_bdev *bdev, uint32_t smallest, struct nvl_error *err)
{
	if (!bdev->block_size)
		bdev->block_size = bdev->opts.block_size = smallest;
	if (bdev->block_size < smallest)
		return nvl_fail(err, EINVAL, "block_size %u is below the %u bytes that '%s' needs",
				bdev->block_size, smallest, bdev->opts.filename);
	return 0;
}

static int choose_block_size(struct nvl_file_disk *disk, const struct statx *about, struct nvl_error *err)
{
	struct nvl_bdev *bdev = &disk->base;
	bool told = about->stx_mask & STATX_DIOALIGN && about->stx_dio_mem_align;
	uint32_t smallest = SECTOR;

	if (disk->is_device) {
		ioctl(disk->fd, BLKSSZGET, &smallest);
		ioctl(disk->fd, BLKPBSZGET, &bdev->physical_block_size);
	}
	if (settle_block_size(bdev, smallest, err))
		return -EINVAL;
	disk->direct = (!told || about->stx_dio_offset_align <= bdev->block_size) &&
		       enable_direct_io(disk->fd, bdev->block_size);
	if (disk->direct)
		bdev->alignment = told ? NVL_MAX(about->stx_dio_mem_align, SECTOR) : 4096;
	else
		nvl_notice("bdev '%s': '%s' allows no direct I/O of %u bytes, so the page cache is used",
			   bdev->opts.name, bdev->opts.filename, bdev->block_size);
	return 0;
}

int64_t nvl_file_size(const struct nvl_file_disk *disk)
{
	off_t size = lseek(disk->fd, 0, SEEK_END);

	return size < 0 ? -errno : size;
}

int nvl_file_rescan(struct nvl_bdev *bdev, uint64_t *blocks, struct nvl_error *err)
{
	int64_t size = nvl_file_size(nvl_file_of(bdev));

	if (size < 0)
		return nvl_fail(err, (int)-size, "cannot measure filename '%s': %m", bdev->opts.filename);
	if (size < bdev->block_size)
		return nvl_fail(err, EINVAL,
				"filename '%s' holds %" PRId64
				" bytes, less than a block; size it with truncate",
				bdev->opts.filename, size);
	*blocks = (uint64_t)size / bdev->block_size;
	return 0;
}

/* The caller closes the file and releases the extents, also after a failure. */
static int open_and_measure(struct nvl_file_disk *disk, struct statx *about, struct nvl_error *err)
{
	struct nvl_bdev *bdev = &disk->base;
	int rc = open_exclusively(disk, about, err);

	if (!rc)
		rc = nvl_file_check_identity(&bdev->opts, about, err);
	if (!rc)
		rc = nvl_file_claim_extents(disk, about, err);
	if (!rc)
		rc = choose_block_size(disk, about, err);
	return rc ?: nvl_file_rescan(bdev, &bdev->blocks, err);
}

static int open_by_name(struct nvl_file_disk *disk, struct nvl_error *err)
{
	struct nvl_bdev *bdev = &disk->base;
	struct statx about;
	int device_read_only = 0;
	char given_name[sizeof(
		bdev->opts.filename)]; /* a UUID that derives from it must outlast a renaming */

	NVL_TEXT_COPY(given_name, bdev->opts.filename);

	int rc = nvl_file_locate(&bdev->opts, err);

	disk->fd = -1;
	if (!rc)
		rc = open_and_measure(disk, &about, err);
	if (!rc) {
		nvl_file_choose_access(disk, &about);
		rc = nvl_file_join_engine(disk, err);
	}
	if (rc) {
		nvl_file_release_extents(disk);
		if (disk->fd >= 0)
			close(disk->fd);
		return rc;
	}
	if (disk->is_device)
		ioctl(disk->fd, BLKROGET, &device_read_only);
	if (nvl_uuid_is_null(&bdev->uuid))
		nvl_file_identify(&about, given_name, &bdev->uuid);
	nvl_file_describe_storage(disk, &about);
	bdev->read_only = bdev->opts.readonly || device_read_only;
	return 0;
}

int nvl_file_open(struct nvl_bdev *bdev, struct nvl_error *err)
{
	struct nvl_file_disk *disk = nvl_file_of(bdev);
	int rc = bdev->heritage && bdev->heritage->fd >= 0 ? nvl_file_inherit(disk, err)
							   : open_by_name(disk, err);

	if (rc)
		return rc;
	/* After a reboot a device's name may lead to another device, which hosts must not take for this one.
	 */
	if (!disk->is_device)
		bdev->opts.uuid = bdev->uuid;
	bdev->has_cache = !bdev->read_only;
	bdev->unmapped_reads_zero = !disk->is_device;
	pthread_mutex_init(&disk->sync_lock, NULL);
	nvl_plugs_watch(&disk->plugs, bdev, &disk->extents);
	return 0;
}

/* The disk keeps the number of its descriptor, so no I/O has to stop. What had started on the old device
 * fails, and must have done so before the error of its sync is forgotten. */
static int switch_over(struct nvl_file_disk *disk, struct nvl_file_disk *found, struct nvl_error *err)
{
	struct nvl_bdev *bdev = &disk->base;

	if (found->base.blocks < nvl_load(bdev->blocks))
		return nvl_fail(err, ENOSPC, "'%s' has become smaller", found->base.opts.filename);
	if (found->direct != disk->direct || found->base.alignment > bdev->alignment)
		return nvl_fail(err, EINVAL, "'%s' needs another alignment now", found->base.opts.filename);
	nvl_file_report_unsynced(disk);
	if (dup3(found->fd, disk->fd, O_CLOEXEC) < 0)
		return nvl_fail(err, errno, "%m");
	nvl_file_swap_extents(disk, found);
	nvl_wait_until(!nvl_bdev_in_flight(bdev), OLD_IO_PATIENCE);
	nvl_store(disk->sync_error, 0);
	return 0;
}

/* A device that is known only by its place or its name may be a new one, which has none of the data. */
bool nvl_file_reopen(struct nvl_file_disk *disk)
{
	const struct nvl_bdev_opts *known = &disk->base.opts;
	struct nvl_file_disk *found = nvl_file_has_own_identity(known) ? calloc(1, sizeof(*found)) : NULL;
	struct nvl_error err;
	struct statx about;

	if (!found)
		return false;

	struct nvl_bdev_opts *opts = &found->base.opts;

	NVL_TEXT_COPY(opts->name, known->name);
	NVL_TEXT_COPY(opts->filename, known->filename);
	NVL_TEXT_COPY(opts->identity, known->identity);
	opts->readonly = known->readonly;
	opts->shared = known->shared;
	found->base.block_size = disk->base.block_size;
	found->fd = -1;

	bool is_there = !nvl_file_locate(opts, &err);
	bool is_open = is_there && !open_and_measure(found, &about, &err) && !switch_over(disk, found, &err);

	if (is_there && !is_open)
		nvl_warn_limited("bdev '%s' cannot use its device, which is back: %s", known->name,
				 err.message);
	nvl_file_release_extents(found);
	if (found->fd >= 0)
		close(found->fd);
	free(found);
	return is_open;
}

int nvl_file_close(struct nvl_bdev *bdev)
{
	struct nvl_file_disk *disk = nvl_file_of(bdev);

	nvl_plugs_unwatch(&disk->plugs);
	nvl_file_leave_engine(disk);

	int error = bdev->read_only ? 0 : nvl_file_sync(disk);

	if (error)
		nvl_log(NVL_LOG_ERROR, "bdev '%s': cannot flush '%s': %s", bdev->opts.name,
			bdev->opts.filename, strerrordesc_np(error));
	nvl_file_release_extents(disk);
	close(disk->fd);
	return error ? -EIO : 0;
}
