/* Each limit has a clock that every I/O moves on by its cost, and an I/O starts when the clocks have caught
 * up. Only the first I/O of each queue books its time, so reactors take turns, and a new limit holds at once.
 */
#include "bdev/qos.h"

#include "util/clock.h"

/* Time that was not used may be made up for, up to this much. */
#define BURST (20 * MSEC)
/* Costs are in 1/256 ns, so that rounding does not matter at high rates. */
#define TICK_SHIFT 8

/* Reads and writes wait apart, so that a limit on one does not hold up the other. */
struct lane {
	struct nvl_list waiting;
	struct nvl_timer timer; /* armed while the first has booked its time */
	struct nvl_bdev_channel *channel;
} NVL_OWN_LINE;

struct clock {
	uint64_t rate, time, ticks;
};

struct nvl_qos {
	pthread_mutex_t lock;
	struct clock clocks[NVL_QOS_LIMITS];
	struct lane lanes[][2];
};

static uint64_t book_on(struct clock *clock, uint64_t earliest, uint64_t ticks_at_rate_1)
{
	if (!clock->rate)
		return 0;

	uint64_t start = NVL_MAX(clock->time, earliest);

	clock->ticks += ticks_at_rate_1 / clock->rate;
	clock->time = start + (clock->ticks >> TICK_SHIFT);
	clock->ticks &= (1U << TICK_SHIFT) - 1;
	return start;
}

/* Returns when it may start. */
static uint64_t book(struct nvl_qos *qos, const struct nvl_bdev_io *io)
{
	uint64_t earliest = io->started_at - NVL_MIN(io->started_at, BURST), second = SEC << TICK_SHIFT;
	uint64_t for_bytes = io->len / 512 * (second / (MIB / 512));

	pthread_mutex_lock(&qos->lock);

	uint64_t by_count = book_on(&qos->clocks[NVL_QOS_IOS], earliest, second);
	uint64_t by_total = book_on(&qos->clocks[NVL_QOS_MIB], earliest, for_bytes);
	uint64_t by_own =
		book_on(&qos->clocks[io->op == NVL_BDEV_READ ? NVL_QOS_READ_MIB : NVL_QOS_WRITE_MIB],
			earliest, for_bytes);

	pthread_mutex_unlock(&qos->lock);
	return NVL_MAX(by_count, NVL_MAX(by_total, by_own));
}

static struct nvl_bdev_io *first_of(struct lane *lane)
{
	return nvl_list_first(&lane->waiting, struct nvl_bdev_io, link);
}

static void start_first(struct lane *lane)
{
	struct nvl_bdev_io *io = nvl_container_of(nvl_list_pop(&lane->waiting), struct nvl_bdev_io, link);

	lane->channel->bdev->driver->submit(io);
}

/* A disk that completes at once may bring more I/O here meanwhile. */
static void start_those_due(struct lane *lane)
{
	struct nvl_reactor *reactor = lane->channel->reactor;

	while (first_of(lane) && !nvl_timer_armed(&lane->timer)) {
		uint64_t due = book(lane->channel->bdev->qos, first_of(lane));

		if (due > reactor->now)
			nvl_timer_arm(&reactor->timers, &lane->timer, due);
		else
			start_first(lane);
	}
}

static void time_has_come(struct nvl_timer *timer)
{
	struct lane *lane = nvl_container_of(timer, struct lane, timer);

	start_first(lane);
	start_those_due(lane);
}

static void submit_within_limits(struct nvl_bdev_io *io)
{
	struct nvl_bdev_channel *channel = io->channel;

	if (io->op > NVL_BDEV_WRITE) {
		channel->bdev->driver->submit(io);
		return;
	}

	struct lane *lane = &channel->bdev->qos->lanes[channel->reactor->index][io->op];

	nvl_list_append(&lane->waiting, &io->link);
	start_those_due(lane);
}

static void take_new_limits(struct nvl_reactor *reactor, void *arg)
{
	struct nvl_bdev *bdev = arg;

	bdev->channel[reactor->index]->submit =
		nvl_qos_is_set(bdev) ? submit_within_limits : bdev->driver->submit;
	for (unsigned op = 0; op < 2; op++) {
		struct lane *lane = &bdev->qos->lanes[reactor->index][op];

		nvl_timer_cancel(&reactor->timers, &lane->timer);
		start_those_due(lane);
	}
}

static struct nvl_qos *create(struct nvl_bdev *bdev)
{
	struct nvl_qos *qos = nvl_alloc_lines(sizeof(*qos) + bdev->reactors->count * sizeof(*qos->lanes));

	if (!qos)
		return NULL;
	pthread_mutex_init(&qos->lock, NULL);
	for (unsigned i = 0; i < 2 * bdev->reactors->count; i++) {
		struct lane *lane = &qos->lanes[i / 2][i % 2];

		nvl_list_init(&lane->waiting);
		lane->timer.fire = time_has_come;
		lane->channel = bdev->channel[i / 2];
	}
	return qos;
}

int nvl_qos_set(struct nvl_bdev *bdev, const uint64_t limits[NVL_QOS_LIMITS], struct nvl_error *err)
{
	if (!memcmp(bdev->limits, limits, sizeof(bdev->limits)))
		return 0;
	if (!bdev->qos)
		bdev->qos = create(bdev);
	if (!bdev->qos)
		return nvl_fail_no_memory(err);

	uint64_t now = nvl_clock_now();

	pthread_mutex_lock(&bdev->qos->lock);
	for (unsigned i = 0; i < NVL_QOS_LIMITS; i++) {
		bdev->limits[i] = limits[i];
		bdev->qos->clocks[i] = (struct clock){ .rate = limits[i], .time = now };
	}
	pthread_mutex_unlock(&bdev->qos->lock);
	nvl_store(bdev->lends, bdev->driver->lend && !nvl_qos_is_set(bdev));
	nvl_reactors_call(bdev->reactors, take_new_limits, bdev);
	return 0;
}
