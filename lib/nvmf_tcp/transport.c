/* The transport and its listening ports. */
#include "nvmf_tcp/conn.h"

int nvl_tcp_create(const struct nvl_ip_env *env, const struct nvl_transport_opts *common,
		   const struct nvl_tcp_opts *opts, struct nvl_transport **out, struct nvl_error *err)
{
	struct nvl_tcp_transport *tcp = nvl_alloc_lines(sizeof(*tcp));

	if (!tcp)
		return nvl_fail_no_memory(err);
	*tcp = (struct nvl_tcp_transport){
		.base = { .ops = &nvl_tcp_ops, .nvmf = env->nvmf, .opts = *common },
		.opts = *opts,
		.sockets = env->sockets,
		.acceptor = env->acceptor
	};
	nvl_admission_init(&tcp->base.admission);
	nvl_handshaker_init(&tcp->handshaker);
	*out = &tcp->base;
	return 0;
}

void nvl_tcp_stop(struct nvl_transport *transport)
{
	nvl_handshaker_stop(&nvl_tcp_of(transport)->handshaker);
}

static void accepted(struct nvl_listening *listening, int fd)
{
	struct nvl_tcp_port *port = nvl_container_of(listening, struct nvl_tcp_port, listening);
	struct nvl_tcp_transport *tcp = nvl_tcp_of(port->base.port.transport);
	unsigned connections = nvl_admission_count_open(&tcp->base) + nvl_load(tcp->handshaker.count);
	unsigned usable = nvl_acceptor_usable_descriptors();
	/* The kernel gives the lowest free descriptor, so all those below `fd` are in use. A number beyond
	 * the usable ones is a preloaded stack's, and tells nothing. */
	unsigned for_others = (unsigned)fd < usable ? (unsigned)fd - NVL_MIN((unsigned)fd, connections) : 0;

	nvl_store(tcp->base.admission.descriptors, usable - NVL_MIN(usable, for_others));
	if (port->base.port.is_secure)
		nvl_handshaker_add(&tcp->handshaker, port, fd);
	else
		nvl_tcp_serve(port, fd, NULL);
}

static bool free_descriptor(struct nvl_listening *listening, const union nvl_endpoint *newcomer)
{
	struct nvl_tcp_port *port = nvl_container_of(listening, struct nvl_tcp_port, listening);
	struct nvl_tcp_transport *tcp = nvl_tcp_of(port->base.port.transport);
	const char *shortage = "file descriptors are short; raise ulimit -n";

	/* The larger crowd gives way, or a flood of a plain port would end every TLS handshake. */
	if (nvl_load(tcp->handshaker.count) < nvl_admission_count_unproven(&tcp->base))
		return nvl_tcp_make_room(tcp, newcomer, shortage);
	return nvl_handshaker_make_room(&tcp->handshaker, newcomer, shortage) ||
	       nvl_tcp_make_room(tcp, newcomer, shortage);
}

int nvl_tcp_listen(struct nvl_port *base, struct nvl_error *err)
{
	struct nvl_tcp_port *port = nvl_container_of(base, struct nvl_tcp_port, base.port);
	struct nvl_tcp_transport *tcp = nvl_tcp_of(base->transport);

	port->listening = (struct nvl_listening){ .at = port->base.at,
						  .priority = (int)tcp->opts.sock_priority,
						  .accepted = accepted,
						  .free_descriptor = free_descriptor };
	return nvl_acceptor_listen(tcp->acceptor, &port->listening,
				   &tcp->sockets->config.opts[port->base.sock_kind], err);
}

void nvl_tcp_unlisten(struct nvl_port *base)
{
	struct nvl_tcp_port *port = nvl_container_of(base, struct nvl_tcp_port, base.port);
	struct nvl_tcp_transport *tcp = nvl_tcp_of(base->transport);

	nvl_acceptor_unlisten(tcp->acceptor, &port->listening);
	nvl_handshaker_forget_port(&tcp->handshaker, port);
}
