/* Sending without a copy (MSG_ZEROCOPY). Each such send holds its buffers, and a copy of its headers, until
 * the kernel reports that it has finished with them. That may be after the request has ended, or even after
 * the socket has been closed. Until then they are charged to the pool's budget, and a send for which the
 * budget has no room copies instead. */
#pragma once

#include "reactor/reactor.h"
#include "sock/gather.h"

struct nvl_sock;
struct nvl_sock_group;

/* The zero-copy state of one socket. */
struct nvl_zerocopy {
	struct nvl_list sends; /* that the kernel still uses */
	struct nvl_list link;  /* on its group's list while there are any */
	uint32_t next_number;  /* the kernel's own count, which wraps */
	unsigned count;
	bool enabled, skip_next;
	bool closed; /* the socket is closed, and this is a copy that waits for reports */
	int fd;
};

/* The zero-copy state of one socket group. */
struct nvl_zerocopy_group {
	struct nvl_list waiting;
	struct nvl_timer timer;
	uint64_t sends;
};

void nvl_zerocopy_init_group(struct nvl_sock_group *group);
void nvl_zerocopy_destroy_group(struct nvl_sock_group *group);

void nvl_zerocopy_open(struct nvl_sock *sock);
void nvl_zerocopy_attach(struct nvl_sock *sock);
void nvl_zerocopy_detach(struct nvl_sock *sock);

/* Closes the descriptor, either now or when the kernel has reported every send. */
void nvl_zerocopy_close(struct nvl_sock *sock, struct nvl_sock_group *group);

/* Returns MSG_ZEROCOPY, or 0 if the send should copy. After MSG_ZEROCOPY, call nvl_zerocopy_report with the
 * send's result before any other function here. */
int nvl_zerocopy_prepare(struct nvl_sock *sock, struct nvl_gather *gather);
void nvl_zerocopy_report(struct nvl_sock *sock, ssize_t result);

/* Reads the kernel's reports, and releases the buffers of the sends that have finished. */
void nvl_zerocopy_reap(struct nvl_sock_group *group, struct nvl_zerocopy *zerocopy);

static inline bool nvl_zerocopy_in_range(uint32_t number, uint32_t first, uint32_t last)
{
	return number - first <= last - first;
}
