#include "rbd/errand.h"

#include "env/env.h"
#include "rbd/rbd.h"
#include "util/clock.h"

#include <stdlib.h>

struct errand {
	struct nvl_errand plan; /* with no `work` if it only tidies up */
	struct nvl_list link;
	bool is_done, is_left;
	int result;
	struct nvl_error err;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct nvl_list left_behind = { &left_behind, &left_behind };

static void *run(void *arg)
{
	struct errand *errand = arg;
	const struct nvl_errand *plan = &errand->plan;

	if (plan->work)
		errand->result = plan->work(plan->arg, &errand->err);
	else
		plan->tidy(plan->arg);
	pthread_mutex_lock(&lock);

	bool is_left = errand->is_left;

	nvl_store(errand->is_done, true);
	pthread_mutex_unlock(&lock);
	if (!is_left)
		return NULL;
	if (plan->work)
		plan->tidy(plan->arg);
	pthread_mutex_lock(&lock);
	nvl_list_remove(&errand->link);
	pthread_mutex_unlock(&lock);
	free(errand);
	return NULL;
}

static bool leave_unless_done(struct errand *errand)
{
	pthread_mutex_lock(&lock);

	bool is_left = errand->is_left = !errand->is_done;

	if (is_left)
		nvl_list_append(&left_behind, &errand->link);
	pthread_mutex_unlock(&lock);
	return is_left;
}

static int start_and_wait(const struct nvl_errand *plan, uint64_t patience, struct nvl_error *err)
{
	struct errand *errand = calloc(1, sizeof(*errand));
	pthread_t thread;

	if (!errand)
		return nvl_fail_no_memory(err);
	errand->plan = *plan;

	int rc = nvl_env_start_thread(&thread, "nvl-ceph", run, errand);

	if (rc) {
		free(errand);
		return nvl_fail(err, -rc, "cannot start a thread for Ceph: %m");
	}
	if (!nvl_wait_until(nvl_load(errand->is_done), patience) && leave_unless_done(errand)) {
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

int nvl_errand_run(const struct nvl_errand *plan, struct nvl_error *err)
{
	bool has_its_like = false;
	unsigned count = 0;

	pthread_mutex_lock(&lock);
	nvl_list_for_each(errand, &left_behind, struct errand, link) {
		has_its_like |=
			!nvl_load(errand->is_done) && nvl_uuid_equal(&errand->plan.purpose, &plan->purpose);
		count++;
	}
	pthread_mutex_unlock(&lock);
	if (has_its_like && !nvl_uuid_is_null(&plan->purpose))
		return nvl_fail(err, EALREADY,
				"Ceph has yet to answer the last such call; see 'ceph status'");
	if (count >= NVL_ERRANDS_LEFT_MAX && !plan->is_vital)
		return nvl_fail(err, EAGAIN, "Ceph has yet to answer %u earlier calls; see 'ceph status'",
				count);
	return start_and_wait(plan, NVL_RBD_PATIENCE, err);
}

bool nvl_errand_tidy(void (*tidy)(void *arg), void *arg, uint64_t patience)
{
	int rc = start_and_wait(&(struct nvl_errand){ .tidy = tidy, .arg = arg }, patience, NULL);

	if (rc && rc != NVL_ERRAND_LEFT) /* there is no thread for it */
		tidy(arg);
	return rc != NVL_ERRAND_LEFT;
}
