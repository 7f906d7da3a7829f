/* NVMe over PCIe: registers, rings, doorbells and PRP lists. An I/O address equals its pointer, except for a
 * drive without an IOMMU, which has a `submit` of its own. */
#include "nvme/pcie.h"

#include "env/memory.h"
#include "util/log.h"
#include "util/text.h"

#include <stdlib.h>

/* This many entries describe the largest command at any alignment. It is a power of 2, so no PRP list crosses
 * a page. */
#define PRPS_PER_SLOT (NVL_NVME_MAX_TRANSFER / NVL_NVME_PAGE)
#define QUEUE_CONTIGUOUS 1U
#define QUEUE_MEDIUM_PRIORITY (2U << 1)

/* Orders accesses to the rings against register accesses and DMA. On x86 the hardware keeps that order, so
 * only the compiler needs a barrier. */
#if defined(__aarch64__)
#define device_barrier() __asm__ volatile("dmb osh" ::: "memory")
#elif defined(__x86_64__)
#define device_barrier() __asm__ volatile("" ::: "memory")
#else
#define device_barrier() __sync_synchronize()
#endif

struct pcie_queue {
	struct nvl_nvme_queue base;
	struct nvl_sqe *sq;
	volatile struct nvl_cqe *cq;
	uint64_t *prp_lists;
	volatile uint32_t *sq_doorbell, *cq_doorbell;
	uint16_t sq_tail, sq_rung, cq_head, phase;
	uint32_t peek_from; /* of the admin queue: an index of `cq`, above the phase that is expected there */
};

static const struct nvl_nvme_transport physical_transport;

static struct nvl_pci_device *device_of(struct nvl_nvme_ctrlr *ctrlr)
{
	return &nvl_container_of(ctrlr, struct nvl_pcie_ctrlr, base)->device;
}

static struct pcie_queue *pcie_of(struct nvl_nvme_queue *queue)
{
	return nvl_container_of(queue, struct pcie_queue, base);
}

static volatile uint32_t *register_at(struct nvl_nvme_ctrlr *ctrlr, size_t offset)
{
	return (volatile uint32_t *)(device_of(ctrlr)->bar0 + offset);
}

static uint32_t pcie_read32(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg)
{
	uint32_t value = *register_at(ctrlr, reg);

	return nvl_pci_is_ours(device_of(ctrlr)) ? value : NVL_NVME_GONE;
}

static void pcie_write32(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg, uint32_t value)
{
	device_barrier();
	if (nvl_pci_is_ours(device_of(ctrlr)))
		*register_at(ctrlr, reg) = value;
}

static uint64_t io_address(struct nvl_nvme_ctrlr *ctrlr, const volatile void *memory)
{
	return device_of(ctrlr)->is_physical ? nvl_dma_physical(memory) : (uintptr_t)memory;
}

static void write_address(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg, const volatile void *memory)
{
	uint64_t address = io_address(ctrlr, memory);

	pcie_write32(ctrlr, reg, (uint32_t)address);
	pcie_write32(ctrlr, reg + 4, (uint32_t)(address >> 32));
}

static int pcie_open(struct nvl_nvme_ctrlr *ctrlr, const char *address, struct nvl_error *err)
{
	return nvl_pci_open_nvme(device_of(ctrlr), address, err);
}

static bool pcie_hard_reset(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_pci_allow_dma(device_of(ctrlr), false);
	return nvl_pci_reset(device_of(ctrlr));
}

static int pcie_watched_fd(struct nvl_nvme_ctrlr *ctrlr)
{
	return device_of(ctrlr)->release_fd;
}

static void pcie_close(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_pci_close(device_of(ctrlr));
}

static void pcie_free_queue(struct nvl_nvme_queue *base)
{
	struct pcie_queue *queue = pcie_of(base);

	nvl_dma_free(queue->sq, base->entries * sizeof(*queue->sq));
	nvl_dma_free((void *)queue->cq, base->entries * sizeof(*queue->cq));
	nvl_dma_free(queue->prp_lists, base->entries * sizeof(uint64_t[PRPS_PER_SLOT]));
	free(queue);
}

static struct nvl_nvme_queue *pcie_alloc_queue(struct nvl_nvme_ctrlr *ctrlr, uint16_t qid, uint16_t entries,
					       int node)
{
	struct pcie_queue *queue = nvl_alloc_lines(sizeof(*queue));

	if (!queue)
		return NULL;
	queue->base = (struct nvl_nvme_queue){
		.ctrlr = ctrlr, .transport = ctrlr->transport, .qid = qid, .entries = entries
	};
	queue->sq = nvl_dma_alloc(entries * sizeof(*queue->sq), node);
	queue->cq = nvl_dma_alloc(entries * sizeof(*queue->cq), node);
	queue->prp_lists = nvl_dma_alloc(entries * sizeof(uint64_t[PRPS_PER_SLOT]), node);
	if (queue->sq && queue->cq && queue->prp_lists)
		return &queue->base;
	pcie_free_queue(&queue->base);
	return NULL;
}

/* A drive that has failed may come back with or without an IOMMU, so this is decided at each connection. */
static void choose_transport(struct nvl_nvme_queue *queue)
{
	queue->transport = device_of(queue->ctrlr)->is_physical ? &physical_transport : &nvl_pcie_transport;
	if (queue->ctrlr->transport != queue->transport)
		nvl_store(queue->ctrlr->transport, queue->transport);
}

static int pcie_connect_queue(struct nvl_nvme_queue *base, struct nvl_error *err)
{
	struct pcie_queue *queue = pcie_of(base);
	struct nvl_nvme_ctrlr *ctrlr = base->ctrlr;
	uint32_t last = base->entries - 1U;
	size_t stride = NVL_CAP_DOORBELL_STRIDE(ctrlr->cap),
	       doorbell = NVL_REG_DOORBELLS + 2 * stride * base->qid;

	if (doorbell + 2 * stride > device_of(ctrlr)->bar0_size)
		return nvl_fail(err, ENOTSUP,
				"drive %s has no doorbell for queue %u; set a lower num_io_queues",
				ctrlr->address, base->qid);
	choose_transport(base);
	queue->sq_doorbell = register_at(ctrlr, doorbell);
	queue->cq_doorbell = register_at(ctrlr, doorbell + stride);
	memset((void *)queue->cq, 0, base->entries * sizeof(*queue->cq));
	queue->sq_tail = queue->sq_rung = queue->cq_head = 0;
	queue->phase = 1;
	nvl_store(queue->peek_from, 1);
	if (!base->qid) {
		nvl_pci_allow_dma(device_of(ctrlr), true);
		pcie_write32(ctrlr, NVL_REG_AQA, last << 16 | last);
		write_address(ctrlr, NVL_REG_ASQ, queue->sq);
		write_address(ctrlr, NVL_REG_ACQ, queue->cq);
		return 0;
	}

	struct nvl_sqe create = { .opcode = NVL_OPC_CREATE_CQ,
				  .prp = { io_address(ctrlr, queue->cq) },
				  .cdw10 = last << 16 | base->qid,
				  .cdw11 = QUEUE_CONTIGUOUS };
	int rc = nvl_nvme_admin(ctrlr, "Create I/O Completion Queue", create, 0, NULL, err);

	create.opcode = NVL_OPC_CREATE_SQ;
	create.prp[0] = io_address(ctrlr, queue->sq);
	create.cdw11 |= (uint32_t)base->qid << 16;
	if (ctrlr->quirks & NVL_QUIRK_MEDIUM_PRIORITY)
		create.cdw11 |= QUEUE_MEDIUM_PRIORITY;
	return rc ? rc : nvl_nvme_admin(ctrlr, "Create I/O Submission Queue", create, 0, NULL, err);
}

static int pcie_disconnect_queue(struct nvl_nvme_queue *queue)
{
	struct nvl_sqe delete = { .opcode = NVL_OPC_DELETE_SQ, .cdw10 = queue->qid };
	int rc = nvl_nvme_admin(queue->ctrlr, "Delete I/O Submission Queue", delete, 0, NULL, NULL);

	delete.opcode = NVL_OPC_DELETE_CQ;
	return rc ? rc : nvl_nvme_admin(queue->ctrlr, "Delete I/O Completion Queue", delete, 0, NULL, NULL);
}

static inline uint64_t translate(const void *memory, bool is_physical)
{
	return is_physical ? nvl_dma_physical(memory) : (uintptr_t)memory;
}

/* Each page is translated by itself, since a buffer may lie in two hugepages. */
static inline void describe_pages(struct pcie_queue *queue, struct nvl_sqe *sqe, const uint8_t *start,
				  uint32_t len, bool is_physical)
{
	const uint8_t *end = start + len, *page = start + (NVL_NVME_PAGE - (uintptr_t)start % NVL_NVME_PAGE);

	sqe->prp[0] = translate(start, is_physical);
	if (end <= page + NVL_NVME_PAGE) {
		sqe->prp[1] = end > page ? translate(page, is_physical) : 0;
		return;
	}

	uint64_t *list = queue->prp_lists + (size_t)sqe->cid * PRPS_PER_SLOT;

	sqe->prp[1] = translate(list, is_physical);
	for (; page < end; page += NVL_NVME_PAGE)
		*list++ = translate(page, is_physical);
}

/* It is compiled once for each value of `is_physical`. */
__attribute__((always_inline)) static inline void
submit(struct nvl_nvme_queue *base, const struct nvl_sqe *sqe, void *data, uint32_t len, bool is_physical)
{
	struct pcie_queue *queue = pcie_of(base);
	struct nvl_sqe *entry = &queue->sq[queue->sq_tail];

	*entry = *sqe;
	if (len)
		describe_pages(queue, entry, data, len, is_physical);
	if (++queue->sq_tail == base->entries)
		queue->sq_tail = 0;
}

static void pcie_submit(struct nvl_nvme_queue *base, const struct nvl_sqe *sqe, void *data, uint32_t len)
{
	submit(base, sqe, data, len, false);
}

static void physical_submit(struct nvl_nvme_queue *base, const struct nvl_sqe *sqe, void *data, uint32_t len)
{
	submit(base, sqe, data, len, true);
}

static void pcie_ring(struct nvl_nvme_queue *base)
{
	struct pcie_queue *queue = pcie_of(base);

	if (queue->sq_rung == queue->sq_tail)
		return;
	device_barrier();
	*queue->sq_doorbell = queue->sq_rung = queue->sq_tail;
}

static unsigned pcie_reap(struct nvl_nvme_queue *base, struct nvl_cqe *cqes, unsigned room)
{
	struct pcie_queue *queue = pcie_of(base);
	unsigned count = 0;

	/* The caller has dealt with all that it reaped before. */
	if (unlikely(!base->qid))
		nvl_store(queue->peek_from, (uint32_t)queue->cq_head << 1 | queue->phase);
	while (count < room && (queue->cq[queue->cq_head].status & 1) == queue->phase) {
		device_barrier();
		cqes[count++] = ((const struct nvl_cqe *)queue->cq)[queue->cq_head];
		if (++queue->cq_head == base->entries) {
			queue->cq_head = 0;
			queue->phase ^= 1;
		}
	}
	if (count) {
		device_barrier();
		*queue->cq_doorbell = queue->cq_head;
	}
	return count;
}

static bool pcie_peek(struct nvl_nvme_queue *base, uint16_t cid, struct nvl_cqe *cqe)
{
	const struct pcie_queue *queue = pcie_of(base);
	uint32_t from = nvl_load(queue->peek_from), at = from >> 1, phase = from & 1;

	for (unsigned seen = 0; (queue->cq[at].status & 1) == phase && seen < base->entries; seen++) {
		device_barrier();
		*cqe = queue->cq[at];
		if (cqe->cid == cid)
			return true;
		if (++at == base->entries) {
			at = 0;
			phase ^= 1;
		}
	}
	return false;
}

/* clang-format off */
#define SHARED_OPERATIONS \
	.read32 = pcie_read32, \
	.write32 = pcie_write32, \
	.open = pcie_open, \
	.close = pcie_close, \
	.hard_reset = pcie_hard_reset, \
	.watched_fd = pcie_watched_fd, \
	.alloc_queue = pcie_alloc_queue, \
	.connect_queue = pcie_connect_queue, \
	.disconnect_queue = pcie_disconnect_queue, \
	.free_queue = pcie_free_queue, \
	.ring = pcie_ring, \
	.reap = pcie_reap, \
	.peek = pcie_peek
/* clang-format on */

const struct nvl_nvme_transport nvl_pcie_transport = { SHARED_OPERATIONS, .submit = pcie_submit };
static const struct nvl_nvme_transport physical_transport = { SHARED_OPERATIONS, .submit = physical_submit };

int nvl_nvme_attach_pcie(const char *address, const struct nvl_nvme_opts *opts, unsigned queues,
			 const int *nodes, struct nvl_nvme_ctrlr **out, struct nvl_error *err)
{
	struct nvl_pcie_ctrlr *pcie = nvl_alloc_lines(sizeof(*pcie));
	int rc = pcie ? nvl_pci_open_nvme(&pcie->device, address, err) : nvl_fail_no_memory(err);

	if (rc) {
		free(pcie);
		return rc;
	}
	pcie->base.transport = &nvl_pcie_transport;
	pcie->base.opts = *opts;
	pcie->base.node = pcie->device.node;
	NVL_TEXT_COPY(pcie->base.address, address);
	if (pcie->device.is_physical && queues)
		nvl_warn("drive %s is behind no IOMMU, so nothing keeps it from the rest of this machine's "
			 "memory",
			 address);
	nvl_nvme_find_quirks(&pcie->base, pcie->device.vendor_id, pcie->device.device_id);
	*out = &pcie->base;
	return nvl_nvme_start(&pcie->base, queues, nodes, err);
}
