#include "unit.h"

#include "reactor/reactor.h"

#include <sched.h>

#define TIMERS 200
#define SENDERS 3
#define MESSAGES 2000

struct watched_timer {
	struct nvl_timer timer;
	uint64_t expected; /* 0 if it must not fire */
};

static uint64_t test_now, last_fired;

static void note_firing(struct nvl_timer *timer)
{
	struct watched_timer *watched = nvl_container_of(timer, struct watched_timer, timer);

	CHECK(watched->expected && watched->expected <= test_now && watched->expected >= last_fired);
	last_fired = watched->expected;
	watched->expected = 0;
}

TEST(timers_fire_in_order_and_only_when_armed)
{
	static struct watched_timer all[TIMERS];
	struct nvl_timers timers = { 0 };

	for (test_now = 1; test_now < 20000; test_now++) {
		struct watched_timer *one = &all[random_below(TIMERS)];

		one->timer.fire = note_firing;
		one->expected = random_below(4) ? test_now + random_below(300) : 0;
		if (one->expected)
			nvl_timer_arm(&timers, &one->timer, one->expected);
		else
			nvl_timer_cancel(&timers, &one->timer);
		nvl_timers_run(&timers, test_now);
	}
	test_now += 300;
	nvl_timers_run(&timers, test_now);
	for (unsigned i = 0; i < TIMERS; i++)
		CHECK(!all[i].expected);
}

struct numbered {
	struct nvl_msg msg;
	unsigned sender, number;
};

static struct nvl_mailbox box = { .wake_fd = -1 };
static struct numbered messages[SENDERS][MESSAGES];
static unsigned next_number[SENDERS], delivered, out_of_order;

static void count_message(struct nvl_msg *msg)
{
	const struct numbered *message = nvl_container_of(msg, struct numbered, msg);

	out_of_order += message->number != next_number[message->sender]++;
	delivered++;
}

static void *send_all(void *arg)
{
	struct numbered *own = arg;

	for (unsigned i = 0; i < MESSAGES; i++) {
		own[i] = (struct numbered){ .sender = (unsigned)((own - messages[0]) / MESSAGES),
					    .number = i };
		nvl_mailbox_post(&box, &own[i].msg, count_message);
	}
	return NULL;
}

TEST(messages_keep_each_senders_order)
{
	pthread_t threads[SENDERS];

	for (unsigned i = 0; i < SENDERS; i++)
		REQUIRE(!pthread_create(&threads[i], NULL, send_all, messages[i]));
	for (unsigned i = 0; i < SENDERS; i++) {
		nvl_mailbox_deliver(&box);
		pthread_join(threads[i], NULL);
	}
	nvl_mailbox_deliver(&box);
	CHECK(delivered == SENDERS * MESSAGES && !out_of_order);
}

TEST(a_buffer_fits_and_returns_to_its_own_pool)
{
	static struct nvl_pool home, away;

	nvl_pool_init(&home, &box, -1);
	nvl_pool_init(&away, NULL, -1);
	for (size_t size = 1; size <= NVL_BUF_MAX; size = size * 2 + random_below(2)) {
		struct nvl_buf *buf = nvl_buf_get(&home, size);

		REQUIRE(buf && buf->size >= size && buf->size < NVL_MAX(2 * size, 4097) &&
			!((uintptr_t)buf->data % 4096));
		nvl_buf_put(&away, buf);
		CHECK(nvl_pool_buffers_in_use(&home) == 1);
		nvl_mailbox_deliver(&box);
		CHECK(nvl_buf_get(&home, size) == buf);
		nvl_buf_put(&home, buf);
	}
	CHECK(!nvl_pool_buffers_in_use(&home));
	nvl_pool_destroy(&home);
}

TEST(greedy_accounts_leave_room_for_a_newcomer)
{
	static struct nvl_budget budget;
	const size_t size = (size_t)128 * KIB;

	nvl_budget_init(&budget);
	for (uint8_t account = 0; account < 10; account++) {
		size_t left = budget.limit - NVL_MIN(budget.charged, budget.limit);

		while (nvl_budget_can_charge(&budget, account, size))
			nvl_budget_charge(&budget, account, size);
		CHECK(budget.account[account] == NVL_MAX(left / 2, budget.limit / NVL_BUDGET_LEAST_SHARE));
	}
}

TEST(no_kind_of_charge_passes_the_ceiling)
{
	static struct nvl_budget budget;

	nvl_budget_init(&budget);
	budget.ceiling = 2 * budget.limit;
	for (unsigned i = 0; i < 100000; i++) {
		uint8_t account = (uint8_t)random_below(1 + i / 300);
		size_t size = (size_t)4 * KIB << random_below(10);

		if (i % 2 ? nvl_budget_can_charge(&budget, account, size)
			  : nvl_budget_can_overdraw(&budget, account, size))
			nvl_budget_charge(&budget, account, size);
	}
	CHECK(budget.charged <= budget.ceiling && budget.charged > budget.ceiling - MIB);
}

TEST(a_full_pool_cuts_its_free_slabs_for_another_size)
{
	static struct nvl_pool pool;
	static struct nvl_buf *bufs[4 * NVL_BUF_MAX / (4 * KIB) + 1];

	nvl_pool_init(&pool, NULL, -1);
	pool.size_max = (size_t)4 * NVL_BUF_MAX;
	for (size_t size = (size_t)4 * KIB; size <= NVL_BUF_MAX; size *= 2) {
		size_t count = 0;

		while (count < NVL_COUNT(bufs) && (bufs[count] = nvl_buf_get(&pool, size)))
			memset(bufs[count++]->data, 1, size);
		CHECK(count * size == pool.size_max && pool.size == pool.size_max);
		while (count)
			nvl_buf_put(&pool, bufs[--count]);
	}
	nvl_pool_destroy(&pool);
}
