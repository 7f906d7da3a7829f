/* A disk that keeps real bytes, and promises no more than NVMe does. An I/O takes effect at some time between
 * its submission and its completion, in any order. A flush covers only the writes that had completed when it
 * was submitted, and FUA only its own write. A write that fails may have changed any of its blocks. */
#pragma once

#include "device.h"
#include "media.h"

struct sim_volatile_disk {
	struct nvl_bdev *bdev; /* NULL while it is closed */

	/* What kind of disk it is; see sim_volatile_init. */
	unsigned number;
	bool has_cache, unmapped_reads_zero;
	uint8_t lacks;
	uint32_t alignment;
	enum sim_completion completion;
	uint64_t latency;
	unsigned slow_odds;

	/* Its trouble, which the caller may change at any time. */
	unsigned failure_odds;
	unsigned failing_ops; /* a bit for each nvl_bdev_op */
	bool loses_cache;     /* when a flush fails */
	uint64_t stuck_until;
	uint32_t bad_block; /* 0, or 1 + a block that cannot be read until it is written */
	/* It loses its cache at its next I/O, and says so. No I/O fails but the next flush. */
	bool reboots, owes_failed_flush;

	/* Optional. The first runs when an I/O has been submitted, and again when it has taken effect. */
	void (*on_step)(struct sim_volatile_disk *disk, const struct nvl_bdev_io *io);
	void (*on_cache_lost)(struct sim_volatile_disk *disk);

	struct sim_device device;
	struct sim_media media;
};

/* Draws what kind of disk it is, and fills it with `value`. Its name and UUID follow from `number`. */
void sim_volatile_init(struct sim_volatile_disk *disk, unsigned number, uint32_t block_size, uint32_t blocks,
		       uint64_t value);
void sim_volatile_open(struct sim_volatile_disk *disk, struct nvl_reactors *reactors);
void sim_volatile_close(struct sim_volatile_disk *disk);

/* Draws some trouble. The disk may stick for up to `stuck_max`. */
void sim_volatile_disturb(struct sim_volatile_disk *disk, uint64_t stuck_max);
void sim_volatile_heal(struct sim_volatile_disk *disk);

/* Gives what the disk would hold if the process died now, or the power failed. The disk itself goes on. */
void sim_volatile_crash_image(const struct sim_volatile_disk *disk, bool cuts_power, struct sim_media *image);
