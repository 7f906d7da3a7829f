/* The target's NVMe/TCP transport. These calls belong on the control thread. */
#pragma once

#include "nvmf/transport.h"
#include "nvmf_tcp/lobby.h"
#include "sock/acceptor.h"
#include "sock/sock.h"

struct nvl_tcp_opts {
	struct nvl_transport_opts common; /* first, for NVL_TRANSPORT_PARAMS */
	char trtype[16];
	bool c2h_success;
	uint32_t sock_priority;
	uint32_t max_qpairs_per_ctrlr;
};
extern const struct nvl_param nvl_tcp_params[];

struct nvl_tcp_transport {
	struct nvl_transport base;
	struct nvl_tcp_opts opts;
	struct nvl_sock_layer *sockets;
	struct nvl_acceptor *acceptor;
	unsigned connections; /* with those that are closed but still have commands on a disk */
	struct nvl_lobby lobby;
};

struct nvl_tcp_port {
	struct nvl_port port;
	struct nvl_listening listening;
	enum nvl_sock_kind sock_kind;
};

int nvl_tcp_init(struct nvl_tcp_transport *tcp, const struct nvl_tcp_opts *opts, struct nvl_nvmf *nvmf,
		 struct nvl_sock_layer *sockets, struct nvl_acceptor *acceptor, struct nvl_error *err);

/* Describes a port. Its ID is left to the caller. This can block, to resolve a name. */
int nvl_tcp_resolve(struct nvl_tcp_transport *tcp, enum nvl_adrfam adrfam, const char *traddr,
		    const char *trsvcid, struct nvl_tcp_port *port, struct nvl_error *err);
int nvl_tcp_listen(struct nvl_tcp_port *port, struct nvl_error *err);
void nvl_tcp_unlisten(struct nvl_tcp_port *port);

/* Serves a connected descriptor, or closes it if no room can be made. On any thread that may block. */
void nvl_tcp_serve(struct nvl_tcp_port *port, int fd);
