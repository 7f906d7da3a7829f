/* Listening sockets, and the thread that accepts on them. It sleeps until a host connects. */
#pragma once

#include "sock/address.h"
#include "sock/options.h"
#include "util/index.h"

#include <pthread.h>

struct nvl_listening {
	union nvl_endpoint at;
	int priority; /* SO_PRIORITY of its connections */
	/* Called on the acceptor's thread; it takes the descriptor. */
	void (*accepted)(struct nvl_listening *listening, int fd);
	/* Also there. Closes a connection that matters less than the newcomer, which is NULL if it could not
	 * even be accepted. False if there is none. */
	bool (*free_descriptor)(struct nvl_listening *listening, const union nvl_endpoint *newcomer);

	int fd;
	struct nvl_index_link by_key;
};

struct nvl_acceptor {
	pthread_mutex_t lock;
	pthread_cond_t resumed;
	pthread_t thread;
	int epoll_fd, stop_fd;
	bool held;
	uint64_t paused_until; /* a hold that ends by itself; any thread may set it */
	unsigned wanted;       /* by other threads, which go first */
	uint32_t last_key;
	struct nvl_index listening;
};

int nvl_acceptor_start(struct nvl_acceptor *acceptor, struct nvl_error *err);
void nvl_acceptor_stop(struct nvl_acceptor *acceptor);

/* While it is held, connections wait in the kernel's backlog. */
void nvl_acceptor_hold(struct nvl_acceptor *acceptor, bool hold);

/* For a transport that accepts by itself. */
bool nvl_acceptor_is_holding(const struct nvl_acceptor *acceptor);

int nvl_acceptor_listen(struct nvl_acceptor *acceptor, struct nvl_listening *listening,
			const struct nvl_sock_opts *opts, struct nvl_error *err);

/* After this, its callbacks are not running and are not called again. */
void nvl_acceptor_unlisten(struct nvl_acceptor *acceptor, struct nvl_listening *listening);
