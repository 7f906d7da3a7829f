/* Memory that a disk lends to the sockets, so that replies are sent straight from it.
 *
 * A loan ends in the turn in which it began. A send without a copy needs the bytes for longer, so it *holds*
 * their pages until the kernel has finished with them. The disk never changes a page that is held.
 *
 * io_uring sends a whole batch from registered memory only if its headers and its data lie in one registered
 * buffer, of at most 1 GiB. So a large region is divided into *windows* of that size, and each window begins
 * with room for headers. */
#pragma once

#include "reactor/chore.h"
#include "reactor/reactor.h"

#define NVL_WINDOW_SIZE ((size_t)1024 * MIB)
#define NVL_WINDOW_HEADERS ((size_t)2 * MIB)
#define NVL_WINDOW_DATA (NVL_WINDOW_SIZE - NVL_WINDOW_HEADERS)

#define NVL_REGION_PAGE ((size_t)4 * KIB)
/* A bit of a page's word in `holds` that the disk may use. */
#define NVL_REGION_MARK 0x80000000U

struct nvl_region {
	uint8_t *memory;
	size_t size;
	uint32_t *holds;	 /* for each page, how many sends hold it; NULL if the bytes never change */
	uint64_t *header_claims; /* one word for each window, for sock/windows.c; NULL if it has no windows */
	/* Ends a loan. It is NULL if the bytes never change. */
	void (*take_back)(void *lender, const uint8_t *bytes, uint32_t len);
	void *lender;
	bool is_shared;	       /* several reactors use it */
	bool was_held;	       /* until it is set, writers need not look at `holds` */
	bool is_retired;       /* its disk has gone */
	struct nvl_chore free; /* runs after the last reference, on a thread that may block */
	unsigned references NVL_OWN_LINE;
};

/* Bytes of a region that one send uses. */
struct nvl_lent {
	struct nvl_region *region;
	const uint8_t *data;
	size_t len;
};

static inline uint32_t *nvl_region_holds_of(const struct nvl_region *region, const uint8_t *address)
{
	return &region->holds[(size_t)(address - region->memory) / NVL_REGION_PAGE];
}

void nvl_region_get(struct nvl_region *region);
void nvl_region_put(struct nvl_region *region, struct nvl_reactor *reactor);

/* Drops the disk's own reference. The region is freed at once, unless the kernel still sends from it. Call
 * this on a thread that may block. */
void nvl_region_retire(struct nvl_region *region, struct nvl_reactors *reactors);

/* Hold bytes only while they are on loan. Held bytes keep their region alive. */
void nvl_lent_hold(const struct nvl_lent *lent, size_t count);
void nvl_lent_release(const struct nvl_lent *lent, size_t count, struct nvl_reactor *reactor);
