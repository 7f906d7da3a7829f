/* A volume store, as docs/volume-format.md defines it. The fields have that page's names. */
#pragma once

#include "entries.h"

#define CHECK_CLUSTERS_MAX (1U << 26)

enum check_layer_flag {
	CHECK_READ_ONLY = 1,
	CHECK_THICK = 2,
	CHECK_SNAPSHOT = 4,
	CHECK_HIDDEN = 8,
	CHECK_INFLATING = 16,
};

struct check_superblock {
	uint64_t generation, read_features, write_features, size;
	uint32_t version, block_size, page_size, cluster_size, cluster_count;
	uint64_t data_offset, area_offset, area_size, log_id, checkpoint_size, log_size;
	uint32_t area, layers_max;
};

struct check_layer {
	uint32_t number, flags, clear_method, size, backing, backed;
	uint64_t serial, created;
	uint8_t uuid[CHECK_UUID_SIZE], external[CHECK_UUID_SIZE];
	char name[CHECK_NAME_SIZE]; /* empty if it is hidden */

	struct check_entries entries;
	uint32_t clusters; /* how many of its entries are not holes */
	uint32_t dependants;
};

struct check_store {
	const struct check_disk *disk;
	struct check_result *result;

	uint8_t uuid[CHECK_UUID_SIZE];
	struct check_superblock super;
	unsigned copy;		      /* the superblock that counts */
	const char *other_copy_fault; /* NULL if the other one is intact */

	uint64_t commits, log_end; /* the end is in bytes from the log's start */
	bool is_sealed;		   /* the last commit has no records, or belongs to the checkpoint */

	char name[CHECK_NAME_SIZE];
	uint32_t clear_method;
	struct check_layer **layers; /* by number; NULL where there is none */
	uint32_t highest_layer;	     /* that has ever existed */
	uint8_t *cluster_is_used;    /* a bit for each */
	uint32_t used_clusters, holes;
	uint64_t sum_of_sizes;

	struct check_layer **volumes; /* in the order of `serial`; only if the store is whole */
	uint32_t volume_count;
};

/* Returns whether the store is whole. Call check_store_free in either case. */
bool check_store_load(struct check_store *store, const struct check_disk *disk, struct check_result *result);
void check_store_free(struct check_store *store);

/* Where a piece of a layer is. */
struct check_place {
	enum { CHECK_ZEROS, CHECK_ON_DISK, CHECK_EXTERNAL } kind;
	uint64_t offset; /* of the byte that was asked for, on the store's disk or on the external one */
	const uint8_t *external; /* that disk's UUID */
};

struct check_place check_store_find(const struct check_store *store, const struct check_layer *layer,
				    uint64_t offset);

/* The parent as users see it. Without one, `*external` is the UUID of the external parent, or NULL. */
const struct check_layer *check_store_parent(const struct check_store *store, const struct check_layer *layer,
					     const uint8_t **external);

check_format_fn check_store_format;

/* The steps of check_store_load. */
bool check_store_read_superblock(struct check_store *store);
bool check_store_replay(struct check_store *store);
bool check_store_apply(struct check_store *store, const uint8_t *record);

/* Returns NULL for a type that does not exist. */
const char *check_record_name(uint16_t type);

static inline uint64_t check_log_offset(const struct check_superblock *super)
{
	return super->area_offset + super->area * super->area_size;
}
