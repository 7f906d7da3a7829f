/* Ceph's clusters, and the disks on their images. A build without Ceph knows these kinds too, so that it
 * keeps them in its state file, and can be told to remove them. */
#include "config/kinds.h"

#include "config/record.h"
#include "util/file.h"
#include "util/log.h"
#include "util/text.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

/* No secret is saved, and yet a state file must bring the disk back. So the key gets a file of its own,
 * beside the state file. Returns false if there is none, or if the name would be too long. */
static bool name_key_file(const struct nvl_config *config, const char *secret, char path[PATH_MAX])
{
	const char *state = nvl_record_path(config->base ?: config);
	char text[NVL_UUID_TEXT_SIZE], folder[PATH_MAX] = "";
	struct nvl_uuid digest;

	if (!state || (*state != '/' && !getcwd(folder, sizeof(folder))))
		return false;
	nvl_uuid_derive(&digest, "nvlane ceph key %s", secret);
	return snprintf(path, PATH_MAX, "%s%s%s.ceph-key.%s", folder, *folder ? "/" : "", state,
			nvl_uuid_format(&digest, text)) < PATH_MAX &&
	       nvl_text_is_printable(path);
}

static void settle_access(struct nvl_change *change, const struct nvl_kind *kind,
			  struct nvl_rbd_access *access)
{
	const struct nvl_config *config = change->config;
	char path[PATH_MAX];

	if (nvl_blame(change, NULL, nvl_rbd_check_access(access, &change->next)) || !*access->secret)
		return;
	if (!nvl_record_path(config->base ?: config)) {
		if (config->target)
			nvl_notice("%s: save_config leaves the key out; to keep it, name a file with the "
				   "option keyring "
				   "or keyfile",
				   kind->method);
	} else if (!name_key_file(config, access->secret, path) ||
		   (!strstr(access->config, path) &&
		    !nvl_map_add(access->config, sizeof(access->config), "keyfile", path))) {
		nvl_refuse(change, NULL, ENAMETOOLONG,
			   "the key cannot be kept beside the state file; name a file with the option "
			   "keyring instead");
	}
}

static void check_build(struct nvl_change *change, NVL_UNUSED struct nvl_object *object)
{
	if (!NVL_WITH_RBD)
		nvl_refuse(change, NULL, ENOENT, NVL_NO_CEPH);
}

static struct nvl_id cluster_key(const void *params)
{
	return nvl_id_of(NVL_CLUSTER, "%s", ((const struct nvl_rbd_cluster_opts *)params)->name);
}

static void settle_cluster(struct nvl_change *change, const struct nvl_kind *kind, void *params)
{
	settle_access(change, kind, &((struct nvl_rbd_cluster_opts *)params)->access);
}

static void settle_image(struct nvl_change *change, const struct nvl_kind *kind, void *params)
{
	struct nvl_rbd_opts *opts = params;

	if (*opts->cluster_name && (*opts->access.user_id || *opts->access.config)) {
		if (!nvl_blame(change, NULL, nvl_rbd_check_access(&opts->access, &change->next)))
			nvl_notice("bdev_rbd_create: user_id and config have no effect (those of cluster "
				   "'%s' count)",
				   opts->cluster_name);
		opts->access = (struct nvl_rbd_access){ 0 };
	}
	opts->access.reads_no_file |= *opts->access.config != '\0';
	opts->disk.shared = true;
	settle_access(change, kind, &opts->access);
	if (!*opts->disk.name)
		nvl_disk_make_up_name(change->config, "Ceph", &(unsigned){ 0 }, &opts->disk);
}

static void image_needs(struct nvl_change *change, struct nvl_object *object)
{
	const struct nvl_rbd_opts *opts = object->params;

	if (*opts->cluster_name)
		nvl_link(change, object, NVL_USES, "cluster_name",
			 nvl_id_of(NVL_CLUSTER, "%s", opts->cluster_name));
	nvl_disk_needs(change, object);
}

static void check_image(struct nvl_change *change, struct nvl_object *object)
{
	check_build(change, object);
	nvl_disk_check(change, object);
}

#if NVL_WITH_RBD

static int write_key_file(const char *path, const char *secret, struct nvl_error *err)
{
	char draft[PATH_MAX + 64];

	snprintf(draft, sizeof(draft), "%s.new", path);
	unlink(draft);

	int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	int rc = fd >= 0 && nvl_file_replace(path, draft, fd, secret)
			 ? 0
			 : nvl_fail(err, errno, "cannot keep the key beside the state file, in %s: %m", path);

	if (fd >= 0)
		close(fd);
	unlink(draft);
	return rc;
}

static bool is_key_in_use(const struct nvl_object *object, const char *secret)
{
	nvl_list_for_each(other, &object->config->objects[NVL_CLUSTER], struct nvl_object, in_family)
		if (other != object &&
		    !strcmp(((struct nvl_rbd_cluster_opts *)other->params)->access.secret, secret))
			return true;
	nvl_list_for_each(other, &object->config->objects[NVL_DISK], struct nvl_object, in_family)
		if (other != object && other->kind == &nvl_rbd_kind &&
		    !strcmp(((struct nvl_rbd_opts *)other->params)->access.secret, secret))
			return true;
	return false;
}

/* A key file that only a failed call has needed is removed again. Another call may have come to share it. */
static int connect_with_key(struct nvl_change *change, struct nvl_object *object,
			    const struct nvl_rbd_access *access,
			    int (*connect)(struct nvl_change *, struct nvl_object *))
{
	char path[PATH_MAX];
	bool is_new = *access->secret && name_key_file(object->config, access->secret, path) &&
		      faccessat(AT_FDCWD, path, F_OK, 0);
	int rc = is_new ? nvl_unlocked(object->config->target,
				       write_key_file(path, access->secret, change->err))
			: 0;

	if (!rc)
		rc = connect(change, object);
	if (rc && is_new && change->patience < NVL_AWAIT && !is_key_in_use(object, access->secret))
		unlink(path);
	return rc;
}

/* When things may wait, a cluster connects only for its first image, so that a silent one holds up nothing.
 */
static int register_cluster(struct nvl_change *change, struct nvl_object *object)
{
	return nvl_target_register_cluster(object->config->target, object->params,
					   change->patience >= NVL_AWAIT, change->err);
}

static int create_cluster(struct nvl_change *change, struct nvl_object *object)
{
	return connect_with_key(change, object, &((struct nvl_rbd_cluster_opts *)object->params)->access,
				register_cluster);
}

static int remove_cluster(struct nvl_object *object, struct nvl_error *err)
{
	struct nvl_target *target = object->config->target;

	return nvl_target_unregister_cluster(target,
					     nvl_target_find_cluster(target, object->name->text, NULL), err);
}

static int open_image(struct nvl_change *change, struct nvl_object *object)
{
	struct nvl_rbd_opts opts = *(const struct nvl_rbd_opts *)object->params;
	struct nvl_target *target = object->config->target;
	int rc = nvl_target_create_rbd(target, &opts, change->err);

	if (!rc)
		nvl_disk_note_opened(object, nvl_target_find_bdev(target, opts.disk.name, NULL));
	return rc;
}

static int create_image(struct nvl_change *change, struct nvl_object *object)
{
	return connect_with_key(change, object, &((struct nvl_rbd_opts *)object->params)->access, open_image);
}

#endif

const struct nvl_kind nvl_cluster_kind = {
	.family = NVL_CLUSTER,
	.method = "bdev_rbd_register_cluster",
	.params = nvl_rbd_cluster_params,
	.size = sizeof(struct nvl_rbd_cluster_opts),
	.may_wait = true,
	.is_widely_used = true,
	.settle = settle_cluster,
	.key = cluster_key,
	.check = check_build,
#if NVL_WITH_RBD
	.create = create_cluster,
	.remove = remove_cluster,
#endif
};

const struct nvl_kind nvl_rbd_kind = {
	NVL_DISK_KIND_BASE,	  .method = "bdev_rbd_create",
	.params = nvl_rbd_params, .size = sizeof(struct nvl_rbd_opts),
	.is_remote = true,	  .settle = settle_image,
	.needs = image_needs,	  .check = check_image,
#if NVL_WITH_RBD
	.data = &nvl_rbd_driver,  .create = create_image,
#else
	.data = &(const struct nvl_bdev_driver){ .name = "rbd" },
#endif
};
