/* The cost of the kernel's TCP path alone: a responder that speaks just enough NVMe/TCP for load.c, with one
 * recv and one send for each batch. It is no target: it checks nothing, drops data that is not in a capsule,
 * and reuses memory that it has lent to the kernel. */
#include "wire.h"

#include "spec/identify.h"

#include <arpa/inet.h>
#include <liburing.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#define USAGE                                                                                                \
	"usage: floor ADDRESS PORT null|malloc copy|pin|registered\n"                                        \
	"malloc reads and writes about 1 GiB of memory. A send copies, is MSG_ZEROCOPY, or is io_uring's\n"  \
	"SENDMSG_ZC from registered memory, which needs Linux 6.15."
#define BLOCK_SHIFT 12
#define IN_CAPSULE (4 * KIB)
#define INPUT_SIZE MIB
#define PARTS_MAX 1024
#define HUGE_PAGE (2 * MIB)
#define HEADERS_SIZE HUGE_PAGE
/* With a page for Identify and one for the headers, this is the most that io_uring registers as one buffer.
 */
#define MEDIA_SIZE (1024 * MIB - HUGE_PAGE - HEADERS_SIZE)

enum way { COPY, PIN, REGISTERED };

struct connection {
	int fd;
	bool digests;
	size_t input_len;
	uint8_t input[INPUT_SIZE];
};

static enum way way;
static bool stores;
static struct io_uring ring;

/* All that is sent lies in one allocation. */
static uint8_t *media, *headers;
static struct identity {
	struct nvl_id_ctrlr controller;
	struct nvl_id_ns ns;
} * identity;

static struct iovec parts[PARTS_MAX];
static size_t part_count, headers_used;

static void send_registered(int fd, const struct msghdr *message)
{
	struct io_uring_sqe *sqe = io_uring_get_sqe(&ring);

	io_uring_prep_sendmsg_zc(sqe, fd, message, MSG_NOSIGNAL | MSG_WAITALL);
	sqe->ioprio |= IORING_RECVSEND_FIXED_BUF;
	io_uring_submit_and_get_events(&ring);
	for (struct io_uring_cqe *cqe; !io_uring_peek_cqe(&ring, &cqe); io_uring_cqe_seen(&ring, cqe))
		if (cqe->res == -EINVAL || cqe->res == -EFAULT)
			die("this kernel has no vectored send from registered memory");
}

static void flush(const struct connection *connection)
{
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = part_count };
	char report[128];

	if (!part_count)
		return;
	if (way == COPY || part_count == 1) {
		sendmsg(connection->fd, &message, MSG_NOSIGNAL);
	} else if (way == PIN) {
		sendmsg(connection->fd, &message, MSG_NOSIGNAL | MSG_ZEROCOPY);
		(void)recvmsg(connection->fd,
			      &(struct msghdr){ .msg_control = report, .msg_controllen = sizeof(report) },
			      MSG_ERRQUEUE);
	} else {
		send_registered(connection->fd, &message);
	}
	part_count = 0;
	/* Headers that were not copied must last until the kernel has sent them. */
	if (way == COPY || headers_used > HEADERS_SIZE - 128 * KIB)
		headers_used = 0;
}

static void add_copy(const void *bytes, size_t len)
{
	part_count = append_part(parts, part_count, memcpy(headers + headers_used, bytes, len), len);
	headers_used += len;
}

static void add_pdu(const struct connection *connection, struct nvl_pdu_header *header, const void *data,
		    uint32_t len)
{
	seal_header(header, connection->digests, len);
	add_copy(header, header->hlen);
	if (connection->digests)
		add_copy(&(uint32_t){ crc32c(header, header->hlen) }, NVL_DIGEST_SIZE);
	if (len)
		parts[part_count++] = (struct iovec){ (void *)data, len };
	if (len && connection->digests)
		add_copy(&(uint32_t){ crc32c(data, len) }, NVL_DIGEST_SIZE);
	if (part_count > PARTS_MAX - 4 || headers_used > HEADERS_SIZE - 8 * KIB)
		flush(connection);
}

/* The result 1 serves as a controller's ID, and says that the controller is ready. */
static void respond(const struct connection *connection, uint16_t cid)
{
	struct nvl_pdu_response pdu = { .header = { .type = NVL_PDU_RESPONSE, .hlen = sizeof(pdu) },
					.cqe = { .result = 1, .cid = cid } };

	add_pdu(connection, &pdu.header, NULL, 0);
}

static void execute(const struct connection *connection, const struct nvl_pdu_command *command)
{
	uint8_t opcode = command->sqe.opcode;
	uint32_t len = command->sqe.sgl.length;
	void *data = media + (stores ? ((uint64_t)command->sqe.cdw10 << BLOCK_SHIFT) % MEDIA_SIZE : 0);
	struct nvl_pdu_transfer pdu = { .header.hlen = sizeof(pdu), .cccid = command->sqe.cid, .datal = len };

	if (opcode == NVL_OPC_IDENTIFY)
		data = command->sqe.nsid ? (void *)&identity->ns : &identity->controller;
	if (opcode == NVL_OPC_READ || opcode == NVL_OPC_IDENTIFY) {
		pdu.header.type = NVL_PDU_C2H_DATA;
		pdu.header.flags = NVL_PDU_LAST | NVL_PDU_SUCCESS;
		add_pdu(connection, &pdu.header, data, len);
	} else if (opcode == NVL_OPC_WRITE && command->sqe.sgl.type != NVL_SGL_IN_CAPSULE) {
		pdu.header.type = NVL_PDU_R2T;
		add_pdu(connection, &pdu.header, NULL, 0);
	} else {
		if (stores && opcode == NVL_OPC_WRITE)
			memcpy(data, (const uint8_t *)command + command->header.pdo, len);
		respond(connection, command->sqe.cid);
	}
}

static void greet(struct connection *connection, const struct nvl_pdu_handshake *request)
{
	struct nvl_pdu_handshake pdu = {
		.header = { .type = NVL_PDU_IC_RESP, .hlen = sizeof(pdu), .plen = sizeof(pdu) },
		.dgst = request->dgst,
		.maxh2cdata = 128 * KIB,
	};

	connection->digests = request->dgst;
	add_copy(&pdu, sizeof(pdu));
}

static void handle(struct connection *connection, const void *pdu)
{
	const struct nvl_pdu_header *header = pdu;

	/* Only the digest's cost matters. */
	if (header->flags & NVL_PDU_DDGST)
		crc32c((const uint8_t *)pdu + header->pdo, header->plen - header->pdo - NVL_DIGEST_SIZE);
	if (header->type == NVL_PDU_IC_REQ)
		greet(connection, pdu);
	else if (header->type == NVL_PDU_COMMAND)
		execute(connection, pdu);
	else if (header->flags & NVL_PDU_LAST)
		respond(connection, ((const struct nvl_pdu_transfer *)pdu)->cccid);
}

static void serve(struct connection *connection)
{
	ssize_t got = recv(connection->fd, connection->input + connection->input_len,
			   INPUT_SIZE - connection->input_len, MSG_DONTWAIT);
	size_t at = 0;

	if (got < 0 && errno == EAGAIN)
		return;
	if (got <= 0) {
		close(connection->fd);
		free(connection);
		return;
	}
	connection->input_len += (size_t)got;
	while (connection->input_len - at >= sizeof(struct nvl_pdu_header)) {
		const struct nvl_pdu_header *header = (void *)(connection->input + at);

		if (header->plen > connection->input_len - at)
			break;
		handle(connection, header);
		at += header->plen;
	}
	connection->input_len -= at;
	if (at)
		memmove(connection->input, connection->input + at, connection->input_len);
	flush(connection);
}

static void prepare_memory(void)
{
	size_t size = (stores ? MEDIA_SIZE : 0) + HUGE_PAGE + HEADERS_SIZE;

	media = aligned_alloc(HUGE_PAGE, size);
	if (!media)
		die("out of memory");
	madvise(media, size, MADV_HUGEPAGE);
	memset(media, 0x5a, size);
	headers = media + size - HEADERS_SIZE;
	identity = (struct identity *)headers - 1;
	*identity = (struct identity){
		.controller.ioccsz = (IN_CAPSULE + sizeof(struct nvl_sqe)) / 16,
		.ns = { .nsze = MEDIA_SIZE >> BLOCK_SHIFT, .lbaf[0].lbads = BLOCK_SHIFT },
	};
	if (way != REGISTERED)
		return;
	if (io_uring_queue_init(1024, &ring, IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN) ||
	    io_uring_register_buffers(&ring, &(struct iovec){ media, size }, 1))
		die("cannot register memory with io_uring");
}

/* Connections inherit its options. */
static int open_listener(const char *address, const char *port)
{
	struct sockaddr_in at = { .sin_family = AF_INET,
				  .sin_port = htons((uint16_t)parse_number(port)),
				  .sin_addr.s_addr = inet_addr(address) };
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	set_option(fd, SOL_SOCKET, SO_ZEROCOPY, way == PIN);
	set_option(fd, SOL_SOCKET, SO_REUSEADDR, true);
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, true);
	set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, 2 * MIB);
	set_option(fd, SOL_SOCKET, SO_SNDBUFFORCE, 2 * MIB);
	if (bind(fd, (struct sockaddr *)&at, sizeof(at)) || listen(fd, 128))
		die("cannot listen on %s port %s: %m", address, port);
	return fd;
}

static void admit(int epoll_fd, int listener)
{
	static struct connection *connection; /* the analyzer does not see that epoll keeps it */

	connection = calloc(1, sizeof(*connection));
	if (!connection)
		die("out of memory");
	connection->fd = accept(listener, NULL, NULL);

	struct epoll_event event = { .events = EPOLLIN, .data.ptr = connection };

	if (epoll_ctl(epoll_fd, EPOLL_CTL_ADD, connection->fd, &event))
		die("cannot accept a connection: %m");
}

int main(int argc, char **argv)
{
	if (argc != 5)
		die("%s", USAGE);
	stores = !strcmp(argv[3], "malloc");
	way = !strcmp(argv[4], "copy") ? COPY : !strcmp(argv[4], "pin") ? PIN : REGISTERED;
	prepare_memory();

	int epoll_fd = epoll_create1(0), listener = open_listener(argv[1], argv[2]);

	epoll_ctl(epoll_fd, EPOLL_CTL_ADD, listener, &(struct epoll_event){ EPOLLIN });
	puts("ready");
	fflush(stdout);
	for (;;) {
		struct epoll_event events[64];
		int count = epoll_wait(epoll_fd, events, NVL_COUNT(events), 0);

		for (int i = 0; i < count; i++) {
			if (events[i].data.ptr)
				serve(events[i].data.ptr);
			else
				admit(epoll_fd, listener);
		}
	}
}
