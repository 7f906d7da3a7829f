/* One run: its jobs, from their planning to their end. */
#pragma once

#include "job.h"

#define JOBS_MAX 16384U

struct run {
	const struct options *options;
	struct disks *disks;
	int wake_fd;
	bool interrupted;
	double seconds; /* measured */
	unsigned job_count;
	struct job *jobs[JOBS_MAX]; /* by core, and then by disk */
};

/* Release it after a failure too, but never with I/O in flight. */
int run_plan(struct run *run, struct disks *disks, struct nvl_error *err);
void run_release(struct run *run);

/* Returns once all jobs are closed. Meanwhile it shows progress, and takes SIGINT and SIGTERM. */
int run_execute(struct run *run, struct nvl_error *err);
