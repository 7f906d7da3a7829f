/* Random choices, cheap enough for every I/O. */
#pragma once

#include "util/base.h"

struct dice {
	uint64_t state;
};

/* SplitMix64's mixing function: one to one, and every bit depends on all. */
static inline uint64_t scramble(uint64_t bits)
{
	bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
	return bits ^ bits >> 31;
}

static inline uint64_t dice_roll(struct dice *dice)
{
	return scramble(dice->state += UINT64_C(0x9e3779b97f4a7c15));
}

static inline uint64_t dice_below(struct dice *dice, uint64_t limit)
{
	return (uint64_t)((unsigned __int128)dice_roll(dice) * limit >> 64);
}

/* Draws k from 0 to count - 1, in proportion to 1 / (k + 1)^theta. */
struct zipf {
	uint64_t count;
	double theta, lowest_area, highest_area;
};

void zipf_init(struct zipf *zipf, uint64_t count, double theta);
uint64_t zipf_draw(const struct zipf *zipf, struct dice *dice);
