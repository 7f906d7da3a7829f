/* A RAM disk's pages in an upgrade. The memory itself stays where it is. The record has the shadows, and says
 * which bytes the kernel may still send from. The new program holds those until that has ended. */
#include "bdev/ram_pages.h"

#include "env/bulk.h"
#include "sock/old_sends.h"

#include <endian.h>
#include <stdlib.h>

static struct nvl_ram_region *region_of(const struct nvl_ram_pages *pages)
{
	return nvl_container_of(pages->region, struct nvl_ram_region, base);
}

static size_t window_count(const struct nvl_region *region)
{
	return region->header_claims ? (region->size - 1) / NVL_WINDOW_SIZE + 1 : 0;
}

static bool add_run(struct nvl_ram_runs *runs, uint64_t start, uint64_t len)
{
	if (runs->count == runs->room) {
		struct nvl_ram_run *larger = reallocarray(runs->at, 2 * runs->room + 16, sizeof(*larger));

		if (!larger)
			return false;
		runs->at = larger;
		runs->room = 2 * runs->room + 16;
	}
	runs->at[runs->count++] = (struct nvl_ram_run){ start, len };
	return true;
}

static void forget_runs(struct nvl_ram_runs *runs)
{
	free(runs->at);
	*runs = (struct nvl_ram_runs){ 0 };
}

/* Only RAM disks count their holds. */
static void note_held(const struct nvl_lent *lent, void *writer)
{
	struct nvl_ram_region *region = nvl_container_of(lent->region, struct nvl_ram_region, base);

	if (!lent->region->holds || lent->region->is_retired)
		return;
	if (!add_run(&region->held, (uint64_t)(lent->data - region->base.memory), lent->len))
		nvl_save_fail(writer, ENOMEM, "out of memory");
}

void nvl_ram_pages_note_held(const struct nvl_sock_layer *sockets, struct nvl_writer *writer)
{
	nvl_old_sends_visit(sockets, note_held, writer);
}

static void save_number(struct nvl_writer *writer, uint64_t number)
{
	nvl_save_more_bytes(writer, &(uint64_t){ htole64(number) }, sizeof(number));
}

static void save_runs(struct nvl_writer *writer, const struct nvl_ram_runs *runs)
{
	for (size_t i = 0; i < runs->count; i++) {
		save_number(writer, runs->at[i].start);
		save_number(writer, runs->at[i].len);
	}
}

void nvl_ram_pages_save(struct nvl_ram_pages *pages, struct nvl_writer *writer)
{
	struct nvl_ram_region *region = region_of(pages);
	struct nvl_shadow **bucket = pages->buckets;

	nvl_bulk_save(&region->bulk, writer);
	if (region->held.count || region->old_holds.count) {
		nvl_save_bytes(writer, "held", "", 0);
		save_runs(writer, &region->held);
		save_runs(writer, &region->old_holds);
		nvl_save_bytes(writer, "held_headers", "", 0);
		for (size_t i = 0; i < window_count(&region->base); i++)
			save_number(writer, region->header_claims[i]);
	}
	forget_runs(&region->held);
	nvl_save_list(writer, "shadows");
	for (unsigned left = pages->shadow_count; left; bucket++) {
		for (const struct nvl_shadow *shadow = *bucket; shadow; shadow = shadow->next, left--) {
			nvl_save_object(writer, NULL);
			nvl_save_uint(writer, "offset", shadow->offset);
			nvl_save_bytes(writer, "data", shadow->bytes, sizeof(shadow->bytes));
			nvl_save_end(writer);
		}
	}
	nvl_save_end(writer);
}

static uint64_t number_at(const uint8_t *bytes, size_t index)
{
	uint64_t number;

	memcpy(&number, bytes + index * sizeof(number), sizeof(number));
	return le64toh(number);
}

static void count_old_holds(struct nvl_ram_region *region, uint32_t change)
{
	for (size_t i = 0; i < region->old_holds.count; i++) {
		const struct nvl_ram_run *run = &region->old_holds.at[i];

		for (uint64_t page = run->start / NVL_REGION_PAGE;
		     page * NVL_REGION_PAGE < run->start + run->len; page++)
			nvl_atomic_add(region->base.holds[page], change);
	}
}

static bool inherit_holds(struct nvl_ram_region *region, struct nvl_reader saved)
{
	size_t len, claims_len, windows = window_count(&region->base), size = region->base.size;
	const uint8_t *runs = nvl_saved_bytes(saved, "held", SIZE_MAX, &len);
	const uint8_t *claims =
		nvl_saved_bytes(saved, "held_headers", windows * sizeof(uint64_t), &claims_len);

	for (size_t i = 0; i + 2 <= len / sizeof(uint64_t); i += 2) {
		uint64_t start = number_at(runs, i), run_len = number_at(runs, i + 1);

		if (start >= size || run_len > size - start)
			nvl_saved_reject(saved);
		else if (!add_run(&region->old_holds, start, run_len))
			return false;
	}
	if (!region->old_holds.count)
		return true;
	for (size_t i = 0; i < claims_len / sizeof(uint64_t); i++)
		region->header_claims[i] = region->header_claims[windows + i] = number_at(claims, i);
	count_old_holds(region, 1);
	region->base.was_held = true;
	nvl_old_sends_find();
	return true;
}

bool nvl_ram_pages_inherit_sends(struct nvl_ram_pages *pages, uint64_t size, struct nvl_reader disk,
				 struct nvl_list *shadows)
{
	nvl_for_each_saved(saved, disk, "shadows") {
		uint64_t offset = nvl_saved_uint(saved, "offset", size - 1);
		struct nvl_shadow *shadow =
			nvl_ram_pages_add_shadow(pages, offset - offset % NVL_REGION_PAGE, shadows);

		if (!shadow)
			return false;
		nvl_saved_copy(saved, "data", shadow->bytes, sizeof(shadow->bytes));
		pages->region->was_held = true;
	}
	return inherit_holds(region_of(pages), disk);
}

bool nvl_ram_pages_has_old_holds(const struct nvl_ram_pages *pages)
{
	return region_of(pages)->old_holds.count;
}

void nvl_ram_pages_drop_old_holds(struct nvl_ram_pages *pages)
{
	struct nvl_ram_region *region = region_of(pages);
	size_t windows = window_count(&region->base);

	count_old_holds(region, (uint32_t)-1);
	forget_runs(&region->old_holds);
	for (size_t i = 0; i < windows; i++)
		__atomic_fetch_and(&region->header_claims[i], ~region->header_claims[windows + i],
				   __ATOMIC_RELEASE);
}
