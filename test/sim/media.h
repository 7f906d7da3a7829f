/* What a disk with a volatile cache holds. It is plain data, so a copy of it is a second disk.
 *
 * A block that repeats one word, as the simulated hosts' blocks do, is kept as that word. Any other block is
 * kept as a reference to bytes that never change. Either is called the block's value. */
#pragma once

#include "util/base.h"

#define SIM_MEDIA_BLOCKS 16384
#define SIM_MEDIA_BLOCK_SIZE_MAX 4096
#define SIM_UNFLUSHED_MAX 4096

struct sim_unflushed {
	uint64_t value;
	uint32_t block;
	uint32_t write;	   /* the moment at which its I/O was submitted */
	uint32_t ended_at; /* a moment; SIM_ONGOING until that I/O has completed */
};

struct sim_media {
	uint32_t block_size, blocks;
	/* From this block on, a power cut can also tear a block inside, unless it repeats one word. */
	uint32_t garbles_from;
	uint32_t unflushed_count;
	uint8_t serial; /* part of its UUID; a disk that replaces it has another */
	uint64_t cached[SIM_MEDIA_BLOCKS], durable[SIM_MEDIA_BLOCKS];
	struct sim_unflushed unflushed[SIM_UNFLUSHED_MAX]; /* oldest first */
};

/* Ends the life of all references. Call it before a run. */
void sim_values_reset(void);
uint64_t sim_value_of(const uint8_t *block, uint32_t size);
void sim_value_fill(uint64_t value, uint8_t *block, uint32_t size);

/* What a disk held before the run, or shows after an unmap if that does not zero it. Each disk adds
 * its number, so that two of them differ. */
#define SIM_OLD_BYTES UINT64_C(0x01d001d001d001d0)

static inline bool sim_is_old_bytes(uint64_t value)
{
	return value >> 4 == SIM_OLD_BYTES >> 4;
}

/* Adds blocks that hold `value`. A new disk starts with none. */
void sim_media_grow(struct sim_media *media, uint32_t blocks, uint64_t value);
void sim_media_copy(struct sim_media *to, const struct sim_media *from);

/* Reads any bytes, through the cache. */
void sim_media_read(const struct sim_media *media, uint64_t offset, void *to, size_t len);

/* Changes a byte for good, as decay would. */
void sim_media_flip(struct sim_media *media, uint64_t offset, uint8_t bits);

void sim_media_write(struct sim_media *media, uint32_t block, uint64_t value, uint32_t write);
void sim_media_end_write(struct sim_media *media, uint32_t write);

/* Makes durable what one write has written, and the writes that had ended before a moment. 0 is neither. */
void sim_media_persist(struct sim_media *media, uint32_t write, uint32_t ended_before);

/* Keeps some of what is unflushed, and loses the rest. */
void sim_media_lose_cache(struct sim_media *media);
