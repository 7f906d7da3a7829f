/* Arrays that no call has declared. An examination that finds a superblock declares the array, which is then
 * saved and opened like any other. */
#include "config/arrays.h"

#include "config/examine.h"
#include "config/record.h"
#include "config/retry.h"
#include "config/stores.h"
#include "util/log.h"
#include "util/text.h"

#include <stdlib.h>

static struct nvl_object *find_by_uuid(struct nvl_config *config, const struct nvl_uuid *uuid)
{
	struct nvl_id id = nvl_disk_uuid_label(uuid);
	const struct nvl_name *label = nvl_config_find_name(config, &id);

	return label ? nvl_list_first(&label->links, struct nvl_link, in_name)->from : NULL;
}

/* The disk may be an old copy, so it displaces no disk that is only late, and undoes no removal. */
static struct nvl_object *take_slot(struct nvl_object *array, struct nvl_object *disk,
				    const struct nvl_raid_label *label, struct nvl_error *err)
{
	struct nvl_array_params *params = array->params;
	bool fits = array->kind == &nvl_array_kind && nvl_array_has_label(params, label);
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", fits ? params->members[label->slot] : "");

	if (array->is_busy) {
		nvl_error_set(err, EBUSY, "array '%s' is busy", array->name->text);
		return NULL;
	}
	if (!*id.text || nvl_config_find(array->config, &id) || !nvl_object_is_wanted(array)) {
		nvl_error_set(err, EEXIST,
			      "bdev '%s' was a member of '%s', which has no slot that waits for it; see "
			      "bdev_raid_add_base_bdev",
			      disk->name->text, array->name->text);
		return NULL;
	}
	NVL_TEXT_COPY(params->members[label->slot], disk->name->text);
	nvl_array_note_members(array);
	if (array->state == NVL_OBJECT_WAITING)
		nvl_retry_soon(array);
	else
		nvl_array_gather(array);
	return array;
}

static void describe(struct nvl_array_params *params, const struct nvl_object *disk,
		     const struct nvl_raid_label *label)
{
	static const uint32_t names[] = { [NVL_RAID0] = NVL_NAMED_RAID0,
					  [NVL_RAID1] = NVL_NAMED_RAID1,
					  [NVL_RAID_CONCAT] = NVL_NAMED_CONCAT };

	NVL_TEXT_COPY(params->disk.name, label->name);
	params->disk.uuid = label->uuid;
	params->disk.was_exported = nvl_disk_was_exported(disk);
	params->raid_level = names[label->level];
	params->strip_size_kb = (uint32_t)(label->strip_size / KIB);
	params->superblock = params->was_assembled = params->was_found = true;
	params->count = label->slot_count;
	for (unsigned slot = 0; slot < params->count; slot++)
		nvl_array_name_unknown_member(params, slot);
	NVL_TEXT_COPY(params->members[label->slot], disk->name->text);
}

static struct nvl_object *declare(struct nvl_object *disk, const struct nvl_raid_label *label,
				  struct nvl_error *err)
{
	struct nvl_config *config = disk->config;
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", label->name);

	if (!*label->name || !nvl_text_is_printable(label->name)) {
		nvl_error_set(err, EUCLEAN, "the superblock of bdev '%s' has no usable name",
			      disk->name->text);
		return NULL;
	}
	if (nvl_config_find(config, &id)) {
		nvl_error_set(err, EEXIST,
			      "bdev '%s' is a member of an array '%s', but another disk has that name; "
			      "bdev_raid_create with the array's uuid gives it a new one",
			      disk->name->text, label->name);
		return NULL;
	}

	struct nvl_array_params *params = calloc(1, sizeof(*params));

	if (params)
		describe(params, disk, label);

	struct nvl_object *array =
		params ? nvl_found_object_list(config, &nvl_array_kind, params, NULL) : NULL;

	free(params);
	if (!array) {
		nvl_error_set(err, ENOMEM, "out of memory");
		return NULL;
	}
	nvl_notice("bdev '%s' is a member of the array '%s'", disk->name->text, label->name);
	nvl_record_store(array);
	nvl_retry_soon(array);
	nvl_list_for_each(other, &config->objects[NVL_DISK], struct nvl_object, in_family)
		if (other->awaits_its_array && nvl_disk_bdev(other) && !nvl_disk_has_user(other))
			nvl_store_look_for(other);
	return array;
}

struct nvl_object *nvl_array_claim(struct nvl_object *disk, const struct nvl_raid_label *label,
				   struct nvl_error *err)
{
	struct nvl_object *array = find_by_uuid(disk->config, &label->uuid);

	disk->awaits_its_array = false;
	if (!label->has_superblock || label->slot >= label->slot_count) {
		nvl_error_set(err, ENOENT, "bdev '%s' is the side file of an array, and no member",
			      disk->name->text);
		return NULL;
	}
	return array ? take_slot(array, disk, label, err) : declare(disk, label, err);
}

static bool is_asked_for(const struct nvl_object *disk)
{
	struct nvl_id id = nvl_id_of(NVL_EXAMINATION, "%s", disk->name->text);

	return nvl_config_find(disk->config, &id);
}

bool nvl_disk_shows_array_data(const struct nvl_object *disk)
{
	struct nvl_record_folders folders;
	struct nvl_member_note note;
	const struct nvl_bdev *bdev = nvl_disk_bdev(disk);

	nvl_config_record_folders(disk->config, &folders);
	if (is_asked_for(disk) ||
	    !nvl_unlocked(disk->config->target, nvl_member_note_read(&folders, bdev, &note)))
		return false;
	return note.has_superblock ? note.slot == NVL_SLOT_BELOW && !note.is_released : !note.is_forked;
}

int nvl_array_look_for(struct nvl_object *disk, struct nvl_error *err)
{
	struct nvl_bdev *bdev = nvl_disk_bdev(disk);
	struct nvl_raid_label label;

	nvl_disk_hold(disk, true);

	int rc = nvl_yielding(disk->config->target, nvl_raid_probe(bdev, NVL_EXAMINE_TIMEOUT, &label, err));

	nvl_disk_hold(disk, false);
	if (rc == -ENOENT || nvl_disk_has_user(disk))
		return NVL_NOTHING_FOUND;
	if (rc && rc != -EUCLEAN && rc != -ENOTSUP) {
		nvl_error_prefix(err, "cannot tell whether its disk belongs to an array: ");
		return rc;
	}

	bool is_another_machines = !rc && (label.was_remote || nvl_bdev_is_remote(bdev));

	if (is_another_machines && !is_asked_for(disk) && !find_by_uuid(disk->config, &label.uuid)) {
		disk->awaits_its_array = true;
		nvl_notice("bdev '%s' is a member of the array '%s', which another machine may be serving",
			   disk->name->text, label.name);
	} else if (rc || !nvl_array_claim(disk, &label, err)) {
		if (err->code == EBUSY)
			return nvl_fail(err, EINPROGRESS, "its first attempt has not ended");
		nvl_warn("%s", err->message);
	}
	return NVL_NOTHING_FOUND;
}

void nvl_array_note_written(const struct nvl_object *disk)
{
	struct nvl_record_folders folders;
	const struct nvl_bdev *bdev = nvl_disk_bdev(disk);

	if (!bdev || nvl_disk_forgets(bdev))
		return;
	nvl_config_record_folders(disk->config, &folders);
	nvl_unlocked(disk->config->target, (nvl_member_note_fork(&folders, bdev), 0));
}

void nvl_array_expect(struct nvl_change *change, const char *name)
{
	struct nvl_config *config = change->config;
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", name);
	const struct nvl_object *known = config->base ? nvl_config_find(config->base, &id) : NULL;

	if (known && known->kind == &nvl_array_kind &&
	    ((struct nvl_array_params *)known->params)->was_found && change->patience != NVL_KEEP &&
	    !config->is_expecting_array) {
		config->is_expecting_array = true; /* arrays may name each other */
		nvl_found_object_list(config, &nvl_array_kind, known->params, NULL);
		config->is_expecting_array = false;
	}
}
