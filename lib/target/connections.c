/* The steps of an upgrade that concern listeners and connections.
 *
 * RDMA has no part of its own. Its commands end or are parked like any others, and the exec then destroys its
 * queue pairs and listeners with their descriptors. So an upgrade that is called off has not disturbed them.
 */
#include "target/handover.h"

#include "nvmf/handover.h"
#include "sock/handover.h"
#include "util/preload.h"

static struct nvl_transport *tcp_of(const struct nvl_target *target)
{
	return target->transports[NVL_TRTYPE_TCP].base;
}

static void set_input(const struct nvl_target *target, enum nvl_tcp_input input)
{
	if (tcp_of(target))
		nvl_tcp_set_input(tcp_of(target), input);
}

static int hold(struct nvl_target *target)
{
	nvl_acceptor_hold_for_upgrade(&target->acceptor, true);
	if (tcp_of(target))
		nvl_tcp_hold_handshakes(tcp_of(target));
	return 0;
}

int nvl_target_hold_connections(struct nvl_target *target, struct nvl_error *err)
{
	if (nvl_preloaded_stack())
		return nvl_fail(err, ENOTSUP,
				"TCP goes through %s, whose connections end with the program; restart the "
				"target instead",
				nvl_preloaded_stack());
	return nvl_unlocked(target, hold(target));
}

void nvl_target_pause_connections(struct nvl_target *target)
{
	set_input(target, NVL_TCP_READ_ADMIN_QUEUES);
}

void nvl_target_freeze_connections(struct nvl_target *target)
{
	set_input(target, NVL_TCP_READ_NONE);
	nvl_sock_layer_set_paused(&target->sockets, true);
}

/* A queue pair that is closing would have ended without the upgrade too. */
static void note_if_left_behind(const struct nvl_target *target, const struct nvl_qpair *qp)
{
	if (qp->transport != tcp_of(target) && !qp->closing)
		nvl_ip_note_closed(qp, "an RDMA connection cannot outlive the program; the host reconnects");
}

void nvl_target_save_connections(struct nvl_target *target, struct nvl_writer *writer)
{
	nvl_acceptor_save(&target->acceptor, writer);
	if (tcp_of(target))
		nvl_tcp_save(tcp_of(target), writer);
	for (unsigned i = 0; i < target->reactors.count; i++)
		nvl_list_for_each(qp, &target->nvmf->groups[i].qpairs, struct nvl_qpair, link)
			note_if_left_behind(target, qp);
}

int nvl_target_inherit_listeners(struct nvl_target *target, struct nvl_reader connections,
				 struct nvl_error *err)
{
	return nvl_acceptor_inherit(&target->acceptor, connections, err);
}

static struct nvl_port *find_port(void *arg, const struct nvl_address *address)
{
	return nvl_target_find_port(arg, &(struct nvl_port){ .transport = tcp_of(arg), .address = *address });
}

int nvl_target_restore_connections(struct nvl_target *target, struct nvl_reader connections,
				   struct nvl_error *err)
{
	if (tcp_of(target))
		nvl_tcp_restore(tcp_of(target), connections, find_port, target);
	else if (nvl_saved_has(connections, "reactors"))
		return nvl_fail(err, ENOENT, "the TCP transport is missing");
	return 0;
}

void nvl_target_resume_connections(struct nvl_target *target)
{
	set_input(target, NVL_TCP_READ_ALL);
	nvl_sock_layer_set_paused(&target->sockets, false);
	nvl_acceptor_drop_inherited(&target->acceptor);
	nvl_acceptor_hold_for_upgrade(&target->acceptor, false);
}
