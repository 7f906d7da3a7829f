/* Ceph images as disks. See docs/ceph.md. Without librbd's headers only settings.c is built.
 *
 * Different disks may be opened and closed on different threads at once, even if they share a cluster. The
 * caller must keep `nvl_rbd_opts.cluster` open until the disk's open has returned. */
#pragma once

#include "bdev/bdev.h"

/* A call waits this long for Ceph. I/O has no timeout, because a write that timed out could still land. */
#define NVL_RBD_PATIENCE (10 * SEC)
#define NVL_RBD_CLUSTERS_MAX 256U
#define NVL_RBD_NAME_SIZE 256

/* How to reach a cluster. */
struct nvl_rbd_access {
	char user_id[NVL_RBD_NAME_SIZE];
	char config[4 * KIB]; /* Ceph's options, in the form that nvl_map_take reads */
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
	pthread_mutex_t lock;		       /* guards the fields below, and is held while connecting */
	struct nvl_rbd_connection *connection; /* the one that new users get, or NULL */
	struct {
		uint64_t began_at;
		int result;
		struct nvl_error err;
	} attempt; /* the latest attempt to connect */
};

struct nvl_rbd_opts {
	struct nvl_bdev_opts disk; /* its `whole` points here */
	char pool_name[NVL_RBD_NAME_SIZE], rbd_name[NVL_RBD_NAME_SIZE], cluster_name[NVL_RBD_NAME_SIZE];
	struct nvl_rbd_access access;	 /* for a connection of its own */
	struct nvl_rbd_cluster *cluster; /* or else the one that `cluster_name` names */
	/* After an upgrade; see struct nvl_rbd_image_spec. */
	bool has_old_hosts, has_heard_hosts;
	/* The disk's own threads make these three calls. The first gives the disk a new size. It returns
	 * false if that is not possible at the moment, and is then called again later. */
	bool (*follow_size)(struct nvl_bdev *bdev, uint64_t blocks);
	/* nvmf/outage.h describes the other two. */
	bool (*set_unavailable)(struct nvl_bdev *bdev, bool is_unavailable);
	bool (*drop_hosts)(struct nvl_bdev *bdev);
};

extern const struct nvl_param nvl_rbd_params[], nvl_rbd_cluster_params[];
extern const struct nvl_bdev_driver nvl_rbd_driver;

static inline const struct nvl_rbd_opts *nvl_rbd_opts_of(const struct nvl_bdev *bdev)
{
	return bdev->driver->params == nvl_rbd_params ? bdev->opts.whole : NULL;
}

/* Refuses unsafe settings, and moves a key from `config` to `secret`. */
int nvl_rbd_check_access(struct nvl_rbd_access *access, struct nvl_error *err);

/* These options of Ceph's are forced to one value. The table ends with a row that has no name. */
extern const struct nvl_rbd_guard {
	const char *name, *value, *danger;
} nvl_rbd_guards[];

/* Returns the row that forbids this setting, or NULL. */
const struct nvl_rbd_guard *nvl_rbd_find_danger(const char *name, const char *value);

/* These block for NVL_RBD_PATIENCE at most, and then fail with ETIMEDOUT. */
int nvl_rbd_cluster_connect(struct nvl_rbd_cluster *cluster, struct nvl_error *err);
int nvl_rbd_grow(struct nvl_bdev *bdev, uint64_t bytes, struct nvl_error *err);

/* Returns a cluster that is not yet connected, or NULL if there is no memory. */
struct nvl_rbd_cluster *nvl_rbd_cluster_new(const char *name, const struct nvl_rbd_access *access);

/* Gives up the caller's reference. The last reference shuts the connection down, and waits for that for
 * NVL_RBD_PATIENCE at most. */
void nvl_rbd_cluster_close(struct nvl_rbd_cluster *cluster);

/* These two are for stopping the target. They affect the whole process, and must not be nested.
 *
 * Between them, closing a disk or a cluster does not wait for Ceph, so all of them close in parallel. The
 * second call waits for them together, for NVL_RBD_PATIENCE at most. If Ceph's threads are still running when
 * the process exits after that, the exit handlers that were registered before that call are skipped. */
void nvl_rbd_begin_closing(void);
void nvl_rbd_finish_closing(void);
