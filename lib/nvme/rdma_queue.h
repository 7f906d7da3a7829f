/* The host's side of an RDMA queue pair: commands and responses. Private to lib/nvme.
 *
 * The admin queue, and an I/O queue until it is entered, is pumped by whoever waits for it. After that its
 * reactor polls it. */
#pragma once

#include "nvme/transport.h"
#include "rdma/cq.h"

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
	struct nvl_list finished; /* those that `reap` has yet to give */
	uint64_t sends, send_posts, receive_posts;
	struct nvl_task poster;
	struct nvl_rdma_keys keys;

	struct rdma_cm_id *id;
	struct ibv_mr *mr; /* of `commands` and `receives`; the target has no access to it */
	struct nvl_rdma_cq cq;
};

static inline struct nvl_rdma_queue *nvl_rdma_queue_of(struct nvl_nvme_queue *base)
{
	return nvl_container_of(base, struct nvl_rdma_queue, base);
}

/* These two block. The first makes the queue pair of `id`, which has a route, and posts its receives. The
 * second frees all that the first has made, even if that failed; after it the target cannot reach our memory.
 */
int nvl_rdma_queue_build(struct nvl_rdma_queue *queue, struct nvl_error *err);
void nvl_rdma_queue_destroy(struct nvl_rdma_queue *queue);

/* For a queue that no reactor polls. */
void nvl_rdma_queue_pump(struct nvl_rdma_queue *queue);

/* See struct nvl_nvme_transport. */
void nvl_rdma_queue_enter(struct nvl_nvme_queue *base);
void nvl_rdma_queue_leave(struct nvl_nvme_queue *base);
void nvl_rdma_queue_submit(struct nvl_nvme_queue *base, const struct nvl_sqe *sqe, void *data, uint32_t len);
void nvl_rdma_queue_ring(struct nvl_nvme_queue *base);
unsigned nvl_rdma_queue_reap(struct nvl_nvme_queue *base, struct nvl_cqe *cqes, unsigned room);
