/* Calls to Ceph can block for ever, and cannot be cancelled. So each runs on a thread that can be left
 * behind. The threads that Ceph starts inherit its CPUs and its blocked signals. */
#pragma once

#include "util/error.h"
#include "util/uuid.h"

/* With this many left behind, only errands that are vital or tidy up are begun. */
#define NVL_ERRANDS_LEFT_MAX 64
/* Not an errno value. */
#define NVL_ERRAND_LEFT (-4096)

struct nvl_errand {
	int (*work)(void *arg, struct nvl_error *err);
	void (*tidy)(void *arg);
	void *arg;
	struct nvl_uuid purpose; /* unless it is null, this one is not begun while its like is left behind */
	bool is_vital;
};

/* Gives the result of `work`. After NVL_RBD_PATIENCE it gives NVL_ERRAND_LEFT instead, and `arg` then belongs
 * to the thread, which calls `tidy` if `work` ever returns. Fails with EALREADY or EAGAIN if it is not begun.
 */
int nvl_errand_run(const struct nvl_errand *plan, struct nvl_error *err);

/* False if `tidy` has not returned in time. It goes on then. */
bool nvl_errand_tidy(void (*tidy)(void *arg), void *arg, uint64_t patience);
