/* How much memory this process may use, and how much of that RAM disks have taken. Any thread that may block
 * may call these functions. */
#pragma once

#include "util/error.h"

struct nvl_memory_limit {
	uint64_t total;	    /* the tightest limit */
	uint64_t free;	    /* the least that is unused under any limit, counting page cache as unused */
	const char *source; /* of `total`, for messages */
};

/* Reads the machine's memory, the limits of the process's cgroup and of its ancestors, and ulimit -v. */
struct nvl_memory_limit nvl_memory_read_limit(void);

/* The same without ulimit -v, from the files below `root`, which stands for "/". */
struct nvl_memory_limit nvl_memory_read_limit_below(const char *root);

/* Returns ulimit -v, or UINT64_MAX. */
uint64_t nvl_address_space_limit(void);

/* Sets the part of the limit that RAM disks must leave for serving hosts. */
void nvl_memory_set_reserve(uint64_t size);

/* Returns the limit, less what RAM disks have claimed. With physical addresses it is at most the hugepages.
 */
uint64_t nvl_memory_unclaimed(void);

/* For the rest of lib/env. A claim is pending until its pages have been touched, because only then does the
 * kernel count them as used. */
int nvl_memory_claim(uint64_t size, struct nvl_error *err);
void nvl_memory_settle_claim(uint64_t size);
void nvl_memory_drop_claim(uint64_t size);
/* For memory that the process has already, and so cannot be refused. */
void nvl_memory_inherit_claim(uint64_t size);
