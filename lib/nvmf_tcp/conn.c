/* A connection's life: its start, its moves between reactors, its timeouts and its end. */
#include "nvmf_tcp/conn.h"

#include "util/log.h"

#include <stdlib.h>
#include <unistd.h>

#define WATCH_PERIOD (250 * MSEC)
/* Closing with unread input resets the connection, and the host may lose our last bytes. So it closes first.
 */
#define ENDING_TIME (1 * SEC)

static struct nvl_tcp_conn *conn_of_sock(struct nvl_sock *sock)
{
	return nvl_container_of(sock, struct nvl_tcp_conn, sock);
}

void nvl_tcp_watch(struct nvl_tcp_conn *conn)
{
	if (!nvl_timer_armed(&conn->watchdog))
		nvl_after(conn->qp.group->reactor, &conn->watchdog, WATCH_PERIOD);
}

/* What the host owes us and has owed for longest, with the time since when; NULL if nothing. */
static const char *oldest_debt(const struct nvl_tcp_conn *conn, uint64_t *since)
{
	const char *debt = NULL;

	*since = UINT64_MAX;
	if (conn->reader.stage != NVL_READ_HEADER || conn->reader.have) {
		debt = "it sent only part of a PDU";
		*since = conn->received_at;
	}
	if (conn->awaited_reqs && conn->data_at < *since) {
		debt = "it withheld the data of a write";
		*since = conn->data_at;
	}
	if (!nvl_list_empty(&conn->to_send) && conn->sent_at < *since) {
		debt = "it has stopped reading";
		*since = conn->sent_at;
	}
	return debt;
}

static void check_on_host(struct nvl_timer *timer)
{
	struct nvl_tcp_conn *conn = nvl_container_of(timer, struct nvl_tcp_conn, watchdog);
	uint32_t timeout = conn->qp.transport->opts.data_timeout_sec;
	uint64_t since;
	const char *debt = oldest_debt(conn, &since);

	if (conn->phase == NVL_TCP_ENDING) {
		if (nvl_conn_now(conn) >= conn->ending_since + ENDING_TIME)
			nvl_qpair_close(&conn->qp);
		else
			nvl_tcp_watch(conn);
	} else if (debt && nvl_conn_now(conn) >= since + timeout * SEC) {
		nvl_warn_limited("%s: closing queue %u: %s for data_timeout_sec, %u s", conn->qp.name,
				 conn->qp.qid, debt, timeout);
		nvl_qpair_close(&conn->qp);
	} else if (debt) {
		nvl_tcp_watch(conn);
	}
}

void nvl_tcp_end(struct nvl_tcp_conn *conn)
{
	if (conn->phase == NVL_TCP_ENDING)
		return;
	conn->phase = NVL_TCP_ENDING;
	conn->ending_since = nvl_conn_now(conn);
	conn->sock.direct_len = 0;
	nvl_tcp_watch(conn);
	nvl_sock_want_send(&conn->sock);
}

static void socket_ended(struct nvl_sock *sock, int error)
{
	struct nvl_tcp_conn *conn = conn_of_sock(sock);

	if (error && error != ECONNRESET && error != EPIPE)
		nvl_warn_limited("%s: queue %u is lost: %s", conn->qp.name, conn->qp.qid,
				 strerrordesc_np(error));
	nvl_qpair_close(&conn->qp);
}

/* At once: a move can be tried more often than the watchdog looks, and must not put that off for ever. */
static void resume_watching(struct nvl_tcp_conn *conn)
{
	nvl_after(conn->qp.group->reactor, &conn->watchdog, 0);
}

static bool move(struct nvl_sock *sock, struct nvl_reactor *to)
{
	struct nvl_tcp_conn *conn = conn_of_sock(sock);

	nvl_timer_cancel(&conn->qp.group->reactor->timers, &conn->watchdog);
	if (nvl_qpair_move(&conn->qp, to))
		return true;
	resume_watching(conn);
	return false;
}

static const struct nvl_sock_handler handler = {
	.receive = nvl_tcp_receive,
	.gather = nvl_tcp_gather,
	.sent = nvl_tcp_sent,
	.ended = socket_ended,
	.move = move,
};

static void arrive(struct nvl_qpair *qp)
{
	nvl_debug(NVL_DEBUG_NVMF_TCP, "%s: now on core %u", qp->name, qp->group->reactor->core.id);
	resume_watching(nvl_conn_of(qp));
	nvl_sock_attach(&nvl_conn_of(qp)->sock, qp->group->reactor);
}

static void finish(struct nvl_qpair *qp)
{
	if (qp->ctrlr && qp->qid)
		nvl_tcp_end(nvl_conn_of(qp));
	else
		nvl_qpair_close(qp);
}

static void close_conn(struct nvl_qpair *qp)
{
	struct nvl_tcp_conn *conn = nvl_conn_of(qp);

	nvl_timer_cancel(&qp->group->reactor->timers, &conn->watchdog);
	nvl_sock_close(&conn->sock);
	while (nvl_list_pop(&conn->to_send))
		continue;
}

static void free_conn(struct nvl_qpair *qp)
{
	struct nvl_tcp_transport *tcp = nvl_tcp_of(qp->transport);

	free(nvl_conn_of(qp));
	nvl_atomic_add(tcp->connections, -1);
}

static uint32_t napi_id(const struct nvl_qpair *qp)
{
	return nvl_load(nvl_conn_of(qp)->sock.napi_id);
}

const struct nvl_transport_ops nvl_tcp_ops = {
	.name = "TCP",
	.wire_type = NVL_WIRE_TRTYPE_TCP,
	.req_size = sizeof(struct nvl_tcp_req),
	.fetch = nvl_tcp_queue,
	.reply = nvl_tcp_queue,
	.arrive = arrive,
	.finish = finish,
	.close = close_conn,
	.free = free_conn,
	.napi_id = napi_id,
};

static void refuse(int fd, const char *reason)
{
	union nvl_endpoint peer = { 0 };
	char name[NVL_ENDPOINT_TEXT_SIZE];

	getpeername(fd, &peer.any, &(socklen_t){ sizeof(peer) });
	nvl_warn_limited("%s: refused: %s", nvl_endpoint_format(&peer, name), reason);
	close(fd);
}

void nvl_tcp_serve(struct nvl_tcp_port *port, int fd)
{
	struct nvl_tcp_transport *tcp = nvl_tcp_of(port->port.transport);

	if (nvl_load(tcp->connections) >= tcp->base.opts.max_connections) {
		refuse(fd, "the transport has max_connections already");
		return;
	}

	struct nvl_tcp_conn *conn = nvl_alloc_lines(sizeof(*conn));

	if (!conn || !nvl_qpair_init(&conn->qp, &port->port)) {
		free(conn);
		refuse(fd, "the target is out of memory");
		return;
	}

	struct nvl_reactor *reactor = nvl_sock_open(&conn->sock, tcp->sockets, port->sock_kind, fd, &handler);

	conn->c2h_success = tcp->opts.c2h_success;
	conn->reader.from_host = true;
	conn->watchdog.fire = check_on_host;
	nvl_list_init(&conn->to_send);
	nvl_tcp_describe(&conn->sock.local, &conn->qp.local);
	nvl_tcp_describe(&conn->sock.peer, &conn->qp.peer);
	nvl_endpoint_format(&conn->sock.peer, conn->qp.name);
	nvl_atomic_add(tcp->connections, 1);
	nvl_qpair_launch(&conn->qp, reactor);
}
