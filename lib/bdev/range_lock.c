#include "bdev/range_lock.h"

#include "bdev/bdev.h"

static bool overlaps(const struct nvl_range *range, uint64_t start, uint64_t end)
{
	return NVL_MAX(range->start, start) < NVL_MIN(range->end, end);
}

static void count_in_flight(const struct nvl_range_shard *shard, int change)
{
	nvl_count(shard->table->bdev->channel[shard->reactor->index]->in_flight, (unsigned)change);
}

/* Looks at the locks that are older than `until`, or at all of them if that is NULL. */
static bool is_locked(struct nvl_range_table *table, const struct nvl_range *until, uint64_t start,
		      uint64_t end)
{
	nvl_assert_locked(&table->mutex);
	nvl_list_for_each(lock, &table->locks, struct nvl_range, lock_link) {
		if (lock == until)
			break;
		if (overlaps(lock, start, end))
			return true;
	}
	return false;
}

static bool meets_lock(struct nvl_range_table *table, uint64_t start, uint64_t len)
{
	pthread_mutex_lock(&table->mutex);

	bool meets = is_locked(table, NULL, start, start + len);

	pthread_mutex_unlock(&table->mutex);
	return meets;
}

void nvl_range_lock(struct nvl_range_table *table, const struct nvl_reactor *reactor, struct nvl_range *range,
		    uint64_t start, uint64_t len, void (*next)(struct nvl_range *range))
{
	nvl_range_enlist(&table->shards[reactor->index], range, start, len);
	count_in_flight(range->shard, 1);
	range->is_lock = true;
	range->next = next;
	pthread_mutex_lock(&table->mutex);

	bool is_granted = !is_locked(table, NULL, range->start, range->end);

	range->is_granted = is_granted;
	nvl_list_append(&table->locks, &range->lock_link);
	nvl_count(table->lock_count, 1);
	pthread_mutex_unlock(&table->mutex);
	if (is_granted)
		next(range);
}

void nvl_range_begin_among_locks(struct nvl_range_table *table, const struct nvl_reactor *reactor,
				 struct nvl_range *range, uint64_t start, uint64_t len,
				 void (*next)(struct nvl_range *range))
{
	if (meets_lock(table, start, len)) {
		nvl_range_lock(table, reactor, range, start, len, next);
		return;
	}
	nvl_range_enlist(&table->shards[reactor->index], range, start, len);
	next(range);
}

static void deliver_grant(struct nvl_msg *msg)
{
	struct nvl_range *range = nvl_container_of(msg, struct nvl_range, grant);

	range->next(range);
}

static void grant_waiters(struct nvl_range_table *table, const struct nvl_range *released)
{
	nvl_list_for_each(waiter, &table->locks, struct nvl_range, lock_link) {
		if (waiter->is_granted || !overlaps(waiter, released->start, released->end))
			continue;
		if (is_locked(table, waiter, waiter->start, waiter->end))
			continue;
		waiter->is_granted = true;
		nvl_post(waiter->shard->reactor, &waiter->grant, deliver_grant);
	}
}

void nvl_range_unlock(struct nvl_range *range)
{
	struct nvl_range_table *table = range->shard->table;

	range->is_lock = false;
	pthread_mutex_lock(&table->mutex);
	nvl_assert(range->is_granted);
	nvl_list_remove(&range->lock_link);
	nvl_count(table->lock_count, -1);
	grant_waiters(table, range);
	pthread_mutex_unlock(&table->mutex);
	count_in_flight(range->shard, -1);
}

bool nvl_range_cancel(struct nvl_range *range)
{
	if (!range->is_lock)
		return false;

	struct nvl_range_table *table = range->shard->table;

	nvl_assert_on_reactor(range->shard->reactor);
	pthread_mutex_lock(&table->mutex);

	bool was_waiting = !range->is_granted;

	range->is_granted = true; /* so that no other reactor sends it a grant */
	pthread_mutex_unlock(&table->mutex);
	return was_waiting;
}

static bool must_wait(const struct nvl_barrier *barrier)
{
	nvl_list_for_each(write, &barrier->at->writes, struct nvl_range, link) {
		if (write->number > barrier->last_write)
			break;
		if (write->is_lock && barrier->ignores_locks)
			continue;
		if (overlaps(write, barrier->start, barrier->end))
			return true;
	}
	return false;
}

static void return_to_origin(struct nvl_msg *msg)
{
	struct nvl_barrier *barrier = nvl_container_of(msg, struct nvl_barrier, msg);
	const struct nvl_range_shard *origin = barrier->origin;

	barrier->done(barrier);
	/* The count falls last, because `done` may submit I/O and the disk must not look idle before that. */
	count_in_flight(origin, -1);
}

static void arrive(struct nvl_msg *msg);

static void wait_or_move_on(struct nvl_barrier *barrier)
{
	const struct nvl_range_table *table = barrier->at->table;

	if (must_wait(barrier)) {
		nvl_list_append(&barrier->at->barriers, &barrier->link);
	} else if (barrier->at + 1 < table->shards + table->bdev->reactors->count) {
		barrier->at++;
		nvl_post(barrier->at->reactor, &barrier->msg, arrive);
	} else {
		nvl_post(barrier->origin->reactor, &barrier->msg, return_to_origin);
	}
}

/* A write that begins on this reactor from now on sees all that was published before the barrier started. */
static void arrive(struct nvl_msg *msg)
{
	struct nvl_barrier *barrier = nvl_container_of(msg, struct nvl_barrier, msg);

	barrier->last_write = barrier->at->writes_begun;
	wait_or_move_on(barrier);
}

static void resume_barriers(struct nvl_task *task)
{
	struct nvl_range_shard *shard = nvl_container_of(task, struct nvl_range_shard, resume_barriers);
	struct nvl_list waiting;

	nvl_list_take_all(&waiting, &shard->barriers);
	nvl_list_drain(barrier, &waiting, struct nvl_barrier, link)
		wait_or_move_on(barrier);
}

static void launch(struct nvl_barrier *barrier)
{
	nvl_assert_on_reactor(barrier->origin->reactor);
	count_in_flight(barrier->origin, 1);
	barrier->at = barrier->origin->table->shards;
	nvl_post(barrier->at->reactor, &barrier->msg, arrive);
}

void nvl_barrier_start(struct nvl_range_table *table, const struct nvl_reactor *reactor,
		       struct nvl_barrier *barrier, uint64_t start, uint64_t len,
		       void (*done)(struct nvl_barrier *barrier))
{
	*barrier = (struct nvl_barrier){
		.origin = &table->shards[reactor->index], .start = start, .end = start + len, .done = done
	};
	launch(barrier);
}

static void drained(struct nvl_barrier *barrier)
{
	struct nvl_range *range = nvl_container_of(barrier, struct nvl_range, drain);

	range->next(range);
}

/* Every other lock that overlaps a granted one is waiting for it, so waiting for those would deadlock. */
void nvl_range_drain(struct nvl_range *range, void (*next)(struct nvl_range *range))
{
	nvl_assert(range->is_lock);
	range->next = next;
	range->drain = (struct nvl_barrier){ .origin = range->shard,
					     .start = range->start,
					     .end = range->end,
					     .ignores_locks = true,
					     .done = drained };
	launch(&range->drain);
}

struct nvl_range_table *nvl_range_table_create(struct nvl_bdev *bdev)
{
	const struct nvl_reactors *reactors = bdev->reactors;
	struct nvl_range_table *table =
		nvl_alloc_lines(sizeof(*table) + reactors->count * sizeof(*table->shards));

	if (!table)
		return NULL;
	table->bdev = bdev;
	pthread_mutex_init(&table->mutex, NULL);
	nvl_list_init(&table->locks);
	for (unsigned i = 0; i < reactors->count; i++) {
		struct nvl_range_shard *shard = &table->shards[i];

		nvl_list_init(&shard->writes);
		nvl_list_init(&shard->barriers);
		shard->resume_barriers.run = resume_barriers;
		shard->reactor = reactors->at[i];
		shard->table = table;
	}
	return table;
}
