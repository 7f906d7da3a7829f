/* Cancelling I/O. The limit is one I/O a second, and the reactor's clock stands still between two turns. */
#include "unit.h"

#include "bdev/faults.h"
#include "disk_rig.h"

#define WAITERS 100

static uint8_t data[RIG_BLOCK];
static const struct nvl_bdev_io one_read = { .op = NVL_BDEV_READ, .len = sizeof(data), .data = data };
static const struct nvl_bdev_io one_write = { .op = NVL_BDEV_WRITE, .len = sizeof(data), .data = data };

static bool was_cancelled(const struct probe *probe)
{
	return probe->ends == 1 && probe->io.status == NVL_BDEV_CANCELLED;
}

static void let_time_pass(uint64_t time)
{
	struct nvl_reactor *reactor = rig.reactors.at[0];

	reactor->now += time;
	nvl_timers_run(&reactor->timers, reactor->now);
}

TEST(cancelled_io_costs_others_no_time)
{
	static struct probe first, waiters[WAITERS], other;
	struct nvl_bdev_stats stats;

	REQUIRE(rig_open(false, 0));
	rig_limit(rig.disk, 1);
	rig_submit(rig.disk, &first, one_read);
	for (unsigned i = 0; i < WAITERS; i++)
		rig_submit(rig.disk, &waiters[i], one_read);
	rig_submit(rig.disk, &other, one_read);
	CHECK(!nvl_bdev_cancel(&first.io));
	for (unsigned i = 0; i < WAITERS; i++) {
		CHECK(nvl_bdev_cancel(&waiters[i].io) && was_cancelled(&waiters[i]));
		CHECK(!nvl_bdev_cancel(&waiters[i].io));
		let_time_pass(0);
	}
	CHECK(rig.submitted == 1);
	let_time_pass(SEC + MSEC);
	CHECK(rig.submitted == 2 && !nvl_bdev_cancel(&other.io));
	rig_complete(NVL_SC_SUCCESS);
	rig_complete(NVL_SC_SUCCESS);
	nvl_bdev_total_stats(rig.disk, &stats);
	CHECK(stats.op[NVL_BDEV_READ].ops == 2 && !stats.errors);
	rig_close();
}

TEST(cancelling_goes_through_stacked_disks)
{
	struct probe first, waiter;

	REQUIRE(rig_open(false, 0));

	struct nvl_bdev *middle = rig_stack(&nvl_delay_driver, rig.disk);
	struct nvl_bdev *top = rig_stack(&nvl_error_driver, middle);

	rig_limit(rig.disk, 1);
	rig_submit(top, &first, one_read);
	rig_submit(top, &waiter, one_read);
	CHECK(!nvl_bdev_cancel(&first.io));
	CHECK(nvl_bdev_cancel(&waiter.io) && was_cancelled(&waiter));
	rig_complete(NVL_SC_SUCCESS);
	CHECK(first.ends == 1 && !nvl_bdev_cancel(&first.io));
	rig_destroy(top);
	rig_destroy(middle);
	rig_close();
}

TEST(a_delay_and_a_held_fault_are_not_cancelled_but_a_limit_below_drops_orphans)
{
	struct nvl_fault hold = { .io_type = NVL_BDEV_WRITE, .error_type = NVL_FAULT_HOLD, .num = 2 };
	struct nvl_bdev_io orphan = one_write;
	struct probe dropped, needed;

	REQUIRE(rig_open(false, 0));

	struct nvl_bdev *middle = rig_stack(&nvl_error_driver, rig.disk);
	struct nvl_bdev *top = rig_stack(&nvl_delay_driver, middle);

	rig_limit(rig.disk, 1);
	nvl_fault_inject(middle, &hold, NULL);
	orphan.is_orphan = &(const bool){ true };
	rig_submit(top, &dropped, orphan);
	orphan.flags = NVL_BDEV_MUST_RUN;
	rig_submit(top, &needed, orphan);
	CHECK(!nvl_bdev_cancel(&dropped.io));
	let_time_pass(NVL_LATENCY_MAX_US * USEC);
	CHECK(nvl_bdev_in_flight(middle) == 2 && !nvl_bdev_cancel(&dropped.io));
	nvl_fault_resume(middle);
	rig_settle();
	let_time_pass(SEC);
	CHECK(was_cancelled(&dropped) && rig.submitted == 1);
	rig_complete(NVL_SC_SUCCESS);
	CHECK(needed.ends == 1 && !needed.io.status);
	rig_destroy(top);
	rig_destroy(middle);
	rig_close();
}
