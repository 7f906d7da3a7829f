/* A store on the rig's disk. A test runs on a thread that may block. */
#pragma once

#include "disk_rig.h"
#include "lvol/lvol.h"
#include "unit.h"

#define LVOL_PATIENCE (60 * SEC)

extern struct nvl_lvs *lvs;

/* Creates a store on the whole disk, runs the test, and closes whichever store is then open. */
void lvol_rig_run(uint32_t cluster_size, void (*test)(void));

#define LVOL_TEST(name, cluster_size)                                                                        \
	static void name##_body(void);                                                                       \
	TEST(name)                                                                                           \
	{                                                                                                    \
		lvol_rig_run(cluster_size, name##_body);                                                     \
	}                                                                                                    \
	static void name##_body(void)

/* Destroys the volumes' bdevs first. */
void lvs_close(void);
/* Closes the store, and leaves the disk as kill -9 would have. */
void lvs_kill(void);
int lvs_open(struct nvl_error *err);

struct nvl_lvs_info lvs_info(void);
struct nvl_lvol_info lvol_info(const char *name);

/* Opens the volume's bdev if it has none, and gives it the volume's size. */
struct nvl_bdev *lvol_disk(const char *name);
struct nvl_lvol *lvol_create(const char *name, uint64_t size, bool is_thin);
int lvol_snapshot(const char *name, const char *snapshot);
int lvol_delete(const char *name);

/* Runs one I/O on some reactor, and returns its status. */
uint16_t lvol_io(const char *name, struct nvl_bdev_io io);
uint16_t lvol_fill(const char *name, uint64_t offset, uint64_t len, uint8_t byte);
bool lvol_holds(const char *name, uint64_t offset, uint64_t len, uint8_t byte);
