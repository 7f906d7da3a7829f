/* The PCIe queues against a model of a drive, which follows the PRPs and answers in any order. */
#include "unit.h"

#include "env/memory.h"
#include "nvme/pcie.h"

#include <stdlib.h>

#define ENTRIES 8
#define BLOCK 512U
#define BLOCKS 4096U
#define IOS 6
#define LANE (BLOCKS / IOS)

static struct nvl_pcie_ctrlr pcie;
static uint32_t registers[2048];
static struct nvl_nvme_queue *queue;
static struct nvl_nvme_ns ns = { .nsid = 1, .block_shift = 9, .blocks = BLOCKS };
static uint8_t media[BLOCKS * BLOCK], expected[BLOCKS * BLOCK];
static unsigned finished;

static struct {
	struct nvl_sqe *sq, taken[ENTRIES];
	struct nvl_cqe *cq;
	unsigned sq_head, cq_tail, phase, taken_count, commands;
	uint16_t (*status_of)(const struct nvl_sqe *sqe);
} drive;

static void *memory_at(uint64_t address)
{
	return (void *)address; /* NOLINT(performance-no-int-to-ptr): an I/O address is a pointer */
}

static uint64_t register64(enum nvl_register reg)
{
	return registers[reg / 4] | (uint64_t)registers[reg / 4 + 1] << 32;
}

/* Queue 0 is the one whose rings the registers reveal; it works as any other does. */
static void begin(uint32_t max_transfer, uint16_t oncs)
{
	static uint8_t zeroes[NVL_NVME_MAX_TRANSFER];

	memset(registers, 0, sizeof(registers));
	pcie.device = (struct nvl_pci_device){ .fd = -1,
					       .bar0 = (uint8_t *)registers,
					       .bar0_size = sizeof(registers) };
	pcie.base.transport = &nvl_pcie_transport;
	pcie.base.opts.bdev_retry_count = 2;
	pcie.base.id.oncs = oncs;
	pcie.base.zeroes = oncs & NVL_ONCS_WRITE_ZEROES ? NULL : zeroes;
	pcie.base.id.max_transfer = pcie.base.id.max_zeroes = max_transfer;
	pcie.base.id.max_unmap_blocks = 100;
	queue = nvl_pcie_transport.alloc_queue(&pcie.base, 0, ENTRIES, -1);
	if (!queue || !nvl_nvme_queue_init(queue, -1) || nvl_pcie_transport.connect_queue(queue, NULL))
		abort();
	pcie.base.admin = queue;
	drive = (typeof(drive)){ .sq = memory_at(register64(NVL_REG_ASQ)),
				 .cq = memory_at(register64(NVL_REG_ACQ)),
				 .phase = 1 };
	finished = 0;
}

static void end(void)
{
	nvl_nvme_queue_destroy(queue);
	nvl_pcie_transport.free_queue(queue);
}

static void transfer(const struct nvl_sqe *sqe, uint8_t *blocks, size_t len)
{
	size_t piece = NVL_MIN(len, NVL_NVME_PAGE - sqe->prp[0] % NVL_NVME_PAGE);
	const uint64_t *next = len - piece > NVL_NVME_PAGE ? memory_at(sqe->prp[1]) : &sqe->prp[1];
	uint8_t *page = memory_at(sqe->prp[0]);

	CHECK(len <= pcie.base.id.max_transfer && !(sqe->prp[0] % 4));
	for (;;) {
		memcpy(sqe->opcode == NVL_OPC_READ ? page : blocks,
		       sqe->opcode == NVL_OPC_READ ? blocks : page, piece);
		blocks += piece;
		len -= piece;
		if (!len)
			return;
		CHECK(!(*next % NVL_NVME_PAGE));
		page = memory_at(*next++);
		piece = NVL_MIN(len, NVL_NVME_PAGE);
	}
}

static void execute(const struct nvl_sqe *sqe)
{
	size_t len = (size_t)(sqe->rw.nlb + 1) * BLOCK;

	if (sqe->opcode == NVL_OPC_DSM) {
		const struct nvl_dsm_range *range = memory_at(sqe->prp[0]);

		CHECK(range->nlb <= pcie.base.id.max_unmap_blocks && sqe->cdw11 == NVL_DSM_DEALLOCATE);
		CHECK(sqe->prp[1] || !(sqe->prp[0] % NVL_NVME_PAGE)); /* a whole page can be fetched */
		memset(media + range->slba * BLOCK, 0, (size_t)range->nlb * BLOCK);
	} else if (sqe->opcode == NVL_OPC_WRITE_ZEROES) {
		CHECK(pcie.base.id.oncs & NVL_ONCS_WRITE_ZEROES && len <= pcie.base.id.max_zeroes);
		memset(media + sqe->rw.slba * BLOCK, 0, len);
	} else {
		CHECK(!ns.boundary ||
		      sqe->rw.slba / ns.boundary == (sqe->rw.slba + sqe->rw.nlb) / ns.boundary);
		transfer(sqe, media + sqe->rw.slba * BLOCK, len);
	}
}

static void step_drive(void)
{
	for (; drive.sq_head != registers[NVL_REG_DOORBELLS / 4];
	     drive.sq_head = (drive.sq_head + 1) % ENTRIES)
		drive.taken[drive.taken_count++] = drive.sq[drive.sq_head];
	for (unsigned n = random_below(4); n && drive.taken_count; n--) {
		struct nvl_sqe *sqe = &drive.taken[random_below(drive.taken_count)];
		uint16_t status = drive.status_of ? drive.status_of(sqe) : 0;

		if (!status)
			execute(sqe);
		drive.commands++;
		CHECK((drive.cq_tail + 1) % ENTRIES != registers[NVL_REG_DOORBELLS / 4 + 1]);
		drive.cq[drive.cq_tail] =
			(struct nvl_cqe){ .cid = sqe->cid, .status = (uint16_t)(status << 1 | drive.phase) };
		drive.cq_tail = (drive.cq_tail + 1) % ENTRIES;
		drive.phase ^= !drive.cq_tail;
		*sqe = drive.taken[--drive.taken_count];
	}
}

static void run_until_idle(void)
{
	for (unsigned step = 0; queue->outstanding && step < 100000; step++) {
		nvl_nvme_ring(queue);
		step_drive();
		nvl_nvme_poll(queue, 0);
	}
}

static void count_done(NVL_UNUSED struct nvl_nvme_io *io)
{
	finished++;
}

static void run_batch(uint8_t *buffers)
{
	static const uint8_t opcodes[] = { NVL_OPC_READ,  NVL_OPC_READ,		NVL_OPC_WRITE,
					   NVL_OPC_WRITE, NVL_OPC_WRITE_ZEROES, NVL_OPC_DSM };
	struct nvl_nvme_io ios[IOS], asked[IOS];

	for (unsigned i = 0; i < IOS; i++) {
		uint32_t blocks = 1 + random_below(random_below(2) ? 24 : LANE - 8);
		struct nvl_nvme_io io = { .ns = &ns,
					  .done = count_done,
					  .opcode = opcodes[random_below(sizeof(opcodes))],
					  .blocks = blocks,
					  .lba = i * LANE + random_below(LANE - blocks),
					  .data = buffers + (size_t)i * LANE * BLOCK +
						  (size_t)random_below(1024) * 4 };

		for (size_t at = 0; io.opcode != NVL_OPC_READ && at < (size_t)blocks * BLOCK; at++)
			expected[io.lba * BLOCK + at] = io.data[at] =
				io.opcode == NVL_OPC_WRITE ? (uint8_t)random_below(256) : 0;
		asked[i] = ios[i] = io;
		nvl_nvme_submit(queue, &ios[i], 0);
	}
	run_until_idle();
	for (unsigned i = 0; i < IOS; i++)
		CHECK(!ios[i].status &&
		      !memcmp(asked[i].data, expected + asked[i].lba * BLOCK, asked[i].blocks * BLOCK));
}

TEST(io_of_any_size_and_alignment_reaches_the_right_blocks)
{
	uint8_t *buffers = nvl_dma_alloc(sizeof(media), -1);

	for (unsigned round = 0; round < 60; round++) {
		begin(NVL_NVME_MAX_TRANSFER >> round % 6,
		      NVL_ONCS_DSM | (round & 8 ? NVL_ONCS_WRITE_ZEROES : 0));
		ns.boundary = round % 5 ? 0 : 64;
		for (unsigned batch = 0; batch < 4; batch++)
			run_batch(buffers);
		CHECK(finished == 4 * IOS && !memcmp(media, expected, sizeof(media)));
		end();
	}
	nvl_dma_free(buffers, sizeof(media));
}

TEST(a_turn_rings_the_doorbell_once)
{
	struct nvl_nvme_io ios[3];

	begin(8 * KIB, NVL_ONCS_WRITE_ZEROES);
	for (unsigned i = 0; i < 3; i++) {
		ios[i] = (struct nvl_nvme_io){
			.ns = &ns, .done = count_done, .opcode = NVL_OPC_WRITE_ZEROES, .blocks = 1
		};
		nvl_nvme_submit(queue, &ios[i], 0);
	}
	CHECK(registers[NVL_REG_DOORBELLS / 4] == 0);
	nvl_nvme_ring(queue);
	CHECK(registers[NVL_REG_DOORBELLS / 4] == 3);
	run_until_idle();
	CHECK(finished == 3);
	end();
}

static uint16_t planned_failure;

static uint16_t fail_block_16(const struct nvl_sqe *sqe)
{
	return sqe->rw.slba == 16 ? planned_failure : 0;
}

TEST(a_failed_part_is_retried_and_then_fails_the_whole_once)
{
	for (unsigned final = 0; final < 2; final++) {
		struct nvl_nvme_io io = {
			.ns = &ns, .done = count_done, .opcode = NVL_OPC_WRITE_ZEROES, .blocks = 48
		};

		begin(8 * KIB, NVL_ONCS_WRITE_ZEROES);
		planned_failure = NVL_SC_WRITE_FAULT | (final ? NVL_SC_DNR : 0);
		drive.status_of = fail_block_16;
		nvl_nvme_submit(queue, &io, 0);
		run_until_idle();
		CHECK(finished == 1 && io.status == planned_failure && drive.commands == (final ? 3 : 5));
		end();
	}
}

/* The monitor bars the namespaces between the reap that returns a notice and the next one. */
TEST(a_completion_can_be_peeked_at_until_the_reap_after_its_own)
{
	const struct nvl_nvme_transport *transport = &nvl_pcie_transport;
	struct nvl_cqe cqe;

	begin(4096, 0);
	for (uint16_t cid = 0; cid < 6 * ENTRIES; cid += 3) {
		CHECK(!transport->peek(queue, cid + 2, &cqe));
		for (uint16_t at = cid; at < cid + 3; at++)
			drive.cq[at % ENTRIES] =
				(struct nvl_cqe){ .result = at, .cid = at, .status = !(at / ENTRIES % 2) };
		for (unsigned reaps = 0; reaps < 4; reaps++) {
			CHECK(transport->peek(queue, cid + 2, &cqe) && cqe.result == cid + 2U);
			CHECK(transport->reap(queue, &cqe, 1) == (reaps < 3));
		}
		CHECK(!transport->peek(queue, cid + 2, &cqe));
	}
	end();
}
