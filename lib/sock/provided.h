/* The buffers that io_uring receives into. The kernel uses them in rotation, so the more are in the ring, the
 * less likely each is to be in the CPU's cache. The number of active buffers is therefore kept at about twice
 * the number that were recently needed at once. */
#pragma once

#include "reactor/pool.h"

#include <liburing.h>

#define NVL_PROVIDED_MAX 256U
#define NVL_PROVIDED_MIN 4U
#define NVL_PROVIDED_SIZE (32 * KIB)
#define NVL_PROVIDED_REVIEW_USES 1024U

struct nvl_provided_slot {
	struct nvl_buf *buf;
	uint32_t len; /* `len` and `next` belong to uring.c */
	uint16_t next;
	bool is_active;
};

struct nvl_provided {
	struct io_uring_buf_ring *ring;
	unsigned active_count;	    /* slots from this index on are not returned to the ring */
	unsigned taken, most_taken; /* buffers that the kernel has filled and that are not back */
	unsigned uses_since_review;
	struct nvl_provided_slot slots[NVL_PROVIDED_MAX];
};

/* The struct must be zeroed. It needs nvl_provided_destroy after a failure too. */
int nvl_provided_create(struct nvl_provided *provided, struct nvl_pool *pool);
void nvl_provided_destroy(struct nvl_provided *provided, struct nvl_pool *pool);

/* Call this for each buffer that a completion names. */
void nvl_provided_note_taken(struct nvl_provided *provided);
/* Call this for each receive that failed for lack of a buffer. */
void nvl_provided_note_shortage(struct nvl_provided *provided);
void nvl_provided_give_back(struct nvl_provided *provided, uint16_t id);
