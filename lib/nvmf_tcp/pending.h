/* A set of connections that are still being set up, grouped by peer address. When there is no room for a new
 * connection, one of these is evicted.
 *
 * The transport has a set for connections that have not finished Connect and authentication, which the nvmf
 * lock guards. The handshaker has a set for TLS handshakes, which its own lock guards. */
#pragma once

#include "util/index.h"
#include "util/list.h"

/* A connection's entry in a set. A zeroed entry is in no set. */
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

/* If there is no memory, the connection is left out of the set, and only its timeout can end it. */
void nvl_pending_add(struct nvl_pending_set *pending, struct nvl_pending_conn *entry, const char *address);

/* Does nothing to an entry that is in no set. */
void nvl_pending_remove(struct nvl_pending_set *pending, struct nvl_pending_conn *entry);

/* Returns the oldest connection of the peers that have the most pending connections, or NULL if the set is
 * empty. The new connection counts towards its own address, `newcomer`, so that a peer that floods the target
 * evicts its own connections. */
struct nvl_pending_conn *nvl_pending_choose_victim(struct nvl_pending_set *pending, const char *newcomer);
