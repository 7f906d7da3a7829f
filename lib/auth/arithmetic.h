/* The hashes and Diffie-Hellman groups of DH-HMAC-CHAP, by their numbers on the wire. Private to lib/auth. */
#pragma once

#include "auth/dhchap.h"

/* Each returns a length in bytes. The length is 0 for an unknown hash or group, and for the null group. */
unsigned nvl_hash_len(unsigned hash);
unsigned nvl_group_len(unsigned group);

/* Returns false if OpenSSL fails, as do the other functions below that return bool. */
bool nvl_random_fill(void *data, size_t len);

/* Chooses the private exponent, and writes the public value. */
bool nvl_dh_begin(struct nvl_dhchap *exchange, uint8_t *public_value);
/* Computes the session key from the peer's public value. Returns NULL, or the reason for a failure. */
const char *nvl_dh_finish(struct nvl_dhchap *exchange, const uint8_t *peer_value);

enum nvl_prover { NVL_PROVER_HOST, NVL_PROVER_CTRLR };

/* Computes the response that `prover` must give to a challenge. */
bool nvl_dhchap_prove(const struct nvl_dhchap *exchange, enum nvl_prover prover, const uint8_t *challenge,
		      uint32_t sequence, uint8_t *response);
