/* The rules of each record, as docs/volume-format.md gives them. A record may come from a damaged or forged
 * disk, so nothing in it is trusted. */
#include "lvol/map.h"

/* A handler returns NULL, or the rule that the record breaks, or this. */
static const char no_memory[] = "out of memory";

static const char *outcome(bool had_memory)
{
	return had_memory ? NULL : no_memory;
}

static bool is_name(const char *name)
{
	size_t len = strnlen(name, NVL_LVOL_NAME_SIZE);

	return len && len < NVL_LVOL_NAME_SIZE && nvl_all_zero(name + len, NVL_LVOL_NAME_SIZE - len);
}

static struct lv_layer *find_layer(const struct lv_map *map, uint32_t number)
{
	return number <= map->layers_max ? map->layers[number] : NULL;
}

static bool is_range(const struct lv_layer *layer, uint32_t index, uint32_t count)
{
	return count && (uint64_t)index + count <= layer->record.size;
}

static bool is_free(const struct lv_map *map, uint32_t cluster)
{
	return cluster < map->cluster_count && !nvl_lv_bit(map->taken, cluster);
}

static const char *apply_store(struct lv_map *map, NVL_UNUSED struct lv_layer *layer, const void *bytes)
{
	const struct lv_store_record *record = bytes;

	if (record->head.layer)
		return "it names a layer";
	if (record->clear_method > NVL_LVOL_CLEAR_ZEROES)
		return "its clear_method is unknown";
	if (!is_name(record->name))
		return "its name is malformed";
	map->record = *record;
	return NULL;
}

static const char *check_backing(const struct lv_map *map, const struct lv_layer *layer,
				 const struct lv_layer_record *record)
{
	const struct lv_layer *backing = find_layer(map, record->backing);
	bool has_external = !nvl_uuid_is_null(&record->external);

	if (record->backed > record->size)
		return "backed exceeds its size";
	if (!record->backing)
		return record->backed && !has_external ? "backed is set, but nothing lies below" : NULL;
	if (has_external)
		return "it has both a backing layer and an external parent";
	if (!backing || !(backing->record.flags & LV_READ_ONLY))
		return "its backing layer is missing or writable";
	if (record->backed > backing->record.size)
		return "backed exceeds the size of its backing layer";
	if (layer && backing != layer->backing && nvl_lv_descends_from(backing, layer))
		return "it would be its own ancestor";
	return NULL;
}

static const char *apply_layer(struct lv_map *map, struct lv_layer *layer, const void *bytes)
{
	const struct lv_layer_record *record = bytes;
	bool is_read_only = record->flags & LV_READ_ONLY;
	uint32_t old_size = layer ? layer->record.size : 0;

	if (!record->head.layer || record->head.layer > map->layers_max)
		return "its number is out of range";
	if (record->flags & ~LV_LAYER_FLAGS || (record->flags & (LV_SNAPSHOT | LV_HIDDEN) && !is_read_only))
		return "its flags are not allowed";
	if (record->clear_method > NVL_LVOL_CLEAR_ZEROES)
		return "its clear_method is unknown";
	if (record->size > NVL_LVS_CLUSTERS_MAX || map->size_sum - old_size + record->size > LV_SIZE_SUM_MAX)
		return "it is too large";
	if (!(record->flags & LV_HIDDEN) && (!is_name(record->name) || nvl_uuid_is_null(&record->uuid)))
		return "its name or UUID is malformed";
	if (layer && !nvl_list_empty(&layer->dependants) && (!is_read_only || record->size != old_size))
		return "it has dependants, and changes its size or becomes writable";
	return check_backing(map, layer, record) ?: outcome(nvl_lv_set_layer(map, record));
}

static const char *apply_remove(struct lv_map *map, struct lv_layer *layer, NVL_UNUSED const void *bytes)
{
	if (layer->entry_count && !nvl_list_empty(&layer->dependants))
		return "the layer has both entries and dependants";
	return outcome(nvl_lv_remove_layer(map, layer));
}

static const char *assign_one(struct lv_map *map, struct lv_layer *layer,
			      const struct lv_assign_record *record, uint32_t k)
{
	const struct lv_entry *old = nvl_lv_own(layer, record->index + k);
	uint32_t cluster = record->cluster == LV_NONE ? LV_NONE : record->cluster + k;
	bool is_same = old && old->cluster == cluster;

	if (!is_same && cluster == LV_NONE && map->hole_count >= nvl_lv_holes_max(map))
		return "there are too many holes";
	if (!is_same && cluster != LV_NONE && !is_free(map, cluster))
		return "a cluster is in use already";
	return outcome(nvl_lv_assign(map, layer, record->index + k, cluster, record->flags));
}

static const char *apply_assign(struct lv_map *map, struct lv_layer *layer, const void *bytes)
{
	const struct lv_assign_record *record = bytes;
	bool is_hole = record->cluster == LV_NONE;
	const char *fault = NULL;
	uint32_t done = 0;

	if (!is_range(layer, record->index, record->count))
		return "its indexes are out of range";
	if (!is_hole && (uint64_t)record->cluster + record->count > map->cluster_count)
		return "its clusters are out of range";
	if (is_hole ? record->flags != LV_OPAQUE : record->flags & ~(LV_OPAQUE | LV_ALL_PIECES))
		return "its flags are not allowed";
	while (!fault && done < record->count)
		fault = assign_one(map, layer, record, done++);
	if (!nvl_list_empty(&layer->dependants) &&
	    !nvl_lv_refresh(map, layer, record->index, record->index + done))
		return no_memory;
	return fault;
}

static const char *apply_pieces(struct lv_map *map, struct lv_layer *layer, const void *bytes)
{
	const struct lv_pieces_record *record = bytes;
	const uint64_t *words = (const uint64_t *)(record + 1);
	uint32_t count = (uint32_t)((record->head.length - sizeof(*record)) / sizeof(uint64_t));

	if (!is_range(layer, record->index, 1))
		return "its index is out of range";
	if (record->flags & ~LV_OPAQUE)
		return "its flags are not allowed";
	if ((uint64_t)record->first_word + count > map->word_count ||
	    (count && words[count - 1] & ~nvl_lv_full_word(map, record->first_word + count - 1)))
		return "its pieces are out of range";

	struct lv_entry *entry = nvl_lv_own(layer, record->index);

	if (!entry || entry->cluster == LV_NONE) {
		if (!is_free(map, record->cluster))
			return "its cluster is out of range, or in use already";
		entry = nvl_lv_assign(map, layer, record->index, record->cluster, entry ? LV_OPAQUE : 0);
	} else if (entry->cluster != record->cluster) {
		return "its cluster is not the entry's";
	}
	return outcome(entry && nvl_lv_add_pieces(map, entry, record));
}

static const char *apply_drop(struct lv_map *map, struct lv_layer *layer, const void *bytes)
{
	const struct lv_drop_record *record = bytes;

	if (!is_range(layer, record->index, record->count))
		return "its indexes are out of range";
	return outcome(nvl_lv_drop(map, layer, record->index, record->index + record->count));
}

static const char *apply_move(struct lv_map *map, struct lv_layer *layer, const void *bytes)
{
	const struct lv_move_record *record = bytes;
	struct lv_layer *to = find_layer(map, record->to);

	if (!nvl_lv_own(layer, record->index))
		return "the layer has no such entry";
	if (!to || to->backing != layer || record->index >= to->record.backed ||
	    nvl_lv_own(to, record->index))
		return "the other layer does not inherit the entry";
	return outcome(nvl_lv_move(map, layer, to, record->index));
}

static const struct record_type {
	const char *name;
	size_t length;
	bool needs_layer, has_words;
	const char *(*apply)(struct lv_map *map, struct lv_layer *layer, const void *bytes);
} types[] = {
	[LV_STORE] = { "STORE", sizeof(struct lv_store_record), .apply = apply_store },
	[LV_LAYER] = { "LAYER", sizeof(struct lv_layer_record), .apply = apply_layer },
	[LV_REMOVE] = { "REMOVE", sizeof(struct lv_record), true, .apply = apply_remove },
	[LV_ASSIGN] = { "ASSIGN", sizeof(struct lv_assign_record), true, .apply = apply_assign },
	[LV_PIECES] = { "PIECES", sizeof(struct lv_pieces_record), true, true, apply_pieces },
	[LV_DROP] = { "DROP", sizeof(struct lv_drop_record), true, .apply = apply_drop },
	[LV_MOVE] = { "MOVE", sizeof(struct lv_move_record), true, .apply = apply_move },
};

static const char *apply_record(struct lv_map *map, const struct lv_record *record, size_t room)
{
	const struct record_type *type = &types[record->type];
	struct lv_layer *layer = find_layer(map, record->layer);
	bool fits_type = type->has_words
				 ? record->length >= type->length && record->length % sizeof(uint64_t) == 0
				 : record->length == type->length;

	if (!fits_type || record->length > room)
		return "its length is wrong";
	if (type->needs_layer && !layer)
		return "there is no such layer";
	return type->apply(map, layer, record);
}

int nvl_lv_apply(struct lv_map *map, const uint8_t *commit, size_t len, struct nvl_error *err)
{
	for (size_t at = sizeof(struct lv_commit); at < len;) {
		const struct lv_record *record = (const struct lv_record *)(commit + at);

		if (!record->type || record->type >= NVL_COUNT(types))
			return nvl_fail(err, EUCLEAN, "the record at its byte %zu has the unknown type %u",
					at, record->type);

		const char *fault = apply_record(map, record, len - at);

		if (fault == no_memory)
			return nvl_fail_no_memory(err);
		if (fault)
			return nvl_fail(err, EUCLEAN,
					"the %s record at its byte %zu, for layer %u, is wrong: %s",
					types[record->type].name, at, record->layer, fault);
		if (map->is_loading)
			nvl_lv_trash_free(&map->trash);
		at += record->length;
	}
	return 0;
}
