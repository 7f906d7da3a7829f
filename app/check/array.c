/* What follows from an array's headers: its dirty regions, its current members, and where its blocks are. */
#include "array.h"

#include <string.h>

#define SECTOR 512U
#define BITMAP_OFFSET (512U * 1024)
#define SECTOR_BITS_SIZE 508U

static uint32_t sectors_of(const struct check_array *array)
{
	return (uint32_t)((check_array_regions(array) + 8 * SECTOR_BITS_SIZE - 1) / (8 * SECTOR_BITS_SIZE));
}

void check_bitmap_clear(struct check_bitmap *bitmap, const struct check_array *array)
{
	bitmap->unsound_sectors = 0;
	memset(bitmap->bits, 0, (size_t)sectors_of(array) * SECTOR_BITS_SIZE);
}

static bool is_sound(const struct check_array *array, uint32_t number, const uint8_t *sector)
{
	const uint8_t encoded[4] = { (uint8_t)number, (uint8_t)(number >> 8) };
	uint32_t crc = check_crc(check_crc(0, array->uuid, CHECK_UUID_SIZE), encoded, sizeof(encoded));

	return check_le32(sector + SECTOR_BITS_SIZE) == check_crc(crc, sector, SECTOR_BITS_SIZE);
}

bool check_bitmap_add(struct check_bitmap *bitmap, const struct check_array *array,
		      const struct check_disk *disk, struct check_result *result)
{
	/* A side file's blocks are not the array's, and divide the offset. */
	uint64_t start = check_round_up(BITMAP_OFFSET,
					array->flags & CHECK_HAS_SUPERBLOCKS ? array->block_size : SECTOR);
	uint8_t sector[SECTOR];

	if (!check_rule(result, disk->size >= start + (uint64_t)sectors_of(array) * SECTOR,
			"the disk ends before the array's bitmap does"))
		return false;
	for (uint32_t number = 0; number < sectors_of(array); number++) {
		if (!check_read(disk, start + (uint64_t)number * SECTOR, sector, SECTOR, result))
			return false;
		if (!is_sound(array, number, sector)) {
			bitmap->unsound_sectors++;
			memset(sector, 0xff, SECTOR);
		}
		for (unsigned i = 0; i < SECTOR_BITS_SIZE; i++)
			bitmap->bits[number * SECTOR_BITS_SIZE + i] |= sector[i];
	}
	return true;
}

static bool is_newer(const struct check_array *one, const struct check_array *other)
{
	if (one->stamp.generation != other->stamp.generation)
		return one->stamp.generation > other->stamp.generation;
	/* Of the same header, the witness's copy proves more. */
	if (one->stamp.session == other->stamp.session)
		return one->slot == CHECK_SIDE_FILE;
	return other->slot == CHECK_SIDE_FILE;
}

const struct check_array *check_array_newest(const struct check_array *const *headers, unsigned count)
{
	const struct check_array *newest = headers[0];

	for (unsigned i = 1; i < count; i++)
		if (is_newer(headers[i], newest))
			newest = headers[i];
	return newest;
}

enum check_standing check_array_standing(const struct check_array *newest, const struct check_array *member)
{
	if (member->slot >= newest->slot_count)
		return CHECK_REPLACED;

	const struct check_slot *slot = &newest->slots[member->slot];
	struct check_stamp own = member->stamp;
	bool in_held_session = own.session == slot->held.session;
	bool in_offered_session = own.session == slot->offered.session;

	if (slot->state == CHECK_EMPTY || slot->id != member->slots[member->slot].id)
		return CHECK_REPLACED;
	if (newest->level != CHECK_RAID1 || slot->state == CHECK_SEPARATE)
		return slot->state;
	if (own.generation < slot->held.generation)
		return in_held_session || !(member->flags & CHECK_FORCED) ? CHECK_RESTORED : CHECK_SEPARATE;
	if (own.generation == slot->held.generation)
		return in_held_session ? slot->state : CHECK_SEPARATE;
	return in_offered_session && own.generation <= slot->offered.generation ? slot->state
										: CHECK_SEPARATE;
}

struct check_array_place check_array_find(const struct check_array *array, uint64_t block)
{
	if (array->level == CHECK_RAID1)
		return (struct check_array_place){ 0, array->data_offset + block };
	if (array->level == CHECK_RAID0) {
		uint64_t strip = block / array->strip_size;

		return (struct check_array_place){ (unsigned)(strip % array->slot_count),
						   array->data_offset +
							   strip / array->slot_count * array->strip_size +
							   block % array->strip_size };
	}

	const struct check_extent *extent = array->extents;

	for (; block >= extent->blocks; extent++)
		block -= extent->blocks;
	for (const struct check_extent *earlier = array->extents; earlier < extent; earlier++)
		block += earlier->slot == extent->slot ? earlier->blocks : 0;
	return (struct check_array_place){ extent->slot, array->data_offset + block };
}
