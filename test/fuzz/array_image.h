/* Builds an array's disks from a fuzzer's input, with right checksums unless the input asks for damage.
 *
 * The input's first cell chooses a whole array, and each further one changes a little of some of its disks.
 * array_seeds.py has the same numbers. */
#pragma once

#include "util/base.h"

#define ARRAY_MEMBERS 3
#define ARRAY_SIDE ARRAY_MEMBERS
#define ARRAY_DISKS (ARRAY_MEMBERS + 1)
#define ARRAY_DATA_BLOCKS 24

struct array_cell {
	uint8_t kind;
	uint8_t targets; /* a bit for each disk's first header, and then for each one's second */
	uint8_t place, value;
};

/* Each block of a member's data is filled with 1 + the member's number. */
struct array_disk {
	uint32_t block_size, blocks;
	uint8_t bytes[MIB + (ARRAY_DATA_BLOCKS + 1) * 4096];
};

struct array_image {
	bool has_superblock;
	unsigned members;
	struct array_disk disks[ARRAY_DISKS];
};

void array_image_build(struct array_image *image, const struct array_cell *cells, size_t count);

/* A bit for each of the first 32 regions that every bitmap has set. */
uint32_t array_image_dirty_regions(struct array_image *image);
