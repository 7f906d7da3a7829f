/* The connections that have not finished their Connect and authentication, by peer address. When there is no
 * room for a newcomer, one of these gives way. The nvmf lock guards all of it. */
#pragma once

#include "util/index.h"
#include "util/list.h"

/* A connection's. A zeroed one is in no lobby. */
struct nvl_pending_conn {
	struct nvl_list link;
	struct nvl_pending_peer *peer;
	uint64_t arrival;
};

struct nvl_pending_set {
	struct nvl_list peers;
	struct nvl_index peers_by_address;
	uint64_t arrivals;
};

void nvl_pending_init(struct nvl_pending_set *pending);

/* Without memory the connection gets no seat, and only its timeout can end it. */
void nvl_pending_add(struct nvl_pending_set *pending, struct nvl_pending_conn *entry, const char *address);

/* Does nothing to a seat that is in no lobby. */
void nvl_pending_remove(struct nvl_pending_set *pending, struct nvl_pending_conn *entry);

/* The oldest seat of the peers that have most, or NULL. The newcomer counts for its own address. */
struct nvl_pending_conn *nvl_pending_choose_victim(struct nvl_pending_set *pending, const char *newcomer);
