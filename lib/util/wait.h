/* Waiting for descriptors. Call these in place of ppoll, and of poll with a timeout: a preloaded TCP stack
 * replaces libc's, and may then spin or refuse even if no socket is involved. */
#pragma once

#include "util/base.h"

#include <poll.h>
#include <sys/epoll.h>

#define NVL_FOREVER UINT64_MAX

/* Converts a timeout as poll takes it. */
static inline uint64_t nvl_timeout_of_ms(int milliseconds)
{
	return milliseconds < 0 ? NVL_FOREVER : (uint64_t)milliseconds * MSEC;
}

/* As ppoll, for descriptors among which there is no TCP socket. */
int nvl_wait(struct pollfd *fds, unsigned count, uint64_t timeout);

/* As ppoll, for any descriptors. Under a preloaded stack it notices an event up to 5 ms late. */
int nvl_wait_sockets(struct pollfd *fds, unsigned count, uint64_t timeout);

/* As poll with a timeout of 0, for any descriptors. */
int nvl_poll_now(struct pollfd *fds, unsigned count);

/* An epoll instance that is always the kernel's, so that it can itself be waited for. It takes no TCP socket.
 */
int nvl_epoll_create(void);
int nvl_epoll_change(int epoll_fd, int operation, int fd, uint32_t events);
