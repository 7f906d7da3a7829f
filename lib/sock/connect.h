/* Outgoing connections, and the options that they share with incoming ones. */
#pragma once

#include "sock/address.h"
#include "sock/options.h"

struct nvl_connecting {
	union nvl_endpoint to, from; /* `from` may be AF_UNSPEC */
	int priority;
	uint64_t timeout;
	bool (*is_cancelled)(struct nvl_connecting *how); /* optional; polled during the wait */
};

/* Blocks until connected. Returns a non-blocking descriptor, or a negative errno value. */
int nvl_sock_connect(struct nvl_connecting *how, const struct nvl_sock_opts *opts, struct nvl_error *err);

/* Sets TCP_NODELAY, the buffer sizes and the priority. Returns false if the priority needs privilege. */
bool nvl_sock_tune(int fd, const struct nvl_sock_opts *opts, int priority);

static inline int nvl_set_option(int fd, int level, int name, int value)
{
	return setsockopt(fd, level, name, &value, sizeof(value));
}
