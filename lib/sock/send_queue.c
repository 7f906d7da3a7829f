#include "sock/group.h"

#include <linux/tcp.h>
#include <netinet/in.h>

/* A socket with less than this in the kernel may send one more reply beyond its account's share. */
#define NEARLY_EMPTY ((size_t)32 * KIB)
/* Even at the ceiling, a socket with less than this in the kernel may send a reply of this size. So Keep
 * Alive is always answered. The cost of a connection includes both amounts. */
#define ALWAYS_ALLOWED ((size_t)8 * KIB)
/* Pauses that keep measuring all sockets to a few percent of a reactor's time. */
#define PAUSE_FOR_VISIT (1 * USEC)
#define PAUSE_FOR_MEASURING (20 * USEC)
/* A waiting socket is tried again after a fraction of the time for which its peer has taken nothing. */
#define RETRY_FRACTION 4
#define RETRY_MIN (100 * USEC)
#define RETRY_MAX (100 * MSEC)

static struct nvl_budget *budget_of(const struct nvl_sock *sock)
{
	return &sock->group->reactor->send_budget;
}

static void measure(struct nvl_sock *sock)
{
	struct nvl_send_queue *queue = &sock->send_queue;
	size_t held = nvl_sock_unacknowledged(sock, 0) + queue->offered +
		      (sock->tls ? nvl_tls_backlog_size(sock->tls) : 0);

	if (held < queue->charge || queue->was_empty)
		queue->moved_at = sock->group->reactor->now;
	queue->was_empty = !held;
	nvl_budget_refund(budget_of(sock), queue->account, queue->charge);
	nvl_budget_charge(budget_of(sock), queue->account, held);
	queue->charge = held;
}

static void measure_all(struct nvl_sock_layer *layer, struct nvl_reactor *reactor)
{
	for (unsigned kind = 0; kind < NVL_SOCK_KINDS; kind++) {
		struct nvl_sock_group *group = layer->group[reactor->index][kind];

		if (!group || reactor->now < group->measure_at)
			continue;
		group->measure_at = reactor->now;
		nvl_list_for_each(sock, &group->sockets, struct nvl_sock, link) {
			group->measure_at += sock->send_queue.charge ? PAUSE_FOR_MEASURING : PAUSE_FOR_VISIT;
			if (sock->send_queue.charge)
				measure(sock);
		}
	}
}

/* Returns how many bytes the socket may gather before its last reply, or 0 if it must wait. */
static size_t allowance(struct nvl_sock *sock)
{
	const struct nvl_send_queue *queue = &sock->send_queue;
	struct nvl_budget *budget = budget_of(sock);
	size_t next = sock->handler->next_size(sock);

	if (nvl_budget_is_in_share(budget, queue->account, 0))
		return SIZE_MAX;
	if (nvl_budget_can_charge(budget, queue->account, next))
		return NVL_MAX(nvl_load(budget->limit) / NVL_BUDGET_LEAST_SHARE, 1);
	if (queue->charge >= NEARLY_EMPTY)
		return 0;
	if (nvl_budget_is_below_ceiling(budget, queue->account, next))
		return NEARLY_EMPTY;
	return queue->charge < ALWAYS_ALLOWED && next <= ALWAYS_ALLOWED;
}

NVL_COLD bool nvl_send_queue_admit(struct nvl_sock *sock, struct nvl_gather *gather)
{
	struct nvl_send_queue *queue = &sock->send_queue;
	struct nvl_reactor *reactor = sock->group->reactor;

	measure_all(sock->layer, reactor);

	size_t allowed = allowance(sock);

	if (!allowed) {
		measure(sock);
		allowed = allowance(sock);
	}
	if (allowed) {
		gather->budget = NVL_MIN(gather->budget, allowed);
		return true;
	}
	if (queue->charge < NEARLY_EMPTY)
		nvl_budget_note_exhaustion(budget_of(sock), reactor->now);

	uint64_t pause = (reactor->now - NVL_MIN(queue->moved_at, reactor->now)) / RETRY_FRACTION;

	/* A socket that has nothing in the kernel waits for other hosts, which can take seconds. */
	nvl_after(reactor, &queue->retry,
		  queue->charge ? NVL_MIN(NVL_MAX(pause, RETRY_MIN), RETRY_MAX) : RETRY_MAX / 10);
	return false;
}

void nvl_send_queue_refund(struct nvl_sock *sock, size_t bytes)
{
	sock->send_queue.charge -= bytes;
	nvl_budget_refund(budget_of(sock), sock->send_queue.account, bytes);
}

static void retry(struct nvl_timer *timer)
{
	nvl_sock_want_send(nvl_container_of(timer, struct nvl_sock, send_queue.retry));
}

void nvl_send_queue_init(struct nvl_sock *sock)
{
	sock->send_queue = (struct nvl_send_queue){ .was_empty = true, .retry.fire = retry };
}

void nvl_send_queue_attach(struct nvl_sock *sock)
{
	nvl_budget_charge(budget_of(sock), sock->send_queue.account, sock->send_queue.charge);
}

void nvl_send_queue_detach(struct nvl_sock *sock)
{
	nvl_budget_refund(budget_of(sock), sock->send_queue.account, sock->send_queue.charge);
	nvl_timer_cancel(&sock->group->reactor->timers, &sock->send_queue.retry);
}

/* After a plain close the kernel would keep the unread replies for minutes, where no budget counts them. */
void nvl_send_queue_prepare_close(struct nvl_sock *sock)
{
	/* This undoes nvl_sock_guard_held_sends. */
	if (sock->zerocopy.has_old_sends && !nvl_sock_unacknowledged(sock, 1))
		setsockopt(sock->fd, SOL_SOCKET, SO_LINGER, &(struct linger){ 0 }, sizeof(struct linger));
	if (!sock->send_queue.charge || sock->send_queue.outlives_close)
		return;

	struct tcp_info info = { 0 };

	getsockopt(sock->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof(info) });
	if (info.tcpi_notsent_bytes || nvl_sock_unacknowledged(sock, 0) > ALWAYS_ALLOWED)
		setsockopt(sock->fd, SOL_SOCKET, SO_LINGER, &(struct linger){ .l_onoff = 1 },
			   sizeof(struct linger));
}

void nvl_sock_set_account(struct nvl_sock *sock, uint8_t account)
{
	struct nvl_send_queue *queue = &sock->send_queue;

	if (sock->group) {
		nvl_budget_refund(budget_of(sock), queue->account, queue->charge);
		nvl_budget_charge(budget_of(sock), account, queue->charge);
	}
	queue->account = account;
}

uint64_t nvl_sock_unread_since(struct nvl_sock *sock)
{
	if (sock->group && sock->send_queue.charge)
		measure(sock);
	return sock->group && sock->send_queue.charge ? sock->send_queue.moved_at : UINT64_MAX;
}
