#include "tls.h"

#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>

#define SECRET_SIZE 32
#define KEY_SIZE 16
#define NONCE_SIZE 12
#define TAG_SIZE 16
#define HEADER_SIZE 5
#define BATCH_SIZE (256 * KIB)

struct direction {
	EVP_CIPHER_CTX *cipher;
	uint8_t iv[SECRET_SIZE];
	uint64_t sequence;
	size_t len;
	uint8_t records[BATCH_SIZE];
};

struct tls {
	int fd;
	const char *identity, *key;
	size_t sent;
	struct direction in, out;
};

static void parse_secret(const char *text, uint8_t secret[SECRET_SIZE])
{
	size_t len;

	if (!OPENSSL_hexstr2buf_ex(secret, SECRET_SIZE, &len, text, '\0') || len != SECRET_SIZE)
		die("a key must have %d hexadecimal digits", 2 * SECRET_SIZE);
}

static int offer_key(SSL *ssl, NVL_UNUSED const EVP_MD *digest, const uint8_t **identity, size_t *len,
		     SSL_SESSION **session)
{
	const struct tls *tls = SSL_get_app_data(ssl);
	uint8_t key[SECRET_SIZE];

	parse_secret(tls->key, key);
	*identity = (const uint8_t *)tls->identity;
	*len = strlen(tls->identity);
	*session = SSL_SESSION_new();
	return *session && SSL_SESSION_set1_master_key(*session, key, sizeof(key)) &&
	       SSL_SESSION_set_cipher(*session, SSL_CIPHER_find(ssl, (const uint8_t[]){ 0x13, 0x01 })) &&
	       SSL_SESSION_set_protocol_version(*session, TLS1_3_VERSION);
}

/* HKDF-Expand-Label of RFC 8446, with no context. The first `size` bytes of `out` count. */
static void expand(const uint8_t secret[SECRET_SIZE], const char *label, uint8_t size,
		   uint8_t out[SECRET_SIZE])
{
	uint8_t info[32] = { 0, size, (uint8_t)strlen(label) };
	uint8_t *end = mempcpy(info + 3, label, strlen(label));

	*end++ = 0; /* the length of the context */
	*end++ = 1; /* the number of the only block */
	HMAC(EVP_sha256(), secret, SECRET_SIZE, info, (size_t)(end - info), out, NULL);
}

/* The key log is OpenSSL's only way to tell the traffic secrets. */
static void take_secret(const SSL *ssl, const char *line)
{
	struct tls *tls = SSL_get_app_data(ssl);
	bool sends = strstr(line, "CLIENT_TRAFFIC_SECRET_0");
	struct direction *direction = sends ? &tls->out : &tls->in;
	uint8_t secret[SECRET_SIZE], key[SECRET_SIZE];

	if (!sends && !strstr(line, "SERVER_TRAFFIC_SECRET_0"))
		return;
	parse_secret(strrchr(line, ' ') + 1, secret);
	expand(secret, "tls13 key", KEY_SIZE, key);
	expand(secret, "tls13 iv", NONCE_SIZE, direction->iv);
	direction->cipher = EVP_CIPHER_CTX_new();
	if (!direction->cipher ||
	    !EVP_CipherInit_ex(direction->cipher, EVP_aes_128_gcm(), NULL, key, NULL, sends))
		die("OpenSSL has no AES-128-GCM");
}

struct tls *tls_connect(int fd, const char *identity, const char *key)
{
	struct tls *tls = calloc(1, sizeof(*tls));
	SSL_CTX *context = SSL_CTX_new(TLS_client_method());
	SSL *ssl = context ? SSL_new(context) : NULL;

	if (!tls || !ssl)
		die("out of memory");
	tls->fd = fd;
	tls->identity = identity;
	tls->key = key;
	SSL_CTX_set_keylog_callback(context, take_secret);
	SSL_set_app_data(ssl, tls);
	SSL_set_psk_use_session_callback(ssl, offer_key);
	if (!SSL_set_min_proto_version(ssl, TLS1_3_VERSION) ||
	    !SSL_set_ciphersuites(ssl, "TLS_AES_128_GCM_SHA256") || !SSL_set_fd(ssl, fd) ||
	    SSL_connect(ssl) != 1)
		die("the TLS handshake failed: %s", ERR_error_string(ERR_get_error(), NULL));
	SSL_free(ssl);
	SSL_CTX_free(context);
	return tls;
}

static void transform(struct direction *direction, uint8_t *to, const uint8_t *from, size_t len)
{
	EVP_CipherUpdate(direction->cipher, to, &(int){ 0 }, from, (int)len);
}

static void begin_record(struct direction *direction, const uint8_t *header)
{
	uint8_t nonce[NONCE_SIZE];

	memcpy(nonce, direction->iv, sizeof(nonce));
	for (unsigned i = 0; i < sizeof(direction->sequence); i++)
		nonce[NONCE_SIZE - 1 - i] ^= (uint8_t)(direction->sequence >> 8 * i);
	direction->sequence++;
	EVP_CipherInit_ex(direction->cipher, NULL, NULL, NULL, nonce, -1);
	transform(direction, NULL, header, HEADER_SIZE);
}

/* Makes a record of the next `len` bytes. `part` and `offset` say where they begin, and move past them. */
static void seal_record(struct direction *out, const struct iovec **part, size_t *offset, size_t len)
{
	size_t size = len + 1 + TAG_SIZE;
	const uint8_t header[] = { SSL3_RT_APPLICATION_DATA, 3, 3, (uint8_t)(size >> 8), (uint8_t)size };
	uint8_t *at = mempcpy(out->records + out->len, header, sizeof(header));

	begin_record(out, header);
	while (len) {
		size_t step = NVL_MIN(len, (*part)->iov_len - *offset);

		transform(out, at, (uint8_t *)(*part)->iov_base + *offset, step);
		at += step;
		len -= step;
		*offset += step;
		if (*offset == (*part)->iov_len) {
			++*part;
			*offset = 0;
		}
	}
	transform(out, at++, &(uint8_t){ SSL3_RT_APPLICATION_DATA }, 1);
	EVP_CipherFinal_ex(out->cipher, at, &(int){ 0 });
	EVP_CIPHER_CTX_ctrl(out->cipher, EVP_CTRL_AEAD_GET_TAG, TAG_SIZE, at);
	out->len += HEADER_SIZE + size;
}

bool tls_flush(struct tls *tls)
{
	if (!tls->out.len)
		return true;

	ssize_t sent = send(tls->fd, tls->out.records + tls->sent, tls->out.len - tls->sent,
			    MSG_DONTWAIT | MSG_NOSIGNAL);

	if (sent < 0 && errno != EAGAIN)
		die("send: %m");
	tls->sent += (size_t)NVL_MAX(sent, 0);
	if (tls->sent == tls->out.len)
		tls->sent = tls->out.len = 0;
	return !tls->out.len;
}

size_t tls_send(struct tls *tls, const struct iovec *parts, size_t count)
{
	size_t total = 0, taken = 0, offset = 0;

	for (size_t i = 0; i < count; i++)
		total += parts[i].iov_len;
	while (taken < total && tls->out.len + TLS_RECORD_MAX <= BATCH_SIZE) {
		size_t len = NVL_MIN(total - taken, SSL3_RT_MAX_PLAIN_LENGTH);

		seal_record(&tls->out, &parts, &offset, len);
		taken += len;
	}
	tls_flush(tls);
	return taken;
}

/* Returns how many bytes of the stream the record held. A session ticket holds none. */
static size_t open_record(struct direction *in, uint8_t *record, size_t size, uint8_t *data)
{
	size_t len = size - HEADER_SIZE - TAG_SIZE;

	begin_record(in, record);
	transform(in, data, record + HEADER_SIZE, len);
	EVP_CIPHER_CTX_ctrl(in->cipher, EVP_CTRL_AEAD_SET_TAG, TAG_SIZE, record + HEADER_SIZE + len);
	if (EVP_CipherFinal_ex(in->cipher, data + len, &(int){ 0 }) != 1)
		die("a TLS record is not authentic");
	/* Its type is the last byte before the padding. */
	while (len > 1 && !data[len - 1])
		len--;
	if (data[len - 1] == SSL3_RT_ALERT)
		die("the target sent a TLS alert");
	return data[len - 1] == SSL3_RT_APPLICATION_DATA ? len - 1 : 0;
}

ssize_t tls_receive(struct tls *tls, uint8_t *data, size_t room, int flags)
{
	struct direction *in = &tls->in;
	size_t filled = 0;

	while (!filled) {
		ssize_t got =
			recv(tls->fd, in->records + in->len, NVL_MIN(room, BATCH_SIZE) - in->len, flags);
		uint8_t *record = in->records;

		if (got <= 0)
			return got;
		in->len += (size_t)got;
		while (in->len >= HEADER_SIZE) {
			size_t size = HEADER_SIZE + (size_t)(record[3] << 8 | record[4]);

			if (size <= HEADER_SIZE + TAG_SIZE || size > TLS_RECORD_MAX)
				die("a TLS record has %zu bytes", size);
			if (size > in->len)
				break;
			filled += open_record(in, record, size, data + filled);
			record += size;
			in->len -= size;
		}
		memmove(in->records, record, in->len);
	}
	return (ssize_t)filled;
}
