/* Arrays of disks in memory that fail as a test tells them to. A test runs on a thread that may block. */
#pragma once

#include "disk_rig.h"
#include "raid/raid.h"
#include "unit.h"
#include "util/clock.h"

#define DRIVES 4U
#define SIDE DRIVES /* the side disk is one more drive */
#define RAID_REGION ((uint64_t)16 * KIB)
#define RAID_BYTES (32 * RAID_REGION)
#define DRIVE_BYTES_MAX (NVL_RAID_METADATA_SIZE + 2 * RAID_BYTES)
#define RAID_PATIENCE (60 * SEC)

/* The test may set these at any time, with nvl_store. */
struct drive {
	struct nvl_bdev *bdev;
	uint16_t status; /* of all I/O */
	bool hangs;	 /* it keeps all I/O until drive_release */
	bool hangs_on_writes;
	uint64_t bad_byte; /* unless 0, reads of it fail until it is written */
	uint64_t reads, data_written;
	struct nvl_list held;
	uint8_t bytes[DRIVE_BYTES_MAX];
};

extern struct drive drives[DRIVES + 1];
extern struct nvl_bdev *array;
extern struct nvl_raid_opts raid_opts;

void raid_rig_run(bool has_superblock, void (*test)(void));

#define RAID_TEST_WITH(name, body, has_superblock)                                                           \
	TEST(name)                                                                                           \
	{                                                                                                    \
		raid_rig_run(has_superblock, body);                                                          \
	}

/* Runs with a superblock and without. */
#define RAID_TEST(name)                                                                                      \
	static void name##_body(void);                                                                       \
	RAID_TEST_WITH(name, name##_body, true)                                                              \
	RAID_TEST_WITH(name##_without_superblock, name##_body, false)                                        \
	static void name##_body(void)

#define SUPERBLOCK_TEST(name)                                                                                \
	static void name##_body(void);                                                                       \
	RAID_TEST_WITH(name, name##_body, true)                                                              \
	static void name##_body(void)

#define EVENTUALLY(condition) REQUIRE(nvl_wait_until(condition, RAID_PATIENCE))

/* These take the first `count` drives, or those whose bits are in `present`. */
int raid_create(unsigned count);
int raid_assemble(unsigned present, struct nvl_error *err);
void raid_close(void);
/* Closes the array, and leaves the drives as kill -9 would have. */
void raid_kill(void);

struct nvl_raid_info raid_info(void);
enum nvl_raid_member_state raid_state(unsigned slot);
/* Whether all members are current, and no work is left. */
bool raid_is_whole(void);

struct raid_job {
	struct nvl_bdev_io io;
	unsigned reactor;
	bool has_ended;
};

void raid_start(struct raid_job *job);
uint16_t raid_wait(struct raid_job *job);
uint16_t raid_io(struct nvl_bdev_io io);
uint16_t raid_fill(uint64_t offset, uint64_t len, uint8_t byte);
bool raid_holds(uint64_t offset, uint64_t len, uint8_t byte);

/* These reach a drive's data between two turns. Offsets are those of a mirror. */
uint64_t raid_data_offset(void);
void drive_fill(unsigned drive, uint64_t offset, uint64_t len, uint8_t byte);
bool drive_holds(unsigned drive, uint64_t offset, uint64_t len, uint8_t byte);
bool drives_are_equal(unsigned a, unsigned b);
/* Carries out the I/O that the drive has kept, newest first, and has it answer again. */
void drive_release(unsigned drive);
