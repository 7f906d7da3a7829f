#include "unit.h"

#include "bdev/blocking.h"
#include "bdev/faults.h"
#include "disk_rig.h"

#define SHORT (5 * MSEC)
#define LONG (60 * SEC)

static uint8_t buffer[5 * MIB];

struct call {
	struct nvl_bdev *bdev;
	enum nvl_bdev_op op;
	uint64_t offset, len, timeout;
	int rc;
};

static void make_call(void *arg)
{
	struct call *call = arg;
	uint8_t *data = buffer + 1; /* any alignment will do */

	if (call->op == NVL_BDEV_READ)
		call->rc = nvl_bdev_read(call->bdev, call->offset, data, call->len, call->timeout, NULL);
	else if (call->op == NVL_BDEV_WRITE)
		call->rc = nvl_bdev_write(call->bdev, call->offset, data, call->len, call->timeout, NULL);
	else
		call->rc = nvl_bdev_flush(call->bdev, call->timeout, NULL);
}

static int run(struct nvl_bdev *bdev, enum nvl_bdev_op op, uint64_t offset, uint64_t len, uint64_t timeout)
{
	struct call call = { bdev, op, offset, len, timeout };

	rig_run_blocking(make_call, &call);
	return call.rc;
}

TEST(large_transfers_go_in_pieces)
{
	uint64_t len = (uint64_t)4 * MIB + RIG_BLOCK;

	REQUIRE(rig_open(true, 0));
	rig.completes_at_once = true;
	for (size_t i = 0; i < sizeof(buffer); i++)
		buffer[i] = (uint8_t)random_below(256);
	CHECK(!run(rig.disk, NVL_BDEV_WRITE, RIG_BLOCK, len, UINT64_MAX));
	CHECK(!memcmp(rig.bytes + RIG_BLOCK, buffer + 1, len) && rig.submitted == 3);
	CHECK(!run(rig.disk, NVL_BDEV_FLUSH, 0, 0, LONG) && rig.submitted == 4);
	memset(buffer, 0, sizeof(buffer));
	CHECK(!run(rig.disk, NVL_BDEV_READ, RIG_BLOCK, len, LONG));
	CHECK(!memcmp(rig.bytes + RIG_BLOCK, buffer + 1, len));
	rig_close();
}

TEST(bad_ranges_and_failures_are_reported)
{
	struct nvl_fault fault = { .io_type = NVL_FAULT_ALL, .error_type = NVL_FAULT_FAIL, .num = 1 };

	REQUIRE(rig_open(true, 0));

	struct nvl_bdev *top = rig_stack(&nvl_error_driver, rig.disk);

	CHECK(run(top, NVL_BDEV_READ, 1, RIG_BLOCK, LONG) == -EINVAL);
	CHECK(run(top, NVL_BDEV_READ, 0, 1, LONG) == -EINVAL);
	CHECK(run(top, NVL_BDEV_WRITE, RIG_BYTES, RIG_BLOCK, LONG) == -EINVAL);
	nvl_fault_inject(top, &fault, NULL);
	CHECK(run(top, NVL_BDEV_WRITE, 0, RIG_BLOCK, LONG) == -EIO);
	CHECK(run(top, NVL_BDEV_FLUSH, 0, 0, LONG) == -EIO);
	top->read_only = true;
	CHECK(run(top, NVL_BDEV_WRITE, 0, RIG_BLOCK, LONG) == -EROFS);
	CHECK(!rig.submitted);
	rig_destroy(top);
	rig_close();
}

TEST(a_read_that_ends_late_leaves_the_callers_memory_alone)
{
	REQUIRE(rig_open(true, 0));
	memset(buffer, 0, sizeof(buffer));
	memset(rig.bytes, 7, RIG_BLOCK);
	CHECK(run(rig.disk, NVL_BDEV_READ, 0, RIG_BLOCK, SHORT) == -ETIMEDOUT);
	CHECK(nvl_bdev_in_flight(rig.disk) == 1);
	rig_complete(NVL_SC_SUCCESS);
	CHECK(nvl_all_zero(buffer, sizeof(buffer)));
	rig_close();
}

TEST(no_write_overtakes_one_that_has_timed_out)
{
	REQUIRE(rig_open(true, 0));
	memset(buffer, 1, sizeof(buffer));
	CHECK(run(rig.disk, NVL_BDEV_WRITE, 0, RIG_BLOCK, SHORT) == -ETIMEDOUT);
	memset(buffer, 2, sizeof(buffer));
	rig.completes_at_once = true;
	CHECK(run(rig.disk, NVL_BDEV_WRITE, 0, RIG_BLOCK, SHORT) == -ETIMEDOUT);
	CHECK(!run(rig.disk, NVL_BDEV_WRITE, RIG_BLOCK, RIG_BLOCK, LONG));
	rig_complete(NVL_SC_SUCCESS);
	CHECK(rig.bytes[0] == 1 && rig.submitted == 2);
	CHECK(!run(rig.disk, NVL_BDEV_WRITE, 0, RIG_BLOCK, LONG) && rig.bytes[0] == 2);
	rig_close();
}

TEST(a_timeout_cancels_what_a_rate_limit_holds)
{
	static struct probe ahead[100];

	REQUIRE(rig_open(true, 0));
	rig.completes_at_once = true;
	rig_limit(rig.disk, 1);
	for (size_t i = 0; i < NVL_COUNT(ahead); i++)
		rig_submit(rig.disk, &ahead[i], (struct nvl_bdev_io){ .len = RIG_BLOCK, .data = buffer });
	CHECK(run(rig.disk, NVL_BDEV_READ, 0, RIG_BLOCK, SHORT) == -ETIMEDOUT);
	rig_limit(rig.disk, 0);
	CHECK(rig.submitted == NVL_COUNT(ahead));
	rig_close();
}
