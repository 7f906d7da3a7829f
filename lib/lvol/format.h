/* What a store keeps on its disk. docs/volume-format.md defines each field. Released stores must open for
 * ever, so nothing here may change its meaning. */
#pragma once

#include "lvol/lvol.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the structs are written as they are");

#define LV_LABEL_MAGIC "NVLVSTOR"
#define LV_SUPER_MAGIC "NVLVSUPR"
#define LV_COMMIT_MAGIC "NVLVCOMT"
#define LV_VERSION 1U

#define LV_PAGE_MIN (4 * KIB)
#define LV_PAGE_MAX (64 * KIB)
#define LV_SUPER_OFFSET(copy) ((uint64_t)((copy) + 1) * LV_PAGE_MAX)
/* The label and both superblocks. */
#define LV_HEAD_SIZE ((size_t)3 * LV_PAGE_MAX)

#define LV_NONE UINT32_MAX
#define LV_LAYERS_MAX 65535U
#define LV_SIZE_SUM_MAX (UINT64_C(1) << 34)
/* A store may have this many more holes than it has clusters. */
#define LV_EXTRA_HOLES 1024U

/* The label, a superblock and a commit each start with this. The CRC covers all that follows it. */
struct lv_stamp {
	char magic[8];
	uint32_t crc;
};

struct lv_label {
	struct lv_stamp stamp;
	uint32_t reserved;
	struct nvl_uuid uuid;
	uint8_t unused[480];
};

struct lv_super {
	struct lv_stamp stamp;
	uint32_t version;
	struct nvl_uuid uuid;
	uint64_t generation, read_features, write_features, size;
	uint32_t block_size, page_size, cluster_size, cluster_count;
	uint64_t data_offset, area_offset, area_size;
	uint64_t log_id, checkpoint_size, log_size;
	uint32_t area, layers_max;
	uint8_t unused[376];
};

struct lv_commit {
	struct lv_stamp stamp;
	uint32_t length;
	uint64_t log_id, sequence;
};

enum lv_record_type { LV_STORE = 1, LV_LAYER, LV_REMOVE, LV_ASSIGN, LV_PIECES, LV_DROP, LV_MOVE };

/* The start of each record, and the whole of REMOVE. */
struct lv_record {
	uint16_t type, length;
	uint32_t layer;
};

struct lv_store_record {
	struct lv_record head;
	uint32_t clear_method, reserved;
	char name[NVL_LVOL_NAME_SIZE];
};

enum lv_layer_flag {
	LV_READ_ONLY = 1 << 0,
	LV_THICK = 1 << 1,
	LV_SNAPSHOT = 1 << 2,
	LV_HIDDEN = 1 << 3,
	LV_INFLATING = 1 << 4,
	LV_LAYER_FLAGS = (1 << 5) - 1,
};

struct lv_layer_record {
	struct lv_record head;
	uint32_t flags, clear_method, size, backing, backed, reserved;
	uint64_t serial, created;
	struct nvl_uuid uuid, external;
	char name[NVL_LVOL_NAME_SIZE];
};

enum lv_entry_flag { LV_OPAQUE = 1 << 0, LV_ALL_PIECES = 1 << 1 };

struct lv_assign_record {
	struct lv_record head;
	uint32_t index, cluster, count, flags;
};

/* Its words follow it. */
struct lv_pieces_record {
	struct lv_record head;
	uint32_t index, cluster, first_word, flags;
};

struct lv_drop_record {
	struct lv_record head;
	uint32_t index, count;
};

struct lv_move_record {
	struct lv_record head;
	uint32_t index, to;
};

_Static_assert(sizeof(struct lv_label) == 512 && sizeof(struct lv_super) == 512, "one sector each");
_Static_assert(offsetof(struct lv_super, layers_max) == 132 && sizeof(struct lv_commit) == 32, "no padding");
_Static_assert(sizeof(struct lv_store_record) == 80 && sizeof(struct lv_layer_record) == 144, "no padding");
_Static_assert(sizeof(struct lv_assign_record) == 24 && sizeof(struct lv_pieces_record) == 24, "no padding");

#define LV_HEAD(type, record, layer) ((struct lv_record){ (type), sizeof(record), (layer) })

/* `len` is that of the whole label, superblock or commit. */
void nvl_lv_stamp(struct lv_stamp *stamp, const char *magic, size_t len);
bool nvl_lv_has_magic(const struct lv_stamp *stamp, const char *magic);
bool nvl_lv_is_intact(const struct lv_stamp *stamp, const char *magic, size_t len);

/* Fills in the header of a commit whose records follow it. */
void nvl_lv_finish_commit(void *commit, size_t len, uint64_t log_id, uint64_t sequence);

uint64_t nvl_lv_new_log_id(void);

static inline uint64_t nvl_lv_log_offset(const struct lv_super *super)
{
	return super->area_offset + super->area * super->area_size;
}

/* How many 64-bit words hold one bit for each piece of a cluster. */
static inline uint32_t nvl_lv_word_count(const struct lv_super *super)
{
	return (super->cluster_size / super->page_size + 63) / 64;
}

/* Returns the name of the first field that breaks a rule, or NULL. */
const char *nvl_lv_check_super(const struct lv_super *super);

/* Divides a disk into clusters and areas, given the sizes of a page and a cluster, and `data_offset`. Returns
 * how many clusters fit; `super` gets at most NVL_LVS_CLUSTERS_MAX. */
uint64_t nvl_lv_plan(struct lv_super *super, uint64_t disk_size);

/* The disk size at which nvl_lv_plan reaches NVL_LVS_CLUSTERS_MAX. */
uint64_t nvl_lv_largest_size(const struct lv_super *super);

/* A commit that is being put together in memory. A zeroed one is empty. */
struct lv_records {
	uint8_t *bytes; /* they start with room for the header */
	size_t len, room;
	bool lacks_memory;
};

void nvl_lv_records_reset(struct lv_records *records);
void nvl_lv_records_add(struct lv_records *records, const struct lv_record *record);

static inline bool nvl_lv_records_are_empty(const struct lv_records *records)
{
	return records->len <= sizeof(struct lv_commit);
}
