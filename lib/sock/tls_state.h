/* What the TLS handshake and its records share. Private to lib/sock.
 *
 * libssl runs only the handshake, because it cannot hand a live session to another program. The records that
 * follow need no more than two secrets and two sequence numbers (RFC 8446, section 5), which an upgrade can
 * carry. */
#pragma once

#include "sock/tls.h"

#include <openssl/ssl.h>

#define NVL_TLS_HEADER_SIZE 5U
#define NVL_TLS_TAG_SIZE 16U
#define NVL_TLS_IV_SIZE 12U
/* What a record without padding adds to its data: the header, the content type and the tag. */
#define NVL_TLS_OVERHEAD (NVL_TLS_HEADER_SIZE + 1 + NVL_TLS_TAG_SIZE)
#define NVL_TLS_FRAGMENT_MIN 512U
#define NVL_TLS_FRAGMENT_MAX 16384U
#define NVL_TLS_RECORD_MAX (NVL_TLS_FRAGMENT_MAX + NVL_TLS_OVERHEAD)
/* This is more than any send leaves behind. */
#define NVL_TLS_BACKLOG_MAX ((size_t)192 * KIB)

enum nvl_tls_content { NVL_TLS_ALERT = 21, NVL_TLS_HANDSHAKE = 22, NVL_TLS_DATA = 23 };
enum nvl_tls_message { NVL_TLS_NEW_SESSION_TICKET = 4, NVL_TLS_KEY_UPDATE = 24 };

#define NVL_TLS_MESSAGE_HEADER_SIZE 4U
#define NVL_TLS_KEY_UPDATE_SIZE 5U

/* The protection of one direction. */
struct nvl_tls_keys {
	EVP_CIPHER_CTX *cipher;
	uint64_t sequence; /* of the next record */
	uint8_t iv[NVL_TLS_IV_SIZE];
	uint8_t secret[NVL_PSK_MAX];
};

struct nvl_tls {
	int fd;
	bool is_open, is_client, kernel_sends, is_finished;
	bool owes_key_update;
	enum nvl_psk_hash hash; /* it determines the cipher suite */
	uint32_t fragment_max;	/* of the data in a record that is sent */
	struct nvl_tls_keys in, out;

	const uint8_t *input;
	size_t input_len;
	bool input_ended;
	int input_error; /* with which it ended */

	/* `record` has either `record_len` bytes of a record that arrives in pieces, or `unread` data. */
	uint8_t *record;
	size_t record_len;
	struct iovec unread;
	/* A message after the handshake may span records. Of a ticket, only the header is kept. */
	uint8_t message[NVL_TLS_KEY_UPDATE_SIZE], message_len;
	uint32_t ticket_left;

	uint8_t *backlog;
	size_t backlog_start, backlog_end;

	struct nvl_psk_name peer;
	struct nvl_secret peer_key;

	/* For the handshake. */
	SSL *ssl;
	bool wants_kernel, has_begun;
	unsigned secrets_noted;
	struct nvl_tls_key key;
	nvl_tls_find_key *find;
	void *find_arg;
	const uint8_t *hello;
	size_t hello_len;
	const char *refusal;
};

/* Creates a BIO through which OpenSSL reads the descriptor, and writes to the backlog. */
BIO *nvl_tls_new_bio(struct nvl_tls *tls);
bool nvl_tls_add_to_backlog(struct nvl_tls *tls, const void *bytes, size_t len);

/* The rest is in tls_records.c. */

/* Prepares for records, once `hash` and both secrets are set. Returns false if there is no memory. */
bool nvl_tls_open(struct nvl_tls *tls);

/* Changes to the next secret, as a KeyUpdate announces. */
bool nvl_tls_keys_update(struct nvl_tls_keys *keys, enum nvl_psk_hash hash);

/* Writes a record, and returns its size, or 0 after a failure. `data` may already be in its place there. */
size_t nvl_tls_seal(struct nvl_tls_keys *keys, enum nvl_tls_content type, const void *data, size_t len,
		    uint8_t *record);

/* Decrypts a whole record of `size` bytes to `to`, which may be the place of its encrypted bytes. That takes
 * the room of the data, its content type and its padding. Returns false if the record is not authentic. */
bool nvl_tls_unseal(struct nvl_tls_keys *keys, const uint8_t *record, size_t size, uint8_t *to);
