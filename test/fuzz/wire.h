/* Connections in memory. The target reaches them through its own epoll, recv and send calls. */
#pragma once

#include "fuzz.h"

#include <sys/epoll.h>

#define WIRE_UNLIMITED SIZE_MAX

struct bytes {
	uint8_t *data;
	size_t len, size;
};

void bytes_append(struct bytes *bytes, const void *data, size_t len);
void bytes_drop(struct bytes *bytes, size_t len);

struct wire {
	int fd;
	struct bytes to_target, from_target;
	size_t room; /* how much more the target can send before it blocks */
	int cpu;     /* where its packets arrive */
	bool hung_up, shut_down, closed;
	bool transient; /* received bytes last only for the call, as they may on uring */
	int epoll_fd;
	struct epoll_event interest;
};

/* NULL if there are too many. */
struct wire *wire_create(void);

/* Checks that the target has closed each of them. */
void wires_destroy(void);
void wires_hang_up(void);
