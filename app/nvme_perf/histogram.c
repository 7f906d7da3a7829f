#include "histogram.h"

void histogram_merge(struct histogram *into, const struct histogram *from)
{
	if (!from->count)
		return;
	into->min = into->count ? NVL_MIN(into->min, from->min) : from->min;
	into->max = NVL_MAX(into->max, from->max);
	into->count += from->count;
	into->sum += from->sum;
	for (unsigned bucket = 0; bucket < HISTOGRAM_BUCKETS; bucket++)
		into->buckets[bucket] += from->buckets[bucket];
}

uint64_t histogram_bucket_bottom(unsigned bucket)
{
	unsigned shift = NVL_MAX(bucket >> HISTOGRAM_STEP_BITS, 1) - 1;

	return (uint64_t)(bucket - (shift << HISTOGRAM_STEP_BITS)) << shift;
}

uint64_t histogram_bucket_top(const struct histogram *histogram, unsigned bucket)
{
	if (bucket == HISTOGRAM_BUCKETS - 1)
		return histogram->max;
	return NVL_MIN(histogram_bucket_bottom(bucket + 1) - 1, histogram->max);
}

uint64_t histogram_percentile(const struct histogram *histogram, unsigned per_million)
{
	uint64_t rank = histogram->count / MILLION * per_million +
			(histogram->count % MILLION * per_million + MILLION - 1) / MILLION;
	uint64_t seen = 0;

	for (unsigned bucket = 0; bucket < HISTOGRAM_BUCKETS; bucket++) {
		seen += histogram->buckets[bucket];
		if (seen && seen >= rank)
			return histogram_bucket_top(histogram, bucket);
	}
	return 0;
}

double histogram_mean(const struct histogram *histogram)
{
	return histogram->count ? histogram->sum / (double)histogram->count : 0;
}
