/* Checksums, the rules of a superblock, and how a disk is divided. */
#include "lvol/format.h"

#include "pdu/digest.h"

#include <stdlib.h>

#define BYTES_PER_LAYER (16 * KIB)
#define LAYERS_MIN 64U
#define JOURNAL_SHARE 256U
#define JOURNAL_MIN (64 * KIB)
#define JOURNAL_MAX (32 * MIB)
#define RECORDS_ROOM_KEPT (64 * KIB)

static uint32_t crc_of(const struct lv_stamp *stamp, size_t len)
{
	const uint8_t *bytes = (const uint8_t *)stamp;
	uint32_t crc = 0;

	/* The library takes less than 2 GiB at a time. */
	for (size_t at = sizeof(*stamp), step; at < len; at += step) {
		step = NVL_MIN(len - at, 1024 * MIB);
		crc = nvl_digest_continue(crc, bytes + at, step);
	}
	return crc;
}

void nvl_lv_stamp(struct lv_stamp *stamp, const char *magic, size_t len)
{
	memcpy(stamp->magic, magic, sizeof(stamp->magic));
	stamp->crc = crc_of(stamp, len);
}

bool nvl_lv_has_magic(const struct lv_stamp *stamp, const char *magic)
{
	return !memcmp(stamp->magic, magic, sizeof(stamp->magic));
}

bool nvl_lv_is_intact(const struct lv_stamp *stamp, const char *magic, size_t len)
{
	return nvl_lv_has_magic(stamp, magic) && stamp->crc == crc_of(stamp, len);
}

void nvl_lv_finish_commit(void *commit, size_t len, uint64_t log_id, uint64_t sequence)
{
	struct lv_commit *header = commit;

	*header = (struct lv_commit){ .length = (uint32_t)len, .log_id = log_id, .sequence = sequence };
	nvl_lv_stamp(&header->stamp, LV_COMMIT_MAGIC, len);
}

uint64_t nvl_lv_new_log_id(void)
{
	struct nvl_uuid random;
	uint64_t halves[2];

	nvl_uuid_random(&random);
	memcpy(halves, random.bytes, sizeof(halves));
	return halves[0] ^ halves[1];
}

static const char *check_units(const struct lv_super *super)
{
	uint32_t page = super->page_size;

	if (!nvl_is_power_of_2(page) || page < LV_PAGE_MIN || page > LV_PAGE_MAX)
		return "page_size";
	if (!nvl_is_power_of_2(super->block_size) || super->block_size < 512 || super->block_size > page)
		return "block_size";
	if (!super->cluster_size || super->cluster_size % page || super->cluster_size > NVL_LVS_CLUSTER_MAX)
		return "cluster_size";
	if (!super->cluster_count || super->cluster_count > NVL_LVS_CLUSTERS_MAX)
		return "cluster_count";
	if (!super->layers_max || super->layers_max > LV_LAYERS_MAX)
		return "layers_max";
	return super->area > 1 ? "area" : NULL;
}

const char *nvl_lv_check_super(const struct lv_super *super)
{
	const char *field = check_units(super);
	uint64_t data_size = (uint64_t)super->cluster_count * super->cluster_size;
	uint32_t page = super->page_size;

	if (field)
		return field;
	if (super->data_offset % page || super->data_offset < LV_HEAD_SIZE ||
	    super->data_offset > super->size)
		return "data_offset";
	if (super->area_offset % page || super->area_offset > super->size ||
	    super->area_offset < super->data_offset || super->area_offset - super->data_offset < data_size)
		return "area_offset";
	if (super->area_size % page || super->area_size > (super->size - super->area_offset) / 2)
		return "area_size";
	if (super->log_size % page || super->log_size > super->area_size)
		return "log_size";
	if (!super->checkpoint_size || super->checkpoint_size % page ||
	    super->checkpoint_size > super->log_size)
		return "checkpoint_size";
	return NULL;
}

/* A record does not cross the end of a commit, and a commit fills whole pages. A quarter more covers that. */
static uint64_t with_slack(uint64_t bytes)
{
	return bytes + (bytes + 3) / 4;
}

/* An area holds the largest checkpoint that there can be, so a full store can always write one. Each cluster
 * may be partly written, and allows one hole. */
static uint64_t area_bytes_per_cluster(const struct lv_super *super)
{
	return with_slack(sizeof(struct lv_pieces_record) + sizeof(uint64_t) * nvl_lv_word_count(super) +
			  sizeof(struct lv_assign_record));
}

static uint64_t fixed_area_bytes(const struct lv_super *super, uint32_t layers_max, uint64_t disk_size)
{
	uint64_t journal = NVL_MAX(NVL_MIN(disk_size / JOURNAL_SHARE, JOURNAL_MAX), JOURNAL_MIN);
	uint64_t records = sizeof(struct lv_store_record) + layers_max * sizeof(struct lv_layer_record) +
			   LV_EXTRA_HOLES * sizeof(struct lv_assign_record);

	return with_slack(records) + journal + (uint64_t)3 * super->page_size;
}

uint64_t nvl_lv_plan(struct lv_super *super, uint64_t disk_size)
{
	uint32_t layers =
		(uint32_t)NVL_MAX(NVL_MIN(disk_size / BYTES_PER_LAYER, NVL_LVS_VOLUMES_MAX), LAYERS_MIN);

	super->layers_max = NVL_MAX(super->layers_max, layers);

	uint64_t fixed = fixed_area_bytes(super, super->layers_max, disk_size);
	uint64_t per_cluster = area_bytes_per_cluster(super);
	uint64_t overhead = super->data_offset + 2 * (fixed + super->page_size);
	uint64_t fitting =
		(disk_size - NVL_MIN(overhead, disk_size)) / (super->cluster_size + 2 * per_cluster);

	super->cluster_count = (uint32_t)NVL_MIN(fitting, NVL_LVS_CLUSTERS_MAX);
	super->area_offset = super->data_offset + (uint64_t)super->cluster_count * super->cluster_size;
	super->area_size = NVL_ROUND_UP(fixed + per_cluster * super->cluster_count, super->page_size);
	super->size = super->area_offset + 2 * super->area_size;
	return fitting;
}

uint64_t nvl_lv_largest_size(const struct lv_super *super)
{
	uint64_t fixed = fixed_area_bytes(super, NVL_LVS_VOLUMES_MAX, UINT64_MAX);

	return super->data_offset + 2 * (fixed + super->page_size) +
	       NVL_LVS_CLUSTERS_MAX * (super->cluster_size + 2 * area_bytes_per_cluster(super));
}

static bool make_room(struct lv_records *records, size_t len)
{
	if (len <= records->room)
		return true;

	size_t room = NVL_MAX(2 * len, 4 * KIB);
	uint8_t *bytes = realloc(records->bytes, room);

	if (!bytes) {
		records->lacks_memory = true;
		return false;
	}
	records->bytes = bytes;
	records->room = room;
	return true;
}

void nvl_lv_records_reset(struct lv_records *records)
{
	if (records->room > RECORDS_ROOM_KEPT) {
		free(records->bytes);
		*records = (struct lv_records){ 0 };
	}
	records->lacks_memory = false;
	records->len = sizeof(struct lv_commit);
	make_room(records, records->len);
}

void nvl_lv_records_add(struct lv_records *records, const struct lv_record *record)
{
	if (!make_room(records, records->len + record->length))
		return;
	memcpy(records->bytes + records->len, record, record->length);
	records->len += record->length;
}
