/* Rate limits, on reactors whose turns and time the test provides. */
#include "unit.h"

#include "bdev/qos.h"
#include "util/clock.h"

#define REACTORS 3
#define DEPTH 8
#define STEP (50 * USEC)
#define SPAN (2 * SEC)

static struct nvl_reactors reactors;
static struct nvl_bdev *disk;
static uint64_t wanted[NVL_QOS_LIMITS];
static uint64_t ended[REACTORS][2];
static bool call_ended;

static struct job {
	struct nvl_bdev_io io;
	bool busy;
} jobs[REACTORS][2][DEPTH];

static void *set_limits(NVL_UNUSED void *arg)
{
	nvl_qos_set(disk, wanted, NULL);
	nvl_store(call_ended, true);
	return NULL;
}

static void *destroy_disk(NVL_UNUSED void *arg)
{
	nvl_bdev_destroy(disk);
	nvl_store(call_ended, true);
	return NULL;
}

static void as_control_thread(void *(*call)(void *))
{
	pthread_t thread;

	call_ended = false;
	pthread_create(&thread, NULL, call, NULL);
	while (!nvl_load(call_ended))
		for (unsigned i = 0; i < REACTORS; i++)
			nvl_mailbox_deliver(&reactors.at[i]->mailbox);
	pthread_join(thread, NULL);
}

static void note_end(struct nvl_bdev_io *io)
{
	ended[io->channel->reactor->index][io->op]++;
	nvl_container_of(io, struct job, io)->busy = false;
}

static void take_turn(struct nvl_reactor *reactor, uint64_t now, uint64_t len)
{
	static uint8_t data[128 * KIB];

	reactor->now = now;
	nvl_timers_run(&reactor->timers, now);
	for (unsigned i = 0; i < 2 * DEPTH; i++) {
		struct job *job = &jobs[reactor->index][i % 2][i / 2];

		if (job->busy)
			continue;
		*job = (struct job){ { .op = i % 2, .len = len, .data = data, .done = note_end }, true };
		nvl_bdev_submit(disk->channel[reactor->index], &job->io);
	}
}

/* Gives the reads and the writes of a second. Reactors take their turns unevenly. */
static void measure(enum nvl_qos_limit limit, uint64_t rate, uint64_t len, double per_second[2])
{
	wanted[limit] = rate;
	as_control_thread(set_limits);
	memset(ended, 0, sizeof(ended));
	for (uint64_t start = nvl_clock_now() + SEC, now = start; now < start + SPAN; now += STEP)
		take_turn(reactors.at[random_below(4) % REACTORS], now, len);
	for (unsigned op = 0; op < 2; op++) {
		per_second[op] = (double)(ended[0][op] + ended[1][op] + ended[2][op]) * SEC / SPAN;
		CHECK(ended[1][op] > ended[0][op] / 10);
	}
	memset(wanted, 0, sizeof(wanted));
	as_control_thread(set_limits);
	CHECK(!nvl_bdev_in_flight(disk));
}

static bool is_near(double value, double goal)
{
	return value > 0.98 * goal && value < 1.02 * goal;
}

TEST(limits_hold_over_all_reactors)
{
	struct nvl_cores cores = { .count = REACTORS };
	struct nvl_bdev_opts opts = { .num_blocks = 1024, .block_size = 512 };
	double rates[2];

	for (unsigned i = 0; i < REACTORS; i++)
		CPU_SET(0, &cores.core[i].cpus);
	REQUIRE(!nvl_reactors_create(&reactors, &cores, NULL));
	REQUIRE(!nvl_bdev_create(&nvl_null_driver, &opts, NULL, &reactors, &disk, NULL));
	measure(NVL_QOS_IOS, 100, 512, rates);
	CHECK(is_near(rates[0] + rates[1], 100));
	measure(NVL_QOS_IOS, 77777, 512, rates);
	CHECK(is_near(rates[0] + rates[1], 77777));
	measure(NVL_QOS_MIB, 50, 128 * (uint64_t)KIB, rates);
	CHECK(is_near(rates[0] + rates[1], 400));
	measure(NVL_QOS_READ_MIB, 4, 4096, rates);
	CHECK(is_near(rates[0], 1024) && rates[1] > 50000);
	wanted[NVL_QOS_IOS] = 10000;
	measure(NVL_QOS_WRITE_MIB, 4, 4096, rates);
	CHECK(is_near(rates[1], 1024) && is_near(rates[0] + rates[1], 10000));
	as_control_thread(destroy_disk);
	nvl_reactors_destroy(&reactors);
}
