/* A part of a split disk: a fixed range of the blocks of the disk below. */
#pragma once

#include "bdev/bdev.h"

/* `disk` has the name, the disk below and the number of blocks, and its `whole` points to this struct. */
struct nvl_part_opts {
	struct nvl_bdev_opts disk;
	uint64_t offset_blocks;
};

extern const struct nvl_bdev_driver nvl_part_driver;

uint64_t nvl_part_offset_blocks(const struct nvl_bdev *part);
