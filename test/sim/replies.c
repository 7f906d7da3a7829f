/* Checking every PDU that the target sends. This shares no code with the target's own reader. */
#include "host.h"

#include "spec/fabrics.h"
#include "trace.h"

#define expect(queue, condition, what)                                                                       \
	sim_require(condition, "connection %u, queue %u: %s", (queue)->wire->serial, (queue)->qid, what)

static struct sim_command *find_command(const struct sim_queue *queue, uint16_t cid)
{
	struct sim_command *command = queue->commands[cid % SIM_QUEUE_SIZE];

	sim_require(command && command->sqe.cid == cid,
		    "connection %u: a reply names command %#x, which has completed or was never sent",
		    queue->wire->serial, cid);
	return command;
}

static void complete(struct sim_queue *queue, struct sim_command *command)
{
	sim_note(SIM_COMPLETE, queue->wire->serial, (uint32_t)command->status << 16 | command->sqe.cid);
	expect(queue, command->moved == command->len || (command->status && !command->has_r2t),
	       "a command completes before all of its data has moved");
	expect(queue, command->status || !sim_host_is_shut_out(queue->host, command->began),
	       "a host that was removed is served");
	queue->commands[command->sqe.cid % SIM_QUEUE_SIZE] = NULL;
	queue->outstanding--;
	sim_host_wake(queue->host);
	sim_admin_check_abort(queue->host, command);
	command->done(queue, command);
	sim_command_free(command);
}

/* The head is past this command, and not past the last one submitted. */
static bool is_right_head(const struct sim_queue *queue, const struct sim_command *command, uint16_t head)
{
	uint32_t size = queue->depth + 1;

	if (queue->phase != SIM_LIVE && command->status)
		return true;
	if (!queue->flow_control)
		return head == NVL_SQ_HEAD_UNUSED;
	return head < size && (queue->submitted + size - head) % size < queue->submitted - command->position;
}

static void take_response(struct sim_queue *queue, const struct nvl_pdu_response *pdu)
{
	struct sim_command *command = find_command(queue, pdu->cqe.cid);

	command->status = pdu->cqe.status >> 1 & NVL_SC_MASK;
	command->result = pdu->cqe.result;
	expect(queue, pdu->cqe.sqid == queue->qid || queue->phase != SIM_LIVE,
	       "a response names another queue");
	expect(queue, is_right_head(queue, command, pdu->cqe.sqhd), "a response has a wrong queue head");
	complete(queue, command);
}

static void take_r2t(struct sim_queue *queue, const struct nvl_pdu_transfer *pdu)
{
	struct sim_command *command = find_command(queue, pdu->cccid);

	expect(queue, !command->to_host && !command->in_capsule && !command->has_r2t, "an R2T is not due");
	expect(queue, !pdu->r2to && pdu->r2tl == command->len, "an R2T does not ask for its command's data");
	command->has_r2t = true;
	command->tag = pdu->ttag;
	command->asked_at = sim_now;
	command->asked = sim_moment();
	sim_note(SIM_R2T, queue->wire->serial, pdu->cccid);
	sim_host_wake(queue->host);
}

static bool is_followed_by_digest(const uint8_t *bytes, size_t len)
{
	return !memcmp(bytes + len, &(uint32_t){ nvl_digest(bytes, len) }, NVL_DIGEST_SIZE);
}

static void take_data(struct sim_queue *queue, const struct nvl_pdu_transfer *pdu)
{
	struct sim_command *command = find_command(queue, pdu->cccid);
	const uint8_t *data = (const uint8_t *)pdu + pdu->header.pdo;
	bool has_digest = queue->format.digests & NVL_PDU_DDGST;

	expect(queue,
	       command->to_host && pdu->datao == command->moved &&
		       pdu->datal <= command->len - command->moved,
	       "data is out of order, or outside its command");
	expect(queue, pdu->header.pdo % queue->format.alignment == 0,
	       "data is not aligned as the host asked");
	expect(queue, pdu->header.plen == pdu->header.pdo + pdu->datal + has_digest * NVL_DIGEST_SIZE,
	       "a PDU's length does not fit its data");
	expect(queue, !has_digest || is_followed_by_digest(data, pdu->datal), "a data digest is wrong");
	memcpy(command->data + command->moved, data, pdu->datal);
	command->moved += pdu->datal;
	expect(queue, !!(pdu->header.flags & NVL_PDU_LAST) == (command->moved == command->len),
	       "the flag of the last data is misplaced");
	if (pdu->header.flags & NVL_PDU_SUCCESS) {
		expect(queue, !queue->flow_control, "a response is left out though flow control is on");
		sim_note(SIM_SUCCESS_FLAG, queue->wire->serial, pdu->cccid);
		complete(queue, command);
	}
}

static void take_handshake(struct sim_queue *queue, const struct nvl_pdu_handshake *pdu)
{
	expect(queue, pdu->header.type == NVL_PDU_IC_RESP && pdu->dgst == queue->format.digests,
	       "the handshake is not answered as it was asked");
	sim_host_connect_queue(queue);
}

static void take_termination(struct sim_queue *queue, const struct nvl_pdu_term *pdu)
{
	expect(queue, queue->sent_bad_header && pdu->fes == NVL_FES_HEADER_DIGEST,
	       "the target ends a connection that kept to the protocol");
	sim_note(SIM_BAD_HEADER_DIGEST, queue->wire->serial, 0);
	sim_host_lose_queue(queue, "it was terminated");
}

static void take_pdu(struct sim_queue *queue, const void *pdu)
{
	const struct nvl_pdu_header *header = pdu;

	sim_note(SIM_PDU, queue->wire->serial, (uint64_t)header->type << 32 | nvl_digest(pdu, header->plen));
	if (queue->phase == SIM_HANDSHAKE) {
		take_handshake(queue, pdu);
		return;
	}
	if (header->type == NVL_PDU_C2H_TERM) {
		take_termination(queue, pdu);
		return;
	}
	expect(queue, !(queue->format.digests & NVL_PDU_HDGST) || is_followed_by_digest(pdu, header->hlen),
	       "a header digest is wrong");
	if (header->type == NVL_PDU_RESPONSE)
		take_response(queue, pdu);
	else if (header->type == NVL_PDU_R2T)
		take_r2t(queue, pdu);
	else if (header->type == NVL_PDU_C2H_DATA)
		take_data(queue, pdu);
	else
		expect(queue, false, "a PDU has a type that no target sends");
}

void sim_queue_receive(struct sim_queue *queue)
{
	struct sim_stream *stream = &queue->wire->to_host;

	while (queue->wire && sim_stream_readable(stream) >= sizeof(struct nvl_pdu_header)) {
		const struct nvl_pdu_header *header = (const void *)sim_stream_next(stream);

		expect(queue,
		       header->hlen >= sizeof(struct nvl_pdu_transfer) && header->plen >= header->hlen &&
			       header->plen <= 2 * sim_config.transport.common.max_io_size,
		       "the stream has lost its framing");
		if (sim_stream_readable(stream) < header->plen)
			return;
		stream->taken += header->plen;
		take_pdu(queue, header);
	}
}
