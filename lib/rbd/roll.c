/* The roll is an empty object with an attribute for each gateway: a random name, and its client's address. A
 * call is a notification, which each answers with its name, after a + if it holds no orphans or else a -.
 * Gateways of different releases meet here, so all of that is a stored format. */
#include "rbd/roll.h"

#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>

#define ANSWER_TIME_MIN (1 * SEC)
#define ANSWER_TIME_MAX (16 * SEC)
#define PAUSE (20 * MSEC)
/* A stall of the whole cluster makes one long call, which must not cost anyone its place. */
#define CALLS_MISSED_MIN 3U
/* Any more are dealt with once these have been. */
#define ABSENTEES_MAX 32U
#define WATCH_SECONDS 3600U
#define BLOCKLIST_SECONDS (30U * 24 * 3600)

struct absentees {
	unsigned count;
	struct absentee {
		char name[NVL_UUID_TEXT_SIZE], address[128];
		uint64_t since;
		unsigned calls_missed;
	} at[ABSENTEES_MAX];
};

static void answer(void *arg, uint64_t call, uint64_t watch, NVL_UNUSED uint64_t caller,
		   NVL_UNUSED void *data, NVL_UNUSED size_t data_len)
{
	struct nvl_roll *roll = arg;
	char text[1 + NVL_UUID_TEXT_SIZE];
	int len = snprintf(text, sizeof(text), "%c%s", roll->has_orphans(roll) ? '-' : '+', roll->own_name);

	nvl_ceph.rados_notify_ack(roll->image->pool, roll->object, call, watch, text, len);
}

/* The sign before that name, or 0. */
static char answer_of(const char *name, const char *answers, size_t len)
{
	const char *found = len ? memmem(answers + 1, len - 1, name, strlen(name)) : NULL;

	if (!found)
		return 0;
	return found[-1];
}

/* With the lock held. */
static void queue_call(struct nvl_roll *roll)
{
	if (roll->is_queued || roll->is_leaving)
		return;
	roll->is_queued = nvl_workers_submit(&roll->caller, &roll->job);
	if (!roll->is_queued) {
		roll->failure = -EAGAIN;
		roll->failed_at = nvl_clock_now();
	}
}

static void note_broken_watch(void *arg, NVL_UNUSED uint64_t watch, NVL_UNUSED int error)
{
	struct nvl_roll *roll = arg;

	pthread_mutex_lock(&roll->lock);
	nvl_store(roll->watch_broke, true);
	queue_call(roll);
	pthread_mutex_unlock(&roll->lock);
}

static void unwatch(struct nvl_roll *roll)
{
	if (roll->watch)
		nvl_ceph.rados_unwatch2(roll->image->pool, roll->watch);
	roll->watch = 0;
}

static int watch(struct nvl_roll *roll)
{
	uint64_t cookie;
	int rc = nvl_ceph.rados_watch3(roll->image->pool, roll->object, &cookie, answer, note_broken_watch,
				       WATCH_SECONDS, roll);

	roll->watch = rc ? 0 : cookie;
	return rc;
}

static void note_absence(struct absentees *now, const struct absentees *before, const char *name,
			 const char *address, size_t address_len)
{
	struct absentee *absentee = &now->at[now->count++];

	*absentee = (struct absentee){ .since = nvl_clock_now() };
	for (unsigned i = 0; i < before->count; i++)
		if (!strcmp(before->at[i].name, name))
			*absentee = before->at[i];
	absentee->calls_missed++;
	NVL_TEXT_COPY(absentee->name, name);
	snprintf(absentee->address, sizeof(absentee->address), "%.*s", (int)address_len, address);
}

static int compare_with_roll(struct nvl_roll *roll, const char *answers, size_t answers_len,
			     struct absentees *absent)
{
	const struct absentees before = *absent;
	rados_xattrs_iter_t entries;
	const char *name, *address;
	bool has_own_name = false;
	struct nvl_uuid parsed;
	size_t len;
	int rc = nvl_ceph.rados_getxattrs(roll->image->pool, roll->object, &entries);

	if (rc)
		return rc;
	absent->count = 0;
	while (!(rc = nvl_ceph.rados_getxattrs_next(entries, &name, &address, &len)) && name) {
		if (!strcmp(name, roll->own_name))
			has_own_name = true;
		else if (absent->count < ABSENTEES_MAX && strlen(name) == NVL_UUID_TEXT_SIZE - 1 &&
			 nvl_uuid_parse(name, &parsed) && answer_of(name, answers, answers_len) != '+')
			note_absence(absent, &before, name, address ?: "", len);
	}
	nvl_ceph.rados_getxattrs_end(entries);
	return rc || has_own_name ? rc : -ENOENT;
}

static int call_once(struct nvl_roll *roll, struct absentees *absent)
{
	char *answers = NULL;
	size_t len = 0;
	int rc = 0;

	if (__atomic_exchange_n(&roll->watch_broke, false, __ATOMIC_ACQ_REL) || !roll->watch) {
		unwatch(roll);
		rc = watch(roll);
	}
	if (!rc)
		rc = nvl_ceph.rados_notify2(roll->image->pool, roll->object, "", 0, roll->answer_time / MSEC,
					    &answers, &len);

	uint64_t asked_at = nvl_clock_now();

	if (!rc || rc == -ETIMEDOUT)
		rc = compare_with_roll(roll, answers, len, absent);

	/* Its own answer takes the same way, and so does reading the roll. If Ceph is slow, nobody is to
	 * blame. */
	bool is_fair =
		answer_of(roll->own_name, answers, len) && nvl_clock_now() - asked_at < roll->answer_time / 8;

	for (unsigned i = 0; !is_fair && i < absent->count; i++)
		absent->at[i].calls_missed = 0;
	if (!rc)
		roll->answer_time = is_fair ? NVL_MAX(roll->answer_time / 2, ANSWER_TIME_MIN)
					    : NVL_MIN(2 * roll->answer_time, ANSWER_TIME_MAX);
	nvl_ceph.rados_buffer_free(answers);
	return rc;
}

/* Without the number of one client, an address would stand for all those of its machine. */
static bool is_one_client(const char *address)
{
	const char *number = strrchr(address, '/');

	return number && strtoull(number + 1, NULL, 10) && !strpbrk(address, "\"\\") &&
	       nvl_text_is_printable(address);
}

static int fence(struct nvl_roll *roll, struct absentee *absentee)
{
	const struct nvl_rbd_place *place = &roll->image->place;
	int rc = 0;

	if (is_one_client(absentee->address)) {
		rc = nvl_ceph.rados_blocklist_add(roll->image->connection->rados, absentee->address,
						  BLOCKLIST_SECONDS);
		if (!rc)
			nvl_warn("image '%s/%s': the gateway at %s is silent, or holds writes of a host that "
				 "has left it; it is now on Ceph's blocklist",
				 place->pool_name, place->rbd_name, absentee->address);
	}
	if (!rc)
		rc = nvl_ceph.rados_rmxattr(roll->image->pool, roll->object, absentee->name);
	return rc == -ENODATA ? 0 : rc;
}

/* Whoever has left the roll may have been fenced. An OSD learns of that before it serves a client that has.
 */
static int learn_of_fences(struct nvl_roll *roll)
{
	uint64_t version = nvl_ceph.rados_get_last_version(roll->image->pool);
	int rc = version == roll->version_seen
			 ? 0
			 : nvl_ceph.rados_wait_for_latest_osdmap(roll->image->connection->rados);

	if (!rc)
		roll->version_seen = version;
	return rc;
}

/* Gives the start of the call at which nobody was missing. */
static int call_until_complete(struct nvl_roll *roll, uint64_t *began)
{
	struct absentees absent = { 0 };

	while (!nvl_load(roll->is_leaving)) {
		*began = nvl_clock_now();

		int rc = call_once(roll, &absent);

		if (!rc && !absent.count)
			return learn_of_fences(roll);
		for (struct absentee *one = absent.at; !rc && one < absent.at + absent.count; one++)
			if (one->calls_missed >= CALLS_MISSED_MIN &&
			    nvl_clock_now() - one->since >= NVL_ROLL_GRACE)
				rc = fence(roll, one);
		if (rc)
			return rc;
		nvl_clock_sleep(PAUSE);
	}
	return -ECANCELED;
}

static void run_call(struct nvl_list *job)
{
	struct nvl_roll *roll = nvl_container_of(job, struct nvl_roll, job);
	struct nvl_error err;
	uint64_t began = 0;

	pthread_mutex_lock(&roll->lock);
	roll->is_queued = false;
	roll->is_calling = true;
	roll->called_at = nvl_clock_now();
	pthread_cond_broadcast(&roll->changed);
	pthread_mutex_unlock(&roll->lock);

	int rc = call_until_complete(roll, &began);

	if (rc && rc != -ECANCELED)
		nvl_rbd_image_fail(roll->image, "fence the lost gateways of", rc, &err);
	if (rc == -ENOENT || rc == NVL_RBD_FENCED) {
		rc = NVL_RBD_FENCED;
		roll->struck_off(roll);
	} else if (rc && rc != -ECANCELED) {
		nvl_log_limited(NVL_LOG_ERROR, "%s. Its I/O fails meanwhile", err.message);
		nvl_clock_sleep(NVL_ROLL_HOLDS); /* hosts send it again at once */
	}
	pthread_mutex_lock(&roll->lock);
	if (rc) {
		roll->failure = rc;
		roll->failed_at = nvl_clock_now();
	} else {
		nvl_store(roll->holds_until, began + NVL_ROLL_HOLDS);
	}
	roll->is_calling = false;
	pthread_cond_broadcast(&roll->changed);
	pthread_mutex_unlock(&roll->lock);
}

void nvl_roll_call(struct nvl_roll *roll)
{
	pthread_mutex_lock(&roll->lock);
	if (!roll->is_calling)
		queue_call(roll);
	pthread_mutex_unlock(&roll->lock);
}

int nvl_roll_await(struct nvl_roll *roll, uint64_t arrived, uint64_t patience)
{
	if (likely(arrived + NVL_ROLL_HOLDS / 2 <= nvl_load(roll->holds_until)))
		return 0;
	nvl_roll_call(roll); /* early, so that steady I/O never waits for it */
	pthread_mutex_lock(&roll->lock);

	int rc = 0;

	while (!rc && arrived > roll->holds_until) {
		struct timespec overdue = nvl_timespec(roll->called_at + patience);

		if (arrived <= roll->failed_at)
			rc = roll->failure;
		else if (!roll->is_calling && !roll->is_queued)
			queue_call(roll);
		else if (!roll->is_calling)
			pthread_cond_wait(&roll->changed, &roll->lock);
		else if (nvl_clock_now() >= roll->called_at + patience)
			rc = -ETIMEDOUT;
		else
			pthread_cond_clockwait(&roll->changed, &roll->lock, CLOCK_MONOTONIC, &overdue);
	}
	pthread_mutex_unlock(&roll->lock);
	return rc;
}

/* It signs before it watches, and leaves the other way round: only the roll leads to a dead client's watch.
 */
int nvl_roll_join(struct nvl_roll *roll, struct nvl_error *err)
{
	struct nvl_rbd_image *image = roll->image;
	struct nvl_uuid name;
	char *address = NULL;

	nvl_uuid_random(&name);
	nvl_uuid_format(&name, roll->own_name);
	snprintf(roll->object, sizeof(roll->object), "nvlane_gateways.%s", image->place.identity.image_id);
	pthread_mutex_init(&roll->lock, NULL);
	pthread_cond_init(&roll->changed, NULL);
	nvl_workers_init(&roll->caller, "nvl-roll", 1, run_call);
	roll->answer_time = ANSWER_TIME_MIN;
	roll->is_signed = true;

	int rc = nvl_ceph.rados_getaddrs(image->connection->rados, &address);

	if (!rc)
		rc = nvl_ceph.rados_setxattr(image->pool, roll->object, roll->own_name, address,
					     strlen(address));
	free(address);
	if (!rc)
		rc = watch(roll);
	return rc ? nvl_rbd_image_fail(image, "write to the pool of", rc, err) : 0;
}

void nvl_roll_leave(struct nvl_roll *roll)
{
	if (!roll->is_signed)
		return;
	pthread_mutex_lock(&roll->lock);
	nvl_store(roll->is_leaving, true);
	pthread_mutex_unlock(&roll->lock);
	nvl_workers_stop(&roll->caller);
	unwatch(roll);
	nvl_ceph.rados_watch_flush(roll->image->connection->rados);
	nvl_ceph.rados_rmxattr(roll->image->pool, roll->object, roll->own_name);
}
