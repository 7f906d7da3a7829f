/* The host's side of an RDMA queue pair: commands and responses. Private to lib/nvme.
 *
 * A thread that waits for a synchronous command polls the queue itself, which is called pumping. The admin
 * queue is always pumped. An I/O queue is pumped until nvl_rdma_queue_enter hands it to its reactor. */
#pragma once

#include "nvme/transport.h"
#include "rdma/cq.h"
#include "rdma/staging.h"

struct nvl_rdma_command;
struct nvl_rdma_receive;

struct nvl_rdma_queue {
	struct nvl_nvme_queue base;
	bool is_open, on_reactor;
	bool sends_inline;
	uint32_t capsule_data;

	struct ibv_qp *qp;
	struct nvl_rdma_command *commands; /* by ID */
	struct nvl_rdma_receive *receives;
	struct ibv_send_wr *first_unposted, *last_unposted;
	struct ibv_recv_wr *to_repost;
	unsigned to_repost_count;
	struct nvl_list sending;  /* commands, in the order of their sends */
	struct nvl_list finished; /* commands that `reap` has yet to return */
	uint64_t sends, send_posts, receive_posts;
	struct nvl_task poster;
	struct nvl_rdma_staging staging;

	struct nvl_rdma_domain *domain; /* only for the device's name and limits */
	struct rdma_cm_id *id;
	struct ibv_mr *mr; /* of `commands` and `receives`; the target has no access to it */
	struct nvl_rdma_cq cq;
};

static inline struct nvl_rdma_queue *nvl_rdma_queue_of(struct nvl_nvme_queue *base)
{
	return nvl_container_of(base, struct nvl_rdma_queue, base);
}

/* Creates the queue pair for `id`, whose route must be resolved, and posts its receives. It blocks. */
int nvl_rdma_queue_build(struct nvl_rdma_queue *queue, struct nvl_error *err);
/* Frees everything that nvl_rdma_queue_build made, also after that has failed. Afterwards the target cannot
 * reach our memory. It blocks. */
void nvl_rdma_queue_destroy(struct nvl_rdma_queue *queue);

/* Posts and polls once, for a queue that no reactor polls. */
void nvl_rdma_queue_pump(struct nvl_rdma_queue *queue);

/* See struct nvl_nvme_transport. */
void nvl_rdma_queue_enter(struct nvl_nvme_queue *base);
void nvl_rdma_queue_leave(struct nvl_nvme_queue *base);
void nvl_rdma_queue_submit(struct nvl_nvme_queue *base, const struct nvl_sqe *sqe, void *data, uint32_t len);
void nvl_rdma_queue_ring(struct nvl_nvme_queue *base);
unsigned nvl_rdma_queue_reap(struct nvl_nvme_queue *base, struct nvl_cqe *cqes, unsigned room);
