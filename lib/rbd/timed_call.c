#include "rbd/timed_call.h"

#include "env/env.h"
#include "rbd/rbd.h"
#include "util/assert.h"
#include "util/clock.h"

#include <stdlib.h>

/* The caller owns this until it abandons the call. From then on the thread owns it. */
struct call_thread {
	struct nvl_timed_call call; /* `run` is NULL for a cleanup */
	pthread_t id;
	struct nvl_list link; /* in `abandoned` or in `deferred` */
	bool is_done, is_abandoned;
	int result;
	struct nvl_error err;
};

/* The lock guards the variables below, and changes to `is_done` and `is_abandoned`. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct nvl_list abandoned = { &abandoned, &abandoned };
/* These are the cleanups that nvl_timed_cleanups_await will wait for. */
static struct nvl_list deferred = { &deferred, &deferred };
static bool defers_cleanups;

static void *thread_main(void *arg)
{
	struct call_thread *thread = arg;
	const struct nvl_timed_call *call = &thread->call;

	if (call->run)
		thread->result = call->run(call->arg, &thread->err);
	else
		call->cleanup(call->arg);
	pthread_mutex_lock(&lock);

	bool is_abandoned = thread->is_abandoned;

	nvl_store(thread->is_done, true);
	pthread_mutex_unlock(&lock);
	if (!is_abandoned)
		return NULL;
	if (call->run)
		call->cleanup(call->arg);
	pthread_mutex_lock(&lock);
	nvl_list_remove(&thread->link);
	pthread_mutex_unlock(&lock);
	free(thread);
	return NULL;
}

/* Returns NULL if the process is out of memory or of threads. */
static struct call_thread *start_thread(const struct nvl_timed_call *call)
{
	struct call_thread *thread = calloc(1, sizeof(*thread));

	if (!thread)
		return NULL;
	thread->call = *call;

	int rc = nvl_env_start_thread(&thread->id, "nvl-ceph", thread_main, thread);

	if (rc) {
		free(thread);
		return NULL;
	}
	return thread;
}

/* Takes the result of a call that is done, or else abandons the call. Either way `thread` is given up. */
static int collect_or_abandon(struct call_thread *thread, struct nvl_error *err)
{
	nvl_assert(!nvl_list_linked(&thread->link));
	pthread_mutex_lock(&lock);
	if (!thread->is_done) {
		thread->is_abandoned = true;
		nvl_list_append(&abandoned, &thread->link);
		pthread_detach(thread->id);
		pthread_mutex_unlock(&lock);
		return NVL_CALL_ABANDONED;
	}
	pthread_mutex_unlock(&lock);
	pthread_join(thread->id, NULL);

	int rc = thread->result;

	if (rc && err)
		*err = thread->err;
	free(thread);
	return rc;
}

static int check_abandoned_calls(const struct nvl_timed_call *call, struct nvl_error *err)
{
	bool is_duplicate = false;
	unsigned count = 0;

	pthread_mutex_lock(&lock);
	nvl_list_for_each(thread, &abandoned, struct call_thread, link) {
		is_duplicate |= !thread->is_done && nvl_uuid_equal(&thread->call.key, &call->key);
		count++;
	}
	pthread_mutex_unlock(&lock);
	if (is_duplicate && !nvl_uuid_is_null(&call->key))
		return nvl_fail(err, EALREADY,
				"Ceph has yet to answer the last such call; see 'ceph status'");
	if (count >= NVL_ABANDONED_CALLS_MAX && !call->is_essential)
		return nvl_fail(err, EAGAIN, "Ceph has yet to answer %u earlier calls; see 'ceph status'",
				count);
	return 0;
}

static bool is_cancelled(const struct nvl_timed_call *call)
{
	return call->is_cancelled && nvl_load(*call->is_cancelled);
}

static void clean_up_cancelled_call(void *arg)
{
	struct call_thread *thread = arg;

	pthread_join(thread->id, NULL);
	thread->call.cleanup(thread->call.arg);
	free(thread);
}

int nvl_timed_call_run(const struct nvl_timed_call *call, struct nvl_error *err)
{
	nvl_assert_may_block();
	nvl_assert(call->run && call->cleanup);

	int rc = check_abandoned_calls(call, err);

	if (rc)
		return rc;

	struct call_thread *thread = start_thread(call);

	if (!thread)
		return nvl_fail(err, EAGAIN, "cannot start a thread for Ceph: %m");
	nvl_wait_until(nvl_load(thread->is_done) || is_cancelled(call), NVL_RBD_PATIENCE);
	if (!is_cancelled(call))
		return collect_or_abandon(thread, err);
	/* Ceph may be healthy. Undoing the call is therefore waited for like any other close. */
	nvl_timed_cleanup(clean_up_cancelled_call, thread, NVL_RBD_PATIENCE);
	return NVL_CALL_ABANDONED;
}

bool nvl_timed_cleanup(void (*cleanup)(void *arg), void *arg, uint64_t timeout)
{
	nvl_assert_may_block();

	struct call_thread *thread = start_thread(&(struct nvl_timed_call){ .cleanup = cleanup, .arg = arg });

	if (!thread) {
		cleanup(arg); /* Without a thread, the only alternative would be to leak `arg`. */
		return true;
	}
	pthread_mutex_lock(&lock);

	bool is_deferred = defers_cleanups;

	if (is_deferred)
		nvl_list_append(&deferred, &thread->link);
	pthread_mutex_unlock(&lock);
	if (is_deferred)
		return true;
	nvl_wait_until(nvl_load(thread->is_done), timeout);
	return collect_or_abandon(thread, NULL) != NVL_CALL_ABANDONED;
}

void nvl_timed_cleanups_defer(void)
{
	pthread_mutex_lock(&lock);
	nvl_assert(!defers_cleanups);
	defers_cleanups = true;
	pthread_mutex_unlock(&lock);
}

unsigned nvl_timed_cleanups_await(void)
{
	uint64_t deadline = nvl_clock_now() + NVL_RBD_PATIENCE;
	struct nvl_list cleanups;
	unsigned unfinished = 0;

	pthread_mutex_lock(&lock);
	nvl_assert(defers_cleanups);
	defers_cleanups = false;
	nvl_list_take_all(&cleanups, &deferred);
	pthread_mutex_unlock(&lock);
	nvl_list_drain(thread, &cleanups, struct call_thread, link) {
		uint64_t now = nvl_clock_now();

		nvl_wait_until(nvl_load(thread->is_done), now < deadline ? deadline - now : 0);

		int rc = collect_or_abandon(thread, NULL);

		if (rc == NVL_CALL_ABANDONED)
			unfinished++;
	}
	return unfinished;
}
