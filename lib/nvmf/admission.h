/* Who gets in, and who gives way, when a transport's connections or controllers run short.
 *
 * Anyone can open a connection, and by default a discovery controller too, so those give way to newcomers. A
 * subsystem's controller never does. Instead, the last eighth of each limit is kept from hosts that already
 * have more than is left. The nvmf lock guards all of this. */
#pragma once

#include "nvmf/conn_set.h"

struct nvl_qpair;
struct nvl_reactor;
struct nvl_subsystem;
struct nvl_transport;

struct nvl_admission {
	/* These have not finished Connect and authentication. `expected` ones come from an address that has
	 * an admin queue in `starting`, which has no I/O queue yet: Linux opens all of its I/O connections
	 * before it sends the first Connect. All three are by address. */
	struct nvl_conn_set pending, expected, starting;
	/* Discovery controllers: of hosts that some subsystem lists, by NQN, and of the others, by address.
	 */
	struct nvl_conn_set listed, strangers;
	/* What each host has in the other subsystems: by NQN if the subsystem lists it, or else by address.
	 */
	struct nvl_conn_set host_conns, host_ctrlrs;
	/* How many connections there are file descriptors for. Any thread may set it. */
	unsigned descriptors;
	unsigned pinned; /* queue pairs; any thread may read it */
};

/* A queue pair's part. */
struct nvl_admission_entry {
	struct nvl_conn_entry standing; /* in one of the first five sets */
	struct nvl_conn_entry conn, ctrlr;
	bool counts_as_ctrlr, is_pinned;
	const char *gives_way_for; /* the shortage for which it has been evicted, or NULL */
};

void nvl_admission_init(struct nvl_admission *admission);

/* The connections that count against max_connections. Any thread may call it. */
unsigned nvl_admission_count_open(const struct nvl_transport *transport);

/* For transports, on any thread. These take the lock. */

/* Hands a new queue pair, with its `peer` filled in, to a reactor. */
void nvl_admission_launch(struct nvl_qpair *qp, struct nvl_reactor *reactor);
/* Has one connection close, for a new one from the address `newcomer`. `shortage` is the reason to log, and
 * must be a constant. Returns false if no connection may be evicted. */
bool nvl_admission_evict(struct nvl_transport *transport, const char *newcomer, const char *shortage);
/* How many connections are among the first to be evicted. */
unsigned nvl_admission_count_unproven(struct nvl_transport *transport);

/* For the rest of lib/nvmf, with the lock held. */

/* For a queue pair that has not finished its Connect and its authentication. */
void nvl_admission_add_pending(struct nvl_qpair *qp);
/* Returns why there is no room for this host's queue, or NULL. It changes nothing. */
const char *nvl_admission_check(struct nvl_qpair *qp, struct nvl_subsystem *subsystem, const char *hostnqn,
				uint16_t qid);
/* For a queue pair that has its controller and has passed that check. A discovery controller may give way. */
void nvl_admission_enter(struct nvl_qpair *qp);

/* Returns how many I/O queues there is room for in this admin queue's controller, at least 1. Linux gives up
 * the whole controller if one of the queues that it was offered is refused. This takes the lock. */
unsigned nvl_admission_offer_queues(const struct nvl_qpair *admin);

/* These three take the lock. A queue pair counts as a connection until it is freed, or until it is pinned:
 * closed, and kept only by the commands that a disk still has. */
void nvl_admission_close(struct nvl_qpair *qp);
void nvl_admission_pin(struct nvl_qpair *qp);
void nvl_admission_free(struct nvl_qpair *qp);
