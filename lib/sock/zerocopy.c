#include "sock/group.h"

#include "util/clock.h"

#include <stdlib.h>
#include <unistd.h>

#define SENDS_MAX 256U
#define REVIEW_PERIOD (100 * MSEC)

/* Below these sizes, a send's report and its packets' extra fragments cost more than the copy does. */
#define REGISTERED_FROM ((size_t)16 * KIB)
#define PINNED_FROM ((size_t)32 * KIB)
#define MEAN_PART_FROM ((size_t)1 * KIB)

/* The kernel also reports a send as copied if it only joined the packet of an earlier send. */
#define COPIED_IN_A_ROW_MAX 16
/* The reason for copying may pass, as when tcpdump ends or a route changes. */
#define PAUSE_AFTER_COPYING (10 * SEC)

const char *const nvl_send_way_names[] = { "copied", "pinned", "registered", NULL };

static void put_flight(struct nvl_flight *flight)
{
	if (!nvl_atomic_add(flight->references, -1))
		free(flight);
}

static void release(struct nvl_held_send *send)
{
	struct nvl_flight *flight = send->flight;
	struct nvl_reactor *reactor = flight->group->reactor;

	nvl_list_remove(&send->link);
	flight->count--;
	nvl_budget_refund(&reactor->pool.budget, send->account, send->charge);
	nvl_lent_release(nvl_held_send_lent(send), send->lent_count, reactor);
	for (uint32_t i = 0; i < send->buf_count; i++)
		nvl_buf_put(&reactor->pool, send->bufs[i]);
	if (send->window)
		nvl_window_put(send->window, send->headers, send->headers_len);
	nvl_buf_put(&reactor->pool, send->self);
	if (flight->sock && flight->sock->zerocopy.on_release)
		nvl_defer(reactor, flight->sock->zerocopy.on_release);
}

static void learn_from_report(struct nvl_sock *sock, bool was_copied)
{
	struct nvl_zerocopy *zerocopy = &sock->zerocopy;

	if (!was_copied || sock->group->opts->zerocopy_force) {
		zerocopy->is_proven = true;
		zerocopy->copied_in_a_row = 0;
		return;
	}
	if (zerocopy->is_proven && ++zerocopy->copied_in_a_row < COPIED_IN_A_ROW_MAX)
		return;
	zerocopy->is_proven = false;
	zerocopy->paused_until = sock->group->reactor->now + PAUSE_AFTER_COPYING;
	nvl_sock_tell_once(sock->layer, NVL_TOLD_KERNEL_COPIES,
			   "sends are copied on connections where the kernel copies them anyway, as it does "
			   "over loopback");
}

static void release_if_over(struct nvl_held_send *send)
{
	struct nvl_sock *sock = send->flight->sock;

	if (!send->has_result || !send->is_reported)
		return;
	if (sock && sock->group && !send->is_empty)
		learn_from_report(sock, send->was_copied);
	release(send);
}

void nvl_zerocopy_note_report(struct nvl_held_send *send, bool was_copied)
{
	send->is_reported = true;
	send->was_copied = was_copied;
	release_if_over(send);
}

static void end_closed_flight(struct nvl_flight *flight)
{
	close(flight->fd);
	put_flight(flight);
}

/* An open socket's reports wake its reactor. This timer finds those of closed sockets. */
static void review_closed_flights(struct nvl_timer *timer)
{
	struct nvl_sock_group *group = nvl_container_of(timer, struct nvl_sock_group, zerocopy.timer);

	nvl_list_for_each(flight, &group->zerocopy.flights, struct nvl_flight, link) {
		group->impl->read_reports(flight);
		if (flight->count)
			continue;
		nvl_list_remove(&flight->link);
		end_closed_flight(flight);
	}
	if (!nvl_list_empty(&group->zerocopy.flights))
		nvl_after(group->reactor, timer, REVIEW_PERIOD);
}

void nvl_zerocopy_init_group(struct nvl_sock_group *group)
{
	nvl_list_init(&group->zerocopy.flights);
	group->zerocopy.timer.fire = review_closed_flights;
	nvl_windows_init(group);
}

/* The kernel may still send from this memory, so nothing is written to it. Pages that are unmapped later
 * keep their contents for as long as the kernel has them. */
static void abandon(struct nvl_held_send *send)
{
	if (send->window)
		nvl_window_abandon_send(send->window);
	send->window = NULL;
	release(send);
}

void nvl_zerocopy_destroy_group(struct nvl_sock_group *group)
{
	nvl_timer_cancel(&group->reactor->timers, &group->zerocopy.timer);
	nvl_list_drain(flight, &group->zerocopy.flights, struct nvl_flight, link) {
		nvl_list_for_each(send, &flight->sends, struct nvl_held_send, link)
			abandon(send);
		end_closed_flight(flight);
	}
	nvl_windows_destroy(group);
}

void nvl_zerocopy_open(struct nvl_sock *sock)
{
	const struct nvl_sock_opts *opts = &sock->layer->config.opts[sock->kind];
	bool is_on = sock->kind != NVL_SOCK_SSL &&
		     (sock->outgoing ? opts->enable_zerocopy_send_client : opts->enable_zerocopy_send_server);

	if (is_on && setsockopt(sock->fd, SOL_SOCKET, SO_ZEROCOPY, &(int){ 1 }, sizeof(int))) {
		nvl_sock_tell_once(sock->layer, NVL_TOLD_NO_ZEROCOPY,
				   "sends are copied, because the TCP stack refuses SO_ZEROCOPY");
		is_on = false;
	}
	sock->zerocopy = (struct nvl_zerocopy){ .paused_until = is_on ? 0 : UINT64_MAX,
						.is_proven = opts->zerocopy_force };
}

bool nvl_zerocopy_prepare_move(struct nvl_sock *sock, bool wants_to)
{
	const struct nvl_flight *flight = sock->zerocopy.flight;

	sock->zerocopy.is_leaving = wants_to && flight && flight->count;
	return wants_to && !sock->zerocopy.is_leaving;
}

/* After a plain close, the kernel could go on sending for minutes, and MSG_ZEROCOPY's reports would be lost.
 * So the connection is reset, which drops what is unsent, and the descriptor is kept for the reports. */
void nvl_zerocopy_close(struct nvl_sock *sock)
{
	struct nvl_flight *flight = sock->zerocopy.flight;

	if (flight) {
		flight->sock = NULL;
		if (flight->count)
			flight->group->impl->read_reports(flight);
	}
	if (flight && flight->count) {
		struct nvl_sock_group *group = flight->group;

		if (connect(sock->fd, &(struct sockaddr){ .sa_family = AF_UNSPEC }, sizeof(struct sockaddr)))
			shutdown(sock->fd, SHUT_RDWR);
		nvl_atomic_add(flight->references, 1);
		nvl_list_append(&group->zerocopy.flights, &flight->link);
		if (!nvl_timer_armed(&group->zerocopy.timer))
			nvl_after(group->reactor, &group->zerocopy.timer, 1 * MSEC);
	} else {
		close(sock->fd);
	}
	if (flight && !sock->outgoing)
		put_flight(flight);
}

bool nvl_zerocopy_await_reports(struct nvl_zerocopy *zerocopy, uint64_t timeout)
{
	struct nvl_flight *flight = zerocopy->flight;

	if (!flight)
		return true;

	bool is_over = nvl_wait_until(nvl_load(flight->references) == 1, timeout);

	zerocopy->flight = NULL;
	put_flight(flight);
	return is_over;
}

static bool is_worthwhile(const struct nvl_sock_opts *opts, const struct nvl_gather *gather, size_t from)
{
	if (opts->zerocopy_threshold)
		return gather->largest_part && gather->bytes >= opts->zerocopy_threshold;
	return gather->bytes >= from &&
	       gather->bytes >= (size_t)(gather->next - gather->parts) * MEAN_PART_FROM;
}

/* Until the kernel has shown that it does not copy on this connection, one send at a time finds that out. */
static bool may_hold_another(struct nvl_sock *sock)
{
	struct nvl_zerocopy *zerocopy = &sock->zerocopy;
	bool skips = zerocopy->skips_next;

	zerocopy->skips_next = false;
	if (skips || zerocopy->is_leaving)
		return false;
	if (sock->group->zerocopy.best == NVL_SEND_COPIED) {
		zerocopy->paused_until = UINT64_MAX;
		nvl_sock_tell_once(
			sock->layer, NVL_TOLD_NO_ZEROCOPY,
			"sends are copied, because this kernel's io_uring cannot send without a copy; "
			"the posix sockets can");
		return false;
	}
	if (!zerocopy->flight) {
		zerocopy->flight = malloc(sizeof(*zerocopy->flight));
		if (!zerocopy->flight)
			return false;
		*zerocopy->flight = (struct nvl_flight){ .sock = sock, .fd = sock->fd, .references = 1 };
		nvl_list_init(&zerocopy->flight->sends);
	}
	zerocopy->flight->group = sock->group;
	return zerocopy->flight->count < (zerocopy->is_proven ? SENDS_MAX : 1);
}

/* A lent page is charged too, because a write to it makes the disk take memory for a copy. */
static size_t charge_for_data(const struct nvl_gather *gather)
{
	size_t charge = 0;

	for (struct nvl_buf *const *buf = gather->bufs; buf < gather->next_buf; buf++)
		charge += (*buf)->size;
	for (const struct nvl_lent *lent = gather->lent; lent < gather->next_lent; lent++)
		if (lent->region->holds)
			charge += NVL_ROUND_UP((uintptr_t)lent->data % NVL_REGION_PAGE + lent->len,
					       NVL_REGION_PAGE);
	return charge;
}

/* `extra` bytes follow the result's lent entries. Returns NULL if there is no room in the budget. */
static struct nvl_held_send *hold(struct nvl_sock *sock, const struct nvl_gather *gather, size_t extra)
{
	struct nvl_pool *pool = &sock->group->reactor->pool;
	size_t buf_count = (size_t)(gather->next_buf - gather->bufs);
	size_t lent_count = (size_t)(gather->next_lent - gather->lent);
	size_t own_size = sizeof(struct nvl_held_send) + buf_count * sizeof(struct nvl_buf *) +
			  lent_count * sizeof(struct nvl_lent) + extra;
	size_t charge = nvl_buf_size_for(own_size) + charge_for_data(gather);
	uint8_t account = sock->send_queue.account;
	struct nvl_buf *self =
		nvl_budget_is_in_share(&pool->budget, account, charge) ? nvl_buf_get(pool, own_size) : NULL;

	if (!self)
		return NULL;

	struct nvl_held_send *send = (struct nvl_held_send *)self->data;

	*send = (struct nvl_held_send){ .flight = sock->zerocopy.flight,
					.self = self,
					.charge = charge,
					.number = sock->zerocopy.next_number,
					.buf_count = (uint32_t)buf_count,
					.lent_count = (uint32_t)lent_count,
					.account = account };
	nvl_budget_charge(&pool->budget, account, charge);
	for (size_t i = 0; i < buf_count; i++)
		send->bufs[i] = nvl_buf_hold(gather->bufs[i]);
	memcpy(nvl_held_send_lent(send), gather->lent, lent_count * sizeof(struct nvl_lent));
	nvl_lent_hold(nvl_held_send_lent(send), lent_count);
	nvl_list_append(&send->flight->sends, &send->link);
	send->flight->count++;
	return send;
}

/* The scratch space is used again by the next send. */
static void move_headers(struct nvl_gather *gather, uint8_t *to, size_t len)
{
	memcpy(to, gather->scratch_start, len);
	for (struct iovec *part = gather->parts; part < gather->next; part++)
		if (nvl_gather_is_scratch(gather, part))
			part->iov_base = to + ((uint8_t *)part->iov_base - gather->scratch_start);
}

struct nvl_held_send *nvl_zerocopy_prepare(struct nvl_sock *sock, struct nvl_gather *gather)
{
	struct nvl_sock_group *group = sock->group;
	bool may_register = group->zerocopy.best == NVL_SEND_REGISTERED && sock->zerocopy.is_proven;

	if (!is_worthwhile(group->opts, gather, REGISTERED_FROM))
		return NULL;

	bool may_hold = may_hold_another(sock);

	if (!may_hold)
		return NULL;

	size_t headers_len = (size_t)(gather->scratch - gather->scratch_start);
	uint8_t *headers = NULL;
	struct nvl_window *window =
		may_register ? nvl_window_get(group, gather, &headers, headers_len) : NULL;

	/* A send that finds out whether the kernel copies is worth pinning, however small it is. */
	if (!window && sock->zerocopy.is_proven && !is_worthwhile(group->opts, gather, PINNED_FROM))
		return NULL;

	struct nvl_held_send *send = hold(sock, gather, window ? 0 : headers_len);

	if (!send) {
		if (window)
			nvl_window_put(window, headers, headers_len);
		return NULL;
	}
	send->window = window;
	send->headers = window ? headers : (uint8_t *)&nvl_held_send_lent(send)[send->lent_count];
	send->headers_len = headers_len;
	move_headers(gather, send->headers, headers_len);
	return send;
}

static void tell_way(struct nvl_sock *sock, const struct nvl_held_send *send)
{
	const struct nvl_sock_group *group = sock->group;

	if (send->window)
		nvl_sock_tell_once(sock->layer, NVL_TOLD_REGISTERED,
				   "batches are sent without a copy, from registered memory");
	else if (group->zerocopy.best == NVL_SEND_PINNED)
		nvl_sock_tell_once(
			sock->layer, NVL_TOLD_PINNED,
			"large batches are sent without a copy, from pages that are pinned for each "
			"send. Registered memory is faster, and needs the uring sockets on Linux 6.15, "
			"without zerocopy_pin_only");
}

/* The kernel numbers only the sends that accepted some bytes. ENOBUFS and ENOMEM mean that it can pin no more
 * pages for now, so the next send copies. */
void nvl_zerocopy_note_result(struct nvl_sock *sock, ssize_t result)
{
	struct nvl_held_send *send = sock->zerocopy.current;

	sock->zerocopy.current = NULL;
	send->has_result = true;
	send->is_empty = result <= 0;
	if (result > 0) {
		sock->zerocopy.next_number++;
		sock->group->zerocopy.sends++;
		sock->group->zerocopy.bytes[send->window ? NVL_SEND_REGISTERED : NVL_SEND_PINNED] +=
			(size_t)result;
		if (sock->zerocopy.is_proven)
			tell_way(sock, send);
	} else if (result == -ENOBUFS || result == -ENOMEM) {
		sock->zerocopy.skips_next = true;
		nvl_sock_tell_once(sock->layer, NVL_TOLD_CANNOT_PIN,
				   "some sends are copied, because the kernel pins no more pages; raise the "
				   "locked-memory limit (ulimit -l)");
	}
	release_if_over(send);
}
