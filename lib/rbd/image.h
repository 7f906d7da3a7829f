/* An open image. Opening and closing block without a limit, so they belong in timed calls. */
#pragma once

#include "rbd/cluster.h"

/* These IDs identify an image for good, whereas its name can be given to another image. */
struct nvl_rbd_identity {
	char fsid[40], image_id[64];
	int64_t pool_id;
};

/* Says which image to open. The names are used the first time, and the identity once it is known. */
struct nvl_rbd_image_spec {
	struct nvl_rbd_cluster *cluster;
	char pool_name[NVL_RBD_NAME_SIZE], rbd_name[NVL_RBD_NAME_SIZE];
	struct nvl_rbd_identity identity;
	bool read_only;
	/* Hosts have stayed connected while this gateway was off the member list, as in an upgrade. With the
	 * second, some of them may have written through another gateway even if there is none now. */
	bool has_old_hosts, has_heard_hosts;
};

struct nvl_rbd_image {
	struct nvl_rbd_image_spec spec;
	struct nvl_rbd_connection *connection;
	rados_ioctx_t pool, data_pool;
	rbd_image_t handle;
	bool misses_changes;	 /* the handle is not notified of them */
	uint64_t size, features; /* as they were when the image was opened */
	uint64_t object_size, stripe_unit, stripe_count;
	char object_prefix[128];
};

/* Takes a reference to the cluster. Call nvl_rbd_image_close to give it back, even if opening fails. */
void nvl_rbd_image_init(struct nvl_rbd_image *image, const struct nvl_rbd_image_spec *spec);

/* Refuses an image that several gateways could not safely use. */
int nvl_rbd_image_open(struct nvl_rbd_image *image, struct nvl_error *err);

/* Waits for the image's I/O, and closes its handle. The pool and the connection stay usable. */
void nvl_rbd_image_close_handle(struct nvl_rbd_image *image);
void nvl_rbd_image_close(struct nvl_rbd_image *image);

/* Sets the error for a call to Ceph that has failed with `rc`. If the cause is the blocklist, this also marks
 * the connection as fenced. */
int nvl_rbd_image_fail(struct nvl_rbd_image *image, const char *verb, int rc, struct nvl_error *err);

/* Opens, resizes and closes the image in one timed call. The caller must have a reference to the cluster. */
int nvl_rbd_image_grow(const struct nvl_rbd_image_spec *spec, uint64_t bytes, struct nvl_error *err);
