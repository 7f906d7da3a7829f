/* Ceph's clusters, and the disks on their images. */
#include "target/target.h"

#include "nvmf/outage.h"

#include <stdio.h>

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
	pthread_mutex_unlock(&target->lock);
	nvl_rbd_cluster_close(cluster);
	pthread_mutex_lock(&target->lock);
}

int nvl_target_register_cluster(struct nvl_target *target, const struct nvl_rbd_cluster_opts *opts,
				bool is_lazy, struct nvl_error *err)
{
	unsigned count = 0;

	if (nvl_target_find_cluster(target, opts->name, NULL))
		return nvl_fail(err, EEXIST, "File exists: a Ceph cluster with the name '%s' already exists",
				opts->name);
	for (struct nvl_list *link = target->ceph_clusters.next; link != &target->ceph_clusters;
	     link = link->next)
		count++;
	if (count == NVL_RBD_CLUSTERS_MAX)
		return nvl_fail(err, ENOSPC,
				"No space left: there are %u Ceph clusters, the most there can be", count);

	struct nvl_rbd_cluster *cluster = nvl_rbd_cluster_new(opts->name, &opts->access);

	if (!cluster)
		return nvl_fail_no_memory(err);

	int rc = target->is_rehearsal || is_lazy
			 ? 0
			 : nvl_unlocked(target, nvl_rbd_cluster_connect(cluster, err));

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

static bool cut_off(struct nvl_bdev *bdev, bool is_cut_off)
{
	return nvl_nvmf_cut_off(bdev, is_cut_off);
}

static bool drop_hosts(struct nvl_bdev *bdev)
{
	return nvl_nvmf_drop_hosts(bdev, NVL_RBD_PATIENCE);
}

/* It must not wait for the control thread, which may be closing the disk. */
static bool follow_size(struct nvl_bdev *bdev, uint64_t blocks)
{
	struct nvl_target *target = target_of(bdev);

	if (pthread_mutex_trylock(&target->control))
		return false;
	pthread_mutex_lock(&target->lock);
	nvl_target_resize_bdev(target, bdev, blocks);
	nvl_target_end(target);
	return true;
}

int nvl_target_create_rbd(struct nvl_target *target, struct nvl_rbd_opts *opts, struct nvl_error *err)
{
	struct nvl_bdev *bdev;

	opts->cluster = *opts->cluster_name ? nvl_target_find_cluster(target, opts->cluster_name, err) : NULL;
	if (*opts->cluster_name && !opts->cluster)
		return -ENODEV;
	for (unsigned number = 0; !*opts->disk.name; number++) {
		snprintf(opts->disk.name, sizeof(opts->disk.name), "Ceph%u", number);
		if (nvl_target_find_bdev(target, opts->disk.name, NULL))
			*opts->disk.name = '\0';
	}
	opts->disk.whole = opts;
	opts->follow_size = follow_size;
	opts->cut_off = cut_off;
	opts->drop_hosts = drop_hosts;
	return nvl_target_create_bdev(target, &nvl_rbd_driver, &opts->disk, &bdev, err);
}

int nvl_target_grow_rbd(struct nvl_target *target, struct nvl_bdev *bdev, uint64_t bytes,
			struct nvl_error *err)
{
	if (bdev->read_only)
		return nvl_fail(err, EROFS, "bdev '%s' is read-only; use 'rbd resize'", bdev->opts.name);

	int rc = target->is_rehearsal ? 0 : nvl_unlocked(target, nvl_rbd_grow(bdev, bytes, err));

	return rc ?: nvl_target_resize_bdev(target, bdev, bytes / bdev->block_size);
}
