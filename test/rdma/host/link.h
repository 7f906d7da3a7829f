/* One queue of a raw NVMe/RDMA host. It shares only wire structs with the product, and exits at any surprise.
 */
#pragma once

#include "spec/rdma.h"

#include <rdma/rdma_cma.h>

enum {
	QUEUE_SIZE = 32,
	SLOTS = 8 * QUEUE_SIZE, /* room to break the rules */
	TRANSFER_MAX = 128 * 1024,
	DATA_SIZE = QUEUE_SIZE * TRANSFER_MAX,
	LINK_ENDED = -1,
};

/* The ID of a work request that is not a receive. */
#define NO_RECEIVE UINT64_MAX

struct capsule {
	struct nvl_sqe sqe;
	uint8_t data[32 * 1024];
};

struct link_memory {
	struct capsule capsule[QUEUE_SIZE];
	struct nvl_cqe response[SLOTS];
	uint8_t data[DATA_SIZE];
};

/* What the connection manager's request says. */
struct offer {
	struct nvl_rdma_request request;
	uint8_t length, responder_resources;
};

struct link {
	struct rdma_event_channel *events;
	struct rdma_cm_id *id;
	struct ibv_comp_channel *completions;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	struct link_memory *memory;
	struct nvl_rdma_accept accepted;
	struct nvl_cqe last;  /* response */
	uint32_t invalidated; /* the key that came with it, or 0 */
	bool posts_no_receives;
};

struct destination {
	const char *address, *port, *nqn;
};

extern struct destination destination;

#define CHECK(condition, ...) ((condition) ? (void)0 : give_up(__VA_ARGS__))
__attribute__((noreturn, format(printf, 1, 2))) void give_up(const char *format, ...);

struct offer good_offer(uint16_t qid, uint16_t cntlid);

/* Returns 0, or the status that the target rejected it with. Close it either way.
 * With no `receives` it can take one response. */
unsigned link_open(struct link *link, const struct offer *offer, unsigned receives);
void link_close(struct link *link);

/* Sends the first bytes of a capsule. */
void link_send(struct link *link, unsigned slot, size_t length);

/* Returns the next response's status, or LINK_ENDED. */
int link_receive(struct link *link);

/* Waits until the target disconnects. */
void link_await_end(struct link *link);

/* A descriptor of `length` bytes at `offset` in the link's data. */
struct nvl_keyed_sgl link_keyed(const struct link *link, size_t offset, size_t length);

/* A key to all of the link's data that, unlike its own, can be invalidated. */
struct ibv_mw *link_bind_window(struct link *link, uint32_t *key);
