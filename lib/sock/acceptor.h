/* Listening sockets, and the thread that accepts on them. It sleeps until a host connects. */
#pragma once

#include "sock/address.h"
#include "sock/options.h"
#include "sock/ready.h"
#include "util/index.h"
#include "util/list.h"

#include <pthread.h>

struct nvl_listening {
	union nvl_endpoint at;
	int priority; /* SO_PRIORITY of its connections */
	/* Called on the acceptor's thread with each new connection. It takes over the descriptor. */
	void (*accepted)(struct nvl_listening *listening, int fd);
	/* Called on the acceptor's thread when descriptors are short, to evict a connection that must
	 * give way. `newcomer` is the new peer's address, or NULL if accept itself failed. Returns false
	 * if there is nothing to evict. */
	bool (*free_descriptor)(struct nvl_listening *listening, const union nvl_endpoint *newcomer);

	int fd;
	struct nvl_list link;
	struct nvl_index_link by_key;
};

struct nvl_acceptor {
	pthread_mutex_t lock;
	pthread_cond_t resumed;
	pthread_t thread;
	struct nvl_ready_set listeners;
	bool held;
	uint64_t paused_until; /* no connection is accepted before this time; any thread may set it */
	unsigned wanted;       /* how many other threads wait for the lock; they go first */
	uint32_t last_key;
	struct nvl_index listening;
	struct nvl_list all_listening;

	/* These two and `paused_until` outlast nvl_acceptor_start, so the struct must begin zeroed. */
	bool is_upgrading;			   /* it has the effect of `held` */
	struct nvl_inherited_listeners *inherited; /* or NULL */
};

int nvl_acceptor_start(struct nvl_acceptor *acceptor, struct nvl_error *err);
void nvl_acceptor_stop(struct nvl_acceptor *acceptor);

/* While the acceptor is held, new connections wait in the kernel's backlog. */
void nvl_acceptor_hold(struct nvl_acceptor *acceptor, bool hold);

/* The same for an upgrade, which holds it independently of any other holder. */
void nvl_acceptor_hold_for_upgrade(struct nvl_acceptor *acceptor, bool hold);

/* Returns whether the acceptor is held or paused, so that a transport that accepts by itself can wait too. */
bool nvl_acceptor_is_holding(const struct nvl_acceptor *acceptor);

/* Of the kernel's descriptors, connections get only those below this number. */
unsigned nvl_acceptor_usable_descriptors(void);

int nvl_acceptor_listen(struct nvl_acceptor *acceptor, struct nvl_listening *listening,
			const struct nvl_sock_opts *opts, struct nvl_error *err);

/* When this returns, the listener's callbacks are not running and will not be called again. */
void nvl_acceptor_unlisten(struct nvl_acceptor *acceptor, struct nvl_listening *listening);
