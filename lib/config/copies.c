/* Shallow copies. They are not objects, since they are never saved. A copy is a user of its destination's
 * bdev, which keeps other users away and the disk from being deleted. */
#include "config/stores.h"

#include "bdev/signatures.h"
#include "config/examine.h"
#include "util/log.h"

/* A volume with a parent is one layer, which belongs on top of a copy of that parent. So it may overwrite a
 * disk that holds the same sort of thing as the volume does. */
static int check_destination(struct nvl_lvol *source, struct nvl_bdev *to, struct nvl_error *err)
{
	struct nvl_signature own = { 0 };
	struct nvl_lvol_info info;

	nvl_lvol_get_info(source, &info);

	bool is_layer = info.parent || !nvl_uuid_is_null(&info.external);
	int rc = is_layer && info.size ? nvl_bdev_find_signature(info.bdev, NVL_EXAMINE_TIMEOUT, &own, err)
				       : 0;

	return rc ?: nvl_disk_check_blank(to, own.what, err);
}

int nvl_copy_start(struct nvl_change *change, struct nvl_object *source, const char *disk_name, bool force,
		   uint32_t *id)
{
	struct nvl_object *store = nvl_object_needed(source, NVL_STORE);
	struct nvl_object *disk = nvl_disk_get_free(change, disk_name, "dst_bdev_name", NVL_OWNS);

	if (!disk)
		return change->rc;

	struct nvl_bdev *to = nvl_disk_bdev(disk);

	if (nvl_blame(change, "dst_bdev_name", nvl_bdev_check_unused(to, &change->next)))
		return change->rc;
	nvl_disk_hold(disk, true);
	if (force || !nvl_store_run(change, store, check_destination(source->live, to, &change->next))) {
		store->is_busy = true;
		nvl_blame(change, NULL,
			  nvl_target_start_copy(change->config->target, store->live, source->live, to, id,
						&change->next));
		store->is_busy = false;
	}
	nvl_disk_hold(disk, false);
	if (!change->rc) { /* it gets what a host has written */
		nvl_disk_note_exported(disk);
		nvl_array_note_written(disk);
	}
	return change->rc;
}

static struct nvl_object *store_of(struct nvl_config *config, const struct nvl_target_copy *copy)
{
	struct nvl_id id = nvl_id_of(NVL_STORE, "%s", copy->store->base->opts.name);

	return nvl_config_find(config, &id);
}

static bool is_due_for_release(const struct nvl_target_copy *copy)
{
	return copy->running && nvl_lvol_copy_progress(copy->running).has_ended;
}

void nvl_copies_release(struct nvl_config *config)
{
	struct nvl_error ignored;

	nvl_list_for_each(copy, &config->target->copies, struct nvl_target_copy, link) {
		if (!is_due_for_release(copy))
			continue;
		if (store_of(config, copy)->is_busy)
			nvl_store_ask_for_turn(store_of(config, copy));
		else
			nvl_target_end_copy(config->target, copy, &ignored);
	}
}

int nvl_copy_check(struct nvl_change *change, uint32_t id, struct nvl_lvol_copy_progress *progress)
{
	struct nvl_target_copy *copy = nvl_target_find_copy(change->config->target, id);

	if (!copy)
		return nvl_refuse(
			change, "operation_id", ENODEV,
			"No such device: there is no shallow copy %u; the end of one is reported once", id);
	nvl_copies_release(change->config);
	if (copy->running) { /* it has not ended for the caller before its destination is free */
		*progress = nvl_lvol_copy_progress(copy->running);
		progress->has_ended = false;
		return 0;
	}
	*progress = copy->outcome;
	if (!copy->interrupted.member)
		nvl_target_forget_copy(copy);
	return 0;
}

static struct nvl_object *find_idle_disk(struct nvl_config *config, struct nvl_reader copy, const char *role)
{
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", nvl_saved_text(copy, role, NVL_BDEV_NAME_SIZE));
	struct nvl_object *disk = nvl_config_find(config, &id);

	return disk && !disk->is_busy && nvl_disk_bdev(disk) ? disk : NULL;
}

bool nvl_copies_go_on(struct nvl_config *config)
{
	bool some_wait = false;
	struct nvl_error err;

	nvl_list_for_each(copy, &config->target->copies, struct nvl_target_copy, link) {
		if (!copy->interrupted.member)
			continue;

		const struct nvl_object *source = find_idle_disk(config, copy->interrupted, "source");
		const struct nvl_object *to = find_idle_disk(config, copy->interrupted, "destination");
		const struct nvl_object *store = source ? nvl_object_needed(source, NVL_STORE) : NULL;

		if (!to || !store || store->is_busy)
			some_wait = true;
		else if (nvl_target_go_on_copying(config->target, copy, store->live, source->live,
						  nvl_disk_bdev(to), &err))
			nvl_warn("shallow copy %u cannot go on after the upgrade: %s", copy->id, err.message);
	}
	return some_wait;
}
