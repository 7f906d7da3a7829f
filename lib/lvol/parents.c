/* The changes that give a volume another parent, or none. Each first gives the volume the clusters that it
 * will need, so that a lack of space changes nothing. The pieces are then copied under load, and a last
 * commit changes the link. */
#include "lvol/control.h"

/* Gives the layer an entry wherever it now inherits another one than `stop` shows. `stop` is an ancestor, or
 * NULL. */
static int add_inherited(struct nvl_lvs *store, const struct lv_layer *layer, const struct lv_layer *stop,
			 struct nvl_error *err)
{
	struct lv_filler filler = { .store = store, .layer = layer->record.head.layer };

	for (uint32_t index = 0; layer->backing != stop && index < layer->record.backed; index++) {
		const struct lv_entry *top = nvl_lv_top(layer, index);

		if (!top || top->owner == layer || (stop && top == nvl_lv_top(stop, index)))
			continue;
		if (top->cluster == LV_NONE)
			nvl_lv_fill_with_hole(&filler, index);
		else
			nvl_lv_fill(&filler, index, 0);
	}
	return nvl_lv_finish_filling(&filler, err);
}

/* Commits the records so far, has the job done, and then commits `record`. It ends the change. */
static int copy_and_link(struct nvl_lvs *store, struct lv_job job, const struct lv_layer_record *record,
			 struct nvl_error *err)
{
	int rc = nvl_lv_commit(store, err);

	if (rc)
		return nvl_lv_end(store, rc);
	rc = nvl_lv_order(store, job, err);
	if (rc)
		return rc;
	nvl_lv_add(store, &record->head);
	return nvl_lv_end(store, nvl_lv_commit(store, err));
}

static void set_link(struct lv_layer_record *record, const struct lv_layer *backing,
		     const struct nvl_uuid *external, uint32_t backed)
{
	record->backing = backing ? backing->record.head.layer : 0;
	record->external = external ? *external : (struct nvl_uuid){ 0 };
	record->backed = backing || external ? backed : 0;
}

static uint32_t clusters_lacking(const struct nvl_lvol *volume)
{
	uint32_t size = nvl_lv_index_of(&volume->info.store->map, volume->info.size);

	return size - nvl_load(volume->layer->cluster_count);
}

static int add_all_clusters(struct nvl_lvs *store, const struct lv_layer *layer, struct nvl_error *err)
{
	struct lv_filler filler = { .store = store, .layer = layer->record.head.layer };

	for (uint32_t index = 0; index < layer->record.size; index++) {
		const struct lv_entry *entry = nvl_lv_own(layer, index);

		if (!entry || entry->cluster == LV_NONE)
			nvl_lv_fill(&filler, index, entry ? LV_OPAQUE : 0);
	}
	return nvl_lv_finish_filling(&filler, err);
}

int nvl_lvol_inflate(struct nvl_lvol *volume, struct nvl_error *err)
{
	struct nvl_lvs *store = volume->info.store;
	int rc = nvl_lv_check_complete(volume, err)
			 ?: nvl_lv_begin_taking(store, clusters_lacking(volume), err);

	if (rc)
		return rc;

	struct lv_layer *layer = volume->layer;
	struct lv_layer_record record = layer->record;

	/* The caller may delete an external parent next, so nothing of that is left to the background. */
	record.flags |= LV_THICK | (layer->backing && !layer->origin ? LV_INFLATING : 0);
	nvl_lv_add(store, &record.head);
	rc = add_all_clusters(store, layer, err);
	if (rc || !layer->origin)
		return nvl_lv_end(store, rc ?: nvl_lv_commit(store, err));
	set_link(&record, NULL, NULL, 0);
	return copy_and_link(store, (struct lv_job){ .kind = LV_DETACH, .top = layer }, &record, err);
}

/* How many indexes of the layer show `stop`, which is an ancestor, or NULL for the external parent. */
static uint32_t backed_by(const struct lv_layer *layer, const struct lv_layer *stop)
{
	uint32_t backed = layer->record.backed;

	for (; layer != stop; layer = layer->backing)
		backed = NVL_MIN(backed, layer->record.backed);
	return backed;
}

int nvl_lvol_decouple(struct nvl_lvol *volume, struct nvl_error *err)
{
	struct nvl_lvs *store = volume->info.store;

	if (!nvl_uuid_is_null(&volume->info.external))
		return nvl_lvol_inflate(volume, err);
	if (!volume->info.parent)
		return nvl_fail(err, EINVAL, "volume '%s' has no parent", volume->info.name);

	int rc = nvl_lv_begin_taking(store, clusters_lacking(volume), err);

	if (rc)
		return rc;

	struct lv_layer *layer = volume->layer;
	struct lv_parent next = nvl_lv_parent_of(volume->info.parent->layer);
	struct lv_layer_record record = layer->record;

	rc = add_inherited(store, layer, next.layer, err);
	if (rc)
		return nvl_lv_end(store, rc);
	set_link(&record, next.layer, next.external ? &next.external->uuid : NULL,
		 backed_by(layer, next.layer));
	return copy_and_link(store, (struct lv_job){ .kind = LV_ABSORB, .top = layer, .stop = next.layer },
			     &record, err);
}

static bool has_inflating_descendant(const struct lv_map *map, const struct lv_layer *top)
{
	for (const struct lv_layer *layer = top; layer; layer = nvl_lv_next_layer(map, layer, top))
		if (layer->record.flags & LV_INFLATING)
			return true;
	return false;
}

/* An inflated volume has no parent as far as users know, so a new parent of this one must not show in it. */
static int begin_new_parent(struct nvl_lvol *volume, struct nvl_error *err)
{
	struct nvl_lvs *store = volume->info.store;

	if (!volume->info.is_thin)
		return nvl_fail(err, EINVAL, "volume '%s' is not thin", volume->info.name);
	for (unsigned attempt = 0; attempt < 2; attempt++) {
		if (attempt)
			nvl_lvs_settle(store, store->timeout, NULL);

		int rc = nvl_lv_begin_taking(store, clusters_lacking(volume), err);

		if (rc || !has_inflating_descendant(&store->map, volume->layer))
			return rc;
		nvl_lv_end(store, 0);
	}
	return nvl_fail(err, EBUSY, "an inflated clone of volume '%s' is still being copied; try again later",
			volume->info.name);
}

/* The new parent shows only where the volume has no cluster. So each cluster that is partly written, here and
 * in the descendants, first gets the rest of what it now reads. */
static int link_to(struct nvl_lvol *volume, const struct lv_layer_record *record, struct nvl_error *err)
{
	struct nvl_lvs *store = volume->info.store;
	int rc = add_inherited(store, volume->layer, nvl_lv_parent_of(volume->layer).layer, err);

	if (rc)
		return nvl_lv_end(store, rc);
	rc = copy_and_link(store, (struct lv_job){ .kind = LV_SEAL, .top = volume->layer }, record, err);
	return rc == -EIO ? nvl_lv_check_complete(volume, err) ?: rc : rc;
}

static int check_new_parent(const struct nvl_lvol *volume, const struct nvl_lvol *parent,
			    struct nvl_error *err)
{
	const struct nvl_lvol_info *info = &volume->info;

	if (parent == volume || parent->info.store != info->store)
		return nvl_fail(err, EINVAL,
				"the parent of volume '%s' must be another volume of its lvstore",
				info->name);
	if (info->parent == parent)
		return nvl_fail(err, EEXIST, "'%s' is the parent of volume '%s' already", parent->info.name,
				info->name);
	if (!parent->info.is_snapshot)
		return nvl_fail(err, EINVAL, "volume '%s' is not a snapshot", parent->info.name);
	if (parent->info.size != info->size)
		return nvl_fail(err, EINVAL, "volumes '%s' and '%s' differ in size", info->name,
				parent->info.name);
	return nvl_lv_check_complete(parent, err);
}

int nvl_lvol_set_parent(struct nvl_lvol *volume, struct nvl_lvol *parent, struct nvl_error *err)
{
	int rc = check_new_parent(volume, parent, err) ?: begin_new_parent(volume, err);

	if (rc)
		return rc;

	struct lv_layer_record record = volume->layer->record;

	if (nvl_lv_descends_from(parent->layer, volume->layer)) {
		rc = nvl_fail(err, EINVAL, "volume '%s' descends from '%s'", parent->info.name,
			      volume->info.name);
		return nvl_lv_end(volume->info.store, rc);
	}
	set_link(&record, parent->layer, NULL, record.size);
	return link_to(volume, &record, err);
}

int nvl_lvol_set_parent_bdev(struct nvl_lvol *volume, struct nvl_bdev *parent, struct nvl_error *err)
{
	struct nvl_lvs *store = volume->info.store;
	uint32_t size = 0;

	if (nvl_uuid_equal(&volume->info.external, &parent->uuid))
		return nvl_fail(err, EEXIST, "bdev '%s' is the parent of volume '%s' already",
				parent->opts.name, volume->info.name);

	int rc = begin_new_parent(volume, err);

	if (rc)
		return rc;
	rc = nvl_lv_use_external(store, parent, &size, err);
	if (rc)
		return nvl_lv_end(store, rc);

	struct lv_layer_record record = volume->layer->record;

	set_link(&record, NULL, &parent->uuid, NVL_MIN(size, record.size));
	return link_to(volume, &record, err);
}
