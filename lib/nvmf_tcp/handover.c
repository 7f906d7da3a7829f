/* Carries the transport's connections over an upgrade. Each returns to the reactor that it was on, and the
 * reactors pause and restore their own connections side by side. */
#include "nvmf_tcp/conn.h"

#include "handover/closed.h"
#include "nvmf/handover.h"
#include "sock/handover.h"
#include "util/text.h"

#include <unistd.h>

/* A handshake takes two round trips at most. Hosts are served meanwhile. */
#define HANDSHAKE_PATIENCE (500 * MSEC)

void nvl_tcp_hold_handshakes(struct nvl_transport *transport)
{
	nvl_handshaker_hold(&nvl_tcp_of(transport)->handshaker, HANDSHAKE_PATIENCE);
}

static void change_input(struct nvl_reactor *reactor, void *arg)
{
	const struct nvl_transport *transport = arg;

	nvl_list_for_each(qp, &transport->nvmf->groups[reactor->index].qpairs, struct nvl_qpair, link)
		if (qp->transport == transport)
			nvl_tcp_follow_input(nvl_conn_of(qp));
}

void nvl_tcp_set_input(struct nvl_transport *transport, enum nvl_tcp_input input)
{
	struct nvl_tcp_transport *tcp = nvl_tcp_of(transport);

	nvl_store(tcp->input, input);
	nvl_reactors_call(transport->nvmf->reactors, change_input, transport);
	if (input == NVL_TCP_READ_ALL)
		nvl_handshaker_release(&tcp->handshaker);
}

void nvl_tcp_save_port(const struct nvl_port *port, struct nvl_writer *writer)
{
	nvl_save_text(writer, "traddr", port->address.traddr);
	nvl_save_text(writer, "trsvcid", port->address.trsvcid);
}

static void save_conn(struct nvl_tcp_conn *conn, struct nvl_writer *writer)
{
	nvl_save_object(writer, NULL);
	nvl_tcp_save_port(&conn->qp.port, writer);
	nvl_sock_save(&conn->sock, writer);
	nvl_tcp_save_stream(conn, writer);
	nvl_qpair_save(&conn->qp, writer);
	nvl_save_end(writer);
}

void nvl_tcp_save(struct nvl_transport *transport, struct nvl_writer *writer)
{
	struct nvl_nvmf *nvmf = transport->nvmf;

	nvl_save_list(writer, "before_tls");
	nvl_handshaker_save(&nvl_tcp_of(transport)->handshaker, writer);
	nvl_save_end(writer);
	nvl_save_list(writer, "reactors");
	for (unsigned i = 0; i < nvmf->reactors->count; i++) {
		nvl_save_list(writer, NULL);
		nvl_list_for_each(qp, &nvmf->groups[i].qpairs, struct nvl_qpair, link) {
			if (qp->transport != transport)
				continue;
			nvl_sock_guard_held_sends(&nvl_conn_of(qp)->sock);
			if (nvl_qpair_is_carried(qp))
				save_conn(nvl_conn_of(qp), writer);
		}
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
}

struct restoration {
	struct nvl_tcp_transport *tcp;
	struct nvl_reader saved;
	nvl_tcp_find_port *find;
	void *arg;
};

static void give_up(int fd, const char *reason)
{
	union nvl_endpoint peer = { 0 };
	char name[NVL_ENDPOINT_TEXT_SIZE] = "";

	if (!getpeername(fd, &peer.any, &(socklen_t){ sizeof(peer) }))
		nvl_endpoint_format(&peer, name);
	nvl_handover_note_closed(nvl_tcp_ops.name, name, NULL, NULL, reason);
	if (fd >= 0)
		close(fd);
}

/* Takes the connection's descriptor, and returns its port. Without both, it gives the connection up. */
static struct nvl_tcp_port *take_socket(const struct restoration *all, struct nvl_reader saved, int *fd)
{
	struct nvl_address address = { 0 };

	NVL_TEXT_COPY(address.traddr, nvl_saved_text(saved, "traddr", sizeof(address.traddr)));
	NVL_TEXT_COPY(address.trsvcid, nvl_saved_text(saved, "trsvcid", sizeof(address.trsvcid)));

	struct nvl_port *port = all->find(all->arg, &address);

	*fd = nvl_saved_fd(saved, "socket");
	if (port && *fd >= 0)
		return nvl_container_of(port, struct nvl_tcp_port, base.port);
	give_up(*fd, port ? "its socket is missing" : "the target no longer listens on its address");
	return NULL;
}

static void restore_conn(const struct restoration *all, struct nvl_reactor *reactor, struct nvl_reader saved)
{
	int fd;
	struct nvl_tcp_port *port = take_socket(all, saved, &fd);
	struct nvl_tcp_conn *conn = port ? nvl_tcp_new_conn(port) : NULL;

	if (port && !conn)
		give_up(fd, "the target is out of memory");
	if (!conn)
		return;

	struct nvl_qpair *qp = &conn->qp;
	bool has_socket = nvl_sock_restore(&conn->sock, all->tcp->sockets, port->base.sock_kind, fd,
					   &nvl_tcp_handler, reactor, saved);

	nvl_tcp_describe(conn);

	bool has_queue = nvl_qpair_restore(qp, reactor, saved);

	if (has_socket && has_queue)
		nvl_tcp_restore_stream(conn, saved);
	if (has_socket && has_queue && !*saved.is_damaged) {
		nvl_sock_set_account(&conn->sock, (uint8_t)qp->host_hash);
		nvl_sock_attach(&conn->sock, reactor);
		return;
	}
	nvl_ip_note_closed(qp, *saved.is_damaged ? "its part of the handover record is damaged"
			       : has_socket	 ? "its controller or its commands could not be restored"
						 : "the target is out of memory");
	nvl_sock_end(&conn->sock, 0);
}

static void restore_on_reactor(struct nvl_reactor *reactor, void *arg)
{
	const struct restoration *all = arg;
	unsigned index = 0;

	nvl_for_each_saved(conns, all->saved, "reactors") {
		if (index++ % all->tcp->base.nvmf->reactors->count != reactor->index)
			continue;
		nvl_for_each_saved(item, conns, NULL) {
			struct nvl_reader saved = item;

			saved.is_damaged = &(bool){ false };
			restore_conn(all, reactor, saved);
		}
	}
}

void nvl_tcp_restore(struct nvl_transport *transport, struct nvl_reader saved, nvl_tcp_find_port *find,
		     void *arg)
{
	struct restoration all = { nvl_tcp_of(transport), saved, find, arg };

	nvl_store(all.tcp->input, NVL_TCP_READ_NONE);
	nvl_reactors_call(transport->nvmf->reactors, restore_on_reactor, &all);
	nvl_handshaker_hold(&all.tcp->handshaker, 0);
	nvl_for_each_saved(item, saved, "before_tls") {
		int fd;
		struct nvl_tcp_port *port = take_socket(&all, item, &fd);

		if (port && port->base.port.is_secure)
			nvl_handshaker_add(&all.tcp->handshaker, port, fd);
		else if (port)
			give_up(fd, "its listener no longer has secure_channel");
	}
}
