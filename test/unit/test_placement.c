#include "unit.h"

#include "sock/placement.h"

#define CONNECTIONS 24
#define BUSY 100

static struct nvl_placement placement;
static struct connection {
	struct nvl_place place;
	uint32_t id;
	unsigned receives, reactor, moves;
} all[CONNECTIONS];
static unsigned count;
static uint64_t now;

/* Reactor N is on CPU N; `nodes` has a digit for each. */
static void begin(const char *nodes)
{
	while (count)
		nvl_place_remove(&placement, &all[--count].place);
	nvl_placement_init(&placement);
	now = 100 * SEC;
	for (int i = 0; nodes[i]; i++) {
		cpu_set_t cpus;

		CPU_ZERO(&cpus);
		CPU_SET(i, &cpus);
		nvl_placement_add_reactor(&placement, &cpus, nodes[i] - '0', nodes[i] != 'x');
	}
}

static struct connection *add(uint32_t id, int node, unsigned receives)
{
	all[count] = (struct connection){ .id = id, .receives = receives };
	all[count].reactor = nvl_place_add(&placement, &all[count].place, id, node);
	return &all[count++];
}

static unsigned run_for(uint64_t time)
{
	unsigned moves = 0;

	for (uint64_t end = now + time; now < end; now += NVL_PLACE_PERIOD) {
		for (struct connection *one = all; one < all + count; one++) {
			unsigned reactor =
				nvl_place_review(&placement, &one->place, one->id, one->receives, now);

			moves += reactor != one->reactor;
			one->reactor = reactor;
		}
	}
	return moves;
}

static bool no_id_is_shared(void)
{
	for (unsigned a = 0; a < count; a++)
		for (unsigned b = 0; b < a; b++)
			if (all[a].id && all[a].id == all[b].id && all[a].reactor != all[b].reactor)
				return false;
	return true;
}

TEST(each_queue_gets_a_reactor_of_its_own_while_there_are_enough)
{
	begin("0000");
	for (uint32_t i = 0; i < 12; i++)
		CHECK(add(600 + i % 4, -1, BUSY)->reactor == i % 4);
	CHECK(!run_for(10 * SEC));
}

TEST(only_usable_reactors_get_connections)
{
	begin("x0x0");
	for (unsigned i = 0; i < 6; i++)
		CHECK(add(i % 2 ? NVL_PLACE_CPU_ID(0) : NVL_PLACE_NO_ID, -1, BUSY)->reactor % 2 == 1);
}

TEST(the_nics_node_is_preferred_until_it_is_full)
{
	begin("0011");
	CHECK(add(600, 1, BUSY)->reactor == 2 && add(601, 1, BUSY)->reactor == 3);
	CHECK(add(602, 1, BUSY)->reactor < 2);
}

TEST(an_incoming_cpu_with_a_reactor_keeps_its_connections)
{
	begin("000");
	for (unsigned i = 0; i < 4; i++)
		CHECK(add(NVL_PLACE_CPU_ID(2), -1, BUSY)->reactor == 2);
	CHECK(!run_for(5 * SEC));
}

TEST(a_connection_follows_its_new_queue_within_a_second_but_not_a_stray_packet)
{
	begin("00");
	add(600, -1, BUSY);
	add(601, -1, BUSY);

	struct connection *one = add(600, -1, BUSY);

	one->id = 601;
	CHECK(!run_for(NVL_PLACE_PERIOD));
	one->id = 600;
	CHECK(!run_for(SEC));
	one->id = 601;
	CHECK(run_for(SEC - NVL_PLACE_PERIOD) == 1 && no_id_is_shared());
}

TEST(an_id_that_keeps_changing_stops_moving_its_connection)
{
	unsigned moves = 0;

	begin("00");
	add(600, -1, BUSY);
	add(601, -1, BUSY);

	struct connection *one = add(600, -1, BUSY);

	for (unsigned flip = 0; flip < 100; flip++) {
		one->id ^= 1;
		moves += run_for(3 * NVL_PLACE_PERIOD);
	}
	CHECK(moves > 0 && moves <= 16);
}

TEST(busy_connections_that_landed_together_are_spread)
{
	begin("00");
	for (unsigned i = 0; i < 8; i++)
		add(NVL_PLACE_NO_ID, -1, i % 2 ? 0 : BUSY);
	run_for(2 * SEC);
	CHECK(placement.reactor[0].load.busy == 2 && placement.reactor[0].load.connections == 4);
}

TEST(any_mix_settles_with_no_queue_shared)
{
	for (unsigned round = 0; round < 300; round++) {
		begin(&"00110"[random_below(4)]);
		for (unsigned i = 0; i < CONNECTIONS; i++)
			add(random_below(3) ? 600 + random_below(6) : NVL_PLACE_NO_ID, (int)round % 2,
			    BUSY * random_below(2));
		run_for(SEC);
		for (unsigned i = 0; i < CONNECTIONS; i += 2)
			all[i].id = 600 + random_below(5);
		run_for(SEC);
		REQUIRE(no_id_is_shared());
		run_for(10 * SEC);
		REQUIRE(!run_for(10 * SEC));
	}
	begin("");
}
