/* The thread that does for a controller whatever may block. */
#include "nvme/transport.h"

#include "env/env.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

void nvl_nvme_wake_keeper(struct nvl_nvme_ctrlr *ctrlr)
{
	if (ctrlr->keeper.visit)
		eventfd_write(ctrlr->keeper.wake_fd, 1);
}

static void *keep(void *arg)
{
	struct nvl_nvme_ctrlr *ctrlr = arg;
	struct nvl_nvme_keeper *keeper = &ctrlr->keeper;
	struct pollfd fds[] = { { .fd = keeper->wake_fd, .events = POLLIN }, { .events = POLLIN } };

	while (!nvl_load(keeper->stopping)) {
		pthread_mutex_lock(&keeper->lock);
		nvl_nvme_examine(ctrlr);
		/* Whoever else changes this descriptor wakes us. */
		fds[1].fd = ctrlr->state == NVL_NVME_FAILED ? -1 : ctrlr->transport->release_fd(ctrlr);
		pthread_mutex_unlock(&keeper->lock);
		poll(fds, NVL_COUNT(fds), -1);
		eventfd_read(keeper->wake_fd, &(eventfd_t){ 0 });
	}
	return NULL;
}

int nvl_nvme_start_keeper(struct nvl_nvme_ctrlr *ctrlr, nvl_nvme_visit_fn *visit, void *owner,
			  struct nvl_error *err)
{
	struct nvl_nvme_keeper *keeper = &ctrlr->keeper;

	*keeper = (struct nvl_nvme_keeper){ .lock = PTHREAD_MUTEX_INITIALIZER,
					    .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
					    .visit = visit,
					    .owner = owner };
	if (keeper->wake_fd < 0)
		return nvl_fail(err, errno, "cannot watch drive %s: %m", ctrlr->address);

	int rc = nvl_env_start_thread(&keeper->thread, "nvl-drive", keep, ctrlr);

	if (!rc)
		return 0;
	close(keeper->wake_fd);
	return nvl_fail(err, -rc, "cannot start a thread for drive %s: %m", ctrlr->address);
}

void nvl_nvme_stop_keeper(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_store(ctrlr->keeper.stopping, true);
	nvl_nvme_wake_keeper(ctrlr);
	pthread_join(ctrlr->keeper.thread, NULL);
	close(ctrlr->keeper.wake_fd);
}
