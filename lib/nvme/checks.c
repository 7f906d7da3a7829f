#include "nvme/checks.h"

#include "env/memory.h"
#include "nvme/availability.h"
#include "nvme/cache.h"
#include "pdu/digest.h"
#include "util/clock.h"
#include "util/log.h"

#include <stdlib.h>

#define READS_MAX 64U
#define BUFFER_SIZE_MAX ((size_t)NVL_NVME_MAX_TRANSFER)
#define RETRY_PAUSE (1 * SEC)
#define DRAIN_PAUSE (10 * MSEC)
#define FINAL_FLUSH_TIMEOUT (30 * SEC)

enum purpose { PROBE, VERIFY, FLUSH };

struct own_io {
	struct nvl_nvme_io io;
	struct nvl_nvme_check *check;
};

/* It runs in batches of commands, on the first I/O queue. */
struct nvl_nvme_check {
	struct nvl_nvme_ctrlr *ctrlr;
	struct nvl_nvme_ns *ns;
	enum purpose purpose;
	unsigned doubts; /* the namespace's, when the check began */
	uint8_t *buffer;
	size_t buffer_size;
	struct nvl_nvme_block *blocks;
	size_t block_count, blocks_read, blocks_compared;
	unsigned io_count, pending;
	struct own_io ios[READS_MAX];
};

static void end_check(struct nvl_nvme_ns *ns)
{
	struct nvl_nvme_check *check = ns->care.check;

	if (!check)
		return;
	nvl_dma_free(check->buffer, check->buffer_size);
	free(check->blocks);
	free(check);
	ns->care.check = NULL;
}

static struct nvl_nvme_check *new_check(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns,
					enum purpose purpose, size_t blocks)
{
	struct nvl_nvme_check *check = malloc(sizeof(*check));
	size_t size = blocks ? NVL_NVME_PAGE : 0;

	while (size < NVL_MIN(blocks << ns->block_shift, BUFFER_SIZE_MAX))
		size *= 2;
	ns->care.check = check;
	if (!check)
		return NULL;
	*check = (struct nvl_nvme_check){ .ctrlr = ctrlr,
					  .ns = ns,
					  .purpose = purpose,
					  .doubts = ns->care.doubts,
					  .buffer = size ? nvl_dma_alloc(size, ctrlr->node) : NULL,
					  .buffer_size = size };
	if (size && !check->buffer)
		end_check(ns);
	return ns->care.check;
}

/* The monitor may free the check as soon as the count is 0. */
static void own_io_done(struct nvl_nvme_io *io)
{
	struct nvl_nvme_check *check = nvl_container_of(io, struct own_io, io)->check;
	struct nvl_nvme_ctrlr *ctrlr = check->ctrlr;
	unsigned left = nvl_atomic_add(check->pending, -1U);

	if (!left)
		nvl_nvme_wake_monitor(ctrlr);
}

static struct nvl_nvme_io *add_io(struct nvl_nvme_check *check, uint8_t opcode, uint64_t lba)
{
	struct own_io *own = &check->ios[check->io_count++];

	*own = (struct own_io){ .io = { .ns = check->ns,
					.done = own_io_done,
					.lba = lba,
					.blocks = opcode == NVL_OPC_READ,
					.data = check->buffer,
					.opcode = opcode,
					.is_own = true },
				.check = check };
	return &own->io;
}

static void submit_on_first_queue(struct nvl_nvme_queue *queue, uint64_t now, void *arg)
{
	struct nvl_nvme_check *check = arg;

	for (unsigned i = 0; queue == queue->ctrlr->queues[0] && i < check->io_count; i++)
		nvl_nvme_submit(queue, &check->ios[i].io, now);
}

static void submit_batch(struct nvl_nvme_check *check)
{
	nvl_store(check->pending, check->io_count);
	nvl_nvme_visit(check->ctrlr, submit_on_first_queue, check);
}

/* The first batch is one read, so that a namespace that is stuck takes only one slot of the queue. */
static void read_next_blocks(struct nvl_nvme_check *check)
{
	uint8_t shift = check->ns->block_shift;
	unsigned reads_max =
		check->blocks_read ? NVL_MIN(READS_MAX, check->ctrlr->queues[0]->entries / 2U) : 1;
	struct nvl_nvme_io *read = NULL;

	check->io_count = 0;
	for (size_t at = 0; at < check->buffer_size >> shift && check->blocks_read < check->block_count;
	     at++) {
		uint64_t lba = check->blocks[check->blocks_read].lba;

		if (read && read->lba + read->blocks == lba) {
			read->blocks++;
		} else if (check->io_count < reads_max) {
			read = add_io(check, NVL_OPC_READ, lba);
			read->data += at << shift;
		} else {
			break;
		}
		check->blocks_read++;
	}
	submit_batch(check);
}

static bool batch_matches(struct nvl_nvme_check *check)
{
	size_t block_size = (size_t)1 << check->ns->block_shift;

	for (const uint8_t *data = check->buffer; check->blocks_compared < check->blocks_read;
	     data += block_size) {
		const struct nvl_nvme_block *block = &check->blocks[check->blocks_compared++];
		uint32_t checksum = nvl_digest(data, block_size);

		if (checksum != block->checksum && checksum != block->other_checksum)
			return false;
	}
	return true;
}

/* A path error counts before any other failure, because it says nothing about the data. */
static uint16_t batch_status(const struct nvl_nvme_check *check)
{
	uint16_t status = NVL_SC_SUCCESS;

	for (unsigned i = 0; i < check->io_count; i++)
		if (!status || check->ios[i].io.status == NVL_SC_PATH_ERROR)
			status = check->ios[i].io.status;
	return status;
}

/* `loss` says why writes may be lost, or is NULL. */
static void conclude_verifying(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns, const char *loss)
{
	if (loss)
		nvl_nvme_declare_loss(ctrlr, ns, loss);
	end_check(ns);
	nvl_nvme_lift(ns, NVL_NVME_UNVERIFIED);
	nvl_nvme_resume(ctrlr);
}

static void begin_verifying(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns, uint64_t now)
{
	struct nvl_nvme_block *blocks = NULL;
	size_t count = 0;
	int rc = nvl_nvme_list_unflushed(ctrlr, ns, &blocks, &count);
	struct nvl_nvme_check *check = count ? new_check(ctrlr, ns, VERIFY, count) : NULL;

	if (check) {
		check->blocks = blocks;
		check->block_count = count;
		read_next_blocks(check);
		return;
	}
	free(blocks);
	if (rc == -ENODATA)
		conclude_verifying(ctrlr, ns, "they were not flushed when it went away");
	else if (!rc && !count)
		conclude_verifying(ctrlr, ns, NULL);
	else
		ns->care.next_check = now + (rc == -EAGAIN ? DRAIN_PAUSE : RETRY_PAUSE);
}

static void go_on_verifying(struct nvl_nvme_check *check, uint16_t status)
{
	bool matches = status ? false : batch_matches(check);

	if (!matches)
		conclude_verifying(check->ctrlr, check->ns, "it has been away, and they do not read back");
	else if (check->blocks_read == check->block_count)
		conclude_verifying(check->ctrlr, check->ns, NULL);
	else
		read_next_blocks(check);
}

/* A namespace may have been removed and replaced without a notice, so it is identified again first. One scan
 * serves all that have answered. */
static void end_unreachability(struct nvl_nvme_ctrlr *ctrlr, uint64_t now)
{
	int rc = nvl_nvme_check_identity(ctrlr, NULL);

	nvl_nvme_for_each_ns(ns, ctrlr) {
		if (!ns->care.has_answered)
			continue;
		ns->care.has_answered = false;
		if (rc) {
			ns->care.next_check = now + RETRY_PAUSE;
			continue;
		}
		if (!ns->gone)
			nvl_log_limited(NVL_LOG_NOTICE, "%s %s: namespace %u answers again",
					NVL_NVME_TITLE(ctrlr), ns->nsid);
		nvl_nvme_lift(ns, NVL_NVME_UNREACHABLE);
	}
	nvl_nvme_resume(ctrlr);
}

static void take_results(struct nvl_nvme_check *check, uint64_t now)
{
	struct nvl_nvme_ns *ns = check->ns;
	uint16_t status = batch_status(check);
	enum purpose purpose = check->purpose;

	/* After another outage, what has been read so far proves nothing. */
	if (purpose == VERIFY && status != NVL_SC_PATH_ERROR && check->doubts == ns->care.doubts) {
		go_on_verifying(check, status);
		return;
	}
	end_check(ns);
	if (status == NVL_SC_PATH_ERROR || (status && purpose == FLUSH))
		ns->care.next_check = NVL_MAX(ns->care.next_check, now + RETRY_PAUSE);
	else if (purpose == PROBE && nvl_load(ns->bars) & NVL_NVME_UNREACHABLE && now >= ns->care.next_check)
		ns->care.has_answered = true;
}

static void begin_single(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns, enum purpose purpose,
			 uint64_t now)
{
	struct nvl_nvme_check *check = new_check(ctrlr, ns, purpose, purpose == PROBE);

	if (!check) {
		ns->care.next_check = now + RETRY_PAUSE;
		return;
	}
	if (purpose == PROBE) {
		ns->care.wants_probe = false;
		add_io(check, NVL_OPC_READ, ns->care.probe_lba < ns->blocks ? ns->care.probe_lba : 0);
	} else {
		ns->care.wants_flush = false;
		add_io(check, NVL_OPC_FLUSH, 0);
	}
	submit_batch(check);
}

static bool needs_check(const struct nvl_nvme_ns *ns)
{
	uint8_t bars = nvl_load(ns->bars);

	if (ns->care.check || ns->gone || bars & NVL_NVME_CHANGING)
		return false;
	return bars & (NVL_NVME_UNVERIFIED | NVL_NVME_UNREACHABLE) || ns->care.wants_probe ||
	       ns->care.wants_flush;
}

static void begin_check(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns, uint64_t now)
{
	uint8_t bars = nvl_load(ns->bars);

	if (bars & NVL_NVME_UNVERIFIED)
		begin_verifying(ctrlr, ns, now);
	else
		begin_single(ctrlr, ns, bars & NVL_NVME_UNREACHABLE || ns->care.wants_probe ? PROBE : FLUSH,
			     now);
}

static void follow_namespace(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns, uint64_t now)
{
	if (nvl_load(ns->bars) & NVL_NVME_FLUSH_FAILED) {
		nvl_nvme_declare_loss(ctrlr, ns, "it has failed a Flush");
		nvl_nvme_lift(ns, NVL_NVME_FLUSH_FAILED);
		nvl_nvme_resume(ctrlr);
	}
	if (ns->care.check && !nvl_load(ns->care.check->pending))
		take_results(ns->care.check, now);
}

/* Commands for stuck namespaces must leave half of the queue to the others. */
static unsigned count_room(struct nvl_nvme_ctrlr *ctrlr)
{
	unsigned room = ctrlr->queues[0]->entries / 2U;

	nvl_nvme_for_each_ns(ns, ctrlr)
		room -= room && ns->care.check && nvl_load(ns->bars) & NVL_NVME_UNREACHABLE;
	return room;
}

/* The queues keep asking while their journals are full, so a request that comes during a Flush is dropped. */
static void plan_flushes(struct nvl_nvme_ctrlr *ctrlr)
{
	bool has_journals = ctrlr->transport->is_fabric && !ctrlr->opts.serves_no_hosts;
	bool was_flushing = ctrlr->is_flushing, flushes_all = !was_flushing && nvl_load(ctrlr->wants_flush);

	ctrlr->is_flushing = false;
	nvl_nvme_for_each_ns(ns, ctrlr)
		ctrlr->is_flushing |= was_flushing && ns->care.check && ns->care.check->purpose == FLUSH;
	if (was_flushing && !ctrlr->is_flushing)
		nvl_store(ctrlr->wants_flush, false);
	ctrlr->is_flushing |= flushes_all;
	nvl_nvme_for_each_ns(ns, ctrlr)
		if (!ns->care.check && nvl_nvme_is_dirty(ns))
			ns->care.wants_flush |= flushes_all || (has_journals && nvl_nvme_lacks_a_record(ns));
}

uint64_t nvl_nvme_run_checks(struct nvl_nvme_ctrlr *ctrlr)
{
	uint64_t now = nvl_clock_now(), due = NVL_NVME_NEVER;
	bool some_have_answered = false;

	if (ctrlr->state != NVL_NVME_ENABLED || !ctrlr->queue_count)
		return due;
	nvl_nvme_for_each_ns(ns, ctrlr) {
		follow_namespace(ctrlr, ns, now);
		some_have_answered |= ns->care.has_answered;
	}
	if (some_have_answered)
		end_unreachability(ctrlr, now);
	plan_flushes(ctrlr);

	unsigned room = count_room(ctrlr);

	nvl_nvme_for_each_ns(ns, ctrlr) {
		bool is_unreachable = nvl_load(ns->bars) & NVL_NVME_UNREACHABLE;

		if (is_unreachable && !room)
			continue;
		if (needs_check(ns) && now >= ns->care.next_check) {
			begin_check(ctrlr, ns, now);
			room -= is_unreachable && ns->care.check;
		}
		if (needs_check(ns))
			due = NVL_MIN(due, ns->care.next_check);
	}
	/* A request may have found nothing to flush, and then no completion wakes the monitor to close it. */
	return ctrlr->is_flushing ? NVL_MIN(due, now + RETRY_PAUSE) : due;
}

void nvl_nvme_free_checks(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_nvme_for_each_ns(ns, ctrlr)
		end_check(ns);
}

/* Its epochs go on counting, so that its records in the journals cannot be taken for those of the next
 * namespace in this entry. */
void nvl_nvme_forget_namespace(struct nvl_nvme_ns *ns)
{
	ns->user = NULL;
	if (!ns->nsid || (ns->care.check && nvl_load(ns->care.check->pending)))
		return;
	end_check(ns);
	nvl_nvme_note_flushed(ns, nvl_nvme_begin_flush(ns));
	nvl_nvme_take_unreported_loss(ns);
	nvl_store(ns->bars, 0);
	ns->care = (struct nvl_nvme_care){ 0 };
	ns->nsid = 0;
}

static bool can_be_flushed(const struct nvl_nvme_ns *ns)
{
	return nvl_nvme_is_dirty(ns) && !nvl_load(ns->gone) && !(nvl_load(ns->bars) & NVL_NVME_UNREACHABLE);
}

/* Asks for a Flush. Returns whether there is nothing more to wait for. The monitor may add namespaces
 * meanwhile, so all entries are looked at. */
static bool poll_final_flush(struct nvl_nvme_ctrlr *ctrlr)
{
	for (struct nvl_nvme_ns *ns = ctrlr->id.ns; ns < ctrlr->id.ns + NVL_NVME_MAX_NAMESPACES; ns++) {
		if (!can_be_flushed(ns))
			continue;
		nvl_store(ctrlr->wants_flush, true);
		nvl_nvme_wake_monitor(ctrlr);
		return nvl_load(ctrlr->state) != NVL_NVME_ENABLED;
	}
	return true;
}

int nvl_nvme_flush_finally(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	if (ctrlr->has_final_flush || ctrlr->opts.serves_no_hosts)
		return 0;
	ctrlr->has_final_flush = true;
	nvl_wait_until(poll_final_flush(ctrlr), FINAL_FLUSH_TIMEOUT);

	bool is_away = nvl_load(ctrlr->state) != NVL_NVME_ENABLED, has_failed = false, is_unknown = false;

	for (struct nvl_nvme_ns *ns = ctrlr->id.ns; ns < ctrlr->id.ns + NVL_NVME_MAX_NAMESPACES; ns++) {
		has_failed |= nvl_load(ns->cache.losses) != nvl_load(ns->cache.losses_reported);
		has_failed |= !is_away && can_be_flushed(ns);
		is_unknown |= nvl_nvme_is_dirty(ns);
	}
	if (has_failed)
		return nvl_fail(err, EIO, "the last writes to %s %s may be lost: flushing failed",
				NVL_NVME_TITLE(ctrlr));
	/* This is no failure, since stopping the far target first is a usual way to shut down. */
	if (is_unknown)
		nvl_warn("the last writes to %s %s cannot be flushed: it is away", NVL_NVME_TITLE(ctrlr));
	return 0;
}
