#include "auth/arithmetic.h"

#include <openssl/crypto.h>

#define FAILURE_CODE 1
#define BROKEN "OpenSSL failed"
#define WRONG_LENGTHS "its message has the wrong lengths"

/* Why a step fails. */
struct fault {
	enum nvl_auth_explanation explanation; /* 0 if the peer is the one that gave up */
	const char *reason;
};

#define FAULT(explanation, reason) ((struct fault){ (explanation), (reason) })
#define NO_FAULT FAULT(0, NULL)

int nvl_dhchap_check_params(uint32_t digests, uint32_t groups, struct nvl_error *err)
{
	if (!digests || !groups)
		return nvl_fail(err, EINVAL, "%s must not be empty; leave it out to allow all",
				digests ? "dhchap_dhgroups" : "dhchap_digests");
	return 0;
}

static void copy_secret(struct nvl_secret *to, const struct nvl_key *key)
{
	const struct nvl_secret *secret = nvl_key_secret(key, NVL_KEY_DHCHAP);

	*to = secret ? *secret : (struct nvl_secret){ 0 };
}

void nvl_dhchap_use_keys(struct nvl_dhchap *exchange, const struct nvl_key *key,
			 const struct nvl_key *ctrlr_key)
{
	copy_secret(&exchange->host_secret, key);
	copy_secret(&exchange->ctrlr_secret, ctrlr_key);
}

void nvl_dhchap_take(struct nvl_dhchap *exchange, const void *data, uint32_t len)
{
	exchange->len = NVL_MIN(len, sizeof(exchange->message));
	memset(&exchange->message, 0, sizeof(exchange->message));
	memcpy(&exchange->message, data, exchange->len);
}

static struct nvl_auth_message *begin(struct nvl_dhchap *exchange, enum nvl_auth_kind kind, uint32_t len)
{
	memset(&exchange->message, 0, sizeof(exchange->message));
	exchange->message.kind = kind;
	exchange->message.t_id = exchange->transaction;
	exchange->len = len;
	return &exchange->message;
}

static const char *conclude(struct nvl_dhchap *exchange, enum nvl_auth_kind failure, struct fault fault)
{
	if (!fault.reason)
		return NULL;

	struct nvl_auth_message *message =
		begin(exchange, failure, fault.explanation ? NVL_AUTH_SHORT_HEADER : 0);

	message->failure.rcode = FAILURE_CODE;
	message->failure.rcodeex = fault.explanation;
	return fault.reason;
}

static const char *explain_peer(const struct nvl_auth_message *failure)
{
	switch (failure->failure.rcodeex) {
	case NVL_AUTH_FAILED:
		return failure->kind == NVL_AUTH_FAILURE1
			       ? "it rejects dhchap_key, or lacks the dhchap_ctrlr_key that was asked for"
			       : "it rejects dhchap_ctrlr_key";
	case NVL_AUTH_NO_HASH:
		return "it takes none of dhchap_digests";
	case NVL_AUTH_NO_GROUP:
		return "it takes none of dhchap_dhgroups";
	default:
		return "it has rejected a message";
	}
}

static struct fault expect(const struct nvl_dhchap *exchange, enum nvl_auth_kind kind)
{
	const struct nvl_auth_message *message = &exchange->message;

	if (exchange->len < NVL_AUTH_SHORT_HEADER)
		return FAULT(NVL_AUTH_BAD_PAYLOAD, WRONG_LENGTHS);
	if (message->kind == NVL_AUTH_FAILURE1 || message->kind == NVL_AUTH_FAILURE2)
		return FAULT(0, explain_peer(message));
	if (message->kind != kind)
		return FAULT(NVL_AUTH_BAD_MESSAGE, "its message is out of order");
	if (message->t_id != exchange->transaction)
		return FAULT(NVL_AUTH_BAD_PAYLOAD, "its message belongs to another transaction");
	return NO_FAULT;
}

/* Checks the lengths of a message that carries `count` hash-sized values, followed by a public value. */
static bool has_lengths(const struct nvl_dhchap *exchange, unsigned count)
{
	const struct nvl_auth_message *message = &exchange->message;

	return message->hl == nvl_hash_len(exchange->hash) &&
	       message->dhvlen == nvl_group_len(exchange->group) &&
	       exchange->len >= NVL_AUTH_LONG_HEADER + count * message->hl + message->dhvlen;
}

static struct nvl_auth_message *begin_with_values(struct nvl_dhchap *exchange, enum nvl_auth_kind kind,
						  unsigned count)
{
	unsigned hash_len = nvl_hash_len(exchange->hash), public_len = nvl_group_len(exchange->group);
	struct nvl_auth_message *message =
		begin(exchange, kind, NVL_AUTH_LONG_HEADER + count * hash_len + public_len);

	message->hl = (uint8_t)hash_len;
	message->dhvlen = (uint16_t)public_len;
	message->seqnum = exchange->sequence;
	return message;
}

/* Sequence numbers begin at random, count up, and are never 0. */
static bool draw_challenge(struct nvl_dhchap *exchange)
{
	static uint32_t last;
	uint32_t start;

	if (!nvl_random_fill(&start, sizeof(start)))
		return false;
	__atomic_compare_exchange_n(&last, &(uint32_t){ 0 }, start, false, __ATOMIC_RELAXED,
				    __ATOMIC_RELAXED);
	do
		exchange->sequence = nvl_atomic_add(last, 1);
	while (!exchange->sequence);
	return nvl_random_fill(exchange->challenge, sizeof(exchange->challenge));
}

static struct fault check_response(const struct nvl_dhchap *exchange, enum nvl_prover prover,
				   const char *mismatch)
{
	uint8_t wanted[NVL_HASH_MAX];

	if (!nvl_dhchap_prove(exchange, prover, exchange->challenge, exchange->sequence, wanted))
		return FAULT(NVL_AUTH_FAILED, BROKEN);

	int differs = CRYPTO_memcmp(wanted, exchange->message.values, nvl_hash_len(exchange->hash));

	nvl_wipe(wanted, sizeof(wanted));
	return differs ? FAULT(NVL_AUTH_FAILED, mismatch) : NO_FAULT;
}

/* `allowed` has a bit for each ID. */
static bool is_allowed(unsigned id, uint32_t allowed)
{
	return id < 32 && allowed >> id & 1;
}

static int strongest(const uint8_t *ids, unsigned count, uint32_t allowed)
{
	int best = -1;

	for (unsigned i = 0; i < count; i++)
		if (is_allowed(ids[i], allowed))
			best = NVL_MAX(best, ids[i]);
	return best;
}

static struct fault choose(struct nvl_dhchap *exchange)
{
	const struct nvl_auth_message *message = &exchange->message;
	struct nvl_auth_offer offer = { 0 };

	if (message->negotiate.sc_c)
		return FAULT(NVL_AUTH_NO_CONCATENATION, "it asks for TLS to follow, which is not offered");
	if (exchange->len < NVL_AUTH_SHORT_HEADER + message->negotiate.napd * sizeof(offer))
		return FAULT(NVL_AUTH_BAD_PAYLOAD, WRONG_LENGTHS);
	for (unsigned i = 0; i < message->negotiate.napd && offer.authid != NVL_AUTH_DHCHAP; i++)
		offer = message->negotiate.offers[i];
	if (offer.authid != NVL_AUTH_DHCHAP)
		return FAULT(NVL_AUTH_NO_PROTOCOL, "it does not offer DH-HMAC-CHAP");
	if (offer.halen > sizeof(offer.hashes) || offer.dhlen > sizeof(offer.groups))
		return FAULT(NVL_AUTH_BAD_PAYLOAD, WRONG_LENGTHS);

	int hash = strongest(offer.hashes, offer.halen, exchange->digests << 1);
	int group = strongest(offer.groups, offer.dhlen, exchange->groups);

	if (hash < 0)
		return FAULT(NVL_AUTH_NO_HASH, "it offers none of dhchap_digests");
	if (group < 0)
		return FAULT(NVL_AUTH_NO_GROUP, "it offers none of dhchap_dhgroups");
	exchange->hash = (uint8_t)hash;
	exchange->group = (uint8_t)group;
	return NO_FAULT;
}

static struct fault make_challenge(struct nvl_dhchap *exchange)
{
	struct fault fault = expect(exchange, NVL_AUTH_NEGOTIATE);

	if (!fault.reason)
		fault = choose(exchange);
	if (fault.reason)
		return fault;
	if (!draw_challenge(exchange))
		return FAULT(NVL_AUTH_FAILED, BROKEN);

	struct nvl_auth_message *message = begin_with_values(exchange, NVL_AUTH_CHALLENGE, 1);

	message->hashid = exchange->hash;
	message->dhgid = exchange->group;
	memcpy(message->values, exchange->challenge, message->hl);
	if (exchange->group && !nvl_dh_begin(exchange, message->values + message->hl))
		return FAULT(NVL_AUTH_FAILED, BROKEN);
	return NO_FAULT;
}

const char *nvl_dhchap_challenge(struct nvl_dhchap *exchange)
{
	exchange->transaction = exchange->message.t_id;
	return conclude(exchange, NVL_AUTH_FAILURE1, make_challenge(exchange));
}

static struct fault check_reply(struct nvl_dhchap *exchange)
{
	const struct nvl_auth_message *message = &exchange->message;
	struct fault fault = expect(exchange, NVL_AUTH_REPLY);

	if (fault.reason)
		return fault;
	if (!has_lengths(exchange, 2) || message->cvalid > 1)
		return FAULT(NVL_AUTH_BAD_PAYLOAD, WRONG_LENGTHS);
	if (!exchange->host_secret.len)
		return FAULT(NVL_AUTH_FAILED, "its dhchap_key was taken away, or that key's file is missing");
	if (exchange->group)
		fault.reason = nvl_dh_finish(exchange, message->values + 2 * (size_t)message->hl);
	if (fault.reason)
		return FAULT(NVL_AUTH_BAD_PAYLOAD, fault.reason);
	return check_response(exchange, NVL_PROVER_HOST, "its response does not match dhchap_key");
}

/* The controller answers the host's challenge only after the host's own response has been verified. */
static struct fault make_success(struct nvl_dhchap *exchange)
{
	struct nvl_auth_message *message = &exchange->message;
	unsigned len = nvl_hash_len(exchange->hash);
	const uint8_t *challenge = message->values + len;
	uint8_t response[NVL_HASH_MAX] = { 0 };

	exchange->is_two_way = message->cvalid;
	if (exchange->is_two_way) {
		if (!exchange->ctrlr_secret.len)
			return FAULT(NVL_AUTH_FAILED,
				     "it asks the target to prove itself, and there is no dhchap_ctrlr_key");
		if (!message->seqnum || !memcmp(challenge, exchange->challenge, len))
			return FAULT(NVL_AUTH_BAD_PAYLOAD,
				     "its challenge is the target's own, or has no sequence number");
		if (!nvl_dhchap_prove(exchange, NVL_PROVER_CTRLR, challenge, message->seqnum, response))
			return FAULT(NVL_AUTH_FAILED, BROKEN);
	}
	begin(exchange, NVL_AUTH_SUCCESS1, NVL_AUTH_LONG_HEADER + (exchange->is_two_way ? len : 0));
	message->hl = (uint8_t)len;
	message->rvalid = exchange->is_two_way;
	memcpy(message->values, response, len);
	return NO_FAULT;
}

const char *nvl_dhchap_verify_host(struct nvl_dhchap *exchange)
{
	struct fault fault = check_reply(exchange);

	return conclude(exchange, NVL_AUTH_FAILURE1, fault.reason ? fault : make_success(exchange));
}

const char *nvl_dhchap_accept_success(struct nvl_dhchap *exchange)
{
	return conclude(exchange, NVL_AUTH_FAILURE1, expect(exchange, NVL_AUTH_SUCCESS2));
}

void nvl_dhchap_negotiate(struct nvl_dhchap *exchange, uint16_t transaction)
{
	struct nvl_auth_offer offer = { .authid = NVL_AUTH_DHCHAP };

	for (uint8_t id = 0; id < 8; id++) {
		if (is_allowed(id, exchange->digests << 1))
			offer.hashes[offer.halen++] = id;
		if (is_allowed(id, exchange->groups))
			offer.groups[offer.dhlen++] = id;
	}
	exchange->transaction = transaction;
	begin(exchange, NVL_AUTH_NEGOTIATE, NVL_AUTH_SHORT_HEADER + sizeof(offer));
	exchange->message.negotiate.napd = 1;
	exchange->message.negotiate.offers[0] = offer;
}

static struct fault check_challenge(struct nvl_dhchap *exchange)
{
	const struct nvl_auth_message *message = &exchange->message;
	struct fault fault = expect(exchange, NVL_AUTH_CHALLENGE);

	if (fault.reason)
		return fault;
	if (!is_allowed(message->hashid, exchange->digests << 1))
		return FAULT(NVL_AUTH_NO_HASH, "it chose a hash that is not in dhchap_digests");
	if (!is_allowed(message->dhgid, exchange->groups))
		return FAULT(NVL_AUTH_NO_GROUP, "it chose a group that is not in dhchap_dhgroups");
	exchange->hash = message->hashid;
	exchange->group = message->dhgid;
	return has_lengths(exchange, 1) ? NO_FAULT : FAULT(NVL_AUTH_BAD_PAYLOAD, WRONG_LENGTHS);
}

static struct fault make_reply(struct nvl_dhchap *exchange)
{
	const struct nvl_auth_message theirs = exchange->message;
	size_t len = theirs.hl;

	exchange->is_two_way = exchange->ctrlr_secret.len;
	exchange->sequence = 0;
	if (exchange->is_two_way && !draw_challenge(exchange))
		return FAULT(NVL_AUTH_FAILED, BROKEN);

	struct nvl_auth_message *message = begin_with_values(exchange, NVL_AUTH_REPLY, 2);

	if (exchange->group) {
		const char *reason = nvl_dh_begin(exchange, message->values + 2 * len)
					     ? nvl_dh_finish(exchange, theirs.values + len)
					     : BROKEN;

		if (reason)
			return FAULT(NVL_AUTH_BAD_PAYLOAD, reason);
	}
	message->cvalid = exchange->is_two_way;
	if (exchange->is_two_way)
		memcpy(message->values + len, exchange->challenge, len);
	if (!nvl_dhchap_prove(exchange, NVL_PROVER_HOST, theirs.values, theirs.seqnum, message->values))
		return FAULT(NVL_AUTH_FAILED, BROKEN);
	return NO_FAULT;
}

const char *nvl_dhchap_reply(struct nvl_dhchap *exchange)
{
	struct fault fault = check_challenge(exchange);

	return conclude(exchange, NVL_AUTH_FAILURE2, fault.reason ? fault : make_reply(exchange));
}

static struct fault check_success(const struct nvl_dhchap *exchange)
{
	const struct nvl_auth_message *message = &exchange->message;
	struct fault fault = expect(exchange, NVL_AUTH_SUCCESS1);

	if (fault.reason || !exchange->is_two_way)
		return fault;
	if (!message->rvalid)
		return FAULT(NVL_AUTH_FAILED, "it did not prove that it has dhchap_ctrlr_key");
	if (message->hl != nvl_hash_len(exchange->hash) || exchange->len < NVL_AUTH_LONG_HEADER + message->hl)
		return FAULT(NVL_AUTH_BAD_PAYLOAD, WRONG_LENGTHS);
	return check_response(exchange, NVL_PROVER_CTRLR, "its response does not match dhchap_ctrlr_key");
}

const char *nvl_dhchap_verify_ctrlr(struct nvl_dhchap *exchange)
{
	struct fault fault = check_success(exchange);

	begin(exchange, NVL_AUTH_SUCCESS2, exchange->is_two_way ? NVL_AUTH_LONG_HEADER : 0);
	return conclude(exchange, NVL_AUTH_FAILURE2, fault);
}
