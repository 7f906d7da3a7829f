/* Sends replies and R2Ts. A request stores no encoded PDUs: they are built again for each send, and the bytes
 * that were already sent are skipped. */
#include "nvmf_tcp/conn.h"

#define REPLY_HOLD_MAX (25 * USEC)
#define BULK_HOLD_MAX (500 * USEC)

void nvl_tcp_queue(struct nvl_req *req)
{
	struct nvl_tcp_conn *conn = nvl_conn_of(req->qp);

	nvl_assert_on_reactor(conn->qp.group->reactor);
	if (nvl_list_empty(&conn->to_send)) {
		conn->sent_at = nvl_conn_now(conn);
		conn->bulk_replies = 0;
	}
	if (unlikely(conn->sock.read_ahead) && !req->to_host && req->len >= NVL_LARGE_TRANSFER)
		conn->bulk_replies++;
	else
		conn->bulk_replies = NVL_NOT_ONLY_BULK;
	nvl_list_append(&conn->to_send, &req->link);
	nvl_sock_want_send(&conn->sock);
}

static void *add_pdu(const struct nvl_tcp_conn *conn, struct nvl_gather *gather, uint32_t hlen, bool has_data)
{
	return nvl_gather_scratch(gather, nvl_pdu_head_size(conn->format, hlen, has_data));
}

static void gather_r2t(struct nvl_tcp_conn *conn, struct nvl_gather *gather, struct nvl_tcp_req *req)
{
	struct nvl_pdu_transfer *pdu = add_pdu(conn, gather, sizeof(*pdu), false);
	uint16_t tag = nvl_tcp_tag_of(conn, req);

	*pdu = (struct nvl_pdu_transfer){ .cccid = req->base.cmd.cid, .ttag = tag, .r2tl = req->base.len };
	nvl_pdu_seal(conn->format, pdu, NVL_PDU_R2T, 0, sizeof(*pdu), 0);
}

static void gather_data(struct nvl_tcp_conn *conn, struct nvl_gather *gather, struct nvl_tcp_req *req,
			uint8_t flags)
{
	struct nvl_pdu_transfer *pdu = add_pdu(conn, gather, sizeof(*pdu), true);

	*pdu = (struct nvl_pdu_transfer){ .cccid = req->base.cmd.cid, .datal = req->base.len };
	nvl_pdu_seal(conn->format, pdu, NVL_PDU_C2H_DATA, flags, sizeof(*pdu), req->base.len);
	nvl_gather_data(gather, req->base.data, req->base.len, req->base.buf);
	if (conn->format.digests & NVL_PDU_DDGST) {
		if (!req->has_digest)
			req->digest = nvl_digest(req->base.data, req->base.len);
		req->has_digest = true;
		memcpy(nvl_gather_scratch(gather, NVL_DIGEST_SIZE), &req->digest, NVL_DIGEST_SIZE);
	}
}

static void gather_reply(struct nvl_tcp_conn *conn, struct nvl_gather *gather, struct nvl_tcp_req *req)
{
	if (req->base.to_host) {
		bool ends_it = nvl_tcp_data_ends_command(conn, &req->base);

		gather_data(conn, gather, req, NVL_PDU_LAST | (ends_it ? NVL_PDU_SUCCESS : 0));
		if (ends_it)
			return;
	}

	struct nvl_pdu_response *pdu = add_pdu(conn, gather, sizeof(*pdu), false);

	pdu->cqe = req->base.cqe;
	nvl_pdu_seal(conn->format, pdu, NVL_PDU_RESPONSE, 0, sizeof(*pdu), 0);
}

static bool borrow(struct nvl_req *req, struct nvl_gather *gather)
{
	struct nvl_region *region;
	bool is_lent = nvl_req_borrow(req, &region);

	if (likely(is_lent))
		nvl_gather_note_loan(gather, region, req->data, req->len);
	return is_lent;
}

static void gather_requests(struct nvl_tcp_conn *conn, struct nvl_gather *gather, uint32_t most)
{
	for (struct nvl_list *last = &conn->to_send;
	     last->next != &conn->to_send && conn->gathered < most && nvl_gather_has_room(gather);) {
		struct nvl_tcp_req *req = nvl_container_of(last->next, struct nvl_tcp_req, base.link);
		size_t before = gather->bytes;

		nvl_req_prefetch(req->base.link.next);

		bool has_data = req->base.borrows ? borrow(&req->base, gather) : true;

		if (unlikely(!has_data)) {
			nvl_list_remove(&req->base.link);
			nvl_req_advance(&req->base);
			continue;
		}
		if (req->base.state == NVL_REQ_REPLYING)
			gather_reply(conn, gather, req);
		else
			gather_r2t(conn, gather, req);
		req->wire_bytes = (uint32_t)(gather->bytes - before);
		conn->gathered++;
		last = &req->base.link;
	}
	if (unlikely(conn->first_sent))
		nvl_gather_skip(gather, conn->first_sent);
}

/* Replies wait briefly when more input is about to come, because one send for all of them is cheaper for both
 * ends. That is so if a command's capsule has arrived only in part. It is also so for large writes while the
 * host still owes the data of more of them than are waiting here, since it then has enough to do. Beside
 * small commands, such a wait was measured to slow the writer down. */
static bool is_worth_waiting(const struct nvl_tcp_conn *conn)
{
	uint64_t longest = conn->receiving && !conn->receiving->awaits_data ? REPLY_HOLD_MAX : 0;

	if (unlikely(conn->bulk_replies < conn->awaited_reqs) && !nvl_sock_is_contended(&conn->sock))
		longest = BULK_HOLD_MAX;
	return longest && conn->phase == NVL_TCP_OPEN && !nvl_list_empty(&conn->to_send) &&
	       nvl_conn_now(conn) < conn->sent_at + longest;
}

/* A queue pair that is finishing need not wait for the host to close, once the host has every reply. */
static void finish_sending(struct nvl_tcp_conn *conn)
{
	bool is_acknowledged = nvl_sock_finish_sending(&conn->sock);

	if (is_acknowledged && conn->qp.finishing)
		nvl_qpair_close(&conn->qp);
}

void nvl_tcp_gather(struct nvl_sock *sock, struct nvl_gather *gather)
{
	struct nvl_tcp_conn *conn = nvl_container_of(sock, struct nvl_tcp_conn, sock);

	nvl_assert_on_reactor(conn->qp.group->reactor);
	if (unlikely(is_worth_waiting(conn)))
		nvl_sock_send_later(sock);
	else if (likely(conn->phase == NVL_TCP_OPEN && !conn->control_len))
		gather_requests(conn, gather, UINT32_MAX);
	else if (conn->first_sent) /* a termination cannot begin in the middle of a PDU */
		gather_requests(conn, gather, 1);
	else if (conn->control_len)
		memcpy(nvl_gather_scratch(gather, conn->control_len), conn->control, conn->control_len);
	else if (conn->phase == NVL_TCP_ENDING)
		finish_sending(conn);
}

size_t nvl_tcp_next_size(struct nvl_sock *sock)
{
	struct nvl_tcp_conn *conn = nvl_container_of(sock, struct nvl_tcp_conn, sock);
	const struct nvl_req *req = nvl_list_first(&conn->to_send, struct nvl_req, link);

	return req && req->to_host ? req->len : 0;
}

static void await_data(struct nvl_tcp_conn *conn, struct nvl_tcp_req *req)
{
	if (!conn->awaited_reqs++)
		conn->data_at = nvl_conn_now(conn);
	conn->awaited_bytes += req->base.len;
	req->awaits_data = true;
	nvl_tcp_plan_reads(conn);
}

/* Handles a partial send: `bytes` of the first request were sent, and nothing of the other gathered requests.
 * Blocks that were borrowed from a RAM disk must be returned in this turn. */
static NVL_COLD void keep_unsent(struct nvl_tcp_conn *conn, size_t bytes)
{
	conn->first_sent = (uint32_t)bytes;
	for (struct nvl_list *link = conn->to_send.next; conn->gathered;
	     conn->gathered--, link = link->next, bytes = 0) {
		struct nvl_tcp_req *req = nvl_container_of(link, struct nvl_tcp_req, base.link);

		if (!req->base.borrows)
			continue;
		/* An unsent request borrows its blocks again later, and they may have changed by then. */
		req->has_digest &= bytes > 0;
		if (!nvl_req_end_loan(&req->base, bytes ? NVL_LOAN_PARTLY_SENT : NVL_LOAN_UNUSED))
			nvl_sock_end(&conn->sock, ENOMEM);
	}
}

static void retire_requests(struct nvl_tcp_conn *conn, size_t bytes)
{
	bytes += conn->first_sent;
	conn->first_sent = 0;
	for (; conn->gathered; conn->gathered--) {
		struct nvl_tcp_req *req = nvl_container_of(conn->to_send.next, struct nvl_tcp_req, base.link);

		nvl_req_prefetch(req->base.link.next);
		if (unlikely(bytes < req->wire_bytes)) {
			keep_unsent(conn, bytes);
			return;
		}
		bytes -= req->wire_bytes;
		nvl_list_remove(&req->base.link);
		req->has_digest = false;
		if (req->base.borrows)
			nvl_req_end_loan(&req->base, NVL_LOAN_SENT);
		if (req->base.state == NVL_REQ_REPLYING)
			nvl_req_release(&req->base);
		else
			await_data(conn, req);
	}
}

bool nvl_tcp_sent(struct nvl_sock *sock, size_t bytes)
{
	struct nvl_tcp_conn *conn = nvl_container_of(sock, struct nvl_tcp_conn, sock);

	if (bytes)
		conn->sent_at = nvl_conn_now(conn);
	if (unlikely(!nvl_timer_armed(&conn->watchdog)))
		nvl_tcp_watch(conn);
	if (unlikely(sock->send_queue.account !=
		     (uint8_t)conn->qp.host_hash)) /* Connect has named the host */
		nvl_sock_set_account(sock, (uint8_t)conn->qp.host_hash);
	if (likely(conn->gathered)) {
		retire_requests(conn, bytes);
	} else {
		conn->control_len -= (uint32_t)bytes;
		memmove(conn->control, conn->control + bytes, conn->control_len);
	}
	return !nvl_list_empty(&conn->to_send) || conn->control_len || conn->phase == NVL_TCP_ENDING;
}
