/* Threads for what would stall a reactor. They start on demand and end when idle. */
#pragma once

#include "util/list.h"

#include <pthread.h>

struct nvl_workers {
	pthread_mutex_t lock;
	pthread_cond_t work_arrived, all_gone;
	struct nvl_list queue;
	unsigned queued, threads, idle, threads_max;
	bool stopping, has_gone;
	pthread_t last_gone; /* each thread that ends joins the one before it, and the stop joins the last */
	const char *name;
	void (*run)(struct nvl_list *job); /* it ends by posting a message to the job's reactor */
};

void nvl_workers_init(struct nvl_workers *workers, const char *name, unsigned threads_max,
		      void (*run)(struct nvl_list *job));

/* False if there is no thread, and none can be started. */
bool nvl_workers_submit(struct nvl_workers *workers, struct nvl_list *job);

/* No job may be left. Afterwards its threads have ended, with the destructors that libraries gave them. */
void nvl_workers_stop(struct nvl_workers *workers);
