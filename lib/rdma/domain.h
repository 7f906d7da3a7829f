/* An RDMA device's protection domain, and the memory keys of DMA memory in that domain.
 *
 * A block from nvl_dma_alloc is registered when it is first used, and stays registered until it is freed.
 * Only the target uses these keys, and they allow no remote access. For the initiator, see staging.h. */
#pragma once

#include "util/error.h"
#include "util/list.h"

#include <rdma/rdma_cma.h>

struct nvl_rdma_domain {
	struct ibv_context *verbs;
	struct ibv_pd *pd;
	struct ibv_device_attr limits;
	char name[IBV_SYSFS_NAME_MAX];

	struct nvl_list link, regions;
	unsigned users, regions_leaving;
	bool is_private;
};

/* Fails, and names the remedy, if this process can use no RDMA device. This function and the next four may
 * block. */
int nvl_rdma_check_devices(struct nvl_error *err);

/* The caller must hold a connection manager ID on the device from before the get until after the put.
 * Otherwise librdmacm may close a removed device at any time, from any thread. */
int nvl_rdma_domain_get(struct ibv_context *verbs, struct nvl_rdma_domain **out, struct nvl_error *err);
/* Makes a new domain, which no other caller gets. */
int nvl_rdma_domain_get_private(struct ibv_context *verbs, struct nvl_rdma_domain **out,
				struct nvl_error *err);
void nvl_rdma_domain_put(struct nvl_rdma_domain *domain);

static inline bool nvl_rdma_is_iwarp(const struct nvl_rdma_domain *domain)
{
	return domain->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
}

/* Closes removed devices that nvlane no longer uses. The kernel may be waiting for that to finish the
 * removal. */
void nvl_rdma_forget_removed_devices(void);
/* Does the same, and has a thread do it from then on. It is for a user that keeps no connection manager ID on
 * each device, and so does not hear of every removal. */
void nvl_rdma_watch_idle_devices(void);

/* These two are private to lib/rdma. */
void nvl_rdma_release_fds(int cmd_fd, int async_fd);
bool nvl_rdma_has_domain_on(int cmd_fd);

/* Says "cannot WHAT on DEVICE: reason", and for a lack of memory what to do about the locked-memory limit. */
int nvl_rdma_fail(struct nvl_error *err, int error, const char *what, const char *device);

struct nvl_rdma_key {
	uintptr_t start;
	size_t size;
	uint32_t local;
};

/* One thread's cache of memory keys. Zero it and set `domain` before use. */
struct nvl_rdma_keys {
	struct nvl_rdma_key last;
	unsigned generation, count, room;
	struct nvl_rdma_key *known; /* by address */
	struct nvl_rdma_domain *domain;
};

void nvl_rdma_keys_free(struct nvl_rdma_keys *keys);

/* Incremented whenever a region is deregistered, which invalidates every thread's cache. */
extern unsigned nvl_rdma_generation;

bool nvl_rdma_look_up_key(struct nvl_rdma_keys *keys, const void *data, size_t len, struct nvl_error *err);

static inline bool nvl_rdma_key_covers(const struct nvl_rdma_key *key, const void *data, size_t len)
{
	return (uintptr_t)data - key->start < key->size && len <= key->size - ((uintptr_t)data - key->start);
}

/* Returns the key for a buffer, valid until the next call. Returns NULL if the buffer is not within one
 * block, or cannot be registered. */
static inline const struct nvl_rdma_key *nvl_rdma_key_of(struct nvl_rdma_keys *keys, const void *data,
							 size_t len, struct nvl_error *err)
{
	if (likely(nvl_rdma_key_covers(&keys->last, data, len) &&
		   keys->generation == nvl_load(nvl_rdma_generation)))
		return &keys->last;
	return nvl_rdma_look_up_key(keys, data, len, err) ? &keys->last : NULL;
}
