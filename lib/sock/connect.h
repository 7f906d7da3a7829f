/* Outgoing connections, and the options that they share with incoming ones. */
#pragma once

#include "sock/address.h"
#include "sock/options.h"

struct nvl_connecting {
	union nvl_endpoint to, from; /* `from` may be AF_UNSPEC */
	int priority;
	uint64_t timeout;
	bool (*is_cancelled)(struct nvl_connecting *how); /* optional; asked while it waits */
};

/* Blocks. Returns a descriptor that does not, or a negative errno value. */
int nvl_sock_connect(struct nvl_connecting *how, const struct nvl_sock_opts *opts, struct nvl_error *err);

/* Returns whether the priority was allowed. */
bool nvl_sock_tune(int fd, const struct nvl_sock_opts *opts, int priority);

static inline int nvl_set_option(int fd, int level, int name, int value)
{
	return setsockopt(fd, level, name, &value, sizeof(value));
}
