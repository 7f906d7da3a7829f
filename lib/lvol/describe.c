/* Volumes as users see them. They are derived from the layers that a change has touched, so that queries need
 * not look at the map. The background changes nothing that they show, except how many clusters they have. */
#include "lvol/control.h"

#include "util/text.h"

#include <stdlib.h>

void nvl_lvs_lock(struct nvl_lvs *store)
{
	pthread_mutex_lock(&store->lock);
}

void nvl_lvs_unlock(struct nvl_lvs *store)
{
	pthread_mutex_unlock(&store->lock);
}

static uint32_t hash_of_uuid(const struct nvl_uuid *uuid)
{
	uint32_t words[4];

	memcpy(words, uuid->bytes, sizeof(words));
	return words[0] ^ words[1] ^ words[2] ^ words[3];
}

struct nvl_lvol *nvl_lvs_find(const struct nvl_lvs *store, const char *name)
{
	uint32_t hash = nvl_text_hash(name);

	nvl_index_for_each(volume, &store->by_name, hash, struct nvl_lvol, by_name)
		if (!strcmp(volume->info.name, name))
			return volume;
	return NULL;
}

struct nvl_lvol *nvl_lvs_find_uuid(const struct nvl_lvs *store, const struct nvl_uuid *uuid)
{
	uint32_t hash = hash_of_uuid(uuid);

	nvl_index_for_each(volume, &store->by_uuid, hash, struct nvl_lvol, by_uuid)
		if (nvl_uuid_equal(&volume->info.uuid, uuid))
			return volume;
	return NULL;
}

struct nvl_lvol *nvl_lvs_next_volume(const struct nvl_lvs *store, const struct nvl_lvol *previous)
{
	return nvl_list_at(&store->volumes, previous ? previous->link.next : store->volumes.next,
			   struct nvl_lvol, link);
}

struct nvl_lvol *nvl_lvol_next_clone(const struct nvl_lvol *parent, const struct nvl_lvol *previous)
{
	return nvl_list_at(&parent->clones, previous ? previous->clone_link.next : parent->clones.next,
			   struct nvl_lvol, clone_link);
}

void nvl_lvol_get_info(const struct nvl_lvol *volume, struct nvl_lvol_info *info)
{
	*info = volume->info;
	info->allocated_clusters = nvl_load(volume->layer->cluster_count);
}

void nvl_lvs_get_info(const struct nvl_lvs *store, struct nvl_lvs_info *info)
{
	const struct lv_map *map = &store->map;

	*info = (struct nvl_lvs_info){ .uuid = store->uuid,
				       .base = store->base,
				       .block_size = store->bdev.block_size,
				       .page_size = map->page_size,
				       .cluster_size = map->cluster_size,
				       .clear_method = store->described.clear_method,
				       .free_clusters = nvl_lv_free_count(map),
				       .max_size = store->max_size,
				       .volumes = store->by_uuid.count,
				       .volumes_max = nvl_load(map->layers_max),
				       .commits = nvl_load(store->log.commits),
				       .checkpoints = nvl_load(store->log.checkpoints),
				       .refused_writes = nvl_load(store->refused_writes),
				       .memory = nvl_load(map->memory),
				       .is_read_only = store->is_read_only,
				       .is_failing =
					       nvl_load(store->log.is_failing) || nvl_load(store->is_broken),
				       .is_tidying = nvl_load(store->tidy.doing) != LV_NO_JOB };
	NVL_TEXT_COPY(info->name, store->described.name);
	info->total_clusters = nvl_load(map->cluster_count);
	nvl_list_for_each(volume, &store->volumes, struct nvl_lvol, link) {
		uint64_t size = volume->info.size / map->cluster_size,
			 has = nvl_load(volume->layer->cluster_count);

		if (!volume->info.is_read_only)
			info->promised_clusters += size - NVL_MIN(has, size);
	}
	info->is_low = 10 * info->free_clusters <= info->total_clusters &&
		       info->promised_clusters > info->free_clusters;
}

int nvl_lv_check_complete(const struct nvl_lvol *volume, struct nvl_error *err)
{
	char text[NVL_UUID_TEXT_SIZE];

	if (nvl_uuid_is_null(&volume->info.missing))
		return 0;
	return nvl_fail(err, ENODEV, "volume '%s' is degraded: its external parent %s is missing",
			volume->info.name, nvl_uuid_format(&volume->info.missing, text));
}

int nvl_lv_check_name(const char *name, struct nvl_error *err)
{
	if (!name || !*name || strlen(name) >= NVL_LVOL_NAME_SIZE)
		return nvl_fail(err, EINVAL, "a name has 1 to %u bytes, not %zu", NVL_LVOL_NAME_SIZE - 1,
				name ? strlen(name) : 0);
	return 0;
}

void nvl_lv_set_name(char field[NVL_LVOL_NAME_SIZE], const char *name)
{
	memset(field, 0, NVL_LVOL_NAME_SIZE);
	nvl_text_copy(field, NVL_LVOL_NAME_SIZE, name);
}

struct lv_parent nvl_lv_parent_of(const struct lv_layer *layer)
{
	while (!(layer->record.flags & LV_INFLATING)) {
		if (!layer->backing || !(layer->backing->record.flags & LV_HIDDEN))
			return (struct lv_parent){ layer->backing, layer->external };
		layer = layer->backing;
	}
	return (struct lv_parent){ 0 };
}

static void forget_name(struct nvl_lvs *store, struct nvl_lvol *volume)
{
	if (*volume->info.name)
		nvl_index_remove(&store->by_name, &volume->by_name);
	*volume->info.name = '\0';
}

static void free_volume(struct nvl_lvs *store, struct nvl_lvol *volume)
{
	forget_name(store, volume);
	nvl_index_remove(&store->by_uuid, &volume->by_uuid);
	nvl_list_remove(&volume->link);
	free(volume);
}

void nvl_lv_free_volumes(struct nvl_lvs *store)
{
	nvl_list_for_each(volume, &store->volumes, struct nvl_lvol, link)
		free_volume(store, volume);
}

/* Returns NULL without memory. */
static struct nvl_lvol *new_volume(struct nvl_lvs *store, const struct lv_layer *layer)
{
	struct nvl_lvol *volume = nvl_alloc_lines(sizeof(*volume));

	if (!volume)
		return NULL;
	volume->info.store = store;
	volume->info.uuid = layer->record.uuid;
	nvl_list_init(&volume->clones);
	nvl_index_add(&store->by_uuid, &volume->by_uuid, hash_of_uuid(&volume->info.uuid));
	nvl_list_append(&store->volumes, &volume->link);
	return volume;
}

static int match_layer(struct nvl_lvs *store, struct lv_layer *layer, struct nvl_error *err)
{
	struct nvl_lvol *volume = nvl_lvs_find_uuid(store, &layer->record.uuid) ?: new_volume(store, layer);
	char text[NVL_UUID_TEXT_SIZE];

	if (!volume)
		return nvl_fail_no_memory(err);
	if (nvl_list_linked(&volume->touched_link) && volume->has_layer && volume->layer != layer)
		return nvl_fail(err, EUCLEAN, "two volumes have the UUID %s",
				nvl_uuid_format(&volume->info.uuid, text));
	nvl_list_append_once(&store->touched, &volume->touched_link);
	volume->has_layer = true;
	volume->serial = layer->record.serial;
	if (volume->layer != layer)
		nvl_store(volume->layer, layer);
	if (strcmp(volume->info.name, layer->record.name) != 0)
		forget_name(store, volume);
	return 0;
}

static int compare_serials(const void *a, const void *b)
{
	const struct nvl_lvol *left = *(struct nvl_lvol *const *)a, *right = *(struct nvl_lvol *const *)b;

	if (left->serial != right->serial)
		return left->serial < right->serial ? -1 : 1;
	return left->layer->record.head.layer < right->layer->record.head.layer ? -1 : 1;
}

/* Sorts the volumes that follow the link `last_old`. Without memory they are only listed in another order. */
static void sort_new_volumes(struct nvl_lvs *store, const struct nvl_list *last_old, size_t count)
{
	struct nvl_lvol **sorted = count > 1 ? calloc(count, sizeof(struct nvl_lvol *)) : NULL;

	if (!sorted)
		return;
	for (size_t i = 0; i < count; i++) {
		sorted[i] = nvl_container_of(last_old->next, struct nvl_lvol, link);
		nvl_list_remove(&sorted[i]->link);
	}
	qsort(sorted, count, sizeof(struct nvl_lvol *), compare_serials);
	for (size_t i = 0; i < count; i++)
		nvl_list_append(&store->volumes, &sorted[i]->link);
	free(sorted);
}

static void set_parent(struct nvl_lvol *volume, struct nvl_lvol *parent)
{
	if (parent == volume->info.parent)
		return;
	nvl_list_remove(&volume->clone_link);
	volume->info.parent = parent;
	if (!parent)
		return;

	/* Appending to a link inserts before it. */
	struct nvl_list *next = &parent->clones;

	while (next->prev != &parent->clones &&
	       nvl_container_of(next->prev, struct nvl_lvol, clone_link)->serial > volume->serial)
		next = next->prev;
	nvl_list_append(next, &volume->clone_link);
}

static int describe_volume(struct nvl_lvs *store, struct nvl_lvol *volume, struct nvl_error *err)
{
	const struct lv_layer *layer = volume->layer;
	struct lv_parent parent = nvl_lv_parent_of(layer);
	struct nvl_lvol_info *info = &volume->info;
	char name[4 * NVL_LVOL_NAME_SIZE];

	if (!*info->name) {
		nvl_text_escape(name, sizeof(name), layer->record.name);
		if (nvl_lvs_find(store, layer->record.name))
			return nvl_fail(err, EUCLEAN, "two volumes have the name '%s'", name);
		memcpy(info->name, layer->record.name, sizeof(info->name));
		nvl_index_add(&store->by_name, &volume->by_name, nvl_text_hash(info->name));
	}
	info->size = nvl_lv_bytes(&store->map, layer->record.size);
	info->created = layer->record.created;
	info->clear_method = layer->record.clear_method;
	info->is_thin = !(layer->record.flags & LV_THICK);
	info->is_read_only = layer->record.flags & LV_READ_ONLY;
	info->is_snapshot = layer->record.flags & LV_SNAPSHOT;
	set_parent(volume, parent.layer ? nvl_lvs_find_uuid(store, &parent.layer->record.uuid) : NULL);
	info->external = parent.external ? parent.external->uuid : (struct nvl_uuid){ 0 };
	info->missing = layer->origin && !layer->origin->bdev ? layer->origin->uuid : (struct nvl_uuid){ 0 };
	if (info->is_read_only && !volume->is_gated)
		nvl_store(volume->is_gated, true);
	return 0;
}

/* The next record of a change that sets or removes a layer. Start with NULL; the end is NULL. */
static const struct lv_record *next_layer_record(const struct lv_records *change,
						 const struct lv_record *record)
{
	const uint8_t *at =
		record ? (const uint8_t *)record + record->length : change->bytes + sizeof(struct lv_commit);

	for (; at < change->bytes + change->len; at += record->length) {
		record = (const struct lv_record *)at;
		if (record->type == LV_LAYER || record->type == LV_REMOVE)
			return record;
	}
	return NULL;
}

void nvl_lv_foresee(struct nvl_lvs *store, const struct lv_records *change)
{
	for (const struct lv_record *record = NULL; (record = next_layer_record(change, record));) {
		const struct lv_layer *layer = store->map.layers[record->layer];

		if (!layer || layer->record.flags & LV_HIDDEN)
			continue;

		struct nvl_lvol *volume = nvl_lvs_find_uuid(store, &layer->record.uuid);

		volume->has_layer = false;
		nvl_list_append_once(&store->touched, &volume->touched_link);
	}
}

/* A layer's descendants are included, because their parents and their external parent depend on it. */
static int match_tree(struct nvl_lvs *store, struct lv_layer *top, struct nvl_error *err)
{
	struct lv_layer *layer = top ?: nvl_lv_next_layer(&store->map, NULL, NULL);
	int rc = 0;

	for (; !rc && layer; layer = nvl_lv_next_layer(&store->map, layer, top))
		rc = layer->record.flags & LV_HIDDEN ? 0 : match_layer(store, layer, err);
	return rc;
}

int nvl_lv_describe(struct nvl_lvs *store, const struct lv_records *change, struct nvl_error *err)
{
	const struct nvl_list *last_old = store->volumes.prev;
	size_t old_count = store->by_uuid.count;
	int rc = change ? 0 : match_tree(store, NULL, err);

	store->described = store->map.record;
	for (const struct lv_record *record = NULL;
	     !rc && change && (record = next_layer_record(change, record));)
		rc = store->map.layers[record->layer]
			     ? match_tree(store, store->map.layers[record->layer], err)
			     : 0;
	if (rc)
		return rc;
	sort_new_volumes(store, last_old, store->by_uuid.count - old_count);
	nvl_list_for_each(volume, &store->touched, struct nvl_lvol, touched_link)
		rc = rc || !volume->has_layer ? rc : describe_volume(store, volume, err);
	nvl_list_drain(volume, &store->touched, struct nvl_lvol, touched_link) {
		if (volume->has_layer)
			continue;
		set_parent(volume, NULL);
		free_volume(store, volume);
	}
	return rc;
}
