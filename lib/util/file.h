/* Whole files. These calls block. */
#pragma once

#include "util/error.h"

/* Gives the contents with a NUL after them, for the caller to free. The file may be a pipe. */
int nvl_file_read_all(const char *path, size_t limit, char **text, size_t *len, struct nvl_error *err);

/* Gives the file new contents, all or nothing, and durably. `draft_fd` is open on `draft_path`, beside it. */
bool nvl_file_replace(const char *path, const char *draft_path, int draft_fd, const char *text);

/* Makes it durable that `path` has been created, renamed or removed. */
bool nvl_file_sync_directory(const char *path);

/* Takes the lock that the file `path` stands for. Returns its descriptor; -EWOULDBLOCK if another process has
 * it. */
int nvl_lock_file_take(const char *path, struct nvl_error *err);
void nvl_lock_file_drop(const char *path, int fd);
