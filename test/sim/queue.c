#include "host.h"

#include "random.h"
#include "trace.h"

#include <stdlib.h>

#define DAMAGE_ODDS 60
#define BAD_HEADER_ODDS 400
/* The low bits of an opcode give the direction of its data. */
#define OPCODE_TO_HOST 2

bool sim_queue_open(struct sim_queue *queue)
{
	struct nvl_pdu_handshake request = {
		.header = { .type = NVL_PDU_IC_REQ, .hlen = sizeof(request), .plen = sizeof(request) }
	};

	queue->wire = sim_wire_connect(queue, (uint16_t)(SIM_FIRST_PORT + queue->host->port));
	if (!queue->wire)
		return false;
	request.dgst = (uint8_t)SIM_PICK(0, 0, NVL_PDU_HDGST, NVL_PDU_DDGST, NVL_PDU_HDGST | NVL_PDU_DDGST);
	request.hpda = (uint8_t)SIM_PICK(0, 0, 0, 2, NVL_PDU_ALIGNMENT_MAX);
	queue->format = (struct nvl_pdu_format){ request.dgst, (uint8_t)(4 * (request.hpda + 1)) };
	queue->flow_control = !sim_one_in(3);
	queue->depth = queue->qid ? (uint32_t)SIM_PICK(1, 4, 12, SIM_QUEUE_SIZE - 1) : SIM_QUEUE_SIZE - 1;
	queue->phase = SIM_HANDSHAKE;
	memcpy(sim_wire_append(queue->wire, &queue->wire->to_target, sizeof(request)), &request,
	       sizeof(request));
	sim_note(request.dgst ? SIM_QUEUE_WITH_DIGESTS : SIM_QUEUE_WITHOUT_DIGESTS, queue->wire->serial,
		 queue->host->index << 4 | queue->qid);
	return true;
}

void sim_queue_close(struct sim_queue *queue, uint64_t delay)
{
	struct sim_queue closed = { .host = queue->host,
				    .qid = queue->qid,
				    .last_live_wire = queue->last_live_wire,
				    .lost_write = queue->lost_write };

	for (unsigned slot = 0; slot < SIM_QUEUE_SIZE; slot++) {
		struct sim_command *command = queue->commands[slot];

		if (command && command->write)
			closed.lost_write = command->extent;
		if (command)
			sim_command_free(command);
	}
	sim_wire_abandon(queue->wire, delay);
	*queue = closed;
}

struct sim_command *sim_command_new(uint8_t opcode, uint32_t len, sim_completion *done)
{
	struct sim_command *command = malloc(sizeof(*command) + len);

	sim_require(command, "the simulator is out of memory");
	*command = (struct sim_command){ .sqe = { .opcode = opcode, .flags = NVL_SQE_USES_SGL },
					 .done = done,
					 .to_host = opcode != NVL_OPC_FABRICS && opcode & OPCODE_TO_HOST,
					 .len = len };
	return command;
}

void sim_command_free(struct sim_command *command)
{
	free(command->floors);
	free(command);
}

/* Sends a PDU with the next `len` bytes of the command's data. */
static void send_pdu(struct sim_queue *queue, struct sim_command *command, struct nvl_pdu_header *header,
		     uint32_t len)
{
	struct nvl_pdu_format format = { queue->format.digests, (uint8_t)SIM_PICK(4, 4, 4, 128) };
	bool has_digest = len && format.digests & NVL_PDU_DDGST,
	     may_err = queue->qid && queue->phase == SIM_LIVE;
	uint32_t head = nvl_pdu_head_size(format, header->hlen, len);
	uint8_t *pdu = sim_wire_append(queue->wire, &queue->wire->to_target,
				       head + len + (has_digest ? NVL_DIGEST_SIZE : 0));

	nvl_pdu_seal(format, memcpy(pdu, header, header->hlen), header->type, header->flags, header->hlen,
		     len);
	memcpy(pdu + head, command->data + command->moved, len);
	command->moved += len;
	if (has_digest)
		memcpy(pdu + head + len, &(uint32_t){ nvl_digest(pdu + head, len) }, NVL_DIGEST_SIZE);
	if (has_digest && may_err && sim_one_in(DAMAGE_ODDS)) {
		pdu[head + sim_below(len)] ^= 0x10;
		command->damaged = true;
	}
	if (format.digests & NVL_PDU_HDGST && may_err && sim_one_in(BAD_HEADER_ODDS)) {
		pdu[header->hlen] ^= 1;
		queue->at_fault = queue->sent_bad_header = true;
	}
}

void sim_queue_submit(struct sim_queue *queue, struct sim_command *command)
{
	struct sim_host *host = queue->host;
	uint32_t capsule_limit = queue->qid && command->sqe.opcode != NVL_OPC_FABRICS
					 ? sim_config.transport.common.in_capsule_data_size
					 : NVL_ADMIN_CAPSULE_DATA;
	uint32_t serial = ++host->last_serial % SIM_SERIALS, slot = 0;

	sim_require(queue->outstanding < queue->depth, "host %u overruns queue %u", host->index, queue->qid);
	while (queue->commands[slot])
		slot++;
	queue->commands[slot] = command;
	queue->outstanding++;
	host->abort_facts[serial] = 0;
	command->position = queue->submitted++;
	command->began = sim_moment();
	command->sent_at = sim_now;
	command->preempted_before = sim_time_preempted();
	command->in_capsule =
		command->len && !command->to_host && command->len <= capsule_limit && !sim_one_in(5);
	command->sqe.cid = (uint16_t)(serial * SIM_QUEUE_SIZE + slot);
	command->sqe.sgl =
		(struct nvl_sgl){ .length = command->len,
				  .type = command->in_capsule ? NVL_SGL_IN_CAPSULE : NVL_SGL_TRANSPORT };
	sim_note(SIM_SUBMIT, queue->wire->serial,
		 (uint64_t)command->write << 32 | (uint32_t)command->sqe.opcode << 16 | command->sqe.cid);
	if (command->in_capsule && command->write)
		sim_note(SIM_DATA_IN_CAPSULE, queue->wire->serial, command->len);

	struct nvl_pdu_command pdu = { { .type = NVL_PDU_COMMAND, .hlen = sizeof(pdu) }, command->sqe };

	send_pdu(queue, command, &pdu.header, command->in_capsule ? command->len : 0);
}

static void send_piece(struct sim_queue *queue, struct sim_command *command)
{
	uint32_t left = command->len - command->moved;
	uint32_t len = sim_one_in(3) ? 4 * (uint32_t)sim_between(1, left / 4) : left;
	struct nvl_pdu_transfer pdu = {
		.header = { .type = NVL_PDU_H2C_DATA,
			    .flags = len == left ? NVL_PDU_LAST : 0,
			    .hlen = sizeof(pdu) },
		.cccid = command->sqe.cid,
		.ttag = command->tag,
		.datao = command->moved,
		.datal = len,
	};

	if (len < left) {
		sim_note(SIM_SPLIT_H2C_DATA, queue->wire->serial, len);
		sim_host_wake(queue->host);
	}
	command->outlived_namespace =
		sim_config.volumes[command->extent.volume].removed_from > command->asked;
	send_pdu(queue, command, &pdu.header, len);
}

/* One piece for each, so that the data of several commands is mixed. */
void sim_queue_answer_r2ts(struct sim_queue *queue)
{
	if (sim_now < queue->withholds_until) {
		sim_wake_by(&queue->host->actor, queue->withholds_until);
		return;
	}
	for (unsigned slot = 0; queue->outstanding && slot < queue->depth; slot++) {
		struct sim_command *command = queue->commands[slot];

		if (command && command->has_r2t && command->moved < command->len)
			send_piece(queue, command);
	}
}
