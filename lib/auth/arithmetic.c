#include "auth/arithmetic.h"

#include "spec/fabrics.h"
#include "util/assert.h"

#include <openssl/core_names.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#define GENERATOR 2
#define KEY_LABEL "NVMe-over-Fabrics"

const char *const nvl_dhchap_digest_names[] = { "sha256", "sha384", "sha512", NULL };
const char *const nvl_dhchap_group_names[] = { "null",	    "ffdhe2048", "ffdhe3072", "ffdhe4096",
					       "ffdhe6144", "ffdhe8192", NULL };

unsigned nvl_hash_len(unsigned hash)
{
	return hash >= 1 && hash <= 3 ? 16 + 16 * hash : 0;
}

unsigned nvl_group_len(unsigned group)
{
	static const unsigned lengths[] = { 0, 256, 384, 512, 768, 1024 };

	return group < NVL_COUNT(lengths) ? lengths[group] : 0;
}

static const EVP_MD *digest_of(unsigned hash)
{
	return hash == 1 ? EVP_sha256() : hash == 2 ? EVP_sha384() : EVP_sha512();
}

bool nvl_random_fill(void *data, size_t len)
{
	return RAND_priv_bytes(data, (int)len) == 1;
}

static BIGNUM *prime_of(unsigned group)
{
	OSSL_PARAM params[] = { OSSL_PARAM_construct_utf8_string(OSSL_PKEY_PARAM_GROUP_NAME,
								 (char *)nvl_dhchap_group_names[group], 0),
				OSSL_PARAM_construct_end() };
	EVP_PKEY_CTX *maker = EVP_PKEY_CTX_new_from_name(NULL, "DH", NULL);
	EVP_PKEY *domain = NULL;
	BIGNUM *prime = NULL;

	if (maker && EVP_PKEY_fromdata_init(maker) == 1 &&
	    EVP_PKEY_fromdata(maker, &domain, EVP_PKEY_KEY_PARAMETERS, params) == 1)
		EVP_PKEY_get_bn_param(domain, OSSL_PKEY_PARAM_FFC_P, &prime);
	EVP_PKEY_free(domain);
	EVP_PKEY_CTX_free(maker);
	return prime;
}

/* The groups use safe primes, so the only bases that would confine the result to a few values are 0, 1 and p
 * - 1. Those are rejected. */
static const char *raise_to_exponent(const struct nvl_dhchap *exchange, const uint8_t *base_bytes,
				     int base_len, uint8_t *result)
{
	BN_CTX *scratch = BN_CTX_secure_new();
	BIGNUM *prime = prime_of(exchange->group), *limit = BN_dup(prime), *power = BN_new();
	BIGNUM *base = BN_bin2bn(base_bytes, base_len, NULL);
	BIGNUM *exponent = BN_bin2bn(exchange->exponent, sizeof(exchange->exponent), NULL);
	const char *fault = "OpenSSL failed";

	nvl_assert_may_block();
	if (scratch && limit && power && base && exponent && BN_sub_word(limit, 1)) {
		if (BN_cmp(base, BN_value_one()) <= 0 || BN_cmp(base, limit) >= 0)
			fault = "its Diffie-Hellman value is out of range";
		else if (BN_mod_exp_mont_consttime(power, base, exponent, prime, scratch, NULL) &&
			 BN_bn2binpad(power, result, (int)nvl_group_len(exchange->group)) > 0)
			fault = NULL;
	}
	BN_clear_free(exponent);
	BN_clear_free(power);
	BN_free(base);
	BN_free(limit);
	BN_free(prime);
	BN_CTX_free(scratch);
	return fault;
}

bool nvl_dh_begin(struct nvl_dhchap *exchange, uint8_t *public_value)
{
	if (!nvl_random_fill(exchange->exponent, sizeof(exchange->exponent)))
		return false;
	exchange->exponent[0] |= 0x80; /* every exponent has the same length */
	return !raise_to_exponent(exchange, &(uint8_t){ GENERATOR }, 1, public_value);
}

const char *nvl_dh_finish(struct nvl_dhchap *exchange, const uint8_t *peer_value)
{
	uint8_t shared[NVL_GROUP_MAX];
	unsigned len = nvl_group_len(exchange->group);
	const char *fault = raise_to_exponent(exchange, peer_value, (int)len, shared);

	if (!fault && !EVP_Digest(shared, len, exchange->session_key, NULL, digest_of(exchange->hash), NULL))
		fault = "OpenSSL failed";
	nvl_wipe(shared, sizeof(shared));
	nvl_wipe(exchange->exponent, sizeof(exchange->exponent));
	return fault;
}

/* If a key's text names a hash, the key that is used is an HMAC of its owner's NQN under the configured
 * secret. */
static bool transform(const struct nvl_secret *secret, const char *nqn, struct nvl_secret *key)
{
	uint8_t text[NVL_NQN_SIZE + sizeof(KEY_LABEL)];
	uint8_t *end = mempcpy(mempcpy(text, nqn, strnlen(nqn, NVL_NQN_MAX)), KEY_LABEL, strlen(KEY_LABEL));

	*key = *secret;
	if (!secret->hash)
		return true;
	key->len = (uint8_t)nvl_hash_len(secret->hash);
	return HMAC(digest_of(secret->hash), secret->bytes, secret->len, text, (size_t)(end - text),
		    key->bytes, NULL);
}

bool nvl_dhchap_prove(const struct nvl_dhchap *exchange, enum nvl_prover prover, const uint8_t *challenge,
		      uint32_t sequence, uint8_t *response)
{
	bool is_host = prover == NVL_PROVER_HOST;
	const char *role = is_host ? "HostHost" : "Controller";
	const char *own = is_host ? exchange->hostnqn : exchange->subnqn;
	const char *other = is_host ? exchange->subnqn : exchange->hostnqn;
	const EVP_MD *digest = digest_of(exchange->hash);
	unsigned len = nvl_hash_len(exchange->hash);
	uint8_t text[NVL_HASH_MAX + 32 + 2 * NVL_NQN_SIZE], *end = mempcpy(text, challenge, len);
	struct nvl_secret key;
	bool works = transform(is_host ? &exchange->host_secret : &exchange->ctrlr_secret, own, &key);

	if (works && exchange->group)
		works = HMAC(digest, exchange->session_key, (int)len, challenge, len, text, NULL);
	end = mempcpy(end, &sequence, sizeof(sequence));
	end = mempcpy(end, &exchange->transaction, sizeof(exchange->transaction));
	*end++ = 0; /* no secure channel follows */
	end = mempcpy(end, role, strlen(role));
	end = mempcpy(end, own, strnlen(own, NVL_NQN_MAX));
	*end++ = 0;
	end = mempcpy(end, other, strnlen(other, NVL_NQN_MAX));
	works = works && HMAC(digest, key.bytes, key.len, text, (size_t)(end - text), response, NULL);
	nvl_wipe(&key, sizeof(key));
	nvl_wipe(text, sizeof(text));
	return works;
}
