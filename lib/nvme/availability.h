/* Whether each namespace's I/O may go on, must wait, or fails so that hosts take another path. Private to
 * lib/nvme. Except for the inline functions, the caller holds the monitor's lock. */
#pragma once

#include "nvme/transport.h"

/* How long a benchmark's I/O waits wherever that of hosts fails after seconds. */
#define NVL_NVME_BENCHMARK_PATIENCE (60 * SEC)

/* NOLINTBEGIN(bugprone-macro-parentheses): `each` is the name of a variable */
#define nvl_nvme_for_each_ns(each, ctrlr)                                                                    \
	for (struct nvl_nvme_ns *each = (ctrlr)->id.ns; each < (ctrlr)->id.ns + (ctrlr)->id.ns_count; each++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Returns whether the bar is new. */
static inline bool nvl_nvme_bar(struct nvl_nvme_ns *ns, enum nvl_nvme_bar bar)
{
	return !(__atomic_fetch_or(&ns->bars, bar, __ATOMIC_ACQ_REL) & bar);
}

/* Call nvl_nvme_resume afterwards. */
static inline void nvl_nvme_lift(struct nvl_nvme_ns *ns, enum nvl_nvme_bar bar)
{
	uint8_t left = __atomic_and_fetch(&ns->bars, (uint8_t)~bar, __ATOMIC_ACQ_REL);

	if (!(left & ~NVL_NVME_UNREACHABLE))
		ns->care.paused_at = 0;
}

/* Tells the watchers which namespaces have become available or unavailable. */
void nvl_nvme_announce(struct nvl_nvme_ctrlr *ctrlr);
void nvl_nvme_announce_lost_writes(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns);
void nvl_nvme_announce_health(struct nvl_nvme_ctrlr *ctrlr);

/* Announces, and has the queues start or fail their paused I/O. */
void nvl_nvme_resume(struct nvl_nvme_ctrlr *ctrlr);

/* Pauses all namespaces if a notice of changed namespaces waits to be handled. Otherwise it lifts that bar.
 */
void nvl_nvme_bar_changing(struct nvl_nvme_ctrlr *ctrlr);

/* Fails the I/O that has waited too long for a reset or a paused namespace. Every long wait calls it. Returns
 * the time at which it must be called again. */
uint64_t nvl_nvme_limit_waiting(struct nvl_nvme_ctrlr *ctrlr);

/* Has the namespace's I/O fail for a while, since it has left the command at `lba` unanswered. */
void nvl_nvme_note_stall(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns, uint64_t lba);
