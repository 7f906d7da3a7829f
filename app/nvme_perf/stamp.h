/* The data of --verify. Every 512 bytes say where they belong and which write made them. */
#pragma once

#include "util/error.h"

struct stamp {
	uint64_t offset;
	uint64_t writer;  /* one job of one run; 0 to accept any writer and version */
	uint64_t version; /* counts the writes to that place */
};

void stamp_write(uint8_t *data, size_t len, struct stamp stamp);

/* Before a read, so that one that moves no data cannot pass. */
void stamp_erase(uint8_t *data, size_t len);

/* Describes the first fault. */
int stamp_check(const uint8_t *data, size_t len, struct stamp expected, struct nvl_error *err);
