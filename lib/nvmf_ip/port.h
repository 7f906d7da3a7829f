/* What the transports with IP addresses share. */
#pragma once

#include "nvmf/transport.h"
#include "sock/acceptor.h"
#include "sock/sock.h"

struct nvl_ip_port {
	struct nvl_port port;
	union nvl_endpoint at;
	enum nvl_sock_kind sock_kind; /* if the transport uses sockets */
};

/* The services that a transport uses. They outlive the transport. */
struct nvl_ip_env {
	struct nvl_nvmf *nvmf;
	struct nvl_sock_layer *sockets;
	struct nvl_acceptor *acceptor;
};

/* Fills in a port, except for its transport, ID and kind of socket. It may block while it resolves a name. */
int nvl_ip_resolve(enum nvl_adrfam adrfam, const char *traddr, const char *trsvcid, struct nvl_ip_port *port,
		   struct nvl_error *err);
void nvl_ip_describe(const union nvl_endpoint *at, struct nvl_address *address);

/* Notes for the result of an upgrade that a connection is not carried over. */
void nvl_ip_note_closed(const struct nvl_qpair *qp, const char *reason);
