/* A completion queue that a reactor polls, and that wakes it from sleep. */
#pragma once

#include "rdma/domain.h"
#include "reactor/reactor.h"

#define NVL_RDMA_POLL_MAX 64

struct nvl_rdma_cq {
	struct ibv_cq *cq;
	struct ibv_comp_channel *channel;
	/* Gets each batch. It must not poll or detach this queue. */
	void (*handle)(struct nvl_rdma_cq *cq, const struct ibv_wc *done, unsigned count);
	struct nvl_reactor *reactor;
	struct nvl_source source;
	struct nvl_msg wakeup;
	bool armed, watched, wakeup_posted;
	unsigned found;					  /* in `done`, by the last look before a sleep */
	uint64_t polls, idle_polls, completions, armings; /* any thread may read these */
	struct ibv_wc done[NVL_RDMA_POLL_MAX];
};

/* On a thread that may block. Its queue pairs must be gone before it is destroyed, and if it was attached,
 * its reactor must have begun another turn since it was detached. */
int nvl_rdma_cq_create(struct nvl_rdma_cq *cq, const struct nvl_rdma_domain *domain, unsigned entries,
		       unsigned vector, struct nvl_error *err);
void nvl_rdma_cq_destroy(struct nvl_rdma_cq *cq);

/* On the reactor, but not from a source's poll. Set `handle` first. */
void nvl_rdma_cq_attach(struct nvl_rdma_cq *cq, struct nvl_reactor *reactor);
void nvl_rdma_cq_detach(struct nvl_rdma_cq *cq);

/* Handles one batch, and returns its size. */
unsigned nvl_rdma_cq_poll(struct nvl_rdma_cq *cq);

/* Handles all that the queue held at the call. */
void nvl_rdma_cq_drain(struct nvl_rdma_cq *cq);

/* For a thread that waits by itself. If the first returns true, `channel->fd` becomes readable with the next
 * completion; otherwise there is one already. Call the second after such a wait. */
bool nvl_rdma_cq_begin_wait(struct nvl_rdma_cq *cq);
void nvl_rdma_cq_end_wait(struct nvl_rdma_cq *cq);
