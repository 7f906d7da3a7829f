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

void nvl_placement_init(struct nvl_placement *placement)
{
	memset(placement, 0, sizeof(*placement));
	pthread_mutex_init(&placement->lock, NULL);
	nvl_list_init(&placement->units);
}

void nvl_placement_add_reactor(struct nvl_placement *placement, const cpu_set_t *cpus, int node, bool usable)
{
	placement->reactor[placement->count++] =
		(struct nvl_place_reactor){ .usable = usable, .node = node, .cpus = *cpus };
}

static void add_load(struct nvl_place_load *load, struct nvl_place_load change, int sign)
{
	load->connections += (unsigned)sign * change.connections;
	load->busy += (unsigned)sign * change.busy;
}

static void count_connection(struct nvl_placement *placement, struct nvl_place *place, int sign)
{
	struct nvl_place_load one = { 1, place->busy };

	nvl_assert_locked(&placement->lock);
	add_load(&place->unit->load, one, sign);
	add_load(&placement->reactor[place->unit->reactor].load, one, sign);
	nvl_count(placement->epoch, 1);
}

/* Returns the weighted load that reactor `index` would have with `unit` on it. For a busy unit only busy
 * connections count, and for an idle unit all connections do. */
static unsigned cost(const struct nvl_placement *placement, const struct nvl_place_unit *unit, unsigned index)
{
	const struct nvl_place_reactor *reactor = &placement->reactor[index];
	struct nvl_place_load load = reactor->load;
	bool near = unit->node < 0 || reactor->node == unit->node;

	if (index != unit->reactor)
		add_load(&load, unit->load, 1);
	return (unit->load.busy ? load.busy : load.connections + !unit->load.connections) *
	       (near ? NEAR_COST : FAR_COST);
}

static unsigned best_reactor(const struct nvl_placement *placement, const struct nvl_place_unit *unit)
{
	uint64_t lowest = UINT64_MAX;
	unsigned best = 0;

	for (unsigned i = 0; i < placement->count; i++) {
		const struct nvl_place_reactor *reactor = &placement->reactor[i];
		bool on_its_cpu =
			NVL_PLACE_IS_CPU(unit->id) && CPU_ISSET(NVL_PLACE_CPU_OF(unit->id), &reactor->cpus);
		bool stays = i == unit->reactor;

		/* The criteria, from the most important to the least. The current reactor wins a tie, so that
		 * every move is an improvement. */
		uint64_t rank = (uint64_t)!on_its_cpu << 63 | (uint64_t)cost(placement, unit, i) << 32 |
				(uint64_t)!stays << 31 | reactor->load.busy;

		if (reactor->usable && rank < lowest) {
			lowest = rank;
			best = i;
		}
	}
	return best;
}

static struct nvl_place_unit *find_unit(struct nvl_placement *placement, uint32_t id)
{
	nvl_list_for_each(unit, &placement->units, struct nvl_place_unit, link)
		if (unit->id == id)
			return unit;
	return NULL;
}

/* `reactor` is where the connection is now, or NVL_MAX_REACTORS for a new one. */
static void join(struct nvl_placement *placement, struct nvl_place *place, uint32_t id, unsigned reactor)
{
	place->id = id;
	place->unit = id ? find_unit(placement, id) : NULL;
	if (!place->unit) {
		struct nvl_place_unit *shared = id ? malloc(sizeof(*shared)) : NULL;

		place->unit = shared ? shared : &place->alone;
		*place->unit =
			(struct nvl_place_unit){ .id = id, .node = place->alone.node, .reactor = reactor };
		place->unit->reactor = best_reactor(placement, place->unit);
		if (shared)
			nvl_list_append(&placement->units, &shared->link);
	}
	count_connection(placement, place, 1);
}

static void leave(struct nvl_placement *placement, struct nvl_place *place)
{
	count_connection(placement, place, -1);
	if (place->unit != &place->alone && !place->unit->load.connections) {
		nvl_list_remove(&place->unit->link);
		free(place->unit);
	}
	place->unit = NULL;
}

unsigned nvl_place_add(struct nvl_placement *placement, struct nvl_place *place, uint32_t id, int node)
{
	*place = (struct nvl_place){ .alone.node = node };
	pthread_mutex_lock(&placement->lock);
	join(placement, place, id, NVL_MAX_REACTORS);

	unsigned reactor = place->unit->reactor;

	pthread_mutex_unlock(&placement->lock);
	return reactor;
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

	unsigned reactor = place->unit->reactor;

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

static void rebalance(struct nvl_placement *placement, struct nvl_place_unit *unit, uint64_t now)
{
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
	unit->reactor = best;
	unit->misplaced_since = 0;
}

unsigned nvl_place_review(struct nvl_placement *placement, struct nvl_place *place, uint32_t id,
			  unsigned receives, uint64_t now)
{
	pthread_mutex_lock(&placement->lock);
	follow_traffic(placement, place, receives, now);
	follow_id(placement, place, id, now);
	rebalance(placement, place->unit, now);

	unsigned reactor = place->unit->reactor;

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
