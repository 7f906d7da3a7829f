#include "reactor/loop.h"

#include "env/env.h"
#include "util/clock.h"
#include "util/wait.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

/* The loops that this thread has entered and that have not ended. */
static _Thread_local struct nvl_loop *own_loops;

static bool watch(struct nvl_loop *loop, int operation, int fd, uint32_t events)
{
	return !nvl_epoll_change(loop->epoll_fd, operation, fd, events);
}

static bool open_descriptors(struct nvl_loop *loop)
{
	loop->epoll_fd = nvl_epoll_create();
	if (loop->epoll_fd < 0)
		return false;
	loop->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
	if (loop->timer_fd < 0)
		return false;
	loop->wake_fd = fcntl(loop->reactor->mailbox.wake_fd, F_DUPFD_CLOEXEC, 0);
	return loop->wake_fd >= 0 && watch(loop, EPOLL_CTL_ADD, loop->timer_fd, EPOLLIN) &&
	       watch(loop, EPOLL_CTL_ADD, loop->wake_fd, EPOLLIN);
}

int nvl_loop_new(struct nvl_reactor *reactor, struct nvl_loop **out, struct nvl_error *err)
{
	struct nvl_loop *loop = nvl_alloc_lines(sizeof(*loop));

	if (!loop)
		return nvl_fail_no_memory(err);
	loop->reactor = reactor;
	loop->epoll_fd = loop->timer_fd = loop->wake_fd = -1;
	if (!open_descriptors(loop)) {
		int rc = nvl_fail(err, errno, "cannot create the descriptor of reactor %u: %m",
				  reactor->index);

		nvl_loop_delete(loop);
		return rc;
	}
	*out = loop;
	return 0;
}

void nvl_loop_delete(struct nvl_loop *loop)
{
	const int fds[] = { loop->epoll_fd, loop->timer_fd, loop->wake_fd };

	for (size_t i = 0; i < NVL_COUNT(fds); i++)
		if (fds[i] >= 0)
			close(fds[i]);
	free(loop);
}

void nvl_loop_enter(struct nvl_loop *loop)
{
	loop->thread = pthread_self();
	loop->next = own_loops;
	own_loops = loop;
	nvl_store(loop->reactor->tid, gettid());
	eventfd_write(loop->wake_fd, 1);
}

static bool is_among(int fd, const struct pollfd *fds, unsigned count)
{
	for (unsigned i = 0; i < count; i++)
		if (fds[i].fd == fd)
			return true;
	return false;
}

void nvl_loop_unwatch(const struct nvl_reactor *reactor, int fd)
{
	for (struct nvl_loop *loop = own_loops; loop; loop = loop->next)
		if (loop->reactor == reactor && is_among(fd, loop->watched, loop->watched_count))
			watch(loop, EPOLL_CTL_DEL, fd, 0);
}

/* Updates the epoll set to the descriptors that the reactor's sources watch. A descriptor that was listed
 * before may have been closed and its number reused, so each is registered again. Returns false if one cannot
 * be watched. */
static bool follow_sources(struct nvl_loop *loop)
{
	struct pollfd fds[NVL_WATCHED_MAX];
	unsigned count = nvl_watch_sources(loop->reactor, fds, NVL_WATCHED_MAX);
	bool complete = true;

	for (unsigned i = 0; i < loop->watched_count; i++)
		if (!is_among(loop->watched[i].fd, fds, count))
			watch(loop, EPOLL_CTL_DEL, loop->watched[i].fd, 0);
	for (unsigned i = 0; i < count; i++) {
		loop->watched[i] = fds[i];
		complete &= watch(loop, EPOLL_CTL_MOD, fds[i].fd, (uint16_t)fds[i].events) ||
			    watch(loop, EPOLL_CTL_ADD, fds[i].fd, (uint16_t)fds[i].events);
	}
	loop->watched_count = count;
	return complete;
}

static void stay_awake(struct nvl_loop *loop)
{
	if (loop->asleep)
		eventfd_write(loop->wake_fd, 1);
	loop->asleep = false;
}

/* Makes the loop's descriptor unreadable until there may be work. Returns false if there is work already. */
static bool fall_asleep(struct nvl_loop *loop, uint64_t longest)
{
	struct nvl_mailbox *mailbox = &loop->reactor->mailbox;

	if (!follow_sources(loop))
		longest = NVL_MIN(longest, NVL_NAP_MAX);
	longest = nvl_until_timer(loop->reactor, longest);
	if (!longest)
		return false;
	timerfd_settime(loop->timer_fd, 0, &(struct itimerspec){ .it_value = nvl_timespec(longest) }, NULL);
	eventfd_read(loop->wake_fd, &(eventfd_t){ 0 });
	loop->asleep = true;
	if (nvl_mailbox_begin_sleep(mailbox))
		return true;
	nvl_mailbox_end_sleep(mailbox, false);
	return false;
}

static NVL_COLD void end(struct nvl_loop *loop)
{
	struct nvl_reactor *reactor = loop->reactor;
	struct nvl_loop **link = &own_loops;

	while (*link != loop)
		link = &(*link)->next;
	*link = loop->next;
	stay_awake(loop);
	nvl_store(loop->reactor, NULL);
	sem_post(&reactor->adopter_left); /* from here on the reactor may be freed */
}

enum nvl_loop_state nvl_loop_turn(struct nvl_loop *loop)
{
	struct nvl_reactor *reactor = loop->reactor;

	if (!reactor)
		return NVL_LOOP_ENDED;
	if (loop->asleep)
		nvl_mailbox_end_sleep(&reactor->mailbox, false);
	nvl_on_reactor = true;

	enum nvl_progress progress = nvl_reactor_turn(reactor);

	nvl_on_reactor = false;
	if (unlikely(reactor->stopping)) {
		end(loop);
		return NVL_LOOP_ENDED;
	}
	/* Count only this turn as busy, because the time until the next turn belongs to the embedding
	 * program. */
	if (progress == NVL_WORKED)
		nvl_count(reactor->busy_time, nvl_clock_now() - reactor->now);

	uint64_t longest = nvl_pace_after(&reactor->pace, progress, reactor->now);

	if (longest && fall_asleep(loop, longest))
		return NVL_LOOP_IDLE;
	stay_awake(loop);
	return NVL_LOOP_BUSY;
}

struct api_call {
	int (*work)(void *arg);
	void *arg;
	int result, wake_fd;
	bool done;
};

static void *run_api_call(void *arg)
{
	struct api_call *api_call = arg;

	api_call->result = api_call->work(api_call->arg);
	nvl_store(api_call->done, true);
	eventfd_write(api_call->wake_fd, 1);
	return NULL;
}

/* `done` is checked again after the turns, because a turn may have consumed the wake-up that announced it. */
static void turn_until_done(struct api_call *api_call)
{
	while (own_loops && !nvl_load(api_call->done)) {
		struct pollfd fds[NVL_MAX_REACTORS];
		unsigned count = 0;
		bool idle = true;

		for (struct nvl_loop *loop = own_loops, *next; loop; loop = next) {
			next = loop->next;
			fds[count++] = (struct pollfd){ .fd = loop->epoll_fd, .events = POLLIN };
			idle &= nvl_loop_turn(loop) == NVL_LOOP_IDLE;
		}
		if (idle && !nvl_load(api_call->done))
			nvl_wait(fds, count, NVL_FOREVER);
	}
}

int nvl_loops_turn_during(int (*work)(void *arg), void *arg, struct nvl_error *err)
{
	if (!own_loops)
		return work(arg);

	struct api_call api_call = { .work = work, .arg = arg, .wake_fd = own_loops->wake_fd };
	pthread_t thread;
	int rc = nvl_env_start_thread(&thread, "nvl-call", run_api_call, &api_call);

	if (rc)
		return nvl_fail(err, EAGAIN, "cannot start a thread for the call: %s", strerrordesc_np(-rc));
	turn_until_done(&api_call);
	pthread_join(thread, NULL);
	return api_call.result;
}
