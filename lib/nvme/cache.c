#include "nvme/cache.h"

#include "nvme/availability.h"
#include "nvme/head.h"
#include "pdu/digest.h"
#include "util/clock.h"
#include "util/log.h"

#include <stdlib.h>

#define BLOCKS_PER_RECORD 8U
/* A journal takes up to 2 MiB. The monitor sends a Flush when one is half full. */
#define RECORDS 32768U
/* A zeroing or deallocation that needs more is not recorded, and is flushed at once. */
#define RECORDS_PER_COMMAND_MAX 1024U

struct record {
	uint64_t lba, written_at, epoch;
	uint16_t ns_index;
	uint8_t blocks;
	uint8_t outcome;
	uint32_t checksums[BLOCKS_PER_RECORD];
};

/* A ring, with the oldest record first. */
struct nvl_nvme_journal {
	unsigned first, count;
	struct record records[RECORDS];
};

static void raise_to(uint64_t *epoch, uint64_t at_least) /* NOLINT(readability-non-const-parameter) */
{
	uint64_t old = nvl_load(*epoch);

	while (old < at_least) {
		bool is_stored = __atomic_compare_exchange_n(epoch, &old, at_least, true, __ATOMIC_ACQ_REL,
							     __ATOMIC_ACQUIRE);

		if (is_stored)
			return;
	}
}

uint64_t nvl_nvme_begin_flush(struct nvl_nvme_ns *ns)
{
	return nvl_atomic_add(ns->cache.flushes_begun, 1);
}

void nvl_nvme_note_flushed(struct nvl_nvme_ns *ns, uint64_t epoch)
{
	raise_to(&ns->cache.flushed, epoch);
}

bool nvl_nvme_take_unreported_loss(struct nvl_nvme_ns *ns)
{
	unsigned losses = nvl_load(ns->cache.losses);

	return nvl_load(ns->cache.losses_reported) != losses &&
	       __atomic_exchange_n(&ns->cache.losses_reported, losses, __ATOMIC_ACQ_REL) != losses;
}

static void ask_for_flush(struct nvl_nvme_ctrlr *ctrlr)
{
	if (nvl_load(ctrlr->wants_flush))
		return;
	nvl_store(ctrlr->wants_flush, true);
	nvl_nvme_wake_monitor(ctrlr);
}

/* Drops the records that a Flush has covered. If that leaves too little room, the oldest others go too. */
static void make_room(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_journal *journal, unsigned wanted)
{
	for (; journal->count; journal->count--) {
		const struct record *oldest = &journal->records[journal->first];
		struct nvl_nvme_cache *cache = &ctrlr->id.ns[oldest->ns_index].cache;

		if (oldest->epoch > nvl_load(cache->flushed)) {
			if (journal->count + wanted <= RECORDS)
				return;
			if (oldest->outcome == NVL_NVME_EXPECTED)
				raise_to(&cache->unrecorded, oldest->epoch);
		}
		journal->first = (journal->first + 1) % RECORDS;
	}
	journal->first = 0; /* so that a host that flushes often touches few pages */
}

static uint32_t checksum_of_zeros(uint8_t block_shift)
{
	static const uint8_t zeros[512];
	uint32_t checksum = 0;

	for (size_t at = 0; at < (size_t)1 << block_shift; at += sizeof(zeros))
		checksum = nvl_digest_continue(checksum, zeros, sizeof(zeros));
	return checksum;
}

/* `next` has the fields that all records of the command share. `data` is NULL for zeros. */
static void append(struct nvl_nvme_journal *journal, struct record next, uint32_t blocks, const uint8_t *data,
		   uint8_t block_shift)
{
	bool has_checksums = next.outcome != NVL_NVME_IRRELEVANT;
	uint32_t of_zeros = has_checksums && !data ? checksum_of_zeros(block_shift) : 0;
	size_t block_size = (size_t)1 << block_shift;

	for (uint32_t done = 0; done < blocks; done += next.blocks, next.lba += next.blocks) {
		next.blocks = (uint8_t)NVL_MIN(blocks - done, BLOCKS_PER_RECORD);
		for (unsigned i = 0; has_checksums && i < next.blocks; i++)
			next.checksums[i] =
				data ? nvl_digest(data + (done + i) * block_size, block_size) : of_zeros;
		journal->records[(journal->first + journal->count++) % RECORDS] = next;
	}
}

/* Returns false if the command cannot be recorded. Its time is read from the clock, and is not that of the
 * turn, because it orders the writes of different reactors to one block. */
static bool record_command(struct nvl_nvme_queue *queue, const struct nvl_nvme_slot *slot, uint64_t epoch,
			   enum nvl_nvme_outcome outcome)
{
	struct nvl_nvme_ctrlr *ctrlr = queue->ctrlr;
	const struct nvl_nvme_ns *ns = slot->io->ns;
	const struct nvl_dsm_range *range = slot->sqe.opcode == NVL_OPC_DSM ? slot->data : NULL;
	uint32_t blocks = range ? range->nlb : slot->sqe.rw.nlb + 1U;

	if (blocks > RECORDS_PER_COMMAND_MAX * BLOCKS_PER_RECORD)
		return queue->is_path;
	if (unlikely(!queue->journal)) {
		if (queue->is_path) /* its head records the command */
			return true;
		queue->journal = malloc(sizeof(*queue->journal));
		if (!queue->journal)
			return false;
		queue->journal->first = queue->journal->count = 0;
	}
	make_room(ctrlr, queue->journal, (blocks + BLOCKS_PER_RECORD - 1) / BLOCKS_PER_RECORD);
	append(queue->journal,
	       (struct record){ .lba = range ? range->slba : slot->sqe.rw.slba,
				.written_at = nvl_clock_now(),
				.epoch = epoch,
				.ns_index = (uint16_t)(ns - ctrlr->id.ns),
				.outcome = outcome },
	       blocks, slot->sqe.opcode == NVL_OPC_WRITE ? slot->data : NULL, ns->block_shift);
	if (unlikely(queue->journal->count >= RECORDS / 2))
		ask_for_flush(ctrlr);
	return true;
}

void nvl_nvme_note_change(struct nvl_nvme_queue *queue, const struct nvl_nvme_slot *slot, uint16_t status)
{
	struct nvl_nvme_ns *ns = slot->io->ns;
	uint64_t epoch = nvl_load(ns->cache.flushes_begun) + 1;
	bool needs_flush = slot->sqe.opcode == NVL_OPC_DSM ? ns->unmapped_reads_zero
							   : !(slot->sqe.rw.control & NVL_RW_FUA);
	bool is_expected = needs_flush && !status;
	enum nvl_nvme_outcome outcome = is_expected ? NVL_NVME_EXPECTED : NVL_NVME_IRRELEVANT;

	/* A fused Write that fails does not excuse the loss of an earlier write to its blocks. */
	if (unlikely(status) && slot->sqe.flags & NVL_SQE_FUSED) {
		if ((status & NVL_SC_MASK) == NVL_SC_FAILED_FUSED)
			return;
		outcome = NVL_NVME_POSSIBLE;
	}
	/* A command that has failed, or that is durable by itself, matters only if it overwrites another. */
	if (is_expected)
		raise_to(&ns->cache.written, epoch);
	else if (!nvl_nvme_is_dirty(ns))
		return;

	bool has_journal = queue->transport->is_fabric && !queue->ctrlr->opts.serves_no_hosts;
	bool is_recorded = has_journal ? record_command(queue, slot, epoch, outcome) : false;

	if (is_recorded)
		return;
	raise_to(&ns->cache.unrecorded, epoch);
	if (has_journal)
		ask_for_flush(queue->ctrlr);
}

/* Without a record, only blocks that really have changed count as lost. */
void nvl_nvme_note_possible(struct nvl_nvme_queue *queue, const struct nvl_nvme_slot *slot)
{
	struct nvl_nvme_ns *ns = slot->io->ns;
	bool is_predictable = slot->sqe.opcode != NVL_OPC_DSM || ns->unmapped_reads_zero;

	if (nvl_nvme_is_dirty(ns) && !queue->ctrlr->opts.serves_no_hosts)
		record_command(queue, slot, nvl_load(ns->cache.flushes_begun) + 1,
			       is_predictable ? NVL_NVME_POSSIBLE : NVL_NVME_IRRELEVANT);
}

void nvl_nvme_note_dirty(struct nvl_nvme_ns *ns)
{
	raise_to(&ns->cache.written, nvl_load(ns->cache.flushes_begun) + 1);
}

void nvl_nvme_free_journal(struct nvl_nvme_queue *queue)
{
	free(queue->journal);
}

void nvl_nvme_doubt_cache(struct nvl_nvme_ns *ns)
{
	ns->care.doubts++;
	if (nvl_nvme_is_dirty(ns))
		nvl_nvme_bar(ns, NVL_NVME_UNVERIFIED);
}

void nvl_nvme_doubt_caches(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_nvme_for_each_ns(ns, ctrlr)
		nvl_nvme_doubt_cache(ns);
}

/* The watcher hears first, so that it knows of the loss by the time that a Flush reports it. */
void nvl_nvme_declare_loss(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns, const char *reason)
{
	if (ctrlr->path) {
		nvl_nvme_pass_loss_on(ctrlr, ns);
		return;
	}
	nvl_log_limited(NVL_LOG_ERROR,
			"%s %s: writes to namespace %u may be lost: %s; each host's next Flush fails",
			NVL_NVME_TITLE(ctrlr), ns->nsid, reason);
	nvl_nvme_announce_lost_writes(ctrlr, ns);
	nvl_count(ns->cache.losses, 1);
	nvl_nvme_note_flushed(ns, nvl_nvme_begin_flush(ns));
}

struct listing {
	struct nvl_nvme_ns *ns;
	struct nvl_nvme_block *blocks; /* NULL while they are only counted */
	size_t room, count;
	bool is_busy;
};

static void list_record(struct listing *listing, const struct record *record)
{
	size_t at = nvl_atomic_add(listing->count, record->blocks) - record->blocks;

	for (unsigned i = 0; i < record->blocks && at + i < listing->room; i++)
		listing->blocks[at + i] =
			(struct nvl_nvme_block){ record->lba + i, record->written_at, record->checksums[i],
						 record->checksums[i], record->outcome };
}

/* Several queues' threads run this at once. */
static void list_journal(struct nvl_nvme_queue *queue, NVL_UNUSED uint64_t now, void *arg)
{
	const struct nvl_nvme_journal *journal = queue->journal;
	struct listing *listing = arg;
	uint64_t flushed = nvl_load(listing->ns->cache.flushed);

	for (const struct nvl_nvme_slot *slot = queue->slots; slot < queue->slots + queue->entries; slot++)
		if (slot->io && slot->io->ns == listing->ns && !slot->is_set_aside &&
		    slot->sqe.opcode != NVL_OPC_READ && slot->sqe.opcode != NVL_OPC_FLUSH)
			nvl_store(listing->is_busy, true);
	for (unsigned i = 0; journal && !nvl_load(listing->is_busy) && i < journal->count; i++) {
		const struct record *record = &journal->records[(journal->first + i) % RECORDS];

		if (&queue->ctrlr->id.ns[record->ns_index] == listing->ns && record->epoch > flushed)
			list_record(listing, record);
	}
}

static int by_block_and_time(const void *one, const void *other)
{
	const struct nvl_nvme_block *a = one, *b = other;

	if (a->lba != b->lba)
		return a->lba < b->lba ? -1 : 1;
	return (a->written_at > b->written_at) - (a->written_at < b->written_at);
}

/* Only the latest write to each block counts, and a write that may have followed it. Returns how many
 * blocks are left. */
static size_t keep_latest(struct nvl_nvme_block *blocks, size_t count)
{
	size_t kept = 0;

	qsort(blocks, count, sizeof(*blocks), by_block_and_time);
	for (size_t i = 0; i < count; i++) {
		bool follows_kept = kept && blocks[kept - 1].lba == blocks[i].lba;

		if (follows_kept && blocks[i].outcome == NVL_NVME_POSSIBLE)
			blocks[kept - 1].other_checksum = blocks[i].checksum;
		else if (follows_kept)
			kept--;
		if (blocks[i].outcome == NVL_NVME_EXPECTED)
			blocks[kept++] = blocks[i];
	}
	return kept;
}

int nvl_nvme_list_unflushed(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns,
			    struct nvl_nvme_block **blocks, size_t *count)
{
	struct listing listing = { .ns = ns };

	/* The head verifies a path's writes. Once it has taken that on, it marks the path as clean. */
	if (ctrlr->path)
		return nvl_nvme_is_dirty(ns) ? -EAGAIN : 0;
	if (nvl_nvme_lacks_a_record(ns))
		return -ENODATA;
	nvl_nvme_visit(ctrlr, list_journal, &listing);
	if (listing.is_busy)
		return -EAGAIN;
	listing = (struct listing){ ns, calloc(listing.count + 1, sizeof(**blocks)), listing.count };
	if (!listing.blocks)
		return -ENOMEM;
	nvl_nvme_visit(ctrlr, list_journal, &listing);
	/* Writes to other namespaces may have pushed records out meanwhile. */
	if (nvl_nvme_lacks_a_record(ns)) {
		free(listing.blocks);
		return -ENODATA;
	}
	*blocks = listing.blocks;
	*count = keep_latest(listing.blocks, NVL_MIN(listing.count, listing.room));
	return 0;
}
