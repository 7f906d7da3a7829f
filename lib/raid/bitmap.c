/* The states of regions, and the bitmap in memory. */
#include "raid/mirror.h"

bool nvl_rd_touch(struct rd_mirror *mirror, uint32_t region)
{
	uint8_t state = nvl_load(mirror->regions[region]);

	while (likely(state & RD_DIRTY)) {
		uint8_t touched = (uint8_t)((state | RD_TOUCHED) & ~RD_CANDIDATE);

		if (likely(state == touched) || rd_swap_if(mirror->regions[region], state, touched))
			return true;
	}
	return false;
}

/* The count rises first, because a read looks at the region only while the count is not 0. */
void nvl_rd_mark_unsynced(struct rd_mirror *mirror, uint32_t region)
{
	nvl_atomic_add(mirror->unsynced_count, 1);
	if (rd_set_bits(mirror->regions[region], RD_UNSYNCED | RD_UNSYNCED_AGAIN) & RD_UNSYNCED)
		nvl_atomic_add(mirror->unsynced_count, -1);
	nvl_rd_kick(mirror);
}

static size_t byte_of(uint32_t region)
{
	return (size_t)(region / RD_SECTOR_REGIONS) * RD_SECTOR + region % RD_SECTOR_REGIONS / 8;
}

bool nvl_rd_bit_is_set(const uint8_t *bitmap, uint32_t region)
{
	return bitmap[byte_of(region)] & 1U << region % 8;
}

void nvl_rd_note_changed(struct rd_mirror *mirror, uint32_t first_sector, uint32_t end_sector)
{
	struct rd_commit *commit = &mirror->commit;

	if (first_sector == end_sector)
		return;
	commit->first_changed =
		commit->end_changed ? NVL_MIN(commit->first_changed, first_sector) : first_sector;
	commit->end_changed = NVL_MAX(commit->end_changed, end_sector);
}

void nvl_rd_change_bit(struct rd_mirror *mirror, uint32_t region, bool is_set)
{
	uint32_t sector = region / RD_SECTOR_REGIONS;

	if (nvl_rd_bit_is_set(mirror->bitmap, region) == is_set)
		return;
	mirror->bitmap[byte_of(region)] ^= (uint8_t)(1U << region % 8);
	mirror->dirty_count += is_set ? 1 : -1U;
	nvl_rd_note_changed(mirror, sector, sector + 1);
}

void nvl_rd_make_dirty(struct rd_mirror *mirror, uint32_t region, bool is_unsynced)
{
	nvl_rd_change_bit(mirror, region, true);
	rd_clear_bits(mirror->regions[region], RD_PENDING);
	rd_set_bits(mirror->regions[region], RD_DIRTY);
	if (is_unsynced)
		nvl_rd_mark_unsynced(mirror, region);
}
