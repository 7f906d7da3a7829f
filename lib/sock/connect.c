#include "sock/connect.h"

#include "util/assert.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"
#include "util/wait.h"

#include <netinet/tcp.h>
#include <stdlib.h>
#include <unistd.h>

#define CANCEL_CHECK_PERIOD (50 * MSEC)

/* Setting a buffer size turns off the kernel's automatic sizing. So a size that the kernel would reduce to
 * its limit is not set at all. */
static void set_buffer(int fd, int forced, int plain, const char *limit_name, uint32_t size)
{
	char limit[32];

	if (!size)
		return;

	bool was_forced = !nvl_set_option(fd, SOL_SOCKET, forced, (int)size);

	if (was_forced)
		return;

	bool knows_limit = nvl_text_read_file(limit, sizeof(limit), "/proc/sys/net/core/%s", limit_name);

	if (knows_limit && strtoul(limit, NULL, 10) >= size)
		nvl_set_option(fd, SOL_SOCKET, plain, (int)size);
}

bool nvl_sock_tune(int fd, const struct nvl_sock_opts *opts, int priority)
{
	nvl_set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	set_buffer(fd, SO_RCVBUFFORCE, SO_RCVBUF, "rmem_max", opts->recv_buf_size);
	set_buffer(fd, SO_SNDBUFFORCE, SO_SNDBUF, "wmem_max", opts->send_buf_size);
	if (!priority || !nvl_set_option(fd, SOL_SOCKET, SO_PRIORITY, priority))
		return true;
	if (errno == EPERM)
		return false;
	nvl_warn_limited("the socket priority %d has no effect: %m", priority);
	return true;
}

/* VPP tells of a failure only through poll. */
static int outcome_of(const struct pollfd *attempt)
{
	int error = 0;

	getsockopt(attempt->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){ sizeof(error) });
	return error || attempt->revents & POLLOUT ? error : ECONNREFUSED;
}

/* Returns 0 or an errno value. */
static int await_connection(int fd, struct nvl_connecting *how)
{
	uint64_t deadline = nvl_clock_now() + how->timeout;
	struct pollfd attempt = { .fd = fd, .events = POLLOUT };

	for (uint64_t now; (now = nvl_clock_now()) < deadline;) {
		if (nvl_wait_sockets(&attempt, 1, NVL_MIN(deadline - now, CANCEL_CHECK_PERIOD)) > 0)
			return outcome_of(&attempt);
		if (how->is_cancelled && how->is_cancelled(how))
			break;
	}
	return ETIMEDOUT;
}

static int set_up(int fd, struct nvl_connecting *how, const struct nvl_sock_opts *opts, struct nvl_error *err)
{
	char name[NVL_ENDPOINT_TEXT_SIZE];

	if (!nvl_sock_tune(fd, opts, how->priority))
		return nvl_fail(err, errno, "cannot set priority %d: %m; above 6 it needs CAP_NET_ADMIN",
				how->priority);
	if (how->from.any.sa_family && bind(fd, &how->from.any, nvl_endpoint_size(&how->from)))
		return nvl_fail(err, errno, "cannot connect from hostaddr %s: %m",
				nvl_endpoint_format(&how->from, name));

	int error = connect(fd, &how->to.any, nvl_endpoint_size(&how->to)) ? errno : 0;

	if (error == EINPROGRESS)
		error = await_connection(fd, how);
	if (error)
		return nvl_fail(err, error, "cannot connect to %s: %m; is a target listening there?",
				nvl_endpoint_format(&how->to, name));
	return 0;
}

int nvl_sock_connect(struct nvl_connecting *how, const struct nvl_sock_opts *opts, struct nvl_error *err)
{
	int fd = socket(how->to.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	nvl_assert_may_block();
	if (fd < 0)
		return nvl_fail(err, errno, "cannot create a socket: %m");

	int rc = set_up(fd, how, opts, err);

	if (rc)
		close(fd);
	return rc ? rc : fd;
}
