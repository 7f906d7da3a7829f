/* The rules and the effects of a store's records. */
#include "store.h"

#include <stdlib.h>
#include <string.h>

#define CLEAR_METHOD_MAX 2
#define SUM_OF_SIZES_MAX (UINT64_C(1) << 34)
#define EXTRA_HOLES 1024
#define LAYER_FLAGS (CHECK_READ_ONLY | CHECK_THICK | CHECK_SNAPSHOT | CHECK_HIDDEN | CHECK_INFLATING)
#define PIECES_HEADER_SIZE 24

enum { STORE = 1, LAYER, REMOVE, ASSIGN, PIECES, DROP, MOVE, RECORD_TYPES };
enum { OPAQUE = 1, ALL_PIECES = 2 };

#define RULE(holds, ...) check_rule(store->result, holds, __VA_ARGS__)

static struct check_layer *layer_numbered(const struct check_store *store, uint32_t number)
{
	return number <= store->super.layers_max ? store->layers[number] : NULL;
}

static bool is_used(const struct check_store *store, uint32_t cluster)
{
	return store->cluster_is_used[cluster / 8] >> (cluster % 8) & 1;
}

/* `change` is 1 for an entry that comes, and -1 for one that goes. */
static void account(struct check_store *store, struct check_layer *layer, uint32_t cluster, int change)
{
	if (cluster == CHECK_NONE) {
		store->holes += (uint32_t)change;
		return;
	}
	store->cluster_is_used[cluster / 8] ^= (uint8_t)(1U << (cluster % 8));
	store->used_clusters += (uint32_t)change;
	layer->clusters += (uint32_t)change;
}

static void drop_entries(struct check_store *store, struct check_layer *layer, uint32_t index, uint32_t end)
{
	while (check_entries_next(&layer->entries, &index) && index < end) {
		struct check_entry *entry = check_entries_take(&layer->entries, index);

		account(store, layer, entry->cluster, -1);
		check_entry_free(entry);
	}
}

/* Frees the entry if it cannot be added. */
static bool add_entry(struct check_store *store, struct check_layer *layer, uint32_t index,
		      struct check_entry *entry)
{
	if (!check_entries_put(&layer->entries, index, entry)) {
		check_entry_free(entry);
		return check_out_of_memory(store->result);
	}
	account(store, layer, entry->cluster, 1);
	return true;
}

static bool name_owner(const struct check_store *store, uint32_t cluster)
{
	for (uint32_t number = 1; number <= store->highest_layer; number++) {
		const struct check_layer *layer = store->layers[number];
		const struct check_entry *entry;

		for (uint32_t index = 0; layer && (entry = check_entries_next(&layer->entries, &index));
		     index++)
			if (entry->cluster == cluster)
				return check_conclude(store->result, CHECK_DAMAGED,
						      "cluster %u is not free: layer %u has it at index %u",
						      cluster, number, index);
	}
	return check_conclude(store->result, CHECK_DAMAGED, "cluster %u is not free", cluster);
}

static bool replace_entry(struct check_store *store, struct check_layer *layer, uint32_t index,
			  struct check_entry wanted)
{
	drop_entries(store, layer, index, index + 1);
	if (wanted.cluster != CHECK_NONE && is_used(store, wanted.cluster))
		return name_owner(store, wanted.cluster);
	if (!RULE(wanted.cluster != CHECK_NONE || store->holes < store->super.cluster_count + EXTRA_HOLES,
		  "there would be more than %u holes", store->holes))
		return false;

	struct check_entry *entry = malloc(sizeof(*entry));

	if (!entry)
		return check_out_of_memory(store->result);
	*entry = wanted;
	return add_entry(store, layer, index, entry);
}

static bool take_name(const struct check_store *store, char *name, const uint8_t *field)
{
	size_t len = strnlen((const char *)field, CHECK_NAME_SIZE);

	if (!RULE(len && len < CHECK_NAME_SIZE && check_is_zero(field + len, CHECK_NAME_SIZE - len),
		  "name is not 1 to 63 bytes and then zeros"))
		return false;
	memcpy(name, field, CHECK_NAME_SIZE);
	return true;
}

static bool has_only_flags(const struct check_store *store, uint32_t flags, uint32_t known)
{
	return RULE(!(flags & ~known), "flags has the unknown bits %#x", flags & ~known);
}

static bool is_clear_method(const struct check_store *store, uint32_t method)
{
	return RULE(method <= CLEAR_METHOD_MAX, "clear_method %u does not exist", method);
}

static bool are_indexes(const struct check_store *store, const struct check_layer *layer, uint32_t index,
			uint32_t count)
{
	return RULE(count, "count is 0") && RULE((uint64_t)index + count <= layer->size,
						 "index %" PRIu64 " is beyond the layer's size of %u",
						 (uint64_t)index + count - 1, layer->size);
}

static bool are_clusters(const struct check_store *store, uint32_t cluster, uint32_t count)
{
	return RULE((uint64_t)cluster + count <= store->super.cluster_count,
		    "cluster %" PRIu64 " is beyond the cluster_count of %u", (uint64_t)cluster + count - 1,
		    store->super.cluster_count);
}

static bool apply_store(struct check_store *store, const uint8_t *record)
{
	store->clear_method = check_le32(record + 8);
	return RULE(!check_le32(record + 4), "layer is not 0") &&
	       is_clear_method(store, store->clear_method) && take_name(store, store->name, record + 16);
}

static bool has_right_backing(const struct check_store *store, const struct check_layer *wanted)
{
	const struct check_layer *backing = layer_numbered(store, wanted->backing);
	bool has_external = !check_is_zero(wanted->external, CHECK_UUID_SIZE);

	if (!RULE(wanted->backed <= wanted->size, "backed is %u, which is above the size of %u",
		  wanted->backed, wanted->size))
		return false;
	if (!wanted->backing)
		return RULE(has_external || !wanted->backed, "backed is %u, with nothing below",
			    wanted->backed);
	if (!RULE(backing, "backing is layer %u, which does not exist", wanted->backing))
		return false;
	/* Only a layer that exists already can be part of a loop. */
	for (const struct check_layer *below = backing; below && store->layers[wanted->number];
	     below = store->layers[below->backing])
		if (!RULE(below->number != wanted->number,
			  "backing is layer %u, which leads back to this one", wanted->backing))
			return false;
	return RULE(backing->flags & CHECK_READ_ONLY, "backing is layer %u, which is not READ_ONLY",
		    wanted->backing) &&
	       RULE(wanted->backed <= backing->size, "backed is %u, but backing has a size of %u",
		    wanted->backed, backing->size) &&
	       RULE(!has_external, "it has both backing and external");
}

static bool may_become(const struct check_store *store, const struct check_layer *old,
		       const struct check_layer *wanted)
{
	bool is_read_only = wanted->flags & CHECK_READ_ONLY;

	return has_only_flags(store, wanted->flags, LAYER_FLAGS) &&
	       is_clear_method(store, wanted->clear_method) &&
	       RULE(is_read_only || !(wanted->flags & (CHECK_SNAPSHOT | CHECK_HIDDEN)),
		    "it is SNAPSHOT or HIDDEN, but not READ_ONLY") &&
	       RULE(wanted->size <= CHECK_CLUSTERS_MAX, "size is %u, which is above 2^26", wanted->size) &&
	       RULE(store->sum_of_sizes - old->size + wanted->size <= SUM_OF_SIZES_MAX,
		    "the sizes of all layers add up to more than 2^34") &&
	       RULE(!old->dependants || is_read_only, "it has dependants, but loses READ_ONLY") &&
	       RULE(!old->dependants || wanted->size == old->size,
		    "it has dependants, but its size changes from %u to %u", old->size, wanted->size) &&
	       has_right_backing(store, wanted);
}

static void set_backing(struct check_store *store, struct check_layer *layer, uint32_t backing)
{
	if (layer->backing)
		store->layers[layer->backing]->dependants--;
	layer->backing = backing;
	if (backing)
		store->layers[backing]->dependants++;
}

static bool decode_layer(const struct check_store *store, const uint8_t *record, struct check_layer *wanted)
{
	wanted->flags = check_le32(record + 8);
	wanted->clear_method = check_le32(record + 12);
	wanted->size = check_le32(record + 16);
	wanted->backing = check_le32(record + 20);
	wanted->backed = check_le32(record + 24);
	wanted->serial = check_le64(record + 32);
	wanted->created = check_le64(record + 40);
	memcpy(wanted->uuid, record + 48, CHECK_UUID_SIZE);
	memcpy(wanted->external, record + 64, CHECK_UUID_SIZE);
	wanted->name[0] = '\0';
	return wanted->flags & CHECK_HIDDEN ||
	       (take_name(store, wanted->name, record + 80) &&
		RULE(!check_is_zero(wanted->uuid, CHECK_UUID_SIZE), "uuid is null"));
}

static bool apply_layer(struct check_store *store, const uint8_t *record)
{
	uint32_t number = check_le32(record + 4);
	struct check_layer *layer = layer_numbered(store, number);
	struct check_layer old = layer ? *layer : (struct check_layer){ .number = number }, wanted = old;

	if (!RULE(number && number <= store->super.layers_max, "a layer's number must be from 1 to %u",
		  store->super.layers_max) ||
	    !decode_layer(store, record, &wanted) || !may_become(store, &old, &wanted))
		return false;
	layer = layer ?: malloc(sizeof(*layer));
	if (!layer)
		return check_out_of_memory(store->result);
	store->layers[number] = layer;
	store->highest_layer = number > store->highest_layer ? number : store->highest_layer;
	store->sum_of_sizes += (uint64_t)wanted.size - old.size;
	*layer = wanted;
	layer->backing = old.backing;
	set_backing(store, layer, wanted.backing);
	drop_entries(store, layer, layer->size, CHECK_CLUSTERS_MAX);
	return true;
}

static bool apply_remove(struct check_store *store, struct check_layer *layer)
{
	if (!RULE(!layer->dependants || !layer->entries.count, "it has both dependants and entries"))
		return false;
	for (uint32_t number = 1; layer->dependants; number++) {
		struct check_layer *dependant = store->layers[number];

		if (!dependant || dependant->backing != layer->number)
			continue;
		set_backing(store, dependant, layer->backing);
		memcpy(dependant->external, layer->external, CHECK_UUID_SIZE);
		dependant->backed = (uint32_t)check_min(dependant->backed, layer->backed);
	}
	drop_entries(store, layer, 0, CHECK_CLUSTERS_MAX);
	set_backing(store, layer, 0);
	store->sum_of_sizes -= layer->size;
	store->layers[layer->number] = NULL;
	free(layer);
	return true;
}

static bool apply_assign(struct check_store *store, struct check_layer *layer, const uint8_t *record)
{
	uint32_t index = check_le32(record + 8), cluster = check_le32(record + 12);
	uint32_t count = check_le32(record + 16), flags = check_le32(record + 20);
	bool are_holes = cluster == CHECK_NONE;

	if (!are_indexes(store, layer, index, count) || !has_only_flags(store, flags, OPAQUE | ALL_PIECES))
		return false;
	if (are_holes ? !RULE(flags == OPAQUE, "flags is %u for holes", flags)
		      : !are_clusters(store, cluster, count))
		return false;
	for (uint32_t k = 0; k < count; k++) {
		struct check_entry entry = { .cluster = are_holes ? CHECK_NONE : cluster + k,
					     .is_opaque = flags & OPAQUE,
					     .has_all_pieces = flags & ALL_PIECES };

		if (!replace_entry(store, layer, index + k, entry))
			return false;
	}
	return true;
}

static bool add_pieces(const struct check_store *store, struct check_entry *entry, const uint8_t *record)
{
	uint32_t pieces = store->super.cluster_size / store->super.page_size, words_max = (pieces + 63) / 64;
	uint32_t first = check_le32(record + 16), count = (check_le16(record + 2) - PIECES_HEADER_SIZE) / 8U;

	if (!RULE((uint64_t)first + count <= words_max,
		  "first_word is %u, with %u words, but a cluster has %u", first, count, words_max))
		return false;
	for (uint32_t w = first; w < first + count; w++) {
		uint64_t word = check_le64(record + PIECES_HEADER_SIZE + 8 * (size_t)(w - first));

		if (!RULE(w < pieces / 64 || !(word >> (pieces % 64)),
			  "it adds a piece beyond the cluster's %u", pieces))
			return false;
		if (entry->has_all_pieces)
			continue;
		entry->pieces = entry->pieces ?: calloc(words_max, sizeof(*entry->pieces));
		if (!entry->pieces)
			return check_out_of_memory(store->result);
		entry->pieces[w] |= word;
	}
	return true;
}

static bool apply_pieces(struct check_store *store, struct check_layer *layer, const uint8_t *record)
{
	uint32_t index = check_le32(record + 8), cluster = check_le32(record + 12),
		 flags = check_le32(record + 20);

	if (!are_indexes(store, layer, index, 1) || !are_clusters(store, cluster, 1) ||
	    !has_only_flags(store, flags, OPAQUE))
		return false;

	struct check_entry *entry = check_entries_find(&layer->entries, index);

	if (!entry || entry->cluster == CHECK_NONE) {
		if (!replace_entry(store, layer, index, (struct check_entry){ cluster, .is_opaque = entry }))
			return false;
		entry = check_entries_find(&layer->entries, index);
	}
	entry->is_opaque |= flags & OPAQUE;
	return RULE(entry->cluster == cluster, "cluster is %u, but the entry at index %u has %u", cluster,
		    index, entry->cluster) &&
	       add_pieces(store, entry, record);
}

static bool apply_drop(struct check_store *store, struct check_layer *layer, const uint8_t *record)
{
	uint32_t index = check_le32(record + 8), count = check_le32(record + 12);

	if (!are_indexes(store, layer, index, count))
		return false;
	drop_entries(store, layer, index, index + count);
	return true;
}

static bool apply_move(struct check_store *store, struct check_layer *layer, const uint8_t *record)
{
	uint32_t index = check_le32(record + 8), number = check_le32(record + 12);
	struct check_layer *to = layer_numbered(store, number);

	if (!are_indexes(store, layer, index, 1) ||
	    !RULE(check_entries_find(&layer->entries, index), "it has no entry at index %u", index) ||
	    !RULE(to && to->backing == layer->number, "to is layer %u, which is not its dependant", number) ||
	    !RULE(index < to->backed, "layer %u is not backed at index %u", number, index) ||
	    !RULE(!check_entries_find(&to->entries, index), "layer %u has an entry at index %u already",
		  number, index))
		return false;

	struct check_entry *entry = check_entries_take(&layer->entries, index);

	account(store, layer, entry->cluster, -1);
	return add_entry(store, to, index, entry);
}

static const struct {
	const char *name;
	uint16_t length;
} types[RECORD_TYPES] = {
	[STORE] = { "STORE", 80 },
	[LAYER] = { "LAYER", 144 },
	[REMOVE] = { "REMOVE", 8 },
	[ASSIGN] = { "ASSIGN", 24 },
	[PIECES] = { "PIECES", PIECES_HEADER_SIZE },
	[DROP] = { "DROP", 16 },
	[MOVE] = { "MOVE", 16 },
};

const char *check_record_name(uint16_t type)
{
	return type < RECORD_TYPES ? types[type].name : NULL;
}

bool check_store_apply(struct check_store *store, const uint8_t *record)
{
	uint16_t type = check_le16(record), length = check_le16(record + 2);
	struct check_layer *layer = layer_numbered(store, check_le32(record + 4));

	if (!RULE(length == types[type].length || (type == PIECES && length > PIECES_HEADER_SIZE),
		  "length is %u, and not %u", length, types[type].length))
		return false;
	if (type == STORE || type == LAYER)
		return type == STORE ? apply_store(store, record) : apply_layer(store, record);
	if (!RULE(layer, "that layer does not exist"))
		return false;
	switch (type) {
	case REMOVE:
		return apply_remove(store, layer);
	case ASSIGN:
		return apply_assign(store, layer, record);
	case PIECES:
		return apply_pieces(store, layer, record);
	case DROP:
		return apply_drop(store, layer, record);
	default:
		return apply_move(store, layer, record);
	}
}
