/* Polls a reactor's own NIC queues, so that their packets are processed on its core, without interrupts.
 *
 * A non-blocking read of an empty socket makes the kernel poll that socket's NIC queue once. That never
 * waits, so every turn does it. When no disk is busy, the socket implementation may also let the kernel spin
 * on the queue for busy_poll_usecs. From Linux 6.9 on, that needs no sysctl. */
#pragma once

#include "sock/sock.h"

struct nvl_sock_group;

struct nvl_busy_poll {
	enum nvl_polling mode;
	struct nvl_list queues;
	unsigned queue_count;
	uint64_t last_input; /* when a socket last had input */
};

void nvl_busy_poll_init(struct nvl_sock_group *group);

/* Adds the socket to the NIC queue of its current NAPI ID, so that the reactor polls that queue. */
void nvl_busy_poll_track(struct nvl_sock *sock);
void nvl_busy_poll_untrack(struct nvl_sock *sock);

/* Polls the queues and the group's sockets. Returns whether there was input. */
bool nvl_busy_poll_turn(struct nvl_sock_group *group);
