/* Opens and closes a connection, and pumps it while no reactor polls it. */
#include "nvme/tcp.h"

#include "nvme/own_stalls.h"
#include "util/log.h"

#include <unistd.h>

#define PUMP_BYTES (8 * KIB)
#define PUMP_PDUS 4
/* After a reset, packets are left only in a queue of the NIC. Linux resets a NIC that is stuck for 5 s. */
#define SENDS_END_WITHIN (30 * SEC)

void nvl_host_break(struct nvl_host_conn *conn, const char *reason)
{
	if (conn->phase == NVL_HOST_BROKEN || conn->phase == NVL_HOST_CLOSED)
		return;
	conn->phase = NVL_HOST_BROKEN;
	if (conn->in_group) {
		nvl_sock_end(&conn->sock, ECONNABORTED);
		nvl_defer(conn->base.reactor, &conn->closer);
	}
	nvl_nvme_report_link_error(conn->base.ctrlr, reason);
}

static void ended(struct nvl_sock *sock, int error)
{
	nvl_host_break(nvl_host_on(sock), error ? strerrordesc_np(error) : "it closed the connection");
}

void nvl_host_leave(struct nvl_nvme_queue *queue)
{
	struct nvl_host_conn *conn = nvl_host_conn_of(queue);

	if (conn->phase == NVL_HOST_CLOSED)
		return;
	conn->phase = NVL_HOST_CLOSED;
	nvl_list_remove(&conn->closer.link);
	/* Reset a failed connection, which discards unsent data. Otherwise an old write could reach the
	 * target after the same write has been retried on a new connection. */
	if (nvl_load(queue->ctrlr->link.error))
		setsockopt(conn->sock.fd, SOL_SOCKET, SO_LINGER, &(struct linger){ .l_onoff = 1 },
			   sizeof(struct linger));
	if (conn->in_group) {
		nvl_sock_close(&conn->sock);
		nvl_list_remove(&conn->completer.link);
	} else {
		nvl_tls_free(conn->sock.tls);
		close(conn->sock.fd);
	}
	conn->in_group = false;
}

void nvl_host_await_sends(struct nvl_nvme_queue *queue)
{
	bool are_over = nvl_zerocopy_await_reports(&nvl_host_conn_of(queue)->sock.zerocopy, SENDS_END_WITHIN);

	if (!are_over)
		nvl_warn("controller %s: the kernel still has packets of queue %u, %u s after it was reset",
			 queue->ctrlr->address, queue->qid, (unsigned)(SENDS_END_WITHIN / SEC));
}

static void close_broken(struct nvl_task *task)
{
	nvl_host_leave(&nvl_container_of(task, struct nvl_host_conn, closer)->base);
}

void nvl_host_enter(struct nvl_host_conn *conn, struct nvl_sock_layer *sockets)
{
	static const struct nvl_sock_handler handler = {
		.receive = nvl_host_receive, .gather = nvl_host_gather, .sent = nvl_host_sent, .ended = ended
	};

	if (conn->phase != NVL_HOST_OPEN)
		return;
	nvl_sock_open_outgoing(&conn->sock, sockets, conn->sock.fd, conn->sock.tls, &handler);
	conn->sock.zerocopy.on_release = &conn->completer;
	conn->in_group = true;
	nvl_sock_attach(&conn->sock, conn->base.reactor);
}

struct nvl_nvme_queue *nvl_host_alloc_queue(struct nvl_nvme_ctrlr *ctrlr, uint16_t qid, uint16_t entries,
					    NVL_UNUSED int node)
{
	struct nvl_host_conn *conn = nvl_alloc_lines(sizeof(*conn) + entries * sizeof(conn->reqs[0]));

	if (!conn)
		return NULL;
	conn->base = (struct nvl_nvme_queue){
		.ctrlr = ctrlr, .transport = ctrlr->transport, .qid = qid, .entries = entries
	};
	return &conn->base;
}

static void check_result(struct nvl_host_conn *conn, ssize_t result)
{
	if (!result || (result < 0 && errno != EAGAIN && errno != EINTR))
		ended(&conn->sock, result ? errno : 0);
}

static ssize_t send_parts(struct nvl_host_conn *conn, struct iovec *parts, size_t count)
{
	uint8_t wire[NVL_TLS_WIRE_MIN];

	return conn->sock.tls
		       ? nvl_tls_send(conn->sock.tls, parts, count, wire, sizeof(wire))
		       : sendmsg(conn->sock.fd, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = count },
				 MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void pump_out(struct nvl_host_conn *conn)
{
	struct iovec parts[PUMP_PDUS * NVL_GATHER_STEP_PARTS];
	uint8_t scratch[PUMP_PDUS * NVL_GATHER_STEP_BYTES];
	struct nvl_gather gather = { .parts = parts,
				     .next = parts,
				     .parts_end = parts + NVL_COUNT(parts),
				     .scratch_start = scratch,
				     .scratch = scratch,
				     .scratch_end = scratch + sizeof(scratch),
				     .budget = SIZE_MAX };

	if (conn->sock.tls && nvl_tls_flush(conn->sock.tls)) {
		check_result(conn, -1);
		return;
	}
	nvl_host_gather(&conn->sock, &gather);
	if (!gather.bytes)
		return;

	ssize_t sent = send_parts(conn, gather.parts, (size_t)(gather.next - gather.parts));

	check_result(conn, sent);
	nvl_host_sent(&conn->sock, (size_t)NVL_MAX(sent, 0));
}

static void decrypt(struct nvl_host_conn *conn, const uint8_t *records, size_t len)
{
	uint8_t input[PUMP_BYTES];
	ssize_t got;

	nvl_tls_feed(conn->sock.tls, records, len);
	while ((got = nvl_tls_read(conn->sock.tls, &(struct iovec){ input, sizeof(input) }, 1)) > 0)
		nvl_host_receive(&conn->sock, &(struct nvl_received){ .data = input, .len = (size_t)got });
	check_result(conn, got);
}

static void pump(struct nvl_host_conn *conn)
{
	uint8_t input[PUMP_BYTES];

	if (conn->phase != NVL_HOST_HANDSHAKE && conn->phase != NVL_HOST_OPEN)
		return;
	pump_out(conn);

	ssize_t got = recv(conn->sock.fd, input, sizeof(input), 0);

	check_result(conn, got);
	if (got > 0 && conn->sock.tls)
		decrypt(conn, input, (size_t)got);
	else if (got > 0)
		nvl_host_receive(&conn->sock, &(struct nvl_received){ .data = input, .len = (size_t)got });
}

/* Returns nothing for a connection in a socket group, which completes its commands as their responses
 * arrive. */
unsigned nvl_host_reap(struct nvl_nvme_queue *queue, struct nvl_cqe *cqes, unsigned room)
{
	struct nvl_host_conn *conn = nvl_host_conn_of(queue);
	unsigned count = 0;

	if (likely(conn->in_group))
		return 0;
	if (!conn->answer_count)
		pump(conn);
	while (count < room && conn->answer_count)
		cqes[count++] = conn->answers[--conn->answer_count];
	return count;
}

/* Pumps once. Returns whether the wait for ICResp is over. */
static bool poll_handshake(struct nvl_host_conn *conn)
{
	pump(conn);
	return conn->phase != NVL_HOST_HANDSHAKE || nvl_nvme_is_cancelled(conn->base.ctrlr);
}

int nvl_host_handshake(struct nvl_host_conn *conn, int fd, struct nvl_tls *tls, uint8_t digests,
		       uint64_t timeout, struct nvl_error *err)
{
	struct nvl_nvme_ctrlr *ctrlr = conn->base.ctrlr;
	struct nvl_pdu_handshake request = {
		.header = { .type = NVL_PDU_IC_REQ, .hlen = sizeof(request), .plen = sizeof(request) },
		.dgst = digests,
	};

	/* Leave `base` as it is, because the reactor continues to queue I/O there. */
	memset(&conn->base + 1, 0,
	       sizeof(*conn) - sizeof(conn->base) + conn->base.entries * sizeof(conn->reqs[0]));
	conn->phase = NVL_HOST_HANDSHAKE;
	conn->format.digests = digests;
	conn->capsule_data = conn->base.qid ? ctrlr->link.capsule_data : NVL_ADMIN_CAPSULE_DATA;
	conn->sock.fd = fd;
	conn->sock.tls = tls;
	conn->closer.run = close_broken;
	conn->completer.run = nvl_host_complete_answered;
	nvl_list_init(&conn->to_send);
	nvl_list_init(&conn->answered);
	check_result(conn, send_parts(conn, &(struct iovec){ &request, sizeof(request) }, 1));
	nvl_nvme_wait_until(ctrlr, poll_handshake(conn), timeout);
	if (conn->phase == NVL_HOST_HANDSHAKE)
		nvl_host_break(conn, "it does not answer");
	if (conn->phase != NVL_HOST_OPEN)
		return nvl_fail(err, ECONNABORTED, "the handshake with %s failed: %s", ctrlr->address,
				nvl_load(ctrlr->link.error));
	return 0;
}
