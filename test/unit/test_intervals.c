#include "unit.h"

#include "util/intervals.h"

#include <stdlib.h>

#define COUNT 200

static struct nvl_interval intervals[COUNT];

static struct nvl_interval *find_by_scanning(uint64_t start, uint64_t end, uint64_t limit)
{
	struct nvl_interval *best = NULL;

	for (struct nvl_interval *one = intervals; one < intervals + COUNT; one++)
		if (one->rank > (best ? best->rank : 0) && one->rank < limit &&
		    NVL_MAX(one->start, start) < NVL_MIN(one->end, end))
			best = one;
	return best;
}

static uint64_t below(unsigned *seed, uint64_t limit)
{
	return (uint64_t)rand_r(seed) % limit;
}

TEST(an_interval_set_finds_what_a_scan_does)
{
	struct nvl_intervals set = { 0 };
	unsigned seed = 1;

	for (uint64_t rank = 1; rank < 10000; rank++) {
		struct nvl_interval *one = &intervals[below(&seed, COUNT)];
		uint64_t start = below(&seed, 300), end = start + below(&seed, rank % 10 ? 6 : 100);
		uint64_t limit = rank - below(&seed, NVL_MIN(rank, 2 * COUNT));

		REQUIRE(nvl_intervals_find(&set, start, end, limit) == find_by_scanning(start, end, limit));
		if (one->rank) {
			nvl_intervals_remove(&set, one);
			one->rank = 0;
		} else {
			*one = (struct nvl_interval){ start, end, rank };
			nvl_intervals_add(&set, one);
		}
	}
}
