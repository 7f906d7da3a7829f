/* Finding an array's header, and the rules that it must follow. */
#include "array.h"

#include <string.h>

#define SECTOR 512U
#define SECOND_COPY (256U * 1024)
#define METADATA_SIZE (1024U * 1024)
#define BLOCK_SIZE_MAX (128U * 1024)
#define FIXED_SIZE 256U
#define SLOT_SIZE 64U
#define EXTENT_SIZE 8U
#define LENGTH_MAX (32U * 1024)
#define MIRRORS_MAX 8
#define REGION_BYTES_MAX (UINT64_C(1) << 42)

static const char no_magic[] = "no magic";

struct copy {
	uint64_t offset;
	const char *fault; /* NULL if it is sound */
	uint8_t bytes[LENGTH_MAX];
};

static bool read_copy(struct copy *copy, uint64_t offset, const struct check_disk *disk,
		      struct check_result *result)
{
	copy->offset = offset;
	copy->fault = no_magic;
	if (disk->size < offset + FIXED_SIZE)
		return true;
	if (!check_read(disk, offset, copy->bytes, FIXED_SIZE, result))
		return false;
	if (memcmp(copy->bytes, "NVLRAID\n", 8) != 0)
		return true;

	uint32_t length = check_le32(copy->bytes + 16);

	copy->fault = "a wrong length";
	if (length < FIXED_SIZE || length > LENGTH_MAX || length > disk->size - offset)
		return true;
	if (!check_read(disk, offset + FIXED_SIZE, copy->bytes + FIXED_SIZE, length - FIXED_SIZE, result))
		return false;
	copy->fault = check_le32(copy->bytes + 8) == check_crc(0, copy->bytes + 12, length - 12)
			      ? NULL
			      : "a wrong CRC";
	return true;
}

/* Its place depends on the disk's block size, which a file does not tell. Only a block size that is no power
 * of 2 moves it, so the other places are rarely of any use. */
static bool find_second_copy(struct copy *copy, const struct check_disk *disk, struct check_result *result)
{
	for (uint64_t offset = SECOND_COPY; offset < SECOND_COPY + BLOCK_SIZE_MAX; offset += SECTOR) {
		if (!read_copy(copy, offset, disk, result))
			return false;
		if (copy->fault != no_magic)
			return true;
	}
	copy->offset = SECOND_COPY;
	return true;
}

static struct check_stamp stamp_at(const uint8_t *at)
{
	return (struct check_stamp){ check_le64(at), check_le64(at + 8) };
}

static void decode_fixed_part(struct check_array *array, const uint8_t *bytes)
{
	array->flags = check_le32(bytes + 20);
	memcpy(array->uuid, bytes + 24, CHECK_UUID_SIZE);
	memcpy(array->name, bytes + 40, CHECK_NAME_SIZE);
	array->stamp = stamp_at(bytes + 104);
	array->level = check_le16(bytes + 120);
	array->slot_count = check_le16(bytes + 122);
	array->slot = check_le16(bytes + 124);
	array->extent_count = check_le16(bytes + 126);
	array->block_size = check_le32(bytes + 128);
	array->size = check_le64(bytes + 136);
	array->data_size = check_le64(bytes + 144);
	array->data_offset = check_le64(bytes + 152);
	array->strip_size = check_le64(bytes + 160);
	array->region_size = check_le64(bytes + 168);
}

static void decode_tables(struct check_array *array, const uint8_t *bytes)
{
	const uint8_t *at = bytes + FIXED_SIZE;

	for (unsigned i = 0; i < array->slot_count; i++, at += SLOT_SIZE) {
		array->slots[i] = (struct check_slot){ .id = check_le32(at + 16),
						       .state = at[20],
						       .flags = at[21],
						       .given = check_le64(at + 24),
						       .held = stamp_at(at + 32),
						       .offered = stamp_at(at + 48) };
		memcpy(array->slots[i].uuid, at, CHECK_UUID_SIZE);
	}
	for (unsigned i = 0; i < array->extent_count; i++, at += EXTENT_SIZE)
		array->extents[i] = (struct check_extent){ check_le64(at) << 8 >> 8, at[7] };
}

static bool has_right_counts(const struct check_array *array, uint32_t length, struct check_result *result)
{
	bool is_mirror = array->level == CHECK_RAID1, is_concat = array->level == CHECK_CONCAT;
	uint32_t needed = FIXED_SIZE + array->slot_count * SLOT_SIZE + array->extent_count * EXTENT_SIZE;

	return check_within(result, "the level", array->level, 0, CHECK_CONCAT) &&
	       check_within(result, "the number of slots", array->slot_count, is_mirror ? 2 : 1,
			    is_mirror ? MIRRORS_MAX : CHECK_SLOTS_MAX) &&
	       check_within(result, "the number of extents", array->extent_count, is_concat,
			    is_concat ? CHECK_EXTENTS_MAX : 0) &&
	       check_within(result, "the length", length, needed, needed) &&
	       (array->slot == CHECK_SIDE_FILE ||
		check_within(result, "the disk's slot", array->slot, 0, array->slot_count - 1U));
}

static bool has_right_extents(const struct check_array *array, struct check_result *result)
{
	bool has_extent[CHECK_SLOTS_MAX] = { 0 };
	uint64_t sum = 0;

	for (const struct check_extent *at = array->extents; at < array->extents + array->extent_count;
	     at++) {
		if (!check_within(result, "an extent's slot", at->slot, 0, array->slot_count - 1U) ||
		    !check_within(result, "an extent's size", at->blocks, 1, array->size - sum) ||
		    !check_rule(result, at->blocks % array->strip_size == 0, "an extent is not whole strips"))
			return false;
		sum += at->blocks;
		has_extent[at->slot] = true;
	}
	for (unsigned slot = 0; slot < array->slot_count; slot++)
		if (!check_rule(result, has_extent[slot], "slot %u has no extent", slot))
			return false;
	return check_within(result, "the sum of the extents", sum, array->size, array->size);
}

static bool has_right_shape(const struct check_array *array, struct check_result *result)
{
	if (array->level == CHECK_RAID1)
		return check_within(result, "the data's size", array->data_size, array->size, array->size) &&
		       check_within(result, "the strip size", array->strip_size, 0, 0) &&
		       check_power_of_2(result, "the region size", array->region_size, 1,
					REGION_BYTES_MAX / array->block_size) &&
		       check_within(result, "the number of regions", check_array_regions(array), 1,
				    CHECK_REGIONS_MAX);
	if (!check_within(result, "the region size", array->region_size, 0, 0) ||
	    !check_power_of_2(result, "the strip size", array->strip_size, 1, array->size) ||
	    !check_power_of_2(result, "a stripe's block size", array->block_size, SECTOR, BLOCK_SIZE_MAX))
		return false;
	if (array->level == CHECK_CONCAT)
		return check_within(result, "the data's size", array->data_size, 0, 0) &&
		       has_right_extents(array, result);
	return check_rule(result,
			  array->size % array->slot_count == 0 &&
				  array->data_size == array->size / array->slot_count &&
				  array->data_size % array->strip_size == 0,
			  "the array's size is not the same number of strips from each member");
}

static bool is_right_slot(const struct check_array *array, const struct check_slot *slot,
			  struct check_result *result)
{
	if (array->level != CHECK_RAID1)
		return check_within(result, "the state", slot->state, CHECK_CURRENT, CHECK_CURRENT);
	return check_within(result, "the state", slot->state, CHECK_EMPTY, CHECK_SEPARATE) &&
	       (slot->given == CHECK_ALL_GIVEN || check_within(result, "the number of regions given",
							       slot->given, 0, check_array_regions(array))) &&
	       check_rule(result,
			  slot->state != CHECK_CURRENT ||
				  (slot->given == CHECK_ALL_GIVEN && !(slot->flags & CHECK_RETIRED)),
			  "it is current, but lacks regions or was removed");
}

static bool has_right_slots(const struct check_array *array, struct check_result *result)
{
	unsigned current = 0;

	for (unsigned i = 0; i < array->slot_count; i++) {
		if (!is_right_slot(array, &array->slots[i], result))
			return check_locate(result, "slot %u", i);
		current += array->slots[i].state == CHECK_CURRENT;
	}
	return check_rule(result, current, "no slot is current");
}

static bool follows_rules(struct check_array *array, const uint8_t *bytes, struct check_result *result)
{
	bool has_superblocks = check_le32(bytes + 20) & CHECK_HAS_SUPERBLOCKS;

	decode_fixed_part(array, bytes);
	if (!check_within(result, "the version", check_le32(bytes + 12), 1, 1) ||
	    !check_within(result, "the field of flags", array->flags, 0, 2 * CHECK_TAKEN_OVER - 1) ||
	    !check_within(result, "the generation", array->stamp.generation, 1, INT64_MAX) ||
	    !has_right_counts(array, check_le32(bytes + 16), result) ||
	    !check_within(result, "the block size", array->block_size, SECTOR, BLOCK_SIZE_MAX))
		return false;
	decode_tables(array, bytes);

	uint64_t offset =
		has_superblocks ? check_round_up(METADATA_SIZE, array->block_size) / array->block_size : 0;

	return check_rule(result, array->block_size % SECTOR == 0,
			  "the block size is not a multiple of 512") &&
	       check_rule(result, array->name[0] && memchr(array->name, 0, CHECK_NAME_SIZE),
			  "the name is empty or has no end") &&
	       check_rule(result, !check_is_zero(array->uuid, CHECK_UUID_SIZE), "the UUID is null") &&
	       check_rule(result, has_superblocks || array->slot == CHECK_SIDE_FILE,
			  "it is on a member of an array without superblocks") &&
	       check_within(result, "the data's offset", array->data_offset, offset, offset) &&
	       check_within(result, "the array's size", array->size, 1, INT64_MAX / array->block_size) &&
	       has_right_shape(array, result) && has_right_slots(array, result);
}

/* Chooses between copies of which at least one has a right CRC. */
static bool choose_copy(struct check_array *array, const struct copy *copies, struct check_result *result)
{
	unsigned newer =
		copies[0].fault || (!copies[1].fault && stamp_at(copies[1].bytes + 104).generation >=
								stamp_at(copies[0].bytes + 104).generation);
	struct check_result ignored;

	array->copy = newer;
	array->other_copy_fault = copies[!newer].fault;
	if (follows_rules(array, copies[newer].bytes, result))
		return true;
	if (copies[!newer].fault || !follows_rules(array, copies[!newer].bytes, &ignored))
		return check_locate(result, "the array's header %u at byte %" PRIu64, newer,
				    copies[newer].offset);
	array->copy = !newer;
	array->other_copy_fault = "a field that breaks the format's rules";
	check_conclude(result, CHECK_WHOLE, "%s", "");
	return true;
}

bool check_array_load(struct check_array *array, const struct check_disk *disk, struct check_result *result)
{
	struct copy copies[2];

	result->verdict = CHECK_WHOLE;
	result->finding[0] = '\0';
	if (!read_copy(&copies[0], 0, disk, result) || !find_second_copy(&copies[1], disk, result))
		return false;
	if (copies[0].fault == no_magic && copies[1].fault == no_magic)
		return check_conclude(result, CHECK_ABSENT, "%s", "");
	if (copies[0].fault && copies[1].fault)
		return check_conclude(result, CHECK_DAMAGED,
				      "the array's header 0 has %s, and header 1 at byte %" PRIu64 " has %s",
				      copies[0].fault, copies[1].offset, copies[1].fault);
	for (unsigned i = 0; i < 2; i++)
		if (!copies[i].fault && check_le32(copies[i].bytes + 12) > 1)
			return check_conclude(
				result, CHECK_TOO_NEW,
				"the array has version %u, and this program knows only version 1",
				check_le32(copies[i].bytes + 12));
	return choose_copy(array, copies, result);
}
