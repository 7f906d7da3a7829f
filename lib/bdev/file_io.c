/* A file disk's blocking calls. They run on its workers, and return 0 or an errno value. */
#include "bdev/file.h"

#include "util/log.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>

/* Never written, so it takes no memory. */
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

static int flush(struct nvl_file_disk *disk)
{
	int error = fdatasync(disk->fd) ? errno : 0;

	if (error && !disk->direct)
		nvl_store(disk->flush_failed, true);
	return !error && nvl_load(disk->flush_failed) ? EIO : error;
}

static int allocate(int fd, int mode, const struct nvl_bdev_io *io)
{
	return fallocate(fd, mode | FALLOC_FL_KEEP_SIZE, (off_t)io->offset, (off_t)io->len) ? errno : 0;
}

static bool unsupported(int error)
{
	return error == EOPNOTSUPP || error == ENOSYS || error == EINVAL;
}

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

/* On a device this is advice, and may be ignored. A file promises zeros afterwards. */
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
		return flush(disk);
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
	return !error && io->flags & NVL_BDEV_FUA ? flush(disk) : error;
}

uint16_t nvl_file_run(struct nvl_bdev_io *io)
{
	static const char *const verbs[] = { "read", "write", "discard", "zero", "flush" };
	struct nvl_bdev *bdev = io->channel->bdev;
	int error = run(nvl_file_of(bdev), io);

	if (error)
		nvl_warn_limited("bdev '%s': cannot %s '%s' at byte %" PRIu64 ": %s", bdev->opts.name,
				 verbs[io->op], bdev->opts.filename, io->offset,
				 error == ERANGE ? "it has shrunk; restore it, or rescan the bdev"
						 : strerrordesc_np(error));
	return nvl_bdev_status_of_errno(io->op, error);
}
