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
	bool is_registered[NVL_WINDOWS_MAX];
};

struct pending_send {
	struct nvl_sock *sock;
	struct msghdr message;
	size_t offered;
	ssize_t result;
};

static struct batched_group *batched_of(struct nvl_sock_group *group)
{
	return nvl_container_of(group, struct batched_group, base);
}

static int *epoll_of(struct nvl_sock_group *group)
{
	return &batched_of(group)->epoll_fd;
}

static int create(struct nvl_sock_group *group)
{
	group->zerocopy.best = sim_one_in(3) ? NVL_SEND_PINNED : NVL_SEND_REGISTERED;
	*epoll_of(group) = epoll_create1(0);
	return *epoll_of(group) < 0 ? -errno : 0;
}

static void destroy(struct nvl_sock_group *group)
{
	sim_require(nvl_all_zero(batched_of(group)->is_registered, NVL_WINDOWS_MAX),
		    "a window stays registered");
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
			nvl_zerocopy_read_error_queue(sock->zerocopy.flight);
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

		bool has_output = nvl_sock_gather(sock, &gather);
		struct msghdr message = { .msg_iov = gather.parts,
					  .msg_iovlen = (size_t)(gather.next - gather.parts) };

		if (has_output)
			batch[count++] = (struct pending_send){ sock, message, gather.bytes, 0 };
		if (group->to_send.next == &sock->send_link)
			nvl_list_remove(&sock->send_link);
	}
	return count;
}

static void check_registration(const struct pending_send *send, const struct nvl_window *window)
{
	sim_require(batched_of(window->group)->is_registered[window->slot],
		    "a send names no registered window");
	for (size_t i = 0; i < send->message.msg_iovlen; i++) {
		const struct iovec *part = &send->message.msg_iov[i];

		sim_require((uintptr_t)part->iov_base - (uintptr_t)window->start <=
				    window->size - part->iov_len,
			    "a part of a send lies outside its window");
	}
	sim_note(SIM_REGISTERED_SEND, window->group->reactor->index, send->offered);
}

static void run_send(struct pending_send *send)
{
	struct nvl_held_send *held = send->sock->zerocopy.current;

	if (held && held->window)
		check_registration(send, held->window);

	ssize_t sent = sendmsg(send->sock->fd, &send->message, NVL_SEND_FLAGS | (held ? MSG_ZEROCOPY : 0));

	send->result = sent < 0 ? -errno : sent;
	/* On a ring, a report can come before the send's result has been handled. */
	if (held && sent <= 0)
		nvl_zerocopy_note_report(held, false);
	else if (held && sim_one_in(4))
		nvl_zerocopy_read_error_queue(held->flight);
}

static void flush(struct nvl_sock_group *group)
{
	while (!nvl_list_empty(&group->to_send)) {
		struct pending_send batch[BATCH_MAX], *end = batch + gather_batch(group, batch);

		if (end - batch > 1)
			sim_note(SIM_BATCHED_SEND, group->reactor->index, (uint64_t)(end - batch));
		for (struct pending_send *send = batch; send < end; send++)
			run_send(send);
		for (struct pending_send *send = batch; send < end; send++)
			if (nvl_sock_report_send(send->sock, send->result, send->offered))
				register_as(send->sock, EPOLL_CTL_MOD);
	}
}

/* The handle is a descriptor that the target must close. */
static int pin_window(NVL_UNUSED void *start, NVL_UNUSED size_t size)
{
	return sim_one_in(10) ? -ENOMEM : epoll_create1(0);
}

static int register_window(struct nvl_sock_group *group, unsigned slot, NVL_UNUSED int handle)
{
	batched_of(group)->is_registered[slot] = !sim_one_in(10);
	return batched_of(group)->is_registered[slot] ? 0 : -ENOMEM;
}

static void unregister_window(struct nvl_sock_group *group, unsigned slot)
{
	batched_of(group)->is_registered[slot] = false;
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
	.read_reports = nvl_zerocopy_read_error_queue,
	.pin_window = pin_window,
	.register_window = register_window,
	.unregister_window = unregister_window,
};
