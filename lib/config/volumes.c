/* Volumes as found disks. One that a file names before its store has been opened is listed without a store,
 * under the name that the file gives, and waits. */
#include "config/stores.h"

#include "config/arrays.h"
#include "config/examine.h"
#include "config/record.h"
#include "config/retry.h"
#include "util/log.h"
#include "util/text.h"

#include <stdlib.h>

/* That of a volume on a disk that is built on no other. */
#define LEAST_HEIGHT 3U

struct volume_params {
	struct nvl_bdev_opts disk;	 /* its `base_bdev_name` is the store's disk, or empty */
	char parent[NVL_BDEV_NAME_SIZE]; /* the disk that is its external parent, or empty */
	bool is_reserved;
};

static struct nvl_id missing_parent_label(const struct nvl_uuid *uuid)
{
	char text[NVL_UUID_TEXT_SIZE];

	return nvl_id_of(NVL_LABEL, "parent\t%s", nvl_uuid_format(uuid, text));
}

static void read_info(const struct nvl_object *volume, struct nvl_lvol_info *info)
{
	const struct nvl_object *store = nvl_object_needed(volume, NVL_STORE);

	nvl_lvs_lock(nvl_lvs_of(store)); /* another thread may be changing the store */
	nvl_lvol_get_info(volume->live, info);
	nvl_lvs_unlock(nvl_lvs_of(store));
}

static struct nvl_bdev *find_by_uuid(struct nvl_target *target, const struct nvl_uuid *uuid)
{
	char text[NVL_UUID_TEXT_SIZE];
	struct nvl_bdev *bdev = nvl_target_find_bdev(target, nvl_uuid_format(uuid, text), NULL);

	return bdev && nvl_uuid_equal(&bdev->uuid, uuid) ? bdev : NULL;
}

static void note_parent(struct nvl_change *change, struct nvl_object *object)
{
	struct volume_params *params = object->params;
	struct nvl_lvol_info info;

	read_info(object, &info);

	bool is_degraded = !nvl_uuid_is_null(&info.missing);
	const struct nvl_uuid *uuid = is_degraded ? &info.missing : &info.external;
	const struct nvl_bdev *parent =
		nvl_uuid_is_null(uuid) ? NULL : find_by_uuid(object->config->target, uuid);

	NVL_TEXT_COPY(params->parent, parent ? parent->opts.name : "");
	if (is_degraded)
		nvl_link(change, object, NVL_CARRIES, "name", missing_parent_label(uuid));
}

static void needs(struct nvl_change *change, struct nvl_object *object)
{
	const struct volume_params *params = object->params;

	if (*params->disk.base_bdev_name)
		nvl_link(change, object, NVL_PART_OF, "name",
			 nvl_id_of(NVL_STORE, "%s", params->disk.base_bdev_name));

	const struct nvl_object *store = nvl_object_needed(object, NVL_STORE);

	object->height = store ? store->height + 1 : LEAST_HEIGHT;
	if (object->live && store && store->live && !(store->is_busy && !object->is_present))
		note_parent(change, object);
	if (*params->parent)
		nvl_link(change, object, NVL_USES, "name", nvl_id_of(NVL_DISK, "%s", params->parent));
}

static int attach_parent(struct nvl_target *target, const struct nvl_lvol_info *info, struct nvl_error *err)
{
	struct nvl_bdev *parent = find_by_uuid(target, &info->missing);
	char uuid[NVL_UUID_TEXT_SIZE];

	if (parent)
		return nvl_unlocked(target, nvl_lvs_attach_parent(info->store, parent, err));
	return nvl_fail(err, ENODEV,
			"volume '%s' is degraded: no disk has the UUID of its external parent, %s",
			info->name, nvl_uuid_format(&info->missing, uuid));
}

/* The engine takes one call at a time, and the one that runs may be freeing the volume. */
static int wait_for_turn(const struct nvl_object *volume, const struct nvl_object *store,
			 struct nvl_error *err)
{
	nvl_store_ask_for_turn(store);
	if (volume->error)
		return nvl_fail(err, volume->error->code, "%s", volume->error->message);
	return nvl_fail(err, EBUSY, "its store is busy");
}

static int create(struct nvl_change *change, struct nvl_object *object)
{
	struct nvl_target *target = object->config->target;
	const struct nvl_object *store = nvl_object_needed(object, NVL_STORE);
	struct nvl_lvol_info info;
	struct nvl_bdev *bdev;

	if (!object->live)
		return nvl_fail(change->err, ENODEV, "no open store has this volume");
	if (store->is_busy)
		return wait_for_turn(object, store, change->err);
	nvl_lvol_get_info(object->live, &info);

	int rc = nvl_uuid_is_null(&info.missing) ? 0 : attach_parent(target, &info, change->err);

	if (!rc)
		rc = nvl_unlocked(target, nvl_lvol_open_bdev(object->live, &bdev, change->err));
	if (rc)
		return rc;
	bdev->is_thin = info.is_thin;
	bdev->store = nvl_live_store(store);
	return nvl_target_adopt_bdev(target, bdev, change->err);
}

const struct nvl_kind nvl_volume_kind = {
	.family = NVL_DISK,
	.size = sizeof(struct volume_params),
	.data = &nvl_lvol_driver,
	.may_wait = true,
	.is_found = true,
	.key = nvl_disk_key,
	.needs = needs,
	.create = create,
	.remove = nvl_disk_remove,
};

const char *nvl_volume_name_of_alias(const struct nvl_config *config, const char *alias)
{
	const struct nvl_config *live = config->target ? config : config->base;
	char text[NVL_UUID_TEXT_SIZE];
	struct nvl_uuid uuid;

	if (!live || !live->target || !nvl_target_find_alias(live->target, alias, &uuid))
		return NULL;

	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", nvl_uuid_format(&uuid, text));
	const struct nvl_object *volume = nvl_config_find(live, &id);

	return volume && volume->kind == &nvl_volume_kind ? volume->name->text : NULL;
}

/* Declares an object that waits again, so that an alias among its parameters becomes the volume's name. */
static int settle_again(struct nvl_object *user)
{
	const struct nvl_kind *kind = user->kind;
	struct nvl_error err;
	struct nvl_change change = {
		.config = user->config, .err = &err, .patience = NVL_KEEP, .is_quiet = true
	};
	struct nvl_id old_id = nvl_id_of_name(user->name);
	void *params = kind->settle ? malloc(kind->size) : NULL;

	if (!params)
		return -ENOMEM;
	memcpy(params, user->params, kind->size);
	kind->settle(&change, kind, params);

	int rc = change.rc;

	if (!rc && !strcmp(kind->key(params).text, old_id.text))
		rc = nvl_config_update(&change, user, params);
	else if (!rc)
		rc = nvl_config_remove(&change, &old_id, 0) ?: nvl_config_add(&change, kind, params);
	free(params);
	return rc;
}

/* The volume that was listed under the alias is freed with the last link to it. */
static void redirect_alias(struct nvl_object *store, const struct nvl_lvol_info *info)
{
	struct nvl_config *config = store->config;
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s/%s", nvl_live_store(store)->name, info->name);
	const struct nvl_object *stand_in = nvl_config_find(config, &id);

	if (!stand_in || stand_in->kind != &nvl_volume_kind)
		return;
	nvl_target_keep_control(config->target,
				true); /* the caller is in the middle of the store's volumes */
	for (unsigned left = stand_in->name->references; stand_in && left; left--) {
		const struct nvl_link *link =
			nvl_list_first(&stand_in->name->links, struct nvl_link, in_name);

		if (!link || settle_again(link->from))
			break;
		stand_in = nvl_config_find(config, &id);
	}
	nvl_target_keep_control(config->target, false);
}

static void follow_change(struct nvl_object *volume, const struct nvl_lvol_info *info)
{
	struct nvl_error ignored;

	nvl_object_link(&(struct nvl_change){ .config = volume->config, .err = &ignored }, volume);
	nvl_store(info->bdev->is_thin, info->is_thin);
	nvl_target_resize_bdev(volume->config->target, info->bdev, info->size / info->bdev->block_size);
	nvl_disk_note_changed(volume);
}

void nvl_volume_follow(struct nvl_object *store, struct nvl_lvol *lvol)
{
	struct nvl_config *config = store->config;
	struct volume_params params = { 0 };
	struct nvl_lvol_info info;

	nvl_lvol_get_info(lvol, &info);
	nvl_uuid_format(&info.uuid, params.disk.name);
	params.disk.uuid = info.uuid;
	NVL_TEXT_COPY(params.disk.base_bdev_name, store->name->text);

	struct nvl_id id = nvl_disk_key(&params);
	struct nvl_object *volume = nvl_config_find(config, &id)
					    ?: nvl_found_object_list(config, &nvl_volume_kind, &params, NULL);

	if (!volume || volume->kind != &nvl_volume_kind || (volume->live && volume->live != lvol)) {
		nvl_warn_limited("volume '%s' on bdev '%s' gets no bdev: %s", info.name, store->name->text,
				 volume ? "another disk has its UUID as its name" : "out of memory");
		return;
	}
	if (!volume->live)
		memcpy(volume->params, &params, sizeof(params));
	volume->live = lvol;
	redirect_alias(store, &info);
	if (volume->state == NVL_OBJECT_WAITING)
		nvl_object_attempt(volume);
	else if (info.bdev)
		follow_change(volume, &info);
}

void nvl_volumes_follow(struct nvl_object *store)
{
	for (struct nvl_lvol *lvol = NULL; (lvol = nvl_lvs_next_volume(nvl_lvs_of(store), lvol));)
		nvl_volume_follow(store, lvol);
}

void nvl_volumes_offer_parent(struct nvl_config *config, const struct nvl_bdev *bdev)
{
	struct nvl_id id = missing_parent_label(&bdev->uuid);
	const struct nvl_name *label = nvl_config_find_name(config, &id);

	if (label)
		nvl_list_for_each(link, &label->links, struct nvl_link, in_name)
			if (link->from->state == NVL_OBJECT_WAITING)
				nvl_retry_soon(link->from);
}

void nvl_volume_reserve(struct nvl_object *volume, bool reserves)
{
	((struct volume_params *)volume->params)->is_reserved = reserves;
}

struct nvl_object *nvl_volume_get(struct nvl_change *change, const char *name, const char *param,
				  bool is_to_be_deleted)
{
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", name);

	nvl_disk_settle_name(change, id.text, NVL_BDEV_NAME_SIZE);

	struct nvl_object *volume = nvl_config_find(change->config, &id);
	bool is_volume = volume && volume->kind == &nvl_volume_kind && volume->live;
	const struct nvl_object *store = is_volume ? nvl_object_needed(volume, NVL_STORE) : NULL;

	if (!store)
		nvl_refuse(change, param, ENODEV,
			   "No such device: there is no volume '%s'; give a UUID or STORE/VOLUME, as "
			   "bdev_lvol_get_lvols lists them",
			   name);
	else if (store->is_busy || volume->is_busy)
		nvl_refuse_busy(change, store->is_busy ? store : volume);
	else if (((const struct volume_params *)volume->params)->is_reserved && !is_to_be_deleted)
		nvl_refuse_busy(change, store);
	else if (!volume->is_present && !is_to_be_deleted)
		nvl_refuse(change, param, ENODEV, "No such device: %s",
			   volume->error ? volume->error->message : "out of memory");
	else
		return volume;
	return NULL;
}

/* Whether something waits that could bring a store. */
static bool awaits_store(const struct nvl_config *config)
{
	nvl_list_for_each(object, &config->pending, struct nvl_object, in_pending)
		if (object->kind->family >= NVL_CONTROLLER && object->kind->family <= NVL_DISK)
			return true;
	return false;
}

/* Whether the target that the draft is for has this object already, and so has examined its disks. */
static bool is_known(const struct nvl_object *object)
{
	const struct nvl_config *base = object->config->base;
	struct nvl_id id = nvl_id_of_name(object->name);
	const struct nvl_object *known = base ? nvl_config_find(base, &id) : NULL;

	if (!known || known->state != NVL_OBJECT_LIVE)
		return false;
	if (object->kind->family == NVL_DISK)
		return !strcmp(((const struct nvl_bdev_opts *)object->params)->filename,
			       ((const struct nvl_bdev_opts *)known->params)->filename);
	return object->kind->family != NVL_CONTROLLER ||
	       nvl_params_are_same(object->kind, object->params, known->params);
}

static bool may_bring_store(const struct nvl_object *object)
{
	const struct nvl_object *base = nvl_object_needed(object, NVL_DISK);

	switch (object->kind->family) {
	case NVL_DISCOVERY:
	case NVL_CONTROLLER:
	case NVL_EXAMINATION:
		return true;
	case NVL_SPLIT:
		return base && nvl_disk_may_hold_store(base);
	case NVL_DISK:
		return nvl_disk_may_hold_store(object) && !nvl_disk_has_user(object);
	default:
		return false;
	}
}

static bool draft_may_bring_store(const struct nvl_config *draft)
{
	if (draft->makes_store && !draft->base) /* an apply does not make that call */
		return true;
	for (enum nvl_family family = 0; family <= NVL_DISK; family++)
		nvl_list_for_each(object, &draft->objects[family], struct nvl_object, in_family)
			if (may_bring_store(object) && !is_known(object))
				return true;
	return false;
}

/* The draft gets a volume that the target has, if it has the store's disk too. */
static void expect_known(struct nvl_change *change, const struct nvl_object *known)
{
	struct volume_params params = { .disk = *(const struct nvl_bdev_opts *)known->params };
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", params.disk.base_bdev_name);

	nvl_disk_expect(change, &id);

	struct nvl_object *disk = nvl_config_find(change->config, &id);

	if (!disk)
		return;
	nvl_store_look_for(disk);
	nvl_found_object_list(change->config, &nvl_volume_kind, &params, NULL);
}

void nvl_volume_expect(struct nvl_change *change, const char *name)
{
	struct nvl_config *config = change->config;
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", name);
	const struct nvl_object *known = config->base ? nvl_config_find(config->base, &id) : NULL;
	bool is_known_volume = known && known->kind == &nvl_volume_kind;
	struct volume_params params = { 0 };

	if (!strchr(name, '/') && !nvl_uuid_parse(name, &params.disk.uuid))
		return;
	if (is_known_volume && known->live)
		expect_known(change, known);
	if (nvl_config_find(config, &id))
		return;

	bool awaits = change->patience == NVL_AWAIT ||
		      (change->patience == NVL_AWAIT_NEEDS && nvl_config_awaits_array(config));
	bool may_come = config->target ? awaits && awaits_store(config)
				       : (is_known_volume && !known->live) || draft_may_bring_store(config);

	if (!may_come && change->patience != NVL_KEEP)
		return;
	if (change->report && !config->makes_store && !config->base)
		nvl_warn_limited("whether a store has the volume '%s' cannot be checked", name);
	NVL_TEXT_COPY(params.disk.name, name);
	nvl_found_object_list(config, &nvl_volume_kind, &params, "no open store has this volume");
}
