#include "queue.h"

#include "spec/fabrics.h"
#include "spec/identify.h"

#include <netinet/tcp.h>
#include <stdio.h>
#include <unistd.h>

#define ADMIN_DEPTH 31
#define PARTS_PER_SEND 1024
#define PATIENCE_SECONDS 10

static void add_part(struct queue *queue, const void *data, size_t len)
{
	queue->part_count = append_part(queue->parts + queue->first_part, queue->part_count, data, len);
}

static void add_copy(struct queue *queue, const void *bytes, size_t len)
{
	if (queue->headers_used + len > sizeof(queue->headers))
		queue->headers_used = 0;
	add_part(queue, memcpy(queue->headers + queue->headers_used, bytes, len), len);
	queue->headers_used += len;
}

void queue_add_pdu(struct queue *queue, struct nvl_pdu_header *header, const void *data, uint32_t len)
{
	seal_header(header, queue->digests, len);
	add_copy(queue, header, header->hlen);
	if (queue->digests)
		add_copy(queue, &(uint32_t){ crc32c(header, header->hlen) }, NVL_DIGEST_SIZE);
	if (len)
		add_part(queue, data, len);
	if (len && queue->digests)
		add_copy(queue, &(uint32_t){ crc32c(data, len) }, NVL_DIGEST_SIZE);
}

static size_t send_parts(struct queue *queue)
{
	/* A bulk writer sends one PDU a turn, so that the readers' latency is the target's and not ours. */
	struct msghdr message = { .msg_iov = queue->parts + queue->first_part,
				  .msg_iovlen =
					  NVL_MIN(queue->part_count, queue->is_bulk ? 2 : PARTS_PER_SEND) };

	if (queue->tls)
		return tls_send(queue->tls, message.msg_iov, message.msg_iovlen);

	ssize_t sent = sendmsg(queue->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);

	if (sent < 0 && errno != EAGAIN)
		die("send: %m");
	return (size_t)NVL_MAX(sent, 0);
}

void queue_flush(struct queue *queue)
{
	if ((queue->tls && !tls_flush(queue->tls)) || !queue->part_count)
		return;
	for (size_t sent = send_parts(queue); sent;) {
		struct iovec *part = &queue->parts[queue->first_part];
		size_t step = NVL_MIN(sent, part->iov_len);

		part->iov_base = (uint8_t *)part->iov_base + step;
		part->iov_len -= step;
		sent -= step;
		if (!part->iov_len) {
			queue->first_part++;
			queue->part_count--;
		}
	}
	if (!queue->part_count || queue->first_part > NVL_COUNT(queue->parts) / 4) {
		memmove(queue->parts, queue->parts + queue->first_part,
			queue->part_count * sizeof(*queue->parts));
		queue->first_part = 0;
	}
}

static bool receive(struct queue *queue, int flags)
{
	uint8_t *end = queue->input + queue->input_len;
	size_t room = sizeof(queue->input) - queue->input_len;
	ssize_t got =
		queue->tls ? tls_receive(queue->tls, end, room, flags) : recv(queue->fd, end, room, flags);

	if (got < 0 && errno == EAGAIN)
		return false;
	if (got <= 0)
		die("the target closed the connection");
	queue->input_len += (size_t)got;
	return true;
}

bool queue_receive(struct queue *queue)
{
	return receive(queue, MSG_DONTWAIT);
}

void queue_consume(struct queue *queue, size_t len)
{
	queue->input_len -= len;
	if (len)
		memmove(queue->input, queue->input + len, queue->input_len);
}

/* Sends everything, and waits for a PDU. That is valid until the next call. */
static const void *exchange(struct queue *queue)
{
	static uint8_t copy[PDU_MAX];
	const struct nvl_pdu_header *header;

	while (queue->part_count || (queue->tls && !tls_flush(queue->tls)))
		queue_flush(queue);
	while (!(header = queue_pdu_at(queue, 0)))
		if (!receive(queue, 0))
			die("the target does not answer");
	memcpy(copy, header, header->plen);
	queue_consume(queue, header->plen);
	return copy;
}

/* One command that blocks, with data for the target in `out` or room for the target's in `in`. */
static uint64_t call(struct queue *queue, struct nvl_sqe sqe, const void *out, void *in, uint32_t len)
{
	sqe.flags = NVL_SQE_USES_SGL;
	sqe.sgl = (struct nvl_sgl){ .length = len, .type = out ? NVL_SGL_IN_CAPSULE : NVL_SGL_TRANSPORT };

	struct nvl_pdu_command command = { { .type = NVL_PDU_COMMAND, .hlen = sizeof(command) }, sqe };

	queue_add_pdu(queue, &command.header, out, out ? len : 0);
	for (;;) {
		const struct nvl_pdu_transfer *transfer = exchange(queue);
		const struct nvl_pdu_response *response = (const void *)transfer;

		if (response->header.type == NVL_PDU_RESPONSE && !(response->cqe.status >> 1))
			return response->cqe.result;
		if (!in || transfer->header.type != NVL_PDU_C2H_DATA ||
		    (uint64_t)transfer->datao + transfer->datal > len)
			die("opcode %#x failed: PDU type %d, status %#x", sqe.opcode, response->header.type,
			    response->cqe.status >> 1);
		memcpy((uint8_t *)in + transfer->datao, (const uint8_t *)transfer + transfer->header.pdo,
		       transfer->datal);
		if (transfer->header.flags & NVL_PDU_SUCCESS)
			return 0;
	}
}

static struct queue *dial(const struct host *host)
{
	struct queue *queue = calloc(1, sizeof(*queue));
	struct timeval patience = { .tv_sec = PATIENCE_SECONDS };
	struct nvl_pdu_handshake request = { .header = { .hlen = sizeof(request), .plen = sizeof(request) },
					     .dgst = host->digests ? BOTH_DIGESTS : 0 };

	if (!queue)
		die("out of memory");
	queue->fd = socket(AF_INET, SOCK_STREAM, 0);
	set_option(queue->fd, IPPROTO_TCP, TCP_NODELAY, true);
	setsockopt(queue->fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
	if (connect(queue->fd, (const struct sockaddr *)&host->target, sizeof(host->target)))
		die("connect: %m");
	if (host->psk)
		queue->tls = tls_connect(queue->fd, host->psk_identity, host->psk);
	add_copy(queue, &request, sizeof(request));

	const struct nvl_pdu_handshake *response = exchange(queue);

	if (response->header.type != NVL_PDU_IC_RESP || response->dgst != request.dgst)
		die("the target refused the connection's options");
	queue->digests = host->digests;
	queue->max_h2c = response->maxh2cdata;
	return queue;
}

struct queue *open_queue(struct host *host, uint16_t qid, unsigned depth)
{
	struct queue *queue = dial(host);
	struct nvl_connect_data data = { .hostid = { 1 }, .cntlid = qid ? host->cntlid : NVL_CNTLID_ANY };
	struct nvl_sqe sqe = {
		.opcode = NVL_OPC_FABRICS,
		.fctype = NVL_FC_CONNECT,
		.connect = { .qid = qid, .sqsize = (uint16_t)depth, .cattr = NVL_CONNECT_NO_FLOW_CONTROL },
	};

	snprintf(data.subnqn, sizeof(data.subnqn), "%s", host->subnqn);
	snprintf(data.hostnqn, sizeof(data.hostnqn), "%s", host->hostnqn);

	uint16_t cntlid = (uint16_t)call(queue, sqe, &data, NULL, sizeof(data));

	if (!qid)
		host->cntlid = cntlid;
	queue->depth = depth;
	return queue;
}

static void enable(struct queue *admin)
{
	struct nvl_sqe set = { .opcode = NVL_OPC_FABRICS,
			       .fctype = NVL_FC_PROPERTY_SET,
			       .property = { .ofst = NVL_REG_CC,
					     .value = NVL_CC_ENTRY_SIZES | NVL_CC_ENABLE } };
	struct nvl_sqe get = { .opcode = NVL_OPC_FABRICS,
			       .fctype = NVL_FC_PROPERTY_GET,
			       .property.ofst = NVL_REG_CSTS };
	uint64_t deadline = clock_ns() + PATIENCE_SECONDS * SEC;

	call(admin, set, NULL, NULL, 0);
	while (!(call(admin, get, NULL, NULL, 0) & NVL_CSTS_READY)) {
		if (clock_ns() > deadline)
			die("the controller does not become ready");
		usleep(1000);
	}
}

void open_controller(struct host *host, unsigned io_queues)
{
	static struct queue *admin; /* it stays open until the program ends */
	struct nvl_sqe queues = { .opcode = NVL_OPC_SET_FEATURES,
				  .cdw10 = NVL_FEAT_QUEUES,
				  .cdw11 = (io_queues - 1) << 16 | (io_queues - 1) };
	struct nvl_id_ctrlr id = { 0 };
	struct nvl_id_ns ns = { 0 };

	admin = open_queue(host, 0, ADMIN_DEPTH);
	enable(admin);
	call(admin, (struct nvl_sqe){ .opcode = NVL_OPC_IDENTIFY, .cdw10 = NVL_CNS_CTRLR }, NULL, &id,
	     sizeof(id));
	call(admin, (struct nvl_sqe){ .opcode = NVL_OPC_IDENTIFY, .nsid = 1 }, NULL, &ns, sizeof(ns));
	call(admin, queues, NULL, NULL, 0);
	host->in_capsule = id.ioccsz * 16 - (uint32_t)sizeof(struct nvl_sqe);
	host->max_transfer = id.mdts && id.mdts < 8 ? 4 * KIB << id.mdts : MIB;
	host->block_size = 1U << ns.lbaf[ns.flbas & 0xf].lbads;
	host->blocks = ns.nsze;
}
