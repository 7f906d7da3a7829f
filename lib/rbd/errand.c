#include "rbd/errand.h"

#include "env/env.h"
#include "rbd/rbd.h"
#include "util/clock.h"

#include <stdlib.h>

enum stage { RUNNING, DONE, LEFT };

struct errand {
	int (*work)(void *arg, struct nvl_error *err); /* NULL if it only tidies up */
	void (*tidy)(void *arg);
	void *arg;
	enum stage stage;
	int result;
	struct nvl_error err;
};

static int left_behind;

static bool settle(struct errand *errand, enum stage stage)
{
	return __atomic_compare_exchange_n(&errand->stage, &(enum stage){ RUNNING }, stage, false,
					   __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

static void *run(void *arg)
{
	struct errand *errand = arg;

	if (errand->work)
		errand->result = errand->work(errand->arg, &errand->err);
	else
		errand->tidy(errand->arg);
	if (settle(errand, DONE))
		return NULL;
	if (errand->work)
		errand->tidy(errand->arg);
	free(errand);
	nvl_atomic_add(left_behind, -1);
	return NULL;
}

static int start_and_wait(struct errand plan, uint64_t patience, struct nvl_error *err)
{
	struct errand *errand = malloc(sizeof(*errand));
	pthread_t thread;

	if (!errand)
		return nvl_fail_no_memory(err);
	*errand = plan;

	int rc = nvl_env_start_thread(&thread, "nvl-ceph", run, errand);

	if (rc) {
		free(errand);
		return nvl_fail(err, -rc, "cannot start a thread for Ceph: %m");
	}
	if (!nvl_wait_until(nvl_load(errand->stage) == DONE, patience) && settle(errand, LEFT)) {
		nvl_atomic_add(left_behind, 1);
		pthread_detach(thread);
		return NVL_ERRAND_LEFT;
	}
	pthread_join(thread, NULL);
	rc = errand->result;
	if (rc && err)
		*err = errand->err;
	free(errand);
	return rc;
}

int nvl_errand_run(int (*work)(void *arg, struct nvl_error *err), void (*tidy)(void *arg), void *arg,
		   struct nvl_error *err)
{
	if (nvl_load(left_behind) >= NVL_ERRANDS_LEFT_MAX)
		return nvl_fail(err, EAGAIN, "Ceph has yet to answer %d earlier calls; see 'ceph status'",
				NVL_ERRANDS_LEFT_MAX);
	return start_and_wait((struct errand){ .work = work, .tidy = tidy, .arg = arg }, NVL_RBD_PATIENCE,
			      err);
}

bool nvl_errand_tidy(void (*tidy)(void *arg), void *arg, uint64_t patience)
{
	int rc = start_and_wait((struct errand){ .tidy = tidy, .arg = arg }, patience, NULL);

	if (rc && rc != NVL_ERRAND_LEFT) /* there is no thread for it */
		tidy(arg);
	return rc != NVL_ERRAND_LEFT;
}
