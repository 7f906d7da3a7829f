/* Builds a store's disk from a fuzzer's input, with right checksums unless the input asks for damage.
 *
 * The input is a series of cells. Most stand for one record, with a byte for each of its fields.
 * store_seeds.py has the same numbers. */
#pragma once

#include "util/base.h"

#define STORE_DISK_SIZE (2 * MIB)
#define STORE_PAGE 4096

struct store_cell {
	uint8_t kind, layer, field[10];
};

/* Each page of the disk that holds no metadata starts with its own number. */
extern uint8_t store_disk[STORE_DISK_SIZE];

void store_image_build(const struct store_cell *cells, size_t count);

/* Whoever writes to the disk says so, and the next image then undoes that. */
void store_image_touch(uint64_t offset, uint64_t len);
