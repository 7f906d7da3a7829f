#include "unit.h"

#include "sock/placement.h"

#define CONNECTIONS 48
#define BUSY 100

static struct nvl_placement placement;
static struct connection {
	struct nvl_place place;
	uint32_t id;
	unsigned receives, reactor, moves;
} all[CONNECTIONS];
static unsigned count;
static uint64_t now;
static bool is_automatic;

/* Reactor N is on CPU N; `nodes` has a digit for each. */
static void begin(const char *nodes)
{
	while (count)
		nvl_place_remove(&placement, &all[--count].place);
	nvl_placement_init(&placement);
	now = 100 * SEC;
	is_automatic = false;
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
	all[count].reactor = nvl_place_add(&placement, &all[count].place, id, node, is_automatic);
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
		for (unsigned i = 0; i < 24; i++)
			add(random_below(3) ? 600 + random_below(6) : NVL_PLACE_NO_ID, (int)round % 2,
			    BUSY * random_below(2));
		run_for(SEC);
		for (unsigned i = 0; i < count; i += 2)
			all[i].id = 600 + random_below(5);
		run_for(SEC);
		REQUIRE(no_id_is_shared());
		run_for(10 * SEC);
		REQUIRE(!run_for(10 * SEC));
	}
	begin("");
}

/* Connects, in turns, as many busy connections to each queue as its digit in `sizes` says. */
static void begin_automatic(const char *nodes, const char *sizes)
{
	begin(nodes);
	is_automatic = true;
	for (int turn = '0'; turn < '9'; turn++)
		for (uint32_t queue = 0; sizes[queue]; queue++)
			if (turn < sizes[queue])
				add(600 + queue, -1, BUSY);
}

/* Counts from where the connections were told to go, and not from the placement's own sums. */
static unsigned busy_on(unsigned reactor)
{
	unsigned busy = 0;

	for (unsigned i = 0; i < count; i++)
		busy += all[i].reactor == reactor && all[i].receives;
	return busy;
}

static unsigned grouped_connections(void)
{
	unsigned grouped = 0;

	for (unsigned i = 0; i < count; i++)
		grouped += all[i].place.is_grouped;
	return grouped;
}

TEST(the_automatic_mode_groups_queues_that_leave_no_reactor_idle)
{
	static const char *const cases[][2] = {
		{ "0", "9" },	  { "00", "44" },     { "00", "444" },
		{ "00", "7135" }, { "0000", "3443" }, { "x00", "53" },
	};

	for (size_t i = 0; i < NVL_COUNT(cases); i++) {
		begin_automatic(cases[i][0], cases[i][1]);
		run_for(3 * SEC);
		CHECK(no_id_is_shared() && grouped_connections() == count);
	}
}

TEST(with_fewer_queues_than_reactors_the_automatic_mode_balances_from_the_first_connection)
{
	static const char *const cases[] = { "8", "44", "332" };

	for (size_t i = 0; i < NVL_COUNT(cases); i++) {
		begin_automatic("0000", cases[i]);
		for (unsigned reactor = 0; reactor < 4; reactor++)
			CHECK(busy_on(reactor) == 2);
		CHECK(!run_for(10 * SEC) && !grouped_connections());
	}
}

TEST(the_automatic_mode_splits_only_the_queue_that_would_overload_a_reactor)
{
	begin_automatic("000", "921");
	run_for(3 * SEC);
	CHECK(busy_on(0) == 4 && busy_on(1) == 4 && grouped_connections() == 3);

	begin_automatic("0000", "44444");
	run_for(3 * SEC);
	CHECK(busy_on(0) == 5 && busy_on(1) == 5 && busy_on(2) == 5 && grouped_connections() == 16);
}

static void set_receives(uint32_t id, unsigned receives)
{
	for (unsigned i = 0; i < count; i++)
		if (all[i].id == id)
			all[i].receives = receives;
}

TEST(a_queue_is_split_while_it_alone_is_busy_and_a_load_that_comes_and_goes_leaves_it_split)
{
	begin_automatic("00", "44");
	for (unsigned cycle = 0; cycle < 14; cycle++) {
		set_receives(601, 0);
		run_for(6 * SEC);
		CHECK(busy_on(0) == 2 && busy_on(1) == 2);
		set_receives(601, BUSY);
		run_for(6 * SEC);
		CHECK(busy_on(0) == 4 && all[0].place.is_grouped == (cycle < 3));
	}
	run_for(70 * SEC);
	CHECK(no_id_is_shared() && grouped_connections() == count);
}

TEST(the_automatic_mode_follows_queues_that_come_and_go)
{
	begin_automatic("00", "8");
	run_for(SEC);
	for (unsigned i = 0; i < 4; i++)
		all[i].id = 601;
	run_for(3 * SEC);
	CHECK(no_id_is_shared() && busy_on(0) == 4);
	for (unsigned i = 0; i < count; i++)
		all[i].id = 602;
	run_for(2 * SEC);
	CHECK(!grouped_connections() && busy_on(0) == 4);
}

TEST(one_silent_connection_is_reviewed_until_its_queue_is_grouped_again)
{
	begin_automatic("00", "2");
	add(601, -1, 0);
	set_receives(600, 0);
	run_for(NVL_PLACE_PERIOD);
	CHECK(!nvl_place_is_settled(&all[0].place) && nvl_place_is_settled(&all[1].place));
	run_for(2 * SEC);
	CHECK(no_id_is_shared() && nvl_place_is_settled(&all[0].place));
}

TEST(in_the_automatic_mode_any_mix_settles_with_no_reactor_idle_or_overloaded)
{
	for (unsigned round = 0; round < 400; round++) {
		bool has_nodes = round % 4 == 0;
		unsigned queues = 1 + random_below(12), busy = 0, working = 0;

		begin(&(has_nodes ? "00110101" : "00000000")[random_below(7)]);
		is_automatic = true;
		for (unsigned left = 1 + random_below(CONNECTIONS); left; left--)
			add(random_below(8) ? 600 + random_below(1 + random_below(queues)) : NVL_PLACE_NO_ID,
			    has_nodes ? 1 : -1, random_below(4) ? BUSY : 0);
		run_for(SEC);
		for (unsigned i = 0; i < count; i += 3)
			all[i].id = 600 + random_below(queues);
		run_for(10 * SEC);
		REQUIRE(!run_for(10 * SEC));
		for (unsigned i = 0; i < placement.count; i++) {
			busy += busy_on(i);
			working += busy_on(i) > 0;
		}
		REQUIRE(working == NVL_MIN(busy, placement.count));
		for (unsigned i = 0; !has_nodes && i < placement.count; i++)
			REQUIRE(3 * placement.count * busy_on(i) < 4 * busy + 3 * placement.count);
	}
	begin("");
}
