/* Sends TLS records. They are collected in memory, so that one system call carries many. */
#include "sock/tls_state.h"

#include <stdlib.h>
#include <sys/socket.h>

bool nvl_tls_add_to_backlog(struct nvl_tls *tls, const void *bytes, size_t len)
{
	uint8_t *grown = tls->backlog_end + len <= NVL_TLS_BACKLOG_MAX
				 ? realloc(tls->backlog, tls->backlog_end + len)
				 : NULL;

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

/* The records of one system call. */
struct wire {
	uint8_t *bytes;
	size_t len, size;
};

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

/* Adds a record to the wire. Returns false, with errno set, if it cannot be encrypted. */
static bool seal(struct nvl_tls *tls, struct wire *wire, enum nvl_tls_content type, const void *data,
		 size_t len)
{
	size_t size = nvl_tls_seal(&tls->out, type, data, len, wire->bytes + wire->len);

	wire->len += size;
	if (likely(size))
		return true;
	tls->is_finished = true;
	errno = EPROTO;
	return false;
}

/* The answer to a KeyUpdate must precede further data. One answer serves any number of requests. */
static NVL_COLD bool answer_key_update(struct nvl_tls *tls, struct wire *wire)
{
	static const uint8_t message[NVL_TLS_KEY_UPDATE_SIZE] = { NVL_TLS_KEY_UPDATE, 0, 0, 1, 0 };

	tls->owes_key_update = false;
	if (!seal(tls, wire, NVL_TLS_HANDSHAKE, message, sizeof(message)))
		return false;
	if (nvl_tls_keys_update(&tls->out, tls->hash))
		return true;
	tls->is_finished = true;
	errno = EPROTO;
	return false;
}

/* Encrypts one record of data. Headers and small transfers are joined to share a record. Returns the number
 * of bytes taken, or -1. */
static ssize_t seal_data(struct nvl_tls *tls, struct wire *wire, struct cursor *at)
{
	uint8_t *joined = wire->bytes + wire->len + NVL_TLS_HEADER_SIZE;
	struct iovec data = advance(at, tls->fragment_max);

	if (data.iov_len < tls->fragment_max && at->part < at->end)
		data.iov_base = memcpy(joined, data.iov_base, data.iov_len);
	while (data.iov_len < tls->fragment_max && at->part < at->end) {
		struct iovec more = advance(at, tls->fragment_max - data.iov_len);

		memcpy(joined + data.iov_len, more.iov_base, more.iov_len);
		data.iov_len += more.iov_len;
	}
	return seal(tls, wire, NVL_TLS_DATA, data.iov_base, data.iov_len) ? (ssize_t)data.iov_len : -1;
}

/* What the kernel does not take goes to the backlog, which must be empty. */
static bool send_wire(struct nvl_tls *tls, const struct wire *wire)
{
	ssize_t sent = send_some(tls, wire->bytes, wire->len);

	if (sent < 0)
		return false;
	return (size_t)sent == wire->len ||
	       nvl_tls_add_to_backlog(tls, wire->bytes + sent, wire->len - (size_t)sent);
}

/* Fills the empty `wire` once, and sends it. Returns the bytes taken, or -1. */
static ssize_t send_records(struct nvl_tls *tls, struct wire wire, struct cursor *at)
{
	ssize_t taken = 0;

	if (unlikely(tls->owes_key_update) && !answer_key_update(tls, &wire))
		return -1;
	do {
		ssize_t len = seal_data(tls, &wire, at);

		if (unlikely(len < 0))
			return -1;
		taken += len;
	} while (at->part < at->end && wire.len + NVL_TLS_WIRE_MIN <= wire.size);
	return send_wire(tls, &wire) ? taken : -1;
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
	if (unlikely(tls->is_finished)) {
		errno = EPROTO;
		return -1;
	}
	while (total >= 0 && at.part < at.end && !tls->backlog) {
		ssize_t taken = send_records(tls, (struct wire){ wire, 0, wire_size }, &at);

		total = taken < 0 ? -1 : total + taken;
	}
	return total;
}

/* With kernel TLS nothing is sent, because the kernel owns the stream and its sequence numbers. */
void nvl_tls_finish(struct nvl_tls *tls)
{
	static const uint8_t alert[] = { SSL3_AL_WARNING, SSL_AD_CLOSE_NOTIFY };
	uint8_t record[sizeof(alert) + NVL_TLS_OVERHEAD];
	struct wire wire = { record, 0, sizeof(record) };

	if (!tls->is_open || tls->is_finished || tls->backlog)
		return;
	tls->is_finished = true;
	if (!tls->kernel_sends && seal(tls, &wire, NVL_TLS_ALERT, alert, sizeof(alert)))
		send_wire(tls, &wire);
}
