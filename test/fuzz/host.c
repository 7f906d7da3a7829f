#include "host.h"

#include "scene.h"

#include "util/text.h"

#include <isa-l/crc.h>
#include <stdlib.h>

#define DIGESTS (NVL_PDU_HDGST | NVL_PDU_DDGST)
#define QUEUE_ENTRIES 4 /* the shallowest that a scene offers */
#define DATA_PDU_MAX (24 * KIB)

uint32_t host_crc32c(const void *data, size_t len)
{
	return ~crc32_iscsi((unsigned char *)data, (int)len, UINT32_MAX);
}

void host_send(struct host *host, const void *data, size_t len)
{
	if (data && host->bytes_sent < sizeof(host->request))
		memcpy((uint8_t *)&host->request + host->bytes_sent, data,
		       NVL_MIN(len, sizeof(host->request) - host->bytes_sent));
	host->bytes_sent += len;
	bytes_append(&host->wire->to_target, data, len);
}

static void send_with_digest(struct host *host, const void *data, size_t len, bool has_digest)
{
	host_send(host, data, len);
	if (has_digest)
		host_send(host, &(uint32_t){ host_crc32c(data, len) }, NVL_DIGEST_SIZE);
}

static void send_pdu(struct host *host, struct nvl_pdu_header *header, const void *data, uint32_t len)
{
	uint8_t digests = host->style & (len ? DIGESTS : NVL_PDU_HDGST);
	uint32_t head = header->hlen + (digests & NVL_PDU_HDGST ? NVL_DIGEST_SIZE : 0);

	header->flags |= digests;
	header->pdo = len ? (uint8_t)head : 0;
	header->plen = head + len + (digests & NVL_PDU_DDGST ? NVL_DIGEST_SIZE : 0);
	send_with_digest(host, header, header->hlen, digests & NVL_PDU_HDGST);
	send_with_digest(host, data, len, digests & NVL_PDU_DDGST);
}

void host_submit(struct host *host, const struct nvl_sqe *sqe, const void *data, uint32_t len,
		 bool in_capsule)
{
	if (host->command_count == HOST_COMMANDS_MAX)
		return;

	struct host_command *command = &host->commands[host->command_count];

	*command = (struct host_command){ .sqe = *sqe, .outstanding = true };
	command->sqe.cid = (uint16_t)host->command_count++;
	if (len && !in_capsule) {
		command->data = memcpy(malloc(len), data, len);
		command->data_len = len;
	}

	struct nvl_pdu_command pdu = { { .type = NVL_PDU_COMMAND, .hlen = sizeof(pdu) }, command->sqe };

	send_pdu(host, &pdu.header, data, in_capsule ? len : 0);
}

static struct host_command *outstanding(struct host *host, uint16_t cid)
{
	REQUIRE(cid < host->command_count && host->commands[cid].outstanding,
		"a PDU is about command %u, which is not outstanding", cid);
	return &host->commands[cid];
}

static void take_response(struct host *host, const struct nvl_pdu_response *pdu)
{
	REQUIRE(!(pdu->cqe.status & 1), "a completion has a phase tag");
	if (!host->knows_commands)
		return;

	struct host_command *command = outstanding(host, pdu->cqe.cid);

	command->outstanding = false;
	command->status = pdu->cqe.status;
	if (command->sqe.opcode == NVL_OPC_FABRICS && command->sqe.fctype == NVL_FC_CONNECT &&
	    !pdu->cqe.status)
		host->cntlid = (uint16_t)pdu->cqe.result;
}

/* This target moves a command's data in one piece. */
static struct host_command *take_transfer(struct host *host, const struct nvl_pdu_transfer *pdu)
{
	REQUIRE(!pdu->datao && pdu->datal && pdu->datal <= NVL_BUF_MAX && !pdu->reserved,
		"a transfer has offset %u and length %u", pdu->datao, pdu->datal);
	if (!host->knows_commands)
		return NULL;

	struct host_command *command = outstanding(host, pdu->cccid);

	REQUIRE(pdu->datal == command->sqe.sgl.length && !command->has_moved_data,
		"command %u moves other data than its SGL describes", pdu->cccid);
	command->has_moved_data = true;
	return command;
}

static void take_r2t(struct host *host, const struct nvl_pdu_transfer *r2t)
{
	struct host_command *command = take_transfer(host, r2t);

	for (uint32_t offset = 0, len; command && offset < r2t->r2tl; offset += len) {
		len = NVL_MIN(r2t->r2tl - offset, DATA_PDU_MAX);
		REQUIRE(offset + len <= command->data_len,
			"an R2T asks for data that the host never offered");

		struct nvl_pdu_transfer pdu = {
			.header = { .type = NVL_PDU_H2C_DATA,
				    .flags = offset + len == r2t->r2tl ? NVL_PDU_LAST : 0,
				    .hlen = sizeof(pdu) },
			.cccid = r2t->cccid,
			.ttag = r2t->ttag,
			.datao = offset,
			.datal = len,
		};

		send_pdu(host, &pdu.header, command->data + offset, len);
	}
}

static void check_digest(const uint8_t *data, size_t len)
{
	REQUIRE(!memcmp(data + len, &(uint32_t){ host_crc32c(data, len) }, NVL_DIGEST_SIZE),
		"the digest of %zu bytes is wrong", len);
}

static void take_data(struct host *host, const struct nvl_pdu_transfer *pdu, uint32_t head)
{
	const struct nvl_pdu_header *header = &pdu->header;
	uint8_t digests = host->request.dgst & DIGESTS;
	uint64_t end = (uint64_t)header->pdo + pdu->datal + (digests & NVL_PDU_DDGST ? NVL_DIGEST_SIZE : 0);

	REQUIRE((header->flags & ~NVL_PDU_SUCCESS) == (digests | NVL_PDU_LAST), "C2HData has flags %#x",
		header->flags);
	REQUIRE(header->pdo >= head && header->pdo % (4 * (host->request.hpda + 1)) == 0 &&
			header->plen == end,
		"C2HData has PDO %u and PLEN %u for %u bytes", header->pdo, header->plen, pdu->datal);
	REQUIRE(nvl_all_zero((const uint8_t *)pdu + head, header->pdo - head), "padding is not zero");
	if (digests & NVL_PDU_DDGST)
		check_digest((const uint8_t *)pdu + header->pdo, pdu->datal);
	memcpy(host->last_data, (const uint8_t *)pdu + header->pdo,
	       NVL_MIN(pdu->datal, sizeof(host->last_data)));

	struct host_command *command = take_transfer(host, pdu);

	if (command && header->flags & NVL_PDU_SUCCESS)
		command->outstanding = false;
}

static void take_handshake(struct host *host, const struct nvl_pdu_handshake *pdu)
{
	REQUIRE(!host->greeted && host->bytes_sent >= sizeof(host->request), "an ICResp was not asked for");
	REQUIRE(pdu->header.hlen == sizeof(*pdu) && pdu->header.plen == sizeof(*pdu) && !pdu->header.flags &&
			!pdu->header.pdo && !pdu->pfv && !pdu->cpda && pdu->maxh2cdata >= 4096 &&
			pdu->dgst == (host->request.dgst & DIGESTS) &&
			nvl_all_zero(pdu->reserved, sizeof(pdu->reserved)),
		"the ICResp is malformed");
	host->greeted = true;
}

static void take_termination(struct host *host, const struct nvl_pdu_term *pdu)
{
	REQUIRE(pdu->header.hlen == sizeof(*pdu) && pdu->header.plen <= sizeof(*pdu) + NVL_TERM_DATA_MAX &&
			!pdu->header.flags && !pdu->header.pdo && pdu->fes >= NVL_FES_HEADER_FIELD &&
			pdu->fes <= NVL_FES_UNSUPPORTED && nvl_all_zero(pdu->reserved, sizeof(pdu->reserved)),
		"the C2HTermReq is malformed");
	host->terminated = true;
}

static void take_traffic(struct host *host, const struct nvl_pdu_header *header)
{
	uint8_t header_digest = host->request.dgst & NVL_PDU_HDGST;
	uint32_t head = header->hlen + (header_digest ? NVL_DIGEST_SIZE : 0);

	REQUIRE(host->greeted, "a PDU of type %u comes before the ICResp", header->type);
	REQUIRE(header->hlen == sizeof(struct nvl_pdu_transfer) && header->plen >= head,
		"a PDU of type %u has HLEN %u and PLEN %u", header->type, header->hlen, header->plen);
	if (header_digest)
		check_digest((const uint8_t *)header, header->hlen);
	if (header->type == NVL_PDU_C2H_DATA) {
		take_data(host, (const void *)header, head);
		return;
	}
	REQUIRE(header->flags == header_digest && !header->pdo && header->plen == head,
		"a PDU of type %u has data or flags", header->type);
	if (header->type == NVL_PDU_RESPONSE)
		take_response(host, (const void *)header);
	else if (header->type == NVL_PDU_R2T)
		take_r2t(host, (const void *)header);
	else
		fail("the target sends a PDU of type %u", header->type);
}

bool host_receive(struct host *host)
{
	struct bytes *input = &host->wire->from_target;
	size_t at = 0;

	while (input->len - at >= sizeof(struct nvl_pdu_header)) {
		const struct nvl_pdu_header *header = (const void *)(input->data + at);

		REQUIRE(!host->terminated, "a PDU follows the C2HTermReq");
		REQUIRE(header->plen >= sizeof(struct nvl_pdu_term) && header->plen <= NVL_BUF_MAX + KIB,
			"a PDU has PLEN %u", header->plen);
		if (input->len - at < header->plen)
			break;
		if (header->type == NVL_PDU_IC_RESP)
			take_handshake(host, (const void *)header);
		else if (header->type == NVL_PDU_C2H_TERM)
			take_termination(host, (const void *)header);
		else
			take_traffic(host, header);
		at += header->plen;
	}
	bytes_drop(input, at);
	REQUIRE(!host->wire->shut_down || !input->len, "the target ends its stream inside a PDU");
	return at;
}

static void connect_queue(struct host *host, const char *nqn, uint16_t qid, uint16_t cntlid, uint8_t hostid)
{
	struct nvl_connect_data data = { .hostid = { hostid }, .cntlid = cntlid };
	struct nvl_sqe sqe = {
		.opcode = NVL_OPC_FABRICS,
		.fctype = NVL_FC_CONNECT,
		.sgl = { .length = sizeof(data), .type = NVL_SGL_IN_CAPSULE },
		.connect = { .qid = qid,
			     .sqsize = QUEUE_ENTRIES - 1,
			     .cattr = host->style & STYLE_NO_FLOW_CONTROL ? NVL_CONNECT_NO_FLOW_CONTROL : 0 },
	};

	NVL_TEXT_COPY(data.subnqn, nqn);
	NVL_TEXT_COPY(data.hostnqn, SCENE_HOST);
	host_submit(host, &sqe, &data, sizeof(data), true);
}

static void enable(struct host *host)
{
	struct nvl_sqe sqe = {
		.opcode = NVL_OPC_FABRICS,
		.fctype = NVL_FC_PROPERTY_SET,
		.property = { .ofst = NVL_REG_CC, .value = NVL_CC_ENABLE | NVL_CC_ENTRY_SIZES },
	};

	host_submit(host, &sqe, NULL, 0, false);
}

static void shake_hands(struct host *host)
{
	static const uint8_t alignments[] = { 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 6, 7, 15, 30, 31 };
	struct nvl_pdu_handshake request = {
		.header = { .type = NVL_PDU_IC_REQ, .hlen = sizeof(request), .plen = sizeof(request) },
		.hpda = alignments[host->style >> STYLE_ALIGNMENT_SHIFT],
		.dgst = host->style & DIGESTS,
	};

	host_send(host, &request, sizeof(request));
}

void host_open(struct host *host, enum host_role role, uint8_t style, uint16_t cntlid)
{
	host_free(host);
	host->wire = wire_create();
	if (!host->wire)
		return;
	host->style = style;
	host->knows_commands = true;
	host->wire->transient = style & STYLE_TRANSIENT;
	if (!machine_accept(role == ROLE_DISCOVERY, host->wire->fd))
		host->wire->closed = true;
	if (role != ROLE_NO_HANDSHAKE)
		shake_hands(host);
	if (role == ROLE_IO_1 || role == ROLE_IO_2)
		connect_queue(host, SCENE_NQN, role == ROLE_IO_1 ? 1 : 2, cntlid, 1);
	else if (role != ROLE_NO_HANDSHAKE && role != ROLE_NOT_CONNECTED)
		connect_queue(host, role == ROLE_DISCOVERY ? NVL_DISCOVERY_NQN : SCENE_NQN, 0, NVL_CNTLID_ANY,
			      role == ROLE_NOT_ENABLED ? 2 : 1);
	if (role == ROLE_ADMIN || role == ROLE_DISCOVERY)
		enable(host);
	machine_settle();
	host_receive(host);
}

void host_free(struct host *host)
{
	for (unsigned i = 0; i < host->command_count; i++)
		free(host->commands[i].data);
	memset(host, 0, offsetof(struct host, commands));
}
