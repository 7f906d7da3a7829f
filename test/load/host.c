#include "host.h"

#include "spec/fabrics.h"
#include "spec/identify.h"
#include "util/text.h"

#include <netinet/tcp.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define PATIENCE_MS 20000
#define ADMIN_DEPTH 31

void die(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vfprintf(stderr, format, args);
	va_end(args);
	fputc('\n', stderr);
	_Exit(EXIT_FAILURE);
}

static uint8_t *reserve(struct queue *queue, size_t len)
{
	if (queue->out_len + len > queue->out_size) {
		queue->out_size = 2 * (queue->out_len + len);
		queue->out = realloc(queue->out, queue->out_size);
		if (!queue->out)
			die("out of memory");
	}
	queue->out_len += len;
	return queue->out + queue->out_len - len;
}

static void add_pdu(struct queue *queue, const void *header, uint8_t type, uint8_t flags, uint8_t hlen,
		    const uint8_t *data, uint32_t len)
{
	uint8_t *pdu = reserve(queue, nvl_pdu_head_size(queue->format, hlen, len));

	nvl_pdu_seal(queue->format, memcpy(pdu, header, hlen), type, flags, hlen, len);
	if (len)
		memcpy(reserve(queue, len), data, len);
	if (len && queue->format.digests & NVL_PDU_DDGST)
		memcpy(reserve(queue, NVL_DIGEST_SIZE), &(uint32_t){ nvl_digest(data, len) },
		       NVL_DIGEST_SIZE);
}

void queue_submit(struct queue *queue, struct nvl_sqe sqe, void *data, uint32_t len, bool to_target)
{
	bool in_capsule = to_target && len <= queue->in_capsule;

	sqe.flags = NVL_SQE_USES_SGL;
	sqe.sgl = (struct nvl_sgl){ .length = len,
				    .type = in_capsule ? NVL_SGL_IN_CAPSULE : NVL_SGL_TRANSPORT };
	queue->commands[sqe.cid] = (struct command){ .data = data, .len = len, .outstanding = true };
	add_pdu(queue, &(struct nvl_pdu_command){ .sqe = sqe }, NVL_PDU_COMMAND, 0,
		sizeof(struct nvl_pdu_command), data, in_capsule ? len : 0);
}

bool queue_send(struct queue *queue)
{
	if (!queue->out_len)
		return true;

	ssize_t sent = send(queue->fd, queue->out + queue->out_sent, queue->out_len - queue->out_sent,
			    MSG_DONTWAIT | MSG_NOSIGNAL);

	if (sent < 0 && errno != EAGAIN)
		die("send: %m");
	queue->out_sent += (size_t)NVL_MAX(sent, 0);
	if (queue->out_sent == queue->out_len)
		queue->out_sent = queue->out_len = 0;
	return !queue->out_len;
}

static struct command *find_command(struct queue *queue, uint16_t cid, uint64_t end)
{
	if (cid >= queue->depth || !queue->commands[cid].outstanding || end > queue->commands[cid].len)
		die("the target names command %u, which is not outstanding or not that long", cid);
	return &queue->commands[cid];
}

static void complete(struct queue *queue, uint16_t cid, uint64_t result)
{
	struct command *command = find_command(queue, cid, 0);

	command->outstanding = false;
	command->result = result;
	if (queue->completed)
		queue->completed(queue, cid);
}

static void answer_r2t(struct queue *queue, struct nvl_pdu_transfer pdu)
{
	uint32_t end = pdu.datao + pdu.datal;
	const struct command *command = find_command(queue, pdu.cccid, end);

	for (; pdu.datao < end; pdu.datao += pdu.datal) {
		pdu.datal = NVL_MIN(end - pdu.datao, queue->max_h2c);
		add_pdu(queue, &pdu, NVL_PDU_H2C_DATA, pdu.datao + pdu.datal == end ? NVL_PDU_LAST : 0,
			sizeof(pdu), command->data + pdu.datao, pdu.datal);
	}
}

static void take_header(struct queue *queue, const void *pdu)
{
	const struct nvl_pdu_response *response = pdu;
	const struct nvl_pdu_transfer *transfer = pdu;

	switch (response->header.type) {
	case NVL_PDU_IC_RESP:
		queue->max_h2c = ((const struct nvl_pdu_handshake *)pdu)->maxh2cdata;
		queue->reader.digests = queue->format.digests;
		break;
	case NVL_PDU_RESPONSE:
		if (response->cqe.status >> 1)
			die("command %u failed with status %#x", response->cqe.cid,
			    response->cqe.status >> 1);
		complete(queue, response->cqe.cid, response->cqe.result);
		break;
	case NVL_PDU_C2H_DATA:
		queue->transfer = *transfer;
		queue->reader.data = find_command(queue, transfer->cccid,
						  (uint64_t)transfer->datao + queue->reader.data_len)
					     ->data +
				     transfer->datao;
		break;
	case NVL_PDU_R2T:
		answer_r2t(queue, *transfer);
		break;
	default:
		die("the target sent a termination request");
	}
}

void queue_receive(struct queue *queue)
{
	static uint8_t input[256 * KIB];
	ssize_t got = recv(queue->fd, input, sizeof(input), MSG_DONTWAIT);

	if (!got || (got < 0 && errno != EAGAIN))
		die("the target closed the connection");
	nvl_pdu_feed(&queue->reader, input, (size_t)NVL_MAX(got, 0));
	for (enum nvl_pdu_event event; (event = nvl_pdu_next(&queue->reader)) != NVL_PDU_MORE;) {
		if (event == NVL_PDU_HEADER)
			take_header(queue, queue->reader.header);
		else if (event == NVL_PDU_FAULT)
			die("a bad PDU: %s", queue->reader.fault.reason);
		else if (queue->reader.data_damaged)
			die("a wrong data digest");
		else if (queue->transfer.header.flags & NVL_PDU_SUCCESS)
			complete(queue, queue->transfer.cccid, 0);
	}
}

static void await_input(struct queue *queue)
{
	struct pollfd fd = { .fd = queue->fd, .events = queue_send(queue) ? POLLIN : POLLIN | POLLOUT };

	if (!poll(&fd, 1, PATIENCE_MS))
		die("the target does not answer");
	queue_receive(queue);
}

static uint64_t call(struct queue *queue, struct nvl_sqe sqe, void *data, uint32_t len, bool to_target)
{
	queue_submit(queue, sqe, data, len, to_target);
	while (queue->commands[0].outstanding)
		await_input(queue);
	return queue->commands[0].result;
}

static struct queue *open_queue(const struct host_options *options, uint16_t *cntlid, uint16_t qid,
				unsigned depth)
{
	struct queue *queue = calloc(1, sizeof(*queue));
	struct nvl_pdu_handshake hello = { .header = { .hlen = sizeof(hello), .plen = sizeof(hello) },
					   .dgst = options->digests };
	struct nvl_connect_data data = { .hostid = { 1 }, .cntlid = *cntlid };
	struct nvl_sqe sqe = { .opcode = NVL_OPC_FABRICS, .fctype = NVL_FC_CONNECT };

	if (!queue || !(queue->commands = calloc(depth, sizeof(struct command))))
		die("out of memory");
	queue->depth = depth;
	queue->format.digests = options->digests;
	queue->in_capsule = NVL_ADMIN_CAPSULE_DATA;
	queue->fd = socket(options->target.any.sa_family, SOCK_STREAM, 0);
	setsockopt(queue->fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	if (connect(queue->fd, &options->target.any, nvl_endpoint_size(&options->target)))
		die("connect: %m");
	memcpy(reserve(queue, sizeof(hello)), &hello, sizeof(hello));
	while (!queue->max_h2c)
		await_input(queue);
	NVL_TEXT_COPY(data.subnqn, options->subnqn);
	NVL_TEXT_COPY(data.hostnqn, options->hostnqn);
	sqe.connect.qid = qid;
	sqe.connect.sqsize = (uint16_t)depth;
	sqe.connect.cattr = NVL_CONNECT_NO_FLOW_CONTROL;
	*cntlid = (uint16_t)call(queue, sqe, &data, sizeof(data), true);
	return queue;
}

void open_controller(const struct host_options *options, struct controller *controller)
{
	struct nvl_sqe enable = { .opcode = NVL_OPC_FABRICS, .fctype = NVL_FC_PROPERTY_SET };
	struct nvl_sqe status = { .opcode = NVL_OPC_FABRICS, .fctype = NVL_FC_PROPERTY_GET };
	struct nvl_id_ctrlr id = { 0 };
	struct nvl_id_ns ns = { 0 };

	*controller = (struct controller){ .cntlid = NVL_CNTLID_ANY };
	controller->admin = open_queue(options, &controller->cntlid, 0, ADMIN_DEPTH);
	enable.property.ofst = NVL_REG_CC;
	enable.property.value = NVL_CC_ENTRY_SIZES | NVL_CC_ENABLE;
	status.property.ofst = NVL_REG_CSTS;
	call(controller->admin, enable, NULL, 0, false);
	for (unsigned tries = 0; !(call(controller->admin, status, NULL, 0, false) & NVL_CSTS_READY); tries++)
		if (tries == PATIENCE_MS || poll(NULL, 0, 1))
			die("the controller does not become ready");
	call(controller->admin, (struct nvl_sqe){ .opcode = NVL_OPC_IDENTIFY, .cdw10 = NVL_CNS_CTRLR }, &id,
	     sizeof(id), false);
	call(controller->admin, (struct nvl_sqe){ .opcode = NVL_OPC_IDENTIFY, .nsid = 1 }, &ns, sizeof(ns),
	     false);
	controller->in_capsule = id.ioccsz * 16 - (uint32_t)sizeof(struct nvl_sqe);
	controller->block_size = 1U << ns.lbaf[ns.flbas & 0xf].lbads;
	controller->blocks = ns.nsze;
}

struct queue *open_io_queue(const struct host_options *options, struct controller *controller, unsigned depth)
{
	struct queue *queue =
		open_queue(options, &(uint16_t){ controller->cntlid }, ++controller->queues, depth);

	queue->in_capsule = controller->in_capsule;
	return queue;
}
