/* What each block may hold.
 *
 * Every block of data names the write that it came from. A write lasts from its submission to its completion
 * or, if that is lost, until the target has let go of its connection or the host has timed out on it. A
 * block's floor is the latest beginning of a write to it that has succeeded. Any write that ended before that
 * is stale.
 *
 * Data that Copy has moved keeps its write's number, with the distance above it. Sources lie below their
 * destinations, so that no chain of copies is a circle. */
#pragma once

#include "util/base.h"

#define SIM_VOLUMES 4
#define SIM_BLOCKS 256U
#define SIM_ZEROS 0U /* in the place of a write's number */

struct sim_extent {
	unsigned volume;
	uint32_t block_size, lba, count;
};

/* The floors at one moment. */
struct sim_floors {
	uint32_t of[SIM_VOLUMES][SIM_BLOCKS];
};
extern struct sim_floors sim_floors;

enum sim_outcome { SIM_WRITTEN, SIM_PERHAPS_WRITTEN, SIM_NOT_WRITTEN };

void sim_model_reset(void);

/* Returns the write's number. */
uint32_t sim_model_begin(struct sim_extent extent, bool zeroes, uint32_t wire, uint32_t host_id);
/* Either may follow at once. The write needs its blocks to hold their latest data; or it copies these blocks.
 */
void sim_model_make_conditional(uint32_t number);
void sim_model_make_copy(uint32_t number, const uint32_t *sources);
void sim_model_end(uint32_t number, enum sim_outcome outcome);

/* Ends the writes of a connection. They may still land, but not after one that begins from now on. */
void sim_model_fence(uint32_t wire);

/* The write to that block that succeeded last. */
uint32_t sim_model_latest(unsigned volume, uint32_t lba);

/* Fails the run unless that block may hold that write. `place` says where it was seen. */
void sim_model_check(const struct sim_floors *floors, unsigned volume, uint32_t lba, uint32_t number,
		     const char *place);
/* The same for a block that takes the place of `previous` on a disk, now. */
void sim_model_land(unsigned volume, uint32_t lba, uint32_t number, uint32_t previous);
bool sim_model_allows_other(const struct sim_floors *floors, unsigned volume, uint32_t lba, uint32_t number);

/* For block `index` of the extent's `data`. Identifying fails the run if the block is torn or misplaced. */
void sim_fill_block(struct sim_extent extent, uint8_t *data, uint32_t index, uint32_t number);
uint32_t sim_identify_block(struct sim_extent extent, const uint8_t *data, uint32_t index);
