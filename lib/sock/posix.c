/* Sockets on epoll, recv and sendmsg. */
#include "sock/group.h"

#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define EVENTS_PER_TURN 64
#define CHUNK_SIZE (256 * KIB)
#define CHUNK_MIN_ROOM (32 * KIB)
/* One small write to a slow disk can keep a whole chunk. Past this many, writes are copied out. */
#define CHUNKS_HELD_MAX 64

/* Linux 6.9; Debian 12's headers lack it. */
struct spin_settings {
	uint32_t usecs;
	uint16_t budget;
	uint8_t prefer, reserved;
};
#define EPOLL_SET_SPIN _IOW(0x8a, 0x01, struct spin_settings) /* EPIOCSPARAMS */

struct posix_group {
	struct nvl_sock_group base;
	int epoll_fd;
	/* All sockets read into one chunk. It is used again from its start when nobody holds a part of it. */
	struct nvl_buf *chunk;
	size_t chunk_used;
};

static struct posix_group *posix_of(struct nvl_sock_group *group)
{
	return nvl_container_of(group, struct posix_group, base);
}

static int posix_create(struct nvl_sock_group *base)
{
	struct posix_group *group = posix_of(base);

	group->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	return group->epoll_fd < 0 ? -errno : 0;
}

static void posix_destroy(struct nvl_sock_group *base)
{
	struct posix_group *group = posix_of(base);

	if (group->chunk)
		nvl_buf_put(&base->reactor->pool, group->chunk);
	close(group->epoll_fd);
}

static enum nvl_polling posix_enable_spin(struct nvl_sock_group *group)
{
	struct spin_settings settings = { group->opts->busy_poll_usecs, group->opts->busy_poll_budget,
					  group->opts->prefer_busy_poll, 0 };

	return ioctl(posix_of(group)->epoll_fd, EPOLL_SET_SPIN, &settings) ? NVL_POLLING_OFF
									   : NVL_POLLING_EPOLL;
}

static int set_events(struct nvl_sock *sock, int operation)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLRDHUP | (sock->blocked ? EPOLLOUT : 0),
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

static bool prepare_chunk(struct posix_group *group)
{
	struct nvl_pool *pool = &group->base.reactor->pool;

	if (likely(group->chunk && group->chunk->holders == 1)) {
		group->chunk_used = 0;
	} else if (!group->chunk || group->chunk_used > CHUNK_SIZE - CHUNK_MIN_ROOM) {
		if (group->chunk)
			nvl_buf_put(pool, group->chunk);
		group->chunk = nvl_buf_get(pool, CHUNK_SIZE);
		group->chunk_used = 0;
	}
	return group->chunk != NULL;
}

/* Returns the bytes read if more may be waiting, and otherwise 0. */
static size_t receive_once(struct posix_group *group, struct nvl_sock *sock)
{
	if (unlikely(!prepare_chunk(group))) {
		nvl_sock_end(sock, ENOMEM);
		return 0;
	}

	size_t room = CHUNK_SIZE - group->chunk_used, direct = sock->direct_len;
	struct iovec parts[] = {
		{ sock->direct, direct },
		{ group->chunk->data + group->chunk_used, sock->read_ahead ? sock->read_ahead : room },
	};
	ssize_t got = direct ? recvmsg(sock->fd, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 2 }, 0)
			     : recv(sock->fd, parts[1].iov_base, parts[1].iov_len, 0);

	if (unlikely(got <= 0)) {
		if (!got || (errno != EAGAIN && errno != EINTR))
			nvl_sock_end(sock, got ? errno : 0);
		return 0;
	}

	size_t landed = NVL_MIN((size_t)got, direct);
	bool may_hold = group->base.reactor->pool.in_use[nvl_buf_class(CHUNK_SIZE)] <= CHUNKS_HELD_MAX;
	struct nvl_received bytes = { landed, parts[1].iov_base, (size_t)got - landed,
				      may_hold ? group->chunk : NULL };
	unsigned holders = group->chunk->holders;

	nvl_sock_deliver(sock, &bytes);
	if (group->chunk->holders > holders)
		group->chunk_used += NVL_ROUND_UP(bytes.len, NVL_CACHE_LINE);
	return bytes.len == parts[1].iov_len ? (size_t)got : 0;
}

static void receive(struct posix_group *group, struct nvl_sock *sock)
{
	for (size_t total = 0, got = 1; got && total < NVL_TURN_RECEIVE_BYTES && !sock->ended; total += got)
		got = receive_once(group, sock);
}

static void send_once(struct nvl_sock_group *group, struct nvl_sock *sock)
{
	struct nvl_gather gather = nvl_group_gather(group);

	sock->handler->gather(sock, &gather);
	if (!gather.bytes)
		return;

	int flags = sock->zerocopy.enabled ? nvl_zerocopy_prepare(sock, &gather) : 0;
	struct msghdr message = { .msg_iov = gather.parts,
				  .msg_iovlen = (size_t)(gather.next - gather.parts) };
	ssize_t sent = message.msg_iovlen == 1
			       ? send(sock->fd, gather.parts->iov_base, gather.bytes, MSG_NOSIGNAL | flags)
			       : sendmsg(sock->fd, &message, MSG_NOSIGNAL | flags);

	if (unlikely(nvl_sock_report_send(sock, sent < 0 ? -errno : sent, gather.bytes, flags)))
		set_events(sock, EPOLL_CTL_MOD);
}

static void posix_flush(struct nvl_sock_group *group)
{
	nvl_list_drain(sock, &group->to_send, struct nvl_sock, send_link)
		send_once(group, sock);
}

static bool posix_poll(struct nvl_sock_group *base, bool spin)
{
	struct posix_group *group = posix_of(base);
	struct epoll_event events[EVENTS_PER_TURN];
	/* The kernel spins only in a call that may wait. This wait is over before the spin is. */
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
			nvl_zerocopy_reap(base, &sock->zerocopy);
		if (likely(events[i].events & ~EPOLLOUT))
			receive(group, sock);
		/* Answer now, so that this host works while the next one is served. */
		if (nvl_list_linked(&sock->send_link)) {
			nvl_list_remove(&sock->send_link);
			send_once(base, sock);
		}
	}
	return count > 0;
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
	.poll = posix_poll,
	.watch = posix_watch,
	.flush = posix_flush,
};
