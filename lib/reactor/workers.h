/* A pool of threads for work that would stall a reactor. The threads start on demand and end when idle.
 *
 * Starting a thread can sleep, so a reactor never does it. It asks the spawner, which is one thread for all
 * pools. */
#pragma once

#include "util/list.h"

#include <pthread.h>
#include <sched.h>

struct nvl_workers {
	pthread_mutex_t lock; /* never held across a system call that can sleep */
	pthread_cond_t all_gone;
	struct nvl_list queue;
	struct nvl_list idle; /* the latest is woken first, so that threads which are not needed end */
	unsigned queued, threads, threads_max;
	unsigned waking; /* threads that have been woken or started, and have not yet looked at the queue */
	bool stopping, has_gone, start_has_failed;
	/* Each thread that ends joins the one that ended before it. nvl_workers_stop joins the last. */
	pthread_t last_gone;
	struct nvl_list spawner_link;
	const char *name;
	void (*run)(struct nvl_list *job); /* must end by posting a message to the job's reactor */

	/* The owner may set these between nvl_workers_init and the first thread. */
	const cpu_set_t *cpus; /* where the threads run, if not on the CPUs that the reactors leave */
	/* For jobs that seldom block. One thread is woken for any number of them, and the owner calls
	 * nvl_workers_nudge while jobs wait, in case that thread has blocked. */
	bool wakes_one;
	bool keeps_one; /* set by nvl_workers_keep_one */
};

void nvl_workers_init(struct nvl_workers *workers, const char *name, unsigned threads_max,
		      void (*run)(struct nvl_list *job));

/* Starts a thread that stays until the pool stops, so that no job is ever refused. Returns 0 or a negative
 * errno value. */
int nvl_workers_keep_one(struct nvl_workers *workers);

/* Returns false if there is no thread and none can be started. The first job of a reactor to meet that is
 * accepted all the same, and waits until the spawner succeeds. */
bool nvl_workers_submit(struct nvl_workers *workers, struct nvl_list *job);

/* Queues a job and wakes no thread. The caller is one of the pool's threads, at the end of a job, or calls
 * nvl_workers_nudge next. */
void nvl_workers_enqueue(struct nvl_workers *workers, struct nvl_list *job);

/* Wakes or starts another thread if jobs wait and no thread is on its way to them. */
void nvl_workers_nudge(struct nvl_workers *workers);

/* No job may be left. When this returns the threads have been joined, so the thread-local destructors of
 * libraries have run too. */
void nvl_workers_stop(struct nvl_workers *workers);

/* The spawner runs from the first hold to the last release. Holding returns 0 or a negative errno value. */
int nvl_spawner_hold(void);
void nvl_spawner_release(void);
