/* The state of a store in memory: layers, their entries, and which clusters are in use.
 *
 * Each layer has a table that gives, for each index, the topmost entry that the layer sees: its own, or that
 * of the nearest ancestor with one. So the length of a chain of snapshots costs nothing. A layer shares each
 * leaf of its table with its backing layer until it has an entry of its own there. A partly written entry
 * points to the next one below it, and long runs of those have shortcuts.
 *
 * One thread at a time changes the map. Any reactor reads it without a lock, and keeps no pointer into it
 * beyond its turn. Every single store of a change leaves a map that reads correctly, and what a change
 * unlinks is only retired: reclaim.c frees it later. */
#pragma once

#include "lvol/format.h"

#define LV_LEAF_SHIFT 8
#define LV_LEAF_SLOTS (1U << LV_LEAF_SHIFT)

/* The start of everything that can be retired. */
struct lv_garbage {
	struct lv_garbage *next;
};

struct lv_chain {
	struct lv_garbage *first, *last;
};

struct lv_trash {
	struct lv_chain memory;
	struct lv_chain entries; /* whose clusters become free */
};

struct lv_pieces {
	struct lv_garbage garbage;
	uint64_t words[];
};

/* Stands for the bitmap of an entry that has all its pieces. */
extern struct lv_pieces nvl_lv_all_pieces;

/* A read of a piece that is not in `passed` can go straight to `target`. */
struct lv_shortcut {
	struct lv_garbage garbage;
	struct lv_entry *target;
	uint64_t passed[];
};

/* An entry only ever gains pieces and opacity. A discard replaces it. */
struct lv_entry {
	struct lv_garbage garbage;
	struct lv_layer *owner;
	struct lv_pieces *pieces; /* NULL if it has none */
	struct lv_entry *below;	  /* NULL if it is whole or opaque, or if no layer below has an entry */
	struct lv_shortcut *shortcut;
	uint32_t cluster; /* LV_NONE for a hole */
	uint32_t piece_count;
	uint32_t depth; /* how many entries `below` leads to */
	bool is_opaque;
	uint8_t clear_method; /* once it is retired */
};

struct lv_leaf {
	struct lv_garbage garbage;
	struct lv_layer *owner;
	uint32_t own_count; /* of the owner's entries */
	struct lv_entry *slots[LV_LEAF_SLOTS];
};

struct lv_table {
	struct lv_garbage garbage;
	uint32_t count;
	struct lv_leaf *leaves[];
};

/* A disk outside the store that is a parent. */
struct lv_external {
	struct nvl_list link;
	struct nvl_uuid uuid;
	struct nvl_bdev *bdev; /* NULL while it is missing */
	struct nvl_bdev_user user;
	unsigned layers; /* that name it */
	unsigned reads;	 /* in flight, on all reactors */
};

struct lv_layer {
	struct lv_garbage garbage;
	struct lv_table *table;
	/* The external parent at the end of its chain, and how many indexes show that. */
	struct lv_external *origin;
	uint32_t origin_size;
	uint64_t readable; /* its size in bytes, which falls before any entry is dropped for that */

	struct lv_layer_record record NVL_OWN_LINE;
	struct lv_layer *backing;
	struct lv_external *external;
	struct nvl_list dependants, link; /* the link is on the backing's list, or on the map's `roots` */
	struct nvl_list untidy_link;
	uint32_t entry_count;
	uint32_t cluster_count; /* any thread may read it */
	uint32_t linked_count;	/* of entries with a `below` */
	uint64_t tidied_in;	/* see tidy.c */
};

struct lv_map {
	/* These never change. */
	uint64_t data_offset;
	uint32_t cluster_size, page_size, piece_count, word_count;
	uint8_t cluster_shift; /* 0 unless the size is a power of 2 */
	uint8_t page_shift;

	struct lv_store_record record NVL_OWN_LINE;
	struct lv_layer **layers; /* by number */
	uint32_t layers_max, layer_count;
	uint32_t last_taken_number; /* all numbers up to this one are in use */
	struct nvl_list roots, externals;
	struct nvl_list untidy; /* the layers that are hidden or inflating */
	uint64_t size_sum, last_serial;
	uint32_t hole_count;
	struct lv_trash trash;
	bool is_loading; /* so a cluster is free as soon as its entry is gone */

	uint64_t *taken;	/* a bit for each cluster that is owned or pending */
	uint32_t lowest_free;	/* no cluster before this one is free */
	uint32_t clusters_room; /* of `taken` */
	/* Any thread may read these. A pending cluster has been retired, and cannot be used again yet. */
	uint32_t cluster_count, owned_count, pending_count;
	uint64_t memory;
};

/* map.c. Functions that return false or NULL have run out of memory. */

bool nvl_lv_map_init(struct lv_map *map, const struct lv_super *super);
/* Prepares for a larger geometry, which nvl_lv_map_adopt then puts into effect. */
bool nvl_lv_map_reserve(struct lv_map *map, const struct lv_super *super);
void nvl_lv_map_adopt(struct lv_map *map, const struct lv_super *super);
void nvl_lv_map_destroy(struct lv_map *map);

void *nvl_lv_alloc(struct lv_map *map, size_t size);
void nvl_lv_retire(struct lv_map *map, void *memory, size_t size);
void nvl_lv_chain_append(struct lv_chain *chain, struct lv_garbage *garbage);
void nvl_lv_chain_move(struct lv_chain *to, struct lv_chain *from);
void *nvl_lv_chain_pop(struct lv_chain *chain);
void nvl_lv_trash_free(struct lv_trash *trash);

/* The lowest free cluster from `from` on, or LV_NONE. */
uint32_t nvl_lv_find_free(struct lv_map *map, uint32_t from);
void nvl_lv_free_clusters(struct lv_map *map, uint32_t first, uint32_t count);

/* entries.c */

/* Gives the layer a new entry, in place of any that it has. The cluster is free, or that entry's, or LV_NONE.
 * `flags` are those of ASSIGN. The caller then refreshes the index, if the layer has dependants. */
struct lv_entry *nvl_lv_assign(struct lv_map *map, struct lv_layer *layer, uint32_t index, uint32_t cluster,
			       uint32_t flags);
bool nvl_lv_add_pieces(struct lv_map *map, struct lv_entry *entry, const struct lv_pieces_record *record);
bool nvl_lv_drop(struct lv_map *map, struct lv_layer *layer, uint32_t first, uint32_t end);
bool nvl_lv_move(struct lv_map *map, struct lv_layer *from, struct lv_layer *to, uint32_t index);

/* Works out anew what a layer and its descendants see at the indexes from `first` up to `end`. */
bool nvl_lv_refresh(struct lv_map *map, struct lv_layer *top, uint32_t first, uint32_t end);

/* layers.c */

/* Both carry out a record that keeps the rules. */
bool nvl_lv_set_layer(struct lv_map *map, const struct lv_layer_record *record);
bool nvl_lv_remove_layer(struct lv_map *map, struct lv_layer *layer);

/* Walks `top` and its descendants, or all layers if `top` is NULL. A layer comes before its dependants. */
struct lv_layer *nvl_lv_next_layer(const struct lv_map *map, const struct lv_layer *layer,
				   const struct lv_layer *top);
/* Whether `layer`, which may be NULL, is `ancestor` or descends from it. */
bool nvl_lv_descends_from(const struct lv_layer *layer, const struct lv_layer *ancestor);

struct lv_external *nvl_lv_find_external(const struct lv_map *map, const struct nvl_uuid *uuid);
/* Adds it if it is new. */
struct lv_external *nvl_lv_get_external(struct lv_map *map, const struct nvl_uuid *uuid);

/* apply.c. Checks and carries out the records of a commit, for the loader and for a running store alike.
 * Fails with EUCLEAN or ENOMEM. */
int nvl_lv_apply(struct lv_map *map, const uint8_t *commit, size_t len, struct nvl_error *err);

/* Reading the map. */

static inline bool nvl_lv_bit(const uint64_t *words, uint32_t bit)
{
	return nvl_load(words[bit / 64]) >> (bit % 64) & 1;
}

static inline struct lv_leaf *nvl_lv_leaf(const struct lv_layer *layer, uint32_t index)
{
	const struct lv_table *table = nvl_load(layer->table);

	return likely(index >> LV_LEAF_SHIFT < table->count) ? nvl_load(table->leaves[index >> LV_LEAF_SHIFT])
							     : NULL;
}

/* The topmost entry that the layer sees, or NULL. */
static inline struct lv_entry *nvl_lv_top(const struct lv_layer *layer, uint32_t index)
{
	const struct lv_leaf *leaf = nvl_lv_leaf(layer, index);

	return likely(leaf) ? nvl_load(leaf->slots[index % LV_LEAF_SLOTS]) : NULL;
}

static inline struct lv_entry *nvl_lv_own(const struct lv_layer *layer, uint32_t index)
{
	struct lv_entry *entry = nvl_lv_top(layer, index);

	return entry && nvl_load(entry->owner) == layer ? entry : NULL;
}

/* What the layer would see if it had no entry of its own. */
static inline struct lv_entry *nvl_lv_inherited(const struct lv_layer *layer, uint32_t index)
{
	return layer->backing && index < layer->record.backed ? nvl_lv_top(layer->backing, index) : NULL;
}

/* The external parent that shows where no entry does, or NULL. */
static inline struct lv_external *nvl_lv_origin(const struct lv_layer *layer, uint32_t index)
{
	struct lv_external *origin = nvl_load(layer->origin);

	return origin && index < nvl_load(layer->origin_size) ? origin : NULL;
}

/* The first index from `index` on at which the layer may have an entry of its own; its size or more if there
 * is none. */
static inline uint32_t nvl_lv_skip_shared(const struct lv_layer *layer, uint32_t index)
{
	for (; index < layer->record.size; index = (index | (LV_LEAF_SLOTS - 1)) + 1) {
		const struct lv_leaf *leaf = nvl_lv_leaf(layer, index);

		if (leaf && leaf->owner == layer)
			break;
	}
	return index;
}

static inline bool nvl_lv_is_whole(const struct lv_entry *entry)
{
	return nvl_load(entry->pieces) == &nvl_lv_all_pieces;
}

static inline bool nvl_lv_has_piece(const struct lv_entry *entry, uint32_t piece)
{
	const struct lv_pieces *pieces = nvl_load(entry->pieces);

	return pieces == &nvl_lv_all_pieces || (pieces && nvl_lv_bit(pieces->words, piece));
}

/* The bits of a word that stand for a piece. */
static inline uint64_t nvl_lv_full_word(const struct lv_map *map, uint32_t word)
{
	uint32_t bits = map->piece_count - 64 * word;

	return bits >= 64 ? UINT64_MAX : (UINT64_C(1) << bits) - 1;
}

/* Only for the thread that may change the map. */
static inline uint64_t nvl_lv_word(const struct lv_map *map, const struct lv_entry *entry, uint32_t word)
{
	if (nvl_lv_is_whole(entry))
		return nvl_lv_full_word(map, word);
	return entry->pieces ? entry->pieces->words[word] : 0;
}

static inline uint32_t nvl_lv_index_of(const struct lv_map *map, uint64_t offset)
{
	return (uint32_t)(likely(map->cluster_shift) ? offset >> map->cluster_shift
						     : offset / map->cluster_size);
}

static inline uint64_t nvl_lv_bytes(const struct lv_map *map, uint32_t clusters)
{
	return (uint64_t)clusters * map->cluster_size;
}

static inline uint64_t nvl_lv_cluster_offset(const struct lv_map *map, uint32_t cluster)
{
	return map->data_offset + nvl_lv_bytes(map, cluster);
}

static inline uint32_t nvl_lv_free_count(const struct lv_map *map)
{
	uint32_t owned = nvl_load(map->owned_count);

	return nvl_load(map->cluster_count) - owned;
}

static inline uint32_t nvl_lv_holes_max(const struct lv_map *map)
{
	return map->cluster_count + LV_EXTRA_HOLES;
}

/* Bytes of a layer that follow each other in one place. */
struct lv_run {
	enum { LV_RUN_OWN, LV_RUN_INHERITED, LV_RUN_ZEROS, LV_RUN_EXTERNAL } kind;
	uint64_t offset; /* on the store's disk, or on the external one */
	uint64_t len;
	struct lv_external *external;
};

/* locate.c; only for nvl_lv_locate. */
struct lv_run nvl_lv_locate_pieces(const struct lv_map *map, const struct lv_layer *layer, uint32_t index,
				   uint32_t start, uint32_t len);

/* Finds the first run of these bytes. It ends with their first cluster at the latest. */
static inline struct lv_run nvl_lv_locate(const struct lv_map *map, const struct lv_layer *layer,
					  uint64_t offset, uint64_t len)
{
	uint32_t index = nvl_lv_index_of(map, offset), start = (uint32_t)(offset - nvl_lv_bytes(map, index));
	const struct lv_entry *entry = nvl_lv_top(layer, index);

	len = NVL_MIN(len, map->cluster_size - start);
	if (unlikely(!entry || !nvl_lv_is_whole(entry)))
		return nvl_lv_locate_pieces(map, layer, index, start, (uint32_t)len);
	return (struct lv_run){ .kind = nvl_load(entry->owner) == layer ? LV_RUN_OWN : LV_RUN_INHERITED,
				.offset = nvl_lv_cluster_offset(map, entry->cluster) + start,
				.len = len };
}
