/* Striped reader-writer locks for the memory of a RAM disk that several reactors share. Nobody spins: a
 * caller that cannot have its range keeps what it got and tries again in a later turn. Stripes are taken in
 * one order, so that cannot deadlock.
 */
#pragma once

#include "util/base.h"

#define NVL_STRIPES 4096U
#define NVL_STRIPE_SHIFT 16

struct nvl_stripes {
	uint32_t word[NVL_STRIPES]; /* a count of readers, below the bit of a writer that has or awaits it */
};

/* `*held` starts at 0 and records the progress. A range is not empty, and spans at most NVL_STRIPES. */
bool nvl_stripes_lock(struct nvl_stripes *stripes, uint64_t offset, uint64_t len, bool write, unsigned *held);

/* Gives up all that `*held` records. */
void nvl_stripes_unlock(struct nvl_stripes *stripes, uint64_t offset, uint64_t len, bool write,
			unsigned *held);

static inline unsigned nvl_stripes_spanned(uint64_t offset, uint64_t len)
{
	return (unsigned)(((offset + len - 1) >> NVL_STRIPE_SHIFT) - (offset >> NVL_STRIPE_SHIFT)) + 1;
}
