#include "wire.h"

#include "sock/group.h"

#include <linux/sockios.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define WIRES_MAX 64
#define FIRST_EPOLL_FD (FAKE_FD_BASE + WIRES_MAX)
#define FIRST_PEER_PORT 50000

static struct wire wires[WIRES_MAX];
static int wire_count, epoll_count;

/* A NULL `data` stands for zeros. */
void bytes_append(struct bytes *bytes, const void *data, size_t len)
{
	if (!len)
		return;
	if (bytes->len + len > bytes->size) {
		bytes->size = 2 * (bytes->len + len);
		bytes->data = realloc(bytes->data, bytes->size);
	}
	if (data)
		memcpy(bytes->data + bytes->len, data, len);
	else
		memset(bytes->data + bytes->len, 0, len);
	bytes->len += len;
}

void bytes_drop(struct bytes *bytes, size_t len)
{
	bytes->len -= len;
	if (len)
		memmove(bytes->data, bytes->data + len, bytes->len);
}

struct wire *wire_create(void)
{
	if (wire_count == WIRES_MAX)
		return NULL;

	struct wire *wire = &wires[wire_count];

	/* The memory of an earlier input is used again. */
	wire->to_target.len = wire->from_target.len = 0;
	*wire = (struct wire){ .fd = FAKE_FD_BASE + wire_count++,
			       .to_target = wire->to_target,
			       .from_target = wire->from_target,
			       .room = WIRE_UNLIMITED };
	return wire;
}

void wires_hang_up(void)
{
	for (int i = 0; i < wire_count; i++)
		wires[i].hung_up = true;
}

void wires_destroy(void)
{
	for (int i = 0; i < wire_count; i++)
		REQUIRE(wires[i].closed, "connection %d was never closed", i);
	wire_count = epoll_count = 0;
}

static struct wire *wire_of(int fd)
{
	REQUIRE(fd >= FAKE_FD_BASE && fd < FAKE_FD_BASE + wire_count && !wires[fd - FAKE_FD_BASE].closed,
		"descriptor %#x is not an open connection", fd);
	return &wires[fd - FAKE_FD_BASE];
}

static ssize_t refuse(int error)
{
	errno = error;
	return -1;
}

REPLACE(recvmsg);
ssize_t fake_recvmsg(int fd, struct msghdr *message, NVL_UNUSED int flags)
{
	struct wire *wire = wire_of(fd);
	size_t got = 0;

	if (!wire->to_target.len)
		return wire->hung_up ? 0 : refuse(EAGAIN);
	for (size_t i = 0; i < message->msg_iovlen; i++) {
		size_t len = NVL_MIN(message->msg_iov[i].iov_len, wire->to_target.len - got);

		memcpy(message->msg_iov[i].iov_base, wire->to_target.data + got, len);
		got += len;
	}
	bytes_drop(&wire->to_target, got);
	return (ssize_t)got;
}

REPLACE(recv);
ssize_t fake_recv(int fd, void *to, size_t len, int flags)
{
	return fake_recvmsg(fd, &(struct msghdr){ .msg_iov = &(struct iovec){ to, len }, .msg_iovlen = 1 },
			    flags);
}

REPLACE(sendmsg);
ssize_t fake_sendmsg(int fd, const struct msghdr *message, int flags)
{
	struct wire *wire = wire_of(fd);
	size_t sent = 0;

	REQUIRE(flags & MSG_NOSIGNAL, "a send could raise SIGPIPE");
	if (wire->shut_down)
		return refuse(EPIPE);
	if (!wire->room)
		return refuse(EAGAIN);
	for (size_t i = 0; i < message->msg_iovlen; i++) {
		size_t len = NVL_MIN(message->msg_iov[i].iov_len, wire->room - sent);

		bytes_append(&wire->from_target, message->msg_iov[i].iov_base, len);
		sent += len;
	}
	if (wire->room != WIRE_UNLIMITED)
		wire->room -= sent;
	return (ssize_t)sent;
}

REPLACE(send);
ssize_t fake_send(int fd, const void *data, size_t len, int flags)
{
	return fake_sendmsg(
		fd, &(struct msghdr){ .msg_iov = &(struct iovec){ (void *)data, len }, .msg_iovlen = 1 },
		flags);
}

REPLACE(nvl_sock_deliver);
KEEP_REAL(nvl_sock_deliver);
void fake_nvl_sock_deliver(struct nvl_sock *sock, const struct nvl_received *bytes)
{
	if (!wire_of(sock->fd)->transient || !bytes->len) {
		real_nvl_sock_deliver(sock, bytes);
		return;
	}

	struct nvl_received copy = { .direct_bytes = bytes->direct_bytes,
				     .data = memcpy(malloc(bytes->len), bytes->data, bytes->len),
				     .len = bytes->len };

	real_nvl_sock_deliver(sock, &copy);
	free(copy.data);
}

REPLACE(shutdown);
int fake_shutdown(int fd, NVL_UNUSED int how)
{
	wire_of(fd)->shut_down = true;
	return 0;
}

/* A host that reads slowly has not acknowledged everything. */
REPLACE(ioctl);
int fake_ioctl(int fd, unsigned long request, ...)
{
	va_list args;

	if (request != SIOCOUTQ)
		return (int)refuse(ENOTTY);
	va_start(args, request);
	*va_arg(args, int *) = wire_of(fd)->room != WIRE_UNLIMITED;
	va_end(args);
	return 0;
}

REPLACE(close);
KEEP_REAL(close);
int fake_close(int fd)
{
	if (fd < FAKE_FD_BASE)
		return real_close(fd);
	if (fd < FIRST_EPOLL_FD)
		wire_of(fd)->closed = true;
	return 0;
}

static int name_end(struct sockaddr *name, int port)
{
	*(struct sockaddr_in *)name = (struct sockaddr_in){ .sin_family = AF_INET,
							    .sin_port = htons((uint16_t)port),
							    .sin_addr = { htonl(INADDR_LOOPBACK) } };
	return 0;
}

REPLACE(getsockname);
int fake_getsockname(NVL_UNUSED int fd, struct sockaddr *name, NVL_UNUSED socklen_t *len)
{
	return name_end(name, 4420);
}

REPLACE(getpeername);
int fake_getpeername(int fd, struct sockaddr *name, NVL_UNUSED socklen_t *len)
{
	return name_end(name, FIRST_PEER_PORT + fd - FAKE_FD_BASE);
}

REPLACE(getsockopt);
int fake_getsockopt(int fd, int level, int name, void *value, NVL_UNUSED socklen_t *len)
{
	if (level != SOL_SOCKET || name != SO_INCOMING_CPU)
		return (int)refuse(ENOPROTOOPT);
	*(int *)value = wire_of(fd)->cpu;
	return 0;
}

REPLACE(epoll_create1);
int fake_epoll_create1(NVL_UNUSED int flags)
{
	return FIRST_EPOLL_FD + epoll_count++;
}

REPLACE(epoll_ctl);
int fake_epoll_ctl(int epoll_fd, int operation, int fd, struct epoll_event *event)
{
	struct wire *wire = wire_of(fd);

	REQUIRE(wire->epoll_fd == (operation == EPOLL_CTL_ADD ? 0 : epoll_fd),
		"a connection is polled by another reactor");
	wire->epoll_fd = operation == EPOLL_CTL_DEL ? 0 : epoll_fd;
	if (wire->epoll_fd)
		wire->interest = *event;
	return 0;
}

REPLACE(epoll_wait);
int fake_epoll_wait(int epoll_fd, struct epoll_event *events, int room, NVL_UNUSED int timeout)
{
	int count = 0;

	for (const struct wire *wire = wires; wire < wires + wire_count && count < room; wire++) {
		uint32_t ready = (wire->to_target.len ? EPOLLIN : 0) | (wire->room ? EPOLLOUT : 0) |
				 (wire->hung_up ? EPOLLIN | EPOLLRDHUP : 0);

		if (wire->epoll_fd == epoll_fd && ready & wire->interest.events)
			events[count++] =
				(struct epoll_event){ ready & wire->interest.events, wire->interest.data };
	}
	return count;
}
