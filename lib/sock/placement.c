#include "sock/placement.h"

#include <stdlib.h>

/* A connection becomes busy when it receives BUSY_RECEIVES times in one review period. It stays busy until it
 * has been below that for BUSY_HOLD. */
#define BUSY_RECEIVES 4
#define BUSY_HOLD (3 * SEC)
/* An imbalance must last this long before a connection moves, because the reactors notice the same change of
 * load at different times. */
#define IMBALANCE_TIME (NVL_PLACE_PERIOD * 3 / 2)
/* A new ID takes effect when two reviews in a row have seen it. If a connection keeps changing its ID, each
 * change after the first FREE_CHANGES doubles the number of reviews needed. The count of changes is reset
 * once the ID has been stable for a while. */
#define OBSERVATIONS 2U
#define FREE_CHANGES 3U
#define MAX_DOUBLINGS 6U
#define STABLE_TIME (10 * SEC)
/* Load counts 1.5 times as much on a reactor that is not on the NIC's NUMA node. */
#define NEAR_COST 2U
#define FAR_COST 3U
/* A queue is split only after whole queues have had the time to make room for it. */
#define SPLIT_TIME (IMBALANCE_TIME + NVL_PLACE_PERIOD)
/* A split queue must fit for this long before it is grouped again. Each regrouping doubles the time, so that
 * a load which comes and goes leaves the queue split. The doublings are forgotten after REGROUP_MEMORY. */
#define REGROUP_TIME SEC
#define REGROUP_MEMORY (300 * SEC)

/* The connections that share an ID. */
struct nvl_place_queue {
	struct nvl_list link, members;
	struct nvl_place_unit unit; /* its load counts the members even while the queue is split */
	bool is_split;
	unsigned recent_regroupings;
	uint64_t regrouped_at;
	uint64_t wrong_since; /* since when `is_split` should have the other value, or 0 */
};

void nvl_placement_init(struct nvl_placement *placement)
{
	memset(placement, 0, sizeof(*placement));
	pthread_mutex_init(&placement->lock, NULL);
	nvl_list_init(&placement->queues);
}

void nvl_placement_add_reactor(struct nvl_placement *placement, const cpu_set_t *cpus, int node, bool usable)
{
	placement->reactor[placement->count++] =
		(struct nvl_place_reactor){ .usable = usable, .node = node, .cpus = *cpus };
	placement->usable_count += usable;
}

static void add_load(struct nvl_place_load *load, struct nvl_place_load change, int sign)
{
	load->connections += (unsigned)sign * change.connections;
	load->busy += (unsigned)sign * change.busy;
}

static struct nvl_place_unit *unit_of(struct nvl_place *place)
{
	return place->queue && !place->queue->is_split ? &place->queue->unit : &place->alone;
}

static struct nvl_place_load as_one_unit(struct nvl_place_load load)
{
	return (struct nvl_place_load){ load.connections > 0, load.busy > 0 };
}

static void count_connection(struct nvl_placement *placement, struct nvl_place *place, int sign)
{
	struct nvl_place_load one = { 1, place->busy };
	const struct nvl_place_unit *whole = place->queue ? &place->queue->unit : &place->alone;
	struct nvl_place_reactor *reactor = &placement->reactor[unit_of(place)->reactor];

	nvl_assert_locked(&placement->lock);
	add_load(&placement->units, as_one_unit(whole->load), -1);
	add_load(&place->alone.load, one, sign);
	if (place->queue)
		add_load(&place->queue->unit.load, one, sign);
	add_load(&placement->units, as_one_unit(whole->load), 1);
	add_load(&placement->total, one, sign);
	add_load(&reactor->load, one, sign);
	if (unit_of(place) != &place->alone)
		add_load(&reactor->grouped, one, sign);
	nvl_count(placement->epoch, 1);
}

/* Returns how many of `total` connections whole queues may bring to one reactor in the automatic mode: a
 * third more than the average, rounded up. */
static unsigned reactor_limit(const struct nvl_placement *placement, unsigned total)
{
	unsigned thirds = 3 * NVL_MAX(placement->usable_count, 1U);

	return (4 * total + thirds - 1) / thirds;
}

/* Returns the load that reactor `index` would have with `unit` on it. A queue of the automatic mode counts
 * only other whole queues, because single connections make way for it. */
static struct nvl_place_load load_with(const struct nvl_placement *placement,
				       const struct nvl_place_unit *unit, unsigned index)
{
	const struct nvl_place_reactor *reactor = &placement->reactor[index];
	struct nvl_place_load load = unit->may_split ? reactor->grouped : reactor->load;

	if (index != unit->reactor)
		add_load(&load, unit->load, 1);
	return load;
}

static bool overloads(const struct nvl_placement *placement, const struct nvl_place_unit *unit,
		      unsigned index)
{
	return unit->may_split && unit->load.busy &&
	       load_with(placement, unit, index).busy > reactor_limit(placement, placement->total.busy);
}

/* Returns the weighted load that reactor `index` would have with `unit` on it. For a busy unit only busy
 * connections count, and for an idle unit all connections do. */
static unsigned cost(const struct nvl_placement *placement, const struct nvl_place_unit *unit, unsigned index)
{
	struct nvl_place_load load = load_with(placement, unit, index);
	bool near = unit->node < 0 || placement->reactor[index].node == unit->node;

	return (unit->load.busy ? load.busy : load.connections + !unit->load.connections) *
	       (near ? NEAR_COST : FAR_COST);
}

static unsigned best_reactor(const struct nvl_placement *placement, const struct nvl_place_unit *unit)
{
	uint64_t lowest = UINT64_MAX;
	unsigned best = 0;

	for (unsigned i = 0; i < placement->count; i++) {
		const struct nvl_place_reactor *reactor = &placement->reactor[i];
		bool suits = NVL_PLACE_IS_CPU(unit->id)
				     ? CPU_ISSET(NVL_PLACE_CPU_OF(unit->id), &reactor->cpus)
				     : !overloads(placement, unit, i);
		bool stays = i == unit->reactor;

		/* The criteria, from the most important to the least. The current reactor wins a tie, so that
		 * every move is an improvement. */
		uint64_t rank = (uint64_t)!suits << 63 | (uint64_t)cost(placement, unit, i) << 33 |
				(uint64_t)!stays << 32 | NVL_MIN(reactor->load.busy, 0xffffU) << 16 |
				NVL_MIN(reactor->load.connections, 0xffffU);

		if (reactor->usable && rank < lowest) {
			lowest = rank;
			best = i;
		}
	}
	return best;
}

/* Returns whether keeping together a queue of `size` connections would leave a reactor idle, or is too much
 * for any reactor. There are `total` connections in `units` units. */
static bool is_too_large(const struct nvl_placement *placement, unsigned size, unsigned total, unsigned units)
{
	return size > 1 &&
	       (units < NVL_MIN(placement->usable_count, total) || size > reactor_limit(placement, total));
}

/* Idle connections count too, so that they are already spread when they all become busy. */
static bool should_split(const struct nvl_placement *placement, const struct nvl_place_unit *unit)
{
	const struct nvl_place_load *total = &placement->total, *units = &placement->units;

	if (is_too_large(placement, unit->load.connections, total->connections, units->connections) ||
	    is_too_large(placement, unit->load.busy, total->busy, units->busy))
		return true;
	for (unsigned i = 0; i < placement->count; i++)
		if (placement->reactor[i].usable && !overloads(placement, unit, i))
			return false;
	return true;
}

/* The connections of a queue that is split start where they are, and are then balanced one by one. */
static void set_split(struct nvl_placement *placement, struct nvl_place_queue *queue, bool is_split)
{
	unsigned reactor = is_split ? queue->unit.reactor : best_reactor(placement, &queue->unit);

	nvl_list_for_each(member, &queue->members, struct nvl_place, queue_link)
		count_connection(placement, member, -1);
	queue->is_split = is_split;
	queue->unit.reactor = is_split ? NVL_MAX_REACTORS : reactor;
	queue->unit.misplaced_since = queue->wrong_since = 0;
	nvl_list_for_each(member, &queue->members, struct nvl_place, queue_link) {
		member->alone.reactor = reactor;
		member->alone.misplaced_since = 0;
		count_connection(placement, member, 1);
	}
}

/* Returns NULL if there is no memory. The connection is then placed by itself. */
static struct nvl_place_queue *find_or_add_queue(struct nvl_placement *placement,
						 const struct nvl_place *place)
{
	nvl_list_for_each(known, &placement->queues, struct nvl_place_queue, link)
		if (known->unit.id == place->id && known->unit.may_split == place->is_automatic)
			return known;

	struct nvl_place_queue *queue = malloc(sizeof(*queue));

	if (!queue)
		return NULL;
	*queue = (struct nvl_place_queue){
		.unit = { .id = place->id, .node = place->alone.node, .may_split = place->is_automatic }
	};
	nvl_list_init(&queue->members);
	nvl_list_append(&placement->queues, &queue->link);
	return queue;
}

/* `reactor` is where the connection is now, or NVL_MAX_REACTORS for a new one. */
static void join(struct nvl_placement *placement, struct nvl_place *place, uint32_t id, unsigned reactor)
{
	bool is_new = reactor == NVL_MAX_REACTORS;

	place->id = id;
	place->queue = id ? find_or_add_queue(placement, place) : NULL;

	struct nvl_place_queue *queue = place->queue;

	/* A new connection does not wait for a review, so that it starts on the right reactor. */
	if (is_new && queue && queue->unit.may_split && !queue->is_split &&
	    is_too_large(placement, queue->unit.load.connections + 1, placement->total.connections + 1,
			 placement->units.connections))
		set_split(placement, queue, true);

	struct nvl_place_unit *unit = unit_of(place);

	if (!unit->load.connections) {
		unit->reactor = reactor;
		unit->misplaced_since = 0;
		if (is_new || !place->is_automatic)
			unit->reactor = best_reactor(placement, unit);
	}
	if (queue)
		nvl_list_append(&queue->members, &place->queue_link);
	count_connection(placement, place, 1);
}

static void leave(struct nvl_placement *placement, struct nvl_place *place)
{
	struct nvl_place_queue *queue = place->queue;

	count_connection(placement, place, -1);
	place->queue = NULL;
	if (!queue)
		return;
	nvl_list_remove(&place->queue_link);
	if (nvl_list_empty(&queue->members)) {
		nvl_list_remove(&queue->link);
		free(queue);
	}
}

/* Notes what the connection's owner may read without the lock. Returns the connection's reactor. */
static unsigned conclude(struct nvl_place *place)
{
	const struct nvl_place_queue *queue = place->queue;

	place->is_grouped = queue && !queue->is_split;
	place->times_change = queue && queue->wrong_since && queue->members.next == &place->queue_link;
	return unit_of(place)->reactor;
}

unsigned nvl_place_add(struct nvl_placement *placement, struct nvl_place *place, uint32_t id, int node,
		       bool is_automatic)
{
	*place = (struct nvl_place){ .alone.node = node, .is_automatic = is_automatic };
	pthread_mutex_lock(&placement->lock);
	join(placement, place, id, NVL_MAX_REACTORS);

	unsigned reactor = conclude(place);

	pthread_mutex_unlock(&placement->lock);
	return reactor;
}

void nvl_place_keep(struct nvl_placement *placement, struct nvl_place *place, unsigned reactor)
{
	pthread_mutex_lock(&placement->lock);
	if (placement->reactor[reactor].usable && unit_of(place)->load.connections == 1) {
		count_connection(placement, place, -1);
		unit_of(place)->reactor = reactor;
		count_connection(placement, place, 1);
	}
	pthread_mutex_unlock(&placement->lock);
}

void nvl_place_remove(struct nvl_placement *placement, struct nvl_place *place)
{
	pthread_mutex_lock(&placement->lock);
	leave(placement, place);
	pthread_mutex_unlock(&placement->lock);
}

static void follow_id(struct nvl_placement *placement, struct nvl_place *place, uint32_t id, uint64_t now)
{
	if (id == place->id) {
		place->observations = 0;
		return;
	}
	place->observations = id == place->new_id ? place->observations + 1 : 1;
	place->new_id = id;
	if (now - place->changed_at > STABLE_TIME << (place->recent_changes > FREE_CHANGES))
		place->recent_changes = 0;

	unsigned doublings = place->recent_changes - NVL_MIN(place->recent_changes, FREE_CHANGES);

	if (place->observations < OBSERVATIONS << NVL_MIN(doublings, MAX_DOUBLINGS))
		return;

	unsigned reactor = unit_of(place)->reactor;

	leave(placement, place);
	join(placement, place, id, reactor);
	place->observations = 0;
	place->recent_changes++;
	place->changed_at = now;
}

static void follow_traffic(struct nvl_placement *placement, struct nvl_place *place, unsigned receives,
			   uint64_t now)
{
	if (receives >= BUSY_RECEIVES)
		place->busy_until = now + BUSY_HOLD;
	if (place->busy == (now < place->busy_until))
		return;
	count_connection(placement, place, -1);
	place->busy = !place->busy;
	count_connection(placement, place, 1);
}

static void split_or_regroup(struct nvl_placement *placement, struct nvl_place_queue *queue, uint64_t now)
{
	if (should_split(placement, &queue->unit) == queue->is_split) {
		queue->wrong_since = 0;
		return;
	}
	if (!queue->wrong_since)
		queue->wrong_since = now;
	if (now > queue->regrouped_at + REGROUP_MEMORY)
		queue->recent_regroupings = 0;

	uint64_t wait = queue->is_split ? REGROUP_TIME << NVL_MIN(queue->recent_regroupings, MAX_DOUBLINGS)
					: SPLIT_TIME;

	if (now < queue->wrong_since + wait)
		return;
	if (queue->is_split) {
		queue->recent_regroupings++;
		queue->regrouped_at = now;
	}
	set_split(placement, queue, !queue->is_split);
}

static void rebalance(struct nvl_placement *placement, struct nvl_place *place, uint64_t now)
{
	struct nvl_place_unit *unit = unit_of(place);
	unsigned best = best_reactor(placement, unit);

	nvl_assert_locked(&placement->lock);
	if (best == unit->reactor) {
		unit->misplaced_since = 0;
		return;
	}
	nvl_count(placement->epoch, 1);
	if (!unit->misplaced_since)
		unit->misplaced_since = now;
	if (now < unit->misplaced_since + IMBALANCE_TIME)
		return;
	add_load(&placement->reactor[unit->reactor].load, unit->load, -1);
	add_load(&placement->reactor[best].load, unit->load, 1);
	if (unit != &place->alone) {
		add_load(&placement->reactor[unit->reactor].grouped, unit->load, -1);
		add_load(&placement->reactor[best].grouped, unit->load, 1);
	}
	unit->reactor = best;
	unit->misplaced_since = 0;
}

unsigned nvl_place_review(struct nvl_placement *placement, struct nvl_place *place, uint32_t id,
			  unsigned receives, uint64_t now)
{
	pthread_mutex_lock(&placement->lock);
	follow_traffic(placement, place, receives, now);
	follow_id(placement, place, id, now);
	if (place->queue && place->is_automatic)
		split_or_regroup(placement, place->queue, now);
	rebalance(placement, place, now);

	unsigned reactor = conclude(place);

	pthread_mutex_unlock(&placement->lock);
	return reactor;
}

void nvl_placement_count_move(struct nvl_placement *placement, unsigned from, unsigned to)
{
	pthread_mutex_lock(&placement->lock);
	placement->reactor[from].moves_out++;
	placement->reactor[to].moves_in++;
	pthread_mutex_unlock(&placement->lock);
}
