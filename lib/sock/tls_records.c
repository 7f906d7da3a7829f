/* The protection of TLS 1.3 records: their keys, their nonces and AES-GCM. */
#include "sock/tls_state.h"

#include <endian.h>
#include <openssl/err.h>
#include <stdlib.h>

#define KEEP_DIRECTION (-1)

static bool derive_key_and_iv(struct nvl_tls_keys *keys, enum nvl_psk_hash hash)
{
	uint8_t derived[NVL_PSK_MAX];
	size_t key_size = (size_t)EVP_CIPHER_CTX_get_key_length(keys->cipher);
	bool is_done = nvl_psk_expand(hash, keys->secret, "tls13 key", key_size, derived) &&
		       EVP_CipherInit_ex(keys->cipher, NULL, NULL, derived, NULL, KEEP_DIRECTION) &&
		       nvl_psk_expand(hash, keys->secret, "tls13 iv", sizeof(keys->iv), derived);

	if (is_done)
		memcpy(keys->iv, derived, sizeof(keys->iv));
	else
		ERR_clear_error();
	nvl_wipe(derived, sizeof(derived));
	return is_done;
}

static bool start_keys(struct nvl_tls_keys *keys, enum nvl_psk_hash hash, bool encrypts)
{
	const EVP_CIPHER *cipher = hash == NVL_PSK_SHA384 ? EVP_aes_256_gcm() : EVP_aes_128_gcm();

	keys->cipher = EVP_CIPHER_CTX_new();
	return keys->cipher && EVP_CipherInit_ex(keys->cipher, cipher, NULL, NULL, NULL, encrypts) &&
	       derive_key_and_iv(keys, hash);
}

bool nvl_tls_open(struct nvl_tls *tls)
{
	tls->record = malloc(NVL_TLS_RECORD_MAX);
	tls->is_open = tls->record && start_keys(&tls->in, tls->hash, false) &&
		       start_keys(&tls->out, tls->hash, true);
	return tls->is_open;
}

bool nvl_tls_keys_update(struct nvl_tls_keys *keys, enum nvl_psk_hash hash)
{
	keys->sequence = 0;
	return nvl_psk_expand(hash, keys->secret, "tls13 traffic upd", nvl_psk_hash_size(hash),
			      keys->secret) &&
	       derive_key_and_iv(keys, hash);
}

static bool transform(struct nvl_tls_keys *keys, uint8_t *to, const uint8_t *from, size_t len)
{
	return EVP_CipherUpdate(keys->cipher, to, &(int){ 0 }, from, (int)len);
}

/* Sets the record's nonce, and authenticates its header. A sequence number is never used twice. */
static bool begin_record(struct nvl_tls_keys *keys, const uint8_t *header)
{
	uint8_t nonce[NVL_TLS_IV_SIZE];
	uint64_t tail;

	if (unlikely(keys->sequence == UINT64_MAX))
		return false;
	memcpy(nonce, keys->iv, sizeof(nonce));
	memcpy(&tail, nonce + sizeof(nonce) - sizeof(tail), sizeof(tail));
	tail ^= htobe64(keys->sequence++);
	memcpy(nonce + sizeof(nonce) - sizeof(tail), &tail, sizeof(tail));
	return EVP_CipherInit_ex(keys->cipher, NULL, NULL, NULL, nonce, KEEP_DIRECTION) &&
	       transform(keys, NULL, header, NVL_TLS_HEADER_SIZE);
}

size_t nvl_tls_seal(struct nvl_tls_keys *keys, enum nvl_tls_content type, const void *data, size_t len,
		    uint8_t *record)
{
	size_t length = len + NVL_TLS_OVERHEAD - NVL_TLS_HEADER_SIZE;
	const uint8_t header[] = { NVL_TLS_DATA, 3, 3, (uint8_t)(length >> 8), (uint8_t)length };
	uint8_t *body = mempcpy(record, header, sizeof(header)), *tag = body + len + 1;

	body[len] = (uint8_t)type;
	if (likely(begin_record(keys, header) &&
		   (data == body ? transform(keys, body, body, len + 1)
				 : transform(keys, body, data, len) &&
					   transform(keys, body + len, body + len, 1)) &&
		   EVP_CipherFinal_ex(keys->cipher, tag, &(int){ 0 }) &&
		   EVP_CIPHER_CTX_ctrl(keys->cipher, EVP_CTRL_AEAD_GET_TAG, NVL_TLS_TAG_SIZE, tag) > 0))
		return len + NVL_TLS_OVERHEAD;
	ERR_clear_error();
	return 0;
}

bool nvl_tls_unseal(struct nvl_tls_keys *keys, const uint8_t *record, size_t size, uint8_t *to)
{
	size_t len = size - NVL_TLS_HEADER_SIZE - NVL_TLS_TAG_SIZE;
	uint8_t tag[NVL_TLS_TAG_SIZE];

	memcpy(tag, record + size - sizeof(tag), sizeof(tag));
	if (likely(begin_record(keys, record) && transform(keys, to, record + NVL_TLS_HEADER_SIZE, len) &&
		   EVP_CIPHER_CTX_ctrl(keys->cipher, EVP_CTRL_AEAD_SET_TAG, sizeof(tag), tag) > 0 &&
		   EVP_CipherFinal_ex(keys->cipher, tag, &(int){ 0 }) > 0))
		return true;
	ERR_clear_error();
	return false;
}
