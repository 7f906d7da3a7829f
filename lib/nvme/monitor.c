/* The monitor: one thread for each controller, which does the work that may block, such as aborts, resets and
 * reconnecting. */
#include "nvme/transport.h"

#include "env/env.h"
#include "nvme/availability.h"
#include "nvme/own_stalls.h"
#include "util/clock.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

void nvl_nvme_wake_monitor(struct nvl_nvme_ctrlr *ctrlr)
{
	if (ctrlr->monitor.user)
		eventfd_write(ctrlr->monitor.wake_fd, 1);
}

static void *run_monitor(void *arg)
{
	struct nvl_nvme_ctrlr *ctrlr = arg;
	struct nvl_nvme_monitor *monitor = &ctrlr->monitor;
	struct pollfd fds[] = { { .fd = monitor->wake_fd, .events = POLLIN }, { .events = POLLIN } };

	while (!nvl_load(monitor->stopping)) {
		pthread_mutex_lock(&monitor->lock);
		nvl_nvme_running_time(ctrlr); /* it may have overslept */

		uint64_t due = ctrlr->transport->is_fabric ? nvl_nvme_examine_remote(ctrlr)
							   : nvl_nvme_examine(ctrlr);

		/* Any other thread that changes this descriptor wakes the monitor afterwards. */
		fds[1].fd = ctrlr->is_open ? ctrlr->transport->watched_fd(ctrlr) : -1;
		monitor->awake_at = NVL_MAX(monitor->awake_at, due);
		pthread_mutex_unlock(&monitor->lock);

		uint64_t now = nvl_clock_now();
		struct timespec left = nvl_timespec(due - NVL_MIN(due, now));

		ppoll(fds, NVL_COUNT(fds), due == NVL_NVME_NEVER ? NULL : &left, NULL);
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
	visit_without_monitor(ctrlr, nvl_nvme_queue_freeze);
	ctrlr->monitor.user = NULL;
	close(ctrlr->monitor.wake_fd);
}

int nvl_nvme_start_monitor(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_user *user, struct nvl_error *err)
{
	struct nvl_nvme_monitor *monitor = &ctrlr->monitor;

	monitor->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (monitor->wake_fd < 0)
		return nvl_fail(err, errno, "cannot watch drive %s: %m", ctrlr->address);
	monitor->user = user;
	nvl_nvme_bar_changing(ctrlr);
	visit_without_monitor(ctrlr, nvl_nvme_queue_thaw);

	int rc = nvl_env_start_thread(&monitor->thread, "nvl-ctrlr", run_monitor, ctrlr);

	if (!rc)
		return 0;
	detach_user(ctrlr);
	return nvl_fail(err, -rc, "cannot start a thread for drive %s: %m", ctrlr->address);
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
