#include "sock/group.h"

#include "util/log.h"

#include <stdlib.h>
#include <unistd.h>

/* A reactor with many NIC queues polls only this many in a turn, in rotation, so that turns stay short. */
#define QUEUES_PER_TURN 4U
/* The kernel may spin only within this time after the last input, so that an idle reactor can go to sleep. */
#define SPIN_WINDOW (500 * USEC)

const char *const nvl_polling_names[] = { "off", "epoll", "socket", "sysctl", "unavailable" };

struct nvl_nic_queue {
	struct nvl_list link, sockets;
	uint32_t napi_id;
};

static bool set_option(int fd, int name, int value)
{
	return !setsockopt(fd, SOL_SOCKET, name, &value, sizeof(value));
}

/* Before Linux 6.4, setting SO_BUSY_POLL needs privilege. Without that, a socket still inherits the value of
 * net.core.busy_read. */
static enum nvl_polling enable_on_socket(int fd, const struct nvl_sock_opts *opts, bool *tuned)
{
	int inherited = 0;

	*tuned = !opts->prefer_busy_poll || set_option(fd, SO_PREFER_BUSY_POLL, 1);
	*tuned &= !opts->busy_poll_budget || set_option(fd, SO_BUSY_POLL_BUDGET, opts->busy_poll_budget);
	if (set_option(fd, SO_BUSY_POLL, (int)opts->busy_poll_usecs))
		return NVL_POLLING_SOCKET;
	getsockopt(fd, SOL_SOCKET, SO_BUSY_POLL, &inherited, &(socklen_t){ sizeof(inherited) });
	return inherited ? NVL_POLLING_SYSCTL : NVL_POLLING_UNAVAILABLE;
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

void nvl_busy_poll_init(struct nvl_sock_group *group)
{
	const struct nvl_sock_opts *opts = group->opts;
	bool tuned = true;

	nvl_list_init(&group->busy.queues);
	if (!opts->busy_poll_usecs || (opts->enable_placement_id != NVL_PLACE_BY_NAPI &&
				       opts->enable_placement_id != NVL_PLACE_BY_MARK))
		return;

	int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	enum nvl_polling by_socket = enable_on_socket(probe, opts, &tuned),
			 by_spinning =
				 group->impl->enable_spin ? group->impl->enable_spin(group) : NVL_POLLING_OFF;

	close(probe);
	group->busy.mode = by_spinning ? by_spinning : by_socket;
	announce(group, tuned);
}

void nvl_busy_poll_untrack(struct nvl_sock *sock)
{
	struct nvl_nic_queue *queue = sock->nic_queue;

	if (!queue)
		return;
	nvl_list_remove(&sock->queue_link);
	sock->nic_queue = NULL;
	if (!nvl_list_empty(&queue->sockets))
		return;
	nvl_list_remove(&queue->link);
	free(queue);
	sock->group->busy.queue_count--;
}

static struct nvl_nic_queue *find_or_add_queue(struct nvl_busy_poll *busy, uint32_t napi_id)
{
	nvl_list_for_each(known, &busy->queues, struct nvl_nic_queue, link)
		if (known->napi_id == napi_id)
			return known;

	struct nvl_nic_queue *queue = malloc(sizeof(*queue));

	if (!queue)
		return NULL;
	queue->napi_id = napi_id;
	nvl_list_init(&queue->sockets);
	nvl_list_append(&busy->queues, &queue->link);
	busy->queue_count++;
	return queue;
}

void nvl_busy_poll_track(struct nvl_sock *sock)
{
	struct nvl_busy_poll *busy = &sock->group->busy;
	/* Poll no queue for a socket whose new ID placement has not accepted yet, because that queue may
	 * belong to another reactor. */
	uint32_t napi_id = sock->id == sock->place.id ? sock->id : 0;

	if (!busy->mode || busy->mode == NVL_POLLING_UNAVAILABLE ||
	    (sock->nic_queue && sock->nic_queue->napi_id == napi_id))
		return;
	nvl_busy_poll_untrack(sock);
	sock->nic_queue = napi_id ? find_or_add_queue(busy, napi_id) : NULL;
	if (!sock->nic_queue)
		return;
	nvl_list_append(&sock->nic_queue->sockets, &sock->queue_link);
	enable_on_socket(sock->fd, sock->group->opts, &(bool){ false });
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
		/* recv clears a pending error on the socket, so the error must be reported here. */
		if (recv(sock->fd, &(char){ 0 }, 1, MSG_PEEK | MSG_DONTWAIT) < 0 && errno != EAGAIN &&
		    errno != EINTR)
			nvl_sock_end(sock, errno);
	}
}

/* The kernel's spin watches only this group's sockets and only one NIC queue. So it is allowed only when the
 * reactor has nothing else to wait for. */
static bool may_spin(const struct nvl_sock_group *group)
{
	const struct nvl_reactor *reactor = group->reactor;

	if (group->busy.mode != NVL_POLLING_EPOLL || group->busy.queue_count != 1)
		return false;
	if (reactor->now >= group->busy.last_input + SPIN_WINDOW)
		return false;
	if (reactor->disk_ios || !nvl_list_empty(&reactor->pollers) || !nvl_list_empty(&reactor->tasks))
		return false;
	return reactor->sources.next == reactor->sources.prev; /* this group is the only source */
}

bool nvl_busy_poll_turn(struct nvl_sock_group *group)
{
	pass_over_queues(&group->busy);

	bool input = group->impl->poll(group, may_spin(group));

	if (input)
		group->busy.last_input = group->reactor->now;
	return input;
}
