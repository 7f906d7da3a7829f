/* Sockets that treat their owner as those on io_uring do: input comes in buffers of its own, some of it
 * while the socket leaves its group, and many sockets gather before any of them sends. */
#include "kernel.h"

#include "random.h"
#include "trace.h"

#include <unistd.h>

#define BUFFER_SIZE (32 * KIB)
#define BATCH_MAX 16

struct batched_group {
	struct nvl_sock_group base;
	int epoll_fd;
};

struct pending_send {
	struct nvl_sock *sock;
	struct msghdr message;
	size_t offered;
	ssize_t result;
	int flags;
};

static int *epoll_of(struct nvl_sock_group *group)
{
	return &nvl_container_of(group, struct batched_group, base)->epoll_fd;
}

static int create(struct nvl_sock_group *group)
{
	*epoll_of(group) = epoll_create1(0);
	return *epoll_of(group) < 0 ? -errno : 0;
}

static void destroy(struct nvl_sock_group *group)
{
	close(*epoll_of(group));
}

static int register_as(struct nvl_sock *sock, int operation)
{
	struct epoll_event wanted = { EPOLLIN | EPOLLRDHUP, { .ptr = sock } };

	if (sock->blocked)
		wanted.events |= EPOLLOUT;
	return epoll_ctl(*epoll_of(sock->group), operation, sock->fd, &wanted);
}

static int add(struct nvl_sock *sock)
{
	return register_as(sock, EPOLL_CTL_ADD);
}

static void deliver_buffer(struct nvl_sock *sock)
{
	struct nvl_pool *pool = &sock->group->reactor->pool;
	struct nvl_buf *buf = nvl_buf_get(pool, BUFFER_SIZE);

	if (!buf)
		return;

	ssize_t got = recv(sock->fd, buf->data, BUFFER_SIZE, 0);

	if (got > 0)
		nvl_sock_deliver(sock, &(struct nvl_received){ 0, buf->data, (size_t)got,
							       sim_one_in(4) ? NULL : buf });
	else if (!got || errno != EAGAIN)
		nvl_sock_hung_up(sock);
	nvl_buf_put(pool, buf);
}

static void take_out(struct nvl_sock *sock)
{
	if (!sock->ended)
		deliver_buffer(sock);
	register_as(sock, EPOLL_CTL_DEL);
}

static bool poll_sockets(struct nvl_sock_group *group, NVL_UNUSED bool spin)
{
	struct epoll_event ready[BATCH_MAX];
	int count = epoll_wait(*epoll_of(group), ready, BATCH_MAX, 0);

	for (const struct epoll_event *event = ready; event < ready + count; event++) {
		struct nvl_sock *sock = event->data.ptr;

		if (event->events & EPOLLRDHUP)
			nvl_sock_hung_up(sock);
		if (event->events & EPOLLERR)
			nvl_zerocopy_reap(group, &sock->zerocopy);
		if (event->events & EPOLLOUT) {
			nvl_sock_unblock(sock);
			register_as(sock, EPOLL_CTL_MOD);
		}
		if (sock->ended || !(event->events & EPOLLIN))
			continue;
		if (sock->read_ahead && !sim_one_in(4))
			nvl_sock_read(sock);
		else
			deliver_buffer(sock);
	}
	return count > 0;
}

static unsigned watch(struct nvl_sock_group *group, struct pollfd *fds, NVL_UNUSED unsigned room)
{
	fds->fd = *epoll_of(group);
	return 1;
}

static unsigned gather_batch(struct nvl_sock_group *group, struct pending_send *batch)
{
	struct nvl_gather gather = nvl_group_gather(group);
	unsigned count = 0;

	while (count < BATCH_MAX && !nvl_list_empty(&group->to_send)) {
		struct nvl_sock *sock = nvl_container_of(group->to_send.next, struct nvl_sock, send_link);

		nvl_gather_restart(&gather);

		int flags = nvl_sock_gather(sock, &gather);
		struct msghdr message = { .msg_iov = gather.parts,
					  .msg_iovlen = (size_t)(gather.next - gather.parts) };

		if (flags)
			batch[count++] = (struct pending_send){ sock, message, gather.bytes, 0, flags };
		if (group->to_send.next == &sock->send_link)
			nvl_list_remove(&sock->send_link);
	}
	return count;
}

static void flush(struct nvl_sock_group *group)
{
	while (!nvl_list_empty(&group->to_send)) {
		struct pending_send batch[BATCH_MAX], *end = batch + gather_batch(group, batch);

		if (end - batch > 1)
			sim_note(SIM_BATCHED_SEND, group->reactor->index, (uint64_t)(end - batch));
		for (struct pending_send *send = batch; send < end; send++) {
			ssize_t sent = sendmsg(send->sock->fd, &send->message, send->flags);

			send->result = sent < 0 ? -errno : sent;
		}
		for (struct pending_send *send = batch; send < end; send++)
			if (nvl_sock_report_send(send->sock, send->result, send->offered, send->flags))
				register_as(send->sock, EPOLL_CTL_MOD);
	}
}

const struct nvl_sock_impl sim_batched_sockets = {
	.group_size = sizeof(struct batched_group),
	.create = create,
	.destroy = destroy,
	.add = add,
	.remove = take_out,
	.poll = poll_sockets,
	.watch = watch,
	.flush = flush,
};
