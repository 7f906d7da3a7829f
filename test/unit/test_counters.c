#include "unit.h"

#include "nvmf/counters.h"

TEST(each_latency_bucket_ends_where_the_next_starts)
{
	for (unsigned i = 0; i < NVL_LATENCY_BUCKETS; i++) {
		uint64_t start = nvl_latency_bucket_start(i), end = nvl_latency_bucket_start(i + 1);

		CHECK(nvl_latency_bucket(start) == i && nvl_latency_bucket(end - 1) == i);
		CHECK(start < USEC || end - start <= start / 4);
	}
	CHECK(nvl_latency_bucket_start(NVL_LATENCY_BUCKETS) > 34 * SEC);
	CHECK(nvl_latency_bucket(UINT64_MAX) == NVL_LATENCY_BUCKETS - 1);
}
