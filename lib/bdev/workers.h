/* Threads for calls that can block. Each disk has its own, so a slow disk delays no other.
 * They start on demand and end when idle. */
#pragma once

#include "bdev/bdev.h"

#define NVL_WORKERS_MAX 32U

struct nvl_workers {
	pthread_mutex_t lock;
	pthread_cond_t work_arrived, all_gone;
	struct nvl_list queue;
	unsigned queued, threads, idle;
	unsigned unfinished; /* may be read without the lock */
	bool stopping;
	uint16_t (*run)(struct nvl_bdev_io *io); /* returns its status */
};

void nvl_workers_init(struct nvl_workers *workers, uint16_t (*run)(struct nvl_bdev_io *io));
void nvl_workers_submit(struct nvl_workers *workers, struct nvl_bdev_io *io);

/* Nothing may be in flight. */
void nvl_workers_stop(struct nvl_workers *workers);
