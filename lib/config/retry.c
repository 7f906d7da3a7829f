/* Trying again what waits or drains.
 *
 * The thread nvl-retry only puts due objects into queues. Workers make the attempts, each as the control
 * thread, which lets other changes run while a disk opens. A queue has one worker, so that objects come in
 * their order, and gets another whenever it stands still. Objects that depend on other machines have a queue
 * of their own, so that silent machines cannot use up the workers that files and addresses need. */
#include "config/retry.h"

#include "config/change.h"
#include "config/record.h"
#include "util/clock.h"
#include "util/log.h"

#include <stdlib.h>

#define PAUSE (1 * SEC)
#define STANDSTILL (100 * MSEC)
#define WORKERS_PER_QUEUE 32U

enum { LOCAL, REMOTE, QUEUES };

struct job {
	struct nvl_list link;
	struct queue *queue; /* NULL while the job is free */
};

struct queue {
	struct nvl_config *config;
	struct nvl_list objects;
	unsigned workers;
	uint64_t moved_at;
	struct job jobs[WORKERS_PER_QUEUE];
};

/* The target's lock guards all of this. */
struct nvl_retries {
	struct queue queues[QUEUES];
	struct nvl_list ready; /* objects whose needs have just been met; see nvl_retry_ready */
	uint64_t next_scan;
	struct nvl_workers workers;
	pthread_cond_t woken;
	pthread_t thread;
	bool has_thread, stopping;
};

static void attempt(struct nvl_object *object)
{
	struct nvl_error err;

	if (object->is_busy) /* a call is replacing or removing it, and may fail */
		nvl_retry_later(object);
	else if (object->state == NVL_OBJECT_DRAINING)
		nvl_object_drain(object, &err);
	else
		nvl_object_attempt(object);
}

void nvl_retry_ready(struct nvl_config *config)
{
	if (config->retries)
		nvl_list_drain(object, &config->retries->ready, struct nvl_object, in_queue)
			attempt(object);
}

/* Returns false, and ends the job, when the queue is empty. */
static bool attempt_next(struct job *job)
{
	struct queue *queue = job->queue;
	struct nvl_config *config = queue->config;
	struct nvl_list *link = config->retries->stopping ? NULL : nvl_list_pop(&queue->objects);

	if (link) {
		queue->moved_at = nvl_clock_now();
		attempt(nvl_container_of(link, struct nvl_object, in_queue));
		nvl_retry_ready(config);
	}
	if (!link || nvl_list_empty(&queue->objects))
		nvl_record_save_quietly(config);
	if (!link) {
		queue->workers--;
		job->queue = NULL;
	}
	return link;
}

static void work(struct nvl_list *link)
{
	struct job *job = nvl_container_of(link, struct job, link);
	struct nvl_target *target = job->queue->config->target;

	for (bool more = true; more;) {
		nvl_target_begin(target);
		more = attempt_next(job);
		nvl_target_end(target);
	}
}

static void add_worker(struct queue *queue)
{
	struct nvl_config *config = queue->config;
	struct job *job = queue->jobs;

	while (job->queue)
		job++;
	job->queue = queue;
	queue->workers++;
	queue->moved_at = nvl_clock_now();
	if (nvl_unlocked(config->target, nvl_workers_submit(&config->retries->workers, &job->link)))
		return;
	job->queue = NULL;
	queue->workers--;
	nvl_warn_limited("cannot start a thread, so what waits is not tried yet");
}

static void enqueue(struct nvl_object *object)
{
	struct nvl_retries *retries = object->config->retries;

	object->due_at = UINT64_MAX;
	nvl_list_append_once(&retries->queues[object->kind->is_remote ? REMOTE : LOCAL].objects,
			     &object->in_queue);
}

/* An object with an unmet need is left out, since nvl_retry_users queues it when that is met. */
static void scan(struct nvl_config *config, uint64_t now)
{
	struct nvl_retries *retries = config->retries;

	retries->next_scan = UINT64_MAX;
	nvl_list_for_each(object, &config->pending, struct nvl_object, in_pending) {
		if (object->due_at > now)
			retries->next_scan = NVL_MIN(retries->next_scan, object->due_at);
		else if (object->state == NVL_OBJECT_DRAINING || !nvl_object_unmet_need(object))
			enqueue(object);
		else
			object->due_at = UINT64_MAX;
	}
	/* Objects that are due soon after each other share one scan. */
	retries->next_scan = NVL_MAX(retries->next_scan, now + PAUSE / 4);
}

uint64_t nvl_retry_due(struct nvl_config *config)
{
	struct nvl_retries *retries = config->retries;
	uint64_t now = nvl_clock_now(), next = UINT64_MAX;

	if (now >= retries->next_scan)
		scan(config, now);
	for (struct queue *queue = retries->queues; queue < retries->queues + QUEUES; queue++) {
		bool stands_still = !queue->workers || now >= queue->moved_at + STANDSTILL;

		if (!nvl_list_empty(&queue->objects) && stands_still && queue->workers < WORKERS_PER_QUEUE)
			add_worker(queue);
	}
	for (struct queue *queue = retries->queues; queue < retries->queues + QUEUES; queue++)
		if (!nvl_list_empty(&queue->objects))
			next = now + STANDSTILL;
	return NVL_MIN(next, retries->next_scan);
}

static void *dispatch(void *arg)
{
	struct nvl_config *config = arg;
	struct nvl_retries *retries = config->retries;
	pthread_mutex_t *lock = &config->target->lock;

	pthread_mutex_lock(lock);
	while (!retries->stopping) {
		uint64_t next = nvl_retry_due(config);
		struct timespec deadline = nvl_timespec(next);

		if (retries->stopping)
			break;
		if (next == UINT64_MAX)
			pthread_cond_wait(&retries->woken, lock);
		else
			pthread_cond_clockwait(&retries->woken, lock, CLOCK_MONOTONIC, &deadline);
	}
	pthread_mutex_unlock(lock);
	return NULL;
}

static void wake_dispatcher(struct nvl_config *config)
{
	struct nvl_retries *retries = config->retries;

	if (!retries->has_thread && !retries->stopping) {
		retries->has_thread = !nvl_env_start_thread(&retries->thread, "nvl-retry", dispatch, config);
		if (!retries->has_thread)
			nvl_warn_limited("cannot start a thread, so what waits is not tried again");
	}
	pthread_cond_signal(&retries->woken);
}

void nvl_retry_later(struct nvl_object *object)
{
	struct nvl_retries *retries = object->config->retries;

	object->due_at = nvl_clock_now() + PAUSE;
	if (object->due_at < retries->next_scan || !retries->has_thread) {
		retries->next_scan = NVL_MIN(retries->next_scan, object->due_at);
		wake_dispatcher(object->config);
	}
}

void nvl_retry_now(struct nvl_object *object)
{
	enqueue(object);
	if (!object->config->is_starting) /* nvl_retry_await stands in for the thread then */
		wake_dispatcher(object->config);
}

void nvl_retry_soon(struct nvl_object *object)
{
	if (nvl_target_can_yield(object->config->target))
		nvl_list_append_once(&object->config->retries->ready, &object->in_queue);
	else
		nvl_retry_now(object);
}

void nvl_retry_users(const struct nvl_object *object)
{
	struct nvl_retries *retries = object->config->retries;

	nvl_list_for_each(link, &object->name->links, struct nvl_link, in_name) {
		struct nvl_object *user = link->from;
		bool may_be_made = user->kind->family < object->config->started_families;

		if (user->state != NVL_OBJECT_WAITING || user->replaces || !may_be_made ||
		    nvl_object_unmet_need(user))
			continue;
		if (user->kind->is_remote)
			nvl_retry_now(user);
		else
			nvl_list_append_once(&retries->ready, &user->in_queue);
	}
}

static unsigned count_untried(const struct nvl_config *config)
{
	unsigned count = 0;

	nvl_list_for_each(object, &config->pending, struct nvl_object, in_pending)
		count += nvl_object_is_untried(object) &&
			 (object->is_busy || nvl_list_linked(&object->in_queue));
	return count;
}

void nvl_retry_await(struct nvl_config *config, uint64_t patience)
{
	unsigned untried = count_untried(config);
	uint64_t deadline = nvl_clock_now() + patience;

	for (uint64_t pause = 50 * USEC; untried && nvl_clock_now() < deadline;
	     pause = NVL_MIN(2 * pause, 10 * MSEC)) {
		unsigned before = untried;

		nvl_retry_due(config);
		nvl_target_sleep(config->target, pause);
		untried = count_untried(config);
		if (untried != before)
			deadline = nvl_clock_now() + patience;
	}
	if (!nvl_list_empty(&config->retries->queues[LOCAL].objects) ||
	    !nvl_list_empty(&config->retries->queues[REMOTE].objects))
		wake_dispatcher(config);
}

bool nvl_retries_init(struct nvl_config *config)
{
	if (!config->target)
		return true;

	struct nvl_retries *retries = config->retries = calloc(1, sizeof(*retries));

	if (!retries)
		return false;
	for (struct queue *queue = retries->queues; queue < retries->queues + QUEUES; queue++) {
		queue->config = config;
		nvl_list_init(&queue->objects);
	}
	nvl_list_init(&retries->ready);
	retries->next_scan = UINT64_MAX;
	pthread_cond_init(&retries->woken, NULL);
	nvl_workers_init(&retries->workers, "nvl-attempt", QUEUES * WORKERS_PER_QUEUE, work);
	/* The thread starts now, because later the limit on threads may be reached, and then nothing would
	 * ever try a waiting object again. */
	if (config->target)
		retries->has_thread = !nvl_env_start_thread(&retries->thread, "nvl-retry", dispatch, config);
	return true;
}

void nvl_retries_stop(struct nvl_config *config)
{
	struct nvl_retries *retries = config->retries;

	if (!retries)
		return;
	pthread_mutex_lock(&config->target->lock);
	retries->stopping = true;
	pthread_cond_signal(&retries->woken);
	pthread_mutex_unlock(&config->target->lock);
	if (retries->has_thread)
		pthread_join(retries->thread, NULL);
	nvl_workers_stop(&retries->workers);
}
