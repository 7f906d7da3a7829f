/* The default watch for a controller that has stopped answering. It gives a host its answer well before
 * Linux's timeout of 30 s.
 *
 * A plain timeout would also hit a controller that is only slow, such as a rate-limited one with a deep
 * queue. So a queue counts as silent only when one command has been its oldest for the whole limit. */
#include "nvme/availability.h"

#include "util/log.h"

#define TRANSFER_LIMIT (7 * SEC)
/* A healthy drive can take long to flush, zero or deallocate, and may hold other commands meanwhile. Each
 * time that this limit is reached it doubles, so that even the slowest such command ends when it is sent
 * again. */
#define SLOW_LIMIT (20 * SEC)
#define SLOW_DOUBLINGS_MAX 5U
/* No host waits for the monitor's own commands, and a reset would disturb the namespaces that work. */
#define OWN_LIMIT (60 * SEC)
#define ABORT_PATIENCE (3 * SEC)

/* Several queues' threads write to it at once. */
struct survey {
	bool has_slow, awaits_abort, ignores_abort, own_is_overdue;
	uint64_t limit;
	bool is_silent, was_silent;
	struct nvl_nvme_overdue overdue;
	/* For each namespace, 1 more than the first block of a command that has had its last chance, or 0. */
	uint64_t stalled[NVL_NVME_MAX_NAMESPACES];
};

static uint64_t slow_limit(const struct nvl_nvme_ctrlr *ctrlr)
{
	return SLOW_LIMIT << NVL_MIN(ctrlr->slow_stalls, SLOW_DOUBLINGS_MAX);
}

static bool is_transfer(const struct nvl_nvme_slot *slot)
{
	return slot->sqe.opcode == NVL_OPC_READ || slot->sqe.opcode == NVL_OPC_WRITE ||
	       slot->sqe.opcode == NVL_OPC_COMPARE;
}

static void find_oldest(struct nvl_nvme_queue *queue, uint64_t now, void *arg)
{
	const struct nvl_nvme_slot *oldest = NULL;
	struct survey *survey = arg;

	nvl_nvme_poll(queue, now);
	for (const struct nvl_nvme_slot *slot = queue->slots; slot < queue->slots + queue->entries; slot++) {
		if (!slot->io || slot->is_parked)
			continue;
		if (!is_transfer(slot))
			nvl_store(survey->has_slow, true);
		if (slot->was_silent && slot->timed_out) {
			nvl_store(survey->awaits_abort, true);
			if (queue->aborted_at + ABORT_PATIENCE <= now)
				nvl_store(survey->ignores_abort, true);
		}
		if (slot->io->is_own && slot->issued_at + NVL_MAX(OWN_LIMIT, slow_limit(queue->ctrlr)) <= now)
			nvl_store(survey->own_is_overdue, true);
		if (!slot->io->is_own && (!oldest || slot->issued_at < oldest->issued_at))
			oldest = slot;
	}
	if (!oldest) {
		queue->oldest.since = 0;
	} else if (!queue->oldest.since || queue->oldest.cid != oldest->sqe.cid ||
		   queue->oldest.issued_at != oldest->issued_at) {
		queue->oldest.cid = oldest->sqe.cid;
		queue->oldest.issued_at = oldest->issued_at;
		queue->oldest.since = now;
	}
}

static void mark_silent(struct nvl_nvme_queue *queue, uint64_t now, void *arg)
{
	const struct nvl_nvme_slot *oldest = &queue->slots[queue->oldest.cid];
	struct survey *survey = arg;

	nvl_nvme_poll(queue, now);
	if (!queue->oldest.since || queue->oldest.since + survey->limit > now || !oldest->io ||
	    oldest->issued_at != queue->oldest.issued_at)
		return;
	nvl_store(survey->is_silent, true);
	queue->aborted_at = now;
	/* A path gets no second chance, because another may work. */
	if (oldest->was_silent || survey->limit > TRANSFER_LIMIT || queue->is_path) {
		nvl_store(survey->was_silent, true);
		nvl_store(survey->stalled[oldest->io->ns - queue->ctrlr->id.ns],
			  1 + (is_transfer(oldest) ? oldest->sqe.rw.slba : 0));
	}
	for (struct nvl_nvme_slot *slot = queue->slots; slot < queue->slots + queue->entries; slot++) {
		if (!slot->io || slot->is_parked || slot->io->is_own || slot->issued_at + survey->limit > now)
			continue;
		slot->was_silent = true;
		nvl_nvme_add_overdue(&survey->overdue, queue, slot);
	}
}

static bool is_watched(const struct nvl_nvme_opts *opts)
{
	return !opts->ignores_silence &&
	       (!opts->timeout_us || opts->action_on_timeout == NVL_ON_TIMEOUT_NONE);
}

/* The reset takes the commands back from the controller. They then fail, since their namespace is barred. */
static void give_up_namespaces(struct nvl_nvme_ctrlr *ctrlr, const struct survey *survey)
{
	ctrlr->slow_stalls += survey->has_slow;
	nvl_nvme_for_each_ns(ns, ctrlr)
		if (survey->stalled[ns - ctrlr->id.ns])
			nvl_nvme_note_stall(ctrlr, ns, survey->stalled[ns - ctrlr->id.ns] - 1);
	nvl_nvme_announce(ctrlr);
}

bool nvl_nvme_handle_silence(struct nvl_nvme_ctrlr *ctrlr)
{
	/* Only a queue with a slow command sets this, so an idle controller wakes no reactor. */
	bool has_slow_commands = __atomic_exchange_n(&ctrlr->has_slow_commands, false, __ATOMIC_ACQ_REL);

	if (!has_slow_commands || !is_watched(&ctrlr->opts))
		return false;

	struct survey survey = { 0 };

	nvl_nvme_visit(ctrlr, find_oldest, &survey);
	if (survey.awaits_abort)
		return survey.ignores_abort;
	survey.limit = survey.has_slow ? slow_limit(ctrlr) : TRANSFER_LIMIT;
	if (ctrlr->opts.serves_no_hosts)
		survey.limit = NVL_MAX(survey.limit, NVL_NVME_BENCHMARK_PATIENCE);
	nvl_nvme_visit(ctrlr, mark_silent, &survey);
	if (!survey.is_silent) {
		ctrlr->slow_stalls += survey.own_is_overdue && survey.has_slow;
		return survey.own_is_overdue;
	}
	nvl_warn_limited("%s %s has not answered a command for %u s", NVL_NVME_TITLE(ctrlr),
			 (unsigned)(survey.limit / SEC));
	if (survey.was_silent)
		give_up_namespaces(ctrlr, &survey);
	if (survey.was_silent || ctrlr->opts.action_on_timeout == NVL_ON_TIMEOUT_RESET)
		return true;
	return !nvl_nvme_send_aborts(ctrlr, &survey.overdue, ABORT_PATIENCE);
}
