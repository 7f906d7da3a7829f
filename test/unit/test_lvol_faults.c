/* A store whose disk holds I/O, and fails it. */
#include "lvol_rig.h"

#include "lvol/store.h"
#include "util/clock.h"

#define CLUSTER ((uint64_t)64 * KIB)
#define PAGE ((uint64_t)4 * KIB)

struct write {
	struct nvl_bdev_io io;
	struct nvl_bdev *bdev;
	bool has_ended;
	uint8_t data[PAGE];
};

static struct faults {
	uint64_t held_from, held_to;	 /* writes there wait until they are released */
	uint64_t failed_from, failed_to; /* writes there land, and are reported as failed */
	struct nvl_bdev_io *held;
} faults;

static void submit_with_faults(struct nvl_bdev_io *io)
{
	bool writes = io->op == NVL_BDEV_WRITE;

	if (writes && io->offset >= faults.held_from && io->offset < faults.held_to && !faults.held) {
		nvl_store(faults.held, io);
	} else if (writes && io->offset >= faults.failed_from && io->offset < faults.failed_to) {
		memcpy(rig.bytes + io->offset, io->data, io->len);
		nvl_bdev_complete(io, NVL_SC_WRITE_FAULT);
	} else {
		rig.disk->driver->submit(io);
	}
}

static void change_faults(struct nvl_reactor *reactor, void *arg)
{
	struct nvl_bdev_io *held = faults.held;

	rig.disk->channel[reactor->index]->submit = submit_with_faults;
	faults = *(struct faults *)arg;
	if (held && held->channel->reactor != reactor)
		faults.held = held;
	else if (held)
		rig.disk->driver->submit(held);
}

/* Also releases the write that is held. */
static void set_faults(struct faults wanted)
{
	nvl_reactors_call(&rig.reactors, change_faults, &wanted);
}

static void note_end(struct nvl_bdev_io *io)
{
	nvl_store(nvl_container_of(io, struct write, io)->has_ended, true);
}

static void submit(struct nvl_reactor *reactor, void *arg)
{
	struct write *write = arg;

	if (reactor->index == 1)
		nvl_bdev_submit(write->bdev->channel[1], &write->io);
}

static void start_held_write(struct write *write, const char *name, uint8_t byte)
{
	*write = (struct write){ { .op = NVL_BDEV_WRITE, .len = PAGE, .data = write->data, .done = note_end },
				 lvol_disk(name) };
	memset(write->data, byte, PAGE);
	set_faults((struct faults){ .held_to = lvs->log.super.area_offset, .held_from = LV_HEAD_SIZE });
	nvl_reactors_call(&rig.reactors, submit, write);
	CHECK(nvl_wait_until(nvl_load(faults.held), LVOL_PATIENCE));
}

static void end_held_write(struct write *write)
{
	set_faults((struct faults){ 0 });
	CHECK(nvl_wait_until(nvl_load(write->has_ended), LVOL_PATIENCE) && !write->io.status);
}

LVOL_TEST(a_snapshot_waits_for_a_running_overwrite, CLUSTER)
{
	struct write write;

	REQUIRE(lvol_create("v", CLUSTER, true));
	CHECK(!lvol_fill("v", 0, CLUSTER, 1));
	start_held_write(&write, "v", 2);
	lvs->timeout = 20 * MSEC;
	CHECK(lvol_snapshot("v", "s") == -ETIMEDOUT && !nvl_lvs_find(lvs, "s"));
	lvs->timeout = LVOL_PATIENCE;
	CHECK(!lvol_fill("v", PAGE, PAGE, 3));
	end_held_write(&write);
	CHECK(!lvol_snapshot("v", "s") && lvol_holds("s", 0, PAGE, 2));
}

LVOL_TEST(a_cluster_is_not_used_again_while_a_write_to_it_runs, CLUSTER)
{
	struct write write;

	REQUIRE(lvol_create("old", CLUSTER, true) && lvol_create("new", CLUSTER, true));
	CHECK(!lvol_fill("old", 0, CLUSTER, 1));
	start_held_write(&write, "old", 2);
	CHECK(!nvl_lvol_resize(nvl_lvs_find(lvs, "old"), 0, NULL));
	CHECK(nvl_lvs_settle(lvs, 20 * MSEC, NULL) == -ETIMEDOUT);
	CHECK(!lvol_fill("new", 0, CLUSTER, 3));
	end_held_write(&write);
	CHECK(lvol_holds("new", 0, CLUSTER, 3));
}

LVOL_TEST(a_failed_discard_that_has_landed_does_not_undo_later_writes, CLUSTER)
{
	struct nvl_bdev_io discard = { .op = NVL_BDEV_UNMAP, .len = CLUSTER };

	REQUIRE(lvol_create("v", CLUSTER, true));
	CHECK(!lvol_fill("v", 0, CLUSTER, 1));
	set_faults((struct faults){ .failed_from = lvs->log.super.area_offset, .failed_to = RIG_BYTES });
	CHECK(lvol_io("v", discard) == NVL_SC_WRITE_FAULT);
	CHECK(lvol_fill("v", 0, PAGE, 2) == NVL_SC_WRITE_FAULT && lvs_info().is_failing);
	CHECK(lvol_snapshot("v", "s") == -EIO && lvol_holds("v", 0, CLUSTER, 1));
	set_faults((struct faults){ 0 });
	CHECK(!lvol_fill("v", 0, PAGE, 3) && !lvs_info().is_failing);
	lvs_kill();
	REQUIRE(!lvs_open(NULL));
	CHECK(lvol_holds("v", 0, PAGE, 3) && lvol_holds("v", PAGE, CLUSTER - PAGE, 1) &&
	      !nvl_lvs_find(lvs, "s"));
}

LVOL_TEST(a_superblock_that_failed_but_has_landed_leaves_a_whole_store, CLUSTER)
{
	set_faults((struct faults){ .failed_to = LV_HEAD_SIZE });
	CHECK(!lvol_create("never", CLUSTER, true) && !lvol_create("never", CLUSTER, true));
	set_faults((struct faults){ 0 });
	REQUIRE(lvol_create("v", CLUSTER, true));
	lvs_kill();
	REQUIRE(!lvs_open(NULL));
	CHECK(lvs_info().volumes == 1 && nvl_lvs_find(lvs, "v"));
}
