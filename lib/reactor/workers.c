#include "reactor/workers.h"

#include "env/env.h"
#include "reactor/reactor.h"
#include "util/clock.h"
#include "util/log.h"

#include <unistd.h>

#define IDLE_LIFE (10 * SEC)
#define RETRY_PAUSE (20 * MSEC)

/* Each idle thread has a semaphore of its own. Signalling a condition variable could make a reactor wait,
 * because glibc first lets the threads run that it has signalled before. */
struct idle_thread {
	struct nvl_list link;
	sem_t woken;
};

static struct {
	pthread_mutex_t holders_lock;
	unsigned holders;
	pthread_t thread;
	sem_t asked;

	pthread_mutex_t lock;	     /* guards the fields below; take a pool's lock first */
	struct nvl_list pools;	     /* those that want another thread */
	struct nvl_workers *serving; /* the pool that has just been taken from that list */
	bool is_running;
} spawner = { .holders_lock = PTHREAD_MUTEX_INITIALIZER,
	      .lock = PTHREAD_MUTEX_INITIALIZER,
	      .pools = { .next = &spawner.pools, .prev = &spawner.pools } };

void nvl_workers_init(struct nvl_workers *workers, const char *name, unsigned threads_max,
		      void (*run)(struct nvl_list *job))
{
	*workers = (struct nvl_workers){ .lock = PTHREAD_MUTEX_INITIALIZER,
					 .all_gone = PTHREAD_COND_INITIALIZER,
					 .threads_max = threads_max,
					 .name = name,
					 .run = run };
	nvl_list_init(&workers->queue);
	nvl_list_init(&workers->idle);
}

/* Sleeps without the lock. Returns false if nobody has needed the thread for IDLE_LIFE. */
static bool await_wake(struct nvl_workers *workers, struct idle_thread *self)
{
	struct timespec deadline = nvl_timespec(nvl_clock_now() + IDLE_LIFE);
	bool stays = workers->keeps_one && workers->threads == 1;

	nvl_list_append(&workers->idle, &self->link);
	pthread_mutex_unlock(&workers->lock);

	long rc = TEMP_FAILURE_RETRY(stays ? sem_wait(&self->woken)
					   : sem_clockwait(&self->woken, CLOCK_MONOTONIC, &deadline));

	pthread_mutex_lock(&workers->lock);
	if (nvl_list_linked(&self->link)) {
		nvl_list_remove(&self->link);
		return false;
	}
	if (rc) { /* the thread was chosen just as its time ran out, and the post is still to come */
		pthread_mutex_unlock(&workers->lock);
		TEMP_FAILURE_RETRY(sem_wait(&self->woken));
		pthread_mutex_lock(&workers->lock);
	}
	nvl_count(workers->waking, -1);
	return true;
}

/* Waits for a job, with the lock held. Returns NULL when the thread should end. */
static struct nvl_list *await_work(struct nvl_workers *workers, struct idle_thread *self)
{
	nvl_assert_locked(&workers->lock);
	while (!workers->queued) {
		if (workers->stopping)
			return NULL;

		bool is_needed = await_wake(workers, self) || workers->queued;

		if (!is_needed && !(workers->keeps_one && workers->threads - workers->waking == 1))
			return NULL;
	}
	nvl_count(workers->queued, -1);
	return nvl_list_pop(&workers->queue);
}

static void *work(void *arg)
{
	struct nvl_workers *workers = arg;
	struct idle_thread self = { 0 };

	if (workers->cpus)
		sched_setaffinity(0, sizeof(*workers->cpus), workers->cpus);
	sem_init(&self.woken, 0, 0);
	pthread_mutex_lock(&workers->lock);
	nvl_count(workers->waking, -1);
	for (struct nvl_list *job; (job = await_work(workers, &self));) {
		pthread_mutex_unlock(&workers->lock);
		workers->run(job);
		pthread_mutex_lock(&workers->lock);
	}

	pthread_t earlier = workers->last_gone;
	bool has_earlier = workers->has_gone;

	workers->last_gone = pthread_self();
	workers->has_gone = true;
	if (!--workers->threads)
		pthread_cond_signal(&workers->all_gone);
	pthread_mutex_unlock(&workers->lock);
	if (has_earlier)
		pthread_join(earlier, NULL);
	return NULL;
}

/* Call this with the lock held. It gives the lock up meanwhile. */
static int start_thread(struct nvl_workers *workers)
{
	pthread_t thread;

	workers->threads++;
	nvl_count(workers->waking, 1);
	pthread_mutex_unlock(&workers->lock);

	int rc = nvl_env_start_thread(&thread, workers->name, work, workers);

	pthread_mutex_lock(&workers->lock);
	workers->start_has_failed = rc;
	if (rc) {
		nvl_count(workers->waking, -1);
		if (!--workers->threads)
			pthread_cond_signal(&workers->all_gone);
	}
	return rc;
}

int nvl_workers_keep_one(struct nvl_workers *workers)
{
	nvl_assert_may_block();
	pthread_mutex_lock(&workers->lock);
	workers->keeps_one = true;

	int rc = start_thread(workers);

	pthread_mutex_unlock(&workers->lock);
	return rc;
}

static bool jobs_lack_thread(const struct nvl_workers *workers)
{
	unsigned queued = nvl_load(workers->queued);

	return (workers->wakes_one ? NVL_MIN(queued, 1) : queued) > nvl_load(workers->waking);
}

static bool must_grow(const struct nvl_workers *workers)
{
	return jobs_lack_thread(workers) && nvl_list_empty(&workers->idle) &&
	       workers->threads < workers->threads_max;
}

/* Returns false if there is no spawner. */
static bool ask_spawner(struct nvl_workers *workers)
{
	pthread_mutex_lock(&spawner.lock);

	bool is_running = spawner.is_running;

	if (is_running && !nvl_list_linked(&workers->spawner_link)) {
		nvl_list_append(&spawner.pools, &workers->spawner_link);
		sem_post(&spawner.asked);
	}
	pthread_mutex_unlock(&spawner.lock);
	return is_running;
}

static struct idle_thread *take_idle_thread(struct nvl_workers *workers)
{
	struct idle_thread *idle = nvl_list_at(&workers->idle, workers->idle.prev, struct idle_thread, link);

	if (idle) {
		nvl_list_remove(&idle->link);
		nvl_count(workers->waking, 1);
	}
	return idle;
}

/* The post comes after the unlock, or the woken thread would at once wait for the lock. */
static void unlock_and_wake(struct nvl_workers *workers)
{
	struct idle_thread *idle = jobs_lack_thread(workers) ? take_idle_thread(workers) : NULL;

	if (must_grow(workers))
		ask_spawner(workers);
	pthread_mutex_unlock(&workers->lock);
	if (idle)
		sem_post(&idle->woken);
}

/* Starts the thread that one more job will need, or leaves that to the spawner. Returns false if the job
 * would have no thread. */
static bool prepare_for_job(struct nvl_workers *workers)
{
	bool has_spare = !nvl_list_empty(&workers->idle) || workers->waking > workers->queued;

	if (has_spare || workers->threads >= workers->threads_max)
		return true;
	if (nvl_on_reactor && nvl_load(spawner.is_running))
		return workers->threads || !workers->start_has_failed || !workers->queued;
	start_thread(workers);
	return workers->threads;
}

bool nvl_workers_submit(struct nvl_workers *workers, struct nvl_list *job)
{
	pthread_mutex_lock(&workers->lock);

	bool has_thread = prepare_for_job(workers);

	if (has_thread) {
		nvl_list_append(&workers->queue, job);
		nvl_count(workers->queued, 1);
	}
	unlock_and_wake(workers);
	return has_thread;
}

void nvl_workers_enqueue(struct nvl_workers *workers, struct nvl_list *job)
{
	pthread_mutex_lock(&workers->lock);
	nvl_list_append(&workers->queue, job);
	nvl_count(workers->queued, 1);
	pthread_mutex_unlock(&workers->lock);
}

void nvl_workers_nudge(struct nvl_workers *workers)
{
	if (!jobs_lack_thread(workers))
		return;
	pthread_mutex_lock(&workers->lock);
	unlock_and_wake(workers);
}

/* Returns false while the spawner is busy with the pool. */
static bool leave_spawner(struct nvl_workers *workers)
{
	pthread_mutex_lock(&spawner.lock);
	nvl_list_remove(&workers->spawner_link);

	bool has_left = spawner.serving != workers;

	pthread_mutex_unlock(&spawner.lock);
	return has_left;
}

void nvl_workers_stop(struct nvl_workers *workers)
{
	nvl_assert_may_block();
	while (!nvl_wait_until(leave_spawner(workers), SEC))
		continue;
	pthread_mutex_lock(&workers->lock);
	workers->stopping = true;
	for (struct idle_thread *idle; (idle = take_idle_thread(workers));)
		sem_post(&idle->woken);
	while (workers->threads)
		pthread_cond_wait(&workers->all_gone, &workers->lock);
	pthread_mutex_unlock(&workers->lock);
	if (workers->has_gone)
		pthread_join(workers->last_gone, NULL);
}

/* Starts one thread. A pool that wants more, or did not get it, goes to the end of the spawner's list. */
static int grow(struct nvl_workers *workers)
{
	const char *name = workers->name;

	pthread_mutex_lock(&workers->lock);

	int rc = must_grow(workers) && !workers->stopping ? start_thread(workers) : 0;

	unlock_and_wake(workers);
	if (rc)
		nvl_warn_limited(
			"cannot start another %s thread, so work waits: %s; raise the limit on threads", name,
			strerrordesc_np(-rc));
	return rc;
}

static void *run_spawner(NVL_UNUSED void *arg)
{
	while (nvl_load(spawner.is_running)) {
		TEMP_FAILURE_RETRY(sem_wait(&spawner.asked));
		pthread_mutex_lock(&spawner.lock);

		struct nvl_workers *workers = spawner.serving = nvl_list_at(
			&spawner.pools, nvl_list_pop(&spawner.pools), struct nvl_workers, spawner_link);

		pthread_mutex_unlock(&spawner.lock);

		int rc = workers ? grow(workers) : 0;

		pthread_mutex_lock(&spawner.lock);
		spawner.serving = NULL;
		pthread_mutex_unlock(&spawner.lock);
		if (rc)
			nvl_clock_sleep(RETRY_PAUSE);
	}
	return NULL;
}

static void set_spawner_running(bool is_running)
{
	pthread_mutex_lock(&spawner.lock);
	nvl_store(spawner.is_running, is_running);
	while (nvl_list_pop(&spawner.pools))
		continue;
	pthread_mutex_unlock(&spawner.lock);
}

int nvl_spawner_hold(void)
{
	int rc = 0;

	pthread_mutex_lock(&spawner.holders_lock);
	if (!spawner.holders) {
		sem_init(&spawner.asked, 0, 0);
		set_spawner_running(true);
		rc = nvl_env_start_thread(&spawner.thread, "nvl-spawn", run_spawner, NULL);
	}
	if (rc)
		set_spawner_running(false);
	else
		spawner.holders++;
	pthread_mutex_unlock(&spawner.holders_lock);
	return rc;
}

void nvl_spawner_release(void)
{
	pthread_mutex_lock(&spawner.holders_lock);
	if (!--spawner.holders) {
		set_spawner_running(false);
		sem_post(&spawner.asked);
		pthread_join(spawner.thread, NULL);
	}
	pthread_mutex_unlock(&spawner.holders_lock);
}
