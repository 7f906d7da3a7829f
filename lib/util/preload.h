/* A TCP stack in user space that has taken the place of libc's socket calls, as LD_PRELOAD does it. Its
 * sockets mean nothing to the kernel, so only libc's calls may touch them. See docs/user-space-tcp.md. */
#pragma once

#include "util/error.h"

/* Returns the file of that stack, or NULL if sockets are the kernel's. */
const char *nvl_preloaded_stack(void);

/* Fails if the stack could mistake one of the kernel's descriptors for a socket of its own. */
int nvl_check_preloaded_stack(struct nvl_error *err);
