/* Recovery from timeouts, a fatal controller status and removal.
 *
 * A command's buffer goes back to its owner only when the controller has completed the command, has been
 * reset, or can no longer reach memory. A timeout alone never ends a command. */
#include "nvme/transport.h"

#include "util/log.h"
#include "util/text.h"

#include <poll.h>

/* If more commands than this are overdue, the controller is reset instead of aborting each one. */
#define ABORTS_MAX 32U

struct overdue {
	unsigned count;
	bool abort_failed;
	uint32_t commands[ABORTS_MAX]; /* in the format of Abort's CDW10 */
};

void nvl_nvme_freeze(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_store(ctrlr->state, NVL_NVME_RESETTING);
	nvl_nvme_visit(ctrlr, nvl_nvme_queue_freeze, NULL);
}

void nvl_nvme_thaw(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_nvme_visit(ctrlr, nvl_nvme_queue_thaw, NULL);
	nvl_count(ctrlr->resets, 1);
	nvl_store(ctrlr->state, NVL_NVME_ENABLED);
	nvl_log_limited(NVL_LOG_NOTICE, "drive %s works again", ctrlr->address);
}

void nvl_nvme_give_up(struct nvl_nvme_ctrlr *ctrlr, const char *reason)
{
	nvl_log(NVL_LOG_ERROR, "%s; its I/O fails until bdev_nvme_attach_controller is repeated", reason);
	nvl_nvme_close(ctrlr);
	nvl_store(ctrlr->state, NVL_NVME_FAILED);
	nvl_nvme_visit(ctrlr, nvl_nvme_queue_fail, NULL);
}

static void give_up_pcie(struct nvl_nvme_ctrlr *ctrlr, bool cache_is_safe, const char *reason)
{
	nvl_count(ctrlr->cache_losses, ctrlr->id.has_cache && !cache_is_safe);
	nvl_nvme_give_up(ctrlr, reason);
}

static int reset(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	bool had_failed = ctrlr->state == NVL_NVME_FAILED;

	nvl_nvme_freeze(ctrlr);

	int rc = nvl_nvme_restart(ctrlr, err);

	if (rc)
		give_up_pcie(ctrlr, had_failed, err->message);
	else
		nvl_nvme_thaw(ctrlr);
	return rc;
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
	}
	return reset(ctrlr, err);
}

/* Several queues' threads run this at once. */
static void find_overdue(struct nvl_nvme_queue *queue, uint64_t now, void *arg)
{
	const struct nvl_nvme_opts *opts = &queue->ctrlr->opts;
	struct overdue *overdue = arg;

	nvl_nvme_poll(queue, now);
	for (struct nvl_nvme_slot *slot = queue->slots; slot < queue->slots + queue->entries; slot++) {
		if (!slot->io || slot->issued_at + opts->timeout_us * USEC > now)
			continue;
		nvl_warn_limited(
			"drive %s has not answered opcode %#x on namespace %u within timeout_us, %" PRIu64,
			queue->ctrlr->address, slot->sqe.opcode, slot->sqe.nsid, opts->timeout_us);
		if (slot->timed_out)
			nvl_store(overdue->abort_failed, true);
		slot->timed_out = true;
		slot->issued_at = now;

		unsigned at = nvl_atomic_add(overdue->count, 1) - 1;

		if (at < ABORTS_MAX)
			overdue->commands[at] = (uint32_t)slot->sqe.cid << 16 | queue->qid;
	}
}

/* Returns false if an Abort itself fails. Whether an Abort worked shows later: the command either completes
 * or times out again. */
static bool send_aborts(struct nvl_nvme_ctrlr *ctrlr, const struct overdue *overdue)
{
	for (unsigned i = 0; i < overdue->count; i++) {
		struct nvl_sqe sqe = { .opcode = NVL_OPC_ABORT, .cdw10 = overdue->commands[i] };

		nvl_count(ctrlr->aborts, 1);
		if (nvl_nvme_admin(ctrlr, "Abort", sqe, 0, NULL, NULL))
			return false;
	}
	return true;
}

bool nvl_nvme_handle_timeouts(struct nvl_nvme_ctrlr *ctrlr)
{
	struct overdue overdue = { 0 };

	if (ctrlr->opts.timeout_us)
		nvl_nvme_visit(ctrlr, find_overdue, &overdue);
	if (!overdue.count || ctrlr->opts.action_on_timeout == NVL_ON_TIMEOUT_NONE)
		return false;
	if (ctrlr->opts.action_on_timeout == NVL_ON_TIMEOUT_RESET)
		return true;
	if (overdue.abort_failed || overdue.count > ABORTS_MAX)
		return true;
	return !send_aborts(ctrlr, &overdue);
}

static bool is_release_requested(struct nvl_nvme_ctrlr *ctrlr)
{
	return poll(&(struct pollfd){ .fd = ctrlr->transport->watched_fd(ctrlr), .events = POLLIN }, 1, 0) >
	       0;
}

void nvl_nvme_examine(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_error err;

	nvl_assert_locked(&ctrlr->monitor.lock);
	if (ctrlr->state == NVL_NVME_FAILED)
		return;

	uint32_t status = nvl_nvme_read_status(ctrlr);

	if (status == NVL_NVME_GONE || is_release_requested(ctrlr)) {
		nvl_nvme_freeze(ctrlr);
		nvl_error_set(&err, ENODEV, "drive %s %s", ctrlr->address,
			      status == NVL_NVME_GONE ? "has been removed" : "is being removed or unbound");
		give_up_pcie(ctrlr, nvl_nvme_shut_down(ctrlr), err.message);
	} else if (status & NVL_CSTS_FATAL || !(status & NVL_CSTS_READY)) {
		nvl_warn_limited("drive %s has stopped (controller status %#x); resetting it", ctrlr->address,
				 status);
		reset(ctrlr, &err);
	} else if (nvl_nvme_handle_timeouts(ctrlr)) {
		nvl_warn_limited("drive %s has commands overdue; resetting it", ctrlr->address);
		reset(ctrlr, &err);
	}
}
