#include "array_image.h"

#include "../../app/check/check.h"
#include "raid/format.h"

#define SESSION 7
#define GENERATION 5

enum kind {
	EDIT_FIELD,
	EDIT_TABLE,
	RESTAMP,
	SET_STATE,
	DAMAGE_HEADER,
	EDIT_BITMAP,
	DAMAGE_BITMAP,
	SHRINK,
	KINDS
};

static void describe_slots(struct rd_header *header)
{
	for (uint16_t slot = 0; slot < header->slot_count; slot++) {
		header->slots[slot] = (struct rd_slot){ .disk.bytes = { 0xd1, (uint8_t)slot },
							.id = 1U + slot,
							.state = RD_CURRENT,
							.rebuilt = RD_COMPLETE,
							.held = { SESSION, GENERATION - 1 },
							.offered = header->stamp };
		header->extents[slot] = (struct rd_extent){ ARRAY_DATA_BLOCKS, (uint8_t)slot };
	}
}

static void describe(struct rd_header *header, const struct array_image *image, uint16_t level)
{
	uint32_t block_size = image->disks[0].block_size;
	bool is_mirror = level == NVL_RAID1, is_concat = level == NVL_RAID_CONCAT;

	*header = (struct rd_header){
		.flags = image->has_superblock ? RD_HAS_SUPERBLOCK : 0,
		.uuid.bytes = { 0xa1 },
		.name = "fuzzed",
		.stamp = { SESSION, GENERATION },
		.level = level,
		.slot_count = (uint16_t)image->members,
		.extent_count = is_concat ? (uint16_t)image->members : 0,
		.block_size = block_size,
		.blocks = ARRAY_DATA_BLOCKS * (is_mirror ? 1 : image->members),
		.member_blocks = is_concat ? 0 : ARRAY_DATA_BLOCKS,
		.data_offset = image->has_superblock ? rd_whole_blocks(MIB, block_size) / block_size : 0,
		.strip_blocks = is_mirror ? 0 : 4,
		.region_blocks = is_mirror ? 4 : 0,
	};
	describe_slots(header);
}

static uint8_t *header_of(struct array_disk *disk, unsigned copy)
{
	return disk->bytes + rd_header_offset(copy, disk->block_size);
}

static uint8_t *bitmap_of(struct array_disk *disk)
{
	return disk->bytes + rd_bitmap_offset(disk->block_size);
}

/* Only what the engine may have written for the last input is cleared. */
static void format(struct array_image *image, unsigned number, const struct rd_header *header)
{
	struct array_disk *disk = &image->disks[number];
	uint32_t data_offset = (uint32_t)header->data_offset;

	for (unsigned area = 0; area < 3; area++)
		memset(disk->bytes + area * 256 * KIB, 0, RD_HEADER_MAX + 8 * KIB);
	disk->blocks =
		number == ARRAY_SIDE ? (uint32_t)(MIB / disk->block_size) : data_offset + ARRAY_DATA_BLOCKS;
	if (number != ARRAY_SIDE)
		memset(disk->bytes + (size_t)data_offset * disk->block_size, (int)number + 1,
		       (size_t)ARRAY_DATA_BLOCKS * disk->block_size);
	for (unsigned copy = 0;
	     copy < 2 && (number == ARRAY_SIDE || (image->has_superblock && number < image->members)); copy++)
		nvl_rd_encode(header, number == ARRAY_SIDE ? RD_SIDE_SLOT : number, header_of(disk, copy));
}

static void edit_header(uint8_t *bytes, const struct array_cell *cell)
{
	struct rd_header *header = (struct rd_header *)bytes;

	if (cell->kind % KINDS == EDIT_FIELD) {
		bytes[cell->place] = cell->value;
	} else if (cell->kind % KINDS == EDIT_TABLE) {
		bytes[RD_FIXED_SIZE + cell->place] = cell->value;
	} else if (cell->kind % KINDS == SET_STATE) {
		header->slots[cell->place % ARRAY_MEMBERS].state = cell->value % 5;
	} else if (cell->kind % KINDS == RESTAMP) {
		/* As if the disks in `targets` had gone on by themselves. */
		header->stamp = (struct rd_stamp){ cell->place, cell->value };
		for (unsigned slot = 0; slot < ARRAY_MEMBERS; slot++)
			if ((cell->targets | cell->targets >> ARRAY_DISKS) >> slot & 1)
				header->slots[slot].offered = header->stamp;
	}
}

static void seal_header(uint8_t *bytes)
{
	struct rd_header *header = (struct rd_header *)bytes;

	if (header->length >= 12 && header->length <= RD_HEADER_MAX)
		header->crc = check_crc(0, bytes + 12, header->length - 12);
}

static void apply(struct array_image *image, unsigned number, const struct array_cell *cells, size_t count)
{
	struct array_disk *disk = &image->disks[number];

	for (const struct array_cell *cell = cells; cell < cells + count; cell++) {
		for (unsigned copy = 0; copy < 2; copy++)
			if (cell->targets >> (copy * ARRAY_DISKS + number) & 1)
				edit_header(header_of(disk, copy), cell);
		if (cell->targets >> number & 1 && cell->kind % KINDS == EDIT_BITMAP)
			bitmap_of(disk)[cell->place] = cell->value;
	}
	seal_header(header_of(disk, 0));
	seal_header(header_of(disk, 1));
	nvl_rd_seal_sector(&((struct rd_header *)header_of(disk, 0))->uuid, 0, bitmap_of(disk));
	for (const struct array_cell *cell = cells; cell < cells + count; cell++) {
		for (unsigned copy = 0; copy < 2 && cell->kind % KINDS == DAMAGE_HEADER; copy++)
			if (cell->targets >> (copy * ARRAY_DISKS + number) & 1)
				header_of(disk, copy)[cell->place] ^= cell->value;
		if (cell->targets >> number & 1 && cell->kind % KINDS == DAMAGE_BITMAP)
			bitmap_of(disk)[cell->place] ^= cell->value;
		if (cell->targets >> number & 1 && cell->kind % KINDS == SHRINK)
			disk->blocks -= NVL_MIN(disk->blocks - 1, (uint32_t)cell->value << cell->place % 4);
	}
}

void array_image_build(struct array_image *image, const struct array_cell *cells, size_t count)
{
	static const uint32_t block_sizes[] = { 512, 4096, 1536 };
	static struct rd_header header;

	image->has_superblock = !(cells->kind & 4);
	image->members = cells->kind & 8 ? ARRAY_MEMBERS : 2;
	for (unsigned number = 0; number < ARRAY_DISKS; number++)
		image->disks[number].block_size =
			number == ARRAY_SIDE ? 512 : block_sizes[(cells->kind >> 4) % 3];
	describe(&header, image, cells->kind % 4 == 3 ? NVL_RAID1 : cells->kind % 4);
	for (unsigned number = 0; number < ARRAY_DISKS; number++) {
		format(image, number, &header);
		if (number == ARRAY_SIDE || image->has_superblock)
			apply(image, number, cells + 1, count - 1);
	}
}

uint32_t array_image_dirty_regions(struct array_image *image)
{
	uint32_t bits = UINT32_MAX;

	for (unsigned number = 0; number < ARRAY_DISKS; number++)
		if (image->has_superblock ? number < image->members : number == ARRAY_SIDE)
			bits &= check_le32(bitmap_of(&image->disks[number]));
	return bits;
}
