/* Recognising a disk that is in use, from its two ends. */
#pragma once

#include "util/base.h"

/* Every signature lies within these. Both are multiples of any block size. */
#define SIGNATURES_HEAD (MIB + 64 * KIB)
#define SIGNATURES_TAIL (768 * KIB)

/* A small disk fills less of each array. */
struct disk_ends {
	uint64_t size;
	uint8_t head[SIGNATURES_HEAD] NVL_OWN_LINE;
	uint8_t tail[SIGNATURES_TAIL];
};

/* Gives a phrase such as "an XFS file system", or NULL. */
const char *find_signature(const struct disk_ends *ends, uint64_t *offset);
