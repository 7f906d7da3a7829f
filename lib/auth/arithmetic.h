/* The hashes and Diffie-Hellman groups of DH-HMAC-CHAP, by their numbers on the wire. Private to lib/auth. */
#pragma once

#include "auth/dhchap.h"

/* In bytes. 0 for an unknown one, and for the null group. */
unsigned nvl_hash_len(unsigned hash);
unsigned nvl_group_len(unsigned group);

/* All that follow are false or give a reason if OpenSSL fails. */
bool nvl_random_fill(void *data, size_t len);

/* Chooses the private exponent, and gives the public value. */
bool nvl_dh_begin(struct nvl_dhchap *exchange, uint8_t *public_value);
/* Sets the session key. Returns NULL, or what is wrong. */
const char *nvl_dh_finish(struct nvl_dhchap *exchange, const uint8_t *peer_value);

enum nvl_prover { NVL_PROVER_HOST, NVL_PROVER_CTRLR };

/* What one end answers to a challenge. */
bool nvl_dhchap_prove(const struct nvl_dhchap *exchange, enum nvl_prover prover, const uint8_t *challenge,
		      uint32_t sequence, uint8_t *response);
