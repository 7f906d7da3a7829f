#include "rbd/token.h"

#include "util/clock.h"
#include "util/text.h"

/* A holder that has been asked keeps taking writes for a slice of time, so that handovers do not use up all
 * of it. The slice lasts as long as the first write took, which includes fetching the image's exclusive lock.
 */
#define SLICE_MIN (10 * MSEC)
#define SLICE_MAX (200 * MSEC)
/* A host that does not answer keeps the other members waiting for about this long, and only once. */
#define RESERVATION_MAX (400 * MSEC)
/* A holder asks to be fenced if its writes keep another member waiting for this long. That is before the
 * waiting member's Linux hosts time out. */
#define DRAIN_MAX (20 * SEC)

static unsigned bit_of(uint32_t host_hash, unsigned which)
{
	return (host_hash >> (16 * which)) % NVL_HOST_SET_BITS;
}

static bool has_bit(const struct nvl_host_set *set, unsigned bit)
{
	return set->words[bit / 64] >> (bit % 64) & 1;
}

static bool has_host(const struct nvl_host_set *set, uint32_t host_hash)
{
	return has_bit(set, bit_of(host_hash, 0)) && has_bit(set, bit_of(host_hash, 1));
}

static void add_host(struct nvl_host_set *set, uint32_t host_hash)
{
	for (unsigned which = 0; which < 2; which++)
		set->words[bit_of(host_hash, which) / 64] |= UINT64_C(1) << (bit_of(host_hash, which) % 64);
}

static void add_hosts(struct nvl_host_set *set, const struct nvl_host_set *others)
{
	for (size_t i = 0; i < NVL_COUNT(set->words); i++)
		set->words[i] |= others->words[i];
}

void nvl_token_init(struct nvl_token *token, const char *own_name)
{
	*token = (struct nvl_token){ .own_name = own_name, .was_granted = true };
	pthread_mutex_init(&token->lock, NULL);
}

static bool takes_new_writes(const struct nvl_token *token)
{
	if (!token->waiter_count || token->is_reserved)
		return true;
	return token->writes && (!token->slice_end || nvl_clock_now() < token->slice_end);
}

static enum nvl_token_verdict judge_unaskable_host(struct nvl_token *token, struct nvl_bdev_origin *origin)
{
	uint64_t first_wrote_at = nvl_load(origin->first_wrote_at);
	uint64_t wrote_elsewhere_until = NVL_MIN(token->heard_until[bit_of(origin->host_hash, 0)],
						 token->heard_until[bit_of(origin->host_hash, 1)]);

	if (first_wrote_at && first_wrote_at < wrote_elsewhere_until)
		return NVL_WRITE_IS_STALE;
	if (!has_host(&token->announced, origin->host_hash)) {
		add_host(&token->to_announce, origin->host_hash);
		return NVL_WRITE_NEEDS_ROUND;
	}
	if (!first_wrote_at)
		nvl_store(origin->first_wrote_at, nvl_clock_now());
	return NVL_WRITE_BEGINS;
}

static enum nvl_token_verdict want_token(struct nvl_token *token, const struct nvl_bdev_origin *origin)
{
	/* A host that owes an answer may be dead. Fetching the token for it would only delay the others. */
	if (origin && nvl_load(origin->asked_at))
		return NVL_WRITE_NEEDS_HOST;
	if (origin && !nvl_load(origin->can_be_asked))
		add_host(&token->to_announce, origin->host_hash);
	if (!token->ticket)
		token->ticket = ++token->highest_ticket;
	return NVL_WRITE_NEEDS_ROUND;
}

static enum nvl_token_verdict judge(struct nvl_token *token, struct nvl_bdev_origin *origin)
{
	if (token->is_paused)
		return NVL_WRITE_WAITS;
	if (!token->is_held)
		return want_token(token, origin);
	if (!takes_new_writes(token))
		return NVL_WRITE_WAITS;
	if (!origin)
		return NVL_WRITE_BEGINS;
	if (!nvl_load(origin->can_be_asked))
		return judge_unaskable_host(token, origin);
	return nvl_load(origin->present_at) > token->exclusive_since ? NVL_WRITE_BEGINS
								     : NVL_WRITE_NEEDS_HOST;
}

enum nvl_token_verdict nvl_token_begin_write(struct nvl_token *token, struct nvl_bdev_origin *origin)
{
	pthread_mutex_lock(&token->lock);

	enum nvl_token_verdict verdict = judge(token, origin);

	token->writes += verdict == NVL_WRITE_BEGINS;
	pthread_mutex_unlock(&token->lock);
	return verdict;
}

bool nvl_token_end_write(struct nvl_token *token)
{
	pthread_mutex_lock(&token->lock);
	nvl_assert(token->is_held && token->writes);
	token->writes--;
	if (!token->slice_end) {
		uint64_t now = nvl_clock_now();

		token->slice_end = now + NVL_MIN(NVL_MAX(now - token->acquired_at, SLICE_MIN), SLICE_MAX);
	}

	bool is_drained = token->waiter_count && !token->writes;

	pthread_mutex_unlock(&token->lock);
	return is_drained;
}

void nvl_token_pause(struct nvl_token *token, bool is_paused)
{
	pthread_mutex_lock(&token->lock);
	token->is_paused = is_paused;
	pthread_mutex_unlock(&token->lock);
}

bool nvl_token_has_writes(struct nvl_token *token)
{
	pthread_mutex_lock(&token->lock);

	bool has_writes = token->writes;

	pthread_mutex_unlock(&token->lock);
	return has_writes;
}

bool nvl_token_begin_split_pair(struct nvl_token *token)
{
	pthread_mutex_lock(&token->lock);
	nvl_assert(token->writes && !token->has_split_pair);

	bool is_atomic = !token->has_legacy_members;

	token->has_split_pair = is_atomic;
	pthread_mutex_unlock(&token->lock);
	return is_atomic;
}

void nvl_token_end_split_pair(struct nvl_token *token)
{
	pthread_mutex_lock(&token->lock);
	token->has_split_pair = false;
	pthread_mutex_unlock(&token->lock);
}

static bool reservation_is_over(const struct nvl_token *token)
{
	return nvl_clock_now() - token->acquired_at >= RESERVATION_MAX;
}

void nvl_token_end_reservation(struct nvl_token *token, uint64_t reviewed_at, uint64_t asked_at)
{
	pthread_mutex_lock(&token->lock);
	if (reservation_is_over(token) || (reviewed_at > token->acquired_at && asked_at < token->acquired_at))
		token->is_reserved = false;
	pthread_mutex_unlock(&token->lock);
}

static bool must_wait(const struct nvl_token *token, const struct nvl_rbd_request *request)
{
	if (token->is_held)
		return token->writes || (token->is_reserved && !reservation_is_over(token));
	if (!token->ticket)
		return false;
	if (token->ticket != request->ticket)
		return token->ticket < request->ticket;
	return strcmp(token->own_name, request->name) < 0;
}

static void grant(struct nvl_token *token, const struct nvl_rbd_request *request)
{
	nvl_assert(!token->writes);
	token->is_held = token->is_reserved = false;
	token->was_granted = true;
	token->announced = (struct nvl_host_set){ 0 };
	add_hosts(&token->heard, &request->hosts);
	if (token->grantee_count < NVL_TOKEN_WAITERS_MAX)
		NVL_TEXT_COPY(token->grantees[token->grantee_count], request->name);
	token->grantee_count = NVL_MIN(token->grantee_count + 1, NVL_TOKEN_WAITERS_MAX + 1);
}

static struct nvl_token_waiter *find_waiter(struct nvl_token *token, const char *name)
{
	for (unsigned i = 0; i < token->waiter_count; i++)
		if (!strcmp(token->waiters[i].request.name, name))
			return &token->waiters[i];
	return NULL;
}

static void remove_waiter(struct nvl_token *token, struct nvl_token_waiter *waiter)
{
	*waiter = token->waiters[--token->waiter_count];
}

/* The reply to a member's first request is put off, so that it comes as soon as the token is free. If that
 * request times out, the next ones are answered at once, or this member would look dead. */
static enum nvl_rbd_reply hear_token_request(struct nvl_token *token, const struct nvl_rbd_request *request,
					     struct nvl_notification notification)
{
	struct nvl_token_waiter *waiter = find_waiter(token, request->name);

	token->highest_ticket = NVL_MAX(token->highest_ticket, request->ticket);
	if (!must_wait(token, request)) {
		if (waiter)
			remove_waiter(token, waiter);
		grant(token, request);
		return NVL_REPLY_YES;
	}
	if (waiter) {
		bool is_overdue = token->writes && nvl_clock_now() - waiter->since >= DRAIN_MAX;

		waiter->request = *request;
		waiter->is_answered = true;
		return is_overdue ? NVL_REPLY_SUSPECT : NVL_REPLY_NOT_YET;
	}
	if (token->waiter_count == NVL_TOKEN_WAITERS_MAX)
		return NVL_REPLY_NOT_YET;
	token->waiters[token->waiter_count++] = (struct nvl_token_waiter){ .request = *request,
									   .notification = notification,
									   .since = nvl_clock_now() };
	return NVL_REPLY_NONE;
}

enum nvl_rbd_reply nvl_token_hear(struct nvl_token *token, const struct nvl_rbd_request *request,
				  struct nvl_notification notification, bool has_orphans)
{
	enum nvl_rbd_reply reply = NVL_REPLY_YES;

	pthread_mutex_lock(&token->lock);
	if (has_orphans) {
		reply = NVL_REPLY_SUSPECT;
	} else if (request && request->ticket) {
		reply = hear_token_request(token, request, notification);
	} else if (request) {
		add_hosts(&token->heard, &request->hosts);
	} else {
		/* A legacy member that has just joined does not write before this check has succeeded. */
		token->has_legacy_members = token->heard_legacy_member = true;
		if (token->has_split_pair)
			reply = NVL_REPLY_SUSPECT;
	}
	pthread_mutex_unlock(&token->lock);
	return reply;
}

bool nvl_token_hand_over(struct nvl_token *token, struct nvl_token_grants *grants)
{
	bool has_granted = false;

	grants->count = 0;
	pthread_mutex_lock(&token->lock);
	for (unsigned i = token->waiter_count; i-- > 0;) {
		struct nvl_token_waiter *waiter = &token->waiters[i];

		if (must_wait(token, &waiter->request))
			continue;
		grant(token, &waiter->request);
		has_granted = true;
		if (!waiter->is_answered)
			grants->at[grants->count++] = waiter->notification;
		remove_waiter(token, waiter);
	}
	pthread_mutex_unlock(&token->lock);
	return has_granted;
}

bool nvl_token_needs_round(struct nvl_token *token)
{
	pthread_mutex_lock(&token->lock);

	bool is_needed = token->ticket || (token->is_held && !nvl_host_set_is_empty(&token->to_announce));

	pthread_mutex_unlock(&token->lock);
	return is_needed;
}

void nvl_token_begin_round(struct nvl_token *token, struct nvl_rbd_request *request)
{
	pthread_mutex_lock(&token->lock);
	*request = (struct nvl_rbd_request){ .ticket = token->ticket };
	NVL_TEXT_COPY(request->name, token->own_name);
	if (token->ticket || token->is_held)
		request->hosts = token->to_announce;
	token->grantee_count = 0;
	token->heard_legacy_member = false;
	pthread_mutex_unlock(&token->lock);
}

/* A member that went first has replied only after its writes had ended. But one that has just joined may have
 * gone first without hearing this round's request at all. */
static bool all_grantees_have_finished(const struct nvl_token *token, const struct nvl_rbd_replies *replies)
{
	if (token->grantee_count > NVL_TOKEN_WAITERS_MAX)
		return false;
	for (unsigned i = 0; i < token->grantee_count; i++)
		if (nvl_rbd_reply_of(replies, token->grantees[i]) != NVL_REPLY_YES)
			return false;
	return true;
}

static void acquire(struct nvl_token *token)
{
	token->is_held = true;
	token->ticket = token->slice_end = 0;
	token->acquired_at = nvl_clock_now();
	if (token->was_granted)
		token->exclusive_since = token->acquired_at;
	token->was_granted = false;
	for (unsigned bit = 0; bit < NVL_HOST_SET_BITS; bit++)
		if (has_bit(&token->heard, bit))
			token->heard_until[bit] = token->acquired_at;
	token->heard = (struct nvl_host_set){ 0 };
}

void nvl_token_end_round(struct nvl_token *token, const struct nvl_token_round *round)
{
	pthread_mutex_lock(&token->lock);
	token->has_legacy_members = round->has_legacy_members || token->heard_legacy_member;
	if (round->request.ticket && !round->must_ask_again &&
	    all_grantees_have_finished(token, &round->replies)) {
		acquire(token);
		token->is_reserved = true;
	}
	if (token->is_held) {
		add_hosts(&token->announced, &round->request.hosts);
		for (size_t i = 0; i < NVL_COUNT(token->announced.words); i++)
			token->to_announce.words[i] &= ~token->announced.words[i];
	}
	pthread_mutex_unlock(&token->lock);
}

void nvl_token_hear_all_hosts(struct nvl_token *token)
{
	pthread_mutex_lock(&token->lock);
	memset(&token->heard, 0xff, sizeof(token->heard));
	pthread_mutex_unlock(&token->lock);
}

bool nvl_token_has_heard_hosts(struct nvl_token *token)
{
	pthread_mutex_lock(&token->lock);

	bool has_heard = !nvl_host_set_is_empty(&token->heard) ||
			 !nvl_all_zero(token->heard_until, sizeof(token->heard_until));

	pthread_mutex_unlock(&token->lock);
	return has_heard;
}

void nvl_token_take_alone(struct nvl_token *token)
{
	pthread_mutex_lock(&token->lock);
	if (!token->grantee_count) /* Another member may have joined since the list was read. */
		acquire(token);
	pthread_mutex_unlock(&token->lock);
}

void nvl_token_give_up(struct nvl_token *token)
{
	pthread_mutex_lock(&token->lock);
	token->ticket = 0;
	token->to_announce = (struct nvl_host_set){ 0 };
	pthread_mutex_unlock(&token->lock);
}
