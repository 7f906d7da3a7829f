/* The connections that have not finished their Connect and authentication, by peer address. When there is no
 * room for a newcomer, one of these gives way. The nvmf lock guards all of it. */
#pragma once

#include "util/index.h"
#include "util/list.h"

/* A connection's. A zeroed one is in no lobby. */
struct nvl_lobby_seat {
	struct nvl_list link;
	struct nvl_lobby_peer *peer;
	uint64_t arrival;
};

struct nvl_lobby {
	struct nvl_list peers;
	struct nvl_index peers_by_address;
	uint64_t arrivals;
};

void nvl_lobby_init(struct nvl_lobby *lobby);

/* Without memory the connection gets no seat, and only its timeout can end it. */
void nvl_lobby_enter(struct nvl_lobby *lobby, struct nvl_lobby_seat *seat, const char *address);

/* Does nothing to a seat that is in no lobby. */
void nvl_lobby_leave(struct nvl_lobby *lobby, struct nvl_lobby_seat *seat);

/* The oldest seat of the peers that have most, or NULL. The newcomer counts for its own address. */
struct nvl_lobby_seat *nvl_lobby_choose(struct nvl_lobby *lobby, const char *newcomer);
