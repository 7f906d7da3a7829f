/* Handles the PDUs that the target sends. Every field is checked, and an invalid PDU ends the connection. */
#include "nvme/tcp.h"

#include "util/log.h"

#include <sys/socket.h>

#define H2C_DATA_MIN 4096U

#define TRANSFER(field) offsetof(struct nvl_pdu_transfer, field)
#define HANDSHAKE(field) offsetof(struct nvl_pdu_handshake, field)
#define RESPONSE_CID offsetof(struct nvl_pdu_response, cqe.cid)

static NVL_COLD void terminate(struct nvl_host_conn *conn, enum nvl_term_status status, uint32_t information,
			       const char *reason)
{
	const struct nvl_pdu_reader *reader = &conn->reader;
	struct nvl_pdu_term term = nvl_pdu_termination(reader, status, information);
	struct iovec parts[] = { { &term, sizeof(term) }, { (void *)reader->header, reader->header_bytes } };

	nvl_warn_limited("controller %s: ending queue %u over a PDU of type %#x: %s",
			 conn->base.ctrlr->address, conn->base.qid, reader->header->type, reason);
	/* Tell the target why, unless another PDU is partly sent. The send may fail without harm. */
	if (!conn->first_sent)
		sendmsg(conn->sock.fd, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 2 },
			MSG_DONTWAIT | MSG_NOSIGNAL);
	nvl_host_break(conn, conn->phase == NVL_HOST_HANDSHAKE ? "its answer is no valid NVMe/TCP handshake"
							       : "it broke the protocol");
}

static NVL_COLD void take_handshake(struct nvl_host_conn *conn, const struct nvl_pdu_handshake *pdu)
{
	if (pdu->pfv) {
		terminate(conn, NVL_FES_UNSUPPORTED, HANDSHAKE(pfv), "its format version is unknown");
	} else if (pdu->cpda > NVL_PDU_ALIGNMENT_MAX) {
		terminate(conn, NVL_FES_HEADER_FIELD, HANDSHAKE(cpda), "its data alignment is above 128");
	} else if (pdu->maxh2cdata < H2C_DATA_MIN || pdu->maxh2cdata % 4) {
		terminate(conn, NVL_FES_HEADER_FIELD, HANDSHAKE(maxh2cdata), "its MAXH2CDATA is not valid");
	} else if ((pdu->dgst & (NVL_PDU_HDGST | NVL_PDU_DDGST)) != conn->format.digests) {
		nvl_host_break(conn, "it does not use the digests that were asked for");
	} else {
		conn->format.alignment = (uint8_t)((pdu->cpda + 1) * 4);
		conn->reader.digests = conn->format.digests;
		conn->h2c_data_max = pdu->maxh2cdata;
		conn->phase = NVL_HOST_OPEN;
	}
}

/* Finds the command that a PDU refers to. It must be outstanding and have nothing left to send; otherwise the
 * connection is terminated. */
static struct nvl_host_req *find(struct nvl_host_conn *conn, uint16_t cid, uint32_t field)
{
	if (likely(cid < conn->base.entries && conn->reqs[cid].active &&
		   !nvl_list_linked(&conn->reqs[cid].link)))
		return &conn->reqs[cid];
	terminate(conn, NVL_FES_HEADER_FIELD, field, "no command with its ID awaits an answer");
	return NULL;
}

static void complete(struct nvl_host_conn *conn, struct nvl_host_req *req, struct nvl_cqe cqe)
{
	req->active = false;
	if (nvl_host_req_reads(req)) {
		conn->reads--;
		conn->read_bytes -= req->len;
	}
	if (unlikely(req->damaged) && !(cqe.status >> 1))
		cqe.status = NVL_SC_TRANSIENT_TRANSPORT << 1;
	if (likely(conn->in_group))
		nvl_nvme_queue_complete(&conn->base, &cqe, conn->base.reactor->now);
	else if (conn->answer_count < NVL_COUNT(conn->answers))
		conn->answers[conn->answer_count++] = cqe;
}

static bool is_still_sent_from(const struct nvl_host_conn *conn, const struct nvl_host_req *req)
{
	return nvl_zerocopy_has_send_before(&conn->sock.zerocopy, req->sent_before) && req->moved &&
	       !nvl_host_req_reads(req);
}

void nvl_host_complete_answered(struct nvl_task *task)
{
	struct nvl_host_conn *conn = nvl_container_of(task, struct nvl_host_conn, completer);
	struct nvl_list due;

	nvl_list_take_all(&due, &conn->answered);
	nvl_list_drain(req, &due, struct nvl_host_req, link) {
		if (conn->phase != NVL_HOST_OPEN || is_still_sent_from(conn, req))
			nvl_list_append(&conn->answered, &req->link);
		else
			complete(conn, req, req->cqe);
	}
}

static void take_response(struct nvl_host_conn *conn, const struct nvl_pdu_response *pdu)
{
	struct nvl_host_req *req = find(conn, pdu->cqe.cid, RESPONSE_CID);

	if (unlikely(!req))
		return;
	if (unlikely(req->moved != req->len && !(pdu->cqe.status >> 1))) {
		terminate(conn, NVL_FES_SEQUENCE, 0, "it reports success before all data has moved");
	} else if (unlikely(is_still_sent_from(conn, req))) {
		req->cqe = pdu->cqe;
		nvl_list_append(&conn->answered, &req->link);
	} else {
		complete(conn, req, pdu->cqe);
	}
}

static void take_data_header(struct nvl_host_conn *conn, const struct nvl_pdu_transfer *pdu)
{
	struct nvl_host_req *req = find(conn, pdu->cccid, TRANSFER(cccid));

	if (unlikely(!req))
		return;
	conn->ends_command = pdu->header.flags & NVL_PDU_SUCCESS;
	if (unlikely(!nvl_host_req_reads(req))) {
		terminate(conn, NVL_FES_SEQUENCE, 0, "its command reads nothing");
	} else if (unlikely(!pdu->datal || pdu->datal != conn->reader.data_len)) {
		terminate(conn, NVL_FES_HEADER_FIELD, TRANSFER(datal),
			  "its data length is 0 or not what it carries");
	} else if (unlikely(pdu->datao != req->moved || pdu->datal > req->len - req->moved)) {
		terminate(conn, NVL_FES_OUT_OF_RANGE, 0, "its data is out of order, or outside its command");
	} else if (unlikely(conn->ends_command && pdu->datal != req->len - req->moved)) {
		terminate(conn, NVL_FES_SEQUENCE, 0, "it reports success before all data has moved");
	} else {
		conn->receiving = req;
		conn->reader.data = req->data + req->moved;
	}
}

static void finish_data(struct nvl_host_conn *conn)
{
	struct nvl_host_req *req = conn->receiving;

	if (unlikely(conn->reader.data_damaged)) {
		nvl_warn_limited("controller %s: queue %u, command %u: the data digest is wrong",
				 conn->base.ctrlr->address, conn->base.qid, req->sqe.cid);
		req->damaged = true;
		/* End the connection instead of failing an admin command. Admin commands are not retried, and
		 * a failed Identify would be mistaken for a lost namespace. */
		if (!conn->base.qid)
			nvl_host_break(conn, "the data of an admin command arrived damaged");
	}
	req->moved += conn->reader.data_len;
	if (conn->ends_command && likely(conn->phase == NVL_HOST_OPEN))
		complete(conn, req, (struct nvl_cqe){ .cid = req->sqe.cid });
}

static void take_r2t(struct nvl_host_conn *conn, const struct nvl_pdu_transfer *pdu)
{
	struct nvl_host_req *req = find(conn, pdu->cccid, TRANSFER(cccid));

	if (unlikely(!req))
		return;
	if (unlikely(nvl_host_req_reads(req) || !pdu->r2tl || pdu->r2to != req->moved ||
		     pdu->r2tl > req->len - req->moved)) {
		terminate(conn, NVL_FES_OUT_OF_RANGE, 0,
			  "it asks for data that its command does not have next");
		return;
	}
	req->tag = pdu->ttag;
	req->granted = req->moved + pdu->r2tl;
	nvl_host_queue_pdu(conn, req);
}

static void take_header(struct nvl_host_conn *conn)
{
	const void *pdu = conn->reader.header;
	uint8_t type = conn->reader.header->type;

	if (unlikely(type == NVL_PDU_C2H_TERM)) {
		nvl_warn_limited("controller %s ended queue %u with fatal error status %u",
				 conn->base.ctrlr->address, conn->base.qid,
				 ((const struct nvl_pdu_term *)pdu)->fes);
		nvl_host_break(conn, "it ended the connection over an error");
	} else if (unlikely((type == NVL_PDU_IC_RESP) != (conn->phase == NVL_HOST_HANDSHAKE))) {
		terminate(conn, NVL_FES_SEQUENCE, 0, "a handshake must come first, and only once");
	} else if (type == NVL_PDU_RESPONSE) {
		take_response(conn, pdu);
	} else if (type == NVL_PDU_C2H_DATA) {
		take_data_header(conn, pdu);
	} else if (type == NVL_PDU_R2T) {
		take_r2t(conn, pdu);
	} else {
		take_handshake(conn, pdu);
	}
}

void nvl_host_plan_reads(struct nvl_host_conn *conn)
{
	conn->sock.read_ahead = nvl_pdu_read_ahead(conn->reads, conn->read_bytes);
}

void nvl_host_receive(struct nvl_sock *sock, const struct nvl_received *bytes)
{
	struct nvl_host_conn *conn = nvl_host_on(sock);
	struct nvl_pdu_reader *reader = &conn->reader;

	nvl_pdu_advance_direct(reader, bytes->direct_bytes);
	nvl_pdu_feed(reader, bytes->data, bytes->len);
	for (enum nvl_pdu_event event = NVL_PDU_DATA; event != NVL_PDU_MORE;) {
		if (unlikely(conn->phase == NVL_HOST_BROKEN || conn->phase == NVL_HOST_CLOSED)) {
			sock->direct_len = 0;
			return;
		}
		event = nvl_pdu_next(reader);
		if (likely(event == NVL_PDU_HEADER))
			take_header(conn);
		else if (event == NVL_PDU_DATA)
			finish_data(conn);
		else if (unlikely(event == NVL_PDU_FAULT))
			terminate(conn, reader->fault.status, reader->fault.information,
				  reader->fault.reason);
	}
	sock->direct_len = nvl_pdu_direct(reader, &sock->direct);
	nvl_host_plan_reads(conn);
}
