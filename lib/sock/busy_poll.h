/* Polls a reactor's own NIC queues, so that their packets are processed on its core, without interrupts.
 *
 * A non-blocking read of an empty socket makes the kernel pass over that socket's NIC queue once. That never
 * waits, so every turn does it. When no disk is busy, the socket implementation may also let the kernel spin
 * on the queue for busy_poll_usecs. From Linux 6.9 on, that needs no sysctl.
 *
 * A pass normally ends by turning the queue's interrupt on again. If the socket prefers polling and the queue
 * defers interrupts, it starts a short timer instead, which takes the packets if no pass comes in time. A
 * reactor that has input also suspends the interrupt, which makes that timer long enough for any turn. */
#pragma once

#include "sock/sock.h"

struct nvl_sock_group;

struct nvl_busy_poll {
	enum nvl_polling mode;
	bool is_allowed; /* by the options */
	bool may_prefer; /* the kernel accepts SO_PREFER_BUSY_POLL from this process */
	bool has_warned; /* that it does not */
	bool had_input;	 /* in the last turn */
	struct nvl_list queues, unpolled_queues;
	unsigned queue_count, suspended_count; /* of `queues` */
	uint64_t last_input;		       /* when a socket last had input */
};

void nvl_busy_poll_init(struct nvl_sock_group *group);

/* Adds the socket to the NIC queue of its current NAPI ID, and decides whether the reactor polls that queue.
 */
void nvl_busy_poll_track(struct nvl_sock *sock);
void nvl_busy_poll_untrack(struct nvl_sock *sock);

/* Returns whether the reactor suspends the interrupt of the socket's NIC queue while it is busy. */
bool nvl_busy_poll_suspends(const struct nvl_sock *sock);

/* Polls the queues and the group's sockets. Returns false if the reactor may sleep. */
bool nvl_busy_poll_turn(struct nvl_sock_group *group);

/* Sets an epoll descriptor's options for busy polling. Fails before Linux 6.9. */
bool nvl_epoll_set_busy_poll(int epoll_fd, uint32_t usecs, uint16_t budget, bool prefer);
