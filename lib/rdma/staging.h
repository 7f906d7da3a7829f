/* The only memory that a remote target can reach through one of the initiator's connections.
 *
 * A memory key opens a whole region, to every connection in its protection domain, and the buffers of all
 * disks lie side by side. So each connection has a domain and regions of its own, and a command's data is
 * copied to or from a buffer there. Those buffers hold nothing that their target has not already been sent.
 */
#pragma once

#include "rdma/domain.h"

#define NVL_STAGE_SHIFT_MIN 12
#define NVL_STAGE_SHIFT_MAX 18

struct nvl_rdma_stage {
	uint8_t *data;
	uint32_t local_key, remote_key;
	uint8_t size_class;
	struct nvl_rdma_stage *next_free;
};

/* It belongs to one thread at a time. */
struct nvl_rdma_staging {
	struct ibv_pd *pd;
	const char *device;
	struct nvl_rdma_stage *free[NVL_STAGE_SHIFT_MAX - NVL_STAGE_SHIFT_MIN + 1];
	struct nvl_rdma_chunk *chunks;
};

/* These two may block. Close it after its queue pair has been destroyed; that also frees the buffers that are
 * still taken. Closing is harmless if it is zeroed, or if opening has failed. */
int nvl_rdma_staging_open(struct nvl_rdma_staging *staging, const struct nvl_rdma_domain *domain,
			  struct nvl_error *err);
void nvl_rdma_staging_close(struct nvl_rdma_staging *staging);

/* Returns a buffer for 1 to 1 << NVL_STAGE_SHIFT_MAX bytes, or NULL if no more memory can be registered. */
struct nvl_rdma_stage *nvl_rdma_stage_take(struct nvl_rdma_staging *staging, uint32_t len,
					   struct nvl_error *err);

static inline void nvl_rdma_stage_give_back(struct nvl_rdma_staging *staging, struct nvl_rdma_stage *stage)
{
	stage->next_free = staging->free[stage->size_class];
	staging->free[stage->size_class] = stage;
}
