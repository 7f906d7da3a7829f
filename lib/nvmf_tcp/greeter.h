/* The thread that shakes hands with TLS clients, side by side, so that neither their arithmetic nor their
 * delays reach a reactor or the acceptor. It starts with the first of them. */
#pragma once

#include "nvmf_tcp/lobby.h"
#include "sock/address.h"

#include <pthread.h>

#define NVL_HANDSHAKES_MAX 1024U

struct nvl_tcp_port;

struct nvl_greeter {
	pthread_mutex_t lock; /* taken before the nvmf lock */
	pthread_t thread;
	bool started;
	int epoll_fd, stop_fd;
	struct nvl_list handshakes; /* the oldest first */
	unsigned count;
	struct nvl_lobby lobby;
};

void nvl_greeter_init(struct nvl_greeter *greeter);
/* No port may be left. */
void nvl_greeter_stop(struct nvl_greeter *greeter);

/* Takes the descriptor, and passes it to nvl_tcp_serve if the handshake succeeds. */
void nvl_greeter_add(struct nvl_greeter *greeter, struct nvl_tcp_port *port, int fd);
void nvl_greeter_forget_port(struct nvl_greeter *greeter, const struct nvl_tcp_port *port);

/* Ends one handshake; false if there is none. `newcomer` may be NULL. `shortage` is for the log. */
bool nvl_greeter_make_room(struct nvl_greeter *greeter, const union nvl_endpoint *newcomer,
			   const char *shortage);
