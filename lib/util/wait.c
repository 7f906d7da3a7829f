#include "util/wait.h"

#include "util/clock.h"
#include "util/preload.h"

#include <sys/syscall.h>
#include <unistd.h>

/* Callers take an early return for a spurious wake-up, and this keeps a deadline from overflowing. */
#define LONGEST_POLLING (3600 * SEC)

int nvl_wait(struct pollfd *fds, unsigned count, uint64_t timeout)
{
	struct timespec time = nvl_timespec(timeout), *limit = timeout == NVL_FOREVER ? NULL : &time;

	if (nvl_preloaded_stack())
		return (int)syscall(SYS_ppoll, fds, count, limit, NULL, 0);
	return ppoll(fds, count, limit, NULL);
}

/* Inlined where the array's size is known, _FORTIFY_SOURCE could turn the call into __poll_chk, which a stack
 * need not replace. */
__attribute__((noinline)) int nvl_poll_now(struct pollfd *fds, unsigned count)
{
	/* VPP leaves some of these as they were. */
	for (unsigned i = 0; i < count; i++)
		fds[i].revents = 0;
	return poll(fds, count, 0);
}

int nvl_wait_sockets(struct pollfd *fds, unsigned count, uint64_t timeout)
{
	int ready;

	if (!nvl_preloaded_stack())
		return nvl_wait(fds, count, timeout);
	(void)nvl_wait_until(ready = nvl_poll_now(fds, count), NVL_MIN(timeout, LONGEST_POLLING));
	return ready;
}

int nvl_epoll_create(void)
{
	return nvl_preloaded_stack() ? (int)syscall(SYS_epoll_create1, EPOLL_CLOEXEC)
				     : epoll_create1(EPOLL_CLOEXEC);
}

int nvl_epoll_change(int epoll_fd, int operation, int fd, uint32_t events)
{
	struct epoll_event event = { .events = events };

	return nvl_preloaded_stack() ? (int)syscall(SYS_epoll_ctl, epoll_fd, operation, fd, &event)
				     : epoll_ctl(epoll_fd, operation, fd, &event);
}
