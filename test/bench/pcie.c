/* 4 KiB reads through the PCIe queue, against a drive that is only its rings. For callgrind: see costs.py. */
#include "nvme/pcie.h"
#include "env/memory.h"

#include <stdio.h>

#define ENTRIES 512
#define BATCH 32
#define BATCHES 1000

static struct nvl_pcie_ctrlr pcie;
static uint32_t registers[2048];
static struct nvl_nvme_io ios[BATCH];
static unsigned finished;

static void count_done(NVL_UNUSED struct nvl_nvme_io *io)
{
	finished++;
}

__attribute__((noinline)) static void driver_submits(struct nvl_nvme_queue *queue, uint8_t *data,
						     uint64_t now)
{
	static struct nvl_nvme_ns ns = { .nsid = 1, .block_shift = 12 };

	for (unsigned i = 0; i < BATCH; i++) {
		ios[i] = (struct nvl_nvme_io){ .ns = &ns,
					       .done = count_done,
					       .opcode = NVL_OPC_READ,
					       .lba = i,
					       .blocks = 1,
					       .data = data };
		nvl_nvme_submit(queue, &ios[i], now);
	}
	nvl_nvme_ring(queue);
}

__attribute__((noinline)) static void driver_completes(struct nvl_nvme_queue *queue)
{
	nvl_nvme_poll(queue, 0);
}

static void *ring_at(enum nvl_register reg)
{
	void *ring;

	memcpy(&ring, &registers[reg / 4], sizeof(ring));
	return ring;
}

int main(void)
{
	pcie.device = (struct nvl_pci_device){ .fd = -1,
					       .bar0 = (uint8_t *)registers,
					       .bar0_size = sizeof(registers) };
	pcie.base.transport = &nvl_pcie_transport;
	pcie.base.id.max_transfer = NVL_NVME_MAX_TRANSFER;
	/* Each batch is a new turn, and so looks there for a notice. */
	pcie.base.admin = nvl_pcie_transport.alloc_queue(&pcie.base, 0, NVL_NVME_ADMIN_ENTRIES, -1);
	if (!pcie.base.admin || nvl_pcie_transport.connect_queue(pcie.base.admin, NULL))
		return 1;

	struct nvl_nvme_queue *queue = nvl_pcie_transport.alloc_queue(&pcie.base, 0, ENTRIES, -1);
	uint8_t *data = nvl_dma_alloc(NVL_NVME_PAGE, -1);

	if (!queue || !nvl_nvme_queue_init(queue, -1) || nvl_pcie_transport.connect_queue(queue, NULL))
		return 1;

	const struct nvl_sqe *sq = ring_at(NVL_REG_ASQ);
	struct nvl_cqe *cq = ring_at(NVL_REG_ACQ);

	for (unsigned batch = 0; batch < BATCHES; batch++) {
		driver_submits(queue, data, batch + 1);
		for (unsigned n = batch * BATCH; n < (batch + 1) * BATCH; n++)
			cq[n % ENTRIES] =
				(struct nvl_cqe){ .cid = sq[n % ENTRIES].cid, .status = !(n / ENTRIES % 2) };
		driver_completes(queue);
	}
	printf("%u\n", finished);
	return 0;
}
