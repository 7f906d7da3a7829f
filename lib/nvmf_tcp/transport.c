/* The transport's options and its listening ports. */
#include "nvmf_tcp/conn.h"

#include <stdio.h>

#define OPT(kind, field, ...) NVL_PARAM(kind, struct nvl_tcp_opts, field, __VA_ARGS__)
#define RDMA "Concerns RDMA"
#define VFIO_USER "Concerns vfio-user"

const struct nvl_param nvl_tcp_params[] = {
	OPT(TEXT, trtype, .flags = NVL_REQUIRED, .cli = "-t", .help = "Transport: TCP"),
	NVL_TRANSPORT_PARAMS,
	OPT(BOOL, c2h_success, .cli = "!-o !--c2h-success", .dflt = true,
	    .help = "End a good read with its data, where the host has turned flow control off"),
	OPT(UINT, sock_priority, .cli = "-y", .max = 16, .help = "SO_PRIORITY of the connections"),
	OPT(UINT, max_qpairs_per_ctrlr, .flags = NVL_NOT_SAVED, .cli = "-p", .max = 65535,
	    .help = "The old form of max_io_qpairs_per_ctrlr, which counts the admin queue too"),
	NVL_IGNORED(UINT, "control_msg_num", .cli = "-e", .dflt = 32, .help = NVL_POOLS_SIZE_THEMSELVES),
	NVL_IGNORED(UINT, "max_srq_depth", .cli = "-s", .dflt = 4096, .help = RDMA),
	NVL_IGNORED(BOOL, "no_srq", .cli = "-r", .help = RDMA),
	NVL_IGNORED(INT, "num_cqe", .cli = "-d", .dflt = 4096, .help = RDMA),
	NVL_IGNORED(BOOL, "no_wr_batching", .cli = "-w", .help = RDMA),
	NVL_IGNORED(INT, "acceptor_backlog", .cli = "-l", .dflt = 100, .help = RDMA),
	NVL_IGNORED(BOOL, "disable_mappable_bar0", .cli = "-M", .help = VFIO_USER),
	NVL_IGNORED(BOOL, "disable_adaptive_irq", .cli = "-I", .help = VFIO_USER),
	NVL_IGNORED(BOOL, "disable_shadow_doorbells", .cli = "-S", .help = VFIO_USER),
	NVL_PARAMS_END,
};

int nvl_tcp_init(struct nvl_tcp_transport *tcp, const struct nvl_tcp_opts *opts, struct nvl_nvmf *nvmf,
		 struct nvl_sock_layer *sockets, struct nvl_acceptor *acceptor, struct nvl_error *err)
{
	if (opts->common.in_capsule_data_size > opts->common.max_io_size)
		return nvl_fail(err, EINVAL, "in_capsule_data_size %u is above max_io_size %u",
				opts->common.in_capsule_data_size, opts->common.max_io_size);
	if (opts->max_qpairs_per_ctrlr == 1)
		return nvl_fail(err, EINVAL, "max_qpairs_per_ctrlr 1 leaves no I/O queue");
	*tcp = (struct nvl_tcp_transport){ .opts = *opts, .sockets = sockets, .acceptor = acceptor };
	snprintf(tcp->opts.trtype, sizeof(tcp->opts.trtype), "%s", nvl_tcp_ops.name);
	if (opts->max_qpairs_per_ctrlr)
		tcp->opts.common.max_io_qpairs_per_ctrlr = opts->max_qpairs_per_ctrlr - 1;
	tcp->base = (struct nvl_transport){ .ops = &nvl_tcp_ops, .nvmf = nvmf, .opts = tcp->opts.common };
	nvl_lobby_init(&tcp->lobby);
	return 0;
}

void nvl_tcp_describe(const union nvl_endpoint *at, struct nvl_address *address)
{
	address->adrfam = at->any.sa_family == AF_INET6 ? NVL_ADRFAM_IPV6 : NVL_ADRFAM_IPV4;
	nvl_endpoint_host(at, address->traddr);
	snprintf(address->trsvcid, sizeof(address->trsvcid), "%u", nvl_endpoint_port(at));
}

static void accepted(struct nvl_listening *listening, int fd)
{
	nvl_tcp_serve(nvl_container_of(listening, struct nvl_tcp_port, listening), fd);
}

static bool free_descriptor(struct nvl_listening *listening, const union nvl_endpoint *newcomer)
{
	struct nvl_tcp_port *port = nvl_container_of(listening, struct nvl_tcp_port, listening);

	return nvl_tcp_make_room(nvl_tcp_of(port->port.transport), newcomer,
				 "file descriptors are short; raise ulimit -n");
}

int nvl_tcp_resolve(struct nvl_tcp_transport *tcp, enum nvl_adrfam adrfam, const char *traddr,
		    const char *trsvcid, struct nvl_tcp_port *port, struct nvl_error *err)
{
	static const int families[] = {
		[NVL_ADRFAM_ANY] = AF_UNSPEC, [NVL_ADRFAM_IPV4] = AF_INET, [NVL_ADRFAM_IPV6] = AF_INET6
	};
	union nvl_endpoint at;

	if (adrfam == NVL_ADRFAM_ANY && !strchr(traddr, ':'))
		adrfam = NVL_ADRFAM_IPV4;

	int rc = nvl_endpoint_resolve(&at, families[adrfam], traddr, trsvcid, err);

	if (rc)
		return rc;
	*port = (struct nvl_tcp_port){
		.port = { .transport = &tcp->base, .wildcard = nvl_endpoint_is_wildcard(&at) },
		.listening = { .at = at,
			       .priority = (int)tcp->opts.sock_priority,
			       .accepted = accepted,
			       .free_descriptor = free_descriptor },
		.sock_kind = tcp->sockets->config.default_kind,
	};
	nvl_tcp_describe(&at, &port->port.address);
	return 0;
}

int nvl_tcp_listen(struct nvl_tcp_port *port, struct nvl_error *err)
{
	struct nvl_tcp_transport *tcp = nvl_tcp_of(port->port.transport);

	return nvl_acceptor_listen(tcp->acceptor, &port->listening,
				   &tcp->sockets->config.opts[port->sock_kind], err);
}

void nvl_tcp_unlisten(struct nvl_tcp_port *port)
{
	nvl_acceptor_unlisten(nvl_tcp_of(port->port.transport)->acceptor, &port->listening);
}
