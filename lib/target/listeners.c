/* The ports that subsystems share. */
#include "target/target.h"

#include "util/log.h"
#include "util/text.h"

#include <stdlib.h>

struct shared_port {
	struct nvl_list link;
	struct nvl_index_link by_address, by_id;
	enum nvl_sock_kind asked_kind;
	unsigned listeners;
	bool listening;
	struct nvl_ip_port ip[]; /* one, as the start of the transport's own struct */
};

static int resolve(struct nvl_target *target, const struct nvl_listen_address *address,
		   struct nvl_ip_port *port, struct nvl_error *err)
{
	const struct nvl_target_transport *transport =
		nvl_target_find_transport(target, address->trtype, err);

	if (!transport)
		return -EINVAL;
	if (!transport->base)
		return nvl_fail(err, EINVAL,
				"trtype '%s' has no transport yet; call nvmf_create_transport first",
				address->trtype);

	struct nvl_listen_address at = *address;

	if (target->is_rehearsal)
		nvl_rehearse_host(at.traddr, sizeof(at.traddr), at.adrfam == NVL_ADRFAM_IPV6);

	int rc = nvl_unlocked(target, nvl_ip_resolve(at.adrfam, at.traddr, at.trsvcid, port, err));

	port->port.transport = transport->base;
	port->sock_kind = target->sockets.config.default_kind;
	return rc;
}

static uint32_t hash_of_address(const struct nvl_address *address)
{
	return 31 * nvl_text_hash(address->traddr) + nvl_text_hash(address->trsvcid);
}

static struct shared_port *find_by_address(struct nvl_target *target, const struct nvl_port *wanted)
{
	uint32_t hash = hash_of_address(&wanted->address);

	nvl_index_for_each(port, &target->ports_by_address, hash, struct shared_port, by_address)
		if (port->ip->port.transport == wanted->transport &&
		    !strcmp(port->ip->port.address.traddr, wanted->address.traddr) &&
		    !strcmp(port->ip->port.address.trsvcid, wanted->address.trsvcid))
			return port;
	return NULL;
}

static struct shared_port *find_by_id(struct nvl_target *target, uint32_t id)
{
	return nvl_index_find(&target->ports_by_id, id, struct shared_port, by_id);
}

enum nvl_sock_kind nvl_target_port_sock_kind(struct nvl_target *target, uint32_t port_id)
{
	return find_by_id(target, port_id)->asked_kind;
}

static void stop_listening(struct shared_port *port)
{
	if (port->listening)
		port->ip->port.transport->ops->unlisten(&port->ip->port);
	port->listening = false;
}

static void release_port(struct nvl_target *target, struct shared_port *port)
{
	if (--port->listeners)
		return;
	stop_listening(port);
	nvl_subsystem_disconnect(target->nvmf->discovery, NULL, port->ip->port.id);
	nvl_list_remove(&port->link);
	nvl_index_remove(&target->ports_by_address, &port->by_address);
	nvl_index_remove(&target->ports_by_id, &port->by_id);
	free(port);
}

static int rehearse_listening(struct nvl_target *target, const struct shared_port *port,
			      struct nvl_error *err)
{
	nvl_list_for_each(other, &target->ports, struct shared_port, link)
		if (port->ip->port.transport == other->ip->port.transport &&
		    nvl_rehearse_bind(&port->ip->at, &other->ip->at, err))
			return -EADDRINUSE;
	return 0;
}

static int open_port(struct nvl_target *target, const struct nvl_ip_port *wanted, enum nvl_sock_kind kind,
		     struct shared_port **out, struct nvl_error *err)
{
	const struct nvl_transport_ops *ops = wanted->port.transport->ops;
	struct shared_port *port = calloc(1, sizeof(*port) + ops->port_size);
	char name[NVL_ENDPOINT_TEXT_SIZE];

	if (!port)
		return nvl_fail_no_memory(err);
	*port = (struct shared_port){ .asked_kind = kind, .listening = !target->is_rehearsal };
	*port->ip = *wanted;
	port->ip->port.id = ++target->last_port_id;

	int rc = port->listening ? nvl_unlocked(target, ops->listen(&port->ip->port, err))
				 : rehearse_listening(target, port, err);

	if (rc) {
		free(port);
		return rc;
	}
	if (port->listening)
		nvl_notice("listening on %s (%s)", nvl_endpoint_format(&wanted->at, name), ops->name);
	nvl_list_append(&target->ports, &port->link);
	nvl_index_add(&target->ports_by_address, &port->by_address, hash_of_address(&port->ip->port.address));
	nvl_index_add(&target->ports_by_id, &port->by_id, port->ip->port.id);
	*out = port;
	return 0;
}

int nvl_target_add_listener(struct nvl_target *target, struct nvl_subsystem *subsystem,
			    const struct nvl_listen_address *address, enum nvl_sock_kind sock_kind,
			    struct nvl_error *err)
{
	struct nvl_ip_port wanted;
	int rc = resolve(target, address, &wanted, err);

	if (rc)
		return rc;

	struct shared_port *port = find_by_address(target, &wanted.port);

	if (sock_kind != NVL_SOCK_KINDS) {
		if (wanted.port.transport != target->transports[NVL_TRTYPE_TCP].base)
			return nvl_fail(err, EINVAL, "sock_impl concerns only TCP; leave it out");
		if (nvl_sock_check_available(sock_kind, err))
			return -EINVAL;
		if (port && port->ip->sock_kind != sock_kind)
			return nvl_fail(err, EINVAL, "sock_impl '%s': that address already listens with %s",
					nvl_sock_kind_names[sock_kind],
					nvl_sock_kind_names[port->ip->sock_kind]);
		wanted.sock_kind = sock_kind;
	}
	rc = port ? 0 : open_port(target, &wanted, sock_kind, &port, err);
	if (rc)
		return rc;
	port->listeners++;
	rc = nvl_subsystem_add_listener(subsystem, &port->ip->port, err);
	if (rc)
		release_port(target, port);
	return rc;
}

static void drop_listener(struct nvl_target *target, struct nvl_subsystem *subsystem,
			  struct nvl_listener *listener)
{
	struct shared_port *port = find_by_id(target, listener->port.id);

	nvl_subsystem_remove_listener(subsystem, listener);
	release_port(target, port);
}

int nvl_target_remove_listener(struct nvl_target *target, struct nvl_subsystem *subsystem,
			       const struct nvl_listen_address *address, struct nvl_error *err)
{
	struct nvl_ip_port wanted;
	int rc = resolve(target, address, &wanted, err);

	if (rc)
		return rc;

	struct shared_port *port = find_by_address(target, &wanted.port);
	struct nvl_listener *listener =
		port ? nvl_subsystem_find_listener(subsystem, port->ip->port.id) : NULL;

	if (!listener)
		return nvl_fail(err, ENOENT, "%s has no listener on traddr %s, trsvcid %s",
				subsystem->opts.nqn, address->traddr, address->trsvcid);
	drop_listener(target, subsystem, listener);
	return 0;
}

void nvl_target_drop_listeners(struct nvl_target *target, struct nvl_subsystem *subsystem)
{
	nvl_list_for_each(listener, &subsystem->listeners, struct nvl_listener, link)
		drop_listener(target, subsystem, listener);
}

void nvl_target_stop_listening(struct nvl_target *target)
{
	nvl_list_for_each(port, &target->ports, struct shared_port, link)
		stop_listening(port);
}
