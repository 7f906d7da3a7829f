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
#include "env/memory.h"
#include "handover/record.h"
#include "reactor/region.h"

struct nvl_sock_layer;

/* Bytes of a region, counted from its start. */
struct nvl_ram_runs {
	struct nvl_ram_run {
		uint64_t start, len;
	} * at;
	size_t count, room;
};

/* It outlives the disk while the kernel sends from it. */
struct nvl_ram_region {
	struct nvl_region base;
	struct nvl_bulk bulk;
	struct nvl_reactors *reactors;
	struct nvl_ram_runs held;      /* by sends, while a handover record is written */
	struct nvl_ram_runs old_holds; /* for the sends of earlier programs */
	uint64_t header_claims[];      /* one for each window, and then those of earlier programs again */
};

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

/* `saved` is NULL, or the disk in a handover record, whose memory it then takes over. */
int nvl_ram_pages_create(struct nvl_ram_pages *pages, uint64_t size, int node, struct nvl_reactors *reactors,
			 const struct nvl_reader *saved, struct nvl_error *err);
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
/* Gives the page at this offset a shadow, unless it has one. Returns NULL without memory. */
struct nvl_shadow *nvl_ram_pages_add_shadow(struct nvl_ram_pages *pages, uint64_t page,
					    struct nvl_list *shadows);

static inline const struct nvl_bulk *nvl_ram_pages_bulk(const struct nvl_ram_pages *pages)
{
	return &nvl_container_of(pages->region, struct nvl_ram_region, base)->bulk;
}

/* For upgrades, in ram_handover.c. The reactors are parked for the first two, and the first comes once,
 * before any disk is saved. */
void nvl_ram_pages_note_held(const struct nvl_sock_layer *sockets, struct nvl_writer *writer);
void nvl_ram_pages_save(struct nvl_ram_pages *pages, struct nvl_writer *writer);
/* Makes the saved shadows, and holds what the kernel may still send from. Returns false without memory. */
bool nvl_ram_pages_inherit_sends(struct nvl_ram_pages *pages, uint64_t size, struct nvl_reader disk,
				 struct nvl_list *shadows);
bool nvl_ram_pages_has_old_holds(const struct nvl_ram_pages *pages);
/* It runs on a reactor. */
void nvl_ram_pages_drop_old_holds(struct nvl_ram_pages *pages);
