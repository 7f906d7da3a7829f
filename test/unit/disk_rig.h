/* Reactors whose turns the test takes, and a back end that holds each I/O until the test completes it. */
#pragma once

#include "bdev/bdev.h"

#define RIG_REACTORS 3
#define RIG_BLOCK 512U
#define RIG_BYTES ((uint64_t)8 * MIB)

struct rig {
	struct nvl_reactors reactors;
	struct nvl_bdev *disk;
	struct nvl_list held;
	bool completes_at_once;
	unsigned submitted;
	uint8_t bytes[RIG_BYTES];
};
extern struct rig rig;

/* An I/O that records its end. */
struct probe {
	struct nvl_bdev_io io;
	unsigned ends;
};

bool rig_open(bool has_cache, uint8_t lacks);
void rig_close(void);

/* Takes enough turns for every message to arrive. */
void rig_settle(void);

/* Runs `call` on a thread that may block, and takes turns until it has returned. */
void rig_run_blocking(void (*call)(void *arg), void *arg);

/* Returns a disk of this kind on top of `lower`. A delay disk holds writes for an hour. */
struct nvl_bdev *rig_stack(const struct nvl_bdev_driver *driver, struct nvl_bdev *lower);
void rig_destroy(struct nvl_bdev *bdev);
void rig_limit(struct nvl_bdev *bdev, uint64_t ios_per_second);

void rig_submit(struct nvl_bdev *bdev, struct probe *probe, struct nvl_bdev_io io);

/* The oldest I/O that the back end holds, or NULL. */
struct nvl_bdev_io *rig_held(void);
void rig_complete(uint16_t status);
