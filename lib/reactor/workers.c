#include "reactor/workers.h"

#include "env/env.h"
#include "util/clock.h"

#define IDLE_LIFE (10 * SEC)

void nvl_workers_init(struct nvl_workers *workers, const char *name, unsigned threads_max,
		      void (*run)(struct nvl_list *job))
{
	pthread_condattr_t monotonic;

	*workers = (struct nvl_workers){ .lock = PTHREAD_MUTEX_INITIALIZER,
					 .all_gone = PTHREAD_COND_INITIALIZER,
					 .threads_max = threads_max,
					 .name = name,
					 .run = run };
	pthread_condattr_init(&monotonic);
	pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
	pthread_cond_init(&workers->work_arrived, &monotonic);
	nvl_list_init(&workers->queue);
}

/* Waits for a job, with the lock held. Returns NULL when the thread should end. */
static struct nvl_list *await_work(struct nvl_workers *workers)
{
	struct timespec deadline = nvl_timespec(nvl_clock_now() + IDLE_LIFE);
	int rc = 0;

	nvl_assert_locked(&workers->lock);
	while (!workers->queued && !workers->stopping && !rc)
		rc = pthread_cond_timedwait(&workers->work_arrived, &workers->lock, &deadline);
	workers->idle--;
	if (!workers->queued)
		return NULL;
	workers->queued--;
	return nvl_list_pop(&workers->queue);
}

static void *work(void *arg)
{
	struct nvl_workers *workers = arg;

	pthread_mutex_lock(&workers->lock);
	for (struct nvl_list *job; (job = await_work(workers)); workers->idle++) {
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

bool nvl_workers_submit(struct nvl_workers *workers, struct nvl_list *job)
{
	pthread_t thread;

	pthread_mutex_lock(&workers->lock);
	if (workers->queued >= workers->idle && workers->threads < workers->threads_max) {
		int rc = nvl_env_start_thread(&thread, workers->name, work, workers);

		if (!rc) {
			workers->threads++;
			workers->idle++;
		}
	}

	bool has_thread = workers->threads > 0;

	if (has_thread) {
		nvl_list_append(&workers->queue, job);
		workers->queued++;
	}
	pthread_mutex_unlock(&workers->lock);
	if (has_thread)
		pthread_cond_signal(&workers->work_arrived);
	return has_thread;
}

void nvl_workers_stop(struct nvl_workers *workers)
{
	nvl_assert_may_block();
	pthread_mutex_lock(&workers->lock);
	workers->stopping = true;
	pthread_cond_broadcast(&workers->work_arrived);
	while (workers->threads)
		pthread_cond_wait(&workers->all_gone, &workers->lock);
	pthread_mutex_unlock(&workers->lock);
	if (workers->has_gone)
		pthread_join(workers->last_gone, NULL);
	pthread_cond_destroy(&workers->work_arrived);
}
