/* A time limit for a peer that does not blame the peer for a stall of our own.
 *
 * A plain timer cannot tell a silent peer from a stopped process: it fires before the input that has arrived
 * meanwhile is read. A countdown therefore runs in steps, each three quarters of the time that is left, and
 * each measured from when the previous one was noticed to have ended. So after a stall the peer always has
 * some time left, during which we are running. The owner arms a timer for `step_ends`. */
#pragma once

#include "util/base.h"

/* A step that is noticed this late has met a stall. The last step is no longer than this. */
#define NVL_STALL_MIN (100 * MSEC)
/* A step that has met a stall is repeated, but only this often, so that overload cannot keep a dead peer. */
#define NVL_STALLS_MAX 3U

struct nvl_countdown {
	uint64_t step_ends; /* 0 while it is not running */
	uint64_t left;	    /* at the start of the current step */
	unsigned stalls;
};

static inline uint64_t nvl_countdown_step(const struct nvl_countdown *countdown)
{
	return countdown->left <= NVL_STALL_MIN ? countdown->left : countdown->left - countdown->left / 4;
}

static inline void nvl_countdown_repeat_step(struct nvl_countdown *countdown, uint64_t now)
{
	countdown->step_ends = now + nvl_countdown_step(countdown);
}

/* A `time` of 0 stops it. */
static inline void nvl_countdown_start(struct nvl_countdown *countdown, uint64_t now, uint64_t time)
{
	*countdown = (struct nvl_countdown){ .left = time };
	if (time)
		nvl_countdown_repeat_step(countdown, now);
}

/* Call this once `step_ends` has come. Returns true if another step has begun, and false if the time is up.
 */
static inline bool nvl_countdown_continue(struct nvl_countdown *countdown, uint64_t now)
{
	if (now >= countdown->step_ends + NVL_STALL_MIN && countdown->stalls < NVL_STALLS_MAX)
		countdown->stalls++;
	else
		countdown->left -= nvl_countdown_step(countdown);
	countdown->step_ends = countdown->left ? now + nvl_countdown_step(countdown) : 0;
	return countdown->left;
}
