#include "sock/acceptor.h"

#include "env/env.h"
#include "sock/connect.h"
#include "sock/handover.h"
#include "util/assert.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"

#include <fcntl.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#define BACKLOG 4096
/* Hosts may not use the last descriptors below the process's limit. 64 are kept for RPC clients, and the rest
 * for the state file and for disks. */
#define RESERVED_DESCRIPTORS 96U
/* Making room is tried several times, because another thread may take the freed descriptor first. */
#define TRIES_FOR_ROOM 4
#define PAUSE_STEP (10 * MSEC)
#define PAUSE_AFTER_ERROR (20 * MSEC)
/* TCP keepalive detects a host that has lost power, even if it asked for no NVMe Keep Alive. */
#define PROBE_AFTER_SECONDS 120

static const char *bind_remedy(int error)
{
	switch (error) {
	case EADDRINUSE:
		return "; another program, or a listener on the wildcard address, has that port";
	case EADDRNOTAVAIL:
		return "; no interface of this machine has that address";
	case EACCES:
		return "; ports below 1024 need privilege";
	default:
		return "";
	}
}

/* Accepted sockets inherit all of these options but the priority. */
static int configure(int fd, const struct nvl_listening *listening, const struct nvl_sock_opts *opts,
		     struct nvl_error *err)
{
	char name[NVL_ENDPOINT_TEXT_SIZE];

	nvl_set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	nvl_set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	nvl_set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, PROBE_AFTER_SECONDS);
	if (listening->at.any.sa_family == AF_INET6)
		nvl_set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 1);
	if (!nvl_sock_tune(fd, opts, listening->priority))
		return nvl_fail(err, errno, "cannot set sock_priority %d: %m; above 6 it needs CAP_NET_ADMIN",
				listening->priority);
	nvl_endpoint_format(&listening->at, name);
	if (bind(fd, &listening->at.any, nvl_endpoint_size(&listening->at)) || listen(fd, BACKLOG))
		return nvl_fail(err, errno, "cannot listen on %s: %m%s", name, bind_remedy(errno));
	return 0;
}

/* Takes the lock from another thread. `wanted` makes the acceptor's thread wait, which during a flood of
 * connections would otherwise retake the lock before this thread had woken. */
static void interrupt(struct nvl_acceptor *acceptor)
{
	nvl_assert_may_block();
	nvl_atomic_add(acceptor->wanted, 1);
	pthread_mutex_lock(&acceptor->lock);
	nvl_atomic_add(acceptor->wanted, -1);
}

static void resume(struct nvl_acceptor *acceptor)
{
	pthread_cond_signal(&acceptor->resumed);
	pthread_mutex_unlock(&acceptor->lock);
}

int nvl_acceptor_listen(struct nvl_acceptor *acceptor, struct nvl_listening *listening,
			const struct nvl_sock_opts *opts, struct nvl_error *err)
{
	int inherited = nvl_acceptor_take_inherited(acceptor, &listening->at);
	int fd = inherited >= 0
			 ? inherited
			 : socket(listening->at.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return nvl_fail(err, errno, "cannot create a socket: %m");

	int rc = inherited >= 0 ? 0 : configure(fd, listening, opts, err);

	interrupt(acceptor);
	listening->fd = fd;
	acceptor->last_key++;
	if (!rc &&
	    nvl_ready_add(&acceptor->listeners, fd, POLLIN, (epoll_data_t){ .u32 = acceptor->last_key }))
		rc = nvl_fail(err, errno, "cannot watch a listening socket: %m");
	if (rc) {
		close(fd);
	} else {
		nvl_index_add(&acceptor->listening, &listening->by_key, acceptor->last_key);
		nvl_list_append(&acceptor->all_listening, &listening->link);
	}
	resume(acceptor);
	return rc;
}

void nvl_acceptor_unlisten(struct nvl_acceptor *acceptor, struct nvl_listening *listening)
{
	interrupt(acceptor);
	nvl_index_remove(&acceptor->listening, &listening->by_key);
	nvl_list_remove(&listening->link);
	nvl_ready_remove(&acceptor->listeners, listening->fd);
	close(listening->fd);
	resume(acceptor);
}

static unsigned descriptor_limit(void)
{
	struct rlimit limit;

	return getrlimit(RLIMIT_NOFILE, &limit) ? UINT_MAX : (unsigned)NVL_MIN(limit.rlim_cur, UINT_MAX);
}

unsigned nvl_acceptor_usable_descriptors(void)
{
	unsigned limit = descriptor_limit();

	return limit - NVL_MIN(RESERVED_DESCRIPTORS, limit / 2);
}

/* The kernel gives the lowest free descriptor, so a high one means that few are left. One beyond the limit
 * is a preloaded stack's own. */
static bool is_reserved(int fd)
{
	return (unsigned)fd >= nvl_acceptor_usable_descriptors() && (unsigned)fd < descriptor_limit();
}

/* Moves a connection to a descriptor below the reserved ones, evicting other connections to free one. If that
 * fails, it closes the connection and returns -1. */
static int leave_reserve(struct nvl_listening *listening, int fd, const union nvl_endpoint *peer)
{
	char name[NVL_ENDPOINT_TEXT_SIZE];

	for (int tries = 0; is_reserved(fd); tries++) {
		int lower = tries < TRIES_FOR_ROOM && listening->free_descriptor(listening, peer)
				    ? fcntl(fd, F_DUPFD_CLOEXEC, 0)
				    : -1;

		if (lower < 0)
			nvl_warn_limited("%s: refused: out of file descriptors; raise ulimit -n",
					 nvl_endpoint_format(peer, name));
		close(fd);
		if (lower < 0)
			return -1;
		fd = lower;
	}
	return fd;
}

/* Returns false after an error that would only repeat if accept were called again at once. */
static bool accept_one(struct nvl_listening *listening)
{
	union nvl_endpoint peer = { 0 };
	char name[NVL_ENDPOINT_TEXT_SIZE];
	int fd = accept4(listening->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

	if (fd < 0) {
		int error = errno;

		if (error == EAGAIN || error == ECONNABORTED || error == EINTR)
			return true;
		if ((error == EMFILE || error == ENFILE) && listening->free_descriptor(listening, NULL))
			return true;
		nvl_warn_limited("cannot accept on %s: %s", nvl_endpoint_format(&listening->at, name),
				 strerrordesc_np(error));
		return false;
	}
	/* A connection that was reset in the backlog has no peer address any more. Close it without evicting
	 * another. */
	if (getpeername(fd, &peer.any, &(socklen_t){ sizeof(peer) })) {
		close(fd);
		return true;
	}
	fd = leave_reserve(listening, fd, &peer);
	if (fd < 0)
		return true;
	if (listening->priority)
		nvl_set_option(fd, SOL_SOCKET, SO_PRIORITY, listening->priority);
	listening->accepted(listening, fd);
	return true;
}

static void *run_acceptor(void *arg)
{
	struct nvl_acceptor *acceptor = arg;

	while (nvl_ready_await(&acceptor->listeners, NVL_FOREVER)) {
		epoll_data_t key;

		if (!nvl_ready_take(&acceptor->listeners, &key))
			continue;
		while (nvl_clock_now() < nvl_load(acceptor->paused_until))
			nvl_clock_sleep(PAUSE_STEP);
		pthread_mutex_lock(&acceptor->lock);
		while (acceptor->held || acceptor->is_upgrading || nvl_load(acceptor->wanted))
			pthread_cond_wait(&acceptor->resumed, &acceptor->lock);

		struct nvl_listening *listening =
			nvl_index_find(&acceptor->listening, key.u32, struct nvl_listening, by_key);
		bool healthy = !listening || accept_one(listening);

		pthread_mutex_unlock(&acceptor->lock);
		if (!healthy)
			nvl_clock_sleep(PAUSE_AFTER_ERROR);
	}
	return NULL;
}

void nvl_acceptor_hold(struct nvl_acceptor *acceptor, bool hold)
{
	interrupt(acceptor);
	nvl_store(acceptor->held, hold);
	resume(acceptor);
}

void nvl_acceptor_hold_for_upgrade(struct nvl_acceptor *acceptor, bool hold)
{
	interrupt(acceptor);
	nvl_store(acceptor->is_upgrading, hold);
	resume(acceptor);
}

bool nvl_acceptor_is_holding(const struct nvl_acceptor *acceptor)
{
	return nvl_load(acceptor->held) || nvl_load(acceptor->is_upgrading) ||
	       nvl_clock_now() < nvl_load(acceptor->paused_until);
}

int nvl_acceptor_start(struct nvl_acceptor *acceptor, struct nvl_error *err)
{
	*acceptor = (struct nvl_acceptor){ .lock = PTHREAD_MUTEX_INITIALIZER,
					   .resumed = PTHREAD_COND_INITIALIZER,
					   .paused_until = acceptor->paused_until,
					   .is_upgrading = acceptor->is_upgrading,
					   .inherited = acceptor->inherited };
	nvl_list_init(&acceptor->all_listening);

	int rc = nvl_ready_open(&acceptor->listeners);

	if (!rc) {
		rc = nvl_env_start_thread(&acceptor->thread, "nvl-accept", run_acceptor, acceptor);
		if (rc)
			nvl_ready_close(&acceptor->listeners);
	}
	return rc ? nvl_fail(err, -rc, "cannot start the thread that accepts connections: %m") : 0;
}

void nvl_acceptor_stop(struct nvl_acceptor *acceptor)
{
	nvl_store(acceptor->paused_until, 0);
	nvl_ready_stop(&acceptor->listeners);
	nvl_acceptor_hold(acceptor, false);
	nvl_acceptor_hold_for_upgrade(acceptor, false);
	pthread_join(acceptor->thread, NULL);
	nvl_ready_close(&acceptor->listeners);
}
