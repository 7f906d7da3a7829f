/* Which members an array starts with, and when it refuses to. */
#include "raid/format.h"
#include "raid_rig.h"

#define PAGE ((uint64_t)4 * KIB)

static int add(unsigned drive, enum nvl_raid_admission admission)
{
	return nvl_raid_add(array, drives[drive].bdev, NVL_RAID_ANY_SLOT, admission, NULL);
}

static int force(unsigned present, const struct drive *winner)
{
	raid_opts.force = true;
	raid_opts.winner = winner ? winner->bdev : NULL;

	int rc = raid_assemble(present, NULL);

	raid_opts.force = false;
	raid_opts.winner = NULL;
	return rc;
}

/* Drive 0 then has 2 in its first page, and drive 1, which is stale, has 1. */
static bool make_second_stale(void)
{
	if (raid_create(2) || raid_fill(0, PAGE, 1))
		return false;
	nvl_store(drives[1].status, NVL_SC_WRITE_FAULT);

	uint16_t status = raid_fill(0, PAGE, 2);

	raid_kill();
	nvl_store(drives[1].status, 0);
	raid_opts.may_degrade = true;
	return !status;
}

RAID_TEST(a_closed_mirror_is_clean_and_opens_without_a_write)
{
	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, RAID_BYTES, 1));
	raid_close();

	struct nvl_raid_label label;

	REQUIRE(!nvl_raid_probe(drives[SIDE].bdev, RAID_PATIENCE, &label, NULL) && !raid_assemble(3, NULL));
	CHECK(raid_is_whole() && !raid_info().dirty_regions && !raid_info().bitmap_writes);
	CHECK(raid_info().label.generation == label.generation && raid_holds(0, RAID_BYTES, 1));
}

RAID_TEST(after_a_crash_only_the_regions_that_were_written_are_compared)
{
	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(7 * RAID_REGION, PAGE, 1));
	raid_kill();
	drive_fill(1, 7 * RAID_REGION + PAGE, PAGE, 2);
	REQUIRE(!raid_assemble(3, NULL));
	EVENTUALLY(raid_is_whole());
	CHECK(raid_info().synced_bytes == RAID_REGION && drives_are_equal(0, 1));
}

RAID_TEST(a_start_without_a_member_waits_and_then_serves)
{
	REQUIRE(!raid_create(2));
	raid_close();
	CHECK(raid_assemble(2, NULL) == -EAGAIN);
	raid_opts.may_degrade = true;
	REQUIRE(!raid_assemble(2, NULL));
	CHECK(raid_state(0) == NVL_RAID_MISSING && !raid_fill(0, PAGE, 1));
	raid_close();
	CHECK(raid_assemble(1, NULL) == -ENODEV);
	raid_opts.may_degrade = false;
	REQUIRE(!raid_assemble(3, NULL));
	CHECK(raid_holds(0, PAGE, 1));
	EVENTUALLY(raid_is_whole());
	CHECK(raid_info().synced_bytes == RAID_REGION && drives_are_equal(0, 1));
}

RAID_TEST(a_stale_member_is_served_only_by_force_and_the_other_is_then_kept)
{
	struct nvl_error err;

	REQUIRE(make_second_stale());
	CHECK(raid_assemble(2, &err) == -ENODEV && strstr(err.message, "stale"));
	REQUIRE(!force(2, NULL));
	CHECK(raid_holds(0, PAGE, 1));
	CHECK(add(0, NVL_RAID_RETURNING) == -EUCLEAN && add(0, NVL_RAID_NEW) == -EUCLEAN);
	raid_close();
	REQUIRE(!raid_assemble(3, NULL));
	CHECK(raid_state(0) == NVL_RAID_REFUSED && raid_holds(0, PAGE, 1) && drive_holds(0, 0, PAGE, 2));
	CHECK(!add(0, NVL_RAID_OVERWRITE));
	EVENTUALLY(raid_is_whole());
	CHECK(drive_holds(0, 0, PAGE, 1));
}

SUPERBLOCK_TEST(without_a_witness_a_lone_member_needs_force)
{
	raid_opts.side = NULL;
	REQUIRE(make_second_stale());
	CHECK(raid_assemble(2, NULL) == -ENODEV);
	CHECK(!raid_assemble(1, NULL) && raid_holds(0, PAGE, 2));
}

SUPERBLOCK_TEST(members_that_were_written_separately_are_refused)
{
	struct nvl_error err;

	raid_opts.side = NULL;
	REQUIRE(!raid_create(2));
	raid_close();
	/* Both halves end with the same generation. */
	for (unsigned i = 0; i < 2; i++) {
		REQUIRE(!force(1U << i, NULL));
		CHECK(!raid_fill(i * PAGE, PAGE, 1));
		raid_close();
	}
	CHECK(raid_assemble(3, &err) == -EUCLEAN && strstr(err.message, "written separately"));
	CHECK(force(3, NULL) == -EUCLEAN);
	REQUIRE(!force(3, &drives[1]));
	CHECK(raid_holds(0, PAGE, 0) && raid_holds(PAGE, PAGE, 1) && raid_state(0) == NVL_RAID_REFUSED);
}

SUPERBLOCK_TEST(a_member_that_was_restored_from_a_copy_is_rebuilt_whole)
{
	static uint8_t copy[DRIVE_BYTES_MAX];

	REQUIRE(!raid_create(2));
	raid_close();
	memcpy(copy, drives[0].bytes, sizeof(copy));
	REQUIRE(!raid_assemble(3, NULL));
	CHECK(!raid_fill(0, PAGE, 1));
	raid_close();
	memcpy(drives[0].bytes, copy, sizeof(copy));
	REQUIRE(!raid_assemble(3, NULL));
	CHECK(raid_holds(0, PAGE, 1));
	EVENTUALLY(raid_is_whole());
	CHECK(drives_are_equal(0, 1));
}

SUPERBLOCK_TEST(one_sound_copy_of_the_header_is_enough_and_a_damaged_bitmap_counts_as_set)
{
	struct nvl_raid_label label;

	REQUIRE(!raid_create(2));
	raid_close();
	drives[0].bytes[100] ^= 1;
	drives[1].bytes[rd_header_offset(1, RIG_BLOCK) + 300] ^= 1;
	drives[1].bytes[rd_bitmap_offset(RIG_BLOCK) + 100] ^= 1;
	REQUIRE(!raid_assemble(3, NULL));
	EVENTUALLY(raid_is_whole());
	CHECK(raid_info().synced_bytes == RAID_BYTES);
	raid_close();
	drives[0].bytes[100] ^= 1;
	CHECK(!nvl_raid_probe(drives[0].bdev, RAID_PATIENCE, &label, NULL) && !strcmp(label.name, "array"));
	drives[0].bytes[rd_header_offset(1, RIG_BLOCK) + 100] ^= 1;
	CHECK(nvl_raid_probe(drives[0].bdev, RAID_PATIENCE, &label, NULL) == -EUCLEAN);
	CHECK(nvl_raid_probe(drives[2].bdev, RAID_PATIENCE, &label, NULL) == -ENOENT);
}

RAID_TEST(a_rebuild_carries_on_after_a_restart)
{
	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, RAID_BYTES, 1));
	raid_close();
	REQUIRE(!raid_assemble(3, NULL));
	CHECK(add(2, NVL_RAID_NEW) == -EXFULL && !nvl_raid_remove(array, 1, NVL_RAID_RETIRED, NULL));
	CHECK(add(1, NVL_RAID_RETURNING) == -ENOENT && add(2, NVL_RAID_RETURNING) == -ENOENT);
	/* Each change of the rate lets one step through. */
	nvl_raid_set_pace(array, 0, 1);
	CHECK(!add(2, NVL_RAID_NEW) && add(2, NVL_RAID_NEW) == -EEXIST);
	EVENTUALLY(raid_info().process_done == RAID_REGION);
	nvl_raid_set_pace(array, 0, 2);
	EVENTUALLY(raid_info().process_done == 2 * RAID_REGION);
	CHECK(raid_info().process == NVL_RAID_REBUILD && raid_info().target == 1);
	raid_close();

	struct nvl_bdev *disks[] = { drives[0].bdev, drives[2].bdev };

	raid_opts.force = true;
	CHECK(nvl_raid_assemble(&raid_opts, (struct nvl_bdev *[]){ NULL, disks[1] }, 2, &array, NULL) ==
	      -ENODEV);
	raid_opts.force = false;
	REQUIRE(!nvl_raid_assemble(&raid_opts, disks, 2, &array, NULL));
	EVENTUALLY(raid_is_whole());
	CHECK(raid_info().synced_bytes == RAID_BYTES - 2 * RAID_REGION && drives_are_equal(0, 2));
}

RAID_TEST(a_mirror_whose_remote_member_is_missing_does_not_start_by_itself)
{
	drives[1].bdev->is_remote = true;
	raid_opts.may_degrade = true;
	REQUIRE(!raid_create(2));
	raid_close();
	CHECK(raid_assemble(1, NULL) == -ENODEV);
	/* Nor does the member's own machine. */
	drives[1].bdev->is_remote = false;
	CHECK(raid_assemble(2, NULL) == -ENODEV);
}

RAID_TEST(a_takeover_that_is_found_at_a_start_is_remembered)
{
	struct nvl_error err;

	drives[1].bdev->is_remote = true;
	REQUIRE(make_second_stale());
	nvl_store(drives[1].status, NVL_BDEV_TAKEN);
	CHECK(raid_assemble(3, &err) == -ENODEV && strstr(err.message, "taken over"));
	CHECK(raid_assemble(1, &err) == -ENODEV && strstr(err.message, "taken over"));
}

SUPERBLOCK_TEST(a_mirror_outlives_its_witness)
{
	REQUIRE(!raid_create(2));
	nvl_store(drives[SIDE].hangs, true);
	CHECK(!raid_fill(0, PAGE, 1));
	EVENTUALLY(raid_info().is_failing);
	drive_release(SIDE);
	EVENTUALLY(!raid_info().is_failing);
}

static void stripe_grows(enum nvl_raid_level level, uint64_t size_with_first, uint64_t size_with_both)
{
	raid_opts.level = level;
	CHECK(raid_create(2) == -EINVAL);
	raid_opts.strip_size = PAGE;
	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, RAID_BYTES, 1) && !raid_fill(RAID_BYTES, RAID_BYTES, 2));
	for (unsigned i = 0; i < 2; i++) {
		nvl_bdev_resize(drives[i].bdev, (raid_data_offset() + 2 * RAID_BYTES) / RIG_BLOCK);
		CHECK(!nvl_raid_grow(array, NULL) &&
		      array->blocks * RIG_BLOCK == (i ? size_with_both : size_with_first));
	}
	CHECK(!raid_fill(2 * RAID_BYTES, size_with_both - 2 * RAID_BYTES, 3));
	raid_close();
	CHECK(force(1, NULL) == -ENODEV);
	REQUIRE(!raid_assemble(3, NULL));
	CHECK(raid_holds(0, RAID_BYTES, 1) && raid_holds(RAID_BYTES, RAID_BYTES, 2));
	CHECK(raid_holds(2 * RAID_BYTES, size_with_both - 2 * RAID_BYTES, 3));
}

RAID_TEST(a_raid0_grows_and_needs_all_its_members)
{
	stripe_grows(NVL_RAID0, 2 * RAID_BYTES, 4 * RAID_BYTES);
}

RAID_TEST(a_concat_grows_without_moving_data)
{
	uint64_t by_first = raid_opts.has_superblock ? RAID_BYTES : 0;

	stripe_grows(NVL_RAID_CONCAT, 2 * RAID_BYTES + by_first, 3 * RAID_BYTES + by_first);
}

RAID_TEST(a_pause_needs_no_member_and_keeps_the_bitmap)
{
	raid_opts.timeout = RAID_PATIENCE;
	REQUIRE(!raid_create(2));
	CHECK(!raid_fill(0, PAGE, 1));
	nvl_store(drives[1].hangs, true);
	CHECK(!nvl_raid_pause(array, nvl_clock_now() + RAID_PATIENCE, NULL));
	drive_release(1);
	nvl_raid_resume(array);
	CHECK(!raid_fill(0, PAGE, 2) && !nvl_raid_pause(array, nvl_clock_now() + RAID_PATIENCE, NULL));
	nvl_raid_resume(array);
	CHECK(!raid_fill(0, PAGE, 3) && !nvl_raid_pause(array, nvl_clock_now() + RAID_PATIENCE, NULL));
	raid_kill();
	REQUIRE(!raid_assemble(3, NULL));
	CHECK(nvl_wait_until(raid_is_whole(), RAID_PATIENCE));
	CHECK(raid_info().synced_bytes && raid_holds(0, PAGE, 3));
}
