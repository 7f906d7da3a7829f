/* One DH-HMAC-CHAP transaction, for the host or the controller. This code does no I/O: each step replaces the
 * peer's message with the answer to it. A step may compute for tens of milliseconds, so no step that does
 * arithmetic runs on a reactor. */
#pragma once

#include "keys/key.h"
#include "spec/auth.h"
#include "util/param.h"

#define NVL_HASH_MAX 64
#define NVL_GROUP_MAX 1024
#define NVL_EXPONENT_SIZE 64

/* Hash ID N has name N - 1, and group ID N has name N. Both lists are ordered from weak to strong. */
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

/* The owner fills in the NQNs, secrets, digests and groups, and wipes the whole struct when the transaction
 * ends. */
struct nvl_dhchap {
	const char *hostnqn, *subnqn;
	struct nvl_secret host_secret, ctrlr_secret; /* of length 0 if there is none */
	uint32_t digests, groups;		     /* a bit for each name */

	struct nvl_auth_message message;
	uint32_t len; /* of the message */

	uint16_t transaction;
	uint8_t hash, group;
	bool is_two_way;
	uint32_t sequence; /* sent by this end, together with `challenge` */
	uint8_t challenge[NVL_HASH_MAX], exponent[NVL_EXPONENT_SIZE], session_key[NVL_HASH_MAX];
};

/* Copies the secrets of both keys. A key that is NULL or unread gives a secret of length 0. */
void nvl_dhchap_use_keys(struct nvl_dhchap *exchange, const struct nvl_key *key,
			 const struct nvl_key *ctrlr_key);
/* Copies the peer's message. */
void nvl_dhchap_take(struct nvl_dhchap *exchange, const void *data, uint32_t len);

/* A step returns NULL, or a static string that says why the transaction has failed. After a failure,
 * `message` holds the failure message to send. If the peer itself has reported the failure, `len` is 0. */
typedef const char *nvl_dhchap_step(struct nvl_dhchap *exchange);

/* The target's steps, in order. The first answers Negotiate with Challenge, the second answers Reply with
 * Success1, and the third checks Success2. */
nvl_dhchap_step nvl_dhchap_challenge, nvl_dhchap_verify_host, nvl_dhchap_accept_success;

/* Begins the host's side of a transaction, by writing Negotiate. */
void nvl_dhchap_negotiate(struct nvl_dhchap *exchange, uint16_t transaction);
/* The host's steps, in order. The first answers Challenge with Reply. The second checks Success1, and writes
 * Success2 if the authentication is two-way. */
nvl_dhchap_step nvl_dhchap_reply, nvl_dhchap_verify_ctrlr;
