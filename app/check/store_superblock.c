/* A store's label and superblocks. */
#include "store.h"

#include <string.h>

#define SECTOR 512
#define COPY_SPACING 65536U
#define DATA_OFFSET_MIN 196608U
#define LAYERS_MAX 65535U

static bool has_right_crc(const uint8_t *sector)
{
	return check_le32(sector + 8) == check_crc(0, sector + 12, SECTOR - 12);
}

/* What lies beyond the disk's end reads as zeros, and so has no magic. */
static bool read_sector(const struct check_store *store, uint64_t offset, uint8_t *sector)
{
	memset(sector, 0, SECTOR);
	return store->disk->size < offset + SECTOR ||
	       check_read(store->disk, offset, sector, SECTOR, store->result);
}

static bool conclude_absent(const struct check_store *store)
{
	uint8_t sector[SECTOR];

	for (unsigned copy = 0; copy < 2; copy++) {
		if (!read_sector(store, (copy + 1) * COPY_SPACING, sector))
			return false;
		if (!memcmp(sector, "NVLVSUPR", 8) && has_right_crc(sector))
			return check_conclude(
				store->result, CHECK_ABSENT,
				"there is no store's label at byte 0, but its superblock %u is left: "
				"the store was deleted or overwritten, or never completed",
				copy);
	}
	return check_conclude(store->result, CHECK_ABSENT, "%s", "");
}

static bool read_label(struct check_store *store)
{
	uint8_t label[SECTOR];

	if (!read_sector(store, 0, label))
		return false;
	if (memcmp(label, "NVLVSTOR", 8) != 0)
		return conclude_absent(store);
	if (!check_rule(store->result, has_right_crc(label), "the label at byte 0 has a wrong CRC"))
		return false;
	memcpy(store->uuid, label + 16, CHECK_UUID_SIZE);
	return check_rule(store->result, !check_is_zero(store->uuid, CHECK_UUID_SIZE),
			  "the label at byte 0 has a null UUID");
}

static const char *fault_of_copy(const struct check_store *store, const uint8_t *copy)
{
	if (memcmp(copy, "NVLVSUPR", 8) != 0)
		return "no magic";
	if (!has_right_crc(copy))
		return "a wrong CRC";
	return memcmp(copy + 16, store->uuid, CHECK_UUID_SIZE) != 0 ? "another store's UUID" : NULL;
}

static struct check_superblock decode(const uint8_t *copy)
{
	return (struct check_superblock){
		.version = check_le32(copy + 12),
		.generation = check_le64(copy + 32),
		.read_features = check_le64(copy + 40),
		.write_features = check_le64(copy + 48),
		.size = check_le64(copy + 56),
		.block_size = check_le32(copy + 64),
		.page_size = check_le32(copy + 68),
		.cluster_size = check_le32(copy + 72),
		.cluster_count = check_le32(copy + 76),
		.data_offset = check_le64(copy + 80),
		.area_offset = check_le64(copy + 88),
		.area_size = check_le64(copy + 96),
		.log_id = check_le64(copy + 104),
		.checkpoint_size = check_le64(copy + 112),
		.log_size = check_le64(copy + 120),
		.area = check_le32(copy + 128),
		.layers_max = check_le32(copy + 132),
	};
}

static bool is_whole_pages(const struct check_store *store, const char *field, uint64_t value, uint64_t least,
			   uint64_t most)
{
	return check_within(store->result, field, value, least, most) &&
	       check_rule(store->result, value % store->super.page_size == 0,
			  "%s is %" PRIu64 ", which is not a multiple of page_size", field, value);
}

/* Each field is bounded by those before it, so no sum overflows: a disk has fewer than 2^63 bytes. */
static bool follows_rules(const struct check_store *store)
{
	const struct check_superblock *super = &store->super;
	struct check_result *result = store->result;
	uint64_t data_size = (uint64_t)super->cluster_count * super->cluster_size;

	return check_rule(result, super->size <= store->disk->size,
			  "size is %" PRIu64 ", but the disk has only %" PRIu64 " bytes", super->size,
			  store->disk->size) &&
	       check_power_of_2(result, "page_size", super->page_size, 4096, 65536) &&
	       check_power_of_2(result, "block_size", super->block_size, 512, super->page_size) &&
	       is_whole_pages(store, "cluster_size", super->cluster_size, super->page_size, 1U << 30) &&
	       check_within(result, "cluster_count", super->cluster_count, 1, CHECK_CLUSTERS_MAX) &&
	       is_whole_pages(store, "data_offset", super->data_offset, DATA_OFFSET_MIN, super->size) &&
	       is_whole_pages(store, "area_offset", super->area_offset, super->data_offset + data_size,
			      super->size) &&
	       is_whole_pages(store, "area_size", super->area_size, 0,
			      (super->size - super->area_offset) / 2) &&
	       is_whole_pages(store, "log_size", super->log_size, 0, super->area_size) &&
	       is_whole_pages(store, "checkpoint_size", super->checkpoint_size, 1, super->log_size) &&
	       check_within(result, "area", super->area, 0, 1) &&
	       check_within(result, "layers_max", super->layers_max, 1, LAYERS_MAX);
}

bool check_store_read_superblock(struct check_store *store)
{
	uint8_t copies[2][SECTOR];

	if (!read_label(store) || !read_sector(store, COPY_SPACING, copies[0]) ||
	    !read_sector(store, 2 * COPY_SPACING, copies[1]))
		return false;

	const char *faults[2] = { fault_of_copy(store, copies[0]), fault_of_copy(store, copies[1]) };

	if (faults[0] && faults[1])
		return check_conclude(store->result, CHECK_DAMAGED,
				      "superblock 0 at byte %u has %s, and superblock 1 at byte %u has %s",
				      COPY_SPACING, faults[0], 2 * COPY_SPACING, faults[1]);
	store->copy =
		faults[0] || (!faults[1] && decode(copies[1]).generation > decode(copies[0]).generation);
	store->other_copy_fault = faults[!store->copy];
	store->super = decode(copies[store->copy]);
	if (store->super.version != 1)
		return check_conclude(store->result, CHECK_TOO_NEW,
				      "the store has version %u, and this program knows only version 1",
				      store->super.version);
	if (store->super.read_features)
		return check_conclude(store->result, CHECK_TOO_NEW,
				      "the store has the read_features %#" PRIx64
				      ", which this program does not know",
				      store->super.read_features);
	return follows_rules(store) || check_locate(store->result, "superblock %u at byte %u", store->copy,
						    (store->copy + 1) * COPY_SPACING);
}
