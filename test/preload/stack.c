/* For LD_PRELOAD: stands for a TCP stack in user space, with the limits that VPP's has. The kernel carries
 * the bytes, but the program gets numbers that the kernel does not know. So every call that is not replaced
 * here fails, as do raw system calls and io_uring. A call that would misbehave on VPP ends the program.
 *
 * FIRST_SOCKET in the environment sets the lowest of those numbers. */
#include <dlfcn.h>
#include <errno.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#define POLLED_MAX 2048
#define NEXT(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

static int first_socket = 1 << 30;

__attribute__((constructor)) static void read_environment(void)
{
	const char *text = getenv("FIRST_SOCKET");

	if (text)
		first_socket = (int)strtol(text, NULL, 10);
}

static bool is_ours(int fd)
{
	return fd >= first_socket;
}

static int behind(int fd)
{
	return is_ours(fd) ? fd - first_socket : fd;
}

static int fail(int error)
{
	errno = error;
	return -1;
}

__attribute__((noreturn)) static void misuse(const char *what)
{
	fprintf(stderr, "the preloaded stack was misused: %s\n", what);
	abort();
}

static int adopt(int fd)
{
	if (fd < 0)
		return fd;
	NEXT(setsockopt)(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int));
	NEXT(setsockopt)(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	/* Small, so that sends are often partial. */
	NEXT(setsockopt)(fd, SOL_SOCKET, SO_SNDBUF, &(int){ 65536 }, sizeof(int));
	return first_socket + fd;
}

int socket(int domain, int type, int protocol)
{
	int fd = NEXT(socket)(domain, type, protocol);

	return domain == AF_INET || domain == AF_INET6 ? adopt(fd) : fd;
}

int accept4(int fd, __SOCKADDR_ARG address, socklen_t *len, int flags)
{
	int accepted = NEXT(accept4)(behind(fd), address, len, flags);

	return is_ours(fd) ? adopt(accepted) : accepted;
}

int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t len)
{
	return NEXT(bind)(behind(fd), address, len);
}

int listen(int fd, int backlog)
{
	return NEXT(listen)(behind(fd), backlog);
}

int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t len)
{
	return NEXT(connect)(behind(fd), address, len);
}

int getsockname(int fd, __SOCKADDR_ARG address, socklen_t *len)
{
	return NEXT(getsockname)(behind(fd), address, len);
}

int getpeername(int fd, __SOCKADDR_ARG address, socklen_t *len)
{
	return NEXT(getpeername)(behind(fd), address, len);
}

int shutdown(int fd, int how)
{
	return NEXT(shutdown)(behind(fd), how);
}

int close(int fd)
{
	return NEXT(close)(behind(fd));
}

int setsockopt(int fd, int level, int name, const void *value, socklen_t len)
{
	return is_ours(fd) ? fail(EOPNOTSUPP) : NEXT(setsockopt)(fd, level, name, value, len);
}

int getsockopt(int fd, int level, int name, void *value, socklen_t *len)
{
	return is_ours(fd) ? fail(EOPNOTSUPP) : NEXT(getsockopt)(fd, level, name, value, len);
}

int ioctl(int fd, unsigned long request, ...)
{
	va_list arguments;

	va_start(arguments, request);

	void *argument = va_arg(arguments, void *);
	const socklen_t *size = is_ours(fd) && request == SIOCOUTQ ? va_arg(arguments, socklen_t *) : NULL;

	va_end(arguments);
	if (is_ours(fd) && request != SIOCOUTQ)
		return fail(EOPNOTSUPP);
	if (is_ours(fd) && (!size || *size != sizeof(int)))
		misuse("SIOCOUTQ without the size of its result");
	return NEXT(ioctl)(behind(fd), request, argument);
}

ssize_t send(int fd, const void *data, size_t len, int flags)
{
	return NEXT(send)(behind(fd), data, len, flags);
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	return NEXT(sendmsg)(behind(fd), message, flags);
}

ssize_t recv(int fd, void *data, size_t len, int flags)
{
	if (is_ours(fd) && flags && !(flags & MSG_PEEK))
		misuse("recv with flags");
	return NEXT(recv)(behind(fd), data, len, flags);
}

/* What _FORTIFY_SOURCE makes of recv. */
ssize_t checked_recv(int fd, void *data, size_t len, size_t room, int flags) __asm__("__recv_chk");
ssize_t checked_recv(int fd, void *data, size_t len, size_t room, int flags)
{
	return recv(fd, data, len < room ? len : room, flags);
}

/* It gives 0 when there is no input, as it does at the end. */
ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
	if (is_ours(fd) && flags)
		misuse("recvmsg with flags");

	ssize_t got = NEXT(recvmsg)(behind(fd), message, flags);

	return is_ours(fd) && got < 0 && errno == EAGAIN ? 0 : got;
}

/* An error hides all else, and a peer that has closed is not reported. */
static short as_reported(int fd, short events)
{
	int unread = 1; /* a listener does not tell */

	if (events & (POLLERR | POLLNVAL))
		return POLLERR;
	if (events & POLLIN)
		NEXT(ioctl)(fd, FIONREAD, &unread);
	return (short)(events & (unread ? POLLIN | POLLOUT : POLLOUT));
}

int poll(struct pollfd *fds, nfds_t count, int timeout)
{
	struct pollfd real[POLLED_MAX];
	int ready = 0;

	/* Only a nap as short as the log's at the exit does no harm. */
	if (timeout < 0 || timeout > 1 || count > POLLED_MAX)
		misuse("poll with a timeout, which would spin");
	for (nfds_t i = 0; i < count; i++)
		real[i] = (struct pollfd){ behind(fds[i].fd), fds[i].events, 0 };
	if (NEXT(poll)(real, count, timeout) < 0)
		return -1;
	for (nfds_t i = 0; i < count; i++) {
		fds[i].revents = real[i].revents;
		if (is_ours(fds[i].fd))
			fds[i].revents = as_reported(real[i].fd, real[i].revents);
		ready += fds[i].revents != 0;
	}
	return ready;
}

int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask)
{
	(void)fds, (void)count, (void)timeout, (void)mask;
	misuse("ppoll, which is missing");
}

int epoll_create1(int flags)
{
	(void)flags;
	misuse("epoll, whose events would reach the wrong thread");
}

/* It spins, as VPP's does. DPDK gets here, since it makes its instance with epoll_create. */
int epoll_wait(int epoll_fd, struct epoll_event *events, int room, int timeout)
{
	int count;

	do
		count = NEXT(epoll_wait)(epoll_fd, events, room, 0);
	while (!count && timeout);
	return count;
}
