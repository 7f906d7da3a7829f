/* What all file disks of a target share, so that a disk costs one descriptor and nothing else while it is
 * idle: a queue on each reactor, and the workers. */
#pragma once

#include "bdev/aio.h"
#include "bdev/file.h"
#include "reactor/workers.h"

/* The threads and the AIO context with which one reactor does its reads and writes. */
struct nvl_file_queue {
	struct nvl_poller poller;
	struct nvl_reactor *reactor;
	struct nvl_aio aio;
	unsigned in_kernel;   /* entries of the context that are taken, also by batches that are out */
	unsigned batches_out; /* with the submitters */
	uint64_t polled_at;
	struct nvl_list free_batches;
	struct nvl_workers submitters;
};

struct nvl_file_engine {
	struct nvl_list link;
	struct nvl_reactors *reactors;
	unsigned disks;
	struct nvl_workers workers;
	pthread_mutex_t lock;	/* guards `further_calls`, and each disk's `calls` and `waiting` */
	unsigned further_calls; /* that the workers run, beyond the first of each disk */
	struct nvl_file_queue *queue[NVL_MAX_REACTORS];
};

/* These block. Opening returns 0 or a negative errno value. Before a queue is closed, its poller must have
 * been taken off the reactor. */
int nvl_file_queue_open(struct nvl_reactor *reactor, struct nvl_file_queue **out);
void nvl_file_queue_close(struct nvl_file_queue *queue);

void nvl_file_init_workers(struct nvl_file_engine *engine);
