#include "sock/group.h"

#include "util/log.h"

#include <linux/errqueue.h>
#include <stdlib.h>
#include <unistd.h>

#define SENDS_MAX 256U
#define REAP_PERIOD (2 * MSEC)
#define REAP_PERIOD_WHEN_CLOSED (100 * MSEC)

/* A send that the kernel may still read from. The struct is stored in the pool buffer `self`, followed by a
 * copy of the send's headers. */
struct held_send {
	struct nvl_list link;
	struct nvl_buf *self;
	size_t charge;
	uint32_t number, count;
	uint8_t account;
	struct nvl_buf *bufs[];
};

static void move_charges(struct nvl_sock_group *group, struct nvl_zerocopy *zerocopy,
			 void (*change)(struct nvl_budget *, uint8_t, size_t))
{
	nvl_list_for_each(send, &zerocopy->sends, struct held_send, link)
		change(&group->reactor->pool.budget, send->account, send->charge);
}

static void release(struct nvl_sock_group *group, struct nvl_zerocopy *zerocopy, struct held_send *send)
{
	nvl_list_remove(&send->link);
	zerocopy->count--;
	nvl_budget_refund(&group->reactor->pool.budget, send->account, send->charge);
	for (uint32_t i = 0; i < send->count; i++)
		nvl_buf_put(&group->reactor->pool, send->bufs[i]);
	nvl_buf_put(&group->reactor->pool, send->self);
}

static bool read_report(int fd, struct sock_extended_err *report)
{
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(*report) + sizeof(struct sockaddr_in6))];
	} control;
	struct msghdr message = { .msg_control = &control, .msg_controllen = sizeof(control) };

	if (recvmsg(fd, &message, MSG_ERRQUEUE) < 0 || !CMSG_FIRSTHDR(&message))
		return false;
	memcpy(report, CMSG_DATA(&control.header), sizeof(*report));
	return true;
}

void nvl_zerocopy_reap(struct nvl_sock_group *group, struct nvl_zerocopy *zerocopy)
{
	for (struct sock_extended_err report; zerocopy->count && read_report(zerocopy->fd, &report);) {
		if (report.ee_origin != SO_EE_ORIGIN_ZEROCOPY)
			continue;
		if (report.ee_code & SO_EE_CODE_ZEROCOPY_COPIED && !group->opts->zerocopy_force)
			zerocopy->enabled = false;
		nvl_list_for_each(send, &zerocopy->sends, struct held_send, link)
			if (nvl_zerocopy_in_range(send->number, report.ee_info, report.ee_data))
				release(group, zerocopy, send);
	}
}

static void free_closed(struct nvl_zerocopy *closed_socket)
{
	close(closed_socket->fd);
	free(closed_socket);
}

static void reap_all(struct nvl_timer *timer)
{
	struct nvl_sock_group *group = nvl_container_of(timer, struct nvl_sock_group, zerocopy.timer);
	uint64_t period = REAP_PERIOD_WHEN_CLOSED;

	nvl_list_for_each(zerocopy, &group->zerocopy.waiting, struct nvl_zerocopy, link) {
		nvl_zerocopy_reap(group, zerocopy);
		if (zerocopy->count) {
			period = zerocopy->closed ? period : REAP_PERIOD;
			continue;
		}
		nvl_list_remove(&zerocopy->link);
		if (zerocopy->closed)
			free_closed(zerocopy);
	}
	if (!nvl_list_empty(&group->zerocopy.waiting))
		nvl_after(group->reactor, timer, period);
}

static void await_reports(struct nvl_sock_group *group, struct nvl_zerocopy *zerocopy)
{
	nvl_list_append_once(&group->zerocopy.waiting, &zerocopy->link);
	if (!nvl_timer_armed(&group->zerocopy.timer))
		nvl_after(group->reactor, &group->zerocopy.timer, REAP_PERIOD);
}

void nvl_zerocopy_init_group(struct nvl_sock_group *group)
{
	nvl_list_init(&group->zerocopy.waiting);
	group->zerocopy.timer.fire = reap_all;
}

/* The sockets are closed without waiting for their reports. That is safe because the target is stopping, so
 * their buffers will not be written again. */
void nvl_zerocopy_destroy_group(struct nvl_sock_group *group)
{
	nvl_timer_cancel(&group->reactor->timers, &group->zerocopy.timer);
	nvl_list_drain(closed_socket, &group->zerocopy.waiting, struct nvl_zerocopy, link) {
		move_charges(group, closed_socket, nvl_budget_refund);
		free_closed(closed_socket);
	}
}

void nvl_zerocopy_open(struct nvl_sock *sock)
{
	struct nvl_zerocopy *zerocopy = &sock->zerocopy;

	nvl_list_init(&zerocopy->sends);
	zerocopy->fd = sock->fd;
	zerocopy->enabled = sock->kind != NVL_SOCK_SSL &&
			    sock->layer->config.opts[sock->kind].enable_zerocopy_send_server &&
			    !setsockopt(sock->fd, SOL_SOCKET, SO_ZEROCOPY, &(int){ 1 }, sizeof(int));
}

void nvl_zerocopy_attach(struct nvl_sock *sock)
{
	move_charges(sock->group, &sock->zerocopy, nvl_budget_charge);
	if (sock->zerocopy.count)
		await_reports(sock->group, &sock->zerocopy);
}

void nvl_zerocopy_detach(struct nvl_sock *sock)
{
	move_charges(sock->group, &sock->zerocopy, nvl_budget_refund);
	nvl_list_remove(&sock->zerocopy.link);
}

/* After a plain close, the kernel could go on sending from buffers that by then hold another host's data. So
 * the descriptor and the buffers are kept until the kernel has reported every send. */
void nvl_zerocopy_close(struct nvl_sock *sock, struct nvl_sock_group *group)
{
	if (sock->zerocopy.count && group) {
		move_charges(group, &sock->zerocopy, nvl_budget_charge);
		nvl_zerocopy_reap(group, &sock->zerocopy);
	}

	struct nvl_zerocopy *closed_socket =
		sock->zerocopy.count && group ? malloc(sizeof(*closed_socket)) : NULL;

	/* Any buffers that are still held are leaked, because there is no way to learn when the kernel is
	 * done with them. */
	if (!closed_socket) {
		if (group)
			move_charges(group, &sock->zerocopy, nvl_budget_refund);
		close(sock->fd);
		return;
	}
	*closed_socket =
		(struct nvl_zerocopy){ .count = sock->zerocopy.count, .fd = sock->fd, .closed = true };
	nvl_list_take_all(&closed_socket->sends, &sock->zerocopy.sends);
	/* This resets the connection and drops what is unsent, but keeps the descriptor for the reports. */
	if (connect(sock->fd, &(struct sockaddr){ .sa_family = AF_UNSPEC }, sizeof(struct sockaddr)))
		shutdown(sock->fd, SHUT_RDWR);
	await_reports(group, closed_socket);
}

static bool is_worthwhile(const struct nvl_sock *sock, const struct nvl_gather *gather)
{
	uint32_t threshold = sock->group->opts->zerocopy_threshold;

	if (gather->may_change || sock->zerocopy.count >= SENDS_MAX || !gather->largest_part)
		return false;
	/* Pinning pages and reading the report cost more than copying a small transfer does. */
	return threshold ? gather->bytes >= threshold : gather->largest_part >= NVL_LARGE_TRANSFER;
}

int nvl_zerocopy_prepare(struct nvl_sock *sock, struct nvl_gather *gather)
{
	bool skip = sock->zerocopy.skip_next;

	sock->zerocopy.skip_next = false;
	if (skip || !is_worthwhile(sock, gather))
		return 0;

	size_t count = (size_t)(gather->next_buf - gather->bufs),
	       headers = (size_t)(gather->scratch - gather->scratch_start);
	size_t own_size = sizeof(struct held_send) + count * sizeof(struct nvl_buf *) + headers;
	size_t charge = nvl_buf_size_for(own_size);
	struct nvl_pool *pool = &sock->group->reactor->pool;
	uint8_t account = sock->send_queue.account;

	for (size_t i = 0; i < count; i++)
		charge += gather->bufs[i]->size;

	struct nvl_buf *self =
		nvl_budget_is_in_share(&pool->budget, account, charge) ? nvl_buf_get(pool, own_size) : NULL;

	if (!self)
		return 0;

	struct held_send *send = (struct held_send *)self->data;
	uint8_t *copy = memcpy(&send->bufs[count], gather->scratch_start, headers);

	*send = (struct held_send){ .self = self,
				    .number = sock->zerocopy.next_number,
				    .count = (uint32_t)count,
				    .charge = charge,
				    .account = account };
	nvl_budget_charge(&pool->budget, account, charge);
	for (size_t i = 0; i < count; i++)
		send->bufs[i] = nvl_buf_hold(gather->bufs[i]);
	for (struct iovec *part = gather->parts; part < gather->next; part++) {
		size_t offset = (uintptr_t)part->iov_base - (uintptr_t)gather->scratch_start;

		if (offset < headers)
			part->iov_base = copy + offset;
	}
	nvl_list_append(&sock->zerocopy.sends, &send->link);
	sock->zerocopy.count++;
	return MSG_ZEROCOPY;
}

/* The kernel numbers only the sends that accepted some bytes. ENOBUFS means that it can pin no more pages for
 * now, so the next send copies. */
void nvl_zerocopy_report(struct nvl_sock *sock, ssize_t result)
{
	struct nvl_zerocopy *zerocopy = &sock->zerocopy;

	if (result <= 0) {
		release(sock->group, zerocopy,
			nvl_container_of(zerocopy->sends.prev, struct held_send, link));
		zerocopy->skip_next = result == -ENOBUFS;
		return;
	}
	zerocopy->next_number++;
	sock->group->zerocopy.sends++;
	await_reports(sock->group, zerocopy);
}
