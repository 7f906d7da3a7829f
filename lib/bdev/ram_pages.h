/* The memory of a RAM disk.
 *
 * The kernel may send from a page for as long as a host takes to read it. A write must neither change such a
 * page nor wait for that host. So it goes to a *shadow*, a private copy of the page, which serves all I/O
 * from then on. When no send holds the page any more, the shadow is copied back and freed. A page with a
 * shadow is not lent, so there are never many more shadows than held pages, which the senders' budgets limit.
 *
 * On a disk that several reactors share, the caller has locked the stripes of the bytes that it names. */
#pragma once

#include "bdev/bdev.h"
#include "reactor/region.h"

struct nvl_shadow {
	struct nvl_shadow *next; /* in its bucket */
	struct nvl_list link;	 /* on the list of the reactor that made it */
	uint64_t offset;
	uint8_t bytes[NVL_REGION_PAGE];
};

struct nvl_ram_pages {
	struct nvl_region *region;
	uint8_t *first; /* the disk's first byte */
	/* One bucket for each stripe, so that the stripe's lock guards it. */
	struct nvl_shadow **buckets;
	unsigned shadow_count NVL_OWN_LINE;
};

int nvl_ram_pages_create(struct nvl_ram_pages *pages, uint64_t size, int node, struct nvl_reactors *reactors,
			 struct nvl_error *err);
void nvl_ram_pages_destroy(struct nvl_ram_pages *pages, struct nvl_reactors *reactors);

/* Carries out `len` bytes of an I/O, from `offset` on. New shadows are added to `shadows`. Returns false,
 * with no byte of the disk changed, if there is no memory for them. */
bool nvl_ram_pages_transfer(struct nvl_ram_pages *pages, const struct nvl_bdev_io *io, uint64_t offset,
			    uint64_t len, struct nvl_list *shadows);

/* Returns NULL if the bytes do not lie side by side in the region. */
const uint8_t *nvl_ram_pages_lend(const struct nvl_ram_pages *pages, uint64_t offset, uint64_t len);

static inline uint64_t nvl_ram_pages_offset_of(const struct nvl_ram_pages *pages, const uint8_t *lent)
{
	uint64_t distance = (uint64_t)(lent - pages->first);

	return distance - distance / NVL_WINDOW_SIZE * NVL_WINDOW_HEADERS;
}

/* Once this is false it stays so, and no lock is needed to ask. */
bool nvl_shadow_is_needed(const struct nvl_ram_pages *pages, const struct nvl_shadow *shadow);
/* Copies a shadow that is no longer needed back, and frees it. */
void nvl_shadow_merge(struct nvl_ram_pages *pages, struct nvl_shadow *shadow);
