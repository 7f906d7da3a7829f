/* The buffers that io_uring receives into. The kernel takes them in rotation, so the more of them circulate,
 * the colder each is in the cache. Only about twice as many as were lately needed at once do. */
#pragma once

#include "reactor/pool.h"

#include <liburing.h>

#define NVL_PROVIDED_MAX 256U
#define NVL_PROVIDED_MIN 4U
#define NVL_PROVIDED_SIZE (32 * KIB)
#define NVL_PROVIDED_REVIEW_USES 1024U

struct nvl_provided_slot {
	struct nvl_buf *buf;
	uint32_t len; /* these two are the receiver's */
	uint16_t next;
	bool is_active;
};

struct nvl_provided {
	struct io_uring_buf_ring *ring;
	unsigned active_count;	    /* slots from here on are set aside as they come back */
	unsigned taken, most_taken; /* by the kernel, and not given back */
	unsigned uses_since_review;
	struct nvl_provided_slot slots[NVL_PROVIDED_MAX];
};

/* The struct must be zeroed. It needs nvl_provided_destroy after a failure too. */
int nvl_provided_create(struct nvl_provided *provided, struct nvl_pool *pool);
void nvl_provided_destroy(struct nvl_provided *provided, struct nvl_pool *pool);

/* For each buffer that a completion names. */
void nvl_provided_note_taken(struct nvl_provided *provided);
/* For each receive that found none. */
void nvl_provided_note_shortage(struct nvl_provided *provided);
void nvl_provided_give_back(struct nvl_provided *provided, uint16_t id);
