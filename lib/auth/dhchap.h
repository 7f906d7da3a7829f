/* One DH-HMAC-CHAP transaction, as either end has it. It knows no queue: each step turns the peer's message
 * into the answer, in place. A step may compute for tens of milliseconds, so none runs on a reactor. */
#pragma once

#include "keys/key.h"
#include "spec/auth.h"
#include "util/param.h"

#define NVL_HASH_MAX 64
#define NVL_GROUP_MAX 1024
#define NVL_EXPONENT_SIZE 64

/* Hash N is entry N - 1, and group N is entry N. Both go from weak to strong. */
extern const char *const nvl_dhchap_digest_names[], *const nvl_dhchap_group_names[];
#define NVL_DHCHAP_ALL_DIGESTS 0x07
#define NVL_DHCHAP_ALL_GROUPS 0x3f

/* clang-format off */
#define NVL_DHCHAP_PARAMS(owner) \
	NVL_PARAM(SET, owner, dhchap_digests, .choices = nvl_dhchap_digest_names, \
		  .dflt = NVL_DHCHAP_ALL_DIGESTS, .help = "Hashes that DH-HMAC-CHAP may use"), \
	NVL_PARAM(SET, owner, dhchap_dhgroups, .choices = nvl_dhchap_group_names, \
		  .dflt = NVL_DHCHAP_ALL_GROUPS, .help = "Diffie-Hellman groups that DH-HMAC-CHAP may use")
/* clang-format on */

int nvl_dhchap_check_params(uint32_t digests, uint32_t groups, struct nvl_error *err);

/* Its owner fills in the first part, and wipes all of it at the end. */
struct nvl_dhchap {
	const char *hostnqn, *subnqn;
	struct nvl_secret host_secret, ctrlr_secret; /* of length 0 if there is none */
	uint32_t digests, groups;		     /* a bit for each name */

	struct nvl_auth_message message;
	uint32_t len; /* of the message */

	uint16_t transaction;
	uint8_t hash, group;
	bool is_two_way;
	uint32_t sequence; /* this end's, as is the challenge */
	uint8_t challenge[NVL_HASH_MAX], exponent[NVL_EXPONENT_SIZE], session_key[NVL_HASH_MAX];
};

/* Copies the secrets of those that have one. */
void nvl_dhchap_use_keys(struct nvl_dhchap *exchange, const struct nvl_key *key,
			 const struct nvl_key *ctrlr_key);
/* Copies the peer's message. */
void nvl_dhchap_take(struct nvl_dhchap *exchange, const void *data, uint32_t len);

/* A step returns NULL, or a fixed text that says why the transaction has failed. The message is then the
 * failure to send, or has length 0 if the peer has sent one. */
typedef const char *nvl_dhchap_step(struct nvl_dhchap *exchange);

/* The target's: Negotiate to Challenge, Reply to Success1, and Success2 to nothing. */
nvl_dhchap_step nvl_dhchap_challenge, nvl_dhchap_verify_host, nvl_dhchap_accept_success;

/* The host's: nothing to Negotiate, Challenge to Reply, and Success1 to Success2 or to nothing. */
void nvl_dhchap_negotiate(struct nvl_dhchap *exchange, uint16_t transaction);
nvl_dhchap_step nvl_dhchap_reply, nvl_dhchap_verify_ctrlr;
