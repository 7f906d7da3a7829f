/* The disks that a controller brings: NAMEnN is its namespace N. No call declares one, but each is an object,
 * so that it can be waited for and recognised like any other disk. */
#include "config/controllers.h"

#include "config/record.h"
#include "config/retry.h"
#include "target/heritage.h"
#include "util/text.h"

#include <stdlib.h>

/* Returns false if no controller's disk could have this name. */
static bool find_controller_id(const char *disk, struct nvl_id *id)
{
	const char *mark = strrchr(disk, 'n');
	char *end;

	if (!mark || mark[1] < '1' || mark[1] > '9' || strtoull(mark + 1, &end, 10) >= NVL_NSID_ALL || *end)
		return false;
	*id = nvl_id_of(NVL_CONTROLLER, "%.*s", (int)(mark - disk), disk);
	return true;
}

static void needs(struct nvl_change *change, struct nvl_object *object)
{
	struct nvl_id controller;

	if (find_controller_id(object->name->text, &controller))
		nvl_link(change, object, NVL_PART_OF, "name", controller);
	object->height = 1;
}

static bool has_user(const struct nvl_object *disk)
{
	nvl_list_for_each(link, &disk->name->links, struct nvl_link, in_name)
		if (link->role != NVL_PART_OF)
			return true;
	return false;
}

static struct nvl_bdev *find_bdev(const struct nvl_object *disk)
{
	const struct nvl_object *controller = nvl_object_needed(disk, NVL_CONTROLLER);
	struct nvl_bdev *bdev = nvl_target_find_bdev(disk->config->target, disk->name->text, NULL);

	return controller && bdev && nvl_controller_of(bdev) && nvl_controller_of(bdev) == controller->live
		       ? bdev
		       : NULL;
}

/* The UUID of such a disk derives from its drive's serial number and the namespace's own identifier. */
static int create(struct nvl_change *change, struct nvl_object *object)
{
	struct nvl_bdev_opts *opts = object->params;
	const struct nvl_bdev *bdev = find_bdev(object);
	char uuid[NVL_UUID_TEXT_SIZE];

	if (!bdev)
		return nvl_fail(change->err, ENODEV, "its controller has no such namespace");
	if (nvl_heritage_awaits_paths(object->config->target, nvl_controller_of(bdev)))
		return nvl_fail(change->err, ENOLINK,
				"the other paths of its controller are being connected again");
	nvl_heritage_restore_preference(object->config->target, bdev);
	if (!has_user(object)) /* so no host could take it for the old one */
		*opts->identity = '\0';
	return nvl_bdev_check_identity(opts, nvl_controller_of(bdev)->opts.at.traddr,
				       nvl_uuid_format(&bdev->uuid, uuid), change->err);
}

const struct nvl_kind nvl_found_disk_kind = {
	.family = NVL_DISK,
	.size = sizeof(struct nvl_bdev_opts),
	.seen = nvl_disk_seen_params,
	.data = &(const struct nvl_bdev_driver){ .name = "nvme" },
	.may_wait = true,
	.is_found = true,
	.is_examined = true,
	.key = nvl_disk_key,
	.needs = needs,
	.create = create,
	.remove = nvl_found_object_leave,
};

/* The new object waits, and nobody has tried it yet. */
static struct nvl_object *list_disk(struct nvl_config *config, const char *name)
{
	struct nvl_bdev_opts opts = { 0 };

	NVL_TEXT_COPY(opts.name, name);
	return nvl_found_object_list(config, &nvl_found_disk_kind, &opts,
				     "its controller has not shown that namespace");
}

/* Whether the table that a draft is for has asked the same controller, and has not found the disk. */
static bool is_known_to_lack(const struct nvl_object *controller, const char *disk)
{
	const struct nvl_config *base = controller->config->base;
	struct nvl_id id = nvl_id_of_name(controller->name), disk_id = nvl_id_of(NVL_DISK, "%s", disk);
	const struct nvl_object *attached = base ? nvl_config_find(base, &id) : NULL;

	return attached && attached->state == NVL_OBJECT_LIVE && !nvl_config_find(base, &disk_id) &&
	       nvl_params_are_same(controller->kind, controller->params, attached->params);
}

void nvl_found_disk_expect(struct nvl_change *change, const char *name)
{
	struct nvl_config *config = change->config;
	struct nvl_id id;
	bool has_id = find_controller_id(name, &id);
	const struct nvl_object *controller = has_id ? nvl_config_find(config, &id) : NULL;

	if (has_id && !controller && nvl_discovery_may_bring(config, id.text))
		list_disk(config, name);
	if (!controller || !nvl_object_is_wanted(controller))
		return;
	if (config->target ? controller->state != NVL_OBJECT_LIVE || change->patience >= NVL_AWAIT
			   : change->patience == NVL_KEEP || !is_known_to_lack(controller, name))
		list_disk(config, name);
}

/* A disk that has gone stays only for the sake of a user, which must be waiting. Its rate limits wait too. */
static void follow_loss(struct nvl_object *disk)
{
	struct nvl_id id = nvl_id_of_name(disk->name);
	struct nvl_error err;
	bool was_present = disk->is_present;

	if (nvl_list_empty(&disk->name->links) || (was_present && !has_user(disk))) {
		nvl_config_remove(&(struct nvl_change){ .config = disk->config, .err = &err }, &id, 0);
		return;
	}
	disk->is_present = false;
	nvl_object_attempt(disk);
	nvl_list_for_each(link, &disk->name->links, struct nvl_link, in_name) {
		if (was_present && link->role == NVL_PART_OF) {
			link->from->is_present = false;
			nvl_object_make_wait(link->from, disk->error);
		}
	}
}

static void follow_losses(struct nvl_object *controller)
{
	nvl_list_for_each(link, &controller->name->links, struct nvl_link, in_name)
		if (link->from->kind->family == NVL_DISK && !find_bdev(link->from))
			follow_loss(link->from);
}

void nvl_found_disks_follow(struct nvl_object *controller)
{
	struct nvl_config *config = controller->config;
	const struct nvl_nvme_identity *identity =
		&((const struct nvl_controller *)controller->live)->ctrlr->id;

	follow_losses(controller);
	for (const struct nvl_nvme_ns *ns = identity->ns; ns < identity->ns + identity->ns_count; ns++) {
		const struct nvl_bdev *bdev = ns->user;

		if (!bdev)
			continue;

		struct nvl_id id = nvl_disk_key(&bdev->opts);
		struct nvl_object *disk = nvl_config_find(config, &id) ?: list_disk(config, bdev->opts.name);

		if (disk && disk->kind->is_found && disk->state == NVL_OBJECT_WAITING) {
			if (disk->error && disk->error->code == ENOLINK && nvl_list_empty(&disk->name->links))
				disk->error->code =
					EINPROGRESS; /* nobody has missed it, so its coming is no news */
			nvl_object_attempt(disk);
		}
	}
}
