/* A set of connections, grouped by whose they are: by peer address, or by host NQN. Its user has the lock. */
#pragma once

#include "util/index.h"
#include "util/list.h"

/* A connection's entry in a set. A zeroed entry is in no set. */
struct nvl_conn_entry {
	struct nvl_list link;
	struct nvl_conn_owner *owner;
	uint64_t arrival;
};

struct nvl_conn_set {
	struct nvl_list owners;
	struct nvl_index owners_by_name;
	unsigned count;
};

/* The connection that is to be evicted, and how many its owner has. A zeroed one is no choice yet. */
struct nvl_conn_choice {
	struct nvl_conn_entry *entry;
	unsigned count;
};

void nvl_conn_set_init(struct nvl_conn_set *set);

/* If there is no memory, the connection is left out of the set. */
void nvl_conn_set_add(struct nvl_conn_set *set, struct nvl_conn_entry *entry, const char *owner);

/* Does nothing to an entry that is in no set. */
void nvl_conn_set_remove(struct nvl_conn_entry *entry);

unsigned nvl_conn_set_count(const struct nvl_conn_set *set, const char *owner);

/* Removes and returns the oldest connection of the owner whose turn it is. NULL if the set is empty. */
struct nvl_conn_entry *nvl_conn_set_take_in_turn(struct nvl_conn_set *set);

/* Chooses the oldest connection of the owners that have the most, unless `choice` has a better one from
 * another set. Owners with no more than `spared` are passed over. A new connection counts towards its own
 * owner, `newcomer`, so that a peer that floods the target evicts its own connections. */
void nvl_conn_set_choose(struct nvl_conn_set *set, const char *newcomer, unsigned spared,
			 struct nvl_conn_choice *choice);
