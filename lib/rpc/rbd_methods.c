/* Methods about Ceph. */
#include "rpc/method.h"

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

static int unregister_cluster(struct nvl_call *call, const void *args)
{
	struct nvl_id id = nvl_id_of(NVL_CLUSTER, "%s", ((const struct rbd_args *)args)->name);

	return nvl_config_remove(&call->change, &id, 0);
}

#if NVL_WITH_RBD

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
	struct nvl_bdev *bdev = nvl_call_find_bdev(call, args->name);

	return bdev ? nvl_target_grow_rbd(call->target, bdev, args->new_size * MIB, call->err) : -ENODEV;
}

#define RUN(function) .run = (function)

#else

static int refuse(struct nvl_call *call, NVL_UNUSED const void *args)
{
	return nvl_fail(call->err, ENOENT, NVL_NO_CEPH);
}

#define RUN(function) .run = refuse

#endif

#define NAME(text, ...) NVL_PARAM(TEXT, struct rbd_args, name, .help = (text), __VA_ARGS__)

const struct nvl_method nvl_rbd_methods[] = {
	{ "bdev_rbd_register_cluster", NULL, "Connect to a Ceph cluster, for disks to share the connection",
	  NVL_AT_RUNTIME | NVL_GIVES_NAMES, nvl_rbd_cluster_params, sizeof(struct nvl_rbd_cluster_opts),
	  .positional = "name", .kind = &nvl_cluster_kind, .edit = nvl_method_add },
	{ "bdev_rbd_unregister_cluster", NULL, "Leave a Ceph cluster that no disk uses", NVL_AT_RUNTIME,
	  NVL_ARGS(struct rbd_args, NAME("The cluster", .flags = NVL_REQUIRED)), .positional = "name",
	  .kind = &nvl_cluster_kind, .edit = unregister_cluster },
	{ "bdev_rbd_get_clusters_info", NULL, "List the registered Ceph clusters", NVL_QUERY,
	  NVL_ARGS(struct rbd_args, NAME("Only this cluster", .cli = "-b")), RUN(get_clusters) },
	{ "bdev_rbd_create", "construct_rbd_bdev", "Use a Ceph image as a disk",
	  NVL_AT_RUNTIME | NVL_GIVES_NAMES, nvl_rbd_params, sizeof(struct nvl_rbd_opts),
	  .positional = "pool_name rbd_name block_size", .kind = &nvl_rbd_kind, .edit = nvl_method_add },
	{ "bdev_rbd_delete", "delete_rbd_bdev", "Close a Ceph disk; its image stays", NVL_AT_RUNTIME,
	  NVL_ARGS(struct rbd_args, NAME("The disk", .flags = NVL_REQUIRED)), .positional = "name",
	  .kind = &nvl_rbd_kind, .edit = nvl_method_delete_disk },
	{ "bdev_rbd_resize", NULL, "Make a Ceph image larger; every gateway tells its hosts", NVL_AT_RUNTIME,
	  NVL_ARGS(struct rbd_args, NAME("The disk", .flags = NVL_REQUIRED),
		   NVL_PARAM(UINT, struct rbd_args, new_size, .flags = NVL_REQUIRED, .min = 1,
			     .max = INT64_MAX / MIB, .help = "Size in MiB")),
	  .positional = "name new_size", .kind = &nvl_rbd_kind, .check = nvl_method_check_disk, RUN(resize) },
	NVL_METHODS_END,
};
