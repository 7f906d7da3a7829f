/* A pool of threads for work that would stall a reactor. The threads start on demand and end when idle. */
#pragma once

#include "util/list.h"

#include <pthread.h>

struct nvl_workers {
	pthread_mutex_t lock;
	pthread_cond_t work_arrived, all_gone;
	struct nvl_list queue;
	unsigned queued, threads, idle, threads_max;
	bool stopping, has_gone;
	/* Each thread that ends joins the one that ended before it. nvl_workers_stop joins the last. */
	pthread_t last_gone;
	const char *name;
	void (*run)(struct nvl_list *job); /* must end by posting a message to the job's reactor */
};

void nvl_workers_init(struct nvl_workers *workers, const char *name, unsigned threads_max,
		      void (*run)(struct nvl_list *job));

/* Returns false if there is no thread and none can be started. */
bool nvl_workers_submit(struct nvl_workers *workers, struct nvl_list *job);

/* No job may be left. When this returns the threads have been joined, so the thread-local destructors of
 * libraries have run too. */
void nvl_workers_stop(struct nvl_workers *workers);
