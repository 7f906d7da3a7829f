#include "metrics/exchange.h"

#include "util/clock.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define ENDING_TIME (2 * SEC)
/* A chunk's size is printed in a fixed width, so that the data can be written before the size is known. */
#define CHUNK_HEAD "%06zx\r\n"
#define CHUNK_HEAD_LEN 8
#define CHUNK_TAIL_LEN 2

struct request {
	bool is_head, is_old; /* HTTP/1.0 has no chunks */
	const char *status, *complaint;
};

struct nvl_exchange *nvl_exchange_open(int fd)
{
	struct nvl_exchange *exchange = malloc(sizeof(*exchange));

	if (!exchange) {
		close(fd);
		return NULL;
	}
	memset(exchange, 0, offsetof(struct nvl_exchange, buffer));
	exchange->fd = fd;
	exchange->served_at = nvl_clock_now();
	exchange->deadline = exchange->served_at + NVL_HTTP_REQUEST_TIME;
	return exchange;
}

void nvl_exchange_close(struct nvl_exchange *exchange)
{
	/* Reset a connection whose answer is unfinished. That frees the kernel's buffers, and tells even an
	 * HTTP/1.0 client that the page is incomplete. */
	if (exchange->phase == NVL_EXCHANGE_ANSWERING)
		setsockopt(exchange->fd, SOL_SOCKET, SO_LINGER, &(struct linger){ .l_onoff = 1 },
			   sizeof(struct linger));
	close(exchange->fd);
	nvl_snapshot_free(exchange->page.snapshot);
	free(exchange);
}

short nvl_exchange_events(const struct nvl_exchange *exchange)
{
	return exchange->phase == NVL_EXCHANGE_ANSWERING ? POLLOUT : POLLIN;
}

static void refuse(struct request *request, const char *status, const char *complaint)
{
	request->status = status;
	request->complaint = complaint;
}

/* Parses the request line. The headers are ignored. */
static void parse(char *text, struct request *request)
{
	text[strcspn(text, "\r\n")] = '\0';

	const char *method = strsep(&text, " ");
	char *path = strsep(&text, " ");

	if (!text || (strcmp(text, "HTTP/1.1") != 0 && strcmp(text, "HTTP/1.0") != 0)) {
		refuse(request, "400 Bad Request", "This is not a request of HTTP/1.0 or HTTP/1.1.\n");
		return;
	}
	request->is_old = !strcmp(text, "HTTP/1.0");
	request->is_head = !strcmp(method, "HEAD");
	if (!request->is_head && strcmp(method, "GET") != 0)
		refuse(request, "405 Method Not Allowed", "The only methods are GET and HEAD.\n");
	else if (strcmp(strsep(&path, "?"), "/metrics") != 0)
		refuse(request, "404 Not Found", "The only page is /metrics.\n");
}

static void begin_answer(struct nvl_exchange *exchange, struct request *request, struct nvl_target *target)
{
	int len;

	if (!request->status && !request->is_head) {
		exchange->page.snapshot = nvl_snapshot_take(target);
		if (!exchange->page.snapshot)
			refuse(request, "503 Service Unavailable", "The target is out of memory.\n");
	}
	exchange->chunked = !request->is_old;
	if (request->status)
		len = snprintf(exchange->buffer, sizeof(exchange->buffer),
			       "HTTP/1.1 %s\r\nConnection: close\r\nAllow: GET, HEAD\r\n"
			       "Content-Type: text/plain\r\nContent-Length: %zu\r\n\r\n%s",
			       request->status, strlen(request->complaint),
			       request->is_head ? "" : request->complaint);
	else
		len = snprintf(exchange->buffer, sizeof(exchange->buffer),
			       "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: " NVL_PAGE_TYPE
			       "\r\n%s\r\n",
			       exchange->chunked ? "Transfer-Encoding: chunked\r\n" : "");
	exchange->len = (size_t)len;
	exchange->phase = NVL_EXCHANGE_ANSWERING;
	exchange->served_at = nvl_clock_now();
	exchange->deadline = exchange->served_at + NVL_HTTP_ANSWER_TIME;
}

static bool may_go_on(ssize_t result)
{
	return result > 0 || (result < 0 && (errno == EAGAIN || errno == EINTR));
}

static bool read_request(struct nvl_exchange *exchange, struct nvl_target *target)
{
	char *text = exchange->buffer;
	ssize_t got =
		recv(exchange->fd, text + exchange->len, (size_t)NVL_HTTP_REQUEST_MAX - exchange->len, 0);
	struct request request = { 0 };

	if (got <= 0)
		return may_go_on(got);
	exchange->len += (size_t)got;
	text[exchange->len] = '\0';
	if (strstr(text, "\n\r\n") || strstr(text, "\n\n"))
		parse(text, &request);
	else if (strlen(text) < exchange->len) /* a NUL byte, as in TLS */
		refuse(&request, "400 Bad Request", "This port speaks plain HTTP.\n");
	else if (exchange->len == (size_t)NVL_HTTP_REQUEST_MAX)
		refuse(&request, "431 Request Header Fields Too Large", "A request may have 8 KiB.\n");
	else
		return true;
	begin_answer(exchange, &request, target);
	return true;
}

/* Writes the next part of the page. After the last part comes an empty one, which in chunked encoding marks
 * the end. */
static void write_part(struct nvl_exchange *exchange)
{
	size_t start = exchange->chunked ? CHUNK_HEAD_LEN : 0;
	size_t len = nvl_page_write(&exchange->page, exchange->buffer + start,
				    sizeof(exchange->buffer) - CHUNK_HEAD_LEN - CHUNK_TAIL_LEN);

	exchange->sent = 0;
	exchange->len = start + len;
	if (exchange->chunked) {
		char head[32];

		snprintf(head, sizeof(head), CHUNK_HEAD, len);
		memcpy(exchange->buffer, head, CHUNK_HEAD_LEN);
		exchange->buffer[exchange->len++] = '\r';
		exchange->buffer[exchange->len++] = '\n';
	}
	if (!len) {
		nvl_snapshot_free(exchange->page.snapshot);
		exchange->page.snapshot = NULL;
	}
}

static bool send_answer(struct nvl_exchange *exchange)
{
	if (exchange->sent == exchange->len && exchange->page.snapshot)
		write_part(exchange);
	if (exchange->sent < exchange->len) {
		ssize_t sent = send(exchange->fd, exchange->buffer + exchange->sent,
				    exchange->len - exchange->sent, MSG_NOSIGNAL);

		if (sent <= 0)
			return may_go_on(sent);
		exchange->sent += (size_t)sent;
		exchange->served_at = nvl_clock_now();
	}
	if (exchange->sent < exchange->len || exchange->page.snapshot)
		return true;
	exchange->phase = NVL_EXCHANGE_ENDING;
	exchange->deadline = nvl_clock_now() + ENDING_TIME;
	return !shutdown(exchange->fd, SHUT_WR);
}

bool nvl_exchange_advance(struct nvl_exchange *exchange, struct nvl_target *target)
{
	if (exchange->phase == NVL_EXCHANGE_READING)
		return read_request(exchange, target);
	if (exchange->phase == NVL_EXCHANGE_ANSWERING)
		return send_answer(exchange);
	return may_go_on(recv(exchange->fd, exchange->buffer, sizeof(exchange->buffer), 0));
}
