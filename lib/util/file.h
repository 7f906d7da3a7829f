/* Whole files. These calls block. */
#pragma once

#include "util/error.h"

/* Gives the contents with a NUL after them, for the caller to free. The file may be a pipe. */
int nvl_file_read_all(const char *path, size_t limit, char **text, size_t *len, struct nvl_error *err);

/* Takes the lock that the file `path` stands for. Returns its descriptor; -EWOULDBLOCK if another process has
 * it. */
int nvl_lock_file_take(const char *path, struct nvl_error *err);
void nvl_lock_file_drop(const char *path, int fd);
