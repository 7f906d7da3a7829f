/* Calls to Ceph can block for ever, and cannot be cancelled. So each runs on a thread that can be left
 * behind. The threads that Ceph starts inherit its CPUs and its blocked signals. */
#pragma once

#include "util/error.h"

/* With this many left behind, only errands that tidy up are begun. */
#define NVL_ERRANDS_LEFT_MAX 64
/* Not an errno value. */
#define NVL_ERRAND_LEFT (-4096)

/* Gives the result of `work`. After NVL_RBD_PATIENCE it gives NVL_ERRAND_LEFT instead, and `arg` then belongs
 * to the thread, which calls `tidy` if `work` ever returns. */
int nvl_errand_run(int (*work)(void *arg, struct nvl_error *err), void (*tidy)(void *arg), void *arg,
		   struct nvl_error *err);

/* False if `tidy` has not returned in time. It goes on then. */
bool nvl_errand_tidy(void (*tidy)(void *arg), void *arg, uint64_t patience);
