/* Describing one disk of an array, or several together, and looking for a store behind a mirror's header. */
#include "array.h"
#include "store.h"

#include <stdlib.h>

static const char *const level_names[] = { "raid0", "raid1", "concat" };
static const char *const standing_names[] = {
	[CHECK_EMPTY] = "empty",
	[CHECK_CURRENT] = "current",
	[CHECK_STALE] = "stale",
	[CHECK_REBUILDING] = "being rebuilt",
	[CHECK_SEPARATE] = "written separately",
	[CHECK_RESTORED] = "restored from an old copy",
	[CHECK_REPLACED] = "no longer a member",
};

static void list_name(const struct check_array *array, const char *heading, FILE *out)
{
	char uuid[CHECK_UUID_TEXT_SIZE], name[CHECK_NAME_TEXT_SIZE];

	fprintf(out, "%-9s %s, %s\n", heading, check_name_text(array->name, name),
		check_uuid_text(array->uuid, uuid));
}

static void list_slot(const struct check_array *array, unsigned number, FILE *out)
{
	const struct check_slot *slot = &array->slots[number];
	char uuid[CHECK_UUID_TEXT_SIZE];

	fprintf(out, "%4u  %s  %s", number, check_uuid_text(slot->uuid, uuid), standing_names[slot->state]);
	if (array->level == CHECK_RAID1 && slot->state != CHECK_EMPTY && slot->given != CHECK_ALL_GIVEN)
		fprintf(out, ", has %" PRIu64 " of %" PRIu64 " regions", slot->given,
			check_array_regions(array));
	fprintf(out, "%s%s%s%s\n", slot->flags & CHECK_REMOTE ? ", remote" : "",
		slot->flags & CHECK_RETIRED ? ", removed by the admin" : "",
		slot->flags & CHECK_IN_RAM ? ", in RAM" : "", number == array->slot ? " (this disk)" : "");
}

static void list_bitmap(const struct check_array *array, const struct check_bitmap *bitmap, FILE *out)
{
	uint64_t dirty = 0;

	for (uint64_t region = 0; region < check_array_regions(array); region++)
		dirty += check_bitmap_has(bitmap, region);
	fprintf(out, "Bitmap:   %" PRIu64 " of %" PRIu64 " regions dirty; a region has %" PRIu64 " bytes\n",
		dirty, check_array_regions(array), array->region_size * array->block_size);
}

/* None of this is damage. */
static void list_notes(const struct check_array *array, const struct check_bitmap *bitmap, FILE *out)
{
	if (array->other_copy_fault)
		fprintf(out,
			"Note: header %u has %s. A power cut can leave it so; the next start mends it.\n",
			!array->copy, array->other_copy_fault);
	if (bitmap->unsound_sectors)
		fprintf(out, "Note: %u of the bitmap's sectors have a wrong CRC, and count as dirty.\n",
			bitmap->unsound_sectors);
	if (array->flags & CHECK_FORCED)
		fputs("Note: the array's last start was forced.\n", out);
	if (array->flags & CHECK_TAKEN_OVER)
		fputs("Note: another machine has taken the array over.\n", out);
}

static void list_array(const struct check_array *array, const struct check_bitmap *bitmap, FILE *out)
{
	list_name(array, "Array:", out);
	fprintf(out,
		"Layout:   %s, %" PRIu64 " bytes from byte %" PRIu64 " of each member; a block has %u bytes",
		level_names[array->level], array->size * array->block_size,
		array->data_offset * array->block_size, array->block_size);
	if (array->level == CHECK_RAID0)
		fprintf(out, ", and a strip %" PRIu64, array->strip_size * array->block_size);
	fprintf(out, "\nHeader:   generation %" PRIu64 "%s\n", array->stamp.generation,
		array->slot == CHECK_SIDE_FILE ? ", in a side file" : "");
	if (check_array_has_bitmap(array))
		list_bitmap(array, bitmap, out);
	fprintf(out, "%4s  %-36s  %s\n", "SLOT", "DISK", "STATE");
	for (unsigned number = 0; number < array->slot_count; number++)
		list_slot(array, number, out);
	list_notes(array, bitmap, out);
}

static bool holds_its_data(const struct check_array *array, const struct check_disk *disk,
			   struct check_result *result)
{
	uint64_t blocks = array->data_offset + array->data_size;

	for (unsigned i = 0; i < array->extent_count; i++)
		blocks += array->extents[i].slot == array->slot ? array->extents[i].blocks : 0;
	return array->slot == CHECK_SIDE_FILE ||
	       check_rule(result, disk->size >= blocks * array->block_size,
			  "the array needs %" PRIu64 " bytes of this member, which has only %" PRIu64,
			  blocks * array->block_size, disk->size);
}

struct data_part {
	const struct check_disk *member;
	uint64_t offset;
};

static int read_data(void *context, uint64_t offset, void *to, size_t len)
{
	const struct data_part *part = context;

	return part->member->read(part->member->context, part->offset + offset, to, len);
}

/* Only a mirror's current member has all of the array's blocks. */
static void check_contents(const struct check_array *array, const struct check_disk *disk,
			   const struct check_request *request, struct check_result *result)
{
	struct data_part part = { disk, array->data_offset * array->block_size };
	struct check_disk data = { array->size * array->block_size, read_data, &part };

	if (array->level != CHECK_RAID1 || array->slot == CHECK_SIDE_FILE ||
	    array->slots[array->slot].state != CHECK_CURRENT) {
		if (request->volume)
			check_conclude(result, CHECK_FAILED,
				       "only a current member of a mirror has all of the array's data");
		return;
	}
	check_store_format(&data, request, result);
	check_locate(result, "the store in the array, whose bytes count from %" PRIu64, part.offset);
	if (result->verdict == CHECK_ABSENT && request->volume)
		check_conclude(result, CHECK_FAILED, "the array holds no store");
	else if (result->verdict == CHECK_ABSENT)
		check_conclude(result, CHECK_WHOLE, "%s", "");
}

void check_array_format(const struct check_disk *disk, const struct check_request *request,
			struct check_result *result)
{
	struct check_bitmap *bitmap = calloc(1, sizeof(*bitmap));
	struct check_array array;

	if (!bitmap) {
		check_out_of_memory(result);
	} else if (check_array_load(&array, disk, result) && holds_its_data(&array, disk, result) &&
		   (!check_array_has_bitmap(&array) || check_bitmap_add(bitmap, &array, disk, result))) {
		if (request->listing)
			list_array(&array, bitmap, request->listing);
		check_contents(&array, disk, request, result);
	}
	free(bitmap);
}

static void list_absent_members(const struct check_array *newest, const bool *is_given, FILE *out)
{
	bool may_be_newer = false;

	for (unsigned slot = 0; slot < newest->slot_count; slot++) {
		uint8_t state = newest->slots[slot].state;

		if (is_given[slot])
			continue;
		fprintf(out, "%4u  %-25s  %s\n", slot, standing_names[state],
			state == CHECK_EMPTY ? "-" : "(not given)");
		may_be_newer |= state == CHECK_CURRENT || state == CHECK_REBUILDING;
	}
	if (may_be_newer && newest->level == CHECK_RAID1 && newest->slot != CHECK_SIDE_FILE)
		fputs("Note: a member that was not given may be newer. The array's side file can tell.\n",
		      out);
}

void check_array_compare(const struct check_array *const *headers, const char *const *paths, unsigned count,
			 FILE *listing, struct check_result *result)
{
	const struct check_array *newest = check_array_newest(headers, count);
	bool is_given[CHECK_SLOTS_MAX] = { 0 };
	char name[CHECK_NAME_TEXT_SIZE];

	check_conclude(result, CHECK_WHOLE, "%s", "");
	if (listing) {
		list_name(newest, "Together:", listing);
		fprintf(listing, "%4s  %-25s  %s\n", "SLOT", "STATE", "FILE");
	}
	for (unsigned i = 0; i < count; i++) {
		if (headers[i]->slot == CHECK_SIDE_FILE)
			continue;

		enum check_standing standing = check_array_standing(newest, headers[i]);

		is_given[headers[i]->slot] |= standing != CHECK_REPLACED;
		if (listing)
			fprintf(listing, "%4u  %-25s  %s\n", headers[i]->slot, standing_names[standing],
				paths[i]);
		if (standing == CHECK_SEPARATE)
			check_conclude(result, CHECK_DAMAGED,
				       "%s was written separately from the other disks of array '%s'",
				       paths[i], check_name_text(newest->name, name));
	}
	if (listing)
		list_absent_members(newest, is_given, listing);
}
