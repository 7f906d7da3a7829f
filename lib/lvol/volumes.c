/* The changes to volumes that are one commit each. */
#include "lvol/control.h"

#include "util/clock.h"

#include <time.h>

#define DISSOLVING_PATIENCE (5 * SEC)

static int check_new_name(const struct nvl_lvs *store, const char *name, struct nvl_error *err)
{
	int rc = nvl_lv_check_name(name, err);

	if (!rc && nvl_lvs_find(store, name))
		return nvl_fail(err, EEXIST, "lvstore '%s' has a volume '%s' already", store->described.name,
				name);
	return rc;
}

static int check_writable(const struct nvl_lvol *volume, int code, struct nvl_error *err)
{
	return volume->info.is_read_only ? nvl_fail(err, code, "volume '%s' is read-only", volume->info.name)
					 : 0;
}

static int count_clusters(const struct nvl_lvs *store, uint64_t size, uint32_t *count, struct nvl_error *err)
{
	uint64_t size_max = nvl_lv_bytes(&store->map, NVL_LVS_CLUSTERS_MAX);

	if (size > size_max)
		return nvl_fail(err, EINVAL,
				"a volume of lvstore '%s' has at most %" PRIu64 " bytes, not %" PRIu64,
				store->described.name, size_max, size);
	*count = (uint32_t)((size + store->map.cluster_size - 1) / store->map.cluster_size);
	return 0;
}

/* For a change that adds this many layers, and this many clusters to the sizes of all layers. */
static int check_room(const struct nvl_lvs *store, unsigned layers, uint64_t size, struct nvl_error *err)
{
	const struct lv_map *map = &store->map;

	if (map->layer_count + layers > map->layers_max)
		return nvl_fail(err, ENOSPC,
				"lvstore '%s' holds at most %u volumes, with the deleted snapshots that "
				"clones still need",
				map->record.name, map->layers_max);
	if (map->size_sum + size > LV_SIZE_SUM_MAX)
		return nvl_fail(err, ENOSPC,
				"the sizes of the volumes of lvstore '%s' add up to at most %" PRIu64
				" clusters",
				map->record.name, LV_SIZE_SUM_MAX);
	return 0;
}

/* check_room has made sure that there is one. */
static uint32_t unused_number(const struct lv_map *map, uint32_t after)
{
	after = NVL_MAX(after, map->last_taken_number);
	while (map->layers[++after])
		continue;
	return after;
}

/* `rank` counts the new volumes of one change, from 1. */
static void give_identity(const struct lv_map *map, struct lv_layer_record *record, const char *name,
			  unsigned rank)
{
	record->serial = map->last_serial + rank;
	record->created = (uint64_t)time(NULL);
	nvl_uuid_random(&record->uuid);
	nvl_lv_set_name(record->name, name);
}

/* Makes the record that of a thin, writable layer on `backing`. */
static void put_on(struct lv_layer_record *record, const struct lv_layer *backing)
{
	record->flags = 0;
	record->backing = backing->record.head.layer;
	record->size = record->backed = backing->record.size;
	record->external = (struct nvl_uuid){ 0 };
}

static int add_clusters(struct nvl_lvs *store, uint32_t layer, uint32_t first, uint32_t end,
			struct nvl_error *err)
{
	struct lv_filler filler = { .store = store, .layer = layer };

	for (uint32_t index = first; index < end; index++)
		nvl_lv_fill(&filler, index, 0);
	return nvl_lv_finish_filling(&filler, err);
}

/* Completes the record of a new volume, commits it, and ends the change. */
static int add_volume(struct nvl_lvs *store, struct lv_layer_record *record, const char *name,
		      struct nvl_lvol **out, struct nvl_error *err)
{
	int rc = check_room(store, 1, record->size, err);

	if (rc)
		return nvl_lv_end(store, rc);
	record->head = LV_HEAD(LV_LAYER, *record, unused_number(&store->map, 0));
	give_identity(&store->map, record, name, 1);
	nvl_lv_add(store, &record->head);
	if (record->flags & LV_THICK)
		rc = add_clusters(store, record->head.layer, 0, record->size, err);
	rc = rc ?: nvl_lv_commit(store, err);
	if (!rc && out)
		*out = nvl_lvs_find_uuid(store, &record->uuid);
	return nvl_lv_end(store, rc);
}

int nvl_lvol_create(struct nvl_lvs *store, const struct nvl_lvol_opts *opts, struct nvl_lvol **out,
		    struct nvl_error *err)
{
	bool has_method = opts->clear_method <= NVL_LVOL_CLEAR_ZEROES;
	struct lv_layer_record record = { .flags = opts->is_thin ? 0 : LV_THICK,
					  .clear_method = has_method ? opts->clear_method
								     : store->described.clear_method };
	int rc = check_new_name(store, opts->name, err)
			 ?: count_clusters(store, opts->size, &record.size, err);

	rc = rc ?: nvl_lv_begin_taking(store, opts->is_thin ? 0 : record.size, err);
	return rc ?: add_volume(store, &record, opts->name, out, err);
}

static void mark_as_snapshot(struct nvl_lvs *store, const struct lv_layer *layer)
{
	struct lv_layer_record record = layer->record;

	record.flags |= LV_SNAPSHOT;
	if (record.flags != layer->record.flags)
		nvl_lv_add(store, &record.head);
}

static int check_parent(const struct nvl_lvol *source, struct nvl_error *err)
{
	if (!source->info.is_read_only)
		return nvl_fail(err, EINVAL, "volume '%s' is writable; take a snapshot of it first",
				source->info.name);
	return 0;
}

int nvl_lvol_clone(struct nvl_lvol *source, const char *name, struct nvl_lvol **out, struct nvl_error *err)
{
	struct nvl_lvs *store = source->info.store;
	struct lv_layer_record record = { .clear_method = source->info.clear_method };
	int rc = check_new_name(store, name, err) ?: check_parent(source, err) ?: nvl_lv_begin(store, false, err);

	if (rc)
		return rc;
	mark_as_snapshot(store, source->layer);
	put_on(&record, source->layer);
	return add_volume(store, &record, name, out, err);
}

int nvl_lvol_clone_bdev(struct nvl_lvs *store, struct nvl_bdev *parent, const char *name,
			struct nvl_lvol **out, struct nvl_error *err)
{
	struct lv_layer_record record = { .clear_method = store->described.clear_method,
					  .external = parent->uuid };
	int rc = check_new_name(store, name, err) ?: nvl_lv_begin(store, false, err);

	if (rc)
		return rc;
	rc = nvl_lv_use_external(store, parent, &record.size, err);
	record.backed = record.size;
	return rc ? nvl_lv_end(store, rc) : add_volume(store, &record, name, out, err);
}

/* A closed gate sends a volume's new writes to the home reactor, where they wait while the store is held. */
static void set_gates(struct nvl_lvol *const *volumes, unsigned count, bool is_closed)
{
	for (unsigned i = 0; i < count; i++)
		nvl_store(volumes[i]->is_gated, is_closed || volumes[i]->info.is_read_only);
}

/* Begins a change during which the volumes have no write running. */
static int begin_gated(struct nvl_lvol *const *volumes, unsigned count, struct nvl_error *err)
{
	set_gates(volumes, count, true);

	int rc = nvl_lv_begin(volumes[0]->info.store, true, err);

	if (rc)
		set_gates(volumes, count, false);
	return rc;
}

static int end_gated(struct nvl_lvol *const *volumes, unsigned count, int rc)
{
	set_gates(volumes, count, false);
	return nvl_lv_end(volumes[0]->info.store, rc);
}

static int check_group(struct nvl_lvol *const *volumes, const char *const *names, unsigned count,
		       struct nvl_error *err)
{
	if (!count || count > NVL_LVOL_GROUP_MAX)
		return nvl_fail(err, EINVAL, "one call takes snapshots of 1 to %u volumes, not %u",
				NVL_LVOL_GROUP_MAX, count);
	for (unsigned i = 0; i < count; i++) {
		const struct nvl_lvol_info *info = &volumes[i]->info;

		if (info->store != volumes[0]->info.store)
			return nvl_fail(err, EINVAL, "volumes '%s' and '%s' are in different lvstores",
					volumes[0]->info.name, info->name);

		int rc =
			check_new_name(info->store, names[i], err) ?: check_writable(volumes[i], EINVAL, err);

		for (unsigned k = 0; !rc && k < i; k++) {
			if (volumes[k] == volumes[i])
				rc = nvl_fail(err, EINVAL, "volume '%s' is named twice", info->name);
			else if (!strcmp(names[k], names[i]))
				rc = nvl_fail(err, EEXIST, "two snapshots would have the name '%s'",
					      names[i]);
		}
		if (rc)
			return rc;
	}
	return 0;
}

/* The volume's layer becomes the snapshot, so no entry moves. */
static void add_snapshot(struct nvl_lvs *store, const struct lv_layer *layer, const char *name,
			 uint32_t number, unsigned rank)
{
	struct lv_layer_record snapshot = layer->record, volume = layer->record;

	snapshot.flags |= LV_READ_ONLY | LV_SNAPSHOT;
	give_identity(&store->map, &snapshot, name, rank);
	nvl_lv_add(store, &snapshot.head);
	volume.head.layer = number;
	put_on(&volume, layer);
	nvl_lv_add(store, &volume.head);
}

int nvl_lvol_snapshot(struct nvl_lvol *const *volumes, const char *const *names, unsigned count,
		      struct nvl_lvol **out, struct nvl_error *err)
{
	int rc = check_group(volumes, names, count, err) ?: begin_gated(volumes, count, err);

	if (rc)
		return rc;

	struct nvl_lvs *store = volumes[0]->info.store;
	uint64_t size = 0;
	uint32_t number = 0;

	for (unsigned i = 0; i < count; i++)
		size += volumes[i]->layer->record.size;
	rc = check_room(store, count, size, err);
	for (unsigned i = 0; !rc && i < count; i++) {
		number = unused_number(&store->map, number);
		add_snapshot(store, volumes[i]->layer, names[i], number, i + 1);
	}
	rc = rc ?: nvl_lv_commit(store, err);
	for (unsigned i = 0; !rc && out && i < count; i++)
		out[i] = volumes[i]->info.parent;
	return end_gated(volumes, count, rc);
}

int nvl_lvol_set_read_only(struct nvl_lvol *volume, struct nvl_error *err)
{
	if (volume->info.is_read_only)
		return 0;

	int rc = begin_gated(&volume, 1, err);

	if (rc)
		return rc;

	struct lv_layer_record record = volume->layer->record;

	record.flags |= LV_READ_ONLY;
	nvl_lv_add(volume->info.store, &record.head);
	rc = nvl_lv_commit(volume->info.store, err);
	if (!rc && volume->info.bdev)
		nvl_store(volume->info.bdev->read_only, true);
	return end_gated(&volume, 1, rc);
}

int nvl_lvol_rename(struct nvl_lvol *volume, const char *name, struct nvl_error *err)
{
	struct nvl_lvs *store = volume->info.store;

	if (name && !strcmp(name, volume->info.name))
		return 0;

	int rc = check_new_name(store, name, err) ?: nvl_lv_begin(store, false, err);

	if (rc)
		return rc;

	struct lv_layer_record record = volume->layer->record;

	nvl_lv_set_name(record.name, name);
	nvl_lv_add(store, &record.head);
	return nvl_lv_end(store, nvl_lv_commit(store, err));
}

int nvl_lvol_resize(struct nvl_lvol *volume, uint64_t size, struct nvl_error *err)
{
	struct nvl_lvs *store = volume->info.store;
	uint32_t old_count = nvl_lv_index_of(&store->map, volume->info.size), count = 0;
	int rc = check_writable(volume, EPERM, err) ?: count_clusters(store, size, &count, err);
	uint32_t gain = count - NVL_MIN(old_count, count);

	rc = rc ?: nvl_lv_begin_taking(store, volume->info.is_thin ? 0 : gain, err);
	if (rc)
		return rc;

	struct lv_layer_record record = volume->layer->record;

	record.size = count;
	record.backed = NVL_MIN(record.backed, count);
	nvl_lv_add(store, &record.head);
	rc = check_room(store, 0, gain, err);
	if (!rc && record.flags & LV_THICK)
		rc = add_clusters(store, record.head.layer, old_count, count, err);
	return nvl_lv_end(store, rc ?: nvl_lv_commit(store, err));
}

static void add_removal(struct nvl_lvs *store, const struct lv_layer *layer)
{
	nvl_lv_add(store, &LV_HEAD(LV_REMOVE, struct lv_record, layer->record.head.layer));
}

static bool has_one_dependant(const struct lv_layer *layer)
{
	return layer->dependants.next == layer->dependants.prev;
}

/* Removes a layer that has no dependants, and the hidden ones that were only there for it. */
static void add_removals(struct nvl_lvs *store, const struct lv_layer *layer)
{
	do {
		add_removal(store, layer);
		layer = layer->backing;
	} while (layer && layer->record.flags & LV_HIDDEN && has_one_dependant(layer));
}

static int check_revert(const struct nvl_lvol *volume, const struct nvl_lvol *snapshot, struct nvl_error *err)
{
	if (snapshot->info.store != volume->info.store)
		return nvl_fail(err, EINVAL, "volumes '%s' and '%s' are in different lvstores",
				volume->info.name, snapshot->info.name);
	return check_writable(volume, EPERM, err)
		       ?: check_parent(snapshot, err)
		       ?: nvl_lv_check_complete(snapshot, err)
		       ?: volume->info.bdev ? nvl_bdev_check_unused(volume->info.bdev, err) : 0;
}

int nvl_lvol_revert(struct nvl_lvol *volume, struct nvl_lvol *snapshot, struct nvl_error *err)
{
	struct nvl_lvs *store = volume->info.store;
	int rc = check_revert(volume, snapshot, err) ?: begin_gated(&volume, 1, err);

	if (rc)
		return rc;

	struct lv_layer_record record = volume->layer->record;
	uint32_t size = snapshot->layer->record.size;

	add_removals(store, volume->layer);
	mark_as_snapshot(store, snapshot->layer);
	rc = check_room(store, 0, size - NVL_MIN(record.size, size), err);
	put_on(&record, snapshot->layer);
	nvl_lv_add(store, &record.head);
	return end_gated(&volume, 1, rc ?: nvl_lv_commit(store, err));
}

int nvl_lvol_delete(struct nvl_lvol *volume, struct nvl_error *err)
{
	struct nvl_lvs *store = volume->info.store;

	if (volume->info.bdev || volume->copies)
		return nvl_fail(err, EBUSY, "volume '%s' %s", volume->info.name,
				volume->copies ? "is being copied" : "is in use");

	int rc = nvl_lv_begin(store, false, err);

	if (rc)
		return rc;

	const struct lv_layer *backing = volume->layer->backing;
	struct lv_layer_record record = volume->layer->record;
	bool has_dependants = !nvl_list_empty(&volume->layer->dependants);
	bool dissolves = has_dependants || (backing && backing->record.flags & LV_HIDDEN);

	record.flags |= LV_HIDDEN;
	if (!has_dependants)
		add_removals(store, volume->layer);
	else
		nvl_lv_add(store, &record.head);
	rc = nvl_lv_end(store, nvl_lv_commit(store, err));
	if (!rc && dissolves)
		nvl_wait_until(nvl_load(store->tidy.doing) != LV_DISSOLVE, DISSOLVING_PATIENCE);
	return rc;
}
