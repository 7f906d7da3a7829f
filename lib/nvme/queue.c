/* An I/O queue, whatever its transport: splitting, waiting for a free slot, and retries. */
#include "nvme/transport.h"

#include "env/memory.h"
#include "util/log.h"

#include <stdlib.h>

#define COMPLETIONS_PER_POLL 64
#define RW_MAX_BLOCKS 65536U
#define RETRIES_MAX 1000

/* Some drives fetch a whole page of ranges, however many the command has. */
static size_t ranges_size(const struct nvl_nvme_queue *queue)
{
	return queue->entries * sizeof(queue->ranges[0]) + NVL_NVME_PAGE;
}

bool nvl_nvme_queue_init(struct nvl_nvme_queue *queue, int node)
{
	nvl_list_init(&queue->waiting);
	queue->slots = nvl_alloc_lines(queue->entries * sizeof(queue->slots[0]));
	queue->ranges = nvl_dma_alloc(ranges_size(queue), node);
	for (uint16_t cid = 0; queue->slots && cid < queue->entries; cid++)
		queue->slots[cid].next_free = cid + 1;
	return queue->slots && queue->ranges;
}

void nvl_nvme_queue_destroy(struct nvl_nvme_queue *queue)
{
	free(queue->slots);
	nvl_dma_free(queue->ranges, ranges_size(queue));
}

/* A ring holds one entry fewer than its size. */
static bool has_free_slot(const struct nvl_nvme_queue *queue)
{
	return queue->outstanding < queue->entries - 1;
}

static uint32_t describe_unmap(struct nvl_nvme_queue *queue, struct nvl_nvme_slot *slot)
{
	struct nvl_dsm_range *range = &queue->ranges[slot->sqe.cid];

	*range = (struct nvl_dsm_range){ .lba = slot->io->lba,
					 .blocks = (uint32_t)NVL_MIN(slot->io->blocks,
								     queue->ctrlr->max_unmap_blocks) };
	slot->sqe.cdw11 = NVL_DSM_DEALLOCATE;
	slot->data = range;
	slot->len = NVL_NVME_PAGE;
	return range->blocks;
}

static uint32_t describe_transfer(const struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_slot *slot)
{
	struct nvl_nvme_io *io = slot->io;
	const struct nvl_nvme_ns *ns = io->ns;
	bool moves_data = io->opcode != NVL_OPC_WRITE_ZEROES || ctrlr->zeroes;
	uint32_t most = moves_data ? ctrlr->max_transfer >> ns->block_shift
				   : NVL_MAX(NVL_MIN(ctrlr->max_zeroes >> ns->block_shift, RW_MAX_BLOCKS), 1);

	if (unlikely(ns->boundary) && moves_data)
		most = NVL_MIN(most, ns->boundary - (uint32_t)(io->lba & (ns->boundary - 1)));

	uint32_t blocks = (uint32_t)NVL_MIN(io->blocks, most);

	slot->sqe.rw.lba = io->lba;
	slot->sqe.rw.blocks_minus_1 = (uint16_t)(blocks - 1);
	slot->sqe.rw.control = io->control;
	slot->len = moves_data ? blocks << ns->block_shift : 0;
	if (likely(io->opcode != NVL_OPC_WRITE_ZEROES)) {
		slot->data = io->data;
		io->data += slot->len;
	} else if (moves_data) {
		slot->data = ctrlr->zeroes;
		slot->sqe.opcode = NVL_OPC_WRITE;
		slot->sqe.rw.control &= NVL_RW_FUA;
	}
	return blocks;
}

static void issue_command(struct nvl_nvme_queue *queue, struct nvl_nvme_io *io, uint64_t now)
{
	uint16_t cid = queue->first_free;
	struct nvl_nvme_slot *slot = &queue->slots[cid];
	uint32_t blocks = 0;

	queue->first_free = slot->next_free;
	queue->outstanding++;
	*slot = (struct nvl_nvme_slot){ .io = io,
					.issued_at = now,
					.sqe = { .opcode = io->opcode, .cid = cid, .nsid = io->ns->nsid } };
	if (unlikely(io->opcode == NVL_OPC_DSM))
		blocks = describe_unmap(queue, slot);
	else if (likely(io->opcode != NVL_OPC_FLUSH))
		blocks = describe_transfer(queue->ctrlr, slot);
	io->lba += blocks;
	io->blocks -= blocks;
	io->commands++;
	queue->transport->submit(queue, &slot->sqe, slot->data, slot->len);
}

/* Waiting I/Os take a command each in turn, so that a huge one does not hold up the rest. */
static void issue_waiting(struct nvl_nvme_queue *queue, uint64_t now)
{
	while (!nvl_list_empty(&queue->waiting) && has_free_slot(queue)) {
		struct nvl_nvme_io *io =
			nvl_container_of(nvl_list_pop(&queue->waiting), struct nvl_nvme_io, link);

		issue_command(queue, io, now);
		if (io->blocks)
			nvl_list_append(&queue->waiting, &io->link);
	}
}

void nvl_nvme_submit(struct nvl_nvme_queue *queue, struct nvl_nvme_io *io, uint64_t now)
{
	io->status = NVL_SC_SUCCESS;
	io->commands = 0;
	/* Deallocation is only advice. */
	if (unlikely(io->opcode == NVL_OPC_DSM && !(queue->ctrlr->oncs & NVL_ONCS_DSM))) {
		io->done(io);
		return;
	}
	nvl_list_append(&queue->waiting, &io->link);
	issue_waiting(queue, now);
}

void nvl_nvme_ring(struct nvl_nvme_queue *queue)
{
	queue->transport->ring(queue);
}

static void finish_command(struct nvl_nvme_queue *queue, struct nvl_nvme_slot *slot, uint16_t status)
{
	struct nvl_nvme_io *io = slot->io;

	slot->io = NULL;
	slot->next_free = queue->first_free;
	queue->first_free = slot->sqe.cid;
	queue->outstanding--;
	if (unlikely(status) && !io->status) {
		io->status = status;
		io->blocks = 0;
		nvl_list_remove(&io->link);
	}
	if (!--io->commands && !io->blocks)
		io->done(io);
}

static NVL_COLD void handle_failure(struct nvl_nvme_queue *queue, struct nvl_nvme_slot *slot, uint16_t status,
				    uint64_t now)
{
	int32_t allowed = queue->ctrlr->opts.bdev_retry_count;

	if (!(status & NVL_SC_DNR) &&
	    slot->retries++ < (allowed < 0 ? RETRIES_MAX : NVL_MIN(allowed, RETRIES_MAX))) {
		slot->issued_at = now;
		queue->transport->submit(queue, &slot->sqe, slot->data, slot->len);
		return;
	}
	nvl_warn_limited("drive %s failed opcode %#x on namespace %u with status %#x", queue->ctrlr->address,
			 slot->sqe.opcode, slot->sqe.nsid, status & NVL_SC_MASK);
	finish_command(queue, slot, status);
}

unsigned nvl_nvme_poll(struct nvl_nvme_queue *queue, uint64_t now)
{
	struct nvl_cqe cqes[COMPLETIONS_PER_POLL];
	unsigned count = queue->transport->reap(queue, cqes, COMPLETIONS_PER_POLL);

	for (const struct nvl_cqe *cqe = cqes; cqe < cqes + count; cqe++) {
		if (unlikely(cqe->cid >= queue->entries || !queue->slots[cqe->cid].io))
			nvl_warn_limited("drive %s completed command %u, which it did not have",
					 queue->ctrlr->address, cqe->cid);
		else if (unlikely(cqe->status >> 1))
			handle_failure(queue, &queue->slots[cqe->cid], cqe->status >> 1, now);
		else
			finish_command(queue, &queue->slots[cqe->cid], NVL_SC_SUCCESS);
	}
	issue_waiting(queue, now);
	return count;
}
