/* Recovery from timeouts, a fatal controller status and removal.
 *
 * A command's buffer goes back to its owner only when the controller has completed the command, has been
 * reset, or can no longer reach memory. A timeout alone never ends a command. */
#include "nvme/transport.h"

#include "nvme/availability.h"
#include "nvme/cache.h"
#include "nvme/checks.h"
#include "nvme/own_stalls.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"

#include <poll.h>

/* How long I/O waits for a PCIe drive's reset. */
#define RESET_PATIENCE (5 * SEC)
/* How often the status of an idle drive is read. */
#define STATUS_PERIOD (2 * SEC)
/* How long a drive may pause to activate firmware. */
#define ACTIVATION_PATIENCE (60 * SEC)

struct timeouts {
	bool abort_failed;
	struct nvl_nvme_overdue overdue;
};

void nvl_nvme_freeze(struct nvl_nvme_ctrlr *ctrlr, uint64_t fails_io_at)
{
	ctrlr->fails_io_at = fails_io_at;
	ctrlr->is_stopped = false;
	nvl_store(ctrlr->state, NVL_NVME_RESETTING);
	nvl_nvme_visit(ctrlr, nvl_nvme_queue_freeze, NULL);
}

void nvl_nvme_thaw(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_nvme_for_each_ns(ns, ctrlr)
		ns->care.paused_at = 0;
	nvl_nvme_visit(ctrlr, nvl_nvme_queue_thaw, NULL);
	ctrlr->is_lost = ctrlr->has_failed_io = false;
	nvl_nvme_announce(ctrlr);
	nvl_count(ctrlr->resets, 1);
	nvl_store(ctrlr->state, NVL_NVME_ENABLED);
	nvl_log_limited(NVL_LOG_NOTICE, "%s %s works again", NVL_NVME_TITLE(ctrlr));
}

void nvl_nvme_give_up(struct nvl_nvme_ctrlr *ctrlr, const char *reason)
{
	nvl_log(NVL_LOG_ERROR, "%s; its I/O fails until bdev_nvme_attach_controller is repeated", reason);
	ctrlr->is_lost = ctrlr->has_failed_io = true;
	nvl_nvme_announce(ctrlr);
	nvl_nvme_close(ctrlr);
	nvl_store(ctrlr->state, NVL_NVME_FAILED);
	nvl_nvme_visit(ctrlr, nvl_nvme_queue_fail, NULL);
}

static void give_up_pcie(struct nvl_nvme_ctrlr *ctrlr, bool was_shut_down, const char *reason)
{
	nvl_nvme_for_each_ns(ns, ctrlr) {
		if (was_shut_down && !(nvl_load(ns->bars) & NVL_NVME_UNVERIFIED))
			nvl_nvme_note_flushed(ns, nvl_nvme_begin_flush(ns));
		nvl_nvme_doubt_cache(ns);
	}
	nvl_nvme_give_up(ctrlr, reason);
}

uint64_t nvl_nvme_count_power_events(struct nvl_nvme_ctrlr *ctrlr)
{
	const struct nvl_health_page *health = (const void *)ctrlr->admin_data;

	memset(ctrlr->admin_data, 0, sizeof(*health));

	int rc =
		ctrlr->id.has_cache ? nvl_nvme_read_log(ctrlr, NVL_PAGE_HEALTH, 0, sizeof(*health), NULL) : 0;

	return rc ? 0 : health->power_cycles[0] + health->unsafe_shutdowns[0];
}

/* A reset keeps the cache. But a drive that has disabled itself, or whose health log counts one more power
 * cycle, has been without power. */
static int reset(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	uint64_t patience = ctrlr->opts.serves_no_hosts ? NVL_NVME_BENCHMARK_PATIENCE : RESET_PATIENCE;
	bool was_enabled = ctrlr->transport->read32(ctrlr, NVL_REG_CC) & NVL_CC_ENABLE;

	nvl_nvme_freeze(ctrlr, ctrlr->opts.holds_io ? NVL_NVME_NEVER : nvl_clock_now() + patience);

	int rc = nvl_nvme_restart(ctrlr, err);

	if (rc) {
		give_up_pcie(ctrlr, false, err->message);
		return rc;
	}

	uint64_t power_events = nvl_nvme_count_power_events(ctrlr);

	if (!was_enabled || power_events != ctrlr->power_events)
		nvl_nvme_doubt_caches(ctrlr);
	ctrlr->power_events = power_events;
	nvl_nvme_thaw(ctrlr);
	return 0;
}

int nvl_nvme_reset_pcie(struct nvl_nvme_ctrlr *ctrlr, const char *address, struct nvl_error *err)
{
	nvl_assert_locked(&ctrlr->monitor.lock);
	if (!ctrlr->is_open) {
		int rc = ctrlr->transport->open(ctrlr, address, err);

		if (rc)
			return rc;
		ctrlr->is_open = true;
		NVL_TEXT_COPY(ctrlr->address, address);
		nvl_nvme_pause_for(ctrlr, NVL_QUIRK_PAUSE_AFTER_PCI_RESET);
	}
	return reset(ctrlr, err);
}

void nvl_nvme_add_overdue(struct nvl_nvme_overdue *overdue, const struct nvl_nvme_queue *queue,
			  struct nvl_nvme_slot *slot)
{
	unsigned at = nvl_atomic_add(overdue->count, 1) - 1;

	slot->timed_out = true;
	if (at < NVL_NVME_ABORTS_MAX)
		overdue->commands[at] = (uint32_t)slot->sqe.cid << 16 | queue->qid;
}

/* Several queues' threads run this at once. */
static void find_overdue(struct nvl_nvme_queue *queue, uint64_t now, void *arg)
{
	const struct nvl_nvme_opts *opts = &queue->ctrlr->opts;
	struct timeouts *timeouts = arg;

	nvl_nvme_poll(queue, now);
	for (struct nvl_nvme_slot *slot = queue->slots; slot < queue->slots + queue->entries; slot++) {
		if (!slot->io || slot->is_parked || slot->issued_at + opts->timeout_us * USEC > now)
			continue;
		/* A command that is only logged keeps its age, for the watch for silence. */
		if (slot->is_logged)
			continue;
		nvl_warn_limited(
			"%s %s has not answered opcode %#x on namespace %u within timeout_us, %" PRIu64,
			NVL_NVME_TITLE(queue->ctrlr), slot->sqe.opcode, slot->sqe.nsid, opts->timeout_us);
		slot->is_logged = opts->action_on_timeout == NVL_ON_TIMEOUT_NONE;
		if (slot->is_logged)
			continue;
		if (slot->timed_out)
			nvl_store(timeouts->abort_failed, true);
		slot->issued_at = now;
		nvl_nvme_add_overdue(&timeouts->overdue, queue, slot);
	}
}

bool nvl_nvme_send_aborts(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_overdue *overdue,
			  uint64_t timeout)
{
	uint64_t deadline = timeout ? nvl_nvme_running_time(ctrlr) + timeout : NVL_NVME_NEVER;

	if (overdue->count > NVL_NVME_ABORTS_MAX)
		return false;
	for (unsigned i = 0; i < overdue->count; i++) {
		struct nvl_nvme_command command = {
			.what = "Abort",
			.sqe = { .opcode = NVL_OPC_ABORT, .cdw10 = overdue->commands[i] },
			.timeout = timeout,
		};

		nvl_count(ctrlr->aborts, 1);

		int rc = nvl_nvme_execute(ctrlr->admin, &command, NULL);

		if (rc || nvl_nvme_running_time(ctrlr) >= deadline)
			return false;
	}
	return true;
}

bool nvl_nvme_handle_timeouts(struct nvl_nvme_ctrlr *ctrlr)
{
	struct timeouts timeouts = { 0 };

	if (ctrlr->opts.timeout_us)
		nvl_nvme_visit(ctrlr, find_overdue, &timeouts);
	if (!timeouts.overdue.count)
		return nvl_nvme_handle_silence(ctrlr);
	if (ctrlr->opts.action_on_timeout == NVL_ON_TIMEOUT_RESET || timeouts.abort_failed)
		return true;
	return !nvl_nvme_send_aborts(ctrlr, &timeouts.overdue, 0);
}

static bool is_release_requested(struct nvl_nvme_ctrlr *ctrlr)
{
	return poll(&(struct pollfd){ .fd = ctrlr->transport->watched_fd(ctrlr), .events = POLLIN }, 1, 0) >
	       0;
}

/* A reset in the middle of an activation can leave a drive with no working firmware. */
static bool is_activating(struct nvl_nvme_ctrlr *ctrlr, uint32_t status)
{
	uint64_t now = nvl_nvme_running_time(ctrlr);

	if (!(status & NVL_CSTS_PAUSED))
		ctrlr->paused_until = 0;
	else if (!ctrlr->paused_until)
		ctrlr->paused_until = now + ACTIVATION_PATIENCE;
	return now < ctrlr->paused_until;
}

static void check_status(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_error err;
	uint32_t status = nvl_nvme_read_status(ctrlr);

	if (status == NVL_NVME_GONE || is_release_requested(ctrlr)) {
		ctrlr->is_lost = true; /* at once, since a shutdown can take long */
		nvl_nvme_announce(ctrlr);
		nvl_nvme_freeze(ctrlr, NVL_NVME_NEVER);
		nvl_error_set(&err, ENODEV, "%s %s %s", NVL_NVME_TITLE(ctrlr),
			      status == NVL_NVME_GONE ? "has been removed" : "is being removed or unbound");
		give_up_pcie(ctrlr, nvl_nvme_shut_down(ctrlr), err.message);
	} else if (status & NVL_CSTS_FATAL || !(status & NVL_CSTS_READY)) {
		nvl_warn_limited("drive %s has stopped (controller status %#x); resetting it", ctrlr->address,
				 status);
		reset(ctrlr, &err);
	} else if (!is_activating(ctrlr, status) && nvl_nvme_handle_timeouts(ctrlr)) {
		nvl_warn_limited("drive %s has commands overdue; resetting it", ctrlr->address);
		reset(ctrlr, &err);
	}
}

uint64_t nvl_nvme_examine(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_assert_locked(&ctrlr->monitor.lock);
	if (ctrlr->state != NVL_NVME_FAILED)
		check_status(ctrlr);
	if (ctrlr->state == NVL_NVME_FAILED)
		return NVL_NVME_NEVER;

	uint64_t next_check = nvl_nvme_run_checks(ctrlr), next_limit = nvl_nvme_limit_waiting(ctrlr);

	return NVL_MIN(NVL_MIN(next_check, next_limit), nvl_clock_now() + STATUS_PERIOD);
}
