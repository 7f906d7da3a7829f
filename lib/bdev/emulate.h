/* Emulation of what a back end lacks, as its disk's `has_cache` and `lacks` say. Only lib/bdev's core uses
 * this.
 *
 * The back end gets an emulated I/O as a series of steps, one at a time. The steps pass by the rate limits
 * and the counters, which see only the original I/O. */
#pragma once

#include "bdev/bdev.h"

/* Starts a read or a write on a disk that lacks FUA. */
void nvl_emulate_transfer(struct nvl_bdev_io *io);

/* Frees the memory that the channel keeps for emulation. */
void nvl_emulate_close_channel(struct nvl_bdev_channel *channel);
