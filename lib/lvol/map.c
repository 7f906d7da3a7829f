/* The memory of a map, and its free clusters. */
#include "lvol/map.h"

#include <stdlib.h>

struct lv_pieces nvl_lv_all_pieces;

void *nvl_lv_alloc(struct lv_map *map, size_t size)
{
	void *memory = calloc(1, size);

	if (memory)
		nvl_count(map->memory, size);
	return memory;
}

void nvl_lv_retire(struct lv_map *map, void *memory, size_t size)
{
	nvl_count(map->memory, -size);
	nvl_lv_chain_append(&map->trash.memory, memory);
}

void nvl_lv_chain_append(struct lv_chain *chain, struct lv_garbage *garbage)
{
	garbage->next = NULL;
	nvl_lv_chain_move(chain, &(struct lv_chain){ garbage, garbage });
}

void nvl_lv_chain_move(struct lv_chain *to, struct lv_chain *from)
{
	if (!from->first)
		return;
	if (to->first)
		to->last->next = from->first;
	else
		to->first = from->first;
	to->last = from->last;
	from->first = NULL;
}

void *nvl_lv_chain_pop(struct lv_chain *chain)
{
	struct lv_garbage *first = chain->first;

	if (first)
		chain->first = first->next;
	return first;
}

void nvl_lv_trash_free(struct lv_trash *trash)
{
	nvl_lv_chain_move(&trash->memory, &trash->entries);
	while (trash->memory.first)
		free(nvl_lv_chain_pop(&trash->memory));
}

static size_t bitmap_bytes(uint32_t clusters)
{
	return ((size_t)clusters + 63) / 64 * sizeof(uint64_t);
}

bool nvl_lv_map_reserve(struct lv_map *map, const struct lv_super *super)
{
	if (super->cluster_count <= map->clusters_room)
		return true;

	size_t before = bitmap_bytes(map->clusters_room), after = bitmap_bytes(super->cluster_count);
	uint64_t *taken = realloc(map->taken, after);

	if (!taken)
		return false;
	memset((uint8_t *)taken + before, 0, after - before);
	map->taken = taken;
	map->clusters_room = super->cluster_count;
	nvl_count(map->memory, after - before);
	return true;
}

void nvl_lv_map_adopt(struct lv_map *map, const struct lv_super *super)
{
	nvl_store(map->layers_max, super->layers_max);
	nvl_store(map->cluster_count, super->cluster_count);
}

bool nvl_lv_map_init(struct lv_map *map, const struct lv_super *super)
{
	*map = (struct lv_map){ .data_offset = super->data_offset,
				.cluster_size = super->cluster_size,
				.page_size = super->page_size,
				.piece_count = super->cluster_size / super->page_size,
				.word_count = nvl_lv_word_count(super),
				.page_shift = (uint8_t)nvl_log2(super->page_size) };
	if (nvl_is_power_of_2(super->cluster_size))
		map->cluster_shift = (uint8_t)nvl_log2(super->cluster_size);
	nvl_list_init(&map->roots);
	nvl_list_init(&map->untidy);
	nvl_list_init(&map->externals);
	/* The array has room for as many layers as growth can allow. */
	map->layers = calloc(NVL_MAX(super->layers_max, NVL_LVS_VOLUMES_MAX) + 1, sizeof(struct lv_layer *));
	nvl_lv_map_adopt(map, super);
	return map->layers && nvl_lv_map_reserve(map, super);
}

static void free_leaf(struct lv_leaf *leaf)
{
	for (unsigned slot = 0; slot < LV_LEAF_SLOTS; slot++) {
		struct lv_entry *entry = leaf->slots[slot];

		if (!entry || entry->owner != leaf->owner)
			continue;
		if (!nvl_lv_is_whole(entry))
			free(entry->pieces);
		free(entry->shortcut);
		free(entry);
	}
	free(leaf);
}

/* Frees the layers from the dependants upwards, because a table points into those of its ancestors. */
static void free_tree(struct lv_layer *layer)
{
	while (layer) {
		struct lv_layer *next = nvl_list_first(&layer->dependants, struct lv_layer, link);

		if (!next) {
			for (uint32_t i = 0; i < layer->table->count; i++)
				if (layer->table->leaves[i] && layer->table->leaves[i]->owner == layer)
					free_leaf(layer->table->leaves[i]);
			next = layer->backing;
			nvl_list_remove(&layer->link);
			free(layer->table);
			free(layer);
		}
		layer = next;
	}
}

void nvl_lv_map_destroy(struct lv_map *map)
{
	if (!map->page_size)
		return;
	nvl_list_drain(root, &map->roots, struct lv_layer, link)
		free_tree(root);
	nvl_list_drain(external, &map->externals, struct lv_external, link)
		free(external);
	nvl_lv_trash_free(&map->trash);
	free(map->layers);
	free(map->taken);
}

uint32_t nvl_lv_find_free(struct lv_map *map, uint32_t from)
{
	uint32_t cluster = NVL_MAX(from, map->lowest_free);

	while (cluster < map->cluster_count) {
		uint64_t free_bits = ~map->taken[cluster / 64] >> (cluster % 64);

		if (free_bits) {
			cluster += (uint32_t)__builtin_ctzll(free_bits);
			break;
		}
		cluster = (cluster | 63) + 1;
	}
	if (from <= map->lowest_free)
		map->lowest_free = NVL_MIN(cluster, map->cluster_count);
	return cluster < map->cluster_count ? cluster : LV_NONE;
}

void nvl_lv_free_clusters(struct lv_map *map, uint32_t first, uint32_t count)
{
	for (uint32_t cluster = first; cluster < first + count; cluster++)
		map->taken[cluster / 64] &= ~(UINT64_C(1) << (cluster % 64));
	map->lowest_free = NVL_MIN(map->lowest_free, first);
	nvl_count(map->pending_count, -count);
}
