/* The only source of chance. Draw at most once in an expression: C leaves the order of operands open. */
#pragma once

#include "util/base.h"

extern uint64_t sim_random_state;

static inline uint64_t sim_scramble(uint64_t value)
{
	__uint128_t product = (__uint128_t)value * (value ^ UINT64_C(0xd1342543de82ef95));

	return (uint64_t)(product >> 64) ^ (uint64_t)product;
}

/* From 0 to `limit` - 1. */
static inline uint64_t sim_below(uint64_t limit)
{
	sim_random_state += UINT64_C(0x9e3779b97f4a7c15);
	return (uint64_t)((__uint128_t)sim_scramble(sim_random_state) * limit >> 64);
}

static inline uint64_t sim_between(uint64_t least, uint64_t most)
{
	return least + sim_below(most - least + 1);
}

/* Never, for 0. */
static inline bool sim_one_in(unsigned odds)
{
	return odds && !sim_below(odds);
}

/* From 1 to `most`, with every order of magnitude as likely as any other. */
static inline uint64_t sim_skewed(uint64_t most)
{
	uint64_t ceiling = UINT64_C(2) << sim_below(nvl_log2(most) + 1);

	return sim_between(ceiling / 2, NVL_MIN(ceiling - 1, most));
}

#define SIM_PICK(...)                                                                                        \
	({                                                                                                   \
		const uint64_t sim_choices[] = { __VA_ARGS__ };                                              \
		sim_choices[sim_below(NVL_COUNT(sim_choices))];                                              \
	})
