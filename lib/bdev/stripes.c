#include "bdev/stripes.h"

#define WRITER 0x80000000U

/* A range that wraps round the table takes the table's start first. */
static uint32_t *nth_word(struct nvl_stripes *stripes, uint64_t offset, unsigned count, unsigned n)
{
	unsigned first = (unsigned)(offset >> NVL_STRIPE_SHIFT) % NVL_STRIPES;
	unsigned wrapped = first + count > NVL_STRIPES ? first + count - NVL_STRIPES : 0;

	return &stripes->word[n < wrapped ? n : first + n - wrapped];
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes to it */
static bool try_take(uint32_t *word, uint32_t amount)
{
	uint32_t seen = nvl_load(*word);

	while (!(seen & WRITER))
		if (__atomic_compare_exchange_n(word, &seen, seen + amount, true, __ATOMIC_ACQUIRE,
						__ATOMIC_RELAXED))
			return true;
	return false;
}

bool nvl_stripes_lock(struct nvl_stripes *stripes, uint64_t offset, uint64_t len, bool write, unsigned *held)
{
	unsigned count = nvl_stripes_spanned(offset, len);

	for (;; ++*held) {
		/* A writer's bit keeps new readers out while the old ones finish. */
		if (write && *held && nvl_load(*nth_word(stripes, offset, count, *held - 1)) != WRITER)
			return false;
		if (*held == count)
			return true;

		bool is_taken = try_take(nth_word(stripes, offset, count, *held), write ? WRITER : 1);

		if (!is_taken)
			return false;
	}
}

void nvl_stripes_unlock(struct nvl_stripes *stripes, uint64_t offset, uint64_t len, bool write,
			unsigned *held)
{
	unsigned count = nvl_stripes_spanned(offset, len);

	while (*held)
		__atomic_fetch_sub(nth_word(stripes, offset, count, --*held), write ? WRITER : 1,
				   __ATOMIC_RELEASE);
}
