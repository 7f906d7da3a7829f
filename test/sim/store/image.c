/* Compares what nvlane-check finds on a disk with the model. */
#include "store.h"

static char complaint[800];

#define complain(...) (snprintf(complaint, sizeof(complaint), __VA_ARGS__), false)

static int read_media(void *media, uint64_t offset, void *to, size_t len)
{
	sim_media_read(media, offset, to, len);
	return 0;
}

void load_image(struct image *image, const struct sim_media *media)
{
	image->media = media;
	image->disk =
		(struct check_disk){ (uint64_t)media->blocks * media->block_size, read_media, (void *)media };
	with_enough_heap(check_store_load(&image->store, &image->disk, &image->result));
}

void load_whole_image(struct image *image)
{
	load_image(image, &base_disk.media);
	sim_require(image->result.verdict == CHECK_WHOLE, "the store is damaged or gone: %s",
		    image->result.finding);
}

const struct check_layer *layer_of(const struct image *image, const struct volume *volume)
{
	for (uint32_t i = 0; i < image->store.volume_count; i++)
		if (!strcmp(image->store.volumes[i]->name, volume->name))
			return image->store.volumes[i];
	return NULL;
}

uint64_t value_in(const struct image *image, const struct check_layer *layer, uint32_t block)
{
	struct check_place place =
		check_store_find(&image->store, layer, size_of(0) + (uint64_t)block * shape.block_size);

	if (place.kind == CHECK_ZEROS)
		return 0;
	return (place.kind == CHECK_ON_DISK ? image->media : &external_disk.media)
		->cached[place.offset / shape.block_size];
}

static bool has_parent(const struct image *image, const struct catalog *catalog, const struct volume *volume)
{
	const uint8_t *external;
	const struct check_layer *parent =
		check_store_parent(&image->store, layer_of(image, volume), &external);

	if (volume->parent < VOLUMES)
		return parent && parent == layer_of(image, &catalog->volumes[volume->parent]);
	return !parent && (volume->parent == EXTERNAL_PARENT) == (external != NULL);
}

static bool is_listed(const struct image *image, const struct catalog *catalog, const struct volume *volume)
{
	const struct check_layer *layer = layer_of(image, volume);

	if (!layer)
		return complain("volume %s is missing", volume->name);
	if (!nvl_uuid_is_null(&volume->uuid) && memcmp(layer->uuid, volume->uuid.bytes, CHECK_UUID_SIZE) != 0)
		return complain("volume %s has another UUID", volume->name);
	if (layer->size != shape.window + volume->clusters)
		return complain("volume %s has the size %u", volume->name, layer->size);
	if (volume->is_read_only != !!(layer->flags & CHECK_READ_ONLY) ||
	    volume->is_snapshot != !!(layer->flags & CHECK_SNAPSHOT))
		return complain("volume %s has the flags %#x", volume->name, layer->flags);
	/* Inflating can be cut short when it has reserved the space. */
	if (!model.is_changing && !volume->is_snapshot && volume->is_thin == !!(layer->flags & CHECK_THICK))
		return complain("volume %s is wrongly thin or thick", volume->name);
	if (layer->flags & CHECK_THICK && !volume->is_read_only && layer->clusters != layer->size)
		return complain("thick volume %s has only %u clusters", volume->name, layer->clusters);
	return has_parent(image, catalog, volume) || complain("volume %s has the wrong parent", volume->name);
}

static bool has_catalog(const struct image *image, const struct catalog *catalog)
{
	unsigned count = 0;

	if (catalog->exists != (image->result.verdict == CHECK_WHOLE))
		return complain("the store is %s", catalog->exists ? "gone" : "still there");
	if (catalog->exists && !model.is_changing && strcmp(catalog->name, image->store.name) != 0)
		return complain("the store has the name %s", image->store.name);
	for (const struct volume *volume = catalog->volumes; volume < catalog->volumes + VOLUMES; volume++) {
		if (volume->exists && !is_listed(image, catalog, volume))
			return false;
		count += volume->exists;
	}
	return count == image->store.volume_count || complain("the store has a volume too many");
}

static bool has_data(const struct image *image, const struct volume *volume, bool after_power_cut)
{
	const struct check_layer *layer = layer_of(image, volume);

	for (uint32_t block = 0; block < blocks_of(volume); block++) {
		const char *fault =
			sim_contents_judge(&model.contents[volume->contents], block,
					   value_in(image, layer, block), SIM_ONGOING, after_power_cut);

		if (fault)
			return complain("in volume %s, %s", volume->name, fault);
	}
	return true;
}

static bool has_all_data(const struct image *image, const struct catalog *catalog, bool after_power_cut)
{
	for (const struct volume *volume = catalog->volumes; volume < catalog->volumes + VOLUMES; volume++)
		if (volume->exists && !has_data(image, volume, after_power_cut))
			return false;
	return true;
}

const struct catalog *judge_image(const struct image *image, bool after_power_cut, const char *when)
{
	static const struct catalog absent;
	char first_complaint[sizeof(complaint)];

	sim_require(image->result.verdict == CHECK_WHOLE || image->result.verdict == CHECK_ABSENT,
		    "%s, the store is damaged: %s", when, image->result.finding);
	if (model.may_be_absent && image->result.verdict == CHECK_ABSENT)
		return &absent;
	if (has_catalog(image, &model.now) && has_all_data(image, &model.now, after_power_cut))
		return &model.now;
	sim_require(model.is_changing, "%s, %s", when, complaint);
	memcpy(first_complaint, complaint, sizeof(complaint));
	sim_require(has_catalog(image, &model.next) && has_all_data(image, &model.next, after_power_cut),
		    "%s, without the change: %s; with it: %s", when, first_complaint, complaint);
	return &model.next;
}

static void adopt_volume(const struct image *image, struct volume *volume)
{
	const struct check_layer *layer = layer_of(image, volume);

	memcpy(volume->uuid.bytes, layer->uuid, CHECK_UUID_SIZE);
	volume->is_thin = !(layer->flags & CHECK_THICK);
	model.contents[volume->contents].as_of = SIM_ONGOING;
	for (uint32_t block = 0; block < blocks_of(volume); block++)
		sim_contents_settle(&model.contents[volume->contents], block, value_in(image, layer, block));
}

void adopt_disk(void)
{
	struct image image;

	load_image(&image, &base_disk.media);

	const struct catalog *found = judge_image(&image, false, "after the restart");

	if (model.is_changing)
		sim_note(found == &model.next ? SIM_CHANGE_SURVIVES : SIM_CHANGE_VANISHES, 0, 0);
	memmove(&model.now, found, sizeof(*found));
	model.is_changing = model.may_be_absent = false;
	if (model.now.exists)
		snprintf(model.now.name, sizeof(model.now.name), "%s", image.store.name);
	for (struct volume *volume = model.now.volumes; volume < model.now.volumes + VOLUMES; volume++)
		if (volume->exists)
			adopt_volume(&image, volume);
	check_store_free(&image.store);
}

void adopt_volumes(const unsigned *slots, unsigned count)
{
	struct sim_instant instant = { 0, SIM_ONGOING };
	struct image image;

	load_whole_image(&image);
	judge_image(&image, false, "after a change");
	for (unsigned i = 0; i < count; i++) {
		struct volume *volume = &model.now.volumes[slots[i]];
		const struct check_layer *layer = layer_of(&image, volume);

		for (uint32_t block = 0; volume->is_snapshot && block < blocks_of(volume); block++)
			sim_contents_narrow(&model.contents[volume->contents], block,
					    value_in(&image, layer, block), &instant);
		adopt_volume(&image, volume);
	}
	sim_require(instant.after < instant.before,
		    "a snapshot is not one point in time: it has a write that began at moment %u, "
		    "and lacks one that had ended at %u",
		    instant.after, instant.before);
	check_store_free(&image.store);
}
