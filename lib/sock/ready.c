#include "sock/ready.h"

#include "util/clock.h"
#include "util/preload.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define FIRST_ROOM 16U

static bool has_epoll(const struct nvl_ready_set *set)
{
	return set->epoll_fd >= 0;
}

int nvl_ready_open(struct nvl_ready_set *set)
{
	*set = (struct nvl_ready_set){ .epoll_fd = -1,
				       .stop_fd = eventfd(0, EFD_CLOEXEC),
				       .lock = PTHREAD_MUTEX_INITIALIZER };
	if (set->stop_fd < 0)
		return -errno;
	if (nvl_preloaded_stack())
		return 0;
	set->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	if (has_epoll(set))
		return 0;

	int rc = -errno;

	close(set->stop_fd);
	return rc;
}

void nvl_ready_close(struct nvl_ready_set *set)
{
	if (has_epoll(set))
		close(set->epoll_fd);
	close(set->stop_fd);
	free(set->fds);
	free(set->tags);
}

static bool make_room(struct nvl_ready_set *set)
{
	if (set->count < set->room)
		return true;

	unsigned room = NVL_MAX(2 * set->room, FIRST_ROOM);
	struct pollfd *fds = reallocarray(set->fds, room, sizeof(*fds));

	if (!fds)
		return false;
	set->fds = fds;

	epoll_data_t *tags = reallocarray(set->tags, room, sizeof(*tags));

	if (!tags)
		return false;
	set->tags = tags;
	set->room = room;
	return true;
}

static int change(struct nvl_ready_set *set, int operation, int fd, short events, epoll_data_t tag)
{
	unsigned at = 0;
	int rc = 0;

	if (has_epoll(set))
		return epoll_ctl(set->epoll_fd, operation, fd,
				 &(struct epoll_event){ (uint16_t)events, tag });
	pthread_mutex_lock(&set->lock);
	while (at < set->count && set->fds[at].fd != fd)
		at++;
	if (operation == EPOLL_CTL_ADD && make_room(set))
		set->count++;
	if (at == set->count) {
		rc = -1;
	} else if (operation == EPOLL_CTL_DEL) {
		set->count--;
		set->fds[at] = set->fds[set->count];
		set->tags[at] = set->tags[set->count];
	} else {
		set->fds[at] = (struct pollfd){ .fd = fd, .events = events };
		set->tags[at] = tag;
	}
	pthread_mutex_unlock(&set->lock);
	return rc;
}

int nvl_ready_add(struct nvl_ready_set *set, int fd, short events, epoll_data_t tag)
{
	return change(set, EPOLL_CTL_ADD, fd, events, tag);
}

void nvl_ready_modify(struct nvl_ready_set *set, int fd, short events, epoll_data_t tag)
{
	change(set, EPOLL_CTL_MOD, fd, events, tag);
}

void nvl_ready_remove(struct nvl_ready_set *set, int fd)
{
	change(set, EPOLL_CTL_DEL, fd, 0, (epoll_data_t){ 0 });
}

/* With no `tag`, the socket that is ready keeps its turn. */
static bool find_ready(struct nvl_ready_set *set, epoll_data_t *tag)
{
	pthread_mutex_lock(&set->lock);

	bool found = set->count && nvl_poll_now(set->fds, set->count) > 0;

	if (found && tag) {
		do
			set->next = (set->next + 1) % set->count;
		while (!set->fds[set->next].revents);
		*tag = set->tags[set->next];
	}
	pthread_mutex_unlock(&set->lock);
	return found;
}

bool nvl_ready_await(struct nvl_ready_set *set, uint64_t timeout)
{
	struct pollfd fds[] = { { set->stop_fd, POLLIN }, { set->epoll_fd, POLLIN } };

	if (has_epoll(set))
		nvl_wait(fds, NVL_COUNT(fds), timeout);
	else
		(void)nvl_wait_until(nvl_wait(fds, 1, 0) > 0 || find_ready(set, NULL), NVL_MIN(timeout, SEC));
	return !fds[0].revents;
}

void nvl_ready_stop(struct nvl_ready_set *set)
{
	eventfd_write(set->stop_fd, 1);
}

bool nvl_ready_take(struct nvl_ready_set *set, epoll_data_t *tag)
{
	struct epoll_event event;

	if (!has_epoll(set))
		return find_ready(set, tag);
	if (epoll_wait(set->epoll_fd, &event, 1, 0) != 1)
		return false;
	*tag = event.data;
	return true;
}
