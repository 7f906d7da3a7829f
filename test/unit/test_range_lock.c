#include "unit.h"

#include "disk_rig.h"
#include "util/clock.h"

struct user {
	struct nvl_range range;
	struct nvl_barrier barrier;
	unsigned calls;
};

static void note_range(struct nvl_range *range)
{
	nvl_container_of(range, struct user, range)->calls++;
}

static void note_barrier(struct nvl_barrier *barrier)
{
	nvl_container_of(barrier, struct user, barrier)->calls++;
}

static void begin_write(struct user *user, unsigned reactor, uint64_t start, uint64_t len)
{
	uint64_t now = nvl_clock_now();

	CHECK(nvl_range_begin_write(rig.disk->ranges, rig.reactors.at[reactor], &user->range, start, len,
				    &(struct nvl_write_origin){ &rig, now, now }, note_range));
}

static void lock(struct user *user, unsigned reactor, uint64_t start, uint64_t len)
{
	nvl_range_lock(rig.disk->ranges, rig.reactors.at[reactor], &user->range, start, len, NULL,
		       note_range);
}

static void start_barrier(struct user *user, uint64_t start, uint64_t len)
{
	nvl_barrier_start(rig.disk->ranges, rig.reactors.at[1], &user->barrier, start, len, note_barrier);
	rig_settle();
}

static void end(struct user *user)
{
	nvl_range_end(&user->range);
	rig_settle();
}

TEST(a_lock_holds_up_only_what_overlaps_and_grants_in_order)
{
	struct user holder = { 0 }, first = { 0 }, second = { 0 }, beside = { 0 };

	REQUIRE(rig_open(false, 0));
	lock(&holder, 0, 1024, 1024);
	begin_write(&first, 1, 1536, 1024);
	lock(&second, 2, 2048, 512); /* it overlaps only the write that waits */
	begin_write(&beside, 2, 0, 1024);
	rig_settle();
	CHECK(holder.calls == 1 && beside.calls == 1 && !first.calls && !second.calls);
	CHECK(nvl_bdev_in_flight(rig.disk) == 3);
	end(&holder);
	CHECK(first.calls == 1 && !second.calls);
	end(&first);
	CHECK(second.calls == 1);
	end(&second);
	end(&beside);
	rig_close();
}

TEST(draining_waits_for_older_writes_on_every_reactor)
{
	struct user writes[RIG_REACTORS] = { 0 }, beside = { 0 }, holder = { 0 }, later = { 0 };

	REQUIRE(rig_open(false, 0));
	for (unsigned i = 0; i < RIG_REACTORS; i++)
		begin_write(&writes[i], i, 0, 512);
	begin_write(&beside, 0, 512, 512);
	lock(&holder, 1, 0, 512);
	begin_write(&later, 2, 0, 512);
	nvl_range_drain(&holder.range, note_range);
	for (unsigned i = 0; i < RIG_REACTORS; i++) {
		rig_settle();
		CHECK(holder.calls == 1);
		end(&writes[i]);
	}
	CHECK(holder.calls == 2 && !later.calls);
	end(&holder);
	end(&later);
	end(&beside);
	rig_close();
}

TEST(a_barrier_waits_for_older_writes_and_locks_but_not_for_newer_ones)
{
	struct user old = { 0 }, holder = { 0 }, own = { 0 }, newer = { 0 }, all = { 0 }, none = { 0 };

	REQUIRE(rig_open(false, 0));
	begin_write(&old, 2, 0, 4096);
	lock(&holder, 2, 8192, 512);
	lock(&own, 0, NVL_RANGE_DISK_END, 1);
	start_barrier(&all, 0, NVL_RANGE_DISK_END);
	start_barrier(&none, 512, 0);
	begin_write(&newer, 2, 0, 4096);
	CHECK(none.calls == 1 && newer.calls == 1);
	end(&old);
	CHECK(!all.calls);
	end(&holder);
	CHECK(all.calls == 1);
	end(&own);
	end(&newer);
	rig_close();
}

TEST(a_barrier_keeps_its_disk_busy)
{
	struct user write = { 0 }, barrier = { 0 };

	REQUIRE(rig_open(false, 0));
	begin_write(&write, 0, 0, 512);
	start_barrier(&barrier, 0, 512);
	CHECK(nvl_bdev_in_flight(rig.disk) == 1);
	end(&write);
	rig_close();
}

TEST(only_a_range_that_waits_can_be_cancelled)
{
	struct user holder = { 0 }, waiter = { 0 }, behind = { 0 };

	REQUIRE(rig_open(false, 0));
	lock(&holder, 0, 0, 512);
	lock(&waiter, 1, 0, 1024);
	begin_write(&behind, 2, 512, 512);
	CHECK(!nvl_range_cancel(&holder.range));
	CHECK(nvl_range_cancel(&waiter.range));
	end(&holder);
	CHECK(!waiter.calls && !behind.calls);
	end(&waiter);
	CHECK(behind.calls == 1);
	end(&behind);
	CHECK(!nvl_range_cancel(&behind.range));
	rig_close();
}

TEST(a_disks_own_table_is_apart_from_that_of_its_users)
{
	struct user holder = { 0 }, inside = { 0 };

	REQUIRE(rig_open(false, 0));

	struct nvl_range_table *own = nvl_range_table_create(rig.disk);

	lock(&holder, 0, 0, 512);
	nvl_range_lock(own, rig.reactors.at[0], &inside.range, 0, 512, NULL, note_range);
	CHECK(inside.calls == 1);
	end(&inside);
	end(&holder);
	nvl_range_settle(own, rig.reactors.at[0], rig.reactors.at[0]);
	nvl_range_table_free(own);
	rig_close();
}
