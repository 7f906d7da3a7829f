/* The state file on disk: a list of calls, replaced atomically. It is a stored format; see
 * docs/reliability.md. */
#pragma once

#include "jsonrpc/build.h"
#include "util/error.h"

#include <limits.h>

struct nvl_state_file {
	char path[PATH_MAX], lock_path[PATH_MAX + 8], draft_path[PATH_MAX + 8];
	int lock_fd, draft_fd;
	char *written; /* what the file holds, once this process has written it */
};

/* `*calls` is NULL if there is no file yet. On failure the file is left as it is. */
int nvl_state_file_open(struct nvl_state_file *file, const char *path, struct json_object **calls,
			struct nvl_error *err);
void nvl_state_file_close(struct nvl_state_file *file);

/* The format, version and checksum of a text that has parsed. */
int nvl_state_file_check(struct json_object *root, const char *text, size_t len, struct nvl_error *err);

/* Makes room for the next write, so that a full or read-only file system is found before a change is made. */
int nvl_state_file_prepare(struct nvl_state_file *file, struct nvl_error *err);
int nvl_state_file_write(struct nvl_state_file *file, struct json_object *calls, struct nvl_error *err);
