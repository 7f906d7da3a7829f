/* An open mirror, and members that fail. The simulator tries these at random, and with power cuts. */
#include "raid_rig.h"

#define PAGE ((uint64_t)4 * KIB)

static uint64_t failures_of(unsigned slot)
{
	struct nvl_raid_member_info info;

	nvl_raid_get_member(array, slot, &info);
	return info.failures;
}

static uint16_t flush(void)
{
	return raid_io((struct nvl_bdev_io){ .op = NVL_BDEV_FLUSH });
}

RAID_TEST(writes_zeroings_and_unmaps_reach_all_members)
{
	REQUIRE(!raid_create(3));
	CHECK(array->blocks * RIG_BLOCK == RAID_BYTES && array->unmapped_reads_zero);
	CHECK(!raid_fill(RIG_BLOCK, 5 * RAID_REGION, 1) && !flush());
	CHECK(!raid_io((struct nvl_bdev_io){ NVL_BDEV_ZERO, .offset = PAGE, .len = RAID_REGION }));
	CHECK(!raid_io(
		(struct nvl_bdev_io){ NVL_BDEV_UNMAP, .offset = 2 * RAID_REGION, .len = 2 * RAID_REGION }));
	CHECK(raid_holds(RIG_BLOCK, PAGE - RIG_BLOCK, 1) && raid_holds(PAGE, RAID_REGION, 0));
	CHECK(raid_holds(2 * RAID_REGION, 2 * RAID_REGION, 0) && raid_holds(4 * RAID_REGION, RAID_REGION, 1));
	CHECK(drives_are_equal(0, 1) && drives_are_equal(0, 2) && raid_is_whole());
	/* One write of the bitmap made the array, and one served all six regions. */
	CHECK(raid_info().dirty_regions == 6 && raid_info().bitmap_writes == 2);
}

RAID_TEST(a_member_that_fails_and_returns_gets_only_what_it_missed)
{
	raid_opts.sweep_period = MSEC;
	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, RAID_BYTES, 1) && raid_is_whole());
	EVENTUALLY(!raid_info().dirty_regions);
	nvl_store(drives[0].status, NVL_SC_WRITE_FAULT);
	CHECK(!raid_fill(3 * RAID_REGION, PAGE, 2) && raid_holds(3 * RAID_REGION, PAGE, 2) && !flush());
	EVENTUALLY(raid_state(0) == NVL_RAID_FAILED);
	CHECK(nvl_bdev_health(array).critical_warning == NVL_WARNING_RELIABILITY);
	nvl_store(drives[0].data_written, 0);
	nvl_store(drives[0].status, 0);
	EVENTUALLY(raid_is_whole());
	CHECK(nvl_load(drives[0].data_written) == RAID_REGION && drives_are_equal(0, 1));
	CHECK(!nvl_bdev_health(array).critical_warning);
}

RAID_TEST(the_last_member_is_not_dropped)
{
	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, PAGE, 1));
	nvl_store(drives[0].status, NVL_SC_WRITE_FAULT);
	nvl_store(drives[1].status, NVL_SC_WRITE_FAULT);
	CHECK(raid_fill(0, PAGE, 2) && raid_fill(RAID_REGION, PAGE, 2) && flush() && !raid_holds(0, PAGE, 1));
	CHECK(raid_state(0) == NVL_RAID_CURRENT && raid_state(1) == NVL_RAID_CURRENT);
	nvl_store(drives[1].status, 0);
	CHECK(raid_holds(0, PAGE, 1) && !raid_fill(RAID_REGION, PAGE, 3));
	CHECK(nvl_raid_remove(array, 1, NVL_RAID_LOST, NULL) == -EBUSY);
}

RAID_TEST(a_late_write_has_its_own_data_and_lands_before_the_resync)
{
	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, PAGE, 1));
	nvl_store(drives[1].hangs, true);
	CHECK(!raid_fill(0, 2 * PAGE, 2) && !raid_fill(0, PAGE, 3));
	EVENTUALLY(raid_state(1) == NVL_RAID_FAILED);
	/* It answers again, but still has the old write. */
	nvl_store(drives[1].hangs, false);
	nvl_clock_sleep(4 * raid_opts.timeout);
	CHECK(raid_state(1) == NVL_RAID_FAILED);
	nvl_raid_set_pace(array, RIG_BLOCK, 1);
	drive_release(1);
	CHECK(drive_holds(1, PAGE, PAGE, 2));
	nvl_raid_set_pace(array, 0, 0);
	EVENTUALLY(raid_is_whole());
	CHECK(drive_holds(1, 0, PAGE, 3) && drives_are_equal(0, 1));
}

RAID_TEST(a_read_that_hangs_is_answered_by_another_member)
{
	uint8_t data[PAGE];

	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, PAGE, 1));
	nvl_store(drives[0].hangs, true);
	CHECK(!raid_io((struct nvl_bdev_io){ NVL_BDEV_READ, .len = PAGE, .data = data }) && data[0] == 1);
	EVENTUALLY(raid_state(0) == NVL_RAID_FAILED);
	data[0] = 7;
	drive_release(0);
	CHECK(data[0] == 7);
	EVENTUALLY(raid_is_whole());
}

RAID_TEST(members_that_all_hang_are_waited_for)
{
	uint8_t data[PAGE] = { 5 };
	struct raid_job write = { { NVL_BDEV_WRITE, .len = PAGE, .data = data } };

	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, PAGE, 1));
	nvl_store(drives[0].hangs, true);
	nvl_store(drives[1].hangs, true);
	raid_start(&write);
	nvl_clock_sleep(3 * raid_opts.timeout);
	CHECK(!nvl_load(write.has_ended) && !failures_of(0) && !failures_of(1));
	drive_release(1);
	CHECK(!raid_wait(&write) && drive_holds(1, 0, 1, 5));
	EVENTUALLY(raid_state(0) == NVL_RAID_FAILED);
}

RAID_TEST(a_hung_member_can_be_removed_and_is_not_taken_while_it_has_io)
{
	REQUIRE(!raid_create(2));
	nvl_store(drives[1].hangs, true);
	CHECK(!raid_fill(0, PAGE, 1) && !nvl_raid_remove(array, 1, NVL_RAID_LOST, NULL));
	CHECK(nvl_raid_add(array, drives[1].bdev, NVL_RAID_ANY_SLOT, NVL_RAID_RETURNING, NULL) == -EBUSY);
	raid_close();
	REQUIRE(!raid_assemble(3, NULL));
	CHECK(raid_state(1) == NVL_RAID_MISSING);
	drive_release(1);
	CHECK(!nvl_raid_add(array, drives[1].bdev, NVL_RAID_ANY_SLOT, NVL_RAID_RETURNING, NULL));
	EVENTUALLY(raid_is_whole());
	CHECK(drives_are_equal(0, 1));
}

RAID_TEST(bad_blocks_in_different_places_are_served_and_written_back)
{
	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, 2 * PAGE, 1));
	nvl_store(drives[0].bad_byte, raid_data_offset() + RIG_BLOCK);
	nvl_store(drives[1].bad_byte, raid_data_offset() + PAGE);
	CHECK(raid_holds(0, 2 * PAGE, 1) && !nvl_load(drives[0].bad_byte) && !nvl_load(drives[1].bad_byte));
	CHECK(raid_is_whole() && !failures_of(0) && !failures_of(1));
	nvl_store(drives[0].bad_byte, raid_data_offset() + PAGE);
	nvl_store(drives[1].bad_byte, raid_data_offset() + PAGE);
	CHECK(!raid_holds(0, 2 * PAGE, 1) && raid_info().unreadable_blocks == 1 && raid_holds(0, PAGE, 1));
}

RAID_TEST(overlapping_writes_reach_the_members_in_one_order)
{
	static uint8_t data[RIG_REACTORS][2 * PAGE];
	struct raid_job jobs[RIG_REACTORS];

	raid_opts.timeout = RAID_PATIENCE;
	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, PAGE, 9));
	nvl_store(drives[1].hangs, true);
	for (unsigned i = 0; i < RIG_REACTORS; i++) {
		memset(data[i], (int)i + 1, sizeof(data[i]));
		jobs[i] = (struct raid_job){ { NVL_BDEV_WRITE, .offset = i * PAGE, .len = 2 * PAGE,
					       .data = data[i] },
					     RIG_REACTORS - 1 - i };
		raid_start(&jobs[i]);
	}
	drive_release(1);
	for (unsigned i = 0; i < RIG_REACTORS; i++)
		CHECK(!raid_wait(&jobs[i]) && raid_holds(i * PAGE, PAGE, (uint8_t)(i + 1)));
	CHECK(drives_are_equal(0, 1));
}

RAID_TEST(a_member_that_loses_writes_is_not_read_until_it_has_them_again)
{
	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, PAGE, 1));
	drive_fill(0, 0, PAGE, 0);
	nvl_bdev_report_lost_writes(drives[0].bdev);
	CHECK(raid_holds(0, PAGE, 1) && !flush());
	EVENTUALLY(failures_of(0) == 1 && raid_is_whole());
	CHECK(drives_are_equal(0, 1));
	/* If the only member loses writes, the host must hear of it once. */
	CHECK(!nvl_raid_remove(array, 1, NVL_RAID_LOST, NULL));
	nvl_bdev_report_lost_writes(drives[0].bdev);
	CHECK(flush() == NVL_BDEV_WRITES_LOST && !flush());
}

RAID_TEST(the_mirror_is_available_while_a_current_member_is)
{
	REQUIRE(!raid_create(2));
	nvl_store(drives[0].status, NVL_SC_PATH_ERROR);
	nvl_bdev_set_availability(drives[0].bdev, NVL_BDEV_GONE);
	EVENTUALLY(raid_state(0) == NVL_RAID_FAILED);
	CHECK(!nvl_load(array->is_unavailable));
	nvl_bdev_set_availability(drives[0].bdev, NVL_BDEV_BACK);
	nvl_bdev_set_availability(drives[1].bdev, NVL_BDEV_GONE);
	EVENTUALLY(nvl_load(array->is_gone));
	nvl_store(drives[0].status, 0);
	nvl_bdev_set_availability(drives[1].bdev, NVL_BDEV_BACK);
	EVENTUALLY(!nvl_load(array->is_unavailable) && raid_is_whole());
}

RAID_TEST(reads_prefer_the_member_that_answers_sooner)
{
	uint8_t data[PAGE];
	struct raid_job slow = { { NVL_BDEV_READ, .len = PAGE, .data = data } };

	raid_opts.timeout = RAID_PATIENCE;
	REQUIRE(!raid_create(2));
	nvl_store(drives[0].hangs, true);
	raid_start(&slow);
	nvl_clock_sleep(2 * MSEC);
	drive_release(0);
	CHECK(!raid_wait(&slow));

	uint64_t slow_reads = nvl_load(drives[0].reads);

	for (unsigned i = 0; i < 10; i++) {
		struct raid_job next = { { NVL_BDEV_READ, .len = PAGE, .data = data } };

		raid_start(&next);
		CHECK(!raid_wait(&next));
	}
	CHECK(nvl_load(drives[0].reads) == slow_reads);
}

RAID_TEST(what_a_new_mirror_has_read_stays_when_that_member_fails)
{
	raid_opts.are_equal = false;
	raid_opts.window = RIG_BLOCK;
	raid_opts.rate = 1;
	drive_fill(0, 0, RAID_BYTES, 1);
	drive_fill(1, 0, RAID_BYTES, 2);
	REQUIRE(!raid_create(2));
	CHECK(raid_info().process == NVL_RAID_RESYNC && raid_holds(5 * RAID_REGION + PAGE, RAID_REGION, 1));
	CHECK(!nvl_raid_remove(array, 0, NVL_RAID_LOST, NULL) &&
	      raid_holds(5 * RAID_REGION + PAGE, RAID_REGION, 1));
	nvl_raid_set_pace(array, 0, 0);
	CHECK(!nvl_raid_add(array, drives[0].bdev, NVL_RAID_ANY_SLOT, NVL_RAID_RETURNING, NULL));
	EVENTUALLY(raid_is_whole());
	CHECK(drives_are_equal(0, 1) && raid_holds(RAID_REGION, RAID_REGION, 2));
}

RAID_TEST(a_rebuild_stops_short_of_a_block_that_nobody_can_read)
{
	raid_opts.copies_first = true;
	drive_fill(0, 0, RAID_BYTES, 1);
	nvl_store(drives[0].bad_byte, raid_data_offset() + RAID_REGION);
	REQUIRE(!raid_create(2));
	EVENTUALLY(raid_info().process_done >= RAID_BYTES - RAID_REGION && raid_info().unreadable_blocks);
	CHECK(raid_state(1) == NVL_RAID_REBUILDING && !raid_fill(RAID_REGION, RIG_BLOCK, 1));
	EVENTUALLY(raid_is_whole());
	CHECK(drive_holds(1, 0, RAID_BYTES, 1));
}

static bool scrub(enum nvl_raid_scrub kind, unsigned source)
{
	return !nvl_raid_scrub(array, kind, source, NULL) &&
	       nvl_wait_until(raid_info().scrub.is_complete, RAID_PATIENCE);
}

RAID_TEST(a_scrub_reports_differences_and_repairs_them)
{
	REQUIRE(!raid_create(3));
	drive_fill(0, PAGE, 2 * RIG_BLOCK, 1);
	drive_fill(2, RAID_BYTES - RIG_BLOCK, 1, 2);
	CHECK(scrub(NVL_RAID_SCRUB_CHECK, NVL_RAID_ANY_SLOT) && drive_holds(0, PAGE, RIG_BLOCK, 1));
	CHECK(raid_info().scrub.differing_blocks == 3 && !raid_info().scrub.repaired_blocks);
	CHECK(raid_info().scrub.first_difference == PAGE);
	CHECK(scrub(NVL_RAID_SCRUB_REPAIR, NVL_RAID_ANY_SLOT) && raid_info().scrub.repaired_blocks == 3);
	CHECK(drive_holds(0, 0, RAID_BYTES, 0) && drive_holds(2, 0, RAID_BYTES, 0));
	drive_fill(2, 0, PAGE, 3);
	CHECK(scrub(NVL_RAID_SCRUB_REPAIR, 2) && drive_holds(0, 0, PAGE, 3) && drives_are_equal(1, 2));
	nvl_raid_set_pace(array, RIG_BLOCK, 1);
	CHECK(!nvl_raid_scrub(array, NVL_RAID_SCRUB_CHECK, NVL_RAID_ANY_SLOT, NULL));
	CHECK(nvl_raid_scrub(array, NVL_RAID_SCRUB_CHECK, NVL_RAID_ANY_SLOT, NULL) == -EBUSY);
	CHECK(!nvl_raid_scrub(array, NVL_RAID_SCRUB_STOP, 0, NULL) && raid_is_whole() &&
	      !raid_info().scrub.is_complete);
}

RAID_TEST(a_mirror_grows_once_all_members_have)
{
	REQUIRE(!raid_create(2));
	drive_fill(0, RAID_BYTES, RAID_BYTES, 1);
	nvl_bdev_resize(drives[0].bdev, (raid_data_offset() + 2 * RAID_BYTES) / RIG_BLOCK);
	CHECK(!nvl_raid_grow(array, NULL) && array->blocks * RIG_BLOCK == RAID_BYTES);
	nvl_bdev_resize(drives[1].bdev, drives[0].bdev->blocks - 1);
	CHECK(!nvl_raid_grow(array, NULL) && array->blocks * RIG_BLOCK == 2 * RAID_BYTES - RIG_BLOCK);
	raid_kill();
	REQUIRE(!raid_assemble(3, NULL));
	CHECK(raid_holds(RAID_BYTES, RAID_BYTES - RIG_BLOCK, 1));
	EVENTUALLY(raid_is_whole());
	CHECK(drives_are_equal(0, 1));
}

RAID_TEST(a_member_that_was_taken_over_stops_the_mirror_for_good)
{
	drives[1].bdev->is_remote = true;
	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, PAGE, 1));
	nvl_store(drives[1].status, NVL_BDEV_TAKEN);
	CHECK(raid_fill(0, PAGE, 2) == NVL_SC_PATH_ERROR);
	EVENTUALLY(nvl_load(array->is_gone));
	CHECK(!raid_holds(0, PAGE, 1) && !raid_holds(0, PAGE, 2));
	raid_close();
	raid_opts.may_degrade = true;
	CHECK(raid_assemble(1, NULL) == -ENODEV);
	raid_opts.force = true;
	CHECK(!raid_assemble(3, NULL) && !raid_fill(0, PAGE, 3));
}

RAID_TEST(a_member_that_hangs_while_it_is_mended_is_dropped)
{
	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, 2 * RAID_REGION, 1));
	/* The bad block lies in the second piece of the read. */
	nvl_store(drives[0].bad_byte, raid_data_offset() + RAID_REGION);
	nvl_store(drives[0].hangs_on_writes, true);
	CHECK(raid_holds(0, 2 * RAID_REGION, 1));
	EVENTUALLY(raid_state(0) == NVL_RAID_FAILED);
}
