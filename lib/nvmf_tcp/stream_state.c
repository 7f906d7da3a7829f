/* Where a connection stands in its two streams of PDUs, in the handover record. The queue pair carries the
 * requests themselves, and they are named here by their tags, which are their slots. */
#include "nvmf_tcp/conn.h"

#include "pdu/handover.h"

#define ALIGNMENT_UNIT 4U
#define STATUS_MAX 0x7fffU

static void save_output(const struct nvl_tcp_conn *conn, struct nvl_writer *writer)
{
	nvl_save_list(writer, "to_send");
	nvl_list_for_each(req, &conn->to_send, struct nvl_tcp_req, base.link)
		nvl_save_uint(writer, NULL, nvl_tcp_tag_of(conn, req));
	nvl_save_end(writer);
	nvl_save_uint(writer, "sent", conn->first_sent);
	nvl_save_bytes(writer, "control", conn->control, conn->control_len);
}

static void save_transfers(const struct nvl_tcp_conn *conn, struct nvl_writer *writer)
{
	nvl_save_list(writer, "transfers");
	for (uint32_t tag = 0; (conn->awaited_reqs || conn->receiving) && tag < conn->qp.slots_made; tag++) {
		const struct nvl_tcp_req *req = nvl_tcp_req_of(nvl_qpair_slot(&conn->qp, tag));

		if (!req->awaits_data && req != conn->receiving)
			continue;
		nvl_save_object(writer, NULL);
		nvl_save_uint(writer, "tag", tag);
		nvl_save_bool(writer, "in_capsule", !req->awaits_data);
		nvl_save_uint(writer, "received", req->received);
		nvl_save_uint(writer, "status", req->failure);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
}

void nvl_tcp_save_stream(const struct nvl_tcp_conn *conn, struct nvl_writer *writer)
{
	nvl_save_uint(writer, "data_alignment", conn->format.alignment);
	nvl_save_uint(writer, "dgst", conn->format.digests);
	nvl_save_bool(writer, "c2h_success", conn->c2h_success);
	nvl_save_bool(writer, "terminating", conn->phase == NVL_TCP_ENDING);
	save_output(conn, writer);
	if (conn->phase == NVL_TCP_ENDING)
		return;
	save_transfers(conn, writer);
	nvl_save_object(writer, "pdu");
	nvl_pdu_reader_save(&conn->reader, writer);
	if (conn->receiving)
		nvl_save_uint(writer, "tag", nvl_tcp_tag_of(conn, conn->receiving));
	nvl_save_end(writer);
}

static bool is_with_transport(const struct nvl_req *req)
{
	return req->state == NVL_REQ_RECEIVING || req->state == NVL_REQ_REPLYING;
}

/* Returns NULL unless the tag names a request that the transport has, and that has no place here yet. */
static struct nvl_tcp_req *find_unplaced(struct nvl_tcp_conn *conn, struct nvl_reader saved, const char *name)
{
	uint32_t tag = (uint32_t)nvl_saved_uint(saved, name, UINT16_MAX);
	struct nvl_tcp_req *req =
		tag < conn->qp.slots_made ? nvl_tcp_req_of(nvl_qpair_slot(&conn->qp, tag)) : NULL;

	if (!req || !is_with_transport(&req->base))
		return NULL;
	return nvl_list_linked(&req->base.link) || req->awaits_data || req == conn->receiving ? NULL : req;
}

/* The size of the PDUs that send.c makes for a request. */
static uint32_t wire_size(const struct nvl_tcp_conn *conn, const struct nvl_req *req)
{
	uint32_t response = nvl_pdu_head_size(conn->format, sizeof(struct nvl_pdu_response), false);

	if (req->state != NVL_REQ_REPLYING)
		return nvl_pdu_head_size(conn->format, sizeof(struct nvl_pdu_transfer), false);
	if (!req->to_host)
		return response;
	return nvl_pdu_head_size(conn->format, sizeof(struct nvl_pdu_transfer), true) + req->len +
	       (conn->format.digests & NVL_PDU_DDGST ? NVL_DIGEST_SIZE : 0) +
	       (nvl_tcp_data_ends_command(conn, req) ? 0 : response);
}

static bool restore_output(struct nvl_tcp_conn *conn, struct nvl_reader saved)
{
	/* Until the connection terminates, there must be room for the termination request. */
	size_t room = conn->phase == NVL_TCP_ENDING ? sizeof(conn->control)
		      : conn->phase == NVL_TCP_OPEN ? sizeof(struct nvl_pdu_handshake)
						    : 0;
	size_t len;
	const void *control = nvl_saved_bytes(saved, "control", room, &len);

	memcpy(conn->control, control, len);
	conn->control_len = (uint32_t)len;
	conn->bulk_replies = NVL_NOT_ONLY_BULK;
	nvl_for_each_saved(item, saved, "to_send") {
		struct nvl_tcp_req *req = find_unplaced(conn, item, NULL);

		if (!req)
			return false;
		nvl_list_append(&conn->to_send, &req->base.link);
	}

	const struct nvl_req *first = nvl_list_first(&conn->to_send, struct nvl_req, link);

	/* Borrowed blocks may have changed, so a reply that has begun to leave has a copy of them. */
	conn->first_sent = (uint32_t)nvl_saved_uint(
		saved, "sent", first && !first->borrows ? wire_size(conn, first) - 1 : 0);
	return true;
}

static bool has_sgl_in_capsule(const struct nvl_req *req)
{
	return req->cmd.sgl.address <= req->len && req->cmd.sgl.length <= req->len - req->cmd.sgl.address;
}

static bool restore_transfer(struct nvl_tcp_conn *conn, struct nvl_reader saved)
{
	struct nvl_tcp_req *req = find_unplaced(conn, saved, "tag");

	if (!req || req->base.state != NVL_REQ_RECEIVING || !req->base.len)
		return false;
	req->failure = (uint16_t)nvl_saved_uint(saved, "status", STATUS_MAX);
	if (nvl_saved_bool(saved, "in_capsule")) {
		if (conn->receiving)
			return false;
		conn->receiving = req;
		return req->failure || has_sgl_in_capsule(&req->base);
	}
	req->received = (uint32_t)nvl_saved_uint(saved, "received", req->base.len - 1);
	req->awaits_data = true;
	conn->awaited_reqs++;
	conn->awaited_bytes += req->base.len - req->received;
	return !req->received || req->failure || req->base.data;
}

/* `receiving` is set already if the PDU is a capsule. A PDU with no tag has data that is discarded. */
static bool restore_pdu(struct nvl_tcp_conn *conn, struct nvl_reader saved)
{
	struct nvl_pdu_reader *reader = &conn->reader;
	uint32_t tag = (uint32_t)nvl_saved_uint(saved, "tag", UINT16_MAX);

	nvl_pdu_reader_restore(reader, saved);
	if (!nvl_saved_has(saved, "tag"))
		return !conn->receiving;
	if (reader->stage == NVL_READ_HEADER || tag >= conn->qp.slots_made)
		return false;

	struct nvl_tcp_req *req = nvl_tcp_req_of(nvl_qpair_slot(&conn->qp, tag));
	bool fits = conn->receiving ? req == conn->receiving && reader->data_len == req->base.len
				    : req->awaits_data && reader->data_len <= req->base.len - req->received;

	if (!fits || (!req->failure && !req->base.data))
		return false;
	conn->receiving = req;
	reader->data = req->failure ? NULL : req->base.data + req->received;
	conn->sock.direct_len = nvl_pdu_direct(reader, &conn->sock.direct);
	return true;
}

/* A request that has no place in either stream would never end. */
static bool has_placed_all(const struct nvl_tcp_conn *conn)
{
	for (uint32_t tag = 0; tag < conn->qp.slots_made; tag++) {
		const struct nvl_tcp_req *req = nvl_tcp_req_of(nvl_qpair_slot(&conn->qp, tag));

		if (is_with_transport(&req->base) && !nvl_list_linked(&req->base.link) && !req->awaits_data &&
		    req != conn->receiving)
			return false;
	}
	return true;
}

static bool restore_input(struct nvl_tcp_conn *conn, struct nvl_reader saved)
{
	nvl_for_each_saved(item, saved, "transfers") {
		bool is_valid = restore_transfer(conn, item);

		if (!is_valid)
			return false;
	}
	nvl_tcp_plan_reads(conn);
	return restore_pdu(conn, nvl_saved(saved, "pdu")) && has_placed_all(conn);
}

void nvl_tcp_restore_stream(struct nvl_tcp_conn *conn, struct nvl_reader saved)
{
	conn->format.alignment = (uint8_t)nvl_saved_uint(saved, "data_alignment",
							 (NVL_PDU_ALIGNMENT_MAX + 1UL) * ALIGNMENT_UNIT);
	conn->format.digests = (uint8_t)nvl_saved_uint(saved, "dgst", NVL_PDU_HDGST | NVL_PDU_DDGST);
	conn->reader.digests = conn->format.digests;
	conn->c2h_success = nvl_saved_bool(saved, "c2h_success");
	conn->phase = nvl_saved_bool(saved, "terminating") ? NVL_TCP_ENDING
		      : conn->format.alignment		   ? NVL_TCP_OPEN
							   : NVL_TCP_HANDSHAKE;

	bool is_valid = conn->format.alignment % ALIGNMENT_UNIT == 0 && restore_output(conn, saved) &&
			(conn->phase == NVL_TCP_ENDING || restore_input(conn, saved));

	if (!is_valid)
		nvl_saved_reject(saved);
}
