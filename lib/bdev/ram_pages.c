#include "bdev/ram_pages.h"

#include "bdev/copy.h"
#include "bdev/stripes.h"
#include "env/bulk.h"

#include <stdlib.h>

/* For a smaller disk, the room for headers would add more than 3% to its memory. */
#define WINDOWS_FROM ((uint64_t)64 * MIB)
#define HAS_SHADOW NVL_REGION_MARK

static void free_region(struct nvl_chore *chore)
{
	struct nvl_ram_region *region = nvl_container_of(chore, struct nvl_ram_region, base.free);

	nvl_bulk_free(&region->bulk);
	nvl_reactors_share_memory(region->reactors);
	free(region->base.holds);
	free(region->old_holds.at);
	free(region);
}

int nvl_ram_pages_create(struct nvl_ram_pages *pages, uint64_t size, int node, struct nvl_reactors *reactors,
			 const struct nvl_reader *saved, struct nvl_error *err)
{
	size_t windows = size < WINDOWS_FROM ? 0 : (size - 1) / NVL_WINDOW_DATA + 1;
	size_t total = NVL_ROUND_UP(size + windows * NVL_WINDOW_HEADERS, NVL_REGION_PAGE);
	struct nvl_bulk bulk;
	int rc = saved ? nvl_bulk_inherit(&bulk, total, *saved, err)
		       : nvl_bulk_alloc(&bulk, NVL_MAX(total, size), node, err);

	if (rc)
		return rc;

	struct nvl_ram_region *region = nvl_alloc_lines(sizeof(*region) + 2 * windows * sizeof(uint64_t));
	uint32_t *holds = calloc(total / NVL_REGION_PAGE, sizeof(*holds));

	pages->buckets = calloc(NVL_MIN(nvl_stripes_spanned(0, size), NVL_STRIPES), sizeof(void *));
	if (!region || !holds || !pages->buckets) {
		free(region);
		free(holds);
		free((void *)pages->buckets);
		nvl_bulk_free(&bulk);
		return nvl_fail_no_memory(err);
	}
	region->base = (struct nvl_region){ .memory = bulk.memory,
					    .size = total,
					    .holds = holds,
					    .header_claims = windows ? region->header_claims : NULL,
					    .is_shared = reactors->count > 1,
					    .free.run = free_region,
					    .references = 1 };
	region->bulk = bulk;
	region->reactors = reactors;
	pages->region = &region->base;
	pages->first = bulk.memory + (windows ? NVL_WINDOW_HEADERS : 0);
	if (!saved) /* an upgrade does it once for all disks */
		nvl_reactors_share_memory(reactors);
	return 0;
}

void nvl_ram_pages_destroy(struct nvl_ram_pages *pages, struct nvl_reactors *reactors)
{
	for (struct nvl_shadow **bucket = pages->buckets; pages->shadow_count; bucket++) {
		for (struct nvl_shadow *shadow; (shadow = *bucket); pages->shadow_count--) {
			*bucket = shadow->next;
			free(shadow);
		}
	}
	free((void *)pages->buckets);
	nvl_region_retire(pages->region, reactors);
}

static uint8_t *address_of(const struct nvl_ram_pages *pages, uint64_t offset)
{
	return pages->first + offset + offset / NVL_WINDOW_DATA * NVL_WINDOW_HEADERS;
}

static uint32_t *holds_of(const struct nvl_ram_pages *pages, uint64_t offset)
{
	return nvl_region_holds_of(pages->region, address_of(pages, offset));
}

/* Returns the address of bytes that can be used in place: they lie in one window, and none of their pages has
 * any of `obstacles` in its word. Otherwise it returns NULL. */
static inline uint8_t *find_in_place(const struct nvl_ram_pages *pages, uint64_t offset, uint64_t len,
				     uint32_t obstacles)
{
	if (unlikely(offset % NVL_WINDOW_DATA + len > NVL_WINDOW_DATA))
		return NULL;

	uint8_t *address = address_of(pages, offset);

	if (!obstacles)
		return address;

	const uint32_t *last = nvl_region_holds_of(pages->region, address + len - 1);

	for (const uint32_t *holds = nvl_region_holds_of(pages->region, address); holds <= last; holds++)
		if (unlikely(nvl_load(*holds) & obstacles))
			return NULL;
	return address;
}

const uint8_t *nvl_ram_pages_lend(const struct nvl_ram_pages *pages, uint64_t offset, uint64_t len)
{
	return find_in_place(pages, offset, len, nvl_load(pages->shadow_count) ? HAS_SHADOW : 0);
}

/* Returns the link that points to the page's shadow, or the link at the end of its bucket. */
static struct nvl_shadow **find_shadow(const struct nvl_ram_pages *pages, uint64_t page)
{
	struct nvl_shadow **link = &pages->buckets[(page >> NVL_STRIPE_SHIFT) % NVL_STRIPES];

	while (*link && (*link)->offset != page)
		link = &(*link)->next;
	return link;
}

struct nvl_shadow *nvl_ram_pages_add_shadow(struct nvl_ram_pages *pages, uint64_t page,
					    struct nvl_list *shadows)
{
	struct nvl_shadow **link = find_shadow(pages, page);

	if (*link)
		return *link;

	struct nvl_shadow *shadow = malloc(sizeof(*shadow));

	if (!shadow)
		return NULL;
	shadow->next = NULL;
	shadow->link = (struct nvl_list){ 0 };
	shadow->offset = page;
	memcpy(shadow->bytes, address_of(pages, page), NVL_REGION_PAGE);
	*link = shadow;
	nvl_list_append(shadows, &shadow->link);
	nvl_atomic_add(*holds_of(pages, page), HAS_SHADOW);
	nvl_atomic_add(pages->shadow_count, 1);
	return shadow;
}

static bool shadow_held_pages(struct nvl_ram_pages *pages, uint64_t offset, uint64_t len,
			      struct nvl_list *shadows)
{
	for (uint64_t page = offset - offset % NVL_REGION_PAGE; page < offset + len;
	     page += NVL_REGION_PAGE) {
		uint32_t holds = nvl_load(*holds_of(pages, page));

		if (!holds || holds & HAS_SHADOW)
			continue;

		const struct nvl_shadow *shadow = nvl_ram_pages_add_shadow(pages, page, shadows);

		if (!shadow)
			return false;
	}
	return true;
}

static NVL_COLD bool transfer_by_page(struct nvl_ram_pages *pages, const struct nvl_bdev_io *io,
				      uint64_t offset, uint64_t len, struct nvl_list *shadows)
{
	bool is_ready = io->op == NVL_BDEV_READ ? true : shadow_held_pages(pages, offset, len, shadows);

	if (!is_ready)
		return false;
	for (uint64_t at = offset, piece; at < offset + len; at += piece) {
		uint64_t within = at % NVL_REGION_PAGE;
		struct nvl_shadow *shadow = *find_shadow(pages, at - within);
		uint8_t *bytes = shadow ? shadow->bytes + within : address_of(pages, at);

		piece = NVL_MIN(NVL_REGION_PAGE - within, offset + len - at);
		if (io->op == NVL_BDEV_READ)
			memcpy(io->data + (at - offset), bytes, piece);
		else if (io->op == NVL_BDEV_WRITE)
			memcpy(bytes, io->data + (at - offset), piece);
		else
			memset(bytes, 0, piece);
	}
	return true;
}

bool nvl_ram_pages_transfer(struct nvl_ram_pages *pages, const struct nvl_bdev_io *io, uint64_t offset,
			    uint64_t len, struct nvl_list *shadows)
{
	uint32_t obstacles = io->op == NVL_BDEV_READ ? HAS_SHADOW : UINT32_MAX;
	uint8_t *bytes = find_in_place(pages, offset, len, nvl_load(pages->region->was_held) ? obstacles : 0);

	if (unlikely(!bytes))
		return transfer_by_page(pages, io, offset, len, shadows);
	if (io->op == NVL_BDEV_READ)
		memcpy(io->data, bytes, len);
	else if (io->op == NVL_BDEV_WRITE)
		nvl_copy_past_cache(bytes, io->data, len);
	else
		memset(bytes, 0, len);
	return true;
}

bool nvl_shadow_is_needed(const struct nvl_ram_pages *pages, const struct nvl_shadow *shadow)
{
	return nvl_load(*holds_of(pages, shadow->offset)) != HAS_SHADOW;
}

void nvl_shadow_merge(struct nvl_ram_pages *pages, struct nvl_shadow *shadow)
{
	memcpy(address_of(pages, shadow->offset), shadow->bytes, NVL_REGION_PAGE);
	nvl_store(*holds_of(pages, shadow->offset), 0);
	*find_shadow(pages, shadow->offset) = shadow->next;
	nvl_atomic_add(pages->shadow_count, -1);
	nvl_list_remove(&shadow->link);
	free(shadow);
}
