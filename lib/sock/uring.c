/* Sockets on io_uring: multishot receives into provided buffers, and one system call for all sends of a turn.
 *
 * Reaping a completion only records it in the socket's `struct link`; the socket is served later. Sends never
 * wait in the kernel, so their results are known before the turn ends. Blocks borrowed from a RAM disk depend
 * on that.
 *
 * NIC queues are polled by busy_poll.c. The ring's own NAPI polling is not used, because it keeps polling a
 * queue for a minute after its connections have moved, and has no budget. */
#include "reactor/loop.h"
#include "sock/group.h"
#include "sock/provided.h"
#include "sock/uring_zerocopy.h"

#include <stdlib.h>

#define RING_ENTRIES 256U
#define COMPLETIONS 4096U
#define SENDS_PER_CALL 128U
#define NO_BUFFER UINT16_MAX
#define TURNS_UNTIL_ALONE 64U
#define LARGE_GAP_MAX (2 * MSEC)
#define LIGHT_READS_MAX 8U
/* Replies do not wait while more than this is copied in for other connections. */
#define INPUT_PER_FLUSH ((size_t)512 * KIB)

/* The operation is stored in the low bits of a request's user data. The other bits point to its `struct
 * link`, or for SEND_HELD to its `struct nvl_held_send`. */
enum operation {
	RECEIVE,
	AWAIT_INPUT,
	AWAIT_ROOM,
	AWAIT_HANGUP,
	SEND,
	SEND_HELD,
	CANCEL,
	OPERATION_MASK = 7
};
#define BIT(operation) (1U << (operation))

struct link {
	struct nvl_sock *sock;
	struct nvl_list ready_link;
	uint16_t first, last;	     /* its received buffers, oldest first */
	unsigned waiting, cancelled; /* a bit for each operation that waits in the kernel */
	bool has_room, input_ended, is_paused;
	int error;
	uint64_t large_until;
	unsigned light_reads_left; /* see note_heavy_input */
	struct msghdr message;
	size_t offered;
	int send_result;
};

struct uring_group {
	struct nvl_sock_group base;
	struct io_uring ring;
	unsigned sends_out;
	struct nvl_list ready;
	struct link *latest;  /* the socket that was ready most recently */
	unsigned turns_alone; /* turns in a row in which only `latest` was ready */
	struct nvl_provided provided;
};

static struct uring_group *uring_of(struct nvl_sock_group *group)
{
	return nvl_container_of(group, struct uring_group, base);
}

/* A kernel that accepts these flags is Linux 6.0 or later, and has every other feature that is used here.
 * DEFER_TASKRUN is left out, because with it input would not wake a reactor that sleeps outside the ring. */
static int open_ring(struct io_uring *ring)
{
	struct io_uring_params params = { .cq_entries = COMPLETIONS,
					  .flags = IORING_SETUP_CQSIZE | IORING_SETUP_SUBMIT_ALL |
						   IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_COOP_TASKRUN |
						   IORING_SETUP_TASKRUN_FLAG };

	return io_uring_queue_init_params(RING_ENTRIES, ring, &params);
}

static void uring_destroy(struct nvl_sock_group *base)
{
	struct uring_group *group = uring_of(base);

	io_uring_queue_exit(&group->ring);
	nvl_provided_destroy(&group->provided, &base->reactor->pool);
}

static int uring_create(struct nvl_sock_group *base)
{
	struct uring_group *group = uring_of(base);
	int rc = open_ring(&group->ring);

	if (rc)
		return rc;
	base->zerocopy.best = nvl_uring_probe_ways(&group->ring, !base->opts->zerocopy_pin_only, CANCEL);
	nvl_list_init(&group->ready);
	rc = nvl_provided_create(&group->provided, &base->reactor->pool);
	if (!rc)
		rc = io_uring_register_buf_ring(
			&group->ring,
			&(struct io_uring_buf_reg){ .ring_addr = (uintptr_t)group->provided.ring,
						    .ring_entries = NVL_PROVIDED_MAX },
			0);
	if (rc)
		uring_destroy(base);
	return rc;
}

/* A stream of writes is read with plain system calls too. Provided buffers would cut it into pieces, each of
 * which the kernel acknowledges, and they would have left the CPU's cache before they are served. The socket
 * returns to the ring after some small reads in a row. */
static void note_heavy_input(struct link *link)
{
	link->light_reads_left = LIGHT_READS_MAX;
}

static void note_input(struct uring_group *group, struct link *link, const struct io_uring_cqe *cqe)
{
	uint16_t id = (uint16_t)(cqe->flags >> IORING_CQE_BUFFER_SHIFT);

	if (likely(cqe->flags & IORING_CQE_F_BUFFER))
		nvl_provided_note_taken(&group->provided);
	if (likely(cqe->res > 0)) {
		group->provided.slots[id].len = (uint32_t)cqe->res;
		group->provided.slots[id].next = NO_BUFFER;
		*(link->first == NO_BUFFER ? &link->first : &group->provided.slots[link->last].next) = id;
		link->last = id;
		if (unlikely(cqe->res == NVL_PROVIDED_SIZE))
			note_heavy_input(link);
		return;
	}
	if (cqe->flags & IORING_CQE_F_BUFFER)
		nvl_provided_give_back(&group->provided, id);
	if (cqe->res == -ENOBUFS) {
		nvl_provided_note_shortage(&group->provided);
	} else if (cqe->res != -ECANCELED && cqe->res != -EINTR && cqe->res != -EAGAIN) {
		link->input_ended = true;
		link->error = -cqe->res;
	}
}

static void note_wait_result(struct uring_group *group, struct link *link, enum operation operation,
			     const struct io_uring_cqe *cqe)
{
	if (!(cqe->flags & IORING_CQE_F_MORE)) {
		link->waiting &= ~BIT(operation);
		link->cancelled &= ~BIT(operation);
	}
	if (likely(operation == RECEIVE))
		note_input(group, link, cqe);
	else if (cqe->res > 0 && cqe->res & (POLLRDHUP | POLLHUP))
		link->input_ended = true;
	link->has_room |= operation == AWAIT_ROOM;
	nvl_list_append_once(&group->ready, &link->ready_link);
}

static void note_send_result(struct uring_group *group, struct link *link, int result)
{
	link->send_result = result;
	group->sends_out--;
}

/* A send without a copy completes twice: with its result, and when the kernel has finished with its memory.
 */
static void note_held_send(struct uring_group *group, struct nvl_held_send *send,
			   const struct io_uring_cqe *cqe)
{
	if (cqe->flags & IORING_CQE_F_NOTIF) {
		nvl_zerocopy_note_report(send, nvl_uring_reports_copy(cqe));
		return;
	}
	note_send_result(group, send->flight->sock->impl_state, cqe->res);
	if (unlikely(!(cqe->flags & IORING_CQE_F_MORE)))
		nvl_zerocopy_note_report(send, false);
}

static void reap(struct uring_group *group)
{
	struct io_uring_cqe *cqe;
	unsigned head, count = 0;

	io_uring_for_each_cqe(&group->ring, head, cqe) {
		/* NOLINTNEXTLINE(performance-no-int-to-ptr): user data is a tagged pointer */
		void *subject = (void *)(uintptr_t)(cqe->user_data & ~(uint64_t)OPERATION_MASK);
		enum operation operation = cqe->user_data & OPERATION_MASK;

		count++;
		if (operation < SEND)
			note_wait_result(group, subject, operation, cqe);
		else if (operation == SEND)
			note_send_result(group, subject, cqe->res);
		else if (operation == SEND_HELD)
			note_held_send(group, subject, cqe);
	}
	io_uring_cq_advance(&group->ring, count);
}

static void enter(struct uring_group *group)
{
	io_uring_submit_and_get_events(&group->ring);
	reap(group);
}

static struct io_uring_sqe *new_request(struct uring_group *group)
{
	struct io_uring_sqe *sqe;

	while (unlikely(!(sqe = io_uring_get_sqe(&group->ring))))
		enter(group);
	return sqe;
}

static uint64_t tag(const void *subject, enum operation operation)
{
	return (uintptr_t)subject | operation;
}

static void start_waiting(struct uring_group *group, struct link *link, enum operation operation)
{
	static const unsigned events[] = {
		[AWAIT_INPUT] = POLLIN, [AWAIT_ROOM] = POLLOUT, [AWAIT_HANGUP] = POLLRDHUP
	};
	struct io_uring_sqe *sqe = new_request(group);

	if (operation == RECEIVE) {
		io_uring_prep_recv_multishot(sqe, link->sock->fd, NULL, 0, 0);
		sqe->flags = IOSQE_BUFFER_SELECT;
		sqe->buf_group = 0;
	} else {
		io_uring_prep_poll_add(sqe, link->sock->fd, events[operation]);
	}
	sqe->user_data = tag(link, operation);
	link->waiting |= BIT(operation);
}

static void cancel(struct uring_group *group, struct link *link, enum operation operation)
{
	struct io_uring_sqe *sqe = new_request(group);

	io_uring_prep_cancel64(sqe, tag(link, operation), 0);
	sqe->user_data = tag(NULL, CANCEL);
	link->cancelled |= link->waiting & BIT(operation);
}

/* Provided buffers would cost a large payload a second copy, and the kernel fills them without regard to the
 * limit for a turn. So while large payloads are expected, and for a short time afterwards, the socket is read
 * with plain system calls. */
static void note_large_payloads(const struct uring_group *group, struct link *link)
{
	if (unlikely(link->sock->read_ahead))
		link->large_until = group->base.reactor->now + LARGE_GAP_MAX;
}

/* A socket that has long been the only active one in its group is read with plain system calls, because the
 * ring's wake-up would only add latency. */
static struct link *lone_link(const struct uring_group *group)
{
	return group->turns_alone == TURNS_UNTIL_ALONE ? group->latest : NULL;
}

static void note_who_is_ready(struct uring_group *group)
{
	struct link *first = nvl_container_of(group->ready.next, struct link, ready_link);

	if (first == group->latest && group->ready.next == group->ready.prev) {
		group->turns_alone = NVL_MIN(group->turns_alone + 1, TURNS_UNTIL_ALONE);
		return;
	}
	/* Serve the formerly lone socket, which restarts its multishot receive. */
	if (unlikely(lone_link(group)))
		nvl_list_append_once(&group->ready, &group->latest->ready_link);
	group->latest = first;
	group->turns_alone = 0;
}

/* The lone socket may be read directly only when its multishot receive has ended and all its buffers have
 * been delivered. Otherwise bytes could be reordered. */
static struct nvl_sock *lone_socket(const struct uring_group *group)
{
	const struct link *link = lone_link(group);

	if (!link || link->waiting & BIT(RECEIVE) || link->first != NO_BUFFER || link->sock->ended)
		return NULL;
	return link->sock;
}

static bool read_lone_socket(struct uring_group *group)
{
	struct nvl_sock *sock = lone_socket(group);

	if (!sock)
		return false;

	/* Poll for a hang-up first. recv alone would return commands that must be discarded once the host has
	 * closed. */
	struct pollfd state = { .fd = sock->fd, .events = POLLIN | POLLRDHUP };

	if (poll(&state, 1, 0) <= 0)
		return false;
	if (unlikely(state.revents & (POLLRDHUP | POLLHUP))) {
		nvl_sock_hung_up(sock);
		return true;
	}
	note_large_payloads(group, sock->impl_state);
	nvl_sock_read(sock);
	return true;
}

/* Returns whether more may be waiting. */
static bool read_plainly(struct link *link)
{
	size_t before = link->sock->received_bytes;
	bool has_more = nvl_sock_read(link->sock);

	if (link->sock->received_bytes - before >= NVL_PROVIDED_SIZE / 2)
		note_heavy_input(link);
	else if (link->light_reads_left)
		link->light_reads_left--;
	return has_more;
}

static void keep_reading(struct uring_group *group, struct link *link)
{
	note_large_payloads(group, link);

	bool is_large = group->base.reactor->now < link->large_until || link->light_reads_left;
	bool is_alone = link == lone_link(group);

	if (unlikely(is_large || is_alone) && link->waiting & ~link->cancelled & BIT(RECEIVE))
		cancel(group, link, RECEIVE);
	if (link->first != NO_BUFFER) {
		nvl_list_append_once(&group->ready, &link->ready_link);
		return;
	}
	if (likely(link->waiting & (BIT(RECEIVE) | BIT(AWAIT_INPUT)) || is_alone))
		return;

	bool has_more = false;

	if (is_large && link->waiting & BIT(AWAIT_HANGUP))
		has_more = read_plainly(link);
	if (has_more)
		nvl_list_append_once(&group->ready, &link->ready_link);
	else if (!link->sock->ended)
		start_waiting(group, link, is_large ? AWAIT_INPUT : RECEIVE);
}

/* A paused socket seems to have a receive that is being cancelled. That keeps every way of reading away from
 * it, at no cost to the other sockets. */
static void set_paused(struct link *link, bool is_paused)
{
	if (link->is_paused == is_paused)
		return;
	link->is_paused = is_paused;
	link->waiting ^= BIT(RECEIVE);
	link->cancelled ^= BIT(RECEIVE);
}

static int uring_add(struct nvl_sock *sock)
{
	struct link *link = sock->impl_state = malloc(sizeof(*link));

	if (!link)
		return -ENOMEM;
	*link = (struct link){ .sock = sock, .first = NO_BUFFER };
	set_paused(link, sock->is_paused);
	nvl_list_append(&uring_of(sock->group)->ready, &link->ready_link);
	return 0;
}

/* Delivers the socket's oldest received buffer. If a write keeps that buffer, a fresh one replaces it in the
 * ring. */
static void deliver_first(struct uring_group *group, struct link *link)
{
	struct nvl_pool *pool = &group->base.reactor->pool;
	uint16_t id = link->first;
	struct nvl_provided_slot *slot = &group->provided.slots[id];
	struct nvl_buf *fresh = nvl_pool_may_hold_input(pool, NVL_PROVIDED_SIZE, NVL_PROVIDED_MAX)
					? nvl_buf_get(pool, NVL_PROVIDED_SIZE)
					: NULL;

	link->first = slot->next;
	if (likely(!link->sock->ended))
		nvl_sock_deliver(link->sock, &(struct nvl_received){ 0, slot->buf->data, slot->len,
								     fresh ? slot->buf : NULL });
	if (fresh && slot->buf->holders > 1) {
		nvl_buf_put(pool, slot->buf);
		slot->buf = fresh;
	} else if (fresh) {
		nvl_buf_put(pool, fresh);
	}
	nvl_provided_give_back(&group->provided, id);
}

static void serve(struct uring_group *group, struct link *link)
{
	struct nvl_sock *sock = link->sock;

	if (unlikely(link->input_ended) && link->error)
		nvl_sock_end(sock, link->error);
	else if (unlikely(link->input_ended))
		nvl_sock_hung_up(sock);
	if (unlikely(link->has_room)) {
		link->has_room = false;
		nvl_sock_unblock(sock);
	}
	for (unsigned n = 0; link->first != NO_BUFFER && n < NVL_TURN_RECEIVE_BYTES / NVL_PROVIDED_SIZE; n++)
		deliver_first(group, link);
	if (likely(!sock->ended))
		keep_reading(group, link);
	else if (link->first != NO_BUFFER)
		nvl_list_append_once(&group->ready, &link->ready_link);
	if (unlikely(!(link->waiting & BIT(AWAIT_HANGUP))) && !sock->ended) {
		nvl_zerocopy_drop_old_reports(sock); /* they end that wait too */
		start_waiting(group, link, AWAIT_HANGUP);
	}
}

/* Cancels those of the socket's requests that have a bit in `operations`. They end at once, because they only
 * wait for the socket. Input that has already been received is then delivered. */
static void stop_waiting(struct uring_group *group, struct link *link, unsigned operations)
{
	set_paused(link, false);
	while (link->waiting & operations) {
		for (enum operation operation = RECEIVE; operation < SEND; operation++)
			if (link->waiting & operations & BIT(operation))
				cancel(group, link, operation);
		enter(group);
	}
	if (link->input_ended)
		nvl_sock_hung_up(link->sock);
	while (link->first != NO_BUFFER)
		deliver_first(group, link);
}

static void uring_follow_pause(struct nvl_sock *sock)
{
	struct uring_group *group = uring_of(sock->group);
	struct link *link = sock->impl_state;

	if (sock->is_paused)
		stop_waiting(group, link, BIT(RECEIVE) | BIT(AWAIT_INPUT));
	set_paused(link, sock->is_paused);
	nvl_list_append_once(&group->ready, &link->ready_link);
	nvl_defer(group->base.reactor, &group->base.flush); /* as in uring_remove */
}

static void uring_remove(struct nvl_sock *sock)
{
	struct uring_group *group = uring_of(sock->group);
	struct link *link = sock->impl_state;

	stop_waiting(group, link, link->waiting);
	nvl_list_remove(&link->ready_link);
	if (link == group->latest)
		group->latest = NULL;
	free(link);
	nvl_loop_unwatch(group->base.reactor, sock->fd);
	nvl_defer(group->base.reactor,
		  /* Reaping may have made other sockets ready. The deferred task keeps the reactor from
		   * sleeping before it serves them. */
		  &group->base.flush);
}

static bool kernel_has_work(const struct uring_group *group)
{
	return io_uring_sq_ready(&group->ring) ||
	       IO_URING_READ_ONCE(*group->ring.sq.kflags) & (IORING_SQ_TASKRUN | IORING_SQ_CQ_OVERFLOW);
}

static bool uring_poll(struct nvl_sock_group *base, NVL_UNUSED bool spin)
{
	struct uring_group *group = uring_of(base);
	struct nvl_list due;
	size_t input = 0;

	/* The system call for the last turn's sends has usually posted this turn's completions too, so
	 * entering the kernel is often unnecessary. */
	if (kernel_has_work(group))
		enter(group);
	else
		reap(group);
	if (nvl_list_empty(&group->ready))
		return read_lone_socket(group);
	note_who_is_ready(group);
	nvl_list_take_all(&due, &group->ready);
	/* Small commands are answered before any large payload is copied. */
	nvl_list_for_each(link, &due, struct link, ready_link) {
		if (unlikely(link->sock->read_ahead))
			continue;
		nvl_list_remove(&link->ready_link);
		input -= link->sock->received_bytes;
		serve(group, link);
		input += link->sock->received_bytes;
		if (unlikely(input >= INPUT_PER_FLUSH)) {
			input = 0;
			base->impl->flush(base);
		}
	}
	if (unlikely(!nvl_list_empty(&due)))
		base->impl->flush(base);
	nvl_list_drain(link, &due, struct link, ready_link)
		serve(group, link);
	read_lone_socket(group);
	nvl_defer(base->reactor, &base->flush);
	return true;
}

static unsigned uring_watch(struct nvl_sock_group *base, struct pollfd *fds, unsigned room)
{
	const struct uring_group *group = uring_of(base);
	const struct nvl_sock *lone = lone_socket(group);
	unsigned count = 0;

	if (count < room)
		fds[count++] = (struct pollfd){ .fd = group->ring.ring_fd, .events = POLLIN };
	if (count < room && lone)
		fds[count++] = (struct pollfd){ .fd = lone->fd, .events = POLLIN };
	return count;
}

static void queue_send(struct uring_group *group, struct link *link, const struct nvl_gather *gather)
{
	const struct nvl_held_send *held = link->sock->zerocopy.current;
	struct io_uring_sqe *sqe = new_request(group);

	link->offered = gather->bytes;
	link->message = (struct msghdr){ .msg_iov = gather->parts,
					 .msg_iovlen = (size_t)(gather->next - gather->parts) };
	if (held)
		nvl_uring_prep_held_send(sqe, link->sock->fd, &link->message, held);
	else
		io_uring_prep_sendmsg(sqe, link->sock->fd, &link->message, NVL_SEND_FLAGS);
	sqe->user_data = held ? tag(held, SEND_HELD) : tag(link, SEND);
	group->sends_out++;
}

static bool prepare_send(struct uring_group *group, struct link *link, struct nvl_gather *gather)
{
	size_t budget = gather->budget;

	nvl_gather_restart(gather);

	bool has_output = nvl_sock_gather(link->sock, gather);

	gather->budget = budget; /* the send budget may have lowered it for this socket */
	if (has_output)
		queue_send(group, link, gather);
	return has_output;
}

static void after_send(struct uring_group *group, struct link *link, bool blocked)
{
	if (unlikely(blocked))
		start_waiting(group, link, AWAIT_ROOM);
	if (unlikely(link->sock->read_ahead) &&
	    link->waiting & ~link->cancelled & BIT(RECEIVE)) /* it has sent an R2T */
		nvl_list_append_once(&group->ready, &link->ready_link);
}

static void submit_sends(struct uring_group *group, struct link *const *batch, unsigned count)
{
	do
		enter(group);
	while (group->sends_out);
	for (unsigned i = 0; i < count; i++)
		after_send(group, batch[i],
			   nvl_sock_report_send(batch[i]->sock, batch[i]->send_result, batch[i]->offered));
}

/* All of a turn's sends leave in one system call, as far as there is room. Acknowledgements then arrive in
 * bursts too, and interrupt the reactor less often. */
static void send_batch(struct uring_group *group)
{
	struct nvl_gather gather = nvl_group_gather(&group->base);
	struct link *batch[SENDS_PER_CALL];
	unsigned count = 0;

	while (count < SENDS_PER_CALL && !nvl_list_empty(&group->base.to_send) &&
	       gather.next + NVL_SEND_PARTS <= group->base.parts + NVL_GROUP_PARTS &&
	       gather.scratch + NVL_SEND_SCRATCH <= group->base.scratch + NVL_GROUP_SCRATCH) {
		struct nvl_sock *sock =
			nvl_container_of(group->base.to_send.next, struct nvl_sock, send_link);

		batch[count] = sock->impl_state;
		count += prepare_send(group, batch[count], &gather);
		/* The socket stayed on the list while it gathered. Otherwise a reply that was queued
		 * meanwhile would have added it to this batch twice. */
		if (group->base.to_send.next == &sock->send_link)
			nvl_list_remove(&sock->send_link);
	}
	submit_sends(group, batch, count);
}

/* For a single socket that copies, a plain system call is cheaper than the ring. */
static void send_alone(struct uring_group *group, struct link *link)
{
	struct nvl_gather gather = nvl_group_gather(&group->base);
	bool has_output = nvl_sock_gather(link->sock, &gather);

	if (!link->sock->zerocopy.current) {
		after_send(group, link, has_output ? nvl_sock_send_gathered(link->sock, &gather) : false);
		return;
	}
	queue_send(group, link, &gather);
	submit_sends(group, &link, 1);
}

static void uring_flush(struct nvl_sock_group *base)
{
	struct uring_group *group = uring_of(base);

	while (base->to_send.next != base->to_send.prev)
		send_batch(group);
	nvl_list_drain(sock, &base->to_send, struct nvl_sock, send_link)
		send_alone(group, sock->impl_state);
}

static void uring_read_reports(struct nvl_flight *flight)
{
	enter(uring_of(flight->group));
	nvl_defer(flight->group->reactor, &flight->group->flush); /* as in uring_remove */
}

static int uring_register_window(struct nvl_sock_group *group, unsigned slot, int handle)
{
	return nvl_uring_register_window(&uring_of(group)->ring, slot, group->windows.end, handle);
}

static void uring_unregister_window(struct nvl_sock_group *group, unsigned slot)
{
	nvl_uring_unregister_window(&uring_of(group)->ring, slot);
}

const struct nvl_sock_impl nvl_uring_sockets = {
	.group_size = sizeof(struct uring_group),
	.create = uring_create,
	.destroy = uring_destroy,
	.add = uring_add,
	.remove = uring_remove,
	.follow_pause = uring_follow_pause,
	.poll = uring_poll,
	.watch = uring_watch,
	.flush = uring_flush,
	.read_reports = uring_read_reports,
	.pin_window = nvl_uring_pin_window,
	.register_window = uring_register_window,
	.unregister_window = uring_unregister_window,
};
