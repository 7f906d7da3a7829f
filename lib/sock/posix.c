/* Sockets on epoll, recv and sendmsg: posix, and ssl, which adds TLS. */
#include "sock/group.h"

#include <sys/epoll.h>
#include <unistd.h>

#define EVENTS_PER_TURN 64

struct posix_group {
	struct nvl_sock_group base;
	int epoll_fd;
	uint8_t wire[]; /* only for ssl */
};

static struct posix_group *posix_of(struct nvl_sock_group *group)
{
	return nvl_container_of(group, struct posix_group, base);
}

static int posix_create(struct nvl_sock_group *base)
{
	struct posix_group *group = posix_of(base);

	base->zerocopy.best = NVL_SEND_PINNED;
	group->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	return group->epoll_fd < 0 ? -errno : 0;
}

static void posix_destroy(struct nvl_sock_group *base)
{
	close(posix_of(base)->epoll_fd);
}

static enum nvl_polling posix_enable_spin(struct nvl_sock_group *group)
{
	/* A filter of system calls may lack the newer call. Where it works, a bad descriptor gives EBADF. */
	if (epoll_pwait2(-1, &(struct epoll_event){ 0 }, 1, &(struct timespec){ 0 }, NULL) < 0 &&
	    errno != EBADF)
		return NVL_POLLING_OFF;
	return nvl_epoll_set_busy_poll(posix_of(group)->epoll_fd, group->opts->busy_poll_usecs,
				       group->opts->busy_poll_budget, false)
		       ? NVL_POLLING_EPOLL
		       : NVL_POLLING_OFF;
}

static int set_events(struct nvl_sock *sock, int operation)
{
	struct epoll_event event = { .events = (sock->is_paused ? 0 : EPOLLIN) | EPOLLRDHUP |
					       (sock->blocked ? EPOLLOUT : 0),
				     .data.ptr = sock };

	return epoll_ctl(posix_of(sock->group)->epoll_fd, operation, sock->fd, &event) ? -errno : 0;
}

static int posix_add(struct nvl_sock *sock)
{
	return set_events(sock, EPOLL_CTL_ADD);
}

static void posix_remove(struct nvl_sock *sock)
{
	set_events(sock, EPOLL_CTL_DEL);
}

static void posix_follow_pause(struct nvl_sock *sock)
{
	set_events(sock, EPOLL_CTL_MOD);
}

/* Returns the events that are left to serve. A paused socket is not read, though a report has woken it. */
static uint32_t take_reports(struct nvl_sock *sock, uint32_t events)
{
	if (likely(sock->zerocopy.flight && sock->zerocopy.flight->count))
		nvl_zerocopy_read_error_queue(sock->zerocopy.flight);
	else
		nvl_zerocopy_drop_old_reports(sock);
	return unlikely(sock->is_paused) ? 0 : events;
}

NVL_SPECIALISED void send_once(struct nvl_sock *sock, bool is_tls)
{
	if (unlikely(is_tls ? nvl_sock_write_tls(sock, posix_of(sock->group)->wire) : nvl_sock_write(sock)))
		set_events(sock, EPOLL_CTL_MOD);
}

static void posix_flush(struct nvl_sock_group *group)
{
	nvl_list_drain(sock, &group->to_send, struct nvl_sock, send_link)
		send_once(sock, false);
}

static void ssl_flush(struct nvl_sock_group *group)
{
	nvl_list_drain(sock, &group->to_send, struct nvl_sock, send_link)
		send_once(sock, true);
}

NVL_SPECIALISED bool poll_sockets(struct nvl_sock_group *base, bool spin, bool is_tls)
{
	struct posix_group *group = posix_of(base);
	struct epoll_event events[EVENTS_PER_TURN];
	/* The kernel spins only in a call that may wait. A timeout of 1 ns allows the spin, and has expired
	 * by the time it ends. */
	int count = spin ? epoll_pwait2(group->epoll_fd, events, EVENTS_PER_TURN,
					&(struct timespec){ .tv_nsec = 1 }, NULL)
			 : epoll_wait(group->epoll_fd, events, EVENTS_PER_TURN, 0);

	for (int i = 0; i < count; i++) {
		struct nvl_sock *sock = events[i].data.ptr;

		if (unlikely(events[i].events & (EPOLLRDHUP | EPOLLHUP))) {
			nvl_sock_hung_up(sock);
			continue;
		}
		if (unlikely(events[i].events & EPOLLOUT)) {
			nvl_sock_unblock(sock);
			set_events(sock, EPOLL_CTL_MOD);
		}
		if (unlikely(events[i].events & EPOLLERR))
			events[i].events = take_reports(sock, events[i].events);
		if (is_tls && events[i].events & ~EPOLLOUT)
			nvl_sock_read_tls(sock, group->wire);
		else if (likely(events[i].events & ~EPOLLOUT))
			nvl_sock_read(sock);
		/* Answer now, so that this host works while the next one is served. */
		if (nvl_list_linked(&sock->send_link)) {
			nvl_list_remove(&sock->send_link);
			send_once(sock, is_tls);
		}
	}
	return count > 0;
}

static bool posix_poll(struct nvl_sock_group *group, bool spin)
{
	return poll_sockets(group, spin, false);
}

static bool ssl_poll(struct nvl_sock_group *group, bool spin)
{
	return poll_sockets(group, spin, true);
}

static unsigned posix_watch(struct nvl_sock_group *group, struct pollfd *fds, unsigned room)
{
	if (room)
		fds[0] = (struct pollfd){ .fd = posix_of(group)->epoll_fd, .events = POLLIN };
	return room > 0;
}

const struct nvl_sock_impl nvl_posix_sockets = {
	.group_size = sizeof(struct posix_group),
	.create = posix_create,
	.destroy = posix_destroy,
	.enable_spin = posix_enable_spin,
	.add = posix_add,
	.remove = posix_remove,
	.follow_pause = posix_follow_pause,
	.poll = posix_poll,
	.watch = posix_watch,
	.flush = posix_flush,
	.read_reports = nvl_zerocopy_read_error_queue,
};

const struct nvl_sock_impl nvl_ssl_sockets = {
	.group_size = sizeof(struct posix_group) + NVL_GROUP_WIRE,
	.create = posix_create,
	.destroy = posix_destroy,
	.enable_spin = posix_enable_spin,
	.add = posix_add,
	.remove = posix_remove,
	.follow_pause = posix_follow_pause,
	.poll = ssl_poll,
	.watch = posix_watch,
	.flush = ssl_flush,
};
