/* Sends commands and their data. As in the target, a PDU is built again for each send, and the bytes that
 * were already sent are skipped. */
#include "nvme/tcp.h"

void nvl_host_queue_pdu(struct nvl_host_conn *conn, struct nvl_host_req *req)
{
	nvl_list_append(&conn->to_send, &req->link);
	if (likely(conn->in_group))
		nvl_sock_want_send(&conn->sock);
}

void nvl_host_submit(struct nvl_nvme_queue *queue, const struct nvl_sqe *sqe, void *data, uint32_t len)
{
	struct nvl_host_conn *conn = nvl_host_conn_of(queue);
	struct nvl_host_req *req = &conn->reqs[sqe->cid];

	/* The command is issued again on the next connection. */
	if (unlikely(conn->phase != NVL_HOST_OPEN))
		return;
	*req = (struct nvl_host_req){ .sqe = *sqe, .data = data, .len = len, .active = true };

	bool reads = nvl_host_req_reads(req);
	bool in_capsule = len && !reads && (len <= conn->capsule_data || sqe->opcode == NVL_OPC_FABRICS);

	req->sqe.flags |= NVL_SQE_USES_SGL;
	req->sqe.sgl = (struct nvl_sgl){ .length = len,
					 .type = in_capsule ? NVL_SGL_IN_CAPSULE : NVL_SGL_TRANSPORT };
	req->granted = in_capsule ? len : 0;
	if (reads) {
		conn->reads++;
		conn->read_bytes += len;
		nvl_host_plan_reads(conn);
	}
	nvl_host_queue_pdu(conn, req);
}

/* Returns the length of the data in the request's next PDU. */
static uint32_t data_len(const struct nvl_host_conn *conn, const struct nvl_host_req *req)
{
	return req->announced ? NVL_MIN(req->granted - req->moved, conn->h2c_data_max) : req->granted;
}

static void gather_pdu(struct nvl_host_conn *conn, struct nvl_gather *gather, struct nvl_host_req *req)
{
	uint32_t len = data_len(conn, req);

	if (likely(!req->announced)) {
		struct nvl_pdu_command *pdu =
			nvl_gather_scratch(gather, nvl_pdu_head_size(conn->format, sizeof(*pdu), len));

		pdu->sqe = req->sqe;
		nvl_pdu_seal(conn->format, pdu, NVL_PDU_COMMAND, 0, sizeof(*pdu), len);
	} else {
		struct nvl_pdu_transfer *pdu =
			nvl_gather_scratch(gather, nvl_pdu_head_size(conn->format, sizeof(*pdu), true));

		*pdu = (struct nvl_pdu_transfer){
			.cccid = req->sqe.cid, .ttag = req->tag, .datao = req->moved, .datal = len
		};
		nvl_pdu_seal(conn->format, pdu, NVL_PDU_H2C_DATA,
			     req->moved + len == req->granted ? NVL_PDU_LAST : 0, sizeof(*pdu), len);
	}
	if (!len)
		return;
	nvl_gather_data(gather, req->data + req->moved, len, NULL);
	if (conn->format.digests & NVL_PDU_DDGST) {
		if (!req->has_digest)
			req->digest = nvl_digest(req->data + req->moved, len);
		req->has_digest = true;
		memcpy(nvl_gather_scratch(gather, NVL_DIGEST_SIZE), &req->digest, NVL_DIGEST_SIZE);
	}
}

void nvl_host_gather(struct nvl_sock *sock, struct nvl_gather *gather)
{
	struct nvl_host_conn *conn = nvl_host_on(sock);

	if (unlikely(conn->phase != NVL_HOST_OPEN))
		return;
	for (struct nvl_list *link = conn->to_send.next;
	     link != &conn->to_send && nvl_gather_has_room(gather); link = link->next) {
		struct nvl_host_req *req = nvl_container_of(link, struct nvl_host_req, link);
		size_t before = gather->bytes;

		gather_pdu(conn, gather, req);
		req->wire_bytes = (uint32_t)(gather->bytes - before);
		conn->gathered++;
	}
	if (unlikely(conn->first_sent) && conn->gathered)
		nvl_gather_skip(gather, conn->first_sent);
}

bool nvl_host_sent(struct nvl_sock *sock, size_t bytes)
{
	struct nvl_host_conn *conn = nvl_host_on(sock);

	for (bytes += conn->first_sent; conn->gathered; conn->gathered--) {
		struct nvl_host_req *req = nvl_container_of(conn->to_send.next, struct nvl_host_req, link);

		req->sent_before = sock->zerocopy.next_number;
		if (unlikely(bytes < req->wire_bytes))
			break;
		bytes -= req->wire_bytes;
		req->moved += data_len(conn, req);
		req->announced = true;
		req->has_digest = false;
		nvl_list_remove(&req->link);
		if (unlikely(req->moved < req->granted))
			nvl_list_append(&conn->to_send, &req->link);
	}
	conn->first_sent = (uint32_t)bytes;
	conn->gathered = 0;
	return !nvl_list_empty(&conn->to_send);
}
