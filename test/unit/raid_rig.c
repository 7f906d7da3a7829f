#include "raid_rig.h"

#include <stdio.h>
#include <stdlib.h>

struct drive drives[DRIVES + 1];
struct nvl_bdev *array;
struct nvl_raid_opts raid_opts;

static void perform(struct drive *drive, struct nvl_bdev_io *io)
{
	uint64_t bad_byte = nvl_load(drive->bad_byte);
	bool is_bad = bad_byte && bad_byte - io->offset < io->len;
	uint16_t status = nvl_load(drive->status)
				  ?: is_bad && io->op == NVL_BDEV_READ ? NVL_SC_READ_ERROR
								       : 0;

	if (!status && io->op == NVL_BDEV_READ) {
		memcpy(io->data, drive->bytes + io->offset, io->len);
		nvl_count(drive->reads, 1);
	} else if (!status && io->op != NVL_BDEV_FLUSH) {
		if (io->op == NVL_BDEV_WRITE)
			memcpy(drive->bytes + io->offset, io->data, io->len);
		else if (io->op == NVL_BDEV_ZERO)
			memset(drive->bytes + io->offset, 0, io->len);
		if (is_bad)
			nvl_store(drive->bad_byte, 0);
		if (io->offset >= raid_data_offset())
			nvl_count(drive->data_written, io->len);
	}
	nvl_bdev_complete(io, status);
}

static void submit(struct nvl_bdev_io *io)
{
	struct drive *drive = io->channel->bdev->context;

	if (nvl_load(drive->hangs) || (nvl_load(drive->hangs_on_writes) && io->op == NVL_BDEV_WRITE))
		nvl_list_append(drive->held.next, &io->link);
	else
		perform(drive, io);
}

static int open_drive(struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	bdev->has_cache = bdev->unmapped_reads_zero = true;
	return 0;
}

static const struct nvl_bdev_driver driver = { .name = "drive",
					       .size = sizeof(struct nvl_bdev),
					       .channel_size = sizeof(struct nvl_bdev_channel),
					       .open = open_drive,
					       .submit = submit };

static void run_test(void *arg)
{
	void (*const *test)(void) = arg;

	for (unsigned i = 0; i <= DRIVES; i++) {
		uint64_t size = i == SIDE ? NVL_RAID_METADATA_SIZE : raid_data_offset() + RAID_BYTES;
		struct nvl_bdev_opts opts = { .num_blocks = size / RIG_BLOCK, .block_size = RIG_BLOCK };

		snprintf(opts.name, sizeof(opts.name), "drive%u", i);
		memset(&drives[i], 0, sizeof(drives[i]));
		nvl_list_init(&drives[i].held);
		REQUIRE(!nvl_bdev_create(&driver, &opts, &drives[i], &rig.reactors, &drives[i].bdev, NULL));
	}
	raid_opts.side = drives[SIDE].bdev;
	(*test)();
	for (unsigned i = 0; i <= DRIVES; i++)
		drive_release(i);
	raid_close();
	for (unsigned i = 0; i <= DRIVES; i++) {
		CHECK(!nvl_bdev_in_flight(drives[i].bdev) && nvl_bdev_claim(drives[i].bdev) == NVL_UNCLAIMED);
		nvl_bdev_destroy(drives[i].bdev);
	}
}

void raid_rig_run(bool has_superblock, void (*test)(void))
{
	raid_opts = (struct nvl_raid_opts){ .name = "array",
					    .has_superblock = has_superblock,
					    .level = NVL_RAID1,
					    .region_size = RAID_REGION,
					    .are_equal = true,
					    .timeout = 16 * MSEC,
					    .sweep_period = 3600 * SEC };
	REQUIRE(rig_open(true, 0));
	rig_run_blocking(run_test, (void *)&test);
	rig_close();
}

int raid_create(unsigned count)
{
	struct nvl_bdev *disks[DRIVES];

	for (unsigned i = 0; i < count; i++)
		disks[i] = drives[i].bdev;
	return nvl_raid_create(&raid_opts, disks, count, &array, NULL);
}

int raid_assemble(unsigned present, struct nvl_error *err)
{
	struct nvl_bdev *disks[DRIVES];

	for (unsigned i = 0; i < DRIVES; i++)
		disks[i] = present & 1U << i ? drives[i].bdev : NULL;
	return nvl_raid_assemble(&raid_opts, disks, DRIVES, &array, err);
}

void raid_close(void)
{
	if (!array)
		return;
	CHECK(nvl_wait_until(!nvl_bdev_in_flight(array), RAID_PATIENCE));
	nvl_bdev_destroy(array);
	array = NULL;
}

/* One thread takes the turns of all reactors, so a call on any of them excludes all I/O. */
struct access {
	void (*run)(struct access *access);
	unsigned drive, other;
	uint64_t offset, len;
	uint8_t byte;
	bool result;
};

static void run_on_first(struct nvl_reactor *reactor, void *arg)
{
	struct access *access = arg;

	if (!reactor->index)
		access->run(access);
}

static bool run_access(struct access access)
{
	access.offset += raid_data_offset();
	nvl_reactors_call(&rig.reactors, run_on_first, &access);
	return access.result;
}

static uint8_t images[DRIVES + 1][DRIVE_BYTES_MAX];

static void take_images(NVL_UNUSED struct access *access)
{
	for (unsigned i = 0; i <= DRIVES; i++)
		memcpy(images[i], drives[i].bytes, drives[i].bdev->blocks * RIG_BLOCK);
}

void raid_kill(void)
{
	run_access((struct access){ take_images });
	raid_close();
	for (unsigned i = 0; i <= DRIVES; i++)
		memcpy(drives[i].bytes, images[i], drives[i].bdev->blocks * RIG_BLOCK);
}

struct nvl_raid_info raid_info(void)
{
	struct nvl_raid_info info;

	nvl_raid_get_info(array, &info);
	return info;
}

enum nvl_raid_member_state raid_state(unsigned slot)
{
	struct nvl_raid_member_info info;

	nvl_raid_get_member(array, slot, &info);
	return info.state;
}

/* Two rounds of messages let the home publish what has happened so far. */
bool raid_is_whole(void)
{
	nvl_reactors_sync(&rig.reactors);
	nvl_reactors_sync(&rig.reactors);

	struct nvl_raid_info info = raid_info();

	return !info.is_degraded && info.process == NVL_RAID_IDLE;
}

static void note_end(struct nvl_bdev_io *io)
{
	nvl_store(nvl_container_of(io, struct raid_job, io)->has_ended, true);
}

static void submit_job(struct nvl_reactor *reactor, void *arg)
{
	struct raid_job *job = arg;

	if (reactor->index == job->reactor)
		nvl_bdev_submit(array->channel[reactor->index], &job->io);
}

void raid_start(struct raid_job *job)
{
	job->io.done = note_end;
	nvl_reactors_call(&rig.reactors, submit_job, job);
}

uint16_t raid_wait(struct raid_job *job)
{
	if (!nvl_wait_until(nvl_load(job->has_ended), RAID_PATIENCE))
		abort(); /* the array still has the job */
	return job->io.status;
}

uint16_t raid_io(struct nvl_bdev_io io)
{
	static unsigned count;
	struct raid_job job = { io, count++ % RIG_REACTORS };

	raid_start(&job);
	return raid_wait(&job);
}

static bool is_filled(const uint8_t *bytes, uint64_t len, uint8_t byte)
{
	return bytes[0] == byte && !memcmp(bytes, bytes + 1, len - 1);
}

static uint8_t buffer[4 * RAID_BYTES];

uint16_t raid_fill(uint64_t offset, uint64_t len, uint8_t byte)
{
	memset(buffer, byte, len);

	uint16_t status =
		raid_io((struct nvl_bdev_io){ NVL_BDEV_WRITE, .offset = offset, .len = len, .data = buffer });

	memset(buffer, 0xbb, len); /* no member may still use it */
	return status;
}

bool raid_holds(uint64_t offset, uint64_t len, uint8_t byte)
{
	memset(buffer, ~byte, len);
	return !raid_io(
		       (struct nvl_bdev_io){ NVL_BDEV_READ, .offset = offset, .len = len, .data = buffer }) &&
	       is_filled(buffer, len, byte);
}

uint64_t raid_data_offset(void)
{
	return raid_opts.has_superblock ? NVL_RAID_METADATA_SIZE : 0;
}

static void fill(struct access *access)
{
	memset(drives[access->drive].bytes + access->offset, access->byte, access->len);
}

void drive_fill(unsigned drive, uint64_t offset, uint64_t len, uint8_t byte)
{
	run_access((struct access){ fill, drive, .offset = offset, .len = len, .byte = byte });
}

static void holds(struct access *access)
{
	access->result = is_filled(drives[access->drive].bytes + access->offset, access->len, access->byte);
}

bool drive_holds(unsigned drive, uint64_t offset, uint64_t len, uint8_t byte)
{
	return run_access((struct access){ holds, drive, .offset = offset, .len = len, .byte = byte });
}

static void compare(struct access *access)
{
	access->result = !memcmp(drives[access->drive].bytes + access->offset,
				 drives[access->other].bytes + access->offset, access->len);
}

bool drives_are_equal(unsigned a, unsigned b)
{
	return run_access((struct access){ compare, a, b, .len = array->blocks * RIG_BLOCK });
}

static void release_own(struct nvl_reactor *reactor, void *arg)
{
	struct drive *drive = arg;

	nvl_store(drive->hangs, false);
	nvl_store(drive->hangs_on_writes, false);
	nvl_list_for_each(io, &drive->held, struct nvl_bdev_io, link) {
		if (io->channel->reactor != reactor)
			continue;
		nvl_list_remove(&io->link);
		perform(drive, io);
	}
}

void drive_release(unsigned drive)
{
	nvl_reactors_call(&rig.reactors, release_own, &drives[drive]);
}
