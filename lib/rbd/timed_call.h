/* Calls to Ceph with a timeout.
 *
 * A call to librados or librbd can block for ever, and cannot be interrupted. So it runs on a thread of its
 * own. If the timeout passes, the caller abandons the call, and the thread cleans up whenever Ceph answers.
 * Threads that Ceph starts during the call inherit that thread's CPUs and blocked signals.
 *
 * Any number of threads may use these functions at once. A reactor must not, because they block. */
#pragma once

#include "util/error.h"
#include "util/uuid.h"

/* While this many calls are abandoned, only essential calls and cleanups are started. */
#define NVL_ABANDONED_CALLS_MAX 64
/* The result of an abandoned call. It differs from every negative errno value. */
#define NVL_CALL_ABANDONED (-4096)

struct nvl_timed_call {
	int (*run)(void *arg, struct nvl_error *err);
	void (*cleanup)(void *arg); /* releases `arg` after an abandoned `run` has returned */
	void *arg;
	struct nvl_uuid key;	  /* optional; identifies calls that try to do the same thing */
	const bool *is_cancelled; /* optional; another thread sets it to make the caller abandon the call */
	bool is_essential;
};

/* Returns the result of `run`, or NVL_CALL_ABANDONED after NVL_RBD_PATIENCE or a cancellation. In that case
 * the caller no longer owns `arg`.
 *
 * The call is not started, and fails with EALREADY, while an abandoned call with the same key is running. It
 * fails with EAGAIN if too many calls are abandoned. */
int nvl_timed_call_run(const struct nvl_timed_call *call, struct nvl_error *err);

/* Runs `cleanup`, which takes ownership of `arg`. Returns false if it has not returned within `timeout`; it
 * then continues in the background. While cleanups are deferred, this returns true without waiting. */
bool nvl_timed_cleanup(void (*cleanup)(void *arg), void *arg, uint64_t timeout);

/* Cleanups are deferred from the first of these calls until the second. The second waits for all of them
 * together, for NVL_RBD_PATIENCE at most, and returns the number that continue in the background. */
void nvl_timed_cleanups_defer(void);
unsigned nvl_timed_cleanups_await(void);
