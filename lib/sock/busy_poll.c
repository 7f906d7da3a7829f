#include "sock/group.h"

#include "util/log.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* A reactor with many NIC queues polls only this many in a turn, in rotation, so that turns stay short. */
#define QUEUES_PER_TURN 4U
/* The kernel may spin only within this time after the last input, so that an idle reactor can go to sleep. */
#define SPIN_WINDOW (500 * USEC)
/* While its interrupt is off, a queue's packets come only through passes, so each takes as many as an
 * interrupt would. */
#define PREFERRED_BUDGET 64
/* How often the settings of a queue with traffic are read. */
#define REFRESH_PERIOD SEC

/* Linux 6.9; Debian 12's headers lack it. */
struct epoll_settings {
	uint32_t usecs;
	uint16_t budget;
	uint8_t prefer, reserved;
};
#define EPOLL_SET_PARAMS _IOW(0x8a, 0x01, struct epoll_settings) /* EPIOCSPARAMS */

const char *const nvl_polling_names[] = { "off", "epoll", "socket", "sysctl", "unavailable" };

struct nvl_nic_queue {
	struct nvl_list link, sockets;
	uint32_t napi_id;
	enum nvl_queue_polling polling;
	int suspender; /* see open_suspender; or -1 */
	bool is_suspended;
	struct nvl_napi *napi;
	uint64_t refresh_at;
};

bool nvl_epoll_set_busy_poll(int epoll_fd, uint32_t usecs, uint16_t budget, bool prefer)
{
	return !ioctl(epoll_fd, EPOLL_SET_PARAMS, &(struct epoll_settings){ usecs, budget, prefer, 0 });
}

static bool set_option(int fd, int name, int value)
{
	return !setsockopt(fd, SOL_SOCKET, name, &value, sizeof(value));
}

static bool is_automatic(const struct nvl_sock_opts *opts)
{
	return opts->enable_placement_id == NVL_PLACE_AUTOMATIC;
}

static bool asks_to_prefer(const struct nvl_sock_opts *opts)
{
	return opts->prefer_busy_poll || nvl_sock_sets_nic_queues(opts);
}

static void announce(const struct nvl_sock_group *group, bool tuned)
{
	static const char *const how[] = {
		[NVL_POLLING_EPOLL] = "epoll; no sysctl is needed",
		[NVL_POLLING_SOCKET] = "socket options; no sysctl is needed",
		[NVL_POLLING_SYSCTL] = "the sysctl net.core.busy_read",
	};
	unsigned core = group->reactor->core.id;

	if (group->busy.mode == NVL_POLLING_UNAVAILABLE)
		nvl_warn("core %u cannot busy-poll on this kernel; set net.core.busy_read=1 or grant "
			 "CAP_NET_ADMIN, and restart",
			 core);
	else
		nvl_notice("core %u busy-polls its NIC queues through %s", core, how[group->busy.mode]);
	if (!tuned)
		nvl_warn("core %u: busy_poll_budget and prefer_busy_poll have no effect on sockets without "
			 "CAP_NET_ADMIN and Linux 5.11",
			 core);
}

/* Finds out what the kernel allows. Before Linux 6.4, setting SO_BUSY_POLL needs privilege. Without that, a
 * socket still inherits the value of net.core.busy_read. */
static void choose_mode(struct nvl_sock_group *group, int probe)
{
	const struct nvl_sock_opts *opts = group->opts;
	struct nvl_busy_poll *busy = &group->busy;
	bool has_budget =
		!opts->busy_poll_budget || set_option(probe, SO_BUSY_POLL_BUDGET, opts->busy_poll_budget);
	int inherited = 0;

	getsockopt(probe, SOL_SOCKET, SO_BUSY_POLL, &inherited, &(socklen_t){ sizeof(inherited) });
	if (group->impl->enable_spin && !is_automatic(opts))
		busy->mode = group->impl->enable_spin(group);
	if (!busy->mode && set_option(probe, SO_BUSY_POLL, (int)opts->busy_poll_usecs))
		busy->mode = NVL_POLLING_SOCKET;
	if (!busy->mode)
		busy->mode = inherited ? NVL_POLLING_SYSCTL : NVL_POLLING_UNAVAILABLE;
	announce(group, has_budget && (busy->may_prefer || !asks_to_prefer(opts)));
}

/* The automatic mode chooses its way of polling when it first has a queue to poll. */
void nvl_busy_poll_init(struct nvl_sock_group *group)
{
	const struct nvl_sock_opts *opts = group->opts;
	struct nvl_busy_poll *busy = &group->busy;

	nvl_list_init(&busy->queues);
	nvl_list_init(&busy->unpolled_queues);
	busy->is_allowed = nvl_sock_may_poll(opts);
	if (!busy->is_allowed || (is_automatic(opts) && !asks_to_prefer(opts)))
		return;

	int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

	busy->may_prefer = set_option(probe, SO_PREFER_BUSY_POLL, 1);
	choose_mode(group, probe);
	close(probe);
}

static void set_socket_polling(struct nvl_sock *sock, enum nvl_queue_polling polling)
{
	const struct nvl_sock_opts *opts = sock->group->opts;
	bool prefers = polling == NVL_QUEUE_PREFERRED;
	int budget = opts->busy_poll_budget ?: prefers ? PREFERRED_BUDGET : 0;

	if (sock->polling == polling)
		return;
	if (prefers || sock->polling == NVL_QUEUE_PREFERRED)
		set_option(sock->fd, SO_PREFER_BUSY_POLL, prefers);
	if (budget || sock->polling == NVL_QUEUE_PREFERRED)
		set_option(sock->fd, SO_BUSY_POLL_BUDGET, budget);
	set_option(sock->fd, SO_BUSY_POLL, polling ? (int)opts->busy_poll_usecs : 0);
	sock->polling = polling;
}

static bool is_on_queue(const struct nvl_sock *sock)
{
	return nvl_sock_read_napi_id(sock) == sock->nic_queue->napi_id;
}

/* Linux suspends a queue's interrupt only when an epoll descriptor that prefers polling returns an event.
 * This makes a descriptor that always has one, since the reactor's eventfd is always writable. The descriptor
 * takes its NAPI ID from the socket, and keeps that ID after the socket has left it. Unlike the descriptor of
 * the posix sockets, it serves uring too, and never suspends a queue that this reactor does not poll. */
static int open_suspender(const struct nvl_sock *sock)
{
	int fd = epoll_create1(EPOLL_CLOEXEC);

	if (fd < 0)
		return -1;
	if (nvl_epoll_set_busy_poll(fd, 1, 0, true) &&
	    !epoll_ctl(fd, EPOLL_CTL_ADD, sock->fd, &(struct epoll_event){ 0 }) &&
	    !epoll_ctl(fd, EPOLL_CTL_DEL, sock->fd, NULL) && is_on_queue(sock) &&
	    !epoll_ctl(fd, EPOLL_CTL_ADD, sock->group->reactor->mailbox.wake_fd,
		       &(struct epoll_event){ .events = EPOLLOUT }))
		return fd;
	close(fd);
	return -1;
}

static void set_suspended(struct nvl_busy_poll *busy, struct nvl_nic_queue *queue, bool is_suspended)
{
	busy->suspended_count += (unsigned)(is_suspended - queue->is_suspended);
	queue->is_suspended = is_suspended;
}

/* Closing the descriptor also ends a suspension. */
static void close_suspender(struct nvl_busy_poll *busy, struct nvl_nic_queue *queue)
{
	if (queue->suspender >= 0)
		close(queue->suspender);
	queue->suspender = -1;
	set_suspended(busy, queue, false);
}

bool nvl_busy_poll_suspends(const struct nvl_sock *sock)
{
	return sock->nic_queue && sock->nic_queue->suspender >= 0;
}

static void set_queue_polling(struct nvl_busy_poll *busy, struct nvl_nic_queue *queue,
			      enum nvl_queue_polling polling)
{
	if (queue->polling == polling)
		return;
	busy->queue_count += (unsigned)(!queue->polling - !polling);
	queue->polling = polling;
	nvl_list_remove(&queue->link);
	nvl_list_append(polling ? &busy->queues : &busy->unpolled_queues, &queue->link);
	nvl_list_for_each(sock, &queue->sockets, struct nvl_sock, queue_link)
		set_socket_polling(sock, polling);
}

void nvl_busy_poll_untrack(struct nvl_sock *sock)
{
	struct nvl_nic_queue *queue = sock->nic_queue;

	if (!queue)
		return;
	if (!sock->ended)
		set_socket_polling(sock, NVL_QUEUE_UNPOLLED);
	nvl_list_remove(&sock->queue_link);
	sock->nic_queue = NULL;
	if (!nvl_list_empty(&queue->sockets))
		return;
	close_suspender(&sock->group->busy, queue);
	set_queue_polling(&sock->group->busy, queue, NVL_QUEUE_UNPOLLED);
	if (queue->napi)
		nvl_napi_release(queue->napi);
	nvl_list_remove(&queue->link);
	free(queue);
}

static struct nvl_nic_queue *find_queue(struct nvl_list *queues, uint32_t napi_id)
{
	nvl_list_for_each(queue, queues, struct nvl_nic_queue, link)
		if (queue->napi_id == napi_id)
			return queue;
	return NULL;
}

static void join_queue(struct nvl_sock *sock, uint32_t napi_id)
{
	struct nvl_busy_poll *busy = &sock->group->busy;
	struct nvl_nic_queue *queue =
		find_queue(&busy->queues, napi_id) ?: find_queue(&busy->unpolled_queues, napi_id);

	if (!queue) {
		queue = malloc(sizeof(*queue));
		if (!queue)
			return;
		/* The first reading waits for a review, so that brief connections cost none. */
		*queue = (struct nvl_nic_queue){ .napi_id = napi_id,
						 .suspender = -1,
						 .refresh_at =
							 sock->group->reactor->now + NVL_PLACE_PERIOD / 2 };
		nvl_list_init(&queue->sockets);
		nvl_list_append(&busy->unpolled_queues, &queue->link);
	}
	sock->nic_queue = queue;
	nvl_list_append(&queue->sockets, &sock->queue_link);
	set_socket_polling(sock, queue->polling);
}

/* Returns the queue's traits as they were last read. */
static unsigned follow_settings(struct nvl_sock *sock)
{
	struct nvl_nic_queue *queue = sock->nic_queue;
	const struct nvl_sock_group *group = sock->group;
	bool matters = sock->place.busy || sock->outgoing || nvl_sock_sets_nic_queues(group->opts);

	if (matters && group->reactor->now >= queue->refresh_at) {
		queue->refresh_at = group->reactor->now + REFRESH_PERIOD;
		if (queue->napi)
			nvl_napi_refresh(queue->napi);
		else
			queue->napi = nvl_napi_hold(&sock->layer->napis, queue->napi_id, group->opts);
	}
	return queue->napi ? nvl_napi_traits(queue->napi) : 0;
}

/* Unless the options ask for more, the automatic mode polls only a queue whose interrupt it can keep off.
 * Polling any other would save no interrupt, and would move the work of receiving from other cores, or from
 * the queue's own kernel thread, to the reactor. */
static enum nvl_queue_polling choose_polling(struct nvl_sock *sock, unsigned traits)
{
	struct nvl_sock_group *group = sock->group;
	struct nvl_busy_poll *busy = &group->busy;
	bool prefers = asks_to_prefer(group->opts) || traits & NVL_NAPI_SUSPENDS;

	if (is_automatic(group->opts) && !asks_to_prefer(group->opts) && traits != NVL_NAPI_SUSPENDS)
		return NVL_QUEUE_UNPOLLED;
	if (!busy->mode) {
		busy->may_prefer = set_option(sock->fd, SO_PREFER_BUSY_POLL, 1);
		if (busy->may_prefer)
			choose_mode(group, sock->fd);
		else
			busy->mode = NVL_POLLING_UNAVAILABLE;
	}
	if (traits & NVL_NAPI_SUSPENDS && !busy->may_prefer && !busy->has_warned) {
		busy->has_warned = true;
		nvl_warn("core %u cannot keep its NIC queues' interrupts off without CAP_NET_ADMIN",
			 group->reactor->core.id);
	}
	if (busy->mode == NVL_POLLING_UNAVAILABLE)
		return NVL_QUEUE_UNPOLLED;
	return prefers && busy->may_prefer ? NVL_QUEUE_PREFERRED : NVL_QUEUE_POLLED;
}

/* Returns whether the socket's NIC queue belongs to its reactor. It may belong to another while placement has
 * not accepted the socket's new ID. In the automatic mode it belongs to none while it is split, and an
 * outgoing socket gives no claim to it. */
static bool owns_queue(const struct nvl_sock *sock)
{
	return sock->id == sock->place.id && (sock->place.is_grouped || !is_automatic(sock->group->opts));
}

void nvl_busy_poll_track(struct nvl_sock *sock)
{
	struct nvl_busy_poll *busy = &sock->group->busy;
	uint32_t napi_id = busy->is_allowed && owns_queue(sock) ? sock->id : 0;

	if (sock->nic_queue && sock->nic_queue->napi_id != napi_id)
		nvl_busy_poll_untrack(sock);
	if (!sock->nic_queue && napi_id)
		join_queue(sock, napi_id);

	struct nvl_nic_queue *queue = sock->nic_queue;

	if (!queue)
		return;

	unsigned traits = follow_settings(sock);

	set_queue_polling(busy, queue, choose_polling(sock, traits));
	if (queue->polling != NVL_QUEUE_PREFERRED || !(traits & NVL_NAPI_SUSPENDS))
		close_suspender(busy, queue);
	else if (queue->suspender < 0)
		queue->suspender = open_suspender(sock);
}

/* A pass has replaced the long timer of a suspension with the short one, so the suspension is renewed after
 * each pass for as long as there is input. `has_passed` is false if the read may not have reached the queue.
 */
static void renew_or_end_suspension(struct nvl_sock *sock, bool has_passed)
{
	struct nvl_busy_poll *busy = &sock->group->busy;
	struct nvl_nic_queue *queue = sock->nic_queue;

	/* If the socket's packets have moved to another queue, its passes have too. */
	if (!is_on_queue(sock)) {
		close_suspender(busy, queue);
	} else if (busy->had_input) {
		epoll_wait(queue->suspender, &(struct epoll_event){ 0 }, 1, 0);
		set_suspended(busy, queue, true);
	} else if (has_passed) {
		set_suspended(busy, queue, false);
	}
}

static void pass_over_queues(struct nvl_busy_poll *busy)
{
	for (unsigned left = NVL_MIN(busy->queue_count, QUEUES_PER_TURN); left; left--) {
		struct nvl_nic_queue *queue =
			nvl_container_of(nvl_list_pop(&busy->queues), struct nvl_nic_queue, link);
		struct nvl_sock *sock =
			nvl_container_of(nvl_list_pop(&queue->sockets), struct nvl_sock, queue_link);

		nvl_list_append(&busy->queues, &queue->link);
		/* Rotate through the queue's sockets. Reading a socket that has input waiting does not poll
		 * the queue, and an idle socket's ID needs a review too. */
		nvl_list_append(&queue->sockets, &sock->queue_link);
		nvl_list_append_once(&sock->group->active, &sock->active_link);

		int error = recv(sock->fd, &(char){ 0 }, 1, MSG_PEEK | MSG_DONTWAIT) < 0 ? errno : 0;

		if (queue->suspender >= 0 && (busy->had_input || queue->is_suspended))
			renew_or_end_suspension(sock, error == EAGAIN);
		/* recv clears a pending error on the socket, so the error must be reported here. */
		if (error && error != EAGAIN && error != EINTR)
			nvl_sock_end(sock, error);
	}
}

/* The kernel's spin watches only this group's sockets and only one NIC queue. So it is allowed only when the
 * reactor has nothing else to wait for. It would also end by turning the queue's interrupt on. */
static bool may_spin(const struct nvl_sock_group *group)
{
	const struct nvl_reactor *reactor = group->reactor;

	if (group->busy.mode != NVL_POLLING_EPOLL || group->busy.queue_count != 1)
		return false;
	if (nvl_container_of(group->busy.queues.next, struct nvl_nic_queue, link)->polling ==
	    NVL_QUEUE_PREFERRED)
		return false;
	if (reactor->now >= group->busy.last_input + SPIN_WINDOW)
		return false;
	if (reactor->disk_ios || !nvl_list_empty(&reactor->pollers) || !nvl_list_empty(&reactor->tasks))
		return false;
	return reactor->sources.next == reactor->sources.prev; /* this group is the only source */
}

bool nvl_busy_poll_turn(struct nvl_sock_group *group)
{
	struct nvl_busy_poll *busy = &group->busy;

	pass_over_queues(busy);
	busy->had_input = group->impl->poll(group, may_spin(group));
	if (busy->had_input)
		busy->last_input = group->reactor->now;
	/* No packet could wake a reactor that went to sleep with a queue suspended. */
	return busy->had_input || busy->suspended_count;
}
