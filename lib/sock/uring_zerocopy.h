/* What the uring sockets need of the kernel to send without a copy. Private to lib/sock. */
#pragma once

#include "sock/zerocopy.h"

#include <liburing.h>

/* Returns the best way of sending that the ring's kernel has, and prepares the ring for it. The ring must be
 * empty. Completions with the user data `ignored` may follow later. */
enum nvl_send_way nvl_uring_probe_ways(struct io_uring *ring, bool may_register, uint64_t ignored);

void nvl_uring_prep_held_send(struct io_uring_sqe *sqe, int fd, const struct msghdr *message,
			      const struct nvl_held_send *send);
bool nvl_uring_reports_copy(const struct io_uring_cqe *notification);

/* See struct nvl_sock_impl. No slot from `end` on is in use. */
int nvl_uring_pin_window(void *start, size_t size);
int nvl_uring_register_window(struct io_uring *ring, unsigned slot, unsigned end, int handle);
void nvl_uring_unregister_window(struct io_uring *ring, unsigned slot);
