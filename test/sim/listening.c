/* What takes the place of lib/sock/acceptor.c. A host's connection is accepted at once. */
#include "kernel.h"

#include "machine.h"
#include "random.h"
#include "sock/acceptor.h"
#include "trace.h"

static struct nvl_list ports = { &ports, &ports };

int nvl_acceptor_start(NVL_UNUSED struct nvl_acceptor *acceptor, NVL_UNUSED struct nvl_error *err)
{
	nvl_list_init(&ports);
	return 0;
}

void nvl_acceptor_stop(NVL_UNUSED struct nvl_acceptor *acceptor)
{
	sim_require(nvl_list_empty(&ports), "a port still listens after the stop");
}

static struct nvl_listening *find(uint16_t port)
{
	nvl_list_for_each(listening, &ports, struct nvl_listening, link)
		if (nvl_endpoint_port(&listening->at) == port)
			return listening;
	return NULL;
}

int nvl_acceptor_listen(NVL_UNUSED struct nvl_acceptor *acceptor, struct nvl_listening *listening,
			NVL_UNUSED const struct nvl_sock_opts *opts, NVL_UNUSED struct nvl_error *err)
{
	sim_require(!find(nvl_endpoint_port(&listening->at)), "a port is opened twice");
	nvl_list_append(&ports, &listening->link);
	return 0;
}

void nvl_acceptor_unlisten(NVL_UNUSED struct nvl_acceptor *acceptor, struct nvl_listening *listening)
{
	nvl_list_remove(&listening->link);
}

bool sim_is_listening(uint16_t port)
{
	return find(port);
}

void sim_accept(struct sim_wire *wire)
{
	struct nvl_listening *listening = find(wire->port);

	wire->cpu = (int)sim_below(SIM_REACTORS_MAX);
	sim_open_descriptor(wire);
	listening->accepted(listening, wire->fd);
}
