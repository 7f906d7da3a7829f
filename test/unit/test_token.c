/* The write token of Ceph's gateways, in a model that delays, reorders and times out their messages. Members
 * also join at any moment. The requests and the replies pass through their real formats. */
#include "unit.h"

#if NVL_WITH_RBD

#include "rbd/token.h"

#include <stdio.h>

#define MEMBERS 4U
#define STEPS 3000U

static struct member {
	struct nvl_token token;
	char name[NVL_UUID_TEXT_SIZE];
	bool has_joined, is_in_round, wants_to_write;
	unsigned writes, writes_done;
	uint64_t round_id;
	struct nvl_rbd_request request;
	enum nvl_rbd_reply replies[MEMBERS];
	bool was_listed[MEMBERS], has_read_list;
	/* The request that each other member has sent to this one. It can outlive its round. */
	struct {
		uint64_t round_id;
		char text[NVL_RBD_MESSAGE_SIZE];
	} inbox[MEMBERS];
} members[MEMBERS];

static void reply(unsigned from, struct nvl_notification to, enum nvl_rbd_reply answer)
{
	struct member *asker = &members[to.watch];

	if (asker->is_in_round && !asker->has_read_list && asker->round_id == to.id)
		asker->replies[from] = answer;
}

static void begin_round(unsigned self)
{
	struct member *member = &members[self];

	member->is_in_round = true;
	member->has_read_list = false;
	member->round_id++;
	memset(member->replies, 0, sizeof(member->replies));
	nvl_token_begin_round(&member->token, &member->request);
	for (unsigned i = 0; i < MEMBERS; i++) {
		if (i == self || !members[i].has_joined)
			continue;
		members[i].inbox[self].round_id = member->round_id;
		nvl_rbd_format_request(&member->request, members[i].inbox[self].text);
	}
}

static void deliver(unsigned self, unsigned from)
{
	struct member *member = &members[self];
	struct nvl_notification notification = { member->inbox[from].round_id, from };
	const char *text = member->inbox[from].text;
	struct nvl_rbd_request request;

	if (!notification.id)
		return;
	member->inbox[from].round_id = 0;
	CHECK(nvl_rbd_parse_request(text, strlen(text), &request));
	reply(self, notification, nvl_token_hear(&member->token, &request, notification, false));
}

/* Ends the wait for replies, if all have come or if it may time out. */
static void read_list(unsigned self, bool may_time_out)
{
	struct member *member = &members[self];
	bool is_complete = true;

	for (unsigned i = 0; i < MEMBERS; i++) {
		member->was_listed[i] = i != self && members[i].has_joined;
		is_complete &= !member->was_listed[i] || member->replies[i];
	}
	member->has_read_list = is_complete || may_time_out;
}

static void end_round(struct member *member)
{
	char packed[MEMBERS * NVL_RBD_MESSAGE_SIZE];
	struct nvl_token_round round = { .request = member->request, .replies.data = packed };

	member->is_in_round = false;
	for (unsigned i = 0; i < MEMBERS; i++) {
		if (!member->was_listed[i])
			continue;
		if (!member->replies[i])
			return;
		round.must_ask_again |= member->replies[i] != NVL_REPLY_YES;
		round.replies.len += (size_t)nvl_rbd_format_reply(member->replies[i], members[i].name,
								  packed + round.replies.len);
	}
	nvl_token_end_round(&member->token, &round);
}

static void review(unsigned self)
{
	struct member *member = &members[self];
	struct nvl_token_grants grants;

	if (member->wants_to_write && nvl_token_begin_write(&member->token, NULL) == NVL_WRITE_BEGINS) {
		member->wants_to_write = false;
		member->writes++;
		for (unsigned i = 0; i < MEMBERS; i++)
			CHECK(i == self || !members[i].writes);
	}
	nvl_token_end_reservation(&member->token, UINT64_MAX, 0);
	nvl_token_hand_over(&member->token, &grants);
	for (unsigned i = 0; i < grants.count; i++)
		reply(self, grants.at[i], NVL_REPLY_YES);
}

static void advance_round(unsigned self)
{
	struct member *member = &members[self];

	if (!member->is_in_round && nvl_token_needs_round(&member->token))
		begin_round(self);
	else if (member->is_in_round && !member->has_read_list)
		read_list(self, !random_below(8));
	else if (member->is_in_round && !random_below(6))
		end_round(member);
}

static void take_step(bool adds_writes)
{
	unsigned self = random_below(MEMBERS), action = random_below(8);
	struct member *member = &members[self];

	if (!member->has_joined) {
		member->has_joined = !random_below(20);
	} else if (action < 4) {
		deliver(self, action);
	} else if (action == 4) {
		member->wants_to_write |= adds_writes;
	} else if (action == 5) {
		review(self);
	} else if (action == 6) {
		advance_round(self);
	} else if (member->writes && !random_below(2)) {
		member->writes--;
		member->writes_done++;
		nvl_token_end_write(&member->token);
	}
}

static bool has_work(void)
{
	for (unsigned i = 0; i < MEMBERS; i++)
		if (members[i].wants_to_write || members[i].writes)
			return true;
	return false;
}

TEST(one_member_writes_at_a_time_and_every_write_ends)
{
	unsigned writes_done = 0;

	for (unsigned run = 1; run <= 400; run++) {
		for (unsigned i = 0; i < MEMBERS; i++) {
			members[i] = (struct member){ .has_joined = !i };
			snprintf(members[i].name, sizeof(members[i].name),
				 "%u0000000-0000-0000-0000-000000000000", MEMBERS - i);
			nvl_token_init(&members[i].token, members[i].name);
		}
		for (unsigned step = 0; step < STEPS; step++)
			take_step(true);
		for (unsigned step = 0; step < 100 * STEPS && has_work(); step++)
			take_step(false);
		CHECK(!has_work());
		for (unsigned i = 0; i < MEMBERS; i++)
			writes_done += members[i].writes_done;
	}
	CHECK(writes_done > 400 * MEMBERS);
}

TEST(a_malformed_request_counts_as_a_legacy_one)
{
	static const char good[] =
		"10000000-0000-0000-0000-000000000000 a 1 2 3 ffffffffffffffff later fields";
	struct nvl_rbd_request request;

	CHECK(nvl_rbd_parse_request(good, strlen(good), &request));
	CHECK(request.ticket == 10 && request.hosts.words[0] == 1 && request.hosts.words[3] == UINT64_MAX);
	for (size_t len = 0; len <= (size_t)(strchr(good, 'f') - good); len++)
		CHECK(!nvl_rbd_parse_request(good, len, &request));
}

#endif
