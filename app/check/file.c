#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAGE 4096

static int read_fully(int fd, uint64_t offset, uint8_t *to, size_t len)
{
	for (size_t done = 0; done < len;) {
		ssize_t got = TEMP_FAILURE_RETRY(pread(fd, to + done, len - done, (off_t)(offset + done)));

		if (got <= 0)
			return got ? errno : ENODATA;
		done += (size_t)got;
	}
	return 0;
}

static int read_file(void *context, uint64_t offset, void *to, size_t len)
{
	struct check_file *file = context;

	/* Data comes in whole pages from anywhere on the disk, so reading ahead would be wasted on it. */
	if (len >= PAGE)
		return read_fully(file->fd, offset, to, len);
	if (offset < file->window_start || offset + len > file->window_start + file->window_len) {
		file->window_start = offset;
		file->window_len = check_min(sizeof(file->window), file->disk.size - offset);
		if (read_fully(file->fd, offset, file->window, file->window_len)) {
			/* The bad sector may be one that is not needed. */
			file->window_len = 0;
			return read_fully(file->fd, offset, to, len);
		}
	}
	memcpy(to, file->window + (offset - file->window_start), len);
	return 0;
}

static bool measure(struct check_file *file, struct check_result *result)
{
	struct stat status;

	if (fstat(file->fd, &status) || !(S_ISREG(status.st_mode) || S_ISBLK(status.st_mode)))
		return check_conclude(result, CHECK_FAILED, "it is neither a file nor a block device");

	off_t size = lseek(file->fd, 0, SEEK_END);

	file->disk = (struct check_disk){ (uint64_t)size, read_file, file };
	return size >= 0 || check_conclude(result, CHECK_FAILED, "cannot find its size: %s", strerror(errno));
}

bool check_file_open(struct check_file *file, const char *path, struct check_result *result)
{
	/* Without O_NONBLOCK, opening a FIFO would wait for a writer. */
	file->fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	file->window_start = file->window_len = 0;
	if (file->fd < 0)
		return check_conclude(result, CHECK_FAILED, "cannot open it: %s", strerror(errno));
	if (!measure(file, result)) {
		check_file_close(file);
		return false;
	}
	/* A target writes past the page cache, which may therefore be stale. */
	posix_fadvise(file->fd, 0, 0, POSIX_FADV_DONTNEED);
	return true;
}

void check_file_close(struct check_file *file)
{
	close(file->fd);
}
