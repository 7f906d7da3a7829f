/* The calls that concern a whole array. */
#include "config/arrays.h"

#include "config/examine.h"
#include "config/record.h"
#include "config/retry.h"
#include "config/stores.h"
#include "util/log.h"

#include <stdlib.h>

struct nvl_object *nvl_array_get(struct nvl_change *change, const char *name, const char *param)
{
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", name);

	nvl_disk_settle_name(change, id.text, NVL_BDEV_NAME_SIZE);
	if (!change->config->target)
		nvl_disk_expect(change, &id);

	struct nvl_object *array = nvl_config_find(change->config, &id);

	if (array && array->kind == &nvl_array_kind)
		return nvl_config_get(change, &id, param);
	nvl_refuse(change, param, ENODEV,
		   "No such device: raid bdev %s not found; bdev_raid_get_bdevs lists them", name);
	return NULL;
}

struct nvl_object *nvl_array_get_open(struct nvl_change *change, const char *name, const char *param)
{
	struct nvl_object *array = nvl_array_get(change, name, param);

	if (array && array->is_busy)
		nvl_refuse_busy(change, array);
	else if (array && !nvl_disk_bdev(array))
		nvl_refuse(change, param, ENODEV, "No such device: array '%s' is not open: %s", name,
			   array->error ? array->error->message : "it is being deleted");
	return change->rc ? NULL : array;
}

/* A script's call comes after the examination of its disks, which has declared the same array already. */
int nvl_array_declare(struct nvl_change *change, struct nvl_array_params *params)
{
	const struct nvl_kind *kind = &nvl_array_kind;
	struct nvl_config *config = change->config;
	struct nvl_id id = nvl_disk_key(params);
	struct nvl_object *old = nvl_config_find(config, &id);

	if (!old || old->kind != kind || !((struct nvl_array_params *)old->params)->was_found ||
	    !nvl_object_is_wanted(old) || change->patience == NVL_KEEP)
		return nvl_config_add(change, kind, params);
	kind->settle(change, kind, params);
	kind->inherit(kind, params, old);
	if (!kind->can_update(params, old->params))
		return nvl_config_add(change, kind, params);
	if (nvl_config_update(change, old, params))
		return change->rc;

	struct nvl_object *array = nvl_config_find(config, &id);

	if (array->state == NVL_OBJECT_WAITING)
		nvl_retry_soon(array);
	nvl_retry_ready(config);
	return 0;
}

/* An array that has never been open has no UUID, so only the side file tells whose the note is. */
static bool leads_to_another_array(const struct nvl_record_folders *folders,
				   const struct nvl_array_params *params, const struct nvl_member_note *note,
				   struct nvl_reactors *reactors)
{
	struct nvl_raid_label label;
	struct nvl_bdev *side = NULL;
	struct nvl_error ignored;

	if (!nvl_uuid_is_null(&params->disk.uuid) && !nvl_uuid_equal(&note->array, &params->disk.uuid))
		return true;

	int rc = nvl_side_open(folders, &note->side, reactors, &side, &ignored)
			 ?: nvl_raid_probe(side, NVL_EXAMINE_TIMEOUT, &label, &ignored);

	nvl_side_close(side);
	if (rc)
		return rc == -EBUSY;
	return !nvl_array_has_label(params, &label) ||
	       (nvl_uuid_is_null(&params->disk.uuid) && strcmp(label.name, params->disk.name) != 0);
}

/* It leaves alone a disk that the array only names, and that belongs to another. */
static int erase_member(const struct nvl_record_folders *folders, const struct nvl_array_params *params,
			struct nvl_bdev *disk, struct nvl_error *err)
{
	struct nvl_member_note note;
	struct nvl_raid_label label;
	bool has_note = nvl_member_note_read(folders, disk, &note);

	if (params->superblock) {
		int rc = nvl_raid_probe(disk, NVL_EXAMINE_TIMEOUT, &label, err);

		if (rc == -ENOENT || (!rc && !nvl_array_has_label(params, &label)))
			return 0;
		rc = rc && rc != -EUCLEAN ? rc : nvl_raid_erase(disk, NVL_EXAMINE_TIMEOUT, err);
		if (rc)
			return rc;
	}
	if (has_note && !leads_to_another_array(folders, params, &note, disk->reactors)) {
		nvl_member_note_remove(folders, disk);
		nvl_side_remove(folders, &note.side);
	}
	return 0;
}

/* Other changes wait meanwhile, so that none puts a member to use before it has been erased. */
static int release_members(struct nvl_change *change, const struct nvl_array_params *params, bool erases)
{
	struct nvl_target *target = change->config->target;
	struct nvl_record_folders folders;

	nvl_config_record_folders(change->config, &folders);
	for (unsigned slot = 0; slot < params->count; slot++) {
		struct nvl_id id = nvl_id_of(NVL_DISK, "%s", params->members[slot]);
		struct nvl_object *disk = nvl_config_find(change->config, &id);
		struct nvl_bdev *bdev = disk && !nvl_disk_has_user(disk) ? nvl_disk_bdev(disk) : NULL;

		if (!bdev)
			continue;
		nvl_member_stop_joining(change->config, id.text);
		nvl_array_let_go(params, disk);
		if (!erases)
			continue;
		if (!params->superblock) /* the array's store still shows on it */
			nvl_disk_note_exported(disk);

		int rc = nvl_unlocked(target, erase_member(&folders, params, bdev, &change->next));

		if (rc)
			nvl_error_prefix(&change->next, "the array is deleted, but not erased: ");
		nvl_blame(change, "clear_sb", rc);
	}
	return change->rc;
}

int nvl_array_delete(struct nvl_change *change, const char *name, bool erases)
{
	struct nvl_config *config = change->config;
	const struct nvl_object *array = nvl_array_get(change, name, "name");

	if (!array)
		return change->rc;

	struct nvl_id id = nvl_id_of_name(array->name), store = nvl_id_of(NVL_STORE, "%s", id.text);
	bool keeps_store = nvl_config_find(config, &store) && !erases && !nvl_disk_holds_data(array);
	struct nvl_array_params *params = malloc(sizeof(*params));

	if (!params)
		return nvl_blame(change, NULL, nvl_fail_no_memory(&change->next));
	memcpy(params, array->params, sizeof(*params));
	if (!nvl_config_remove(change, &id, NVL_DRAIN_TIMEOUT)) {
		if (!keeps_store)
			nvl_disk_stop_examining(config, id.text);
		if (config->target)
			release_members(change, params, erases);
	}
	free(params);
	return change->rc;
}

static struct nvl_object *claim_by_superblock(struct nvl_change *change, const char *disk_name)
{
	struct nvl_object *disk = nvl_disk_get_free(change, disk_name, "base_bdev", NVL_OWNS);
	struct nvl_bdev *bdev = disk ? nvl_disk_bdev(disk) : NULL;
	struct nvl_raid_label label;

	if (!bdev)
		return NULL;
	nvl_disk_hold(disk, true);

	int rc = nvl_yielding(change->config->target,
			      nvl_raid_probe(bdev, NVL_EXAMINE_TIMEOUT, &label, &change->next));

	nvl_disk_hold(disk, false);
	if (rc == -ENOENT)
		nvl_error_set(&change->next, ENOENT,
			      "bdev '%s' has no superblock, and no array names it; call bdev_raid_create",
			      disk_name);

	struct nvl_object *array = rc ? NULL : nvl_array_claim(disk, &label, &change->next);

	if (!array)
		nvl_blame(change, "base_bdev", -change->next.code);
	return array;
}

static int open_now(struct nvl_change *change, struct nvl_object *array, struct nvl_bdev *winner)
{
	struct nvl_array_params *params = array->params;

	params->is_urgent = true;
	params->winner = winner;

	int rc = nvl_object_attempt(array);

	params->is_urgent = false;
	params->winner = NULL;
	if (rc)
		nvl_refuse(change, "base_bdev", array->error ? array->error->code : ENOMEM,
			   "array '%s' still waits: %s", array->name->text,
			   array->error ? array->error->message : "out of memory");
	else if (winner)
		nvl_warn("array '%s' has been forced to start, with the data of bdev '%s'", array->name->text,
			 winner->opts.name);
	nvl_retry_ready(change->config);
	return change->rc;
}

int nvl_array_assemble(struct nvl_change *change, const char *disk_name, bool force)
{
	const struct nvl_object *disk = nvl_disk_get(change, NULL, disk_name);

	if (!disk)
		return change->rc;

	struct nvl_object *array = nvl_array_of_member(disk->name);
	bool was_named = array;

	array = array ?: claim_by_superblock(change, disk_name);
	if (!array)
		return change->rc;
	if (array->is_busy || disk->is_busy)
		return nvl_refuse_busy(change, array->is_busy ? array : disk);
	if (!nvl_disk_bdev(disk))
		return nvl_refuse(change, "base_bdev", ENODEV, "No such device: bdev '%s' is not open",
				  disk_name);
	if (array->state == NVL_OBJECT_WAITING)
		return open_now(change, array, force ? nvl_disk_bdev(disk) : NULL);
	if (force && was_named)
		return nvl_refuse(change, "base_bdev", EEXIST,
				  "array '%s' is open already; to start it from this member, delete it and "
				  "repeat this call",
				  array->name->text);
	nvl_retry_ready(change->config);
	return 0;
}

int nvl_array_grow(struct nvl_change *change, struct nvl_object *array)
{
	struct nvl_bdev *bdev = nvl_disk_bdev(array);

	nvl_target_keep_control(change->config->target, true); /* only the control thread may resize a disk */
	if (!nvl_array_run(change, array, nvl_raid_grow(bdev, &change->next)))
		nvl_disk_note_changed(array);
	nvl_target_keep_control(change->config->target, false);
	return change->rc;
}

int nvl_array_scrub(struct nvl_change *change, struct nvl_object *array, enum nvl_raid_scrub kind,
		    const char *source)
{
	struct nvl_bdev *bdev = nvl_disk_bdev(array);
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", source);

	nvl_disk_settle_name(change, id.text, NVL_BDEV_NAME_SIZE);

	unsigned slot = *source ? nvl_array_slot_named(array->params, id.text) : NVL_RAID_ANY_SLOT;

	if (!nvl_array_is_mirror(array->params))
		return nvl_refuse(change, "name", EINVAL,
				  "array '%s' is no mirror, so it has no copies to compare",
				  array->name->text);
	if (*source && slot == NVL_RAID_ANY_SLOT)
		return nvl_refuse(change, "source", ENODEV, "No such device: array '%s' has no member '%s'",
				  array->name->text, source);
	return nvl_array_run(change, array, nvl_raid_scrub(bdev, kind, slot, &change->next));
}
