/* A job keeps I/O in flight from one reactor to one disk. */
#pragma once

#include "dice.h"
#include "disks.h"
#include "histogram.h"
#include "ledger.h"

struct job_plan {
	const struct options *options;
	const struct disk *disk;
	struct nvl_reactor *reactor;
	uint64_t io_size, depth, read_percent;
	uint64_t start, slots; /* its part of the disk: a byte offset, and a length in I/Os */
	uint64_t io_limit;
	bool random, verify, is_bulk;
	int wake_fd; /* an eventfd, for when it is done or has failed */
};

/* An I/O that ends in the drain adds to the latency, since it may be the slowest, but not to the rate. */
struct measurement {
	uint64_t ios;
	struct histogram latency;
};

struct job {
	struct job_plan plan;
	struct nvl_bdev_channel *channel;
	struct job *bulk_writer; /* that ends when this does */
	struct job_io *ios;
	uint8_t *memory;
	size_t memory_size;

	uint64_t measure_from, measure_until;
	uint64_t ios_left, next_slot;
	unsigned active; /* I/Os that are in flight or parked */
	bool submitting, reading_back, cancelled, closed;
	struct dice dice;
	struct zipf zipf;
	uint64_t writer; /* for stamps; 0 unless it keeps a ledger */
	struct ledger ledger;
	struct nvl_list parked;
	struct nvl_timer unpark;
	struct nvl_poller keep_awake;

	/* Any thread may read these. */
	uint64_t completions;
	bool done, failed;

	/* And these, after job_close. */
	struct traffic traffic;
	uint64_t errors, mismatches, verified, unfinished;
	struct measurement measured[2]; /* by NVL_BDEV_READ and NVL_BDEV_WRITE */
};

uint64_t job_memory_size(const struct job_plan *plan);
int job_create(const struct job_plan *plan, struct job **out, struct nvl_error *err);
void job_destroy(struct job *job);

/* On its reactor. A cancelled job starts no more I/O; a closed one also ignores what is still in flight. */
void job_start(struct job *job);
void job_cancel(struct job *job);
void job_close(struct job *job);
