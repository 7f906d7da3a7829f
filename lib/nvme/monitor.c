/* The monitor: one thread for each controller, which does the work that may block, such as aborts, resets and
 * reconnecting. */
#include "nvme/transport.h"

#include "env/env.h"
#include "nvme/availability.h"
#include "nvme/events.h"
#include "nvme/head.h"
#include "nvme/own_stalls.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/wait.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define REPORT_AGAIN_AFTER (100 * MSEC)

const char *const nvl_nvme_state_names[] = {
	[NVL_NVME_ENABLED] = "enabled", [NVL_NVME_RESETTING] = "resetting", [NVL_NVME_FAILED] = "failed"
};

void nvl_nvme_wake_monitor(struct nvl_nvme_ctrlr *ctrlr)
{
	if (nvl_load(ctrlr->monitor.user))
		eventfd_write(ctrlr->monitor.wake_fd, 1);
}

static uint64_t tend_drive(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_error err;

	if (ctrlr->needs_reset && ctrlr->is_open)
		nvl_nvme_reset_pcie(ctrlr, ctrlr->address, &err);
	ctrlr->needs_reset = false;
	if (ctrlr->state == NVL_NVME_ENABLED)
		nvl_nvme_poll_admin(ctrlr);

	const char *fault = nvl_nvme_handle_event(ctrlr);

	if (fault) {
		nvl_warn_limited("drive %s is being reset: %s", ctrlr->address, fault);
		nvl_nvme_reset_pcie(ctrlr, ctrlr->address, &err);
	}

	uint64_t due = nvl_nvme_examine(ctrlr);

	return NVL_MIN(due, nvl_nvme_event_due(ctrlr));
}

static uint64_t report_changes(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_user *user = ctrlr->monitor.user;

	if (ctrlr->link.namespaces_changed) {
		bool handled = user->namespaces_changed ? user->namespaces_changed(user) : true;

		ctrlr->link.namespaces_changed = !handled;
	}
	return ctrlr->link.namespaces_changed ? nvl_clock_now() + REPORT_AGAIN_AFTER : NVL_NVME_NEVER;
}

void nvl_nvme_report_changes(struct nvl_nvme_ctrlr *ctrlr)
{
	pthread_mutex_lock(&ctrlr->monitor.lock);
	report_changes(ctrlr);
	pthread_mutex_unlock(&ctrlr->monitor.lock);
	nvl_nvme_wake_monitor(ctrlr);
}

uint64_t nvl_nvme_tend(struct nvl_nvme_ctrlr *ctrlr)
{
	if (ctrlr->is_released)
		return NVL_NVME_NEVER;

	uint64_t next_look = ctrlr->transport->is_fabric ? nvl_nvme_examine_remote(ctrlr) : tend_drive(ctrlr);
	uint64_t next_log =
		nvl_nvme_is_head(ctrlr) ? nvl_nvme_relay_health(ctrlr) : nvl_nvme_follow_health(ctrlr);
	uint64_t next_report = report_changes(ctrlr);

	if (ctrlr->path) /* the head looks at what has changed */
		nvl_nvme_wake_monitor(&ctrlr->path->head->base);
	return NVL_MIN(next_look, NVL_MIN(next_log, next_report));
}

static void *run_monitor(void *arg)
{
	struct nvl_nvme_ctrlr *ctrlr = arg;
	struct nvl_nvme_monitor *monitor = &ctrlr->monitor;
	struct pollfd fds[] = { { .fd = monitor->wake_fd, .events = POLLIN }, { .events = POLLIN } };

	while (!nvl_load(monitor->stopping)) {
		pthread_mutex_lock(&monitor->lock);
		nvl_nvme_running_time(ctrlr); /* it may have overslept */

		uint64_t due = nvl_nvme_tend(ctrlr);

		/* Any other thread that changes this descriptor wakes the monitor afterwards. */
		fds[1].fd = ctrlr->is_open && !ctrlr->is_released ? ctrlr->transport->watched_fd(ctrlr) : -1;
		monitor->awake_at = NVL_MAX(monitor->awake_at, due);
		pthread_mutex_unlock(&monitor->lock);

		uint64_t now = nvl_clock_now();

		nvl_wait_sockets(fds, NVL_COUNT(fds),
				 due == NVL_NVME_NEVER ? NVL_FOREVER : due - NVL_MIN(due, now));
		eventfd_read(monitor->wake_fd, &(eventfd_t){ 0 });
	}
	return NULL;
}

int nvl_nvme_reset(struct nvl_nvme_ctrlr *ctrlr, const char *address, struct nvl_error *err)
{
	nvl_assert_may_block();
	pthread_mutex_lock(&ctrlr->monitor.lock);

	int rc = ctrlr->transport->is_fabric ? nvl_nvme_reset_remote(ctrlr, err)
					     : nvl_nvme_reset_pcie(ctrlr, address, err);

	pthread_mutex_unlock(&ctrlr->monitor.lock);
	nvl_nvme_wake_monitor(ctrlr);
	return rc;
}

/* The monitor's lock is not held here, so this visit sends no Keep Alive. */
static void visit_without_monitor(struct nvl_nvme_ctrlr *ctrlr, nvl_nvme_queue_fn *fn)
{
	ctrlr->monitor.user->visit(ctrlr->monitor.user, fn, NULL);
}

static void detach_user(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_nvme_open_queries(ctrlr, false);
	visit_without_monitor(ctrlr, nvl_nvme_queue_freeze);
	nvl_store(ctrlr->monitor.user, NULL);
	close(ctrlr->monitor.wake_fd);
}

int nvl_nvme_start_monitor(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_user *user, struct nvl_error *err)
{
	struct nvl_nvme_monitor *monitor = &ctrlr->monitor;

	monitor->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (monitor->wake_fd < 0)
		return nvl_fail(err, errno, "cannot watch %s %s: %m", NVL_NVME_TITLE(ctrlr));
	monitor->user = user;
	nvl_nvme_open_queries(ctrlr, true);
	nvl_nvme_bar_changing(ctrlr);
	visit_without_monitor(ctrlr, nvl_nvme_queue_thaw);

	int rc = nvl_env_start_thread(&monitor->thread, "nvl-ctrlr", run_monitor, ctrlr);

	if (!rc)
		return 0;
	detach_user(ctrlr);
	return nvl_fail(err, -rc, "cannot start a thread for %s %s: %m", NVL_NVME_TITLE(ctrlr));
}

void nvl_nvme_stop_monitor(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_assert_may_block();
	if (!ctrlr->monitor.user)
		return;
	nvl_store(ctrlr->monitor.stopping, true);
	nvl_nvme_wake_monitor(ctrlr);
	pthread_join(ctrlr->monitor.thread, NULL);
	detach_user(ctrlr);
}
