/* A file disk's blocking calls, and the reporting of its failures. The calls run on the disk's workers, and
 * return 0 or an errno value. */
#include "bdev/file.h"

#include "util/log.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>

/* This array is never written, so it takes no memory. */
static uint8_t zeros[MIB] __attribute__((aligned(4096)));

static int transfer(int fd, bool write, uint8_t *data, uint64_t offset, uint64_t len)
{
	while (len) {
		ssize_t done =
			write ? pwrite(fd, data, len, (off_t)offset) : pread(fd, data, len, (off_t)offset);

		if (done < 0 && errno == EINTR)
			continue;
		if (done <= 0)
			return done ? errno : ERANGE;
		data += done;
		offset += (uint64_t)done;
		len -= (uint64_t)done;
	}
	return 0;
}

static void note_lost_writes(struct nvl_file_disk *disk, int error)
{
	bool is_first = __atomic_compare_exchange_n(&disk->sync_error, &(int){ 0 }, error, false,
						    __ATOMIC_ACQ_REL, __ATOMIC_RELAXED);

	if (is_first)
		nvl_log(NVL_LOG_ERROR,
			"bdev '%s': writes to '%s' may be lost: %s. Every flush fails until the bdev is "
			"deleted and created again",
			disk->base.opts.name, disk->base.opts.filename, strerrordesc_np(error));
}

static uint64_t count_writes(const struct nvl_file_disk *disk)
{
	struct nvl_bdev_stats stats;

	nvl_bdev_total_stats(&disk->base, &stats);
	return stats.op[NVL_BDEV_WRITE].ops + stats.op[NVL_BDEV_UNMAP].ops + stats.op[NVL_BDEV_ZERO].ops;
}

void nvl_file_report_unsynced(struct nvl_file_disk *disk)
{
	if (count_writes(disk) == nvl_load(disk->writes_synced))
		return;
	nvl_warn("bdev '%s' may have lost the writes that were not flushed when its device was removed",
		 disk->base.opts.name);
	nvl_store(disk->has_untold_loss, true);
	nvl_bdev_report_lost_writes(&disk->base);
}

int nvl_file_sync(struct nvl_file_disk *disk)
{
	uint64_t begun = nvl_load(disk->syncs_begun);

	pthread_mutex_lock(&disk->sync_lock);
	/* A sync that began during the wait for the lock has covered this caller's writes too. */
	if (disk->syncs_begun == begun) {
		nvl_atomic_add(disk->syncs_begun, 1);

		uint64_t writes = disk->is_device ? count_writes(disk) : 0;
		long rc = TEMP_FAILURE_RETRY(fdatasync(disk->fd));

		if (rc)
			note_lost_writes(disk, errno);
		else if (!nvl_load(disk->sync_error))
			nvl_store(disk->writes_synced, writes);
	}
	pthread_mutex_unlock(&disk->sync_lock);
	return nvl_load(disk->sync_error);
}

static int allocate(int fd, int mode, const struct nvl_bdev_io *io)
{
	return fallocate(fd, mode | FALLOC_FL_KEEP_SIZE, (off_t)io->offset, (off_t)io->len) ? errno : 0;
}

static bool unsupported(int error)
{
	return error == EOPNOTSUPP || error == ENOSYS || error == EINVAL;
}

/* Only the call shows whether a file system can zero a range, so the fallback is here and not in the core. */
static int write_zeros(int fd, const struct nvl_bdev_io *io, bool may_deallocate)
{
	int error = may_deallocate ? allocate(fd, FALLOC_FL_PUNCH_HOLE, io) : EOPNOTSUPP;

	if (unsupported(error))
		error = allocate(fd, FALLOC_FL_ZERO_RANGE, io);
	if (!unsupported(error))
		return error;
	error = 0;
	for (uint64_t at = 0; !error && at < io->len; at += sizeof(zeros))
		error = transfer(fd, true, zeros, io->offset + at, NVL_MIN(io->len - at, sizeof(zeros)));
	return error;
}

/* A device may ignore a discard. A file must read as zeros afterwards. */
static int unmap(const struct nvl_file_disk *disk, const struct nvl_bdev_io *io)
{
	if (!disk->is_device)
		return write_zeros(disk->fd, io, true);

	uint64_t range[] = { io->offset, io->len };

	return ioctl(disk->fd, BLKDISCARD, range) && !unsupported(errno) ? errno : 0;
}

static int run(struct nvl_file_disk *disk, struct nvl_bdev_io *io)
{
	if (io->op == NVL_BDEV_FLUSH)
		return nvl_file_sync(disk);
	if (io->op == NVL_BDEV_READ)
		return transfer(disk->fd, false, io->data, io->offset, io->len);

	/* Writing past the end of a file that has shrunk would grow it, and hide the loss behind zeros. */
	if (nvl_file_size(disk) < (int64_t)(io->offset + io->len))
		return ERANGE;

	int error;

	if (io->op == NVL_BDEV_WRITE)
		error = transfer(disk->fd, true, io->data, io->offset, io->len);
	else if (io->op == NVL_BDEV_UNMAP)
		error = unmap(disk, io);
	else
		error = write_zeros(disk->fd, io, io->flags & NVL_BDEV_DEALLOCATE);
	return !error && io->flags & NVL_BDEV_FUA ? nvl_file_sync(disk) : error;
}

static uint16_t report(const struct nvl_bdev_io *io, int error)
{
	static const char *const verbs[] = { "read", "write", "discard", "zero", "flush" };
	const struct nvl_bdev *bdev = io->channel->bdev;

	if (error)
		nvl_warn_limited("bdev '%s': cannot %s '%s' at byte %" PRIu64 ": %s", bdev->opts.name,
				 verbs[io->op], bdev->opts.filename, io->offset,
				 error == ERANGE ? "it has shrunk; restore it, or rescan the bdev"
						 : strerrordesc_np(error));
	return nvl_bdev_status_of_errno(io->op, error);
}

uint16_t nvl_file_run(struct nvl_bdev_io *io)
{
	struct nvl_file_disk *disk = nvl_file_of(io->channel->bdev);
	int error = run(disk, io);
	bool is_unplugged = error ? nvl_plugs_are_pulled(&disk->plugs) : false;

	if (!error && io->op == NVL_BDEV_FLUSH &&
	    __atomic_exchange_n(&disk->has_untold_loss, false, __ATOMIC_ACQ_REL))
		return NVL_BDEV_WRITES_LOST;
	return is_unplugged ? NVL_SC_PATH_ERROR : report(io, error);
}

NVL_COLD void nvl_file_fail_durable_write(struct nvl_bdev_io *io, int error)
{
	uint16_t status = report(io, error);

	/* Nothing tells whether the write failed or the sync behind it, which covered other writes too. */
	if (status == NVL_SC_WRITE_FAULT)
		note_lost_writes(nvl_file_of(io->channel->bdev), error);
	/* Only a worker can look whether the device is still there. The write fails again, as every sync now
	 * does. */
	if (status == NVL_SC_WRITE_FAULT && nvl_file_of(io->channel->bdev)->plugs.is_watched)
		nvl_file_give_to_workers(io);
	else
		nvl_bdev_complete(io, status);
}
