/* The listening socket and the server's thread. A new client is never refused: if there is no room, the
 * client that has been inactive for longest is closed. */
#include "metrics/metrics.h"

#include "metrics/exchange.h"
#include "sock/connect.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"
#include "util/wait.h"

#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define CLIENTS_MAX 64U
/* Clients that are being answered have a lower limit, because each holds a snapshot of the counters. */
#define ANSWERS_MAX 16U
/* When accept fails for lack of descriptors, the listening socket stays readable. The pause keeps the thread
 * from spinning. */
#define ACCEPT_PAUSE (100 * MSEC)
#define HOLD_PATIENCE (1 * SEC)

struct nvl_metrics {
	struct nvl_target *target;
	pthread_t thread;
	pthread_mutex_t turn; /* the server's thread has it, except while it waits */
	int fd, stop_fd;
	uint64_t paused_until;
	struct nvl_exchange *clients[CLIENTS_MAX]; /* NULL where there is none */
};

static void drop(struct nvl_exchange **client)
{
	if (*client)
		nvl_exchange_close(*client);
	*client = NULL;
}

/* Finds the client that has been inactive for longest, among those that are being answered or among the
 * others. `count` receives the size of that set. */
static struct nvl_exchange **find_stalest(struct nvl_metrics *metrics, bool answering, unsigned *count)
{
	struct nvl_exchange **stalest = NULL;

	*count = 0;
	for (struct nvl_exchange **at = metrics->clients; at < metrics->clients + CLIENTS_MAX; at++) {
		if (!*at || ((*at)->phase == NVL_EXCHANGE_ANSWERING) != answering)
			continue;
		++*count;
		if (!stalest || (*at)->served_at < (*stalest)->served_at)
			stalest = at;
	}
	return stalest;
}

static struct nvl_exchange **make_room(struct nvl_metrics *metrics)
{
	for (unsigned i = 0; i < CLIENTS_MAX; i++)
		if (!metrics->clients[i])
			return &metrics->clients[i];

	struct nvl_exchange **place = find_stalest(metrics, false, &(unsigned){ 0 });

	drop(place);
	return place;
}

static void accept_client(struct nvl_metrics *metrics)
{
	int fd = accept4(metrics->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

	if (fd >= 0) {
		*make_room(metrics) = nvl_exchange_open(fd);
	} else if (errno != EAGAIN && errno != ECONNABORTED) {
		nvl_warn_limited("metrics: cannot accept a client: %m");
		metrics->paused_until = nvl_clock_now() + ACCEPT_PAUSE;
	}
}

static void serve_client(struct nvl_metrics *metrics, struct nvl_exchange **client)
{
	unsigned answers;

	if (!nvl_exchange_advance(*client, metrics->target))
		drop(client);

	struct nvl_exchange **stalest = find_stalest(metrics, true, &answers);

	if (answers > ANSWERS_MAX)
		drop(stalest);
}

/* Closes the clients whose deadline has passed, and waits for the others. Returns false when the server must
 * stop. */
static bool await(struct nvl_metrics *metrics, struct pollfd *fds)
{
	uint64_t now = nvl_clock_now();
	bool paused = now < metrics->paused_until;
	uint64_t due = paused ? metrics->paused_until : UINT64_MAX;
	unsigned count = 2;

	fds[0] = (struct pollfd){ .fd = metrics->stop_fd, .events = POLLIN };
	fds[1] = (struct pollfd){ .fd = paused ? -1 : metrics->fd, .events = POLLIN };
	for (unsigned i = 0; i < CLIENTS_MAX; i++) {
		struct nvl_exchange **client = &metrics->clients[i];

		fds[2 + i] = (struct pollfd){ .fd = -1 };
		if (*client && (*client)->deadline <= now)
			drop(client);
		if (!*client)
			continue;
		fds[2 + i] = (struct pollfd){ .fd = (*client)->fd, .events = nvl_exchange_events(*client) };
		due = NVL_MIN(due, (*client)->deadline);
		count = 3 + i; /* poll refuses more entries than the process may have descriptors */
	}
	pthread_mutex_unlock(&metrics->turn);

	bool has_failed = nvl_wait_sockets(fds, count, due == UINT64_MAX ? NVL_FOREVER : due - now) < 0 &&
			  errno != EINTR;

	pthread_mutex_lock(&metrics->turn);
	if (has_failed) {
		nvl_clock_sleep(ACCEPT_PAUSE);
		return eventfd_read(metrics->stop_fd, &(eventfd_t){ 0 }) != 0;
	}
	return !fds[0].revents;
}

static void *run_server(void *arg)
{
	struct nvl_metrics *metrics = arg;
	struct pollfd fds[2 + CLIENTS_MAX];

	pthread_mutex_lock(&metrics->turn);
	while (await(metrics, fds)) {
		for (unsigned i = 0; i < CLIENTS_MAX; i++)
			if (fds[2 + i].revents && metrics->clients[i])
				serve_client(metrics, &metrics->clients[i]);
		if (fds[1].revents)
			accept_client(metrics);
	}
	pthread_mutex_unlock(&metrics->turn);
	return NULL;
}

static int parse_address(const char *text, union nvl_endpoint *at, struct nvl_error *err)
{
	const char *colon = strrchr(text, ':');
	char host[256];

	if (colon && colon != text && colon - text < (long)sizeof(host) &&
	    (text[0] == '[' || strchr(text, ':') == colon)) {
		nvl_text_copy(host, (size_t)(colon - text) + 1, text);
		if (!nvl_endpoint_resolve(at, text[0] == '[' ? AF_INET6 : AF_INET, host, colon + 1, NULL))
			return 0;
	}
	return nvl_fail(
		err, EINVAL,
		"--metrics '%s' is not an address and a port from 1 to 65535, such as 127.0.0.1:9420 or "
		"[::1]:9420",
		text);
}

static int listen_on(struct nvl_metrics *metrics, const char *address, struct nvl_error *err)
{
	union nvl_endpoint at;
	int rc = parse_address(address, &at, err);

	if (rc)
		return rc;
	metrics->fd = socket(at.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (metrics->fd >= 0) {
		nvl_set_option(metrics->fd, SOL_SOCKET, SO_REUSEADDR, 1);
		nvl_set_option(metrics->fd, IPPROTO_TCP, TCP_NODELAY, 1);
	}
	if (metrics->fd < 0 || bind(metrics->fd, &at.any, nvl_endpoint_size(&at)) ||
	    listen(metrics->fd, SOMAXCONN))
		return nvl_fail(err, errno, "--metrics '%s': cannot listen there: %m; choose another address",
				address);
	return 0;
}

static int start_thread(struct nvl_metrics *metrics, struct nvl_error *err)
{
	metrics->stop_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

	int rc = metrics->stop_fd < 0
			 ? -errno
			 : nvl_env_start_thread(&metrics->thread, "nvl-metrics", run_server, metrics);

	return rc ? nvl_fail(err, -rc, "cannot start the thread for --metrics: %m") : 0;
}

static void release(struct nvl_metrics *metrics)
{
	for (unsigned i = 0; i < CLIENTS_MAX; i++)
		drop(&metrics->clients[i]);
	if (metrics->fd >= 0)
		close(metrics->fd);
	if (metrics->stop_fd >= 0)
		close(metrics->stop_fd);
	free(metrics);
}

static struct nvl_metrics *new_server(struct nvl_target *target)
{
	struct nvl_metrics *metrics = malloc(sizeof(*metrics));

	if (metrics)
		*metrics = (struct nvl_metrics){
			.target = target, .turn = PTHREAD_MUTEX_INITIALIZER, .fd = -1, .stop_fd = -1
		};
	return metrics;
}

int nvl_metrics_start(struct nvl_target *target, const char *address, struct nvl_metrics **out,
		      struct nvl_error *err)
{
	struct nvl_metrics *metrics = new_server(target);

	if (!metrics)
		return nvl_fail_no_memory(err);

	int rc = listen_on(metrics, address, err);

	if (!rc)
		rc = start_thread(metrics, err);
	if (rc) {
		release(metrics);
		return rc;
	}
	nvl_notice("metrics are at http://%s/metrics", address);
	*out = metrics;
	return 0;
}

void nvl_metrics_stop(struct nvl_metrics *metrics)
{
	if (!metrics)
		return;
	eventfd_write(metrics->stop_fd, 1);
	pthread_join(metrics->thread, NULL);
	release(metrics);
}

static bool hold_unless_answering(struct nvl_metrics *metrics)
{
	unsigned answers;

	pthread_mutex_lock(&metrics->turn);
	find_stalest(metrics, true, &answers);
	if (answers)
		pthread_mutex_unlock(&metrics->turn);
	return !answers;
}

void nvl_metrics_hold(struct nvl_metrics *metrics, bool hold)
{
	if (!hold)
		pthread_mutex_unlock(&metrics->turn);
	else if (!nvl_wait_until(hold_unless_answering(metrics), HOLD_PATIENCE))
		pthread_mutex_lock(&metrics->turn);
}

/* Only the clients whose request is not complete are carried over. */
void nvl_metrics_save(const struct nvl_metrics *metrics, struct nvl_writer *writer)
{
	nvl_save_fd(writer, "socket", metrics->fd);
	nvl_save_list(writer, "clients");
	for (unsigned i = 0; i < CLIENTS_MAX; i++) {
		const struct nvl_exchange *client = metrics->clients[i];

		if (!client || client->phase != NVL_EXCHANGE_READING)
			continue;
		nvl_save_object(writer, NULL);
		nvl_save_fd(writer, "socket", client->fd);
		nvl_save_bytes(writer, "input", client->buffer, client->len);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
}

int nvl_metrics_inherit(struct nvl_target *target, struct nvl_reader saved, struct nvl_metrics **out,
			struct nvl_error *err)
{
	struct nvl_metrics *metrics = new_server(target);

	if (!metrics)
		return nvl_fail_no_memory(err);
	metrics->fd = nvl_saved_fd(saved, "socket");
	nvl_for_each_saved(item, saved, "clients") {
		int fd = nvl_saved_fd(item, "socket");
		struct nvl_exchange *client = fd < 0 ? NULL : nvl_exchange_open(fd);

		if (!client)
			continue;

		const void *input =
			nvl_saved_bytes(item, "input", (size_t)NVL_HTTP_REQUEST_MAX - 1, &client->len);

		memcpy(client->buffer, input, client->len);
		*make_room(metrics) = client;
	}

	int rc = metrics->fd < 0 ? nvl_fail(err, EBADMSG, "the handover record lacks the socket of --metrics")
				 : start_thread(metrics, err);

	if (rc)
		release(metrics);
	else
		*out = metrics;
	return rc;
}
