#include "nvme/availability.h"

#include "nvme/events.h"
#include "nvme/own_stalls.h"
#include "util/log.h"

#define PAUSE_MAX (5 * SEC)
/* A probe only reads, so it can succeed while writes are stuck. A namespace that stalls again and again
 * therefore rests for twice as long each time, or it would keep drawing hosts back from a working path. */
#define REST_MIN (2 * SEC)
#define REST_DOUBLINGS_MAX 7U
#define STALLS_FORGOTTEN_AFTER (600 * SEC)

void nvl_nvme_watch(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns, struct nvl_nvme_watcher *watcher)
{
	pthread_mutex_lock(&ctrlr->watch_lock);
	ns->care.watcher = watcher;
	ns->care.is_announced_lost = false;
	if (watcher)
		watcher->notify(watcher, NVL_NVME_HEALTH);
	pthread_mutex_unlock(&ctrlr->watch_lock);
}

void nvl_nvme_announce(struct nvl_nvme_ctrlr *ctrlr)
{
	pthread_mutex_lock(&ctrlr->watch_lock);
	nvl_nvme_for_each_ns(ns, ctrlr) {
		struct nvl_nvme_watcher *watcher = ns->care.watcher;
		bool is_lost = ctrlr->is_lost || ns->gone || nvl_load(ns->bars) & NVL_NVME_UNREACHABLE;

		if (!watcher || is_lost == ns->care.is_announced_lost)
			continue;
		ns->care.is_announced_lost = is_lost;
		watcher->notify(watcher, is_lost ? NVL_NVME_UNAVAILABLE : NVL_NVME_AVAILABLE);
	}
	pthread_mutex_unlock(&ctrlr->watch_lock);
}

void nvl_nvme_announce_lost_writes(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns)
{
	pthread_mutex_lock(&ctrlr->watch_lock);
	if (ns->care.watcher)
		ns->care.watcher->notify(ns->care.watcher, NVL_NVME_LOST_WRITES);
	pthread_mutex_unlock(&ctrlr->watch_lock);
}

void nvl_nvme_announce_health(struct nvl_nvme_ctrlr *ctrlr)
{
	pthread_mutex_lock(&ctrlr->watch_lock);
	nvl_nvme_for_each_ns(ns, ctrlr)
		if (ns->care.watcher)
			ns->care.watcher->notify(ns->care.watcher, NVL_NVME_HEALTH);
	pthread_mutex_unlock(&ctrlr->watch_lock);
}

void nvl_nvme_resume(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_nvme_announce(ctrlr);
	nvl_nvme_visit(ctrlr, nvl_nvme_queue_resume, NULL);
}

void nvl_nvme_bar_changing(struct nvl_nvme_ctrlr *ctrlr)
{
	bool has_notice = ctrlr->link.event_arrived && ctrlr->link.event_kind == NVL_NVME_EVENT_NAMESPACES;

	nvl_nvme_for_each_ns(ns, ctrlr) {
		if (has_notice)
			nvl_nvme_bar(ns, NVL_NVME_CHANGING);
		else
			nvl_nvme_lift(ns, NVL_NVME_CHANGING);
	}
}

/* Hosts are told at the deadline. But a command goes back to its owner only once the controller has stopped,
 * which a PCIe drive can take longer to do. */
static uint64_t limit_reset(struct nvl_nvme_ctrlr *ctrlr, uint64_t now)
{
	if (now < ctrlr->fails_io_at)
		return ctrlr->fails_io_at;
	if (!ctrlr->is_lost) {
		nvl_warn_limited("%s %s is still away; its I/O fails until it is back",
				 NVL_NVME_TITLE(ctrlr));
		ctrlr->is_lost = true;
		nvl_nvme_announce(ctrlr);
	}
	if (ctrlr->is_stopped && !ctrlr->has_failed_io) {
		ctrlr->has_failed_io = true;
		nvl_nvme_visit(ctrlr, nvl_nvme_queue_fail, NULL);
	}
	return NVL_NVME_NEVER;
}

static uint64_t limit_pauses(struct nvl_nvme_ctrlr *ctrlr, uint64_t now)
{
	uint64_t patience = ctrlr->opts.serves_no_hosts ? NVL_NVME_BENCHMARK_PATIENCE : PAUSE_MAX;
	uint64_t due = NVL_NVME_NEVER;
	bool has_barred = false;

	nvl_nvme_for_each_ns(ns, ctrlr) {
		uint8_t bars = nvl_load(ns->bars);

		if (!bars || bars & NVL_NVME_UNREACHABLE || ns->gone || ctrlr->opts.holds_io)
			continue;
		if (!ns->care.paused_at)
			ns->care.paused_at = now;
		if (now < ns->care.paused_at + patience)
			due = NVL_MIN(due, ns->care.paused_at + patience);
		else
			has_barred |= nvl_nvme_bar(ns, NVL_NVME_UNREACHABLE);
	}
	if (has_barred)
		nvl_nvme_resume(ctrlr);
	else
		nvl_nvme_announce(ctrlr); /* a queue may have found a namespace unreachable */
	return due;
}

uint64_t nvl_nvme_limit_waiting(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_nvme_running_time(ctrlr); /* a stall moves the deadlines */
	if (!ctrlr->monitor.user || ctrlr->state == NVL_NVME_FAILED)
		return NVL_NVME_NEVER;
	nvl_nvme_expire_queries(ctrlr);
	return ctrlr->state == NVL_NVME_RESETTING ? limit_reset(ctrlr, nvl_clock_now())
						  : limit_pauses(ctrlr, nvl_clock_now());
}

void nvl_nvme_note_stall(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns, uint64_t lba)
{
	struct nvl_nvme_care *care = &ns->care;
	uint64_t now = nvl_clock_now();

	if (now > care->stalled_at + STALLS_FORGOTTEN_AFTER)
		care->stalls = 0;
	care->next_check = now + (REST_MIN << NVL_MIN(care->stalls, REST_DOUBLINGS_MAX));
	care->stalls++;
	care->stalled_at = now;
	care->probe_lba = lba;
	nvl_nvme_bar(ns, NVL_NVME_UNREACHABLE);
	nvl_warn_limited("%s %s: namespace %u does not answer; its I/O fails until it does",
			 NVL_NVME_TITLE(ctrlr), ns->nsid);
}
