/* The initiator against a target that sets a controller up, with changes to what it tells, and then sends any
 * bytes. The input is a plan and those bytes. */
#include "host.h"

#include "nvme/tcp.h"
#include "sock/connect.h"

#define PIECES_MAX 192U
#define RECORDS_MAX 64U
/* No stream has this byte, so a read that still holds it has a hole. */
#define UNWRITTEN 0xa5

/* The lowest two bits are the digests. initiator_seeds.py has these and the plan too. */
enum plan_flag { MEND_DIGESTS = 1 << 2, DISCOVER = 1 << 3, TO_ADMIN = 1 << 4, TRANSIENT = 1 << 5 };
/* Lower pages are those of Identify. */
enum page { DISCOVERY_LOG = 7, HANDSHAKE, CAPABILITIES, VERSION, PAGES };

static struct plan {
	uint8_t flags, reserved[3];
	uint16_t cuts[4];  /* the sizes of the pieces, in turn; 0 for one PDU */
	uint16_t rooms[4]; /* how much the target reads before each; 0 for all */
	struct {
		uint8_t kind, blocks;
	} ios[6];
	struct patch {
		uint8_t page, len;
		uint16_t offset;
		uint8_t bytes[4];
	} patches[6];
} plan;
NVL_WIRE_SIZE(struct plan, 80);

static struct job {
	struct nvl_nvme_io io;
	uint8_t *buffer;
	size_t len;
	bool open;
} jobs[NVL_COUNT(plan.ios)];

static struct wire *links[2]; /* by queue ID */
static unsigned link_count;
static struct nvl_pdu_format format;
static uint32_t configuration;
static size_t bytes_written;

/* `data` is the part of the page that begins at `start`. */
static void patch(unsigned page, void *data, uint64_t start, size_t len)
{
	for (const struct patch *one = plan.patches; one < plan.patches + NVL_COUNT(plan.patches); one++)
		for (unsigned i = 0; one->page % PAGES == page && i < NVL_MIN(one->len, sizeof(one->bytes));
		     i++)
			if (one->offset + i - start < len)
				((uint8_t *)data)[one->offset + i - start] = one->bytes[i];
}

REPLACE(nvl_sock_connect);
int fake_nvl_sock_connect(NVL_UNUSED struct nvl_connecting *how, NVL_UNUSED const struct nvl_sock_opts *opts,
			  NVL_UNUSED struct nvl_error *err)
{
	struct nvl_pdu_handshake answer = {
		.header = { .type = NVL_PDU_IC_RESP, .hlen = sizeof(answer), .plen = sizeof(answer) },
		.dgst = format.digests,
		.maxh2cdata = 4 * KIB,
	};
	struct wire *wire = links[link_count++] = wire_create();

	patch(HANDSHAKE, &answer, 0, sizeof(answer));
	bytes_append(&wire->to_target, &answer, sizeof(answer));
	wire->transient = plan.flags & TRANSIENT;
	return wire->fd;
}

static void describe(const struct nvl_sqe *sqe, void *data, uint32_t len)
{
	struct nvl_discovery_header *header = data;

	if (sqe->opcode == NVL_OPC_GET_LOG) {
		patch(DISCOVERY_LOG, data, sqe->log.lpo, len);
		if (!sqe->log.lpo && header->numrec <= NVL_DISCOVERY_ENTRIES_MAX)
			header->numrec %= RECORDS_MAX; /* more would only be slower */
		return;
	}
	if (sqe->cdw10 == NVL_CNS_CTRLR)
		*(struct nvl_id_ctrlr *)data = (struct nvl_id_ctrlr){
			.nn = 1, .oncs = NVL_ONCS_DSM | NVL_ONCS_WRITE_ZEROES, .ioccsz = 4 + 256
		};
	else if (sqe->cdw10 == NVL_CNS_NS)
		*(struct nvl_id_ns *)data = (struct nvl_id_ns){ .nsze = MIB, .lbaf[0].lbads = 9 };
	else if (sqe->cdw10 == NVL_CNS_ACTIVE_LIST)
		*(uint32_t *)data = 1;
	patch(sqe->cdw10, data, 0, len);
}

static uint64_t use_property(const struct nvl_sqe *sqe)
{
	bool is_cap = sqe->property.ofst == NVL_REG_CAP;
	uint64_t value = is_cap ? NVL_CAP_NVM_COMMANDS | 7 : 0x10300;

	if (sqe->fctype == NVL_FC_PROPERTY_SET)
		configuration = (uint32_t)sqe->property.value;
	if (sqe->property.ofst == NVL_REG_CSTS)
		return (configuration & NVL_CC_ENABLE) |
		       (configuration & NVL_CC_SHUTDOWN ? NVL_CSTS_SHUT_DOWN : 0);
	patch(is_cap ? CAPABILITIES : VERSION, &value, 0, sizeof(value));
	return value;
}

static void answer(struct wire *wire, const struct nvl_sqe *sqe)
{
	uint64_t data[NVL_IDENTIFY_SIZE / sizeof(uint64_t)] = { 0 };
	uint32_t len =
		sqe->opcode == NVL_OPC_IDENTIFY || sqe->opcode == NVL_OPC_GET_LOG ? sqe->sgl.length : 0;
	uint8_t head[sizeof(struct nvl_pdu_transfer) + NVL_DIGEST_SIZE] = { 0 };

	if (len) {
		describe(sqe, data, len);
		*(struct nvl_pdu_transfer *)head =
			(struct nvl_pdu_transfer){ .cccid = sqe->cid, .datal = len };
		nvl_pdu_seal(format, head, NVL_PDU_C2H_DATA, NVL_PDU_LAST | NVL_PDU_SUCCESS,
			     sizeof(struct nvl_pdu_transfer), len);
	} else {
		bool is_property = sqe->opcode == NVL_OPC_FABRICS && sqe->fctype != NVL_FC_CONNECT;

		((struct nvl_pdu_response *)head)->cqe =
			(struct nvl_cqe){ .cid = sqe->cid, .result = is_property ? use_property(sqe) : 0 };
		nvl_pdu_seal(format, head, NVL_PDU_RESPONSE, 0, sizeof(struct nvl_pdu_response), 0);
	}
	bytes_append(&wire->to_target, head, nvl_pdu_head_size(format, sizeof(struct nvl_pdu_transfer), len));
	bytes_append(&wire->to_target, data, len);
	if (len && format.digests & NVL_PDU_DDGST)
		bytes_append(&wire->to_target, &(uint32_t){ nvl_digest(data, len) }, NVL_DIGEST_SIZE);
}

/* The target answers the commands that the host waits for, which are those that it pumps by hand. */
REPLACE(nvl_host_reap);
KEEP_REAL(nvl_host_reap);
unsigned fake_nvl_host_reap(struct nvl_nvme_queue *queue, struct nvl_cqe *cqes, unsigned room)
{
	struct wire *wire = links[queue->qid];
	unsigned count = real_nvl_host_reap(queue, cqes, room);

	if (queue->reactor || !wire->from_target.len)
		return count;
	while (wire->from_target.len) {
		const struct nvl_pdu_command *pdu = (const void *)wire->from_target.data;

		REQUIRE(pdu->header.plen <= wire->from_target.len, "a PDU is cut short");
		if (pdu->header.type == NVL_PDU_COMMAND && pdu->sqe.opcode != NVL_OPC_ASYNC_EVENT) {
			struct nvl_sqe sqe = pdu->sqe;

			answer(wire, &sqe);
		}
		bytes_drop(&wire->from_target, pdu->header.plen);
	}
	return count ? count : real_nvl_host_reap(queue, cqes, room);
}

/* The buffer is freed at once, so that ASan sees any later use. */
static void finish_job(struct nvl_nvme_io *io)
{
	struct job *job = nvl_container_of(io, struct job, io);

	REQUIRE(job->open, "an I/O ends twice");
	job->open = false;
	if (!io->status && io->opcode == NVL_OPC_READ)
		REQUIRE(!memchr(job->buffer, UNWRITTEN, job->len), "a read succeeds without all of its data");
	if (!io->status && io->opcode == NVL_OPC_WRITE)
		bytes_written += job->len;
	REQUIRE(bytes_written <= links[1]->from_target.len, "a write succeeds before its data is out");
	free(job->buffer);
}

static void start_job(struct nvl_nvme_queue *queue, struct job *job, unsigned kind, unsigned blocks)
{
	static const uint8_t opcodes[] = { NVL_OPC_FLUSH, NVL_OPC_WRITE, NVL_OPC_READ, NVL_OPC_WRITE_ZEROES,
					   NVL_OPC_DSM };
	struct nvl_nvme_ns *ns = &queue->ctrlr->id.ns[0];
	uint8_t opcode = opcodes[kind % NVL_COUNT(opcodes)];

	blocks = opcode == NVL_OPC_FLUSH ? 0 : NVL_MAX(blocks >> (ns->block_shift - 9), 1);
	job->len = opcode == NVL_OPC_READ || opcode == NVL_OPC_WRITE ? blocks << ns->block_shift : 0;
	job->buffer = memset(malloc(job->len + !job->len), UNWRITTEN, job->len);
	job->open = true;
	job->io = (struct nvl_nvme_io){
		.ns = ns, .done = finish_job, .opcode = opcode, .blocks = blocks, .data = job->buffer
	};
	nvl_nvme_submit(queue, &job->io, queue->reactor->now);
}

/* Returns the length of the first PDU, or of the whole stream if that makes no sense. */
static size_t first_pdu(const uint8_t *stream, size_t len)
{
	const struct nvl_pdu_header *header = (const void *)stream;

	return len >= sizeof(*header) && header->plen >= sizeof(*header) && header->plen <= len ? header->plen
												: len;
}

static void seal(uint8_t *pdu, size_t from, size_t to, size_t len)
{
	if (from < to && to >= sizeof(struct nvl_pdu_header) && to + NVL_DIGEST_SIZE <= len)
		memcpy(pdu + to, &(uint32_t){ host_crc32c(pdu + from, to - from) }, NVL_DIGEST_SIZE);
}

static void prepare_stream(uint8_t *stream, size_t len)
{
	for (size_t at = 0; at < len; at++)
		stream[at] ^= stream[at] == UNWRITTEN;
	for (size_t size; plan.flags & MEND_DIGESTS && len >= sizeof(struct nvl_pdu_header);
	     stream += size, len -= size) {
		const struct nvl_pdu_header *header = (const void *)stream;

		size = first_pdu(stream, len);
		if (header->flags & NVL_PDU_HDGST)
			seal(stream, 0, header->hlen, size);
		if (header->flags & NVL_PDU_DDGST && header->pdo)
			seal(stream, header->pdo, size - NVL_DIGEST_SIZE, size);
	}
}

static void play(struct nvl_nvme_ctrlr *ctrlr, const uint8_t *stream, size_t len)
{
	struct wire *wire = links[!(plan.flags & TO_ADMIN)];

	for (size_t piece = 0, size; len && !wire->closed; piece++, stream += size, len -= size) {
		links[1]->room = plan.rooms[piece % NVL_COUNT(plan.rooms)] ?: WIRE_UNLIMITED;
		machine_settle();
		size = plan.cuts[piece % NVL_COUNT(plan.cuts)] ?: first_pdu(stream, len);
		size = piece < PIECES_MAX ? NVL_MIN(size, len) : len;
		bytes_append(&wire->to_target, stream, size);
		if (plan.flags & TO_ADMIN)
			nvl_nvme_poll_admin(ctrlr);
	}
	machine_settle();
}

/* This thread does the monitor's part, and acts as the queue's reactor between turns. */
static void use(struct nvl_nvme_ctrlr *ctrlr, struct nvl_reactor *reactor, const uint8_t *data, size_t len)
{
	struct nvl_nvme_queue *queue = ctrlr->queues[0];
	uint8_t *stream = memcpy(malloc(len + !len), data, len);

	queue->reactor = reactor;
	nvl_reactor_set_current(reactor);
	nvl_nvme_queue_thaw(queue, reactor->now, NULL);
	for (unsigned i = 0; ctrlr->id.ns_count && i < NVL_COUNT(jobs); i++)
		start_job(queue, &jobs[i], plan.ios[i].kind, plan.ios[i].blocks);
	nvl_reactor_set_current(NULL);
	prepare_stream(stream, len);
	play(ctrlr, stream, len);
	nvl_reactor_set_current(reactor);
	nvl_nvme_queue_freeze(queue, reactor->now, NULL);
	nvl_nvme_queue_fail(queue, reactor->now, NULL);
	nvl_reactor_set_current(NULL);
	for (unsigned i = 0; i < NVL_COUNT(jobs); i++)
		REQUIRE(!jobs[i].open, "I/O %u never ends", i);
	nvl_nvme_detach(ctrlr);
	free(stream);
}

static void check_text(const char *text, size_t size)
{
	REQUIRE(memchr(text, '\0', size), "a text of the discovery log has no end");
	for (; *text; text++)
		REQUIRE(*text >= ' ' && *text <= '~', "a text of the discovery log is not printable");
}

static void discover(const struct nvl_nvme_remote *remote, struct nvl_target *target)
{
	struct nvl_discovery_entry *entries;
	struct nvl_error err;
	size_t count;

	if (nvl_nvme_discover(remote, &target->settings.nvme_opts, &target->sockets, &entries, &count, &err))
		return;
	for (size_t i = 0; i < count; i++) {
		check_text(entries[i].subnqn, sizeof(entries[i].subnqn));
		check_text(entries[i].traddr, sizeof(entries[i].traddr));
		check_text(entries[i].trsvcid, sizeof(entries[i].trsvcid));
	}
	free(entries);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (size < sizeof(plan))
		return 0;
	memcpy(&plan, data, sizeof(plan));
	format.digests = plan.flags & (NVL_PDU_HDGST | NVL_PDU_DDGST);
	link_count = configuration = 0;
	bytes_written = 0;

	struct nvl_nvme_remote remote = { .traddr = "127.0.0.1",
					  .subnqn = "nqn.2026-01.org.example:far",
					  .hostnqn = "nqn.2026-01.org.example:near",
					  .hdgst = format.digests & NVL_PDU_HDGST,
					  .ddgst = format.digests & NVL_PDU_DDGST };
	struct nvl_target *target = machine_boot(0);
	struct nvl_nvme_ctrlr *ctrlr;
	struct nvl_error err;

	REQUIRE(!nvl_target_start_serving(target, &err), "the target does not start: %s", err.message);
	if (plan.flags & DISCOVER)
		discover(&remote, target);
	else if (!nvl_nvme_attach_remote(&remote, &target->settings.nvme_opts, &target->sockets, 1,
					 &(int){ -1 }, &ctrlr, &err))
		use(ctrlr, target->reactors.at[0], data + sizeof(plan), size - sizeof(plan));
	else
		REQUIRE(!nvl_all_zero(plan.patches, sizeof(plan.patches)), "a sound target is refused: %s",
			err.message);
	machine_halt();
	wires_destroy();
	return 0;
}
