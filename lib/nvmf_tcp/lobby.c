#include "nvmf_tcp/lobby.h"

#include "sock/address.h"
#include "util/text.h"

#include <stdlib.h>

/* It exists while it has a seat. */
struct nvl_lobby_peer {
	struct nvl_list link, seats; /* the oldest seat is first */
	unsigned seat_count;
	struct nvl_index_link by_address;
	char address[NVL_HOST_TEXT_SIZE];
};

void nvl_lobby_init(struct nvl_lobby *lobby)
{
	*lobby = (struct nvl_lobby){ 0 };
	nvl_list_init(&lobby->peers);
}

static struct nvl_lobby_peer *find_peer(const struct nvl_lobby *lobby, const char *address)
{
	uint32_t hash = nvl_text_hash(address);

	nvl_index_for_each(peer, &lobby->peers_by_address, hash, struct nvl_lobby_peer, by_address)
		if (!strcmp(peer->address, address))
			return peer;
	return NULL;
}

static struct nvl_lobby_peer *add_peer(struct nvl_lobby *lobby, const char *address)
{
	struct nvl_lobby_peer *peer = calloc(1, sizeof(*peer));

	if (!peer)
		return NULL;
	NVL_TEXT_COPY(peer->address, address);
	nvl_list_init(&peer->seats);
	nvl_list_append(&lobby->peers, &peer->link);
	nvl_index_add(&lobby->peers_by_address, &peer->by_address, nvl_text_hash(address));
	return peer;
}

void nvl_lobby_enter(struct nvl_lobby *lobby, struct nvl_lobby_seat *seat, const char *address)
{
	seat->peer = find_peer(lobby, address);
	if (!seat->peer)
		seat->peer = add_peer(lobby, address);
	if (!seat->peer)
		return;
	seat->arrival = ++lobby->arrivals;
	nvl_list_append(&seat->peer->seats, &seat->link);
	seat->peer->seat_count++;
}

void nvl_lobby_leave(struct nvl_lobby *lobby, struct nvl_lobby_seat *seat)
{
	struct nvl_lobby_peer *peer = seat->peer;

	if (!peer)
		return;
	seat->peer = NULL;
	nvl_list_remove(&seat->link);
	if (--peer->seat_count)
		return;
	nvl_list_remove(&peer->link);
	nvl_index_remove(&lobby->peers_by_address, &peer->by_address);
	free(peer);
}

struct nvl_lobby_seat *nvl_lobby_choose(struct nvl_lobby *lobby, const char *newcomer)
{
	const struct nvl_lobby_peer *own = find_peer(lobby, newcomer);
	struct nvl_lobby_seat *chosen = NULL;
	unsigned most = 0;

	nvl_list_for_each(peer, &lobby->peers, struct nvl_lobby_peer, link) {
		struct nvl_lobby_seat *oldest =
			nvl_container_of(peer->seats.next, struct nvl_lobby_seat, link);
		unsigned count = peer->seat_count + (peer == own);

		if (!chosen || count > most || (count == most && oldest->arrival < chosen->arrival)) {
			chosen = oldest;
			most = count;
		}
	}
	return chosen;
}
