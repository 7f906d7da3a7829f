/* Carries sockets over an upgrade. The kernel keeps their unread input and their unacknowledged output. */
#pragma once

#include "handover/record.h"
#include "sock/acceptor.h"
#include "sock/sock.h"

/* A paused socket takes no input from the kernel, but goes on sending, and ends if its peer closes. Input
 * that has been taken already is delivered in this call. Do not call it from inside one of the handler's
 * functions. */
void nvl_sock_set_paused(struct nvl_sock *sock, bool is_paused);

/* Ends all busy polling, and puts back the settings of sockets and NIC queues, which the next program would
 * otherwise take for the administrator's. With `is_paused` false, it polls again. Not on a reactor. */
void nvl_sock_layer_set_paused(struct nvl_sock_layer *layer, bool is_paused);

/* Call it for every socket before the exec, with its reactor parked. If the kernel still has sends without a
 * copy, any later close with unacknowledged bytes resets the connection. After a plain close the kernel could
 * go on sending, unseen, from pages of a RAM disk that the next program then changes. */
void nvl_sock_guard_held_sends(struct nvl_sock *sock);

/* Adds members to the object of a paused socket, whose reactor is parked. */
void nvl_sock_save(const struct nvl_sock *sock, struct nvl_writer *writer);

/* In place of nvl_sock_open, on the reactor that is to attach the socket. The socket is paused. `fd` is the
 * member "socket" of `saved`. After a failure, attach nothing, and close the socket. */
bool nvl_sock_restore(struct nvl_sock *sock, struct nvl_sock_layer *layer, enum nvl_sock_kind kind, int fd,
		      const struct nvl_sock_handler *handler, struct nvl_reactor *reactor,
		      struct nvl_reader saved);

/* For those two, in tls_handover.c. The second returns NULL after damage, or if there is no memory. */
void nvl_tls_save(const struct nvl_tls *tls, struct nvl_writer *writer);
struct nvl_tls *nvl_tls_restore(int fd, struct nvl_reader saved);

/* Listening sockets, in inherited_listeners.c. All of these run on the control thread. */

void nvl_acceptor_save(const struct nvl_acceptor *acceptor, struct nvl_writer *writer);
/* Before nvl_acceptor_start. The acceptor is then held for the upgrade. */
int nvl_acceptor_inherit(struct nvl_acceptor *acceptor, struct nvl_reader saved, struct nvl_error *err);
/* Returns the inherited socket that listens at that address, with its backlog, or -1. */
int nvl_acceptor_take_inherited(struct nvl_acceptor *acceptor, const union nvl_endpoint *at);
/* Closes the inherited sockets that nobody has taken. */
void nvl_acceptor_drop_inherited(struct nvl_acceptor *acceptor);
