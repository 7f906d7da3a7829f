/* The admin's changes to a store, made while hosts do I/O. Each first says in model.next what it will do. */
#include "store.h"

#include "util/clock.h"

#define GROUP_MAX 3

void new_name(char *name)
{
	snprintf(name, sizeof(model.now.name), "n%u", ++process.names);
}

static bool is_any(NVL_UNUSED const struct volume *volume)
{
	return true;
}

bool is_read_only(const struct volume *volume)
{
	return volume->is_read_only;
}

static bool is_writable(const struct volume *volume)
{
	return !volume->is_read_only;
}

static bool is_clone(const struct volume *volume)
{
	return volume->parent != NO_PARENT;
}

static bool is_snapshot(const struct volume *volume)
{
	return volume->is_snapshot;
}

bool pick_volume(bool (*fits)(const struct volume *volume), unsigned *slot)
{
	unsigned count = 0;

	*slot = 0;
	for (unsigned i = 0; i < VOLUMES; i++)
		if (model.now.volumes[i].exists && fits(&model.now.volumes[i]) && !sim_below(++count))
			*slot = i;
	return count;
}

static struct nvl_lvol *handle_of(unsigned slot)
{
	return process.handles[slot].volume;
}

/* Returns a copy of `like`, or contents of zeros, that neither catalog uses. */
static unsigned new_contents(const struct volume *like)
{
	unsigned used = 0;

	for (unsigned slot = 0; slot < VOLUMES; slot++) {
		used |= (unsigned)model.now.volumes[slot].exists << model.now.volumes[slot].contents;
		used |= (unsigned)model.next.volumes[slot].exists << model.next.volumes[slot].contents;
	}

	unsigned place = (unsigned)__builtin_ctz(~used);

	if (like)
		model.contents[place] = model.contents[like->contents];
	else
		sim_contents_clear(&model.contents[place], (struct sim_blocks){ 0, SIM_CONTENT_BLOCKS });
	model.contents[place].as_of = SIM_ONGOING;
	return place;
}

/* Adds a thin, writable volume to model.next, with the size and data of `like`. */
static bool add_volume(const struct volume *like, unsigned parent, unsigned *slot)
{
	for (*slot = 0; *slot < VOLUMES; ++*slot) {
		struct volume *volume = &model.next.volumes[*slot];

		if (volume->exists)
			continue;
		*volume = (struct volume){ .exists = true,
					   .is_thin = true,
					   .contents = new_contents(like),
					   .parent = parent,
					   .clusters = like ? like->clusters : 0 };
		new_name(volume->name);
		process.handles[*slot] = (struct handle){ .thick_since = SIM_ONGOING };
		return true;
	}
	return false;
}

/* Call it once model.next is complete. */
void begin_change(enum sim_event activity, unsigned favourite)
{
	sim_note(SIM_CHANGE, activity - SIM_CRASH_IN_OPEN, favourite);
	model.is_changing = true;
	sim_load.favourite = favourite;
	begin_activity(activity);
}

/* Inflating may fail after it has made the volume thick. */
static void note_reserved_space(void)
{
	for (unsigned slot = 0; slot < VOLUMES; slot++) {
		struct volume *volume = &model.now.volumes[slot];
		struct nvl_lvol_info info;

		if (!volume->exists || !volume->is_thin || model.next.volumes[slot].is_thin)
			continue;
		nvl_lvol_get_info(handle_of(slot), &info);
		volume->is_thin = info.is_thin;
	}
}

/* Returns whether the change was made. It may be refused with the errno value `excused`. */
bool end_change(int rc, const struct nvl_error *err, int excused)
{
	if (rc && rc != -excused) {
		sim_note(SIM_CHANGE_FAILS, 0, (uint64_t)-rc);
		sim_require(is_troubled() &&
				    (rc == -EIO || rc == -ETIMEDOUT || rc == -ENOMEM || rc == -EBUSY),
			    "a change fails with no cause: %s", err->message);
		note_reserved_space();
		nvl_clock_sleep(sim_below(10 * base_disk.latency));
		end_trouble();
		return false;
	}
	if (rc)
		sim_note(SIM_CHANGE_REFUSED, 0, (uint64_t)-rc);
	else
		model.now = model.next;
	model.is_changing = false;
	for (unsigned slot = 0; slot < VOLUMES; slot++)
		sim_load.disks[slot].snapshot = NULL;
	return !rc;
}

static void create(void)
{
	struct nvl_error err;
	unsigned slot;

	if (!add_volume(NULL, NO_PARENT, &slot))
		return;

	struct volume *volume = &model.next.volumes[slot];

	volume->clusters = (uint32_t)sim_between(1, shape.clusters_max);
	volume->is_thin = shape.window || !sim_one_in(3);

	struct nvl_lvol_opts opts = { volume->name, size_of(volume->clusters), volume->is_thin,
				      (enum nvl_lvol_clear)sim_below(NVL_LVOL_CLEAR_AS_STORE + 1) };

	begin_change(SIM_CRASH_IN_CREATE, slot);
	end_change(nvl_lvol_create(process.store, &opts, NULL, &err), &err, ENOSPC);
}

static bool add_snapshot(unsigned origin, unsigned *slot)
{
	struct volume *volume = &model.next.volumes[origin];

	if (volume->parent != model.now.volumes[origin].parent || !add_volume(volume, volume->parent, slot))
		return false;

	struct volume *snapshot = &model.next.volumes[*slot];

	snapshot->is_snapshot = snapshot->is_read_only = true;
	volume->parent = *slot;
	volume->is_thin = true;
	process.handles[origin].thick_since = SIM_ONGOING;
	sim_load.disks[origin].snapshot = &model.contents[snapshot->contents];
	sim_load.disks[origin].snapshot->as_of = sim_moment();
	return true;
}

static void take_snapshots(void)
{
	struct nvl_lvol *volumes[GROUP_MAX];
	const char *names[GROUP_MAX];
	unsigned slots[GROUP_MAX], count = 0, origin = 0;
	struct nvl_error err;

	for (uint64_t tries = SIM_PICK(1, 1, GROUP_MAX); tries && pick_volume(is_writable, &origin);
	     tries--) {
		if (!add_snapshot(origin, &slots[count]))
			continue;
		volumes[count] = handle_of(origin);
		names[count] = model.next.volumes[slots[count]].name;
		count++;
	}
	if (!count)
		return;
	begin_change(count > 1 ? SIM_CRASH_IN_GROUP_SNAPSHOT : SIM_CRASH_IN_SNAPSHOT, origin);
	if (end_change(nvl_lvol_snapshot(volumes, names, count, NULL, &err), &err, ENOSPC))
		adopt_volumes(slots, count);
}

static void clone_volume(void)
{
	struct nvl_error err;
	unsigned source, slot;

	if (!pick_volume(is_read_only, &source) || !add_volume(&model.now.volumes[source], source, &slot))
		return;
	model.next.volumes[source].is_snapshot = true;
	begin_change(SIM_CRASH_IN_CLONE, source);
	end_change(nvl_lvol_clone(handle_of(source), model.next.volumes[slot].name, NULL, &err), &err,
		   ENOSPC);
}

static void clone_external_disk(void)
{
	struct nvl_error err;
	unsigned slot;

	if (shape.window || !add_volume(NULL, EXTERNAL_PARENT, &slot))
		return;

	struct volume *volume = &model.next.volumes[slot];

	volume->clusters = shape.external_clusters;
	for (uint32_t block = 0; block < blocks_of(volume); block++)
		sim_contents_settle(&model.contents[volume->contents], block,
				    external_disk.media.cached[block]);
	begin_change(SIM_CRASH_IN_CLONE, slot);
	end_change(nvl_lvol_clone_bdev(process.store, external_disk.bdev, volume->name, NULL, &err), &err,
		   ENOSPC);
}

void delete_volume(unsigned slot)
{
	struct nvl_error err;
	unsigned clones = 0, favourite = slot;

	hide_volume(slot);
	model.next = model.now;
	model.next.volumes[slot].exists = false;
	for (unsigned other = 0; other < VOLUMES; other++) {
		if (!model.next.volumes[other].exists || model.next.volumes[other].parent != slot)
			continue;
		model.next.volumes[other].parent = model.now.volumes[slot].parent;
		favourite = other;
		clones++;
	}
	begin_change(SIM_CRASH_IN_DELETE + NVL_MIN(clones, 2), favourite);
	end_change(nvl_lvol_delete(handle_of(slot), &err), &err, 0);
}

static void delete_any(void)
{
	unsigned slot;

	if (pick_volume(sim_one_in(2) ? is_any : is_read_only, &slot))
		delete_volume(slot);
}

static void rename_volume(void)
{
	struct nvl_error err;
	unsigned slot;

	if (!pick_volume(is_any, &slot))
		return;
	new_name(model.next.volumes[slot].name);
	begin_change(SIM_CRASH_IN_RENAME, slot);
	end_change(nvl_lvol_rename(handle_of(slot), model.next.volumes[slot].name, &err), &err, 0);
}

static void set_read_only(void)
{
	struct nvl_error err;
	unsigned slot;

	if (!pick_volume(is_writable, &slot))
		return;
	model.next.volumes[slot].is_read_only = process.handles[slot].is_turning_read_only = true;
	begin_change(SIM_CRASH_IN_SET_READ_ONLY, slot);

	bool is_made = end_change(nvl_lvol_set_read_only(handle_of(slot), &err), &err, 0);

	sim_load_pause(slot);
	if (is_made)
		adopt_volumes(&slot, 1);
}

static void resize(void)
{
	struct nvl_error err;
	unsigned slot;

	if (!pick_volume(is_writable, &slot))
		return;

	struct volume *volume = &model.next.volumes[slot];
	uint32_t blocks = blocks_of(volume);

	volume->clusters = (uint32_t)sim_between(1, shape.clusters_max);

	bool shrinks = process.handles[slot].is_shrinking = blocks_of(volume) < blocks;

	if (!shrinks)
		sim_contents_clear(&model.contents[volume->contents],
				   (struct sim_blocks){ blocks, blocks_of(volume) - blocks });
	begin_change(shrinks ? SIM_CRASH_IN_SHRINK : SIM_CRASH_IN_ENLARGE, slot);
	end_change(nvl_lvol_resize(handle_of(slot), size_of(volume->clusters), &err), &err,
		   shrinks ? 0 : ENOSPC);
	if (shrinks)
		sim_load_pause(slot);
}

static void revert(void)
{
	struct nvl_error err;
	unsigned slot, source;

	if (!pick_volume(is_writable, &slot) || !pick_volume(is_read_only, &source))
		return;
	sim_load_pause(slot);
	if (sim_one_in(2))
		hide_volume(slot);

	struct volume *volume = &model.next.volumes[slot];

	volume->contents = new_contents(&model.now.volumes[source]);
	volume->clusters = model.now.volumes[source].clusters;
	volume->parent = source;
	volume->is_thin = true;
	model.next.volumes[source].is_snapshot = true;
	begin_change(SIM_CRASH_IN_REVERT, source);
	end_change(nvl_lvol_revert(handle_of(slot), handle_of(source), &err), &err, ENOSPC);
}

static void inflate(void)
{
	struct nvl_error err;
	unsigned slot;

	if (!pick_volume(sim_one_in(3) ? is_any : is_clone, &slot))
		return;
	model.next.volumes[slot].parent = NO_PARENT;
	model.next.volumes[slot].is_thin = false;
	begin_change(SIM_CRASH_IN_INFLATE, slot);
	end_change(nvl_lvol_inflate(handle_of(slot), &err), &err, ENOSPC);
}

static void decouple(void)
{
	struct nvl_error err;
	unsigned slot;

	if (!pick_volume(is_clone, &slot))
		return;

	unsigned parent = model.now.volumes[slot].parent;

	model.next.volumes[slot].parent = parent < VOLUMES ? model.now.volumes[parent].parent : NO_PARENT;
	/* As in SPDK, decoupling from an external parent inflates. */
	model.next.volumes[slot].is_thin &= parent != EXTERNAL_PARENT;
	begin_change(SIM_CRASH_IN_DECOUPLE, slot);
	end_change(nvl_lvol_decouple(handle_of(slot), &err), &err, ENOSPC);
}

/* What a deleted snapshot still holds for a clone counts as the clone's own. */
static bool owns_cluster(const struct image *image, const struct check_layer *layer, uint32_t index)
{
	const uint8_t *external;
	const struct check_layer *parent = check_store_parent(&image->store, layer, &external);

	for (; layer && layer != parent;
	     layer = index < layer->backed ? image->store.layers[layer->backing] : NULL)
		if (check_entries_find(&layer->entries, index))
			return true;
	return false;
}

/* A cluster that the volume does not own shows the new parent. That must not change meanwhile, so the
 * volume gets no I/O. */
static void predict_new_parent(unsigned slot, unsigned parent)
{
	struct volume *volume = &model.next.volumes[slot];
	struct image image;

	load_whole_image(&image);

	const struct check_layer *layer = layer_of(&image, volume);

	volume->contents = new_contents(volume);
	volume->parent = parent;
	for (uint32_t block = 0; block < blocks_of(volume); block++)
		if (!owns_cluster(&image, layer, shape.window + block / shape.blocks_per_cluster))
			sim_contents_settle(
				&model.contents[volume->contents], block,
				parent == EXTERNAL_PARENT
					? external_disk.media.cached[block]
					: sim_contents_value(
						  &model.contents[model.now.volumes[parent].contents],
						  block));
	check_store_free(&image.store);
}

static void set_parent(void)
{
	struct nvl_error err;
	unsigned slot, parent = EXTERNAL_PARENT;

	if (is_troubled() || !pick_volume(is_writable, &slot) ||
	    (!sim_one_in(3) && !pick_volume(is_snapshot, &parent)))
		return;

	const struct volume *volume = &model.now.volumes[slot];
	uint32_t clusters = parent < VOLUMES ? model.now.volumes[parent].clusters : shape.external_clusters;

	if (!volume->is_thin || volume->parent == parent || volume->clusters != clusters ||
	    (parent == EXTERNAL_PARENT && shape.window))
		return;
	sim_load_pause(slot);
	settle_store();
	predict_new_parent(slot, parent);
	begin_change(SIM_CRASH_IN_SET_PARENT, slot);
	end_change(parent < VOLUMES ? nvl_lvol_set_parent(handle_of(slot), handle_of(parent), &err)
				    : nvl_lvol_set_parent_bdev(handle_of(slot), external_disk.bdev, &err),
		   &err, ENOSPC);
}

static void grow_store(void)
{
	uint32_t blocks = base_disk.media.blocks + (uint32_t)sim_skewed(256) * (4096 / shape.block_size);
	struct nvl_error err;

	if (blocks > SIM_MEDIA_BLOCKS / 2)
		return;
	sim_media_grow(&base_disk.media, blocks, SIM_OLD_BYTES);
	nvl_bdev_resize(base_disk.bdev, blocks);
	begin_change(SIM_CRASH_IN_GROW_STORE, sim_load.favourite);
	end_change(nvl_lvs_grow(process.store, &err), &err, 0);
}

static void (*const changes[])(void) = {
	create,		create,	       take_snapshots,	 take_snapshots, take_snapshots,
	take_snapshots, clone_volume,  clone_volume,	 clone_volume,	 delete_any,
	delete_any,	delete_any,    resize,		 resize,	 revert,
	inflate,	decouple,      set_parent,	 set_parent,	 grow_store,
	rename_volume,	set_read_only, list_differences, copy_shallowly, clone_external_disk,
};

void change_something(void)
{
	unsigned slot;

	model.next = model.now;
	if (pick_volume(is_any, &slot))
		changes[sim_below(NVL_COUNT(changes))]();
	else
		create();
	audit_catalog();
	expose_volumes();
}
