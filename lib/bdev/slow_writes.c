/* Keeps an old write from undoing a newer one when the target cannot know that its host has given it up.
 *
 * A host whose path dies silently waits for a timeout, and then writes again on another path. So only writes
 * that have been under way for a while are a danger, and the others need no coordination:
 *
 * - A reactor that has writes running reviews them once a period. One that it finds for the second time is
 *   slow, and from then on holds back later writes to its bytes, as a lock does.
 * - A stalled reactor reviews nothing. So each reactor takes a lease before it lets writes pass, which lasts
 *   only until another reactor would be overdue. Whoever finds one overdue holds back all writes to the disk
 *   until that review has taken place.
 * - A write can also grow old before it begins: unread in a socket, or held for a disk. Its blocks were not
 *   known then, so it is refused if another writer has written anywhere on the disk much later.
 * - A write whose data is slow to come is watched, and is refused if another writer has written its blocks.
 *
 * With a period of 40 ms, an old write cannot land after one that arrived 500 ms later. */
#include "bdev/range_order.h"

#include "util/clock.h"

/* In periods. A review is overdue when a write may have been running this long without being found slow. */
#define OVERDUE 3
/* In periods. The record of the last writes may be two periods behind, which adds to this. */
#define MUCH_LATER 10

static void review(struct nvl_range_shard *shard, uint64_t now, bool all_are_slow)
{
	struct nvl_range_order *order = shard->order;
	bool is_late = shard->catch_all.holds_back || now >= shard->reviewed_at + 2 * order->review_period;
	uint64_t last_slow = all_are_slow || is_late ? shard->writes_begun : shard->begun_at_review;
	bool has_fresh_writes = false;

	nvl_assert_on_reactor(shard->reactor);
	for (struct nvl_list *link = shard->writes.prev; link != &shard->writes; link = link->prev) {
		struct nvl_range *write = nvl_container_of(link, struct nvl_range, link);

		if (write->number <= shard->settled)
			break;
		if (!write->holds_back && write->number <= last_slow)
			nvl_range_add_holder(order, write);
		has_fresh_writes |= !write->holds_back;
	}
	if (shard->catch_all.holds_back)
		nvl_range_remove_holder(order, &shard->catch_all);
	shard->settled = last_slow;
	shard->unsettled_since = has_fresh_writes ? shard->reviewed_at : 0;
	shard->reviewed_at = now;
	shard->begun_at_review = shard->writes_begun;
	shard->lease_length = 0;
	if (has_fresh_writes)
		nvl_timer_arm(&shard->reactor->timers, &shard->review, now + order->review_period);
	else
		nvl_timer_cancel(&shard->reactor->timers, &shard->review);
}

void nvl_range_review_is_due(struct nvl_timer *timer)
{
	struct nvl_range_shard *shard = nvl_container_of(timer, struct nvl_range_shard, review);

	pthread_mutex_lock(&shard->order->mutex);
	review(shard, nvl_clock_now(), false);
	pthread_mutex_unlock(&shard->order->mutex);
}

/* Only its own reactor can tell which blocks a shard is writing. Its timer is armed, so it soon will. */
static void hold_back_all(struct nvl_range_shard *shard)
{
	if (shard->unsettled_since && !shard->catch_all.holds_back)
		nvl_range_add_holder(shard->order, &shard->catch_all);
}

void nvl_range_settle(struct nvl_range_table *table, const struct nvl_reactor *owner,
		      const struct nvl_reactor *caller)
{
	struct nvl_range_shard *shard = &table->shards[owner->index];

	pthread_mutex_lock(&shard->order->mutex);
	if (owner != caller)
		hold_back_all(shard);
	else if (shard->unsettled_since)
		review(shard, nvl_clock_now(), true);
	pthread_mutex_unlock(&shard->order->mutex);
}

/* Returns the time until which no shard of the table can become overdue. */
static uint64_t check_reviews(struct nvl_range_table *table, uint64_t now)
{
	uint64_t until = UINT64_MAX;

	for (unsigned i = 0; i < table->bdev->reactors->count; i++) {
		struct nvl_range_shard *shard = &table->shards[i];
		uint64_t overdue_at = shard->unsettled_since + OVERDUE * shard->order->review_period;

		if (overdue_at > now)
			until = NVL_MIN(until, shard->unsettled_since ? overdue_at : UINT64_MAX);
		else
			hold_back_all(shard);
	}
	return until;
}

static void renew_lease(struct nvl_range_shard *shard, uint64_t now)
{
	uint64_t period = shard->order->review_period;

	if (shard->unsettled_since && now >= shard->review.due)
		review(shard, now, false);
	if (!shard->unsettled_since) {
		shard->unsettled_since = shard->reviewed_at = now;
		nvl_timer_arm(&shard->reactor->timers, &shard->review, now + period);
	}

	uint64_t end = shard->review.due;

	nvl_list_for_each(table, &shard->order->tables, struct nvl_range_table, link) {
		uint64_t until = check_reviews(table, now);

		end = NVL_MIN(end, until);
	}
	shard->lease_start = now - NVL_MIN(now - 1, period); /* never 0, which stands for no time */
	shard->lease_length = end - shard->lease_start;
	shard->lease_writer = shard; /* which is no writer */
}

static void record_write(struct nvl_range_order *order, const void *writer, uint64_t arrived_at)
{
	struct nvl_last_write *last = order->last_writes, write = { writer, arrived_at };

	if (arrived_at > last[0].arrived_at) {
		if (writer != last[0].writer)
			last[1] = last[0];
		last[0] = write;
	} else if (arrived_at > last[1].arrived_at && writer != last[0].writer) {
		last[1] = write;
	}
}

void nvl_range_get_last_writes(struct nvl_range_table *table, struct nvl_last_write writes[NVL_LAST_WRITES])
{
	pthread_mutex_lock(&table->order->mutex);
	memcpy(writes, table->order->last_writes, sizeof(table->order->last_writes));
	pthread_mutex_unlock(&table->order->mutex);
}

void nvl_range_add_last_writes(struct nvl_range_table *table,
			       const struct nvl_last_write writes[NVL_LAST_WRITES])
{
	pthread_mutex_lock(&table->order->mutex);
	for (unsigned i = 0; i < NVL_LAST_WRITES; i++)
		record_write(table->order, writes[i].writer, writes[i].arrived_at);
	pthread_mutex_unlock(&table->order->mutex);
}

static bool has_much_later_write(const struct nvl_range_order *order, const struct nvl_write_origin *origin)
{
	const struct nvl_last_write *other =
		&order->last_writes[order->last_writes[0].writer == origin->writer];

	return other->arrived_at >= origin->earliest + MUCH_LATER * order->review_period;
}

/* The writes that pass under a lease are not recorded, so the lease covers only a writer that is on record.
 * Two are as good as all, because then every writer finds another one there. */
static void extend_lease(struct nvl_range_shard *shard, const void *writer)
{
	if (shard->lease_writer != writer)
		shard->lease_writer = shard->lease_writer == shard ? writer : NULL;
}

void nvl_range_watch(struct nvl_range_table *table, struct nvl_range *range, uint64_t start, uint64_t len,
		     const void *writer)
{
	struct nvl_range_order *order = range->watched_in = table->order;

	pthread_mutex_lock(&order->mutex);
	range->writer = writer;
	range->is_overtaken = false;
	range->interval = (struct nvl_interval){ start, start + len, ++order->last_rank };
	nvl_intervals_add(&order->watched, &range->interval);
	nvl_count(order->entry_count, 1);
	order->references++;
	pthread_mutex_unlock(&order->mutex);
}

/* An overtaken range is counted until here, so that it cannot begin without the mutex. */
static void end_watch(struct nvl_range_order *order, struct nvl_range *range)
{
	if (!range->is_overtaken)
		nvl_intervals_remove(&order->watched, &range->interval);
	nvl_count(order->entry_count, -1);
	range->watched_in = NULL;
}

void nvl_range_unwatch(struct nvl_range *range)
{
	struct nvl_range_order *order = range->watched_in;

	if (!order)
		return;
	pthread_mutex_lock(&order->mutex);
	end_watch(order, range);
	nvl_range_order_put(order);
}

static void overtake_watched(struct nvl_range_order *order, const struct nvl_range *write, const void *writer)
{
	uint64_t limit = UINT64_MAX;

	for (struct nvl_interval *found;
	     (found = nvl_intervals_find(&order->watched, write->start, write->end, limit));) {
		struct nvl_range *watched = nvl_container_of(found, struct nvl_range, interval);

		limit = found->rank;
		watched->is_overtaken =
			watched->writer != writer && nvl_range_touches(write, found->start, found->end);
		if (watched->is_overtaken)
			nvl_intervals_remove(&order->watched, found);
	}
}

enum nvl_write_age nvl_range_judge(struct nvl_range_shard *shard, struct nvl_range *range,
				   const struct nvl_write_origin *origin)
{
	struct nvl_range_order *order = shard->order;
	uint64_t now = nvl_clock_now();
	bool was_watched = range->watched_in;

	nvl_assert_locked(&order->mutex);
	nvl_assert(!was_watched || range->watched_in == order);
	if (was_watched) {
		end_watch(order, range);
		order->references--; /* the table has another */
	}
	if (now - shard->lease_start >= shard->lease_length)
		renew_lease(shard, now);
	if (!origin)
		return NVL_WRITE_FRESH;
	if ((was_watched && range->is_overtaken) || has_much_later_write(order, origin))
		return NVL_WRITE_OVERTAKEN;
	record_write(order, origin->writer, origin->latest);
	overtake_watched(order, range, origin->writer);
	if (was_watched || origin->earliest < shard->lease_start)
		return NVL_WRITE_LATE;
	extend_lease(shard, origin->writer);
	return NVL_WRITE_FRESH;
}
