/* What takes the place of lib/sock/acceptor.c. A host's connection is accepted at once. */
#include "kernel.h"

#include "config.h"
#include "machine.h"
#include "random.h"
#include "sock/acceptor.h"
#include "trace.h"

static struct nvl_listening *ports[SIM_PORTS];

int nvl_acceptor_start(NVL_UNUSED struct nvl_acceptor *acceptor, NVL_UNUSED struct nvl_error *err)
{
	memset(ports, 0, sizeof(ports));
	return 0;
}

void nvl_acceptor_stop(NVL_UNUSED struct nvl_acceptor *acceptor)
{
	sim_require(nvl_all_zero(ports, sizeof(ports)), "a port still listens after the stop");
}

static struct nvl_listening **place_of(const struct nvl_listening *listening)
{
	return &ports[nvl_endpoint_port(&listening->at) - SIM_FIRST_PORT];
}

int nvl_acceptor_listen(NVL_UNUSED struct nvl_acceptor *acceptor, struct nvl_listening *listening,
			NVL_UNUSED const struct nvl_sock_opts *opts, NVL_UNUSED struct nvl_error *err)
{
	sim_require(!*place_of(listening), "a port is opened twice");
	*place_of(listening) = listening;
	return 0;
}

void nvl_acceptor_unlisten(NVL_UNUSED struct nvl_acceptor *acceptor, struct nvl_listening *listening)
{
	*place_of(listening) = NULL;
}

bool sim_is_listening(uint16_t port)
{
	return ports[port - SIM_FIRST_PORT];
}

void sim_accept(struct sim_wire *wire)
{
	struct nvl_listening *listening = ports[wire->port - SIM_FIRST_PORT];

	wire->cpu = (int)sim_below(SIM_REACTORS_MAX);
	sim_open_descriptor(wire);
	listening->accepted(listening, wire->fd);
}
