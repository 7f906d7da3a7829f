/* TLS records. OpenSSL reads and writes them in memory, so that one system call carries many. */
#include "sock/tls_state.h"

#include <openssl/err.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>

#define RECORD_DATA_MAX ((size_t)16 * KIB)
/* This is more than any send leaves behind. Only a peer that keeps asking for key updates and never reads can
 * reach it. */
#define BACKLOG_MAX ((size_t)192 * KIB)

static bool add_to_backlog(struct nvl_tls *tls, const void *bytes, size_t len)
{
	uint8_t *grown =
		tls->backlog_end + len <= BACKLOG_MAX ? realloc(tls->backlog, tls->backlog_end + len) : NULL;

	if (!grown) {
		/* A record is lost, so use an error that the sender does not retry after. */
		errno = ENOSPC;
		return false;
	}
	memcpy(grown + tls->backlog_end, bytes, len);
	tls->backlog = grown;
	tls->backlog_end += len;
	return true;
}

static int bio_write(BIO *bio, const char *bytes, int len)
{
	struct nvl_tls *tls = BIO_get_data(bio);

	/* Discard OpenSSL's own records, because the kernel now owns the stream and its keys. */
	if (tls->kernel_sends)
		return len;
	if (!tls->wire)
		return add_to_backlog(tls, bytes, (size_t)len) ? len : -1;
	if (tls->wire_len + (size_t)len > tls->wire_size)
		return -1;
	memcpy(tls->wire + tls->wire_len, bytes, (size_t)len);
	tls->wire_len += (size_t)len;
	return len;
}

/* The handshake reads only the bytes that it needs, and leaves the data that follows for the reactor. */
static int read_descriptor(struct nvl_tls *tls, char *to, int room)
{
	ssize_t got = recv(tls->fd, to, (size_t)room, 0);

	tls->needs_input = got < 0 && (errno == EAGAIN || errno == EINTR);
	tls->input_ended = got <= 0 && !tls->needs_input;
	return (int)got;
}

static int read_input(struct nvl_tls *tls, char *to, int room)
{
	size_t len = NVL_MIN((size_t)room, tls->input_len);

	tls->needs_input = !len;
	if (!len)
		return -1;
	memcpy(to, tls->input, len);
	tls->input += len;
	tls->input_len -= len;
	return (int)len;
}

static int bio_read(BIO *bio, char *to, int room)
{
	struct nvl_tls *tls = BIO_get_data(bio);
	int got = tls->is_open ? read_input(tls, to, room) : read_descriptor(tls, to, room);

	BIO_clear_retry_flags(bio);
	if (tls->needs_input)
		BIO_set_retry_read(bio);
	return got;
}

static long bio_control(NVL_UNUSED BIO *bio, int command, NVL_UNUSED long number, NVL_UNUSED void *pointer)
{
	return command == BIO_CTRL_FLUSH;
}

static BIO_METHOD *bio_method;

static void make_bio_method(void)
{
	bio_method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "nvlane");
	if (!bio_method)
		return;
	BIO_meth_set_write(bio_method, bio_write);
	BIO_meth_set_read(bio_method, bio_read);
	BIO_meth_set_ctrl(bio_method, bio_control);
}

BIO *nvl_tls_new_bio(struct nvl_tls *tls)
{
	static pthread_once_t made = PTHREAD_ONCE_INIT;

	pthread_once(&made, make_bio_method);

	BIO *bio = bio_method ? BIO_new(bio_method) : NULL;

	if (bio) {
		BIO_set_data(bio, tls);
		BIO_set_init(bio, 1);
	}
	return bio;
}

bool nvl_tls_has_backlog(const struct nvl_tls *tls)
{
	return tls->backlog != NULL;
}

size_t nvl_tls_backlog_size(const struct nvl_tls *tls)
{
	return tls->backlog_end - tls->backlog_start;
}

/* Returns the number of bytes sent, which may be 0, or -1 if the connection is lost. */
static ssize_t send_some(const struct nvl_tls *tls, const uint8_t *bytes, size_t len)
{
	ssize_t sent = send(tls->fd, bytes, len, MSG_DONTWAIT | MSG_NOSIGNAL);

	return sent < 0 && (errno == EAGAIN || errno == EINTR || errno == ENOBUFS || errno == ENOMEM) ? 0
												      : sent;
}

int nvl_tls_flush(struct nvl_tls *tls)
{
	if (likely(!tls->backlog))
		return 0;

	ssize_t sent =
		send_some(tls, tls->backlog + tls->backlog_start, tls->backlog_end - tls->backlog_start);

	if (sent < 0)
		return -1;
	tls->backlog_start += (size_t)sent;
	if (tls->backlog_start < tls->backlog_end) {
		errno = EAGAIN;
		return -1;
	}
	free(tls->backlog);
	tls->backlog = NULL;
	tls->backlog_start = tls->backlog_end = 0;
	return 0;
}

struct cursor {
	const struct iovec *part, *end;
	size_t offset;
};

/* Takes up to `most` contiguous bytes. */
static struct iovec advance(struct cursor *at, size_t most)
{
	struct iovec taken = { (uint8_t *)at->part->iov_base + at->offset,
			       NVL_MIN(most, at->part->iov_len - at->offset) };

	at->offset += taken.iov_len;
	if (at->offset == at->part->iov_len) {
		at->part++;
		at->offset = 0;
	}
	return taken;
}

/* Encrypts one record. Headers and small transfers are joined to share a record. Returns the number of bytes
 * taken, or -1. */
static ssize_t seal_record(struct nvl_tls *tls, struct cursor *at)
{
	uint8_t joined[RECORD_DATA_MAX];
	struct iovec data = advance(at, RECORD_DATA_MAX);

	if (data.iov_len < RECORD_DATA_MAX && at->part < at->end)
		data.iov_base = memcpy(joined, data.iov_base, data.iov_len);
	while (data.iov_len < RECORD_DATA_MAX && at->part < at->end) {
		struct iovec more = advance(at, RECORD_DATA_MAX - data.iov_len);

		memcpy(joined + data.iov_len, more.iov_base, more.iov_len);
		data.iov_len += more.iov_len;
	}
	if (likely(SSL_write(tls->ssl, data.iov_base, (int)data.iov_len) > 0))
		return (ssize_t)data.iov_len;
	ERR_clear_error();
	tls->is_finished = true;
	errno = EPROTO;
	return -1;
}

/* Fills `wire` once, and sends it. Returns the bytes taken, or -1. */
static ssize_t send_records(struct nvl_tls *tls, struct cursor *at)
{
	ssize_t taken = 0;

	for (tls->wire_len = 0; at->part < at->end && tls->wire_len + NVL_TLS_WIRE_MIN <= tls->wire_size;) {
		ssize_t len = seal_record(tls, at);

		if (unlikely(len < 0))
			return -1;
		taken += len;
	}

	ssize_t sent = send_some(tls, tls->wire, tls->wire_len);

	if (sent < 0)
		return -1;
	if ((size_t)sent == tls->wire_len)
		return taken;
	return add_to_backlog(tls, tls->wire + sent, tls->wire_len - (size_t)sent) ? taken : -1;
}

ssize_t nvl_tls_send(struct nvl_tls *tls, const struct iovec *parts, size_t count, uint8_t *wire,
		     size_t wire_size)
{
	struct cursor at = { parts, parts + count, 0 };
	ssize_t total = 0;

	if (tls->kernel_sends)
		return sendmsg(tls->fd,
			       &(struct msghdr){ .msg_iov = (struct iovec *)parts, .msg_iovlen = count },
			       MSG_DONTWAIT | MSG_NOSIGNAL);
	if (nvl_tls_flush(tls))
		return -1;
	tls->wire = wire;
	tls->wire_size = wire_size;
	while (total >= 0 && at.part < at.end && !tls->backlog) {
		ssize_t taken = send_records(tls, &at);

		total = taken < 0 ? -1 : total + taken;
	}
	tls->wire = NULL;
	return total;
}

void nvl_tls_finish(struct nvl_tls *tls)
{
	if (!tls->is_open || tls->is_finished || tls->backlog)
		return;
	tls->is_finished = true;
	SSL_shutdown(tls->ssl);
	ERR_clear_error();
	nvl_tls_flush(tls);
}

void nvl_tls_feed(struct nvl_tls *tls, const uint8_t *bytes, size_t len)
{
	tls->input = bytes;
	tls->input_len = len;
	tls->needs_input = false;
}

static NVL_COLD void end_input(struct nvl_tls *tls, int result)
{
	tls->input_ended = true;
	if (SSL_get_error(tls->ssl, result) != SSL_ERROR_ZERO_RETURN) {
		tls->input_error = EBADMSG;
		tls->is_finished = true;
	}
	ERR_clear_error();
}

ssize_t nvl_tls_read(struct nvl_tls *tls, const struct iovec *parts, size_t count)
{
	size_t total = 0;

	for (const struct iovec *part = parts; part < parts + count; part++)
		for (size_t done = 0; done < part->iov_len && !tls->needs_input && !tls->input_ended;) {
			int got = SSL_read(tls->ssl, (uint8_t *)part->iov_base + done,
					   (int)(part->iov_len - done));

			if (likely(got > 0)) {
				done += (size_t)got;
				total += (size_t)got;
			} else if (!tls->needs_input) {
				end_input(tls, got);
			}
		}
	if (total || (tls->input_ended && !tls->input_error))
		return (ssize_t)total;
	errno = tls->input_ended ? tls->input_error : EAGAIN;
	return -1;
}
