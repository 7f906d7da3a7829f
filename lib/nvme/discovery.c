#include "nvme/remote.h"

#include "env/env.h"
#include "nvme/own_stalls.h"
#include "util/text.h"
#include "util/wait.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define ENTRIES_PER_READ (NVL_IDENTIFY_SIZE / sizeof(struct nvl_discovery_entry))
#define ATTEMPTS 10
#define RETRY_PAUSE (1 * SEC)
#define NOTICE_PAUSE (100 * MSEC)
/* A service need not send notices, so the log is also read this often. */
#define LOG_PERIOD (30 * SEC)

static void tidy(char *field, size_t width)
{
	char text[sizeof(((struct nvl_discovery_entry *)0)->subnqn)];

	nvl_text_unpad(text, field, strnlen(field, width - 1));
	nvl_text_copy(field, width, text);
}

static int read_header(struct nvl_nvme_ctrlr *ctrlr, struct nvl_discovery_header *header,
		       struct nvl_error *err)
{
	int rc = nvl_nvme_read_log(ctrlr, NVL_PAGE_DISCOVERY, 0, sizeof(*header), err);

	memcpy(header, ctrlr->admin_data, sizeof(*header));
	if (!rc && (header->recfmt || header->numrec > NVL_DISCOVERY_ENTRIES_MAX))
		return nvl_fail(err, EPROTO,
				"the discovery log of %s has format %u and %" PRIu64
				" entries; format 0 and %u can be read",
				ctrlr->address, header->recfmt, header->numrec, NVL_DISCOVERY_ENTRIES_MAX);
	return rc;
}

static int read_entries(struct nvl_nvme_ctrlr *ctrlr, struct nvl_discovery_entry *entries, size_t count,
			struct nvl_error *err)
{
	for (size_t at = 0; at < count; at += ENTRIES_PER_READ) {
		uint32_t len = (uint32_t)(NVL_MIN(count - at, ENTRIES_PER_READ) * sizeof(*entries));
		int rc = nvl_nvme_read_log(ctrlr, NVL_PAGE_DISCOVERY,
					   sizeof(struct nvl_discovery_header) + at * sizeof(*entries), len,
					   err);

		if (rc)
			return rc;
		memcpy(entries + at, ctrlr->admin_data, len);
	}
	for (struct nvl_discovery_entry *entry = entries; entry < entries + count; entry++) {
		tidy(entry->trsvcid, sizeof(entry->trsvcid));
		tidy(entry->subnqn, sizeof(entry->subnqn));
		tidy(entry->traddr, sizeof(entry->traddr));
	}
	return 0;
}

/* Returns -EAGAIN if the log changed while it was being read. */
static int read_once(struct nvl_nvme_ctrlr *ctrlr, struct nvl_discovery_entry **entries, size_t *count,
		     struct nvl_error *err)
{
	struct nvl_discovery_header before, after;
	int rc = read_header(ctrlr, &before, err);

	if (rc)
		return rc;
	*count = before.numrec;
	*entries = calloc(*count + 1, sizeof(**entries));
	rc = *entries ? read_entries(ctrlr, *entries, *count, err) : nvl_fail_no_memory(err);
	if (!rc || rc == -EIO) {
		int failed = read_header(ctrlr, &after, NULL);

		if (!failed && after.genctr != before.genctr)
			rc = nvl_fail(err, EAGAIN, "the discovery log of %s keeps changing; try again",
				      ctrlr->address);
	}
	if (rc)
		free(*entries);
	return rc;
}

static int read_log(struct nvl_nvme_ctrlr *ctrlr, struct nvl_discovery_entry **entries, size_t *count,
		    struct nvl_error *err)
{
	int rc = -EAGAIN;

	for (unsigned i = 0; rc == -EAGAIN && i < ATTEMPTS; i++)
		rc = read_once(ctrlr, entries, count, err);
	return rc;
}

int nvl_nvme_discover(const struct nvl_nvme_remote *remote, const struct nvl_nvme_opts *opts,
		      struct nvl_sock_layer *sockets, struct nvl_discovery_entry **entries, size_t *count,
		      struct nvl_error *err)
{
	struct nvl_nvme_remote service = *remote;
	struct nvl_nvme_opts brief = *opts;
	struct nvl_nvme_ctrlr *ctrlr;

	NVL_TEXT_COPY(service.subnqn, NVL_DISCOVERY_NQN);
	brief.keep_alive_timeout_ms = 0;

	int rc = nvl_nvme_attach_remote(&service, &brief, sockets, 0, NULL, &ctrlr, err);

	if (rc)
		return rc;
	rc = read_log(ctrlr, entries, count, err);
	nvl_nvme_detach(ctrlr);
	return rc;
}

/* Lets the user catch up, and sleeps until `due`, until `fd` has input, or until the thread is woken. */
static void rest(struct nvl_nvme_log_watch *watch, int fd, uint64_t due)
{
	struct pollfd fds[] = { { .fd = watch->wake_fd, .events = POLLIN }, { .fd = fd, .events = POLLIN } };

	if (watch->is_behind)
		watch->is_behind = !watch->follow(watch);

	uint64_t now = nvl_clock_now(), left = due - NVL_MIN(due, now);

	nvl_wait_sockets(fds, NVL_COUNT(fds), watch->is_behind ? NVL_MIN(left, RETRY_PAUSE) : left);
	watch->is_behind |= !eventfd_read(watch->wake_fd, &(eventfd_t){ 0 });
}

static int pass_log_on(struct nvl_nvme_log_watch *watch, struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	struct nvl_discovery_entry *entries;
	size_t count;
	int rc = read_log(ctrlr, &entries, &count, err);

	if (rc)
		return rc;
	watch->take_log(watch, entries, count);
	watch->is_behind = true;
	return 0;
}

/* The request for a notice is sent before the log is read, so that no change is missed between the two. */
static int stay_connected(struct nvl_nvme_log_watch *watch, struct nvl_nvme_ctrlr *ctrlr,
			  struct nvl_error *err)
{
	struct nvl_sqe sqe = { .opcode = NVL_OPC_SET_FEATURES,
			       .cdw10 = NVL_FEAT_EVENTS,
			       .cdw11 = NVL_EVENT_DISCOVERY };
	struct nvl_nvme_link *link = &ctrlr->link;
	uint64_t next_read = 0;
	int rc = 0;

	link->event_arrived = !nvl_nvme_admin(ctrlr, "Set Features", sqe, 0, NULL, NULL);
	while (!rc && !nvl_load(watch->is_stopping)) {
		uint64_t now = nvl_clock_now();

		nvl_nvme_keep_alive(ctrlr);
		if (link->event_arrived && now >= link->next_event) {
			link->next_event = now + NOTICE_PAUSE;
			nvl_nvme_request_event(ctrlr);
			next_read = 0;
		}
		if (now >= next_read) {
			rc = pass_log_on(watch, ctrlr, err);
			next_read = now + LOG_PERIOD;
		}
		nvl_nvme_poll_admin(ctrlr);
		if (!rc && nvl_load(link->error))
			rc = nvl_fail(err, ENOTCONN, "%s is away: %s", ctrlr->address, nvl_load(link->error));
		if (!rc)
			rest(watch, ctrlr->transport->watched_fd(ctrlr),
			     NVL_MIN(NVL_MIN(next_read, link->next_keep_alive),
				     link->event_arrived ? link->next_event : NVL_NVME_NEVER));
	}
	return rc;
}

static void *run_watch(void *arg)
{
	struct nvl_nvme_log_watch *watch = arg;

	while (!nvl_load(watch->is_stopping)) {
		struct nvl_nvme_ctrlr *ctrlr;
		struct nvl_error err;
		int rc = nvl_nvme_attach_remote(&watch->remote, &watch->opts, watch->sockets, 0, NULL, &ctrlr,
						&err);

		if (!rc) {
			rc = stay_connected(watch, ctrlr, &err);
			nvl_nvme_close(ctrlr); /* it has nothing that a shutdown would save */
			nvl_nvme_detach(ctrlr);
		}
		if (rc && !nvl_load(watch->is_stopping)) {
			watch->take_failure(watch, &err);
			rest(watch, -1, nvl_clock_now() + RETRY_PAUSE);
		}
	}
	return NULL;
}

int nvl_nvme_start_log_watch(struct nvl_nvme_log_watch *watch, struct nvl_error *err)
{
	NVL_TEXT_COPY(watch->remote.subnqn, NVL_DISCOVERY_NQN);
	watch->opts.is_cancelled = &watch->is_stopping;
	watch->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

	int rc = watch->wake_fd < 0 ? -errno
				    : nvl_env_start_thread(&watch->thread, "nvl-discover", run_watch, watch);

	if (rc && watch->wake_fd >= 0)
		close(watch->wake_fd);
	return rc ? nvl_fail(err, -rc, "cannot start a thread for the discovery service: %m") : 0;
}

void nvl_nvme_wake_log_watch(struct nvl_nvme_log_watch *watch)
{
	eventfd_write(watch->wake_fd, 1);
}

void nvl_nvme_stop_log_watch(struct nvl_nvme_log_watch *watch)
{
	nvl_store(watch->is_stopping, true);
	nvl_nvme_wake_log_watch(watch);
	pthread_join(watch->thread, NULL);
	close(watch->wake_fd);
}
