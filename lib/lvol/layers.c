/* Changes to layers, and to the tree that they form. */
#include "lvol/map.h"

#include <stdlib.h>

struct lv_layer *nvl_lv_next_layer(const struct lv_map *map, const struct lv_layer *layer,
				   const struct lv_layer *top)
{
	if (!layer)
		return nvl_list_first(&map->roots, struct lv_layer, link);

	struct lv_layer *next = nvl_list_first(&layer->dependants, struct lv_layer, link);

	for (; !next && layer && layer != top; layer = layer->backing) {
		const struct nvl_list *siblings = layer->backing ? &layer->backing->dependants : &map->roots;

		next = nvl_list_at(siblings, layer->link.next, struct lv_layer, link);
	}
	return next;
}

bool nvl_lv_descends_from(const struct lv_layer *layer, const struct lv_layer *ancestor)
{
	while (layer && layer != ancestor)
		layer = layer->backing;
	return layer != NULL;
}

struct lv_external *nvl_lv_find_external(const struct lv_map *map, const struct nvl_uuid *uuid)
{
	nvl_list_for_each(external, &map->externals, struct lv_external, link)
		if (nvl_uuid_equal(&external->uuid, uuid))
			return external;
	return NULL;
}

struct lv_external *nvl_lv_get_external(struct lv_map *map, const struct nvl_uuid *uuid)
{
	struct lv_external *external = nvl_lv_find_external(map, uuid);

	if (external)
		return external;
	external = calloc(1, sizeof(*external));
	if (!external)
		return NULL;
	external->uuid = *uuid;
	nvl_list_append(&map->externals, &external->link);
	return external;
}

static size_t table_size(uint32_t leaves)
{
	return sizeof(struct lv_table) + leaves * sizeof(struct lv_leaf *);
}

/* A table never shrinks. */
static bool grow_table(struct lv_map *map, struct lv_layer *layer, uint32_t size)
{
	uint32_t count = (size + LV_LEAF_SLOTS - 1) / LV_LEAF_SLOTS;
	struct lv_table *old = layer->table;

	if (old && old->count >= count)
		return true;

	struct lv_table *table = nvl_lv_alloc(map, table_size(count));

	if (!table)
		return false;
	table->count = count;
	if (old) {
		memcpy(table->leaves, old->leaves, old->count * sizeof(struct lv_leaf *));
		nvl_lv_retire(map, old, table_size(old->count));
	}
	nvl_store(layer->table, table);
	return true;
}

static struct lv_layer *new_layer(struct lv_map *map, uint32_t number, uint32_t size)
{
	struct lv_layer *layer = nvl_alloc_lines(sizeof(*layer));

	if (!layer || !grow_table(map, layer, size)) {
		free(layer);
		return NULL;
	}
	nvl_count(map->memory, sizeof(*layer));
	nvl_list_init(&layer->dependants);
	nvl_list_append(&map->roots, &layer->link);
	map->layer_count++;
	map->layers[number] = layer;
	while (map->last_taken_number < map->layers_max && map->layers[map->last_taken_number + 1])
		map->last_taken_number++;
	return layer;
}

static void set_links(struct lv_map *map, struct lv_layer *layer, struct lv_layer *backing,
		      struct lv_external *external)
{
	if (external)
		nvl_count(external->layers, 1);
	if (layer->external)
		nvl_count(layer->external->layers, -1U);
	layer->external = external;
	if (backing == layer->backing)
		return;
	layer->backing = backing;
	nvl_list_remove(&layer->link);
	nvl_list_append(backing ? &backing->dependants : &map->roots, &layer->link);
}

static void pass_origin_on(struct lv_map *map, struct lv_layer *top)
{
	for (struct lv_layer *layer = top; layer; layer = nvl_lv_next_layer(map, layer, top)) {
		const struct lv_layer *backing = layer->backing;
		uint32_t backed = layer->record.backed;

		nvl_store(layer->origin_size, backing ? NVL_MIN(backed, backing->origin_size) : backed);
		nvl_store(layer->origin, backing ? backing->origin : layer->external);
	}
}

/* A read must never find neither the old parent nor the new one. So an external parent comes before the
 * tables change, and goes after that. */
static bool relink(struct lv_map *map, struct lv_layer *layer, struct lv_layer *backing,
		   struct lv_external *external, bool keeps_size)
{
	/* This is how inflating ends, on a reactor, which has no time to look at every entry. */
	bool tables_stay =
		keeps_size && layer->entry_count == layer->record.size && !layer->linked_count && !backing;

	set_links(map, layer, backing, external);
	if (external || (backing && backing->origin))
		pass_origin_on(map, layer);
	if (!tables_stay && !nvl_lv_refresh(map, layer, 0, NVL_LVS_CLUSTERS_MAX))
		return false;
	pass_origin_on(map, layer);
	return true;
}

bool nvl_lv_set_layer(struct lv_map *map, const struct lv_layer_record *record)
{
	struct lv_layer *layer =
		map->layers[record->head.layer] ?: new_layer(map, record->head.layer, record->size);
	struct lv_layer *backing = map->layers[record->backing];
	bool has_external = !nvl_uuid_is_null(&record->external);
	struct lv_external *external = has_external ? nvl_lv_get_external(map, &record->external) : NULL;

	if (!layer || (has_external && !external) || !grow_table(map, layer, record->size))
		return false;
	nvl_store(layer->readable, nvl_lv_bytes(map, record->size));
	if (record->size < layer->record.size && !nvl_lv_drop(map, layer, record->size, layer->record.size))
		return false;

	bool keeps_links = backing == layer->backing && external == layer->external &&
			   record->backed == layer->record.backed;
	bool keeps_size = record->size == layer->record.size;

	map->size_sum += (uint64_t)record->size - layer->record.size;
	map->last_serial = NVL_MAX(map->last_serial, record->serial);
	layer->record = *record;
	if (record->flags & (LV_HIDDEN | LV_INFLATING))
		nvl_list_append_once(&map->untidy, &layer->untidy_link);
	else
		nvl_list_remove(&layer->untidy_link);
	return keeps_links || relink(map, layer, backing, external, keeps_size);
}

/* The layer has no entries, so its dependants see the same as before. The one leaf that it can own, where
 * `backed` ends, is all that their tables have of it. */
static bool hand_over_dependants(struct lv_map *map, struct lv_layer *layer)
{
	uint32_t backed = layer->record.backed, base = backed - backed % LV_LEAF_SLOTS;

	nvl_list_for_each(dependant, &layer->dependants, struct lv_layer, link) {
		dependant->record.backing = layer->record.backing;
		dependant->record.external = layer->record.external;
		dependant->record.backed = NVL_MIN(dependant->record.backed, backed);
		set_links(map, dependant, layer->backing, layer->external);
		if (!nvl_lv_refresh(map, dependant, base, base + LV_LEAF_SLOTS))
			return false;
	}
	return true;
}

bool nvl_lv_remove_layer(struct lv_map *map, struct lv_layer *layer)
{
	if (!hand_over_dependants(map, layer))
		return false;
	if (layer->entry_count && !nvl_lv_drop(map, layer, 0, layer->record.size))
		return false;

	struct lv_leaf *leaf = nvl_lv_leaf(layer, layer->record.backed);

	if (leaf && leaf->owner == layer)
		nvl_lv_retire(map, leaf, sizeof(*leaf));
	set_links(map, layer, layer->backing, NULL);
	nvl_list_remove(&layer->link);
	nvl_list_remove(&layer->untidy_link);
	map->layers[layer->record.head.layer] = NULL;
	map->last_taken_number = NVL_MIN(map->last_taken_number, layer->record.head.layer - 1);
	map->layer_count--;
	map->size_sum -= layer->record.size;
	nvl_lv_retire(map, layer->table, table_size(layer->table->count));
	nvl_lv_retire(map, layer, sizeof(*layer));
	return true;
}
