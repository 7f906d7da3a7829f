/* The results of some of a run's jobs, added up. */
#pragma once

#include "run.h"

enum direction { READS = NVL_BDEV_READ, WRITES = NVL_BDEV_WRITE, BOTH };

/* What is NULL matches all. */
struct selection {
	const struct disk *disk;
	const struct nvl_reactor *reactor;
	enum direction direction;
	bool bulk;
};

struct summary {
	uint64_t ios;
	double iops, mib_s;
	struct histogram latency;
};

void summarise(const struct run *run, struct selection selection, struct summary *summary);

/* All that was done to a disk, or to all if it is NULL, whether measured or not. */
struct totals {
	struct traffic traffic;
	uint64_t errors, mismatches, verified, unfinished;
};

struct totals add_up(const struct run *run, const struct disk *disk);

struct percentile {
	const char *label, *key;
	unsigned per_million;
};
#define PERCENTILES 6
extern const struct percentile percentiles[PERCENTILES];

static inline double microseconds(uint64_t time)
{
	return (double)time / (double)USEC;
}

static inline double mean_microseconds(const struct histogram *latency)
{
	return histogram_mean(latency) / (double)USEC;
}
