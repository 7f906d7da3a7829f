#include "nvmf_tcp/conn.h"

#include "env/env.h"
#include "util/clock.h"
#include "util/log.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct handshake {
	struct nvl_list link;
	struct nvl_lobby_seat seat;
	struct nvl_tcp_port *port;
	struct nvl_tls *tls;
	int fd;
	uint64_t deadline;
	char name[NVL_ENDPOINT_TEXT_SIZE];
};

void nvl_greeter_init(struct nvl_greeter *greeter)
{
	*greeter = (struct nvl_greeter){ .lock = PTHREAD_MUTEX_INITIALIZER };
	nvl_list_init(&greeter->handshakes);
	nvl_lobby_init(&greeter->lobby);
}

static void take_off(struct nvl_greeter *greeter, struct handshake *handshake)
{
	epoll_ctl(greeter->epoll_fd, EPOLL_CTL_DEL, handshake->fd, NULL);
	nvl_lobby_leave(&greeter->lobby, &handshake->seat);
	nvl_list_remove(&handshake->link);
	greeter->count--;
}

static void drop(struct nvl_greeter *greeter, struct handshake *handshake)
{
	take_off(greeter, handshake);
	nvl_tls_free(handshake->tls);
	close(handshake->fd);
	free(handshake);
}

static void refuse(struct nvl_greeter *greeter, struct handshake *handshake, const char *reason)
{
	const struct nvl_psk_name *peer = nvl_tls_peer(handshake->tls);

	if (peer->hostnqn[0])
		nvl_warn_limited("%s: refused TLS of host '%s' to '%s': %s", handshake->name, peer->hostnqn,
				 peer->subnqn, reason);
	else
		nvl_warn_limited("%s: refused on a listener with secure_channel: %s", handshake->name,
				 reason);
	drop(greeter, handshake);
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

static void step(struct nvl_greeter *greeter, struct handshake *handshake)
{
	struct nvl_error err;
	int awaited = nvl_tls_shake_hands(handshake->tls, &err);

	if (awaited > 0) {
		epoll_ctl(greeter->epoll_fd, EPOLL_CTL_MOD, handshake->fd,
			  &(struct epoll_event){ awaited == POLLIN ? EPOLLIN : EPOLLOUT,
						 { .ptr = handshake } });
	} else if (awaited == -ECONNRESET && !nvl_tls_peer(handshake->tls)->hostnqn[0]) {
		drop(greeter, handshake); /* such as a check that the port is open */
	} else if (awaited) {
		refuse(greeter, handshake, err.message);
	} else {
		take_off(greeter, handshake);
		nvl_tcp_serve(handshake->port, handshake->fd, handshake->tls);
		free(handshake);
	}
}

/* Returns the milliseconds until the next one is late, or -1. */
static int end_late_ones(struct nvl_greeter *greeter)
{
	uint64_t now = nvl_clock_now();

	nvl_list_for_each(handshake, &greeter->handshakes, struct handshake, link) {
		if (now < handshake->deadline)
			return (int)((handshake->deadline - now) / MSEC) + 1;
		refuse(greeter, handshake,
		       "it did not finish its TLS handshake within handshake_timeout_sec");
	}
	return -1;
}

/* An event is fetched under the lock, since other threads end handshakes too. */
static void *greet(void *arg)
{
	struct nvl_greeter *greeter = arg;
	struct pollfd fds[] = { { greeter->epoll_fd, POLLIN }, { greeter->stop_fd, POLLIN } };

	for (int timeout = 0; poll(fds, NVL_COUNT(fds), timeout) <= 0 || !fds[1].revents;) {
		struct epoll_event event;

		pthread_mutex_lock(&greeter->lock);
		if (epoll_wait(greeter->epoll_fd, &event, 1, 0) == 1)
			step(greeter, event.data.ptr);
		timeout = end_late_ones(greeter);
		pthread_mutex_unlock(&greeter->lock);
	}
	return NULL;
}

static void close_descriptors(const struct nvl_greeter *greeter)
{
	if (greeter->epoll_fd >= 0)
		close(greeter->epoll_fd);
	if (greeter->stop_fd >= 0)
		close(greeter->stop_fd);
}

static bool start(struct nvl_greeter *greeter)
{
	greeter->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	greeter->stop_fd = eventfd(0, EFD_CLOEXEC);
	greeter->started = greeter->epoll_fd >= 0 && greeter->stop_fd >= 0 &&
			   !nvl_env_start_thread(&greeter->thread, "nvl-tls", greet, greeter);
	if (!greeter->started)
		close_descriptors(greeter);
	return greeter->started;
}

void nvl_greeter_stop(struct nvl_greeter *greeter)
{
	if (!greeter->started)
		return;
	eventfd_write(greeter->stop_fd, 1);
	pthread_join(greeter->thread, NULL);
	close_descriptors(greeter);
	greeter->started = false;
}

static bool make_room(struct nvl_greeter *greeter, const char *newcomer, const char *shortage)
{
	struct nvl_lobby_seat *seat = nvl_lobby_choose(&greeter->lobby, newcomer);

	if (!seat)
		return false;

	struct handshake *handshake = nvl_container_of(seat, struct handshake, seat);

	nvl_warn_limited("%s: closing to make room: it has not finished its TLS handshake, and %s",
			 handshake->name, shortage);
	drop(greeter, handshake);
	return true;
}

bool nvl_greeter_make_room(struct nvl_greeter *greeter, const union nvl_endpoint *newcomer,
			   const char *shortage)
{
	char address[NVL_HOST_TEXT_SIZE] = "";

	if (newcomer)
		nvl_endpoint_host(newcomer, address);
	pthread_mutex_lock(&greeter->lock);

	bool made = make_room(greeter, address, shortage);

	pthread_mutex_unlock(&greeter->lock);
	return made;
}

/* A new socket is writable. That wakes the thread, which so learns of the deadline. */
static bool enlist(struct nvl_greeter *greeter, struct handshake *handshake, const char *address)
{
	const struct nvl_transport_opts *opts = &handshake->port->base.port.transport->opts;

	if ((!greeter->started && !start(greeter)) ||
	    (greeter->count >= NVL_MIN(NVL_HANDSHAKES_MAX, opts->max_connections) &&
	     !make_room(greeter, address, "too many others have not either")) ||
	    epoll_ctl(greeter->epoll_fd, EPOLL_CTL_ADD, handshake->fd,
		      &(struct epoll_event){ EPOLLOUT, { .ptr = handshake } }))
		return false;
	handshake->deadline = nvl_clock_now() + opts->handshake_timeout_sec * SEC;
	nvl_list_append(&greeter->handshakes, &handshake->link);
	nvl_lobby_enter(&greeter->lobby, &handshake->seat, address);
	greeter->count++;
	return true;
}

void nvl_greeter_add(struct nvl_greeter *greeter, struct nvl_tcp_port *port, int fd)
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
	pthread_mutex_lock(&greeter->lock);

	bool enlisted = handshake && enlist(greeter, handshake, address);

	pthread_mutex_unlock(&greeter->lock);
	if (enlisted)
		return;
	nvl_warn_limited("%s: refused: there is no memory, descriptor or thread for its TLS handshake",
			 address);
	nvl_tls_free(tls);
	free(handshake);
	close(fd);
}

void nvl_greeter_forget_port(struct nvl_greeter *greeter, const struct nvl_tcp_port *port)
{
	pthread_mutex_lock(&greeter->lock);
	nvl_list_for_each(handshake, &greeter->handshakes, struct handshake, link)
		if (handshake->port == port)
			drop(greeter, handshake);
	pthread_mutex_unlock(&greeter->lock);
}
