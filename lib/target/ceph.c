/* Ceph's clusters, and the disks on their images. */
#include "target/target.h"

#include "nvmf/outage.h"
#include "target/heritage.h"

struct nvl_rbd_cluster *nvl_target_find_cluster(struct nvl_target *target, const char *name,
						struct nvl_error *err)
{
	nvl_list_for_each(cluster, &target->ceph_clusters, struct nvl_rbd_cluster, link)
		if (!strcmp(cluster->opts.name, name))
			return cluster;
	nvl_error_set(err, ENODEV,
		      "No such device: there is no Ceph cluster '%s'; see bdev_rbd_register_cluster", name);
	return NULL;
}

static void close_cluster(struct nvl_target *target, struct nvl_rbd_cluster *cluster)
{
	nvl_yielding(target, (nvl_rbd_cluster_close(cluster), 0));
}

int nvl_target_register_cluster(struct nvl_target *target, const struct nvl_rbd_cluster_opts *opts,
				bool is_lazy, struct nvl_error *err)
{
	struct nvl_rbd_cluster *cluster = nvl_rbd_cluster_new(opts->name, &opts->access);

	if (!cluster)
		return nvl_fail_no_memory(err);

	int rc = is_lazy ? 0 : nvl_yielding(target, nvl_rbd_cluster_connect(cluster, err));

	if (rc)
		close_cluster(target, cluster);
	else
		nvl_list_append(&target->ceph_clusters, &cluster->link);
	return rc;
}

int nvl_target_unregister_cluster(struct nvl_target *target, struct nvl_rbd_cluster *cluster,
				  struct nvl_error *err)
{
	nvl_list_for_each(bdev, &target->bdevs, struct nvl_bdev, link)
		if (nvl_rbd_opts_of(bdev) && nvl_rbd_opts_of(bdev)->cluster == cluster)
			return nvl_fail(err, EBUSY,
					"Ceph cluster '%s' is used by bdev '%s'; delete that first",
					cluster->opts.name, bdev->opts.name);
	nvl_list_remove(&cluster->link);
	close_cluster(target, cluster);
	return 0;
}

static struct nvl_target *target_of(const struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev->reactors, struct nvl_target, reactors);
}

static bool set_unavailable(struct nvl_bdev *bdev, bool is_unavailable)
{
	return nvl_nvmf_mark_unavailable(bdev, is_unavailable);
}

static bool drop_hosts(struct nvl_bdev *bdev)
{
	return nvl_nvmf_drop_hosts(bdev, NVL_RBD_PATIENCE);
}

/* It must not wait for the control thread, which may be closing the disk. */
static bool follow_size(struct nvl_bdev *bdev, uint64_t blocks)
{
	struct nvl_target *target = target_of(bdev);

	if (!nvl_target_try_begin(target))
		return false;

	bool is_listed = nvl_list_linked(&bdev->link); /* and so neither being opened nor closed */

	if (is_listed)
		nvl_target_resize_bdev(target, bdev, blocks);
	nvl_target_end(target);
	return is_listed;
}

int nvl_target_create_rbd(struct nvl_target *target, struct nvl_rbd_opts *opts, struct nvl_error *err)
{
	const struct nvl_bdev_heritage *heritage =
		nvl_heritage_find(target, opts->disk.name, &nvl_rbd_driver);
	struct nvl_bdev *bdev;

	/* Of an image that comes too late for the heritage, nobody knows where its hosts have written. */
	opts->has_old_hosts = heritage;
	opts->has_heard_hosts =
		heritage ? nvl_saved_bool(heritage->saved, "hosts_wrote_elsewhere") : target->has_late_disks;
	opts->cluster = *opts->cluster_name ? nvl_target_find_cluster(target, opts->cluster_name, err) : NULL;
	if (*opts->cluster_name && !opts->cluster)
		return -ENODEV;
	opts->disk.whole = opts;
	opts->follow_size = follow_size;
	opts->set_unavailable = set_unavailable;
	opts->drop_hosts = drop_hosts;
	return nvl_target_create_bdev(target, &nvl_rbd_driver, &opts->disk, &bdev, err);
}

int nvl_target_grow_rbd(struct nvl_target *target, struct nvl_bdev *bdev, uint64_t bytes,
			struct nvl_error *err)
{
	if (bdev->read_only)
		return nvl_fail(err, EROFS, "bdev '%s' is read-only; use 'rbd resize'", bdev->opts.name);

	int rc = nvl_unlocked(target, nvl_rbd_grow(bdev, bytes, err));

	if (!rc)
		nvl_target_resize_bdev(target, bdev, bytes / bdev->block_size);
	return rc;
}
