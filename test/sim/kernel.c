#include "kernel.h"

#include "audit.h"
#include "machine.h"
#include "model.h"
#include "random.h"
#include "trace.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

/* Far above any real descriptor, so that a call that is not simulated fails. */
#define FIRST_SOCKET (1 << 24)
#define FIRST_EPOLL (1 << 25)
#define SOCKETS_MAX 256
#define EPOLLS_MAX (SIM_REACTORS_MAX * (NVL_SOCK_KINDS + 1))

static struct sim_wire *sockets[SOCKETS_MAX];
static struct nvl_list epolls[EPOLLS_MAX]; /* of wires; zeroed while unused */
static unsigned open_descriptors;

ssize_t sim_recv(int fd, void *to, size_t len, int flags) SIM_WRAPS(recv);
ssize_t sim_recvmsg(int fd, struct msghdr *message, int flags) SIM_WRAPS(recvmsg);
ssize_t sim_send(int fd, void *from, size_t len, int flags) SIM_WRAPS(send);
ssize_t sim_sendmsg(int fd, const struct msghdr *message, int flags) SIM_WRAPS(sendmsg);
int sim_shutdown(int fd, int how) SIM_WRAPS(shutdown);
int sim_connect(int fd, const struct sockaddr *address, socklen_t len) SIM_WRAPS(connect);
int sim_close(int fd) SIM_WRAPS(close);
int sim_ioctl(int fd, unsigned long request, int *value) SIM_WRAPS(ioctl);
int sim_getsockopt(int fd, int level, int name, int *value, const socklen_t *len) SIM_WRAPS(getsockopt);
int sim_setsockopt(int fd, int level, int name, const void *value, socklen_t len) SIM_WRAPS(setsockopt);
int sim_getsockname(int fd, struct sockaddr_in *address, const socklen_t *len) SIM_WRAPS(getsockname);
int sim_getpeername(int fd, struct sockaddr_in *address, const socklen_t *len) SIM_WRAPS(getpeername);
int sim_epoll_create1(int flags) SIM_WRAPS(epoll_create1);
int sim_epoll_ctl(int epoll_fd, int operation, int fd, const struct epoll_event *event) SIM_WRAPS(epoll_ctl);
int sim_epoll_wait(int epoll_fd, struct epoll_event *events, int room, int timeout) SIM_WRAPS(epoll_wait);
int libc_close(int fd) __asm__("__real_close");

static int fail_with(int error)
{
	errno = error;
	return -1;
}

static struct sim_wire *wire_of(int fd)
{
	unsigned index = (unsigned)fd - FIRST_SOCKET;

	sim_require(index < SOCKETS_MAX && sockets[index], "descriptor %d is used though it is not open", fd);
	return sockets[index];
}

void sim_open_descriptor(struct sim_wire *wire)
{
	int index = 0;

	while (index < SOCKETS_MAX && sockets[index])
		index++;
	sim_require(index < SOCKETS_MAX, "the target keeps %d connections open", index);
	sockets[index] = wire;
	wire->fd = FIRST_SOCKET + index;
	nvl_list_init(&wire->pinned);
	open_descriptors++;
}

unsigned sim_open_descriptors(void)
{
	return open_descriptors;
}

ssize_t sim_recvmsg(int fd, struct msghdr *message, int flags)
{
	sim_yield();

	struct sim_wire *wire = wire_of(fd);
	struct sim_stream *stream = &wire->to_target;
	size_t total = 0;

	if (flags & MSG_ERRQUEUE)
		return sim_read_report(wire, message) ? 0 : fail_with(EAGAIN);
	if (!sim_stream_readable(stream) && !wire->hung_up)
		return fail_with(EAGAIN);
	if (!sim_stream_readable(stream))
		return sim_one_in(2) ? fail_with(ECONNRESET) : 0;
	for (size_t i = 0; i < message->msg_iovlen; i++) {
		size_t len = NVL_MIN(message->msg_iov[i].iov_len, sim_stream_readable(stream));

		memcpy(message->msg_iov[i].iov_base, sim_stream_next(stream), len);
		stream->taken += len;
		total += len;
	}
	sim_note(message->msg_iovlen > 1 ? SIM_DIRECT_RECEIVE : SIM_RECEIVE, wire->serial, total);
	if (sim_stream_under_way(stream))
		sim_note(SIM_SHORT_READ, wire->serial, total);
	sim_yield();
	return (ssize_t)total;
}

ssize_t sim_recv(int fd, void *to, size_t len, int flags)
{
	return sim_recvmsg(fd, &(struct msghdr){ .msg_iov = &(struct iovec){ to, len }, .msg_iovlen = 1 },
			   flags);
}

static size_t room_to_send(const struct sim_wire *wire)
{
	return wire->window - sim_stream_under_way(&wire->to_host);
}

static void copy_out(struct sim_wire *wire, const struct msghdr *message, size_t len)
{
	uint8_t *to = sim_wire_append(wire, &wire->to_host, len);

	for (size_t i = 0; len && i < message->msg_iovlen; i++) {
		size_t piece = NVL_MIN(message->msg_iov[i].iov_len, len);

		to = mempcpy(to, message->msg_iov[i].iov_base, piece);
		len -= piece;
	}
}

ssize_t sim_sendmsg(int fd, const struct msghdr *message, int flags)
{
	sim_yield();

	struct sim_wire *wire = wire_of(fd);
	size_t offered = 0;

	for (size_t i = 0; i < message->msg_iovlen; i++)
		offered += message->msg_iov[i].iov_len;
	if (wire->hung_up || wire->sends_no_more)
		return fail_with(EPIPE);
	if (flags & MSG_ZEROCOPY && sim_one_in(10)) {
		sim_note(SIM_ZEROCOPY_REFUSED, wire->serial, offered);
		return fail_with(ENOBUFS);
	}

	size_t len = NVL_MIN(offered, room_to_send(wire));

	if (len && sim_one_in(4 * wire->splitting_odds))
		len = sim_skewed(len);
	sim_note(len < offered ? SIM_SHORT_WRITE : SIM_SEND, wire->serial, len);
	if (len || !wire->blocked_since)
		wire->blocked_since = len < offered ? sim_now : 0;
	if (!len)
		return fail_with(EAGAIN);
	copy_out(wire, message, len);
	if (flags & MSG_ZEROCOPY)
		sim_pin(wire, message, len);
	sim_yield();
	return (ssize_t)len;
}

ssize_t sim_send(int fd, void *from, size_t len, int flags)
{
	return sim_sendmsg(fd, &(struct msghdr){ .msg_iov = &(struct iovec){ from, len }, .msg_iovlen = 1 },
			   flags);
}

int sim_shutdown(int fd, NVL_UNUSED int how)
{
	struct sim_wire *wire = wire_of(fd);

	wire->sends_no_more = true;
	sim_wake_by(&wire->actor, sim_now + wire->latency);
	return 0;
}

/* From here on, none of the connection's writes may overtake a new one. */
static void disconnect(struct sim_wire *wire, bool resets)
{
	if (!wire->target_closed)
		sim_observe_close(wire);
	if (resets)
		wire->to_host.end = wire->to_host.arrived;
	wire->target_closed = true;
	sim_shutdown(wire->fd, SHUT_RDWR);
	sim_model_fence(wire->serial);
}

int sim_connect(int fd, const struct sockaddr *address, NVL_UNUSED socklen_t len)
{
	sim_require(address->sa_family == AF_UNSPEC, "the target connects to something");
	sim_note(SIM_ZEROCOPY_OUTLIVES_SOCKET, wire_of(fd)->serial, 0);
	disconnect(wire_of(fd), true);
	sim_yield();
	return 0;
}

int sim_close(int fd)
{
	if (fd < FIRST_SOCKET)
		return libc_close(fd);
	open_descriptors--;
	if (fd >= FIRST_EPOLL) {
		sim_require(nvl_list_empty(&epolls[fd - FIRST_EPOLL]), "a group ends with sockets in it");
		epolls[fd - FIRST_EPOLL].next = NULL;
		return 0;
	}

	struct sim_wire *wire = wire_of(fd);

	if (!nvl_list_empty(&wire->pinned))
		sim_audit_abandoned_send(wire->serial);
	sim_forget_pinned(wire);
	nvl_list_remove(&wire->epoll_link);
	disconnect(wire, wire->to_target.taken < wire->to_target.end);
	sockets[fd - FIRST_SOCKET] = NULL;
	wire->fd = -1;
	sim_yield();
	return 0;
}

int sim_ioctl(int fd, unsigned long request, int *value)
{
	if (request != SIOCOUTQ)
		return fail_with(ENOTTY);
	*value = (int)sim_stream_under_way(&wire_of(fd)->to_host);
	return 0;
}

int sim_getsockopt(int fd, int level, int name, int *value, NVL_UNUSED const socklen_t *len)
{
	const struct sim_wire *wire = wire_of(fd);

	if (level == IPPROTO_TCP && name == TCP_INFO)
		((struct tcp_info *)value)->tcpi_last_data_recv =
			(uint32_t)((sim_now - wire->to_target.moved_at) / MSEC);
	else if (name == SO_INCOMING_CPU)
		*value = wire->cpu;
	else if (name == SO_INCOMING_NAPI_ID)
		*value = wire->cpu + 1;
	else if (name == SO_ERROR)
		*value = wire->hung_up ? ECONNRESET : 0;
	else
		return fail_with(ENOPROTOOPT);
	return 0;
}

int sim_setsockopt(int fd, NVL_UNUSED int level, int name, NVL_UNUSED const void *value,
		   NVL_UNUSED socklen_t len)
{
	return wire_of(fd) && name == SO_ZEROCOPY ? 0 : fail_with(ENOPROTOOPT);
}

static int describe(struct sockaddr_in *address, uint16_t port)
{
	*address = (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) } };
	return 0;
}

int sim_getsockname(int fd, struct sockaddr_in *address, NVL_UNUSED const socklen_t *len)
{
	return describe(address, wire_of(fd)->port);
}

/* So the target's log names a connection as the trace does. */
int sim_getpeername(int fd, struct sockaddr_in *address, NVL_UNUSED const socklen_t *len)
{
	return describe(address, (uint16_t)wire_of(fd)->serial);
}

int sim_epoll_create1(NVL_UNUSED int flags)
{
	for (int index = 0; index < EPOLLS_MAX; index++) {
		if (!nvl_list_linked(&epolls[index])) {
			nvl_list_init(&epolls[index]);
			open_descriptors++;
			return FIRST_EPOLL + index;
		}
	}
	return fail_with(EMFILE);
}

int sim_epoll_ctl(int epoll_fd, int operation, int fd, const struct epoll_event *event)
{
	struct nvl_list *epoll = &epolls[epoll_fd - FIRST_EPOLL];
	struct sim_wire *wire = wire_of(fd);

	sim_require(nvl_list_linked(&wire->epoll_link)
			    ? operation != EPOLL_CTL_ADD && wire->last_epoll == epoll
			    : operation == EPOLL_CTL_ADD,
		    "connection %u is handled by a group that does not have it", wire->serial);
	if (operation == EPOLL_CTL_DEL) {
		nvl_list_remove(&wire->epoll_link);
		return 0;
	}
	if (wire->last_epoll && wire->last_epoll != epoll)
		sim_observe_move(event->data.ptr, wire->serial);
	wire->last_epoll = epoll;
	wire->interest = *event;
	nvl_list_append_once(epoll, &wire->epoll_link);
	return 0;
}

static uint32_t events_of(const struct sim_wire *wire)
{
	uint32_t events = sim_stream_readable(&wire->to_target) ? EPOLLIN : 0;

	if (wire->hung_up)
		events |= EPOLLIN | EPOLLRDHUP;
	if (room_to_send(wire) >= wire->window / 3)
		events |= EPOLLOUT;
	return (events & wire->interest.events) | (sim_has_report(wire) ? EPOLLERR : 0);
}

bool sim_epoll_is_ready(int fd)
{
	nvl_list_for_each(wire, &epolls[fd - FIRST_EPOLL], struct sim_wire, epoll_link)
		if (events_of(wire))
			return true;
	return false;
}

int sim_epoll_wait(int epoll_fd, struct epoll_event *events, int room, int timeout)
{
	int count = 0;

	sim_require(!timeout, "a reactor blocks in epoll_wait");
	nvl_list_for_each(wire, &epolls[epoll_fd - FIRST_EPOLL], struct sim_wire, epoll_link)
		if (count < room && events_of(wire))
			events[count++] = (struct epoll_event){ events_of(wire), wire->interest.data };
	return count;
}
