/* Changes to entries, and to the tables that lead to them. */
#include "lvol/map.h"

/* An entry at depth d has a shortcut past as many entries as the lowest set bit of d says, within these
 * limits. So a read passes n partly written entries in a few times log2(n) steps. */
#define SPAN_MIN 4U
#define SPAN_MAX 256U

static size_t pieces_size(const struct lv_map *map)
{
	return sizeof(struct lv_pieces) + map->word_count * sizeof(uint64_t);
}

static size_t shortcut_size(const struct lv_map *map)
{
	return sizeof(struct lv_shortcut) + map->word_count * sizeof(uint64_t);
}

/* Without memory there is no shortcut, which only makes reads slower. */
static struct lv_shortcut *make_shortcut(struct lv_map *map, struct lv_entry *below, uint32_t depth)
{
	uint32_t span = (uint32_t)NVL_MIN(nvl_lowest_bit(depth), SPAN_MAX);
	struct lv_shortcut *shortcut = span >= SPAN_MIN ? nvl_lv_alloc(map, shortcut_size(map)) : NULL;

	if (!shortcut)
		return NULL;
	for (; --span && below->below; below = below->below)
		for (uint32_t word = 0; word < map->word_count; word++)
			shortcut->passed[word] |= nvl_lv_word(map, below, word);
	shortcut->target = below;
	return shortcut;
}

static void link_entry(struct lv_map *map, struct lv_entry *entry, struct lv_entry *inherited)
{
	struct lv_entry *below = nvl_lv_is_whole(entry) || entry->is_opaque ? NULL : inherited;
	struct lv_shortcut *old_shortcut = entry->shortcut;

	entry->owner->linked_count += (uint32_t)(!entry->below - !below);
	entry->depth = below ? below->depth + 1 : 0;
	nvl_store(entry->shortcut, below ? make_shortcut(map, below, entry->depth) : NULL);
	nvl_store(entry->below, below);
	if (old_shortcut)
		nvl_lv_retire(map, old_shortcut, shortcut_size(map));
}

/* `sign` is 1 when the owner gains the entry, and -1 when it loses it. */
static void count_entry(struct lv_entry *entry, uint32_t index, int sign)
{
	struct lv_layer *layer = entry->owner;

	nvl_lv_leaf(layer, index)->own_count += (uint32_t)sign;
	layer->entry_count += (uint32_t)sign;
	if (entry->below)
		layer->linked_count += (uint32_t)sign;
	if (entry->cluster != LV_NONE)
		nvl_count(layer->cluster_count, (uint32_t)sign);
}

static void retire_entry(struct lv_map *map, struct lv_entry *entry, uint32_t index, bool frees_cluster)
{
	count_entry(entry, index, -1);
	if (entry->pieces && !nvl_lv_is_whole(entry))
		nvl_lv_retire(map, entry->pieces, pieces_size(map));
	if (entry->shortcut)
		nvl_lv_retire(map, entry->shortcut, shortcut_size(map));
	map->hole_count -= entry->cluster == LV_NONE;
	if (entry->cluster == LV_NONE || !frees_cluster) {
		nvl_lv_retire(map, entry, sizeof(*entry));
		return;
	}
	entry->clear_method = (uint8_t)entry->owner->record.clear_method;
	nvl_count(map->memory, -sizeof(*entry));
	nvl_count(map->pending_count, 1);
	nvl_count(map->owned_count, -1U);
	nvl_lv_chain_append(&map->trash.entries, &entry->garbage);
	if (map->is_loading)
		nvl_lv_free_clusters(map, entry->cluster, 1);
}

/* Returns a leaf that belongs to the layer. A new one shows what the layer inherits. */
static struct lv_leaf *own_leaf(struct lv_map *map, struct lv_layer *layer, uint32_t index)
{
	struct lv_leaf *leaf = nvl_lv_leaf(layer, index);
	uint32_t base = index - index % LV_LEAF_SLOTS;

	if (leaf && leaf->owner == layer)
		return leaf;
	leaf = nvl_lv_alloc(map, sizeof(*leaf));
	if (!leaf)
		return NULL;
	leaf->owner = layer;
	for (uint32_t slot = 0; slot < LV_LEAF_SLOTS; slot++)
		leaf->slots[slot] = nvl_lv_inherited(layer, base + slot);
	nvl_store(layer->table->leaves[index >> LV_LEAF_SHIFT], leaf);
	return leaf;
}

/* The indexes from `first` up to `end` are in one leaf. The backing layer is up to date there. */
static bool refresh_leaf(struct lv_map *map, struct lv_layer *layer, uint32_t first, uint32_t end)
{
	uint32_t base = first - first % LV_LEAF_SLOTS, backed = layer->record.backed;
	struct lv_leaf *leaf = nvl_lv_leaf(layer, first);
	struct lv_leaf *shared = layer->backing && base < backed ? nvl_lv_leaf(layer->backing, first) : NULL;
	bool is_own = leaf && leaf->owner == layer;
	bool sees_only_part = shared && backed < base + LV_LEAF_SLOTS && backed < layer->backing->record.size;

	if (!(is_own && leaf->own_count) && !sees_only_part) {
		if (leaf != shared)
			nvl_store(layer->table->leaves[first >> LV_LEAF_SHIFT], shared);
		if (is_own)
			nvl_lv_retire(map, leaf, sizeof(*leaf));
		return true;
	}
	if (!is_own)
		return own_leaf(map, layer, first) != NULL;
	for (uint32_t index = first; index < end; index++) {
		struct lv_entry *entry = nvl_lv_own(layer, index),
				*inherited = nvl_lv_inherited(layer, index);

		if (entry)
			link_entry(map, entry, inherited);
		else
			nvl_store(leaf->slots[index % LV_LEAF_SLOTS], inherited);
	}
	return true;
}

/* Starts the walk of `top` and its descendants at `layer`. */
static bool refresh_from(struct lv_map *map, struct lv_layer *layer, const struct lv_layer *top,
			 uint32_t first, uint32_t end)
{
	for (; layer; layer = nvl_lv_next_layer(map, layer, top)) {
		uint32_t limit = NVL_MIN(end, layer->table->count << LV_LEAF_SHIFT);

		for (uint32_t index = first, next; index < limit; index = next) {
			next = NVL_MIN((index | (LV_LEAF_SLOTS - 1)) + 1, limit);
			if (!refresh_leaf(map, layer, index, next))
				return false;
		}
	}
	return true;
}

bool nvl_lv_refresh(struct lv_map *map, struct lv_layer *top, uint32_t first, uint32_t end)
{
	return refresh_from(map, top, top, first, end);
}

struct lv_entry *nvl_lv_assign(struct lv_map *map, struct lv_layer *layer, uint32_t index, uint32_t cluster,
			       uint32_t flags)
{
	struct lv_entry *old = nvl_lv_own(layer, index);
	struct lv_entry *entry = nvl_lv_alloc(map, sizeof(*entry));
	struct lv_leaf *leaf = entry ? own_leaf(map, layer, index) : NULL;
	bool keeps_cluster = old && old->cluster == cluster;

	if (!leaf) {
		if (entry)
			nvl_lv_retire(map, entry, sizeof(*entry));
		return NULL;
	}
	*entry = (struct lv_entry){ .owner = layer, .cluster = cluster, .is_opaque = flags & LV_OPAQUE };
	if (flags & LV_ALL_PIECES) {
		entry->pieces = &nvl_lv_all_pieces;
		entry->piece_count = map->piece_count;
	}
	count_entry(entry, index, 1);
	link_entry(map, entry, nvl_lv_inherited(layer, index));
	nvl_store(leaf->slots[index % LV_LEAF_SLOTS], entry);
	if (old)
		retire_entry(map, old, index, !keeps_cluster);
	if (cluster == LV_NONE) {
		map->hole_count++;
	} else if (!keeps_cluster) {
		map->taken[cluster / 64] |= UINT64_C(1) << (cluster % 64);
		nvl_count(map->owned_count, 1);
	}
	return entry;
}

static bool set_words(struct lv_map *map, struct lv_entry *entry, uint32_t first, const uint64_t *words,
		      uint32_t count)
{
	struct lv_pieces *pieces = entry->pieces;
	uint32_t added = 0;

	for (uint32_t i = 0; i < count; i++)
		added += (uint32_t)__builtin_popcountll(words[i] & ~nvl_lv_word(map, entry, first + i));
	if (!added)
		return true;
	if (entry->piece_count + added == map->piece_count) {
		if (pieces)
			nvl_lv_retire(map, pieces, pieces_size(map));
		pieces = &nvl_lv_all_pieces;
	} else {
		pieces = pieces ?: nvl_lv_alloc(map, pieces_size(map));
		if (!pieces)
			return false;
		for (uint32_t i = 0; i < count; i++)
			nvl_store(pieces->words[first + i], pieces->words[first + i] | words[i]);
	}
	entry->piece_count += added;
	nvl_store(entry->pieces, pieces);
	return true;
}

bool nvl_lv_add_pieces(struct lv_map *map, struct lv_entry *entry, const struct lv_pieces_record *record)
{
	uint32_t count = (uint32_t)((record->head.length - sizeof(*record)) / sizeof(uint64_t));

	if (!set_words(map, entry, record->first_word, (const uint64_t *)(record + 1), count))
		return false;
	if (record->flags & LV_OPAQUE)
		nvl_store(entry->is_opaque, true);
	if (entry->is_opaque || nvl_lv_is_whole(entry))
		link_entry(map, entry, NULL);
	/* The shortcuts of descendants hold copies of the bitmap. */
	return refresh_from(map, nvl_lv_next_layer(map, entry->owner, entry->owner), entry->owner,
			    record->index, record->index + 1);
}

bool nvl_lv_drop(struct lv_map *map, struct lv_layer *layer, uint32_t first, uint32_t end)
{
	for (uint32_t index = first;
	     (index = nvl_lv_skip_shared(layer, index)) < NVL_MIN(end, layer->record.size); index++) {
		struct lv_entry *entry = nvl_lv_own(layer, index);

		if (!entry)
			continue;
		nvl_store(nvl_lv_leaf(layer, index)->slots[index % LV_LEAF_SLOTS],
			  nvl_lv_inherited(layer, index));
		retire_entry(map, entry, index, true);
	}
	return nvl_lv_refresh(map, layer, first, end);
}

bool nvl_lv_move(struct lv_map *map, struct lv_layer *from, struct lv_layer *to, uint32_t index)
{
	struct lv_entry *entry = nvl_lv_own(from, index);

	/* The new owner and its descendants must stop sharing the old owner's leaf before the entry leaves
	 * it. */
	if (!own_leaf(map, to, index) ||
	    !refresh_from(map, nvl_lv_next_layer(map, to, to), to, index, index + 1))
		return false;
	count_entry(entry, index, -1);
	nvl_store(entry->owner, to);
	count_entry(entry, index, 1);
	return nvl_lv_refresh(map, from, index, index + 1);
}
