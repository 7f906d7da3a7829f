/* Range locks. A lock that cannot be granted waits on the newest older range that it overlaps, and nothing
 * looks at it until that one ends. Locks on the same bytes so form a chain, and each end wakes one. */
#include "bdev/range_order.h"

/* A slow write is running already, so it ranks before every lock, however late it was found. */
#define RANK_OF_LOCKS (UINT64_C(1) << 63)
/* This bounds a search. A range that has passed through the gaps of so many holders waits for the next. */
#define NEAR_MISSES_MAX 128U

/* Two ranges that both have gaps may count as overlapping when they only interleave. */
static struct nvl_range *find_holder(const struct nvl_range_order *order, const struct nvl_range *range,
				     uint64_t rank)
{
	for (unsigned near_misses = 0;; near_misses++) {
		struct nvl_interval *found =
			nvl_intervals_find(&order->holders, range->start, range->end, rank);

		if (!found)
			return NULL;

		struct nvl_range *holder = nvl_container_of(found, struct nvl_range, interval);

		if (near_misses == NEAR_MISSES_MAX || (nvl_range_touches(holder, range->start, range->end) &&
						       nvl_range_touches(range, holder->start, holder->end)))
			return holder;
		rank = found->rank;
	}
}

/* Returns true if the lock is granted. */
static bool grant_or_park(const struct nvl_range_order *order, struct nvl_range *lock)
{
	struct nvl_range *holder = find_holder(order, lock, lock->interval.rank);

	if (holder)
		nvl_list_append(&holder->waiters, &lock->waiter_link);
	lock->is_granted = !holder;
	return !holder;
}

static void deliver_grant(struct nvl_msg *msg)
{
	struct nvl_range *range = nvl_container_of(msg, struct nvl_range, grant);

	range->next(range);
}

void nvl_range_add_holder(struct nvl_range_order *order, struct nvl_range *range)
{
	nvl_assert_locked(&order->mutex);
	range->holds_back = true;
	range->interval.start = range->start;
	range->interval.end = range->end;
	range->interval.rank = ++order->last_rank | (range->is_lock ? RANK_OF_LOCKS : 0);
	nvl_list_init(&range->waiters);
	nvl_intervals_add(&order->holders, &range->interval);
	nvl_count(order->entry_count, 1);
}

void nvl_range_remove_holder(struct nvl_range_order *order, struct nvl_range *range)
{
	nvl_assert_locked(&order->mutex);
	range->holds_back = false;
	nvl_intervals_remove(&order->holders, &range->interval);
	nvl_count(order->entry_count, -1);
	nvl_list_drain(waiter, &range->waiters, struct nvl_range, waiter_link) {
		bool is_granted = grant_or_park(order, waiter);

		if (is_granted)
			nvl_post(waiter->shard->reactor, &waiter->grant, deliver_grant);
	}
}

static bool begin(struct nvl_range_shard *shard, struct nvl_range *range,
		  const struct nvl_write_origin *origin, void (*next)(struct nvl_range *range),
		  bool wants_lock)
{
	struct nvl_range_order *order = shard->order;
	bool may_start = true;

	pthread_mutex_lock(&order->mutex);

	enum nvl_write_age age = nvl_range_judge(shard, range, origin);

	if (age == NVL_WRITE_OVERTAKEN) {
		pthread_mutex_unlock(&order->mutex);
		return false;
	}
	nvl_range_enlist(shard, range);
	if (wants_lock || age == NVL_WRITE_LATE || find_holder(order, range, UINT64_MAX)) {
		nvl_range_count_in_flight(shard, 1);
		range->is_lock = true;
		range->next = next;
		nvl_range_add_holder(order, range);
		may_start = grant_or_park(order, range);
	}
	pthread_mutex_unlock(&order->mutex);
	if (may_start)
		next(range);
	return true;
}

bool nvl_range_lock(struct nvl_range_table *table, const struct nvl_reactor *reactor, struct nvl_range *range,
		    uint64_t start, uint64_t len, const struct nvl_write_origin *origin,
		    void (*next)(struct nvl_range *range))
{
	range->start = start;
	range->end = start + len;
	return begin(&table->shards[reactor->index], range, origin, next, true);
}

bool nvl_range_begin_with_mutex(struct nvl_range_shard *shard, struct nvl_range *range,
				const struct nvl_write_origin *origin, void (*next)(struct nvl_range *range))
{
	return begin(shard, range, origin, next, false);
}

void nvl_range_release(struct nvl_range *range)
{
	struct nvl_range_order *order = range->shard->order;
	bool was_lock = range->is_lock;

	pthread_mutex_lock(&order->mutex);
	nvl_assert(!was_lock || range->is_granted);
	range->is_lock = false;
	nvl_range_remove_holder(order, range);
	pthread_mutex_unlock(&order->mutex);
	if (was_lock)
		nvl_range_count_in_flight(range->shard, -1);
}

bool nvl_range_cancel(struct nvl_range *range)
{
	if (!range->is_lock)
		return false;

	struct nvl_range_order *order = range->shard->order;

	nvl_assert_on_reactor(range->shard->reactor);
	pthread_mutex_lock(&order->mutex);

	bool was_waiting = !range->is_granted;

	nvl_list_remove(&range->waiter_link);
	range->is_granted = true;
	pthread_mutex_unlock(&order->mutex);
	return was_waiting;
}
