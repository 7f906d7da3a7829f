/* Methods about Ceph. */
#include "rpc/method.h"

#include "util/file.h"
#include "util/text.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct rbd_args {
	char name[NVL_BDEV_NAME_SIZE];
	uint64_t new_size;
};

static void put_cluster(struct json_object *object, const struct nvl_rbd_cluster *cluster)
{
	nvl_put_text(object, "cluster_name", cluster->opts.name);
	nvl_params_encode(object, nvl_rbd_cluster_params + 1, &cluster->opts);
}

void nvl_put_rbd_details(struct json_object *object, const struct nvl_rbd_opts *opts)
{
	nvl_params_encode(object, nvl_rbd_params, opts);
	json_object_object_del(object, "name");
	json_object_object_del(object, "block_size");
	json_object_object_del(object, "uuid");
	if (opts->cluster)
		put_cluster(object, opts->cluster);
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

/* No secret is saved, and yet a state file must bring the disk back. So the key gets a file of its own, which
 * the settings name. `made` is set to its path if it is new. */
static int keep_secret(struct nvl_call *call, struct nvl_rbd_access *settings, char made[PATH_MAX])
{
	char text[NVL_UUID_TEXT_SIZE], folder[PATH_MAX] = "", path[PATH_MAX];
	struct nvl_uuid digest;

	if (!call->rpc->state) {
		if (!call->target->is_rehearsal)
			nvl_notice("%s: save_config leaves the key out; to keep it, name a file with the "
				   "option keyring or keyfile",
				   call->method->name);
		return 0;
	}

	const char *state = nvl_state_path(call->rpc->state);

	nvl_uuid_derive(&digest, "nvlane ceph key %s", settings->secret);
	if ((*state != '/' && !getcwd(folder, sizeof(folder))) ||
	    snprintf(path, sizeof(path), "%s%s%s.ceph-key.%s", folder, *folder ? "/" : "", state,
		     nvl_uuid_format(&digest, text)) >= PATH_MAX ||
	    !nvl_text_is_printable(path) ||
	    !nvl_map_add(settings->config, sizeof(settings->config), "keyfile", path))
		return nvl_fail(call->err, ENAMETOOLONG,
				"the key cannot be kept beside the state file; name a file with the option "
				"keyring instead");
	if (!access(path, F_OK))
		return 0;
	memcpy(made, path, sizeof(path));
	return nvl_unlocked(call->target, write_key_file(path, settings->secret, call->err));
}

static int prepare(struct nvl_call *call, struct nvl_rbd_access *settings, char key_file[PATH_MAX])
{
	int rc = nvl_rbd_check_access(settings, call->err);

	return rc || !*settings->secret ? rc : keep_secret(call, settings, key_file);
}

static int conclude(struct nvl_call *call, int rc, const char *name, const char *key_file)
{
	if (!rc)
		nvl_call_result(call, json_object_new_string(name));
	else if (*key_file)
		unlink(key_file);
	return rc;
}

static int register_cluster(struct nvl_call *call, const void *args)
{
	struct nvl_rbd_cluster_opts opts = *(const struct nvl_rbd_cluster_opts *)args;
	char key_file[PATH_MAX] = "";
	int rc = prepare(call, &opts.access, key_file);

	if (!rc)
		rc = nvl_target_register_cluster(call->target, &opts, call->is_restoring, call->err);
	return conclude(call, rc, opts.name, key_file);
}

static int create(struct nvl_call *call, const void *args)
{
	struct nvl_rbd_opts opts = *(const struct nvl_rbd_opts *)args;
	char key_file[PATH_MAX] = "";

	if (*opts.cluster_name && (*opts.access.user_id || *opts.access.config)) {
		if (nvl_rbd_check_access(&opts.access, call->err))
			return -EINVAL;
		nvl_notice("bdev_rbd_create: user_id and config have no effect (those of cluster '%s' count)",
			   opts.cluster_name);
		opts.access = (struct nvl_rbd_access){ 0 };
	}
	opts.access.reads_no_file = *opts.access.config;

	int rc = prepare(call, &opts.access, key_file);

	if (!rc)
		rc = nvl_target_create_rbd(call->target, &opts, call->err);
	return conclude(call, rc, opts.disk.name, key_file);
}

static int unregister_cluster(struct nvl_call *call, const void *args)
{
	struct nvl_rbd_cluster *cluster =
		nvl_target_find_cluster(call->target, ((const struct rbd_args *)args)->name, call->err);

	return cluster ? nvl_target_unregister_cluster(call->target, cluster, call->err) : -ENODEV;
}

static int get_clusters(struct nvl_call *call, const void *args)
{
	const char *name = ((const struct rbd_args *)args)->name;
	const struct nvl_rbd_cluster *only =
		*name ? nvl_target_find_cluster(call->target, name, call->err) : NULL;

	if (only)
		put_cluster(nvl_call_result(call, json_object_new_object()), only);
	if (*name)
		return only ? 0 : -ENODEV;

	struct json_object *rows = nvl_call_result(call, json_object_new_array());

	nvl_list_for_each(cluster, &call->target->ceph_clusters, struct nvl_rbd_cluster, link)
		put_cluster(nvl_put_object(rows, NULL), cluster);
	return 0;
}

static int resize(struct nvl_call *call, const void *arguments)
{
	const struct rbd_args *args = arguments;
	struct nvl_bdev *bdev = nvl_call_find_disk(call, args->name);

	return bdev ? nvl_target_grow_rbd(call->target, bdev, args->new_size * MIB, call->err) : -ENODEV;
}

#define RUN(function) .run = (function), .data = &nvl_rbd_driver

#else

/* As for a missing disk, so that a state file keeps such calls, and they can be taken out of it. */
static int refuse(struct nvl_call *call, NVL_UNUSED const void *args)
{
	return nvl_fail(call->err, ENOENT,
			"this build has no Ceph; install librbd-dev, and run ./configure --with-rbd");
}

#define RUN(function) .run = refuse

#endif

#define NAME(text, ...) NVL_PARAM(TEXT, struct rbd_args, name, .help = (text), __VA_ARGS__)

const struct nvl_method nvl_rbd_methods[] = {
	{ "bdev_rbd_register_cluster", NULL, "Connect to a Ceph cluster, for disks to share the connection",
	  NVL_AT_RUNTIME, nvl_rbd_cluster_params, sizeof(struct nvl_rbd_cluster_opts), .positional = "name",
	  RUN(register_cluster) },
	{ "bdev_rbd_unregister_cluster", NULL, "Leave a Ceph cluster that no disk uses", NVL_AT_RUNTIME,
	  NVL_ARGS(struct rbd_args, NAME("The cluster", .flags = NVL_REQUIRED)), .positional = "name",
	  RUN(unregister_cluster) },
	{ "bdev_rbd_get_clusters_info", NULL, "List the registered Ceph clusters", NVL_QUERY,
	  NVL_ARGS(struct rbd_args, NAME("Only this cluster", .cli = "-b")), RUN(get_clusters) },
	{ "bdev_rbd_create", "construct_rbd_bdev", "Use a Ceph image as a disk", NVL_AT_RUNTIME,
	  nvl_rbd_params, sizeof(struct nvl_rbd_opts), .positional = "pool_name rbd_name block_size",
	  RUN(create) },
	{ "bdev_rbd_delete", "delete_rbd_bdev", "Close a Ceph disk; its image stays", NVL_AT_RUNTIME,
	  NVL_ARGS(struct rbd_args, NAME("The disk", .flags = NVL_REQUIRED)), .positional = "name",
	  RUN(nvl_bdev_method_delete) },
	{ "bdev_rbd_resize", NULL, "Make a Ceph image larger; every gateway tells its hosts", NVL_AT_RUNTIME,
	  NVL_ARGS(struct rbd_args, NAME("The disk", .flags = NVL_REQUIRED),
		   NVL_PARAM(UINT, struct rbd_args, new_size, .flags = NVL_REQUIRED, .min = 1,
			     .max = INT64_MAX / MIB, .help = "Size in MiB")),
	  .positional = "name new_size", RUN(resize) },
	NVL_METHODS_END,
};
