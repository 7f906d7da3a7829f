/* Clusters and their connections. Both are reference-counted, and any number of threads may share them.
 *
 * A cluster holds a reference to its current connection. An image holds one to its cluster, and one to the
 * connection that it was opened on. */
#pragma once

#include "rbd/librbd.h"
#include "rbd/rbd.h"
#include "util/assert.h"

struct nvl_rbd_connection {
	rados_t rados;
	unsigned references;
	bool is_fenced; /* never cleared; the cluster's next user makes a new connection */
};

/* The caller must already have a reference, or know that another one stays until this returns. */
static inline struct nvl_rbd_cluster *nvl_rbd_cluster_get(struct nvl_rbd_cluster *cluster)
{
	nvl_assert(nvl_load(cluster->references) > 0);
	nvl_atomic_add(cluster->references, 1);
	return cluster;
}

static inline const char *nvl_rbd_user_of(const struct nvl_rbd_cluster *cluster)
{
	return *cluster->opts.access.user_id ? cluster->opts.access.user_id : "admin";
}

static inline bool nvl_rbd_cluster_is_connected(const struct nvl_rbd_cluster *cluster)
{
	return nvl_load(cluster->connection);
}

/* Sets the error for a call that timed out while it was connecting. */
int nvl_rbd_fail_unreachable(struct nvl_error *err);

/* The functions below block without a limit, so they belong in timed calls. */

void nvl_rbd_cluster_put(struct nvl_rbd_cluster *cluster);

/* Takes a reference to the cluster's connection, and connects first if necessary. It also moves the calling
 * thread to the cluster's CPUs, so that Ceph's new threads inherit those. */
int nvl_rbd_connection_get(struct nvl_rbd_cluster *cluster, struct nvl_rbd_connection **out,
			   struct nvl_error *err);
void nvl_rbd_connection_put(struct nvl_rbd_connection *connection);
