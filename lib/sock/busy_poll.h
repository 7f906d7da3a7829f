/* Polling a reactor's own NIC queues, so that their packets are processed on its core, without interrupts.
 *
 * A non-blocking read of an empty socket makes the kernel pass once over that socket's queue. That never
 * waits, so every turn does it. When a turn finds nothing and no disk is busy, the implementation may also
 * let the kernel spin on the queues for busy_poll_usecs, which Linux can do without a sysctl from 6.9 on. */
#pragma once

#include "sock/sock.h"

struct nvl_sock_group;

struct nvl_busy_poll {
	enum nvl_polling mode;
	struct nvl_list queues;
	unsigned queue_count;
	uint64_t last_input; /* when a socket last had something */
};

void nvl_busy_poll_init(struct nvl_sock_group *group);

/* Files the socket under its present NAPI ID. */
void nvl_busy_poll_track(struct nvl_sock *sock);
void nvl_busy_poll_untrack(struct nvl_sock *sock);

/* Polls the queues and the group's sockets. Returns whether there was input. */
bool nvl_busy_poll_turn(struct nvl_sock_group *group);
