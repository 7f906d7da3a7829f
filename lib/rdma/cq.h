/* A completion queue that a reactor polls, and that wakes it from sleep. */
#pragma once

#include "rdma/domain.h"
#include "reactor/reactor.h"

#define NVL_RDMA_POLL_MAX 64

struct nvl_rdma_cq {
	struct ibv_cq *cq;
	struct ibv_comp_channel *channel;
	/* Called with each batch of completions. It must not poll or detach this queue. */
	void (*handle)(struct nvl_rdma_cq *cq, const struct ibv_wc *done, unsigned count);
	struct nvl_reactor *reactor;
	struct nvl_source source;
	struct nvl_msg wakeup;
	bool armed, watched, wakeup_posted;
	unsigned found; /* completions in `done` from the poll before a sleep */
	uint64_t polls, idle_polls, completions, armings; /* any thread may read these */
	struct ibv_wc done[NVL_RDMA_POLL_MAX];
};

/* These two may block. Destroy a completion queue only after its queue pairs. If it was attached to a
 * reactor, that reactor must also have begun another turn since the detach. */
int nvl_rdma_cq_create(struct nvl_rdma_cq *cq, const struct nvl_rdma_domain *domain, unsigned entries,
		       unsigned vector, struct nvl_error *err);
void nvl_rdma_cq_destroy(struct nvl_rdma_cq *cq);

/* Call these on the reactor, but not from a source's `poll`. Set `handle` first. */
void nvl_rdma_cq_attach(struct nvl_rdma_cq *cq, struct nvl_reactor *reactor);
void nvl_rdma_cq_detach(struct nvl_rdma_cq *cq);

/* Handles one batch, and returns its size. */
unsigned nvl_rdma_cq_poll(struct nvl_rdma_cq *cq);

/* Handles all that the queue held at the call. */
void nvl_rdma_cq_drain(struct nvl_rdma_cq *cq);

/* For a thread that waits for the queue itself. If nvl_rdma_cq_begin_wait returns true, `channel->fd` becomes
 * readable at the next completion. If it returns false, a completion is already there. Call
 * nvl_rdma_cq_end_wait after the wait. */
bool nvl_rdma_cq_begin_wait(struct nvl_rdma_cq *cq);
void nvl_rdma_cq_end_wait(struct nvl_rdma_cq *cq);
