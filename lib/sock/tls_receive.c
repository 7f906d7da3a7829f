/* Splits the received bytes into TLS records, and acts on those that carry no data. */
#include "sock/tls_state.h"

void nvl_tls_feed(struct nvl_tls *tls, const uint8_t *bytes, size_t len)
{
	tls->input = bytes;
	tls->input_len = len;
}

static NVL_COLD void fail_input(struct nvl_tls *tls)
{
	tls->input_ended = tls->is_finished = true;
	tls->input_error = EBADMSG;
}

/* Returns the size of the whole record, or 0 if the header is not that of an encrypted one. */
static size_t size_of_record(const uint8_t *header)
{
	size_t size = NVL_TLS_HEADER_SIZE + header[3] * 256U + header[4];

	return header[0] == NVL_TLS_DATA && size >= NVL_TLS_OVERHEAD && size <= NVL_TLS_RECORD_MAX ? size : 0;
}

static const uint8_t *consume(struct nvl_tls *tls, size_t len)
{
	tls->input += len;
	tls->input_len -= len;
	return tls->input - len;
}

/* Copies input until `record` has `need` bytes. Returns whether it has. */
static bool collect(struct nvl_tls *tls, size_t need)
{
	size_t len = NVL_MIN(need - NVL_MIN(need, tls->record_len), tls->input_len);

	memcpy(tls->record + tls->record_len, consume(tls, len), len);
	tls->record_len += len;
	return tls->record_len >= need;
}

/* Returns the next whole record, or NULL. Only a record that arrives in pieces is copied. */
static const uint8_t *next_record(struct nvl_tls *tls, size_t *size)
{
	bool is_in_input = !tls->record_len && tls->input_len >= NVL_TLS_HEADER_SIZE;

	if (!is_in_input && !collect(tls, NVL_TLS_HEADER_SIZE))
		return NULL;
	*size = size_of_record(is_in_input ? tls->input : tls->record);
	if (unlikely(!*size)) {
		fail_input(tls);
		return NULL;
	}
	if (is_in_input && tls->input_len >= *size)
		return consume(tls, *size);
	if (!collect(tls, *size))
		return NULL;
	tls->record_len = 0;
	return tls->record;
}

/* Takes one byte of a message after the handshake. A KeyUpdate must end its record, so `is_last` says whether
 * this byte does. A client ignores tickets, and no other message is allowed. */
static bool take_message_byte(struct nvl_tls *tls, uint8_t byte, bool is_last)
{
	const uint8_t *message = tls->message;

	if (tls->ticket_left) {
		tls->ticket_left--;
		return true;
	}
	tls->message[tls->message_len++] = byte;
	if (tls->message_len < NVL_TLS_MESSAGE_HEADER_SIZE)
		return true;

	uint32_t length = (uint32_t)message[1] << 16 | (uint32_t)message[2] << 8 | message[3];

	if (message[0] == NVL_TLS_NEW_SESSION_TICKET && tls->is_client) {
		tls->ticket_left = length;
		tls->message_len = 0;
		return true;
	}
	if (message[0] != NVL_TLS_KEY_UPDATE || length != 1)
		return false;
	if (tls->message_len < NVL_TLS_KEY_UPDATE_SIZE)
		return true;
	tls->message_len = 0;
	tls->owes_key_update |= byte == SSL_KEY_UPDATE_REQUESTED;
	return is_last && byte <= SSL_KEY_UPDATE_REQUESTED && nvl_tls_keys_update(&tls->in, tls->hash);
}

/* Acts on a record that is not data, or that interrupts a message. Returns false if that ends in an error. */
static NVL_COLD bool take_control(struct nvl_tls *tls, uint8_t type, const uint8_t *content, size_t len)
{
	if (type == NVL_TLS_ALERT && len == 2) {
		tls->input_ended = content[1] == SSL_AD_CLOSE_NOTIFY;
		return tls->input_ended || content[1] == SSL_AD_USER_CANCELLED;
	}
	if (type != NVL_TLS_HANDSHAKE || !len)
		return false;
	for (size_t i = 0; i < len; i++) {
		bool is_valid = take_message_byte(tls, content[i], i + 1 == len);

		if (!is_valid)
			return false;
	}
	return true;
}

/* Decrypts a record to `to`, and returns the length of its data. */
static size_t open_record(struct nvl_tls *tls, const uint8_t *record, size_t size, uint8_t *to)
{
	size_t len = size - NVL_TLS_OVERHEAD;

	if (unlikely(!nvl_tls_unseal(&tls->in, record, size, to))) {
		fail_input(tls);
		return 0;
	}
	while (unlikely(!to[len]) && len) /* padding follows the content type */
		len--;
	if (likely(to[len] == NVL_TLS_DATA && !tls->message_len && !tls->ticket_left))
		return len;
	if (!take_control(tls, to[len], to, len))
		fail_input(tls);
	return 0;
}

/* Fills up to `room` bytes, and returns how many. A record that fits is decrypted straight to its place. */
static size_t read_part(struct nvl_tls *tls, uint8_t *to, size_t room)
{
	size_t done = 0, size;

	while (done < room) {
		if (tls->unread.iov_len) {
			size_t len = NVL_MIN(tls->unread.iov_len, room - done);

			memcpy(to + done, tls->unread.iov_base, len);
			tls->unread = (struct iovec){ (uint8_t *)tls->unread.iov_base + len,
						      tls->unread.iov_len - len };
			done += len;
			continue;
		}

		const uint8_t *record = tls->input_len && !tls->input_ended ? next_record(tls, &size) : NULL;
		uint8_t *aside = tls->record + NVL_TLS_HEADER_SIZE;

		if (!record)
			break;
		if (size - NVL_TLS_OVERHEAD < room - done)
			done += open_record(tls, record, size, to + done);
		else
			tls->unread = (struct iovec){ aside, open_record(tls, record, size, aside) };
	}
	return done;
}

ssize_t nvl_tls_read(struct nvl_tls *tls, const struct iovec *parts, size_t count)
{
	size_t total = 0;

	for (const struct iovec *part = parts; part < parts + count; part++)
		total += read_part(tls, part->iov_base, part->iov_len);
	if (total || (tls->input_ended && !tls->input_error))
		return (ssize_t)total;
	errno = tls->input_ended ? tls->input_error : EAGAIN;
	return -1;
}
