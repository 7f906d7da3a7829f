/* Ceph images as disks. See docs/ceph.md. Without librbd's headers only settings.c is built. */
#pragma once

#include "bdev/bdev.h"

/* How long a call waits for Ceph. I/O has no such limit: a write that timed out could still land. */
#define NVL_RBD_PATIENCE (10 * SEC)
#define NVL_RBD_CLUSTERS_MAX 256U
#define NVL_RBD_NAME_SIZE 256

/* How to reach a cluster. */
struct nvl_rbd_access {
	char user_id[NVL_RBD_NAME_SIZE];
	char config[4 * KIB]; /* a map */
	char config_file[PATH_MAX], key_file[PATH_MAX];
	char core_mask[256];
	char secret[128]; /* the `key` that `config` had; it is neither shown nor saved */
	bool reads_no_file;
};

struct nvl_rbd_cluster_opts {
	char name[NVL_RBD_NAME_SIZE];
	struct nvl_rbd_access access;
};

struct nvl_rbd_cluster {
	struct nvl_rbd_cluster_opts opts;
	struct nvl_list link;
	unsigned references;
	pthread_mutex_t lock;
	struct nvl_rbd_connection *connection; /* the one that new users get, or NULL */
};

struct nvl_rbd_opts {
	struct nvl_bdev_opts disk; /* its `whole` points here */
	char pool_name[NVL_RBD_NAME_SIZE], rbd_name[NVL_RBD_NAME_SIZE], cluster_name[NVL_RBD_NAME_SIZE];
	struct nvl_rbd_access access;	 /* for a connection of its own */
	struct nvl_rbd_cluster *cluster; /* or else the one that `cluster_name` names */
	/* Gives the disk a new size, on a thread of the disk's. After false it comes again. */
	bool (*follow_size)(struct nvl_bdev *bdev, uint64_t blocks);
	/* On such a thread too; see nvmf/outage.h. */
	bool (*cut_off)(struct nvl_bdev *bdev, bool is_cut_off);
	bool (*drop_hosts)(struct nvl_bdev *bdev);
};

extern const struct nvl_param nvl_rbd_params[], nvl_rbd_cluster_params[];
extern const struct nvl_bdev_driver nvl_rbd_driver;

static inline const struct nvl_rbd_opts *nvl_rbd_opts_of(const struct nvl_bdev *bdev)
{
	return bdev->driver->params == nvl_rbd_params ? bdev->opts.whole : NULL;
}

/* Refuses what would be unsafe, and moves a key from `config` to `secret`. */
int nvl_rbd_check_access(struct nvl_rbd_access *access, struct nvl_error *err);

/* Options of Ceph's that must have one value. The table ends with a row that has no name. */
extern const struct nvl_rbd_guard {
	const char *name, *value, *danger;
} nvl_rbd_guards[];

/* The row that this setting goes against, or NULL. */
const struct nvl_rbd_guard *nvl_rbd_find_danger(const char *name, const char *value);

/* These block for NVL_RBD_PATIENCE at most, and then fail with ETIMEDOUT. */
int nvl_rbd_cluster_connect(struct nvl_rbd_cluster *cluster, struct nvl_error *err);
void nvl_rbd_cluster_close(struct nvl_rbd_cluster *cluster);
int nvl_rbd_grow(struct nvl_bdev *bdev, uint64_t bytes, struct nvl_error *err);

/* Not yet connected. NULL without memory. */
struct nvl_rbd_cluster *nvl_rbd_cluster_new(const char *name, const struct nvl_rbd_access *access);
