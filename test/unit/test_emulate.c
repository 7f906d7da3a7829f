#include "unit.h"

#include "disk_rig.h"

#define LACKS_ALL (NVL_BDEV_LACKS_FUA | NVL_BDEV_LACKS_ZERO | NVL_BDEV_LACKS_UNMAP)
#define PIECE ((uint64_t)128 * KIB)

static uint8_t data[RIG_BLOCK];
static const struct nvl_bdev_io durable_write = {
	.op = NVL_BDEV_WRITE, .flags = NVL_BDEV_FUA, .len = sizeof(data), .data = data
};
static const struct nvl_bdev_io durable_zeroing = {
	.op = NVL_BDEV_ZERO, .flags = NVL_BDEV_FUA, .offset = RIG_BLOCK, .len = PIECE + RIG_BLOCK
};

/* Checks the one I/O that the back end has, and completes it. */
static void expect(enum nvl_bdev_op op, uint64_t offset, uint64_t len, bool is_durable)
{
	const struct nvl_bdev_io *io = rig_held();

	REQUIRE(io && io->link.next == &rig.held);
	CHECK(io->op == op && io->offset == offset && io->len == len);
	CHECK(!!(io->flags & NVL_BDEV_FUA) == is_durable);
	rig_complete(NVL_SC_SUCCESS);
}

static bool has_succeeded(const struct probe *probe)
{
	return probe->ends == 1 && !probe->io.status;
}

TEST(zeroing_and_fua_become_writes_and_a_flush_that_are_not_counted)
{
	struct nvl_bdev_stats stats;
	struct probe probe;

	REQUIRE(rig_open(true, LACKS_ALL));
	memset(rig.bytes, 1, 2 * PIECE);
	rig_submit(rig.disk, &probe, durable_zeroing);
	expect(NVL_BDEV_WRITE, RIG_BLOCK, PIECE, false);
	expect(NVL_BDEV_WRITE, RIG_BLOCK + PIECE, RIG_BLOCK, false);
	CHECK(!probe.ends && nvl_bdev_in_flight(rig.disk) == 1);
	expect(NVL_BDEV_FLUSH, 0, 0, false);
	CHECK(has_succeeded(&probe) && nvl_all_zero(rig.bytes + RIG_BLOCK, durable_zeroing.len));
	CHECK(rig.bytes[RIG_BLOCK - 1] && rig.bytes[RIG_BLOCK + durable_zeroing.len]);
	nvl_bdev_total_stats(rig.disk, &stats);
	CHECK(stats.op[NVL_BDEV_ZERO].ops == 1 && !stats.op[NVL_BDEV_WRITE].ops &&
	      !stats.op[NVL_BDEV_FLUSH].ops);
	rig_close();
}

TEST(zeroings_that_run_at_once_share_one_buffer)
{
	struct probe probes[8];

	REQUIRE(rig_open(false, LACKS_ALL));
	memset(rig.bytes, 1, (size_t)64 * RIG_BLOCK);
	for (uint64_t i = 0; i < NVL_COUNT(probes); i++)
		rig_submit(rig.disk, &probes[i],
			   (struct nvl_bdev_io){ .op = NVL_BDEV_ZERO,
						 .offset = i * (i + 1) / 2 * RIG_BLOCK,
						 .len = (i + 1) * RIG_BLOCK });
	CHECK(nvl_pool_buffers_in_use(&rig.reactors.at[0]->pool) == 1);
	while (rig_held())
		rig_complete(NVL_SC_SUCCESS);
	CHECK(nvl_all_zero(rig.bytes, (size_t)36 * RIG_BLOCK) && rig.bytes[(size_t)36 * RIG_BLOCK]);
	rig_close();
}

TEST(only_what_a_back_end_lacks_is_emulated)
{
	struct probe probe;

	REQUIRE(rig_open(true, NVL_BDEV_LACKS_ZERO));
	rig_submit(rig.disk, &probe, durable_zeroing);
	expect(NVL_BDEV_WRITE, RIG_BLOCK, PIECE, true);
	expect(NVL_BDEV_WRITE, RIG_BLOCK + PIECE, RIG_BLOCK, true);
	CHECK(has_succeeded(&probe));
	rig_close();
	REQUIRE(rig_open(true, NVL_BDEV_LACKS_FUA));
	rig_submit(rig.disk, &probe, durable_zeroing);
	expect(NVL_BDEV_ZERO, RIG_BLOCK, durable_zeroing.len, false);
	expect(NVL_BDEV_FLUSH, 0, 0, false);
	CHECK(has_succeeded(&probe));
	rig_close();
}

TEST(a_disk_without_a_cache_gets_no_flush)
{
	struct probe flush, unmap, write;

	REQUIRE(rig_open(false, LACKS_ALL));
	rig_submit(rig.disk, &flush, (struct nvl_bdev_io){ .op = NVL_BDEV_FLUSH });
	rig_submit(rig.disk, &unmap, (struct nvl_bdev_io){ .op = NVL_BDEV_UNMAP, .len = RIG_BLOCK });
	rig_submit(rig.disk, &write, durable_write);
	expect(NVL_BDEV_WRITE, 0, RIG_BLOCK, false);
	CHECK(has_succeeded(&flush) && has_succeeded(&unmap) && has_succeeded(&write) && rig.submitted == 1);
	rig_close();
}

TEST(a_failed_step_ends_the_io_also_under_a_rate_limit)
{
	struct nvl_bdev_stats stats;
	struct probe probe;

	REQUIRE(rig_open(true, LACKS_ALL));
	rig_submit(rig.disk, &probe, durable_zeroing);
	rig_complete(NVL_SC_WRITE_FAULT);
	CHECK(probe.ends == 1 && probe.io.status == NVL_SC_WRITE_FAULT && !rig_held());
	rig_limit(rig.disk, 1);
	rig_submit(rig.disk, &probe, durable_write);
	expect(NVL_BDEV_WRITE, 0, RIG_BLOCK, false);
	rig_complete(NVL_SC_WRITE_FAULT);
	nvl_bdev_total_stats(rig.disk, &stats);
	CHECK(probe.ends == 1 && probe.io.status == NVL_SC_WRITE_FAULT && stats.errors == 2);
	rig_close();
}
