/* The member list is an empty object with one attribute for each gateway. The attribute's name is a random
 * UUID, and its value is the address of the gateway's Ceph client.
 *
 * A check consists of rounds. Each round sends a notification to the object's watchers. messages.h has the
 * formats of that request and of the members' replies.
 *
 * Gateways of different releases share an image, so none of these formats may change. */
#include "rbd/membership.h"

#include "util/assert.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>

#define REPLY_TIMEOUT_MIN (1 * SEC)
#define REPLY_TIMEOUT_MAX (16 * SEC)
#define ROUND_INTERVAL (20 * MSEC)
/* A stall of the whole cluster makes one round very long. That alone must not get a member fenced. */
#define ROUNDS_MISSED_MIN 3U
/* Further suspects are handled after these have been fenced. */
#define SUSPECTS_MAX 32U
/* Ceph's client pings a watch every 5 s. */
#define WATCH_SILENCE_MAX (8 * SEC)
#define WATCH_SECONDS 3600U
#define BLOCKLIST_SECONDS (30U * 24 * 3600)

struct suspects {
	unsigned count;
	struct suspect {
		char name[NVL_UUID_TEXT_SIZE], address[128];
		uint64_t since;
		unsigned rounds_missed;
	} at[SUSPECTS_MAX];
};

static void send_reply(struct nvl_membership *membership, struct nvl_notification notification,
		       enum nvl_rbd_reply reply)
{
	char text[NVL_RBD_MESSAGE_SIZE];
	int len = nvl_rbd_format_reply(reply, membership->own_name, text);

	nvl_ceph.rados_notify_ack(membership->image->pool, membership->object, notification.id,
				  notification.watch, text, len);
}

static void on_request(void *arg, uint64_t notify_id, uint64_t watch, NVL_UNUSED uint64_t notifier,
		       void *data, size_t len)
{
	struct nvl_membership *membership = arg;
	const struct nvl_notification notification = { notify_id, watch };
	struct nvl_rbd_request request;
	bool is_legacy = !nvl_rbd_parse_request(data, len, &request);
	enum nvl_rbd_reply reply = NVL_REPLY_YES;

	if (is_legacy || strcmp(request.name, membership->own_name) != 0)
		reply = nvl_token_hear(&membership->token, is_legacy ? NULL : &request, notification,
				       membership->has_orphans(membership));
	if (reply != NVL_REPLY_NONE)
		send_reply(membership, notification, reply);
}

bool nvl_membership_hand_over(struct nvl_membership *membership)
{
	struct nvl_token_grants grants;
	bool has_granted = nvl_token_hand_over(&membership->token, &grants);

	for (unsigned i = 0; i < grants.count; i++)
		send_reply(membership, grants.at[i], NVL_REPLY_YES);
	return has_granted;
}

static void queue_check(struct nvl_membership *membership)
{
	nvl_assert_locked(&membership->lock);
	if (membership->is_queued || membership->is_leaving)
		return;
	membership->is_queued = nvl_workers_submit(&membership->checker, &membership->job);
	if (!membership->is_queued) {
		membership->failure = -EAGAIN;
		membership->failed_at = nvl_clock_now();
	}
}

static void on_watch_error(void *arg, NVL_UNUSED uint64_t watch, NVL_UNUSED int error)
{
	struct nvl_membership *membership = arg;

	pthread_mutex_lock(&membership->lock);
	nvl_store(membership->watch_broke, true);
	queue_check(membership);
	pthread_mutex_unlock(&membership->lock);
}

static void set_watch(struct nvl_membership *membership, uint64_t cookie)
{
	pthread_mutex_lock(&membership->lock);
	membership->watch = cookie;
	pthread_mutex_unlock(&membership->lock);
}

static void unwatch(struct nvl_membership *membership)
{
	uint64_t cookie = membership->watch;

	set_watch(membership, 0);
	if (cookie)
		nvl_ceph.rados_unwatch2(membership->image->pool, cookie);
}

bool nvl_membership_is_silent(struct nvl_membership *membership)
{
	int milliseconds = -ENOTCONN;

	pthread_mutex_lock(&membership->lock);
	if (membership->watch)
		milliseconds = nvl_ceph.rados_watch_check(membership->image->pool, membership->watch);
	pthread_mutex_unlock(&membership->lock);
	return milliseconds < 0 || (uint64_t)milliseconds * MSEC > WATCH_SILENCE_MAX;
}

static int watch(struct nvl_membership *membership)
{
	uint64_t cookie;

	nvl_assert(!membership->watch);

	int rc = nvl_ceph.rados_watch3(membership->image->pool, membership->object, &cookie, on_request,
				       on_watch_error, WATCH_SECONDS, membership);

	set_watch(membership, rc ? 0 : cookie);
	return rc;
}

static int repair_watch(struct nvl_membership *membership)
{
	bool is_broken = __atomic_exchange_n(&membership->watch_broke, false, __ATOMIC_ACQ_REL);

	if (membership->watch && !is_broken)
		return 0;
	unwatch(membership);
	return watch(membership);
}

/* A member that was a suspect in the previous round keeps its history. */
static void add_suspect(struct suspects *suspects, const struct suspects *previous, const char *name,
			const char *address, size_t address_len)
{
	if (suspects->count == SUSPECTS_MAX)
		return;

	struct suspect *suspect = &suspects->at[suspects->count++];

	*suspect = (struct suspect){ .since = nvl_clock_now() };
	for (unsigned i = 0; i < previous->count; i++)
		if (!strcmp(previous->at[i].name, name))
			*suspect = previous->at[i];
	suspect->rounds_missed++;
	NVL_TEXT_COPY(suspect->name, name);
	snprintf(suspect->address, sizeof(suspect->address), "%.*s", (int)address_len, address);
}

static bool is_member_name(const char *name)
{
	struct nvl_uuid uuid;

	return strlen(name) == NVL_UUID_TEXT_SIZE - 1 && nvl_uuid_parse(name, &uuid);
}

/* Compares the replies with the member list. Fails with ENOENT if this gateway is not on the list. */
static int find_suspects(struct nvl_membership *membership, struct nvl_token_round *round,
			 struct suspects *suspects)
{
	const struct suspects previous = *suspects;
	rados_xattrs_iter_t members;
	bool is_member = false;
	int rc = nvl_ceph.rados_getxattrs(membership->image->pool, membership->object, &members);

	if (rc)
		return rc;
	suspects->count = 0;
	for (;;) {
		const char *name, *address;
		size_t address_len;

		rc = nvl_ceph.rados_getxattrs_next(members, &name, &address, &address_len);
		if (rc || !name)
			break;
		is_member |= !strcmp(name, membership->own_name);
		if (!strcmp(name, membership->own_name) || !is_member_name(name))
			continue;

		enum nvl_rbd_reply reply = nvl_rbd_reply_of(&round->replies, name);

		round->must_ask_again |= reply == NVL_REPLY_NOT_YET;
		round->has_legacy_members |= nvl_rbd_has_legacy_reply(&round->replies, name);
		if (reply == NVL_REPLY_NONE || reply == NVL_REPLY_SUSPECT)
			add_suspect(suspects, &previous, name, address ?: "", address_len);
	}
	nvl_ceph.rados_getxattrs_end(members);
	if (rc)
		return rc;
	return is_member ? 0 : -ENOENT;
}

static int send_request(struct nvl_membership *membership, struct nvl_token_round *round)
{
	char text[NVL_RBD_MESSAGE_SIZE];

	nvl_token_begin_round(&membership->token, &round->request);

	int len = nvl_rbd_format_request(&round->request, text);

	return nvl_ceph.rados_notify2(membership->image->pool, membership->object, text, len,
				      membership->reply_timeout / MSEC, &round->replies.data,
				      &round->replies.len);
}

static int poll_members(struct nvl_membership *membership, struct nvl_token_round *round,
			struct suspects *suspects)
{
	uint64_t timeout = membership->reply_timeout;
	int rc = repair_watch(membership) ?: send_request(membership, round);
	uint64_t read_began_at = nvl_clock_now();

	if (!rc || rc == -ETIMEDOUT)
		rc = find_suspects(membership, round, suspects);

	/* If this gateway's own reply is missing, or the list took long to read, then Ceph itself is slow.
	 * Such a round does not count against any member, and the next round allows more time. */
	bool has_own_reply = nvl_rbd_reply_of(&round->replies, membership->own_name) != NVL_REPLY_NONE;
	bool ceph_is_slow = !has_own_reply || nvl_clock_now() - read_began_at >= timeout / 8;

	for (unsigned i = 0; ceph_is_slow && i < suspects->count; i++)
		suspects->at[i].rounds_missed = 0;
	if (!rc)
		membership->reply_timeout = ceph_is_slow ? NVL_MIN(2 * timeout, REPLY_TIMEOUT_MAX)
							 : NVL_MAX(timeout / 2, REPLY_TIMEOUT_MIN);
	return rc;
}

/* An address ends in a nonce, as in 192.0.2.1:0/1234. Without a nonce, or with 0, a blocklist entry would
 * cover every client on that machine. Ceph puts the address into a JSON command without escaping it. */
static bool is_safe_to_blocklist(const char *address)
{
	const char *slash = strrchr(address, '/');

	if (!slash || !strtoull(slash + 1, NULL, 10))
		return false;
	return !strpbrk(address, "\"\\") && nvl_text_is_printable(address);
}

static int fence(struct nvl_membership *membership, struct suspect *suspect)
{
	const struct nvl_rbd_image *image = membership->image;
	int rc;

	if (is_safe_to_blocklist(suspect->address)) {
		rc = nvl_ceph.rados_blocklist_add(image->connection->rados, suspect->address,
						  BLOCKLIST_SECONDS);
		if (rc)
			return rc;
		nvl_warn("image '%s/%s': the gateway at %s is silent, or holds writes of a host that has "
			 "left it; it is now on Ceph's blocklist",
			 image->spec.pool_name, image->spec.rbd_name, suspect->address);
	}
	rc = nvl_ceph.rados_rmxattr(image->pool, membership->object, suspect->name);
	return rc == -ENODATA ? 0 : rc; /* Another gateway may have removed it first. */
}

static int fence_overdue_suspects(struct nvl_membership *membership, struct suspects *suspects)
{
	int rc = 0;

	for (unsigned i = 0; !rc && i < suspects->count; i++) {
		struct suspect *suspect = &suspects->at[i];
		bool grace_is_over = nvl_clock_now() - suspect->since >= NVL_MEMBERSHIP_GRACE;

		if (grace_is_over && suspect->rounds_missed >= ROUNDS_MISSED_MIN)
			rc = fence(membership, suspect);
	}
	return rc;
}

/* If the member list has changed, another gateway may have fenced a member. The blocklist is part of the OSD
 * map, and an OSD gets a client's version of the map before it serves that client. So once this gateway has
 * the latest map, no OSD accepts a fenced member's write after one of this gateway's. */
static int refresh_osd_map(struct nvl_membership *membership)
{
	uint64_t version = nvl_ceph.rados_get_last_version(membership->image->pool);

	if (version == membership->version_seen)
		return 0;

	int rc = nvl_ceph.rados_wait_for_latest_osdmap(membership->image->connection->rados);

	if (!rc)
		membership->version_seen = version;
	return rc;
}

static int run_round(struct nvl_membership *membership, struct suspects *suspects)
{
	struct nvl_token_round round = { 0 };
	int rc = poll_members(membership, &round, suspects);

	if (!rc && !suspects->count)
		rc = refresh_osd_map(membership);
	if (!rc && !suspects->count) {
		const struct nvl_rbd_request *request = &round.request;

		nvl_token_end_round(&membership->token, &round);
		if (round.must_ask_again)
			nvl_clock_sleep(ROUND_INTERVAL);
		else if (request->ticket || !nvl_host_set_is_empty(&request->hosts))
			membership->on_token_change(membership);
	}
	nvl_ceph.rados_buffer_free(round.replies.data);
	return rc;
}

/* Runs rounds until one finds no suspect, and stores the time at which that round began. */
static int check_members(struct nvl_membership *membership, uint64_t *round_began_at)
{
	struct suspects suspects = { 0 };

	while (!nvl_load(membership->is_leaving)) {
		*round_began_at = nvl_clock_now();

		int rc = run_round(membership, &suspects);

		if (rc || !suspects.count)
			return rc;
		rc = fence_overdue_suspects(membership, &suspects);
		if (rc)
			return rc;
		nvl_clock_sleep(ROUND_INTERVAL);
	}
	return -ECANCELED;
}

/* Returns the error with which the waiting I/O fails. */
static int report_failed_check(struct nvl_membership *membership, int rc)
{
	struct nvl_error err;

	nvl_token_give_up(&membership->token);
	nvl_membership_hand_over(membership);
	nvl_rbd_image_fail(membership->image, "fence the lost gateways of", rc, &err);
	if (rc == -ENOENT || rc == NVL_RBD_FENCED) {
		membership->on_fenced(membership);
		return NVL_RBD_FENCED;
	}
	nvl_log_limited(NVL_LOG_ERROR, "%s. Its I/O fails meanwhile", err.message);
	/* Hosts retry failed I/O at once. The pause keeps that from becoming a busy loop. */
	nvl_clock_sleep(NVL_MEMBERSHIP_LEASE);
	return rc;
}

static void run_check(struct nvl_list *job)
{
	struct nvl_membership *membership = nvl_container_of(job, struct nvl_membership, job);
	uint64_t round_began_at = 0;

	pthread_mutex_lock(&membership->lock);
	nvl_assert(membership->is_queued && !membership->is_checking);
	membership->is_queued = false;
	membership->is_checking = true;
	membership->check_began_at = nvl_clock_now();
	pthread_cond_broadcast(&membership->changed);
	pthread_mutex_unlock(&membership->lock);

	int rc = check_members(membership, &round_began_at);

	if (rc && rc != -ECANCELED)
		rc = report_failed_check(membership, rc);
	pthread_mutex_lock(&membership->lock);
	if (rc) {
		membership->failure = rc;
		membership->failed_at = nvl_clock_now();
	} else {
		nvl_store(membership->lease_end, round_began_at + NVL_MEMBERSHIP_LEASE);
	}
	membership->is_checking = false;
	if (!rc && nvl_token_needs_round(&membership->token))
		queue_check(membership);
	pthread_cond_broadcast(&membership->changed);
	pthread_mutex_unlock(&membership->lock);
}

void nvl_membership_start_check(struct nvl_membership *membership)
{
	pthread_mutex_lock(&membership->lock);
	if (!membership->is_checking)
		queue_check(membership);
	pthread_mutex_unlock(&membership->lock);
}

int nvl_membership_await_lease(struct nvl_membership *membership, uint64_t arrived, uint64_t timeout,
			       const bool *is_cancelled)
{
	nvl_assert_may_block();
	/* The lease is renewed when half of it is left, so that steady I/O never waits for a check. */
	if (likely(arrived + NVL_MEMBERSHIP_LEASE / 2 <= nvl_load(membership->lease_end)))
		return 0;
	nvl_membership_start_check(membership);
	pthread_mutex_lock(&membership->lock);
	nvl_assert(!membership->is_leaving);

	int rc = 0;

	while (!rc && arrived > membership->lease_end) {
		uint64_t deadline = membership->check_began_at + timeout;
		struct timespec until = nvl_timespec(deadline);

		if (nvl_load(*is_cancelled))
			rc = -ECANCELED;
		else if (arrived <= membership->failed_at)
			rc = membership->failure;
		else if (!membership->is_checking && !membership->is_queued)
			queue_check(membership);
		else if (!membership->is_checking)
			pthread_cond_wait(&membership->changed, &membership->lock);
		else if (nvl_clock_now() >= deadline)
			rc = -ETIMEDOUT;
		else
			pthread_cond_clockwait(&membership->changed, &membership->lock, CLOCK_MONOTONIC,
					       &until);
	}
	pthread_mutex_unlock(&membership->lock);
	return rc;
}

void nvl_membership_wake(struct nvl_membership *membership)
{
	pthread_mutex_lock(&membership->lock);
	pthread_cond_broadcast(&membership->changed);
	pthread_mutex_unlock(&membership->lock);
}

/* Returns true if the list could be read, and has no other member. */
static bool is_alone(struct nvl_membership *membership)
{
	struct nvl_token_round silence = { 0 };
	struct suspects others = { 0 };
	int rc = find_suspects(membership, &silence, &others);

	return (!rc || rc == -ENOENT) && !others.count;
}

/* A gateway adds itself to the list before it watches the object, and leaves in the opposite order. A dead
 * client's watch delays every notification, and the others can fence that client only if it is listed. */
int nvl_membership_join(struct nvl_membership *membership, struct nvl_error *err)
{
	struct nvl_rbd_image *image = membership->image;
	struct nvl_uuid name;
	char *address = NULL;

	nvl_assert(!membership->must_leave && !image->spec.read_only);
	nvl_uuid_random(&name);
	nvl_uuid_format(&name, membership->own_name);
	snprintf(membership->object, sizeof(membership->object), "nvlane_gateways.%s",
		 image->spec.identity.image_id);
	pthread_mutex_init(&membership->lock, NULL);
	pthread_cond_init(&membership->changed, NULL);
	nvl_workers_init(&membership->checker, "nvl-members", 1, run_check);
	nvl_token_init(&membership->token, membership->own_name);
	membership->reply_timeout = REPLY_TIMEOUT_MIN;
	membership->must_leave = true;

	int rc = nvl_ceph.rados_getaddrs(image->connection->rados, &address);

	if (!rc)
		rc = nvl_ceph.rados_setxattr(image->pool, membership->object, membership->own_name, address,
					     strlen(address));
	free(address);
	if (!rc)
		rc = watch(membership);

	/* With the token from the start, a gateway that is alone never has to ask a host. */
	bool has_no_peers = rc ? false : is_alone(membership);

	if (image->spec.has_heard_hosts || (image->spec.has_old_hosts && !has_no_peers))
		nvl_token_hear_all_hosts(&membership->token);
	if (has_no_peers)
		nvl_token_take_alone(&membership->token);
	return rc ? nvl_rbd_image_fail(image, "write to the pool of", rc, err) : 0;
}

/* The version makes this fail if another gateway has joined since the list was read. */
static void remove_list_if_empty(struct nvl_membership *membership)
{
	rados_ioctx_t pool = membership->image->pool;

	if (!is_alone(membership))
		return;

	rados_write_op_t operation = nvl_ceph.rados_create_write_op();

	nvl_ceph.rados_write_op_assert_version(operation, nvl_ceph.rados_get_last_version(pool));
	nvl_ceph.rados_write_op_remove(operation);
	nvl_ceph.rados_write_op_operate(operation, pool, membership->object, NULL, 0);
	nvl_ceph.rados_release_write_op(operation);
}

void nvl_membership_leave(struct nvl_membership *membership)
{
	const struct nvl_rbd_image *image = membership->image;

	nvl_assert(!image->handle); /* Nobody could fence a write that came after this. */
	if (!membership->must_leave)
		return;
	pthread_mutex_lock(&membership->lock);
	nvl_store(membership->is_leaving, true);
	pthread_mutex_unlock(&membership->lock);
	nvl_workers_stop(&membership->checker);
	unwatch(membership);
	nvl_ceph.rados_watch_flush(image->connection->rados);

	int rc = nvl_ceph.rados_rmxattr(image->pool, membership->object, membership->own_name);

	if (!rc)
		remove_list_if_empty(membership);
}
