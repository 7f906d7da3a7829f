/* Loading a store, and reading the state that results. */
#include "store.h"

#include <stdlib.h>
#include <string.h>

static const struct check_layer *layer_at(const void *element)
{
	return *(const struct check_layer *const *)element;
}

static int by_name(const void *a, const void *b)
{
	return strcmp(layer_at(a)->name, layer_at(b)->name);
}

static int by_uuid(const void *a, const void *b)
{
	return memcmp(layer_at(a)->uuid, layer_at(b)->uuid, CHECK_UUID_SIZE);
}

static int by_serial(const void *a, const void *b)
{
	return (layer_at(a)->serial > layer_at(b)->serial) - (layer_at(a)->serial < layer_at(b)->serial);
}

/* Returns the first of two neighbours that are equal in that order, or NULL. */
static struct check_layer **sort_volumes(const struct check_store *store,
					 int (*order)(const void *, const void *))
{
	qsort(store->volumes, store->volume_count, sizeof(struct check_layer *), order);
	for (uint32_t i = 1; i < store->volume_count; i++)
		if (!order(&store->volumes[i - 1], &store->volumes[i]))
			return &store->volumes[i - 1];
	return NULL;
}

static bool list_volumes(struct check_store *store)
{
	char text[CHECK_NAME_TEXT_SIZE];

	store->volumes = calloc(store->highest_layer + 1, sizeof(struct check_layer *));
	if (!store->volumes)
		return check_out_of_memory(store->result);
	for (uint32_t number = 1; number <= store->highest_layer; number++)
		if (store->layers[number] && !(store->layers[number]->flags & CHECK_HIDDEN))
			store->volumes[store->volume_count++] = store->layers[number];

	struct check_layer **twins = sort_volumes(store, by_name);

	if (twins)
		return check_conclude(store->result, CHECK_DAMAGED,
				      "layers %u and %u both have the name '%s'", twins[0]->number,
				      twins[1]->number, check_name_text(twins[0]->name, text));
	twins = sort_volumes(store, by_uuid);
	if (twins)
		return check_conclude(store->result, CHECK_DAMAGED, "layers %u and %u both have the UUID %s",
				      twins[0]->number, twins[1]->number,
				      check_uuid_text(twins[0]->uuid, text));
	sort_volumes(store, by_serial);
	return true;
}

bool check_store_load(struct check_store *store, const struct check_disk *disk, struct check_result *result)
{
	*store = (struct check_store){ .disk = disk, .result = result };
	result->verdict = CHECK_WHOLE;
	result->finding[0] = '\0';
	if (!check_store_read_superblock(store))
		return false;
	store->layers = calloc(store->super.layers_max + 1, sizeof(struct check_layer *));
	store->cluster_is_used = calloc(store->super.cluster_count / 8 + 1, 1);
	if (!store->layers || !store->cluster_is_used)
		return check_out_of_memory(result);
	return check_store_replay(store) &&
	       check_rule(result, store->name[0], "the log has no STORE record") && list_volumes(store);
}

void check_store_free(struct check_store *store)
{
	for (uint32_t number = 1; number <= store->highest_layer; number++) {
		if (store->layers[number])
			check_entries_free(&store->layers[number]->entries);
		free(store->layers[number]);
	}
	free(store->layers);
	free(store->cluster_is_used);
	free(store->volumes);
}

static bool has_piece(const struct check_entry *entry, uint32_t piece)
{
	return entry->has_all_pieces || (entry->pieces && entry->pieces[piece / 64] >> (piece % 64) & 1);
}

struct check_place check_store_find(const struct check_store *store, const struct check_layer *layer,
				    uint64_t offset)
{
	const struct check_superblock *super = &store->super;
	uint32_t index = (uint32_t)(offset / super->cluster_size),
		 rest = (uint32_t)(offset % super->cluster_size);

	for (;; layer = store->layers[layer->backing]) {
		const struct check_entry *entry = check_entries_find(&layer->entries, index);

		if (entry && has_piece(entry, rest / super->page_size))
			return (struct check_place){
				CHECK_ON_DISK,
				super->data_offset + (uint64_t)entry->cluster * super->cluster_size + rest
			};
		if ((entry && entry->is_opaque) || index >= layer->backed)
			return (struct check_place){ CHECK_ZEROS };
		if (!layer->backing)
			return (struct check_place){ CHECK_EXTERNAL, offset, layer->external };
	}
}

const struct check_layer *check_store_parent(const struct check_store *store, const struct check_layer *layer,
					     const uint8_t **external)
{
	*external = NULL;
	while (!(layer->flags & CHECK_INFLATING)) {
		if (!layer->backing) {
			*external = check_is_zero(layer->external, CHECK_UUID_SIZE) ? NULL : layer->external;
			break;
		}
		layer = store->layers[layer->backing];
		if (!(layer->flags & CHECK_HIDDEN))
			return layer;
	}
	return NULL;
}
