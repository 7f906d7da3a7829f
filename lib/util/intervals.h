/* An intrusive set of intervals that finds overlaps in logarithmic time, without allocating. */
#pragma once

#include "util/base.h"

struct nvl_interval {
	uint64_t start, end; /* `end` is the first position beyond it */
	uint64_t rank;	     /* unique in its set, and not 0 */

	/* The rest belongs to the set. The last three cover the subtree. */
	struct nvl_interval *left, *right;
	uint64_t last_end, lowest_rank, highest_rank;
};

/* A zeroed set is empty. */
struct nvl_intervals {
	struct nvl_interval *root;
};

void nvl_intervals_add(struct nvl_intervals *set, struct nvl_interval *interval);
void nvl_intervals_remove(struct nvl_intervals *set, struct nvl_interval *interval);

/* Of the intervals that overlap `start` to `end` and rank below `limit`, returns the one with the highest
 * rank, or NULL. */
struct nvl_interval *nvl_intervals_find(const struct nvl_intervals *set, uint64_t start, uint64_t end,
					uint64_t limit);
