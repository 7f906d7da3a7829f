/* The target's NVMe/TCP transport. */
#pragma once

#include "nvmf_ip/port.h"

struct nvl_reader;
struct nvl_writer;

struct nvl_tcp_opts {
	bool c2h_success;
	uint32_t sock_priority;
};

/* On the control thread. Release it with free(). */
int nvl_tcp_create(const struct nvl_ip_env *env, const struct nvl_transport_opts *common,
		   const struct nvl_tcp_opts *opts, struct nvl_transport **out, struct nvl_error *err);

/* The steps of an upgrade, on the control thread; target/handover.h has their order. */

enum nvl_tcp_input { NVL_TCP_READ_ALL, NVL_TCP_READ_ADMIN_QUEUES, NVL_TCP_READ_NONE };

/* Gives the TLS handshakes that have begun a short time to end, and then holds the rest. */
void nvl_tcp_hold_handshakes(struct nvl_transport *transport);
/* Chooses which connections are read. NVL_TCP_READ_ALL also lets the handshakes go on. */
void nvl_tcp_set_input(struct nvl_transport *transport, enum nvl_tcp_input input);
/* With the reactors parked. It saves the queue pairs for which nvl_qpair_is_carried is true. */
void nvl_tcp_save(struct nvl_transport *transport, struct nvl_writer *writer);

/* Returns the transport's port with that address, or NULL. Reactors call it while the control thread waits.
 */
typedef struct nvl_port *nvl_tcp_find_port(void *arg, const struct nvl_address *address);

/* A connection that cannot be restored is closed, and noted as that. No connection is read yet. */
void nvl_tcp_restore(struct nvl_transport *transport, struct nvl_reader saved, nvl_tcp_find_port *find,
		     void *arg);
