#include "unit.h"

#include "reactor/workers.h"
#include "util/clock.h"

#define JOBS 8

static pthread_key_t key;
static unsigned jobs_run, threads_used, threads_ended;

static void end_slowly(NVL_UNUSED void *value)
{
	nvl_clock_sleep(20 * MSEC);
	nvl_atomic_add(threads_ended, 1);
}

static void run_job(struct nvl_list *job)
{
	nvl_atomic_add(threads_used, !pthread_getspecific(key));
	pthread_setspecific(key, job);
	nvl_atomic_add(jobs_run, 1);
}

/* OpenSSL frees a thread's state in such a destructor, which must not race with the end of the process. */
TEST(a_stop_waits_for_the_destructors_of_the_threads)
{
	struct nvl_list jobs[JOBS] = { 0 };
	struct nvl_workers workers;

	REQUIRE(!pthread_key_create(&key, end_slowly));
	nvl_workers_init(&workers, "test", 3, run_job);
	for (unsigned i = 0; i < JOBS; i++)
		CHECK(nvl_workers_submit(&workers, &jobs[i]));
	CHECK(nvl_wait_until(nvl_load(jobs_run) == JOBS, 60 * SEC));
	nvl_workers_stop(&workers);
	CHECK(nvl_load(threads_ended) == nvl_load(threads_used));
}
