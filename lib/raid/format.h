/* What an array stores; see docs/raid-format.md. Nothing here does I/O. */
#pragma once

#include "raid/raid.h"

#define RD_MAGIC "NVLRAID\n"
#define RD_VERSION 1
#define RD_HEADER_MAX (32 * KIB)
#define RD_EXTENTS_MAX 1024U
#define RD_SECTOR 512U
#define RD_SECTOR_REGIONS ((RD_SECTOR - 4) * 8)
#define RD_BITMAP_MAX (256 * KIB)
/* With this limit, the largest mirror's size is still a 64-bit number. */
#define RD_REGION_SIZE_MAX (UINT64_C(1) << 42)
#define RD_SIDE_SLOT 0xffffU
#define RD_COMPLETE UINT64_MAX

enum rd_header_flag { RD_HAS_SUPERBLOCK = 1, RD_WAS_FORCED = 2, RD_SUPERSEDED = 4 };
enum rd_slot_state { RD_EMPTY, RD_CURRENT, RD_STALE, RD_REBUILDING, RD_SEPARATE };
enum rd_slot_flag { RD_REMOTE = 1, RD_RETIRED = 2, RD_VOLATILE = 4 };

/* Names one header in an array's history. */
struct rd_stamp {
	uint64_t session, generation;
};

struct rd_slot {
	struct nvl_uuid disk;
	uint32_t id; /* random, and new for each disk that takes the slot */
	uint8_t state, flags;
	uint16_t reserved;
	uint64_t rebuilt; /* regions; RD_COMPLETE once it has had all of them */
	struct rd_stamp held, offered;
};

/* A piece of a concatenation. A member's pieces follow each other on it, from its data offset on. */
struct rd_extent {
	uint64_t blocks : 56, slot : 8;
};

/* The stored form has only `slot_count` slots, and then `extent_count` extents. */
struct rd_header {
	char magic[8];
	uint32_t crc, version;
	uint32_t length, flags;
	struct nvl_uuid uuid;
	char name[NVL_RAID_NAME_SIZE];
	struct rd_stamp stamp;
	uint16_t level, slot_count, own_slot, extent_count;
	uint32_t block_size, reserved;
	uint64_t blocks;	/* of the array */
	uint64_t member_blocks; /* of data on each member; 0 for a concatenation */
	uint64_t data_offset;	/* in blocks */
	uint64_t strip_blocks, region_blocks;
	uint8_t padding[80];
	struct rd_slot slots[NVL_RAID_MEMBERS_MAX];
	struct rd_extent extents[RD_EXTENTS_MAX];
};

#define RD_FIXED_SIZE offsetof(struct rd_header, slots)
_Static_assert(RD_FIXED_SIZE == 256 && sizeof(struct rd_slot) == 64 && sizeof(struct rd_extent) == 8,
	       "stored");
_Static_assert(sizeof(struct rd_header) <= RD_HEADER_MAX, "it fits its place");
_Static_assert(RD_BITMAP_MAX / RD_SECTOR * RD_SECTOR_REGIONS == NVL_RAID_REGIONS_MAX, "the bitmap's room");

static inline uint64_t rd_whole_blocks(uint64_t bytes, uint32_t block_size)
{
	return (bytes + block_size - 1) / block_size * block_size;
}

/* `block_size` is that of the disk that holds the metadata. */
static inline uint64_t rd_header_offset(unsigned copy, uint32_t block_size)
{
	return rd_whole_blocks(copy * (uint64_t)256 * KIB, block_size);
}

static inline uint64_t rd_bitmap_offset(uint32_t block_size)
{
	return rd_whole_blocks((uint64_t)512 * KIB, block_size);
}

static inline uint64_t rd_superblock_blocks(uint32_t block_size)
{
	return (NVL_RAID_METADATA_SIZE + block_size - 1) / block_size;
}

static inline uint32_t rd_region_count(const struct rd_header *header)
{
	return (uint32_t)((header->blocks + header->region_blocks - 1) / header->region_blocks);
}

static inline uint32_t rd_header_length(const struct rd_header *header)
{
	return (uint32_t)(RD_FIXED_SIZE + header->slot_count * sizeof(struct rd_slot) +
			  header->extent_count * sizeof(struct rd_extent));
}

/* How many blocks of data the member in this slot holds. */
uint64_t nvl_rd_slot_blocks(const struct rd_header *header, unsigned slot);

/* Stores rd_header_length bytes. */
void nvl_rd_encode(const struct rd_header *header, unsigned own_slot, uint8_t *bytes);

/* Takes RD_HEADER_MAX bytes of any content. Returns 0, -ENOENT without the magic, -ENOTSUP or -EUCLEAN. */
int nvl_rd_decode(const uint8_t *bytes, struct rd_header *header);

/* Decodes the newer of a disk's two copies, of which either may be NULL. `*older` is the other one's number.
 */
int nvl_rd_decode_newer(const uint8_t *const copies[2], struct rd_header *header, unsigned *older);

/* A sector of the bitmap. One that is not sound counts as all ones. */
void nvl_rd_seal_sector(const struct nvl_uuid *array, uint32_t index, uint8_t *sector);
bool nvl_rd_sector_is_sound(const struct nvl_uuid *array, uint32_t index, const uint8_t *sector);

/* How the header that a member has relates to the array's newest one. */
enum rd_kinship {
	RD_STRANGER, /* it is of another array, or its slot has gone to another disk */
	RD_ANCESTOR, /* it is the one that the member should have */
	RD_OLD_COPY, /* the member has had a newer one, so it was restored from a copy */
	RD_DIVERGED, /* the member was written separately */
};

enum rd_kinship nvl_rd_kinship(const struct rd_header *newest, const struct rd_header *member);
void nvl_rd_fill_label(const struct rd_header *header, struct nvl_raid_label *label);
