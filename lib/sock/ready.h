/* A set of sockets that one thread serves, and that any thread may change. It is an epoll instance, except
 * under a preloaded stack: VPP gives the events of all its instances to whichever thread asks first. */
#pragma once

#include "util/wait.h"

#include <pthread.h>

struct nvl_ready_set {
	int epoll_fd, stop_fd;
	/* In place of `epoll_fd`. */
	pthread_mutex_t lock;
	struct pollfd *fds;
	epoll_data_t *tags;
	unsigned count, room, next;
};

/* Returns 0 or a negative errno value. After a failure there is nothing to close. */
int nvl_ready_open(struct nvl_ready_set *set);
void nvl_ready_close(struct nvl_ready_set *set);

/* `events` is POLLIN or POLLOUT. The first returns 0, or -1 and sets errno. Remove a socket before closing
 * it. */
int nvl_ready_add(struct nvl_ready_set *set, int fd, short events, epoll_data_t tag);
void nvl_ready_modify(struct nvl_ready_set *set, int fd, short events, epoll_data_t tag);
void nvl_ready_remove(struct nvl_ready_set *set, int fd);

/* Sleeps until a socket may be ready. Returns false, from then on, once nvl_ready_stop has been called. */
bool nvl_ready_await(struct nvl_ready_set *set, uint64_t timeout);
void nvl_ready_stop(struct nvl_ready_set *set);

/* Gives the tag of one ready socket, if there is any. They take turns. */
bool nvl_ready_take(struct nvl_ready_set *set, epoll_data_t *tag);
