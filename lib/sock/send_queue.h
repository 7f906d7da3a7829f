/* What the kernel holds of a socket's output: the bytes that were sent, with or without a copy, and that the
 * peer has not acknowledged. They are charged to the reactor's send budget.
 *
 * A send only adds to an estimate. The kernel is asked for the true amounts when the estimates fill the
 * budget, so a host that reads costs one call for many megabytes. Outgoing sockets are not charged, because
 * the buffers of their commands are. */
#pragma once

#include "reactor/reactor.h"
#include "sock/gather.h"

struct nvl_sock;

struct nvl_send_queue {
	size_t charge;		/* at least what the kernel holds */
	size_t offered;		/* the part of `charge` that has been gathered for a send that is under way */
	uint8_t account;	/* in both of the reactor's budgets */
	bool outlives_close;	/* set by the owner: the kernel goes on sending after the socket is closed */
	bool was_empty;		/* when it was last measured */
	uint64_t moved_at;	/* when a measurement last showed that the peer takes bytes */
	struct nvl_timer retry; /* armed while the budget has no room for the next send */
};

void nvl_send_queue_init(struct nvl_sock *sock);
void nvl_send_queue_attach(struct nvl_sock *sock);
void nvl_send_queue_detach(struct nvl_sock *sock);

/* Call this when the socket's account is beyond its share. Returns false if the socket must not send now; it
 * is then tried again later. Otherwise it may lower the budget of `gather`. */
bool nvl_send_queue_admit(struct nvl_sock *sock, struct nvl_gather *gather);

/* For the bytes of a send that the kernel did not take. */
void nvl_send_queue_refund(struct nvl_sock *sock, size_t bytes);

/* Makes the coming close discard what the peer has not taken. */
void nvl_send_queue_prepare_close(struct nvl_sock *sock);
