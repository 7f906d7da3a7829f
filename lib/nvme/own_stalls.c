#include "nvme/own_stalls.h"

#include "nvme/availability.h"

#define GAP_MAX (250 * MSEC)
/* This much of each stall does count, so that overload cannot keep a dead controller for ever. */
#define GAP_COUNTED (50 * MSEC)

/* For the time at which something began. 0 means that it has not. */
static void move_start(uint64_t *start, uint64_t stall, uint64_t now)
{
	if (*start && *start < now)
		*start = NVL_MIN(*start + stall, now);
}

static void move_deadline(uint64_t *deadline, uint64_t stall)
{
	if (*deadline && *deadline != NVL_NVME_NEVER)
		*deadline += stall;
}

static void excuse_monitor(struct nvl_nvme_ctrlr *ctrlr, uint64_t stall, uint64_t now)
{
	ctrlr->monitor.stalled_for += stall;
	move_deadline(&ctrlr->fails_io_at, stall);
	move_deadline(&ctrlr->link.attempt_ends, stall);
	move_start(&ctrlr->link.lost_at, stall, now);
	move_start(&ctrlr->link.unanswered_since, stall, now);
	nvl_nvme_for_each_ns(ns, ctrlr)
		move_start(&ns->care.paused_at, stall, now);
}

uint64_t nvl_nvme_running_time(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_monitor *monitor = &ctrlr->monitor;
	uint64_t now = nvl_clock_now(), gap = now - NVL_MIN(monitor->awake_at, now);

	if (monitor->awake_at && gap > GAP_MAX)
		excuse_monitor(ctrlr, gap - GAP_COUNTED, now);
	monitor->awake_at = now;
	return now - monitor->stalled_for;
}

void nvl_nvme_excuse_queue(struct nvl_nvme_queue *queue, uint64_t stall, uint64_t now)
{
	for (struct nvl_nvme_slot *slot = queue->slots; slot < queue->slots + queue->entries; slot++)
		if (slot->io)
			move_start(&slot->issued_at, stall, now);
	move_start(&queue->oldest.issued_at, stall, now);
	move_start(&queue->oldest.since, stall, now);
	move_start(&queue->aborted_at, stall, now);
}
