/* Connections to a cluster. All of these block, so they belong in errands. */
#pragma once

#include "rbd/librbd.h"
#include "rbd/rbd.h"

struct nvl_rbd_connection {
	rados_t rados;
	unsigned references;
	bool is_fenced; /* for good: its cluster's next user makes a new one */
};

static inline struct nvl_rbd_cluster *nvl_rbd_cluster_hold(struct nvl_rbd_cluster *cluster)
{
	nvl_atomic_add(cluster->references, 1);
	return cluster;
}

static inline const char *nvl_rbd_user_of(const struct nvl_rbd_cluster *cluster)
{
	return *cluster->opts.access.user_id ? cluster->opts.access.user_id : "admin";
}

/* This one does not block. */
static inline bool nvl_rbd_cluster_is_connected(const struct nvl_rbd_cluster *cluster)
{
	return nvl_load(cluster->connection);
}

void nvl_rbd_cluster_drop(struct nvl_rbd_cluster *cluster);

/* Also moves the calling thread to the cluster's cores. */
int nvl_rbd_connection_get(struct nvl_rbd_cluster *cluster, struct nvl_rbd_connection **out,
			   struct nvl_error *err);
void nvl_rbd_connection_drop(struct nvl_rbd_connection *connection);

/* The error for an errand that was left behind while it connected. */
int nvl_rbd_fail_unreachable(struct nvl_error *err);
