/* An array's header and bitmap, as docs/raid-format.md defines them. The fields have that page's names. */
#pragma once

#include "check.h"

#define CHECK_SLOTS_MAX 255
#define CHECK_EXTENTS_MAX 1024
#define CHECK_SIDE_FILE 65535
#define CHECK_REGIONS_MAX 2080768U
#define CHECK_ALL_GIVEN UINT64_MAX

enum check_level { CHECK_RAID0, CHECK_RAID1, CHECK_CONCAT };
enum check_array_flag { CHECK_HAS_SUPERBLOCKS = 1, CHECK_FORCED = 2, CHECK_TAKEN_OVER = 4 };
enum check_slot_flag { CHECK_REMOTE = 1, CHECK_RETIRED = 2, CHECK_IN_RAM = 4 };

/* The first five are stored in slots. */
enum check_standing {
	CHECK_EMPTY,
	CHECK_CURRENT,
	CHECK_STALE,
	CHECK_REBUILDING,
	CHECK_SEPARATE,
	CHECK_RESTORED, /* from an old copy */
	CHECK_REPLACED, /* its slot is another disk's now */
};

struct check_stamp {
	uint64_t session, generation;
};

struct check_slot {
	uint8_t uuid[CHECK_UUID_SIZE];
	uint32_t id;
	uint8_t state, flags;
	uint64_t given;
	struct check_stamp held, offered;
};

struct check_array {
	unsigned copy;		      /* the one that counts */
	const char *other_copy_fault; /* NULL if the other one is sound */

	uint32_t flags;
	uint8_t uuid[CHECK_UUID_SIZE];
	char name[CHECK_NAME_SIZE];
	struct check_stamp stamp;
	uint16_t level, slot_count, slot, extent_count;
	uint32_t block_size;
	uint64_t size, data_size, data_offset, strip_size, region_size; /* in blocks */
	struct check_slot slots[CHECK_SLOTS_MAX];
	struct check_extent {
		uint64_t blocks;
		uint8_t slot;
	} extents[CHECK_EXTENTS_MAX];
};

/* Returns whether the disk has a header that is whole. */
bool check_array_load(struct check_array *array, const struct check_disk *disk, struct check_result *result);

static inline uint64_t check_array_regions(const struct check_array *array)
{
	return array->level == CHECK_RAID1 ? (array->size - 1) / array->region_size + 1 : 0;
}

/* A witness has none. */
static inline bool check_array_has_bitmap(const struct check_array *array)
{
	return array->level == CHECK_RAID1 &&
	       (array->slot != CHECK_SIDE_FILE || !(array->flags & CHECK_HAS_SUPERBLOCKS));
}

struct check_bitmap {
	unsigned unsound_sectors;
	uint8_t bits[CHECK_REGIONS_MAX / 8];
};

/* Forgets only as many bits as that array has. */
void check_bitmap_clear(struct check_bitmap *bitmap, const struct check_array *array);
/* Adds the bits that a disk holds for the regions of `array`, which may be a newer header than the disk's. */
bool check_bitmap_add(struct check_bitmap *bitmap, const struct check_array *array,
		      const struct check_disk *disk, struct check_result *result);

static inline bool check_bitmap_has(const struct check_bitmap *bitmap, uint64_t region)
{
	return bitmap->bits[region / 8] >> region % 8 & 1;
}

/* Of several headers of one array, the one that describes it. */
const struct check_array *check_array_newest(const struct check_array *const *headers, unsigned count);
enum check_standing check_array_standing(const struct check_array *newest, const struct check_array *member);

/* Where a block of the array is. For a mirror the slot is 0, and any other would do as well. */
struct check_array_place {
	unsigned slot;
	uint64_t block; /* from the member's start */
};

struct check_array_place check_array_find(const struct check_array *array, uint64_t block);

check_format_fn check_array_format;

/* Says what the headers of several disks of one array tell together. */
void check_array_compare(const struct check_array *const *headers, const char *const *paths, unsigned count,
			 FILE *listing, struct check_result *result);
