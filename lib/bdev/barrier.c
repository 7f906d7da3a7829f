/* Barriers. On each reactor a barrier walks the list of writes once, and stops at each that it has to wait
 * for. Only the end of that write moves it on. */
#include "bdev/range_order.h"

/* Looks at the writes after `position`. */
static struct nvl_range *next_to_wait_for(const struct nvl_barrier *barrier, const struct nvl_list *position)
{
	for (struct nvl_list *link = position->next; link != &barrier->at->writes; link = link->next) {
		struct nvl_range *write = nvl_container_of(link, struct nvl_range, link);

		if (write->number > barrier->last_write)
			break;
		if (write->is_lock && barrier->ignores_locks)
			continue;
		if (NVL_MAX(write->start, barrier->start) < NVL_MIN(write->end, barrier->end))
			return write;
	}
	return NULL;
}

static void return_to_origin(struct nvl_msg *msg)
{
	struct nvl_barrier *barrier = nvl_container_of(msg, struct nvl_barrier, msg);
	const struct nvl_range_shard *origin = barrier->origin;

	barrier->done(barrier);
	/* The count falls last, because `done` may submit I/O and the disk must not look idle before that. */
	nvl_range_count_in_flight(origin, -1);
}

static void arrive(struct nvl_msg *msg);

static void wait_or_move_on(struct nvl_barrier *barrier, const struct nvl_list *position)
{
	const struct nvl_range_table *table = barrier->at->table;
	struct nvl_range *write = next_to_wait_for(barrier, position);

	if (write) {
		barrier->next_waiting = write->barriers;
		write->barriers = barrier;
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
	wait_or_move_on(barrier, &barrier->at->writes);
}

void nvl_barriers_pass(struct nvl_range *range)
{
	for (struct nvl_barrier *barrier; (barrier = range->barriers);) {
		range->barriers = barrier->next_waiting;
		wait_or_move_on(barrier, &range->link);
	}
}

static void launch(struct nvl_barrier *barrier)
{
	nvl_assert_on_reactor(barrier->origin->reactor);
	nvl_range_count_in_flight(barrier->origin, 1);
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
