/* Latencies in nanoseconds. Each power of 2 has 128 buckets, so a bucket is at most 0.8% wide. */
#pragma once

#include "util/base.h"

#define HISTOGRAM_STEP_BITS 7U
#define HISTOGRAM_RANGE_BITS 40U /* 18 minutes; the last bucket takes all that is longer */
#define HISTOGRAM_BUCKETS ((HISTOGRAM_RANGE_BITS - HISTOGRAM_STEP_BITS + 1) << HISTOGRAM_STEP_BITS)
#define MILLION 1000000U

/* All zeroes is an empty one. */
struct histogram {
	uint64_t count, min, max;
	double sum; /* deep queues add up to 2^64 ns within days */
	uint64_t buckets[HISTOGRAM_BUCKETS];
};

static inline unsigned histogram_bucket_of(uint64_t value)
{
	unsigned shift = nvl_log2(value | 1U << HISTOGRAM_STEP_BITS) - HISTOGRAM_STEP_BITS;

	return NVL_MIN((shift << HISTOGRAM_STEP_BITS) + (unsigned)(value >> shift), HISTOGRAM_BUCKETS - 1);
}

static inline void histogram_add(struct histogram *histogram, uint64_t value)
{
	if (unlikely(!histogram->count++ || value < histogram->min))
		histogram->min = value;
	histogram->max = NVL_MAX(histogram->max, value);
	histogram->sum += (double)value;
	histogram->buckets[histogram_bucket_of(value)]++;
}

void histogram_merge(struct histogram *into, const struct histogram *from);

uint64_t histogram_bucket_bottom(unsigned bucket);
/* No value in the bucket is larger. */
uint64_t histogram_bucket_top(const struct histogram *histogram, unsigned bucket);

/* Never below the true figure. Both give 0 for an empty histogram. */
uint64_t histogram_percentile(const struct histogram *histogram, unsigned per_million);
double histogram_mean(const struct histogram *histogram);
