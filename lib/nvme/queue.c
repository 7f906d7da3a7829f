/* An I/O queue, whatever its transport: splitting, waiting for a free slot, and retries. */
#include "nvme/transport.h"

#include "env/memory.h"
#include "nvme/availability.h"
#include "nvme/cache.h"
#include "nvme/events.h"
#include "nvme/format.h"
#include "nvme/head.h"
#include "nvme/own_stalls.h"
#include "reactor/reactor.h"
#include "util/log.h"

#include <stdlib.h>

#define COMPLETIONS_PER_POLL 64
#define RW_MAX_BLOCKS 65536U
#define RETRIES_MAX 1000
/* When a command has taken this long, the monitor is woken to check the controller's status, even if no
 * timeout is set. */
#define SUSPICIOUS (500 * MSEC)
/* A command that ends with Command Interrupted is sent again after a pause that doubles, for about 10 s. */
#define INTERRUPTION_PAUSE (1 * MSEC)
#define INTERRUPTION_DOUBLINGS_MAX 7
#define INTERRUPTIONS_MAX 85
#define CHECKS_PER_TIMEOUT 4
#define CHECK_PERIOD_MIN (1 * MSEC)
/* The monitor's commands may be stuck in half of a queue, and a pair needs two slots of the rest. */
#define PAIR_ENTRIES_MIN 5

/* A queue that has no reactor yet belongs to whoever is setting it up. */
static bool caller_owns(const struct nvl_nvme_queue *queue)
{
	return !queue->reactor || nvl_caller_owns_reactor(queue->reactor);
}

/* The array is padded by a page, because some drives fetch a whole page of ranges however few the command
 * has. */
static size_t ranges_size(const struct nvl_nvme_queue *queue)
{
	return queue->entries * sizeof(queue->ranges[0]) + NVL_NVME_PAGE;
}

bool nvl_nvme_queue_init(struct nvl_nvme_queue *queue, int node)
{
	nvl_list_init(&queue->waiting);
	nvl_list_init(&queue->paused);
	queue->slots = nvl_alloc_lines(queue->entries * sizeof(queue->slots[0]));
	queue->ranges = nvl_dma_alloc(ranges_size(queue), node);
	for (uint16_t cid = 0; queue->slots && cid < queue->entries; cid++)
		queue->slots[cid].next_free = cid + 1;
	return queue->slots && queue->ranges;
}

void nvl_nvme_queue_destroy(struct nvl_nvme_queue *queue)
{
	nvl_nvme_free_journal(queue);
	free(queue->slots);
	nvl_dma_free(queue->ranges, ranges_size(queue));
}

/* A ring holds one entry fewer than its size. */
static bool has_free_slot(const struct nvl_nvme_queue *queue)
{
	return queue->outstanding < queue->entries - 1 && likely(queue->state == NVL_NVME_ENABLED);
}

static uint32_t describe_unmap(struct nvl_nvme_queue *queue, struct nvl_nvme_slot *slot)
{
	struct nvl_dsm_range *range = &queue->ranges[slot->sqe.cid];
	uint32_t most = nvl_load(queue->ctrlr->id.max_unmap_blocks);

	*range = (struct nvl_dsm_range){ .slba = slot->io->lba,
					 .nlb = (uint32_t)NVL_MIN(slot->io->blocks, most) };
	slot->sqe.cdw11 = NVL_DSM_DEALLOCATE;
	slot->data = range;
	slot->len = queue->transport->is_fabric ? sizeof(*range) : NVL_NVME_PAGE;
	return range->nlb;
}

static uint32_t describe_transfer(const struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_slot *slot)
{
	struct nvl_nvme_io *io = slot->io;
	const struct nvl_nvme_ns *ns = io->ns;
	bool moves_data = io->opcode != NVL_OPC_WRITE_ZEROES || ctrlr->zeroes;
	uint32_t most = moves_data
				? ctrlr->id.max_transfer >> ns->block_shift
				: NVL_MAX(NVL_MIN(ctrlr->id.max_zeroes >> ns->block_shift, RW_MAX_BLOCKS), 1);

	if (unlikely(ns->boundary) && moves_data)
		most = NVL_MIN(most, ns->boundary - (uint32_t)(io->lba & (ns->boundary - 1)));

	uint32_t blocks = (uint32_t)NVL_MIN(io->blocks, most);

	slot->sqe.rw.slba = io->lba;
	slot->sqe.rw.nlb = (uint16_t)(blocks - 1);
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
	if (unlikely(ns->protection.type))
		nvl_nvme_protect(ns, &slot->sqe);
	return blocks;
}

static NVL_COLD void describe_raw(struct nvl_nvme_slot *slot)
{
	const struct nvl_nvme_raw_io *raw = nvl_container_of(slot->io, struct nvl_nvme_raw_io, io);
	uint16_t cid = slot->sqe.cid;

	slot->is_raw = true;
	slot->sqe = raw->sqe;
	slot->sqe.cid = cid;
	slot->data = raw->io.data;
	slot->len = raw->len;
}

static inline struct nvl_nvme_slot *take_slot(struct nvl_nvme_queue *queue, struct nvl_nvme_io *io,
					      uint64_t now)
{
	uint16_t cid = queue->first_free;
	struct nvl_nvme_slot *slot = &queue->slots[cid];

	nvl_assert(!slot->io);
	queue->first_free = slot->next_free;
	queue->outstanding++;
	*slot = (struct nvl_nvme_slot){ .io = io,
					.issued_at = now,
					.sqe = { .opcode = io->opcode, .cid = cid, .nsid = io->ns->nsid } };
	io->commands++;
	return slot;
}

static void issue_command(struct nvl_nvme_queue *queue, struct nvl_nvme_io *io, uint64_t now)
{
	struct nvl_nvme_slot *slot = take_slot(queue, io, now);
	uint32_t blocks = 0;

	if (likely(io->opcode >= NVL_OPC_WRITE && io->opcode <= NVL_OPC_WRITE_ZEROES))
		blocks = describe_transfer(queue->ctrlr, slot);
	else if (io->opcode == NVL_OPC_DSM)
		blocks = describe_unmap(queue, slot);
	else if (io->opcode == NVL_OPC_FLUSH)
		slot->epoch = nvl_nvme_begin_flush(io->ns);
	else
		describe_raw(slot);
	io->lba += blocks;
	io->blocks -= blocks;
	queue->transport->submit(queue, &slot->sqe, slot->data, slot->len);
}

static void give_up_rest(struct nvl_nvme_io *io, uint16_t status)
{
	/* Of a pair's two statuses, the one that names the cause counts. */
	if (!io->status || (io->status & NVL_SC_MASK) == NVL_SC_FAILED_FUSED)
		io->status = status;
	io->blocks = 0;
	nvl_list_remove(&io->link);
}

static bool is_lost_for(const struct nvl_nvme_io *io)
{
	return nvl_load(io->ns->gone) || (!io->is_own && nvl_load(io->ns->bars) & NVL_NVME_UNREACHABLE);
}

/* Fails or pauses an I/O whose namespace is gone or barred. Returns false if the I/O may go on after all. */
static NVL_COLD bool hold_back(struct nvl_nvme_queue *queue, struct nvl_nvme_io *io)
{
	if (is_lost_for(io)) {
		give_up_rest(io, NVL_SC_PATH_ERROR);
		if (!io->commands)
			io->done(io);
		return true;
	}
	if (!(nvl_load(io->ns->bars) & (io->is_own ? NVL_NVME_CHANGING : UINT8_MAX)))
		return false;
	nvl_list_append(&queue->paused, &io->link);
	return true;
}

bool nvl_nvme_takes_pairs(const struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_ns *ns)
{
	return nvl_load(ns->pair_size) && ctrlr->queue_count && ctrlr->queues[0]->entries >= PAIR_ENTRIES_MIN;
}

static void issue_half(struct nvl_nvme_queue *queue, struct nvl_nvme_io *io, uint8_t role, uint64_t now)
{
	struct nvl_nvme_slot *slot = take_slot(queue, io, now);
	bool writes = role == NVL_SQE_SECOND;

	slot->sqe.opcode = writes ? NVL_OPC_WRITE : NVL_OPC_COMPARE;
	slot->sqe.flags = role;
	slot->sqe.rw.slba = io->lba;
	slot->sqe.rw.nlb = (uint16_t)(io->blocks - 1);
	slot->sqe.rw.control = writes ? io->control : 0;
	slot->data = writes ? io->data : (void *)nvl_load(queue->ctrlr->monitor.user)->expected_data(io);
	slot->len = (uint32_t)io->blocks << io->ns->block_shift;
	queue->transport->submit(queue, &slot->sqe, slot->data, slot->len);
}

/* Issues or fails a fused pair. The size is checked this late because the controller may have come back from
 * an outage with another. Returns false if only one slot is free. */
static NVL_COLD bool issue_pair(struct nvl_nvme_queue *queue, struct nvl_nvme_io *io, uint64_t now)
{
	uint32_t unit = nvl_load(io->ns->pair_size) >> io->ns->block_shift;

	if (!unit || io->lba % unit + io->blocks > unit) {
		give_up_rest(io, (unit ? NVL_SC_ATOMIC_UNIT : NVL_SC_INVALID_FIELD) | NVL_SC_DNR);
		io->done(io);
		return true;
	}
	if (queue->outstanding + 2 >= queue->entries)
		return false;
	issue_half(queue, io, NVL_SQE_FIRST, now);
	issue_half(queue, io, NVL_SQE_SECOND, now);
	io->blocks = 0;
	return true;
}

/* One look serves a whole turn, whose commands the drive sees together. */
static __attribute__((noinline)) bool waits_for_notice(struct nvl_nvme_queue *queue, uint64_t now)
{
	bool has_notice = nvl_nvme_has_unread_notice(queue->ctrlr);

	if (!has_notice)
		queue->peeked_at = now;
	return has_notice;
}

/* Waiting I/Os issue one command each in round-robin order, so that a huge I/O does not delay the others. */
static void issue_waiting(struct nvl_nvme_queue *queue, uint64_t now)
{
	while (!nvl_list_empty(&queue->waiting) && has_free_slot(queue)) {
		bool must_wait = now == queue->peeked_at ? false : waits_for_notice(queue, now);

		if (unlikely(must_wait))
			return;

		struct nvl_nvme_io *io =
			nvl_container_of(nvl_list_pop(&queue->waiting), struct nvl_nvme_io, link);
		bool is_held = unlikely(nvl_load(io->ns->gone) | nvl_load(io->ns->bars))
				       ? hold_back(queue, io)
				       : false;

		if (is_held)
			continue;
		if (likely(io->opcode != NVL_OPC_COMPARE)) {
			issue_command(queue, io, now);
			if (io->blocks)
				nvl_list_append(&queue->waiting, &io->link);
		} else if (!issue_pair(queue, io, now)) {
			/* It stays first, or single commands would take each slot that becomes free. */
			nvl_list_append(queue->waiting.next, &io->link);
			return;
		}
	}
}

void nvl_nvme_submit(struct nvl_nvme_queue *queue, struct nvl_nvme_io *io, uint64_t now)
{
	nvl_assert(caller_owns(queue));
	io->status = unlikely(queue->state == NVL_NVME_FAILED) ? NVL_SC_PATH_ERROR : NVL_SC_SUCCESS;
	io->commands = 0;
	/* Deallocation is only a hint, so it succeeds at once if the controller does not support it. */
	if (unlikely(io->status || (io->opcode == NVL_OPC_DSM && !(queue->ctrlr->id.oncs & NVL_ONCS_DSM)))) {
		io->done(io);
		return;
	}
	nvl_list_append(&queue->waiting, &io->link);
	issue_waiting(queue, now);
}

void nvl_nvme_ring(struct nvl_nvme_queue *queue)
{
	nvl_assert(caller_owns(queue));
	if (likely(queue->state == NVL_NVME_ENABLED))
		queue->transport->ring(queue);
}

static void free_slot(struct nvl_nvme_queue *queue, struct nvl_nvme_slot *slot)
{
	nvl_assert(slot->io && slot->io->commands > 0);
	slot->io->commands--;
	slot->io = NULL;
	slot->next_free = queue->first_free;
	queue->first_free = slot->sqe.cid;
	queue->outstanding--;
}

/* Returns false if the Flush must be sent again once the monitor has had its say: either the writes before it
 * are still in doubt, or the controller has failed it, and the other hosts must hear of that first. */
static bool conclude_flush(struct nvl_nvme_queue *queue, const struct nvl_nvme_slot *slot, uint16_t *status)
{
	const struct nvl_nvme_io *io = slot->io;
	bool reports_loss = (*status & NVL_SC_MASK) == NVL_SC_WRITE_FAULT;

	if (*status && !reports_loss)
		return true;
	if (reports_loss && queue->is_path && !io->is_own) /* the head tells the hosts */
		return true;

	bool is_in_doubt = nvl_load(io->ns->bars) & (NVL_NVME_UNVERIFIED | NVL_NVME_FLUSH_FAILED);

	if (!reports_loss && !is_in_doubt)
		nvl_nvme_note_flushed(io->ns, slot->epoch);

	bool takes_loss = io->is_own || is_in_doubt ? false : nvl_nvme_take_unreported_loss(io->ns);

	if (takes_loss) {
		*status = NVL_SC_WRITE_FAULT | NVL_SC_DNR;
		return true;
	}
	if (reports_loss) {
		nvl_nvme_bar(io->ns, NVL_NVME_FLUSH_FAILED);
		nvl_nvme_wake_monitor(queue->ctrlr);
	}
	return io->is_own || !(reports_loss || is_in_doubt);
}

static void finish_command(struct nvl_nvme_queue *queue, struct nvl_nvme_slot *slot, uint16_t status)
{
	struct nvl_nvme_io *io = slot->io;
	bool is_over = true;

	if (io->opcode != NVL_OPC_READ && queue->ctrlr->id.has_cache) {
		if (unlikely(io->opcode == NVL_OPC_FLUSH))
			is_over = conclude_flush(queue, slot, &status);
		else if (likely(slot->sqe.opcode != NVL_OPC_COMPARE && !slot->is_raw))
			nvl_nvme_note_change(queue, slot, status);
	}
	free_slot(queue, slot);
	if (unlikely(!is_over)) {
		nvl_list_append(&queue->waiting, &io->link);
		return;
	}
	if (unlikely(status))
		give_up_rest(io, status);
	if (!io->commands && !io->blocks)
		io->done(io);
}

static void issue_again(struct nvl_nvme_queue *queue, struct nvl_nvme_slot *slot, uint64_t now)
{
	slot->issued_at = now;
	slot->timed_out = false;
	slot->is_parked = waits_for_notice(queue, now);
	slot->is_parked |= (nvl_load(slot->io->ns->bars) & NVL_NVME_CHANGING) != 0;
	if (!slot->is_parked)
		queue->transport->submit(queue, &slot->sqe, slot->data, slot->len);
}

/* Whether the controller says that it cannot get at the namespace. Another path may. */
static bool means_unreachable(uint16_t status)
{
	return (status & NVL_SC_TYPE_MASK) == (NVL_SC_PATH_ERROR & NVL_SC_TYPE_MASK) ||
	       (status & NVL_SC_MASK) == NVL_SC_NS_NOT_READY || (status & NVL_SC_MASK) == NVL_SC_INVALID_NS ||
	       (status & NVL_SC_MASK) == NVL_SC_FORMAT_IN_PROGRESS;
}

static bool may_retry(const struct nvl_nvme_queue *queue, const struct nvl_nvme_slot *slot, uint16_t status)
{
	int32_t allowed = queue->ctrlr->opts.bdev_retry_count;

	/* A pair may have written although no answer came. Sent again, it would report a mismatch with its
	 * own data, or write a second time if another host has put the old data back. */
	if (slot->sqe.flags & NVL_SQE_FUSED)
		return false;
	/* Nobody knows what a raw command would do a second time. */
	if (slot->is_raw)
		return false;
	/* A second Flush could succeed, and hide the loss that the first has reported. */
	if (slot->sqe.opcode == NVL_OPC_FLUSH && (status & NVL_SC_MASK) == NVL_SC_WRITE_FAULT)
		return false;
	return !(status & NVL_SC_DNR) && !means_unreachable(status) &&
	       slot->retries < (allowed < 0 ? RETRIES_MAX : NVL_MIN(allowed, RETRIES_MAX));
}

static uint64_t end_of_pause(const struct nvl_nvme_slot *slot)
{
	return slot->issued_at +
	       (INTERRUPTION_PAUSE << NVL_MIN(slot->interruptions - 1, INTERRUPTION_DOUBLINGS_MAX));
}

/* The controller has not carried the command out, and asks for it later. That is no failure, so it uses up no
 * retry. Returns false if the command must fail after all. */
static bool put_off(struct nvl_nvme_queue *queue, struct nvl_nvme_slot *slot, uint64_t now)
{
	if (slot->sqe.flags & NVL_SQE_FUSED || slot->interruptions == INTERRUPTIONS_MAX ||
	    nvl_nvme_is_head(queue->ctrlr))
		return false;
	slot->interruptions++;
	slot->is_parked = true;
	slot->issued_at = now;
	queue->next_check = NVL_MIN(queue->next_check, end_of_pause(slot));
	return true;
}

static NVL_COLD void handle_failure(struct nvl_nvme_queue *queue, struct nvl_nvme_slot *slot, uint16_t status,
				    uint64_t now)
{
	bool is_put_off = (status & (NVL_SC_MASK | NVL_SC_DNR)) == NVL_SC_INTERRUPTED
				  ? put_off(queue, slot, now)
				  : false;

	if (is_put_off)
		return;
	/* The monitor sent this Abort, and it may even have hit a later command with the same ID. Clear Do
	 * Not Retry, so that the command can be retried. */
	if ((status & NVL_SC_MASK) == NVL_SC_ABORT_REQUESTED)
		status = NVL_SC_ABORT_REQUESTED;

	bool was_interrupted = status == NVL_SC_ABORT_REQUESTED || status == NVL_SC_QUEUE_DELETED;
	bool is_retried = may_retry(queue, slot, status);
	bool is_fused = slot->sqe.flags & NVL_SQE_FUSED;
	uint16_t code = status & NVL_SC_MASK;

	if (is_fused && (was_interrupted || code == NVL_SC_COMPARE_FAILURE || code == NVL_SC_FAILED_FUSED)) {
		finish_command(queue, slot, was_interrupted ? NVL_SC_PATH_ERROR : status);
		return;
	}
	if (is_lost_for(slot->io) && (is_retried || was_interrupted || means_unreachable(status))) {
		finish_command(queue, slot, NVL_SC_PATH_ERROR);
		return;
	}
	if (is_retried) {
		slot->retries++;
		issue_again(queue, slot, now);
		return;
	}
	if (!slot->io->is_own && !nvl_nvme_is_head(queue->ctrlr))
		nvl_warn_limited("%s %s failed opcode %#x on namespace %u with status %#x",
				 NVL_NVME_TITLE(queue->ctrlr), slot->sqe.opcode, slot->sqe.nsid,
				 status & NVL_SC_MASK);

	bool is_newly_barred =
		means_unreachable(status) ? nvl_nvme_bar(slot->io->ns, NVL_NVME_UNREACHABLE) : false;

	if (is_newly_barred)
		nvl_nvme_wake_monitor(queue->ctrlr);
	/* Any other command that has met too many resets may be their cause. After a path error, Linux would
	 * send it again for ever. */
	if (means_unreachable(status) || (was_interrupted && slot->was_silent))
		status = NVL_SC_PATH_ERROR;
	finish_command(queue, slot, status);
}

/* Its status is for the admin alone, and says nothing about the namespace. */
static NVL_COLD void finish_raw(struct nvl_nvme_queue *queue, struct nvl_nvme_slot *slot,
				const struct nvl_cqe *cqe)
{
	struct nvl_nvme_raw_io *raw = nvl_container_of(slot->io, struct nvl_nvme_raw_io, io);

	raw->cqe = *cqe;
	raw->is_answered = true;
	finish_command(queue, slot, NVL_SC_SUCCESS);
}

static inline void take_completion(struct nvl_nvme_queue *queue, const struct nvl_cqe *cqe, uint64_t now)
{
	if (unlikely(cqe->cid >= queue->entries || !queue->slots[cqe->cid].io ||
		     queue->slots[cqe->cid].is_parked))
		nvl_warn_limited("%s %s completed command %u, which it did not have",
				 NVL_NVME_TITLE(queue->ctrlr), cqe->cid);
	else if (unlikely(queue->slots[cqe->cid].is_raw))
		finish_raw(queue, &queue->slots[cqe->cid], cqe);
	else if (unlikely(cqe->status >> 1))
		handle_failure(queue, &queue->slots[cqe->cid], cqe->status >> 1, now);
	else
		finish_command(queue, &queue->slots[cqe->cid], NVL_SC_SUCCESS);
}

void nvl_nvme_queue_complete(struct nvl_nvme_queue *queue, const struct nvl_cqe *cqe, uint64_t now)
{
	nvl_assert(caller_owns(queue));
	take_completion(queue, cqe, now);
	issue_waiting(queue, now);
}

static void resume_parked(struct nvl_nvme_queue *queue, struct nvl_nvme_slot *slot, uint64_t now)
{
	if (is_lost_for(slot->io))
		finish_command(queue, slot, NVL_SC_PATH_ERROR);
	else
		issue_again(queue, slot, now);
}

static void end_pauses(struct nvl_nvme_queue *queue, uint64_t now)
{
	bool has_resumed = false;

	for (struct nvl_nvme_slot *slot = queue->slots; slot < queue->slots + queue->entries; slot++) {
		if (!slot->io || !slot->is_parked || !slot->interruptions)
			continue;
		if (end_of_pause(slot) > now) {
			queue->next_check = NVL_MIN(queue->next_check, end_of_pause(slot));
			continue;
		}
		resume_parked(queue, slot, now);
		has_resumed = true;
	}
	if (!has_resumed)
		return;
	issue_waiting(queue, now);
	nvl_nvme_ring(queue);
}

static NVL_COLD void check_for_slow_commands(struct nvl_nvme_queue *queue, uint64_t now)
{
	uint64_t timeout = queue->ctrlr->opts.timeout_us * USEC;
	uint64_t slow = timeout ? NVL_MIN(timeout, SUSPICIOUS) : SUSPICIOUS;
	uint64_t period = NVL_MAX(slow / CHECKS_PER_TIMEOUT, CHECK_PERIOD_MIN);

	/* A queue is polled all the time while it has commands, so a check that is this late has met a stall.
	 */
	if (now - queue->next_check > period)
		nvl_nvme_excuse_queue(queue, now - queue->next_check, now);
	queue->next_check = now + period;
	end_pauses(queue, now);
	for (const struct nvl_nvme_slot *slot = queue->slots; slot < queue->slots + queue->entries; slot++) {
		if (slot->io && slot->issued_at + slow <= now) {
			nvl_store(queue->ctrlr->has_slow_commands, true);
			nvl_nvme_wake_monitor(queue->ctrlr);
			return;
		}
	}
}

unsigned nvl_nvme_poll(struct nvl_nvme_queue *queue, uint64_t now)
{
	struct nvl_cqe cqes[COMPLETIONS_PER_POLL];

	nvl_assert(caller_owns(queue));
	if (unlikely(queue->state != NVL_NVME_ENABLED))
		return 0;

	unsigned count = queue->transport->reap(queue, cqes, COMPLETIONS_PER_POLL);

	for (unsigned i = 0; i < count; i++)
		take_completion(queue, &cqes[i], now);
	issue_waiting(queue, now);
	if (unlikely(now >= queue->next_check))
		check_for_slow_commands(queue, now);
	return count;
}

void nvl_nvme_queue_freeze(struct nvl_nvme_queue *queue, uint64_t now, NVL_UNUSED void *arg)
{
	nvl_nvme_poll(queue, now);
	if (queue->state == NVL_NVME_ENABLED)
		queue->state = NVL_NVME_RESETTING;
	if (queue->transport->leave)
		queue->transport->leave(queue);
}

void nvl_nvme_queue_thaw(struct nvl_nvme_queue *queue, uint64_t now, NVL_UNUSED void *arg)
{
	nvl_assert(caller_owns(queue));
	if (queue->transport->enter)
		queue->transport->enter(queue);
	/* The queue stays frozen during this loop. Otherwise a new command could take a slot that the loop
	 * has yet to reach, and be issued twice. */
	for (struct nvl_nvme_slot *slot = queue->slots; slot < queue->slots + queue->entries; slot++)
		if (slot->io)
			handle_failure(queue, slot, NVL_SC_QUEUE_DELETED, now);
	queue->state = NVL_NVME_ENABLED;
	nvl_nvme_queue_resume(queue, now, NULL);
}

void nvl_nvme_queue_resume(struct nvl_nvme_queue *queue, uint64_t now, NVL_UNUSED void *arg)
{
	struct nvl_list paused;

	nvl_assert(caller_owns(queue));
	if (queue->state != NVL_NVME_ENABLED)
		return;
	for (struct nvl_nvme_slot *slot = queue->slots; slot < queue->slots + queue->entries; slot++)
		if (slot->io && slot->is_parked)
			resume_parked(queue, slot, now);
	nvl_list_take_all(&paused, &queue->paused);
	nvl_list_drain(io, &paused, struct nvl_nvme_io, link) {
		bool is_held = hold_back(queue, io);

		if (!is_held)
			nvl_list_append(&queue->waiting, &io->link);
	}
	issue_waiting(queue, now);
}

static void fail_all(struct nvl_list *ios)
{
	nvl_list_drain(io, ios, struct nvl_nvme_io, link) {
		give_up_rest(io, NVL_SC_PATH_ERROR);
		io->done(io);
	}
}

void nvl_nvme_queue_fail(struct nvl_nvme_queue *queue, NVL_UNUSED uint64_t now, NVL_UNUSED void *arg)
{
	nvl_assert(caller_owns(queue));
	queue->state = NVL_NVME_FAILED;
	for (struct nvl_nvme_slot *slot = queue->slots; slot < queue->slots + queue->entries; slot++)
		if (slot->io)
			finish_command(queue, slot, NVL_SC_PATH_ERROR);
	fail_all(&queue->waiting);
	fail_all(&queue->paused);
}
