#include "nvmf_tcp/conn.h"

#include "env/env.h"
#include "handover/closed.h"
#include "util/clock.h"
#include "util/log.h"

#include <stdlib.h>
#include <unistd.h>

/* While there are handshakes, the thread wakes this often, so that it can tell a stall from a sleep. */
#define TICK_MS 100

struct handshake {
	struct nvl_list link;
	struct nvl_conn_entry entry;
	struct nvl_tcp_port *port;
	struct nvl_tls *tls;
	int fd;
	uint64_t deadline;
	char name[NVL_ENDPOINT_TEXT_SIZE];
};

void nvl_handshaker_init(struct nvl_handshaker *handshaker)
{
	*handshaker = (struct nvl_handshaker){ .lock = PTHREAD_MUTEX_INITIALIZER,
					       .released = PTHREAD_COND_INITIALIZER };
	nvl_list_init(&handshaker->handshakes);
	nvl_conn_set_init(&handshaker->pending);
}

static void unlink_handshake(struct nvl_handshaker *handshaker, struct handshake *handshake)
{
	nvl_assert_locked(&handshaker->lock);
	nvl_ready_remove(&handshaker->sockets, handshake->fd);
	nvl_conn_set_remove(&handshake->entry);
	nvl_list_remove(&handshake->link);
	nvl_count(handshaker->count, -1);
}

static void drop(struct nvl_handshaker *handshaker, struct handshake *handshake)
{
	unlink_handshake(handshaker, handshake);
	nvl_tls_free(handshake->tls);
	close(handshake->fd);
	free(handshake);
}

static void refuse(struct nvl_handshaker *handshaker, struct handshake *handshake, const char *reason)
{
	const struct nvl_psk_name *peer = nvl_tls_peer(handshake->tls);

	if (peer->hostnqn[0])
		nvl_warn_limited("%s: refused TLS of host '%s' to '%s': %s", handshake->name, peer->hostnqn,
				 peer->subnqn, reason);
	else
		nvl_warn_limited("%s: refused on a listener with secure_channel: %s", handshake->name,
				 reason);
	drop(handshaker, handshake);
}

static const char *find_key(void *arg, const struct nvl_psk_name *name, struct nvl_secret *psk)
{
	struct nvl_nvmf *nvmf = ((struct nvl_tcp_port *)arg)->base.port.transport->nvmf;

	pthread_mutex_lock(&nvmf->lock);

	struct nvl_subsystem *subsystem = nvl_subsystem_find(nvmf, name->subnqn);
	const struct nvl_host *host = subsystem ? nvl_subsystem_find_host(subsystem, name->hostnqn) : NULL;
	const struct nvl_secret *found = host ? nvl_key_secret(host->keys.psk, NVL_KEY_TLS) : NULL;

	if (found)
		*psk = *found;
	pthread_mutex_unlock(&nvmf->lock);
	if (!subsystem)
		return "there is no such subsystem";
	return found ? NULL
		     : "the host has no psk there, or its file was not read; see nvmf_subsystem_add_host";
}

static void step(struct nvl_handshaker *handshaker, struct handshake *handshake)
{
	struct nvl_error err;
	int awaited = nvl_tls_handshake(handshake->tls, &err);

	if (awaited > 0) {
		nvl_ready_modify(&handshaker->sockets, handshake->fd, (short)awaited,
				 (epoll_data_t){ .ptr = handshake });
	} else if (awaited == -ECONNRESET && !nvl_tls_peer(handshake->tls)->hostnqn[0]) {
		drop(handshaker, handshake); /* such as a check that the port is open */
	} else if (awaited) {
		refuse(handshaker, handshake, err.message);
	} else {
		unlink_handshake(handshaker, handshake);
		nvl_tcp_serve(handshake->port, handshake->fd, handshake->tls);
		free(handshake);
	}
}

static uint64_t advance_uptime(struct nvl_handshaker *handshaker)
{
	uint64_t now = nvl_clock_now();

	nvl_assert_locked(&handshaker->lock);
	handshaker->uptime += NVL_MIN(now - handshaker->uptime_read_at, TICK_MS * MSEC + NVL_STALL_MIN);
	handshaker->uptime_read_at = now;
	return handshaker->uptime;
}

/* Refuses the handshakes whose deadline has passed. Returns how many milliseconds the thread may sleep, or
 * -1. */
static int expire_handshakes(struct nvl_handshaker *handshaker)
{
	uint64_t now = advance_uptime(handshaker);

	nvl_list_for_each(handshake, &handshaker->handshakes, struct handshake, link) {
		if (now < handshake->deadline)
			return TICK_MS;
		refuse(handshaker, handshake,
		       "it did not finish its TLS handshake within handshake_timeout_sec");
	}
	return -1;
}

/* Each event is fetched under the lock, because other threads free handshakes too, and an event fetched
 * earlier could point to a freed one. */
static void *run_handshaker(void *arg)
{
	struct nvl_handshaker *handshaker = arg;

	for (int timeout = 0; nvl_ready_await(&handshaker->sockets, nvl_timeout_of_ms(timeout));) {
		epoll_data_t handshake;

		pthread_mutex_lock(&handshaker->lock);
		while (handshaker->is_held)
			pthread_cond_wait(&handshaker->released, &handshaker->lock);
		if (nvl_ready_take(&handshaker->sockets, &handshake))
			step(handshaker, handshake.ptr);
		timeout = expire_handshakes(handshaker);
		pthread_mutex_unlock(&handshaker->lock);
	}
	return NULL;
}

static void start(struct nvl_handshaker *handshaker)
{
	if (nvl_ready_open(&handshaker->sockets))
		return;
	handshaker->started =
		!nvl_env_start_thread(&handshaker->thread, "nvl-tls", run_handshaker, handshaker);
	if (!handshaker->started)
		nvl_ready_close(&handshaker->sockets);
}

void nvl_handshaker_stop(struct nvl_handshaker *handshaker)
{
	if (!handshaker->started)
		return;
	nvl_ready_stop(&handshaker->sockets);
	nvl_handshaker_release(handshaker);
	pthread_join(handshaker->thread, NULL);
	nvl_ready_close(&handshaker->sockets);
	handshaker->started = false;
}

static bool make_room(struct nvl_handshaker *handshaker, const char *newcomer, const char *shortage)
{
	struct nvl_conn_choice choice = { 0 };

	nvl_conn_set_choose(&handshaker->pending, newcomer, 0, &choice);
	if (!choice.entry)
		return false;

	struct handshake *handshake = nvl_container_of(choice.entry, struct handshake, entry);

	nvl_warn_limited("%s: closing to make room: it has not finished its TLS handshake, and %s",
			 handshake->name, shortage);
	drop(handshaker, handshake);
	return true;
}

bool nvl_handshaker_make_room(struct nvl_handshaker *handshaker, const union nvl_endpoint *newcomer,
			      const char *shortage)
{
	char address[NVL_HOST_TEXT_SIZE] = "";

	if (newcomer)
		nvl_endpoint_host(newcomer, address);
	pthread_mutex_lock(&handshaker->lock);

	bool made = make_room(handshaker, address, shortage);

	pthread_mutex_unlock(&handshaker->lock);
	return made;
}

/* The socket is first watched for POLLOUT. A new socket is writable, so the thread wakes at once and sees
 * the new deadline. */
static bool add_handshake(struct nvl_handshaker *handshaker, struct handshake *handshake, const char *address)
{
	const struct nvl_transport_opts *opts = &handshake->port->base.port.transport->opts;

	nvl_assert_locked(&handshaker->lock);
	if (!handshaker->started)
		start(handshaker);
	if (!handshaker->started)
		return false;
	if (handshaker->count >= NVL_MIN(NVL_HANDSHAKES_MAX, opts->max_connections)) {
		bool evicted = make_room(handshaker, address, "too many others have not either");

		if (!evicted)
			return false;
	}
	if (nvl_ready_add(&handshaker->sockets, handshake->fd, POLLOUT, (epoll_data_t){ .ptr = handshake }))
		return false;
	handshake->deadline = advance_uptime(handshaker) + opts->handshake_timeout_sec * SEC;
	nvl_list_append(&handshaker->handshakes, &handshake->link);
	nvl_conn_set_add(&handshaker->pending, &handshake->entry, address);
	nvl_count(handshaker->count, 1);
	return true;
}

void nvl_handshaker_add(struct nvl_handshaker *handshaker, struct nvl_tcp_port *port, int fd)
{
	const struct nvl_sock_config *config = &nvl_tcp_of(port->base.port.transport)->sockets->config;
	char address[NVL_HOST_TEXT_SIZE];
	union nvl_endpoint peer = { 0 };

	if (getpeername(fd, &peer.any, &(socklen_t){ sizeof(peer) })) { /* it has been reset already */
		close(fd);
		return;
	}

	struct nvl_tls *tls = nvl_tls_new_server(fd, &config->opts[NVL_SOCK_SSL], find_key, port);
	struct handshake *handshake = tls ? malloc(sizeof(*handshake)) : NULL;

	nvl_endpoint_host(&peer, address);
	if (handshake) {
		*handshake = (struct handshake){ .port = port, .tls = tls, .fd = fd };
		nvl_endpoint_format(&peer, handshake->name);
	}
	pthread_mutex_lock(&handshaker->lock);

	bool added = handshake && add_handshake(handshaker, handshake, address);

	pthread_mutex_unlock(&handshaker->lock);
	if (added)
		return;
	nvl_warn_limited("%s: refused: there is no memory, descriptor or thread for its TLS handshake",
			 address);
	nvl_tls_free(tls);
	free(handshake);
	close(fd);
}

void nvl_handshaker_forget_port(struct nvl_handshaker *handshaker, const struct nvl_tcp_port *port)
{
	pthread_mutex_lock(&handshaker->lock);
	nvl_list_for_each(handshake, &handshaker->handshakes, struct handshake, link)
		if (handshake->port == port)
			drop(handshaker, handshake);
	pthread_mutex_unlock(&handshaker->lock);
}

static bool try_hold(struct nvl_handshaker *handshaker, bool waits_for_begun)
{
	bool may_hold = true;

	pthread_mutex_lock(&handshaker->lock);
	nvl_list_for_each(handshake, &handshaker->handshakes, struct handshake, link)
		may_hold &= !waits_for_begun || !nvl_tls_has_begun(handshake->tls);
	handshaker->is_held = may_hold;
	pthread_mutex_unlock(&handshaker->lock);
	return may_hold;
}

void nvl_handshaker_hold(struct nvl_handshaker *handshaker, uint64_t patience)
{
	if (!nvl_wait_until(try_hold(handshaker, true), patience))
		try_hold(handshaker, false);
}

void nvl_handshaker_release(struct nvl_handshaker *handshaker)
{
	pthread_mutex_lock(&handshaker->lock);
	handshaker->is_held = false;
	pthread_cond_signal(&handshaker->released);
	pthread_mutex_unlock(&handshaker->lock);
}

static void save_handshake(const struct handshake *handshake, struct nvl_writer *writer)
{
	if (nvl_tls_has_begun(handshake->tls)) {
		nvl_handover_note_closed(nvl_tcp_ops.name, handshake->name, NULL, NULL,
					 "it did not finish its TLS handshake in time");
		return;
	}
	nvl_save_object(writer, NULL);
	nvl_save_fd(writer, "socket", handshake->fd);
	nvl_tcp_save_port(&handshake->port->base.port, writer);
	nvl_save_end(writer);
}

void nvl_handshaker_save(struct nvl_handshaker *handshaker, struct nvl_writer *writer)
{
	pthread_mutex_lock(&handshaker->lock);
	nvl_list_for_each(handshake, &handshaker->handshakes, struct handshake, link)
		save_handshake(handshake, writer);
	pthread_mutex_unlock(&handshaker->lock);
}
