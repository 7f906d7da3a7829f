#include "bdev/workers.h"

#include "env/env.h"
#include "util/clock.h"

#define IDLE_LIFE (10 * SEC)

void nvl_workers_init(struct nvl_workers *workers, uint16_t (*run)(struct nvl_bdev_io *io))
{
	pthread_condattr_t monotonic;

	*workers = (struct nvl_workers){ .lock = PTHREAD_MUTEX_INITIALIZER,
					 .all_gone = PTHREAD_COND_INITIALIZER,
					 .run = run };
	pthread_condattr_init(&monotonic);
	pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
	pthread_cond_init(&workers->work_arrived, &monotonic);
	nvl_list_init(&workers->queue);
}

/* With the lock held. NULL when this thread should end. */
static struct nvl_bdev_io *await_work(struct nvl_workers *workers)
{
	struct timespec deadline = nvl_timespec(nvl_clock_now() + IDLE_LIFE);
	int rc = 0;

	while (!workers->queued && !workers->stopping && !rc)
		rc = pthread_cond_timedwait(&workers->work_arrived, &workers->lock, &deadline);
	workers->idle--;
	if (!workers->queued)
		return NULL;
	workers->queued--;
	return nvl_container_of(nvl_list_pop(&workers->queue), struct nvl_bdev_io, link);
}

static void *work(void *arg)
{
	struct nvl_workers *workers = arg;

	pthread_mutex_lock(&workers->lock);
	for (struct nvl_bdev_io *io; (io = await_work(workers)); workers->idle++) {
		pthread_mutex_unlock(&workers->lock);
		io->status = workers->run(io);
		nvl_atomic_add(workers->unfinished, -1);
		nvl_bdev_complete_from_afar(io);
		pthread_mutex_lock(&workers->lock);
	}
	if (!--workers->threads)
		pthread_cond_signal(&workers->all_gone);
	pthread_mutex_unlock(&workers->lock);
	return NULL;
}

void nvl_workers_submit(struct nvl_workers *workers, struct nvl_bdev_io *io)
{
	pthread_t thread;

	pthread_mutex_lock(&workers->lock);
	if (workers->queued >= workers->idle && workers->threads < NVL_WORKERS_MAX &&
	    !nvl_env_start_thread(&thread, "nvl-disk", work, workers)) {
		pthread_detach(thread);
		workers->threads++;
		workers->idle++;
	}

	bool staffed = workers->threads > 0;

	if (staffed) {
		nvl_list_append(&workers->queue, &io->link);
		workers->queued++;
		nvl_atomic_add(workers->unfinished, 1);
	}
	pthread_mutex_unlock(&workers->lock);
	if (staffed)
		pthread_cond_signal(&workers->work_arrived);
	else
		nvl_bdev_complete(io, NVL_SC_INTERNAL);
}

void nvl_workers_stop(struct nvl_workers *workers)
{
	pthread_mutex_lock(&workers->lock);
	workers->stopping = true;
	pthread_cond_broadcast(&workers->work_arrived);
	while (workers->threads)
		pthread_cond_wait(&workers->all_gone, &workers->lock);
	pthread_mutex_unlock(&workers->lock);
	pthread_cond_destroy(&workers->work_arrived);
}
