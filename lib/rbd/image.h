/* An open image. Its calls block, so they belong in errands. */
#pragma once

#include "rbd/cluster.h"

/* An image's name can pass to another one; these cannot. */
struct nvl_rbd_identity {
	char fsid[40], image_id[64];
	int64_t pool_id;
};

/* What to open: by its names at first, and by its identity once that is known. */
struct nvl_rbd_place {
	struct nvl_rbd_cluster *cluster;
	char pool_name[NVL_RBD_NAME_SIZE], rbd_name[NVL_RBD_NAME_SIZE];
	struct nvl_rbd_identity identity;
	bool read_only;
};

struct nvl_rbd_image {
	struct nvl_rbd_place place;
	struct nvl_rbd_connection *connection;
	rados_ioctx_t pool, data_pool;
	rbd_image_t handle;
	uint64_t size, features; /* as at the opening */
	uint64_t object_size, stripe_unit, stripe_count;
	char object_prefix[128];
};

/* Takes a reference to the cluster, which nvl_rbd_image_close gives back, after a failure too. */
void nvl_rbd_image_init(struct nvl_rbd_image *image, const struct nvl_rbd_place *place);
/* Refuses an image that several gateways could not safely use. */
int nvl_rbd_image_open(struct nvl_rbd_image *image, struct nvl_error *err);
/* Waits for its I/O, and closes only the handle. */
void nvl_rbd_image_end_io(struct nvl_rbd_image *image);
void nvl_rbd_image_close(struct nvl_rbd_image *image);

/* The error for a call that Ceph failed with `rc`. */
int nvl_rbd_image_fail(struct nvl_rbd_image *image, const char *verb, int rc, struct nvl_error *err);

/* Runs an errand of its own, for a caller that holds the cluster. */
int nvl_rbd_image_grow(const struct nvl_rbd_place *place, uint64_t bytes, struct nvl_error *err);
