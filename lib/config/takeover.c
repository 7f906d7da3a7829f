#include "config/takeover.h"

#include "config/arrays.h"
#include "util/log.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>

/* Copies, because the removal of the namespace lets other changes run. */
struct takeover {
	struct nvl_bdev_opts marker;
	struct nvl_namespace_params namespace;
	size_t host_count;
	struct nvl_ns_host_params hosts[];
};

static struct nvl_object *namespace_on(const struct nvl_object *disk)
{
	nvl_list_for_each(link, &disk->name->links, struct nvl_link, in_name)
		if (link->from->kind == &nvl_namespace_kind)
			return link->from;
	return NULL;
}

static void name_marker(struct nvl_bdev_opts *marker, const struct nvl_object *disk)
{
	char stem[NVL_BDEV_NAME_SIZE];

	snprintf(stem, sizeof(stem), "%.200s_taken", disk->name->text);
	nvl_disk_make_up_name(disk->config, stem, &(unsigned){ 0 }, marker);
}

static struct takeover *describe(const struct nvl_object *disk, const struct nvl_object *namespace)
{
	const struct nvl_bdev *bdev = nvl_disk_bdev(disk);
	struct takeover *takeover = calloc(1, sizeof(*takeover) + namespace->name->link_counts[NVL_NS_HOST] *
									  sizeof(takeover->hosts[0]));

	if (!takeover)
		return NULL;
	takeover->marker = (struct nvl_bdev_opts){ .num_blocks = bdev->blocks,
						   .block_size = bdev->block_size,
						   .taken_over = true };
	name_marker(&takeover->marker, disk);
	takeover->namespace = *(const struct nvl_namespace_params *)namespace->params;

	struct nvl_ns_opts *opts = &takeover->namespace.namespace;

	NVL_TEXT_COPY(opts->bdev_name, takeover->marker.name);
	if (nvl_uuid_is_null(&opts->uuid))
		opts->uuid = bdev->uuid;
	*opts->ptpl_file = '\0';
	takeover->namespace.seen = (struct nvl_bdev_profile){ 0 };
	nvl_list_for_each(link, &namespace->name->links, struct nvl_link, in_name)
		if (link->from->kind == &nvl_ns_host_kind)
			takeover->hosts[takeover->host_count++] =
				*(const struct nvl_ns_host_params *)link->from->params;
	return takeover;
}

int nvl_namespace_check_takeover(const struct nvl_object *namespace, struct nvl_error *err)
{
	const struct nvl_bdev *bdev = nvl_disk_bdev(nvl_object_needed(namespace, NVL_DISK));
	struct nvl_record_folders folders;

	if (!bdev || ((const struct nvl_namespace_params *)namespace->params)->namespace.read_only)
		return 0;
	nvl_config_record_folders(namespace->config, &folders);
	return nvl_unlocked(namespace->config->target, nvl_takeover_check(&folders, bdev, err));
}

/* A takeover is urgent, so it goes on without the record. */
static void record(const struct nvl_object *disk)
{
	const struct nvl_bdev *bdev = nvl_disk_bdev(disk);
	struct nvl_record_folders folders;
	struct nvl_error err;

	nvl_config_record_folders(disk->config, &folders);

	int rc = nvl_unlocked(disk->config->target, nvl_takeover_record(&folders, bdev, &err));

	if (rc)
		nvl_warn("nothing will keep an old configuration file from exporting bdev '%s' again: %s",
			 disk->name->text, err.message);
}

static int replace_namespace(struct nvl_change *change, const struct takeover *takeover)
{
	struct nvl_id marker = nvl_disk_key(&takeover->marker),
		      namespace = nvl_namespace_kind.key(&takeover->namespace);
	struct nvl_error ignored;

	if (nvl_config_add(change, &nvl_null_kind, &takeover->marker))
		return change->rc;
	if (nvl_config_remove(change, &namespace, NVL_DRAIN_TIMEOUT) ||
	    nvl_config_add(change, &nvl_namespace_kind, &takeover->namespace)) {
		nvl_config_remove(&(struct nvl_change){ .config = change->config, .err = &ignored }, &marker,
				  0);
		return change->rc;
	}
	for (size_t i = 0; i < takeover->host_count && !change->rc; i++)
		nvl_config_add(change, &nvl_ns_host_kind, &takeover->hosts[i]);
	return change->rc;
}

int nvl_disk_take_over(struct nvl_change *change, const char *name)
{
	const struct nvl_object *disk = nvl_disk_get(change, NULL, name);
	const struct nvl_object *namespace = disk ? namespace_on(disk) : NULL;

	if (!disk)
		return change->rc;
	if (!nvl_disk_bdev(disk))
		return nvl_refuse(change, "name", ENODEV, "No such device: bdev '%s' is not open", name);
	if (!namespace || ((const struct nvl_bdev_opts *)disk->params)->taken_over)
		return nvl_refuse(
			change, "name", EINVAL,
			"bdev '%s' is not a member that this target exports, so there is nothing to "
			"take over",
			name);

	struct takeover *takeover = describe(disk, namespace);

	if (!takeover)
		return nvl_blame(change, NULL, nvl_fail_no_memory(&change->next));
	record(disk);

	int rc = replace_namespace(change, takeover);

	if (!rc)
		nvl_notice("bdev '%s' has been taken over; namespace %u of %s now tells its mirror to stop",
			   name, takeover->namespace.namespace.nsid, takeover->namespace.nqn);
	free(takeover);
	return rc;
}
