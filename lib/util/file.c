#include "util/file.h"

#include "util/text.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define LOCK_TRIES 10

int nvl_file_read_all(const char *path, size_t limit, char **text, size_t *len, struct nvl_error *err)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC), rc = 0;
	ssize_t got = fd < 0 ? -1 : 1;

	*len = 0;
	*text = fd < 0 ? NULL : calloc(1, limit + 2); /* pages that are never touched cost nothing */
	while (*text && got > 0 && *len <= limit) {
		got = read(fd, *text + *len, limit + 1 - *len);
		*len += (size_t)NVL_MAX(got, 0);
	}
	if (got < 0 || !*text)
		rc = nvl_fail(err, errno, "%s: cannot read it: %m", path);
	else if (*len > limit)
		rc = nvl_fail(err, EFBIG, "%s: too large: it may have %zu MiB", path, limit / MIB);
	if (fd >= 0)
		close(fd);
	if (rc) {
		free(*text);
		*text = NULL;
	}
	return rc;
}

bool nvl_file_sync_directory(const char *path)
{
	char copy[PATH_MAX];

	NVL_TEXT_COPY(copy, path);

	int fd = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	bool synced = fd >= 0 && !fsync(fd);

	if (fd >= 0)
		close(fd);
	return synced;
}

bool nvl_file_replace(const char *path, const char *draft_path, int draft_fd, const char *text)
{
	size_t len = strlen(text);

	errno = ENOSPC; /* a short write sets none */
	return write(draft_fd, text, len) == (ssize_t)len && !ftruncate(draft_fd, (off_t)len) &&
	       !fsync(draft_fd) && !rename(draft_path, path) && nvl_file_sync_directory(path);
}

/* An owner that leaves removes the file, so a lock counts only if the name still leads to it. */
int nvl_lock_file_take(const char *path, struct nvl_error *err)
{
	for (unsigned tries = 0; tries < LOCK_TRIES; tries++) {
		struct stat held, named;
		/* NFS gives an exclusive lock only to a writer. */
		int fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);

		if (fd < 0)
			return nvl_fail(err, errno, "cannot open %s: %m", path);

		int error = flock(fd, LOCK_EX | LOCK_NB) ? errno : 0;

		if (!error && !fstat(fd, &held) && !stat(path, &named) && held.st_ino == named.st_ino)
			return fd;
		close(fd);
		if (error == EWOULDBLOCK)
			break;
		if (error)
			return nvl_fail(err, error, "cannot lock %s: %s", path, strerrordesc_np(error));
	}
	return nvl_fail(err, EWOULDBLOCK, "another process holds %s", path);
}

void nvl_lock_file_drop(const char *path, int fd)
{
	unlink(path);
	close(fd);
}
