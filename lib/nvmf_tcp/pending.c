#include "nvmf_tcp/pending.h"

#include "sock/address.h"
#include "util/text.h"

#include <stdlib.h>

/* One peer address. It exists while it has a pending connection. */
struct nvl_pending_peer {
	struct nvl_list link, conns; /* the oldest connection is first */
	unsigned conn_count;
	struct nvl_index_link by_address;
	char address[NVL_HOST_TEXT_SIZE];
};

void nvl_pending_init(struct nvl_pending_set *pending)
{
	*pending = (struct nvl_pending_set){ 0 };
	nvl_list_init(&pending->peers);
}

static struct nvl_pending_peer *find_peer(const struct nvl_pending_set *pending, const char *address)
{
	uint32_t hash = nvl_text_hash(address);

	nvl_index_for_each(peer, &pending->peers_by_address, hash, struct nvl_pending_peer, by_address)
		if (!strcmp(peer->address, address))
			return peer;
	return NULL;
}

static struct nvl_pending_peer *add_peer(struct nvl_pending_set *pending, const char *address)
{
	struct nvl_pending_peer *peer = calloc(1, sizeof(*peer));

	if (!peer)
		return NULL;
	NVL_TEXT_COPY(peer->address, address);
	nvl_list_init(&peer->conns);
	nvl_list_append(&pending->peers, &peer->link);
	nvl_index_add(&pending->peers_by_address, &peer->by_address, nvl_text_hash(address));
	return peer;
}

void nvl_pending_add(struct nvl_pending_set *pending, struct nvl_pending_conn *entry, const char *address)
{
	nvl_assert(!entry->peer);
	entry->peer = find_peer(pending, address);
	if (!entry->peer)
		entry->peer = add_peer(pending, address);
	if (!entry->peer)
		return;
	entry->arrival = ++pending->arrivals;
	nvl_list_append(&entry->peer->conns, &entry->link);
	entry->peer->conn_count++;
}

void nvl_pending_remove(struct nvl_pending_set *pending, struct nvl_pending_conn *entry)
{
	struct nvl_pending_peer *peer = entry->peer;

	if (!peer)
		return;
	entry->peer = NULL;
	nvl_list_remove(&entry->link);
	if (--peer->conn_count)
		return;
	nvl_list_remove(&peer->link);
	nvl_index_remove(&pending->peers_by_address, &peer->by_address);
	free(peer);
}

struct nvl_pending_conn *nvl_pending_choose_victim(struct nvl_pending_set *pending, const char *newcomer)
{
	const struct nvl_pending_peer *own = find_peer(pending, newcomer);
	struct nvl_pending_conn *chosen = NULL;
	unsigned most = 0;

	nvl_list_for_each(peer, &pending->peers, struct nvl_pending_peer, link) {
		struct nvl_pending_conn *oldest =
			nvl_container_of(peer->conns.next, struct nvl_pending_conn, link);
		unsigned count = peer->conn_count + (peer == own);

		if (!chosen || count > most || (count == most && oldest->arrival < chosen->arrival)) {
			chosen = oldest;
			most = count;
		}
	}
	return chosen;
}
