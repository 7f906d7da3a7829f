/* The monitor's work for a remote controller: Keep Alive, ANA notices and reconnecting. */
#include "nvme/transport.h"

#include "nvme/availability.h"
#include "nvme/cache.h"
#include "nvme/checks.h"
#include "nvme/events.h"
#include "nvme/head.h"
#include "nvme/own_stalls.h"
#include "util/clock.h"
#include "util/log.h"

/* By default I/O waits for this long from when the target fell silent, but at least for the time of one
 * attempt to reconnect from when that was noticed. */
#define OUTAGE_PATIENCE (10 * SEC)
#define OUTAGE_PATIENCE_MIN (2 * SEC)
#define PAUSE_MIN (100 * MSEC)
#define PAUSE_MAX (1 * SEC)
#define ATTEMPT_MIN (1 * SEC)
/* Targets raise shorter Keep Alive timeouts to this by default, so it counts unless one says otherwise. */
#define USUAL_KEEP_ALIVE_MIN (10 * SEC)
/* For a target that does not say how long it takes to end a controller's commands. */
#define QUIESCE_TIME_MIN (1 * SEC)

void nvl_nvme_report_link_error(struct nvl_nvme_ctrlr *ctrlr, const char *reason)
{
	if (__atomic_compare_exchange_n(&ctrlr->link.error, &(const char *){ NULL }, reason, false,
					__ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
		nvl_nvme_wake_monitor(ctrlr);
}

bool nvl_nvme_is_cancelled(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_nvme_running_time(ctrlr); /* a stall moves the deadline */
	if (ctrlr->opts.is_cancelled && nvl_load(*ctrlr->opts.is_cancelled))
		return true;
	return ctrlr->link.attempt_ends &&
	       (nvl_load(ctrlr->monitor.stopping) || nvl_clock_now() >= ctrlr->link.attempt_ends);
}

/* With one path, the log is read only to allow the next notice. A read of each namespace shows which are
 * reachable now. */
void nvl_nvme_handle_ana_notice(struct nvl_nvme_ctrlr *ctrlr)
{
	if (ctrlr->path) {
		nvl_nvme_read_ana(ctrlr);
		nvl_nvme_request_event(ctrlr);
		return;
	}
	nvl_nvme_read_log(ctrlr, NVL_PAGE_ANA, 0, NVL_IDENTIFY_SIZE, NULL);
	nvl_nvme_request_event(ctrlr);
	nvl_nvme_for_each_ns(ns, ctrlr)
		ns->care.wants_probe = !ctrlr->opts.serves_no_hosts;
}

uint64_t nvl_nvme_outage_patience(const struct nvl_nvme_opts *opts)
{
	if (opts->fast_io_fail_timeout_sec)
		return opts->fast_io_fail_timeout_sec * SEC;
	if (opts->holds_io || (opts->serves_no_hosts && opts->ctrlr_loss_timeout_sec))
		return NVL_NVME_NEVER;
	return opts->serves_no_hosts ? NVL_NVME_BENCHMARK_PATIENCE : OUTAGE_PATIENCE;
}

static uint64_t time_to_fail_io(const struct nvl_nvme_ctrlr *ctrlr, uint64_t now)
{
	uint64_t patience = nvl_nvme_outage_patience(&ctrlr->opts);
	uint64_t silent_since = ctrlr->link.unanswered_since ? ctrlr->link.unanswered_since : now;

	if (patience == NVL_NVME_NEVER)
		return patience;
	if (ctrlr->opts.fast_io_fail_timeout_sec || ctrlr->opts.serves_no_hosts)
		return now + patience;
	return NVL_MAX(silent_since + patience, now + OUTAGE_PATIENCE_MIN);
}

/* The target ends a controller when its Keep Alive timer expires, and then needs its Command Quiesce Time.
 * The network may yet deliver an unanswered Keep Alive, which restarts the timer if it comes within one
 * timeout. A target that takes any command for a sign of life may need two timeouts to notice. */
void nvl_nvme_set_fence(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_link *link = &ctrlr->link;
	uint64_t granted =
		link->granted_keep_alive_ms ? link->granted_keep_alive_ms * MSEC : USUAL_KEEP_ALIVE_MIN;
	uint64_t step = NVL_MAX(link->kas, 1) * (100 * MSEC);
	uint64_t timeout =
		(NVL_MAX(granted, ctrlr->opts.keep_alive_timeout_ms * MSEC) + step - 1) / step * step;
	uint64_t last_sign =
		NVL_MAX(nvl_clock_now(), link->unanswered_since ? link->unanswered_since + timeout : 0);
	unsigned timeouts = ctrlr->id.ctratt & NVL_CTRATT_TRAFFIC_KEEPS_ALIVE ? 2 : 1;

	nvl_store(link->fence, last_sign + timeouts * timeout + NVL_MAX(link->cqt * MSEC, QUIESCE_TIME_MIN));
}

void nvl_nvme_return_io(struct nvl_nvme_ctrlr *path)
{
	path->is_lost = path->has_failed_io = true;
	nvl_nvme_visit(path, nvl_nvme_queue_fail, NULL);
	nvl_nvme_wake_monitor(&path->path->head->base);
}

static void begin_outage(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_warn_limited("controller %s is away: %s; reconnecting", ctrlr->address,
			 nvl_load(ctrlr->link.error));
	ctrlr->link.lost_at = nvl_clock_now();
	nvl_nvme_freeze(ctrlr, time_to_fail_io(ctrlr, ctrlr->link.lost_at));
	nvl_nvme_close(ctrlr);
	ctrlr->is_stopped = true;
	nvl_nvme_doubt_caches(ctrlr);
	nvl_nvme_set_fence(ctrlr);
	if (ctrlr->path)
		nvl_nvme_return_io(ctrlr);
}

static void follow_ana(struct nvl_nvme_ctrlr *path)
{
	if (!path->link.is_surveyed)
		nvl_nvme_survey_path(path);
	else if (path->link.namespaces_changed || nvl_clock_now() >= path->link.next_ana)
		nvl_nvme_read_ana(path);
}

static uint64_t check_connection(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_link *link = &ctrlr->link;

	nvl_nvme_poll_admin(ctrlr);
	nvl_nvme_keep_alive(ctrlr);

	const char *fault = nvl_nvme_handle_event(ctrlr);

	if (fault)
		nvl_nvme_report_link_error(ctrlr, fault);
	if (!nvl_load(link->error)) {
		bool needs_reset = nvl_nvme_handle_timeouts(ctrlr);

		if (needs_reset)
			nvl_nvme_report_link_error(ctrlr, "commands are overdue");
	}

	uint64_t next_check = nvl_load(link->error) ? NVL_NVME_NEVER : nvl_nvme_run_checks(ctrlr);

	if (ctrlr->path && !nvl_load(link->error))
		follow_ana(ctrlr);
	nvl_nvme_poll_admin(ctrlr); /* a notice may have been read along with an answer */
	if (nvl_load(link->error))
		begin_outage(ctrlr);

	uint64_t next_event =
		NVL_MIN(nvl_nvme_event_due(ctrlr), ctrlr->path ? link->next_ana : NVL_NVME_NEVER);
	uint64_t next_limit = nvl_nvme_limit_waiting(ctrlr);

	return NVL_MIN(NVL_MIN(link->next_keep_alive, next_event), NVL_MIN(next_check, next_limit));
}

static int reconnect(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	uint64_t pause = ctrlr->opts.reconnect_delay_sec * SEC;
	uint64_t away = nvl_clock_now() - ctrlr->link.lost_at;
	int rc = ctrlr->transport->open(ctrlr, NULL, err);

	ctrlr->is_open = !rc;
	if (!rc)
		rc = nvl_nvme_restart(ctrlr, err);
	if (!rc && ctrlr->path)
		nvl_nvme_survey_path(ctrlr);
	ctrlr->link.attempt_ends = 0;
	if (rc)
		nvl_nvme_close(ctrlr);
	else
		nvl_nvme_thaw(ctrlr);
	ctrlr->link.unanswered_since = 0;
	ctrlr->link.next_attempt =
		nvl_clock_now() + (rc && pause ? pause : NVL_MIN(NVL_MAX(away / 4, PAUSE_MIN), PAUSE_MAX));
	return rc;
}

static uint64_t time_to_give_up(const struct nvl_nvme_ctrlr *ctrlr)
{
	int32_t loss_timeout = ctrlr->opts.ctrlr_loss_timeout_sec;

	return loss_timeout > 0 ? ctrlr->link.lost_at + loss_timeout * SEC : NVL_NVME_NEVER;
}

static uint64_t handle_outage(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_link *link = &ctrlr->link;
	uint64_t fail_fast = nvl_nvme_limit_waiting(ctrlr), now = nvl_clock_now();
	uint64_t give_up = time_to_give_up(ctrlr);
	struct nvl_error err;

	/* Limit the attempt, so that a silent target cannot delay the loss timeout or the fast I/O
	 * failure. */
	link->attempt_ends = NVL_MAX(NVL_MIN(give_up, fail_fast), now + ATTEMPT_MIN);
	if (now >= NVL_MIN(link->next_attempt, give_up)) {
		int rc = reconnect(ctrlr, &err);

		if (rc && nvl_clock_now() >= time_to_give_up(ctrlr))
			nvl_nvme_give_up(ctrlr, err.message);
		else if (rc == -ESTALE)
			nvl_warn_limited("%s; to use it, detach it and attach it anew", err.message);
		else if (rc)
			nvl_debug(NVL_DEBUG_NVME, "%s", err.message);
	}
	link->attempt_ends = 0;
	return ctrlr->state == NVL_NVME_RESETTING ? NVL_MIN(link->next_attempt, NVL_MIN(give_up, fail_fast))
						  : 0;
}

uint64_t nvl_nvme_examine_remote(struct nvl_nvme_ctrlr *ctrlr)
{
	if (nvl_nvme_is_head(ctrlr))
		return nvl_nvme_examine_head(ctrlr);

	uint64_t due = ctrlr->state == NVL_NVME_ENABLED ? check_connection(ctrlr) : NVL_NVME_NEVER;

	nvl_assert_locked(&ctrlr->monitor.lock);
	if (ctrlr->state == NVL_NVME_RESETTING)
		due = handle_outage(ctrlr);
	return due;
}

int nvl_nvme_reset_remote(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	nvl_assert_locked(&ctrlr->monitor.lock);
	if (ctrlr->is_open) {
		nvl_nvme_report_link_error(ctrlr, "a reset was asked for");
		begin_outage(ctrlr);
	}
	return reconnect(ctrlr, err);
}
