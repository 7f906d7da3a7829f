/* What the blocks of a disk may hold, also after a power cut.
 *
 * Each block lists the writes that it may show. One is ruled out once another write, which began after it had
 * ended, has succeeded; after a power cut, only once that other write was durable. A write that has failed
 * may show or not, and rules out nothing. */
#pragma once

#include "util/base.h"

#define SIM_CONTENT_BLOCKS 256

struct sim_contents {
	/* SIM_ONGOING, or for a snapshot that is being taken, the moment at which that began. */
	uint32_t as_of;
	struct sim_candidates {
		uint16_t count, write[11];
	} block[SIM_CONTENT_BLOCKS];
};

struct sim_blocks {
	uint32_t first, count;
};

/* Forgets all writes. Call it after sim_crash_reset, since it registers them there. */
void sim_writes_reset(void);

/* Returns the write's number, or 0 if the run has had too many. */
uint16_t sim_write_begin(bool is_zeros);
void sim_write_end(uint16_t write, bool has_succeeded, bool is_durable);

/* For a write of zeros that may as well leave a disk's old bytes. */
void sim_write_allow_old_bytes(uint16_t write);

/* The value that a write gives a block; see media.h. */
uint64_t sim_write_value(uint16_t write, uint32_t block);

/* After a crash: the writes that were running count as failed. */
void sim_writes_interrupt(void);

/* After the loss of a cache: so do all that were not durable. */
void sim_writes_lose_unflushed(void);

/* Gives the blocks zeros for certain. */
void sim_contents_clear(struct sim_contents *contents, struct sim_blocks blocks);

/* The block is now known to hold this value durably. */
void sim_contents_settle(struct sim_contents *contents, uint32_t block, uint64_t value);

/* The value of a block that has been settled, and not written since. */
uint64_t sim_contents_value(const struct sim_contents *contents, uint32_t block);

/* Returns whether one more write fits. No read that is running began before `oldest_read`. */
bool sim_contents_make_room(struct sim_contents *contents, struct sim_blocks blocks, uint32_t oldest_read);
void sim_contents_add(struct sim_contents *contents, struct sim_blocks blocks, uint16_t write);

/* A flush that began at that moment has succeeded. */
void sim_contents_flushed(const struct sim_contents *contents, uint32_t begun);

/* Returns NULL if a read that began at `since` may find this value, and otherwise what is wrong with it. */
const char *sim_contents_judge(const struct sim_contents *contents, uint32_t block, uint64_t value,
			       uint32_t since, bool after_power_cut);

/* The moments between which a snapshot must have been taken. It is one point in time if they are in order. */
struct sim_instant {
	uint32_t after, before;
};

void sim_contents_narrow(const struct sim_contents *contents, uint32_t block, uint64_t value,
			 struct sim_instant *instant);
