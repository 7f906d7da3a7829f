#include "lvol_rig.h"

#include "lvol/format.h"
#include "util/clock.h"

#include <stdio.h>

#define CLUSTER ((uint64_t)64 * KIB)
#define PAGE ((uint64_t)4 * KIB)
#define FULL (NVL_SC_CAPACITY_EXCEEDED | NVL_SC_DNR)

static uint16_t discard(const char *name, uint64_t offset, uint64_t len)
{
	return lvol_io(name, (struct nvl_bdev_io){ .op = NVL_BDEV_UNMAP, .offset = offset, .len = len });
}

static uint16_t flush(const char *name)
{
	return lvol_io(name, (struct nvl_bdev_io){ .op = NVL_BDEV_FLUSH });
}

static uint64_t used(void)
{
	return lvs_info().total_clusters - lvs_info().free_clusters;
}

static const struct lv_super *super_on_disk(void)
{
	return (const struct lv_super *)(rig.bytes + LV_SUPER_OFFSET(0));
}

LVOL_TEST(a_new_volume_shows_only_what_was_written_to_it, CLUSTER)
{
	REQUIRE(lvol_create("thick", 2 * CLUSTER - 1, false));
	CHECK(used() == 2 && lvol_info("thick").size == 2 * CLUSTER);
	CHECK(!lvol_fill("thick", PAGE + 512, 512, 1));
	lvs_kill();
	REQUIRE(!lvs_open(NULL));
	CHECK(lvol_holds("thick", 0, PAGE + 512, 0));
	CHECK(lvol_holds("thick", PAGE + 512, 512, 1));
	CHECK(lvol_holds("thick", PAGE + 1024, 2 * CLUSTER - PAGE - 1024, 0));
}

LVOL_TEST(an_overwrite_makes_no_commit, CLUSTER)
{
	REQUIRE(lvol_create("v", CLUSTER, true));
	CHECK(!lvol_fill("v", 0, PAGE, 1));
	lvs_close();
	REQUIRE(!lvs_open(NULL));
	CHECK(!lvol_fill("v", 0, PAGE, 2));
	CHECK(!flush("v"));
	CHECK(!lvs_info().commits && !lvs_info().checkpoints);
}

LVOL_TEST(a_long_chain_of_partly_written_clusters_reads_right, CLUSTER)
{
	char name[16];

	REQUIRE(lvol_create("v", CLUSTER, true));
	CHECK(!lvol_fill("v", 0, CLUSTER, 200));
	for (unsigned i = 0; i < 70; i++) {
		snprintf(name, sizeof(name), "s%u", i);
		CHECK(!lvol_snapshot("v", name));
		CHECK(!lvol_fill("v", i % 10 ? 0 : (1 + i / 10) * PAGE, PAGE, (uint8_t)i));
	}
	for (unsigned deleted = 0; deleted <= 70; deleted++) {
		for (unsigned i = 0; deleted % 10 == 0 && i < 70; i += 10)
			CHECK(lvol_holds("v", (1 + i / 10) * PAGE, PAGE, (uint8_t)i));
		CHECK(lvol_holds("v", 8 * PAGE, 8 * PAGE, 200));
		snprintf(name, sizeof(name), "s%u", deleted * 33 % 70);
		CHECK(deleted == 70 || !lvol_delete(name));
	}
	CHECK(lvol_holds("v", 0, PAGE, 69) && used() == 1);
}

LVOL_TEST(a_full_store_refuses_thin_writes_and_can_delete, CLUSTER)
{
	REQUIRE(lvol_create("thin", 4 * CLUSTER, true));
	CHECK(!lvol_fill("thin", 0, CLUSTER, 1));
	CHECK(!lvol_snapshot("thin", "old"));
	CHECK(!lvol_fill("thin", 0, PAGE, 2));
	CHECK(!lvol_create("thick", (lvs_info().free_clusters + 1) * CLUSTER, false));
	REQUIRE(lvol_create("thick", lvs_info().free_clusters * CLUSTER, false));
	CHECK(lvol_fill("thin", CLUSTER, PAGE, 3) == FULL);
	CHECK(lvs_info().is_low && lvs_info().refused_writes == 1 && lvs_info().promised_clusters == 3);
	CHECK(!lvol_fill("thick", 5 * CLUSTER, PAGE, 4));
	CHECK(!lvol_delete("old"));
	CHECK(!nvl_lvs_settle(lvs, LVOL_PATIENCE, NULL));
	CHECK(!lvol_fill("thin", CLUSTER, PAGE, 3));
	CHECK(lvol_holds("thin", 0, PAGE, 2) && lvol_holds("thin", PAGE, CLUSTER - PAGE, 1));
	CHECK(lvol_holds("thin", CLUSTER + PAGE, CLUSTER - PAGE, 0));
}

LVOL_TEST(discard_frees_a_clones_cluster_and_does_not_uncover_its_parent, CLUSTER)
{
	REQUIRE(lvol_create("v", 2 * CLUSTER, true));
	CHECK(!lvol_fill("v", 0, 2 * CLUSTER, 1));
	CHECK(!lvol_snapshot("v", "s"));
	CHECK(!lvol_fill("v", 0, CLUSTER, 2));
	CHECK(!discard("v", 0, 2 * CLUSTER));
	CHECK(used() == 2 && lvol_holds("v", 0, 2 * CLUSTER, 0) && lvol_holds("s", 0, 2 * CLUSTER, 1));
	CHECK(!lvol_delete("s"));
	CHECK(!nvl_lvs_settle(lvs, LVOL_PATIENCE, NULL));
	CHECK(used() == 0 && lvol_holds("v", 0, 2 * CLUSTER, 0));
}

LVOL_TEST(a_deleted_snapshot_stays_while_two_clones_need_it, CLUSTER)
{
	REQUIRE(lvol_create("a", 2 * CLUSTER, true));
	CHECK(!lvol_fill("a", 0, 2 * CLUSTER, 1));
	CHECK(!lvol_snapshot("a", "s"));
	CHECK(!nvl_lvol_clone(nvl_lvs_find(lvs, "s"), "b", NULL, NULL));
	CHECK(!lvol_fill("b", 0, PAGE, 2));
	CHECK(!lvol_delete("s"));
	CHECK(!nvl_lvs_settle(lvs, LVOL_PATIENCE, NULL));
	CHECK(used() == 3 && lvol_info("a").allocated_clusters == 1 && !lvol_info("b").parent);
	CHECK(!lvol_fill("a", 0, 2 * CLUSTER, 3));
	CHECK(lvol_holds("b", PAGE, 2 * CLUSTER - PAGE, 1));
	CHECK(!lvol_delete("a"));
	CHECK(!nvl_lvs_settle(lvs, LVOL_PATIENCE, NULL));
	CHECK(used() == 2 && lvol_info("b").allocated_clusters == 2);
}

LVOL_TEST(the_difference_lists_the_pages_that_were_written, CLUSTER)
{
	struct nvl_lvol_range ranges[2];
	uint64_t offset = 0;

	REQUIRE(lvol_create("v", 4 * CLUSTER, true));
	CHECK(!lvol_fill("v", 0, 3 * CLUSTER, 1));
	CHECK(!lvol_snapshot("v", "monday"));
	CHECK(!lvol_fill("v", PAGE + 512, 512, 2) && !lvol_fill("v", CLUSTER - PAGE, 2 * PAGE, 2));
	CHECK(!lvol_snapshot("v", "tuesday"));
	CHECK(!discard("v", 2 * CLUSTER, 2 * CLUSTER));
	CHECK(!lvol_snapshot("v", "friday") && !lvol_delete("tuesday"));

	struct nvl_lvol *monday = nvl_lvs_find(lvs, "monday"), *friday = nvl_lvs_find(lvs, "friday");

	CHECK(nvl_lvol_diff(monday, friday, &offset, ranges, 2, NULL) == 2 && offset == 2 * CLUSTER);
	CHECK(ranges[0].offset == PAGE && ranges[0].len == PAGE);
	CHECK(ranges[1].offset == CLUSTER - PAGE && ranges[1].len == 2 * PAGE);
	CHECK(nvl_lvol_diff(monday, friday, &offset, ranges, 2, NULL) == 1 && offset == 4 * CLUSTER);
	CHECK(ranges[0].offset == 2 * CLUSTER && ranges[0].len == CLUSTER);
	offset = 0;
	CHECK(nvl_lvol_diff(NULL, friday, &offset, ranges, 2, NULL) == 1 && ranges[0].len == 2 * CLUSTER);
	CHECK(nvl_lvol_diff(monday, nvl_lvs_find(lvs, "v"), &offset, ranges, 2, NULL) == -EINVAL);
}

LVOL_TEST(a_shallow_copy_and_a_new_parent_rebuild_a_snapshot, CLUSTER)
{
	struct nvl_lvol_copy *copy;

	REQUIRE(lvol_create("v", 3 * CLUSTER, true) && lvol_create("twin", 3 * CLUSTER, true));
	CHECK(!lvol_fill("v", 0, 3 * CLUSTER, 1) && !lvol_snapshot("v", "base"));
	CHECK(!lvol_fill("v", CLUSTER, PAGE, 2) && !lvol_snapshot("v", "top"));
	REQUIRE(!nvl_lvol_copy_start(nvl_lvs_find(lvs, "top"), lvol_disk("twin"), NULL, NULL, &copy, NULL));
	CHECK(nvl_lvol_delete(nvl_lvs_find(lvs, "top"), NULL) == -EBUSY);
	CHECK(nvl_wait_until(nvl_lvol_copy_progress(copy).has_ended, LVOL_PATIENCE));
	CHECK(!nvl_lvol_copy_progress(copy).error && nvl_lvol_copy_progress(copy).copied_clusters == 1);
	CHECK(!nvl_lvol_copy_free(copy, NULL));
	CHECK(!lvol_fill("twin", 0, PAGE, 3));
	CHECK(!nvl_lvol_set_parent(nvl_lvs_find(lvs, "twin"), nvl_lvs_find(lvs, "base"), NULL));
	CHECK(lvol_holds("twin", PAGE, CLUSTER - PAGE, 0) && lvol_holds("twin", CLUSTER, PAGE, 2));
	CHECK(lvol_holds("twin", CLUSTER + PAGE, 2 * CLUSTER - PAGE, 1));
}

static void read_sevens(struct nvl_bdev_io *io)
{
	memset(io->data, 7, io->len);
	nvl_bdev_complete(io, NVL_SC_SUCCESS);
}

static int open_sevens(NVL_UNUSED struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	return 0;
}

LVOL_TEST(an_external_parent_is_needed_until_its_clone_is_inflated, CLUSTER)
{
	static const struct nvl_bdev_driver sevens = { .size = sizeof(struct nvl_bdev),
						       .channel_size = sizeof(struct nvl_bdev_channel),
						       .open = open_sevens,
						       .submit = read_sevens };
	struct nvl_bdev_opts opts = { .name = "sevens",
				      .num_blocks = 2 * CLUSTER / RIG_BLOCK,
				      .block_size = RIG_BLOCK };
	struct nvl_bdev *parent;

	REQUIRE(!nvl_bdev_create(&sevens, &opts, NULL, &rig.reactors, &parent, NULL));
	CHECK(!nvl_lvol_clone_bdev(lvs, parent, "v", NULL, NULL));
	CHECK(nvl_lvol_clone_bdev(lvs, lvol_disk("v"), "circle", NULL, NULL) == -EINVAL);
	CHECK(!lvol_fill("v", 512, 512, 1) && !lvol_snapshot("v", "s"));
	lvs_kill();
	REQUIRE(!lvs_open(NULL));
	CHECK(!lvol_disk("v") && !nvl_bdev_first_user(parent));
	CHECK(!nvl_lvs_attach_parent(lvs, parent, NULL));
	CHECK(!lvol_delete("s") && !nvl_lvol_resize(nvl_lvs_find(lvs, "v"), 3 * CLUSTER, NULL));
	CHECK(lvol_holds("v", 1024, 2 * CLUSTER - 1024, 7) && nvl_bdev_first_user(parent));
	CHECK(!nvl_lvs_settle(lvs, LVOL_PATIENCE, NULL));
	CHECK(!nvl_lvol_inflate(nvl_lvs_find(lvs, "v"), NULL));
	REQUIRE(!nvl_bdev_first_user(parent));
	nvl_bdev_destroy(parent);
	CHECK(lvol_holds("v", 512, 512, 1) && lvol_holds("v", 1024, 2 * CLUSTER - 1024, 7));
	CHECK(lvol_holds("v", 2 * CLUSTER, CLUSTER, 0));
}

LVOL_TEST(a_store_grows_in_small_and_large_steps, CLUSTER)
{
	static const uint64_t sizes[] = { 2 * MIB + CLUSTER, 2 * MIB + 2 * CLUSTER + PAGE, 3 * MIB,
					  RIG_BYTES };
	struct nvl_lvs_opts opts = { .name = "small", .cluster_size = CLUSTER, .timeout = LVOL_PATIENCE };

	CHECK(!nvl_lvs_destroy(lvs, NULL));
	lvs = NULL;
	CHECK(lvs_open(NULL) == -ENOENT);
	nvl_bdev_resize(rig.disk, 2 * MIB / RIG_BLOCK);
	REQUIRE(!nvl_lvs_create(rig.disk, &opts, &lvs, NULL) && lvol_create("v", RIG_BYTES, true));
	for (unsigned i = 0; i < NVL_COUNT(sizes); i++) {
		uint64_t before = lvs_info().total_clusters;

		nvl_bdev_resize(rig.disk, sizes[i] / RIG_BLOCK);
		CHECK(!nvl_lvs_grow(lvs, NULL) && lvs_info().total_clusters > before);
		CHECK(!lvol_fill("v", 0, lvs_info().total_clusters * CLUSTER, (uint8_t)(i + 1)));
		lvs_kill();
		REQUIRE(!lvs_open(NULL));
		CHECK(lvol_holds("v", 0, lvs_info().total_clusters * CLUSTER, (uint8_t)(i + 1)));
	}
}

LVOL_TEST(each_volume_fails_one_flush_after_the_disk_has_lost_writes, CLUSTER)
{
	REQUIRE(lvol_create("a", CLUSTER, true) && lvol_create("b", CLUSTER, true));
	CHECK(!lvol_fill("a", 0, PAGE, 1) && !lvol_fill("b", 0, PAGE, 2));

	uint64_t checkpoints = lvs_info().checkpoints;

	nvl_bdev_report_lost_writes(rig.disk);
	CHECK(!lvol_fill("a", PAGE, PAGE, 1) && lvs_info().checkpoints == checkpoints + 1);
	CHECK(flush("a") == NVL_BDEV_WRITES_LOST && flush("b") == NVL_BDEV_WRITES_LOST);
	CHECK(!flush("a") && !flush("b"));
}

LVOL_TEST(an_overwrite_waits_for_a_checkpoint_after_the_disk_has_lost_writes, CLUSTER)
{
	REQUIRE(lvol_create("v", CLUSTER, true));
	CHECK(!lvol_fill("v", 0, PAGE, 1));

	uint64_t checkpoints = lvs_info().checkpoints;

	nvl_bdev_report_lost_writes(rig.disk);
	CHECK(!lvol_fill("v", 0, PAGE, 2) && lvs_info().checkpoints == checkpoints + 1);
}

LVOL_TEST(a_read_beyond_a_volume_that_has_shrunk_fails, CLUSTER)
{
	static uint8_t data[PAGE];
	struct nvl_bdev_io read = { .op = NVL_BDEV_READ, .offset = CLUSTER, .len = PAGE, .data = data };

	REQUIRE(lvol_create("v", 2 * CLUSTER, true));
	CHECK(!lvol_fill("v", 0, 2 * CLUSTER, 1) && !nvl_lvol_resize(nvl_lvs_find(lvs, "v"), CLUSTER, NULL));
	CHECK(lvol_io("v", read) == (NVL_SC_LBA_OUT_OF_RANGE | NVL_SC_DNR));
}

static void expect_damage(uint8_t *byte, const char *text)
{
	static uint8_t before[RIG_BYTES];
	struct nvl_error err;

	*byte ^= 1;
	memcpy(before, rig.bytes, sizeof(before));
	REQUIRE(lvs_open(&err) == -EUCLEAN);
	CHECK(strstr(err.message, text) != NULL);
	CHECK(!memcmp(before, rig.bytes, sizeof(before)));
	*byte ^= 1;
}

LVOL_TEST(damage_is_named_and_left_as_it_is, CLUSTER)
{
	REQUIRE(lvol_create("v", CLUSTER, true));
	lvs_close();

	uint8_t *log = rig.bytes + nvl_lv_log_offset(super_on_disk());

	expect_damage(rig.bytes + 100, "label");
	expect_damage(log + 50, "commit 0 of its checkpoint");
	expect_damage(log + PAGE + 50, "commit 1 of its journal");
	rig.bytes[LV_SUPER_OFFSET(0) + 40] ^= 1;
	expect_damage(rig.bytes + LV_SUPER_OFFSET(1) + 40, "superblocks");
	REQUIRE(!lvs_open(NULL));
	CHECK(nvl_lvs_find(lvs, "v") != NULL);
}

LVOL_TEST(the_largest_checkpoint_fits_its_area, PAGE * 2)
{
	uint64_t clusters = lvs_info().total_clusters, holes = clusters + LV_EXTRA_HOLES;
	char name[16];

	/* Each cluster is partly written, and no two holes are neighbours. */
	REQUIRE(lvol_create("full", clusters * 2 * PAGE, false));
	for (uint64_t i = 0; i < clusters; i++)
		CHECK(!lvol_fill("full", i * 2 * PAGE, PAGE, 1));
	CHECK(!lvol_snapshot("full", "s"));
	for (unsigned i = 0; lvs_info().volumes < lvs_info().volumes_max; i++) {
		snprintf(name, sizeof(name), "c%u", i);
		REQUIRE(!nvl_lvol_clone(nvl_lvs_find(lvs, "s"), name, NULL, NULL));
		for (uint64_t index = 0; holes && index < clusters; index += 2, holes--)
			CHECK(!discard(name, index * 2 * PAGE, 2 * PAGE));
	}
	CHECK(!lvol_create("one more", 0, true));
	CHECK(!discard("full", 0, 2 * PAGE) && lvol_holds("full", 0, PAGE, 1));
	lvs_kill();
	REQUIRE(!lvs_open(NULL));
	CHECK(!lvol_delete("c0") && lvs_info().checkpoints == 1);
}
