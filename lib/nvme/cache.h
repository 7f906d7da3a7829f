/* Keeps track of the writes that only a controller's volatile cache may have. Private to lib/nvme.
 *
 * A connection that breaks says nothing about the cache behind it: the network may have failed, or the far
 * machine. So each queue of a remote controller keeps a journal with a checksum of every block that it has
 * written since the last Flush. After an outage those blocks are read back. If all are there, nothing is
 * lost, and the next Flush makes them durable. Otherwise that Flush fails. */
#pragma once

#include "nvme/transport.h"

/* What a command has left in its blocks. */
enum nvl_nvme_outcome {
	NVL_NVME_IRRELEVANT, /* nothing that a Flush must keep, in place of their earlier contents */
	NVL_NVME_EXPECTED,   /* its data */
	NVL_NVME_POSSIBLE,   /* its data or their earlier contents, since it got no clear answer */
};

/* One block that a journal knows of. */
struct nvl_nvme_block {
	uint64_t lba;
	uint64_t written_at;
	uint32_t checksum, other_checksum; /* either is right */
	enum nvl_nvme_outcome outcome;
};

static inline bool nvl_nvme_is_dirty(const struct nvl_nvme_ns *ns)
{
	return nvl_load(ns->cache.written) > nvl_load(ns->cache.flushed);
}

static inline bool nvl_nvme_lacks_a_record(const struct nvl_nvme_ns *ns)
{
	return nvl_load(ns->cache.unrecorded) > nvl_load(ns->cache.flushed);
}

/* These run on a queue's thread. The first is for a write, zeroing or deallocation that has ended. */
void nvl_nvme_note_change(struct nvl_nvme_queue *queue, const struct nvl_nvme_slot *slot, uint16_t status);
/* For a head's command that a path has failed, and that may have changed its blocks all the same. */
void nvl_nvme_note_possible(struct nvl_nvme_queue *queue, const struct nvl_nvme_slot *slot);
void nvl_nvme_note_dirty(struct nvl_nvme_ns *ns);
/* Returns the epoch that the Flush ends. */
uint64_t nvl_nvme_begin_flush(struct nvl_nvme_ns *ns);
void nvl_nvme_note_flushed(struct nvl_nvme_ns *ns, uint64_t epoch);
/* Returns true once after each loss. */
bool nvl_nvme_take_unreported_loss(struct nvl_nvme_ns *ns);

void nvl_nvme_free_journal(struct nvl_nvme_queue *queue);

/* The rest need the monitor's lock. This one pauses the namespace, if it is dirty, until it is verified. */
void nvl_nvme_doubt_cache(struct nvl_nvme_ns *ns);
void nvl_nvme_doubt_caches(struct nvl_nvme_ctrlr *ctrlr);
void nvl_nvme_declare_loss(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns, const char *reason);

/* Lists what a paused namespace must hold, in the order of its blocks. Release the list with free(). Returns
 * -EAGAIN while some of its commands are outstanding, -ENODATA if the journals lack a write, or -ENOMEM. */
int nvl_nvme_list_unflushed(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns,
			    struct nvl_nvme_block **blocks, size_t *count);
