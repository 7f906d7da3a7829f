/* An amount of one reactor's memory, and the accounts that divide it among hosts. */
#pragma once

#include "util/assert.h"
#include "util/base.h"

#define NVL_BUDGET_LIMIT ((size_t)64 * MIB)
#define NVL_BUDGET_ACCOUNTS 256U
/* An account may have this fraction of `limit` even if others have used it all up. */
#define NVL_BUDGET_LEAST_SHARE 32U
/* How long a budget counts as exhausted after it has refused a user that held nothing. */
#define NVL_BUDGET_EXHAUSTION_LASTS (1 * SEC)

struct nvl_budget {
	/* Another thread lowers these two when the process has little memory. */
	size_t limit;	/* what the accounts share */
	size_t ceiling; /* for all charges, including those that are allowed beyond `limit` */
	size_t charged;
	uint64_t exhausted_until;
	size_t account[NVL_BUDGET_ACCOUNTS];
};

static inline void nvl_budget_init(struct nvl_budget *budget)
{
	*budget = (struct nvl_budget){ .limit = NVL_BUDGET_LIMIT, .ceiling = SIZE_MAX };
}

/* An account may hold no more than the part of the limit that is still free. So one account alone gets half
 * of the limit, two get a third each, and some is always left for a new one. */
static inline bool nvl_budget_is_in_share(const struct nvl_budget *budget, uint8_t account, size_t size)
{
	return budget->charged + budget->account[account] + size <= nvl_load(budget->limit);
}

/* The same rule for the ceiling. */
static inline bool nvl_budget_is_below_ceiling(const struct nvl_budget *budget, uint8_t account, size_t size)
{
	return budget->charged + budget->account[account] + size <= nvl_load(budget->ceiling);
}

static inline bool nvl_budget_can_charge(const struct nvl_budget *budget, uint8_t account, size_t size)
{
	return likely(nvl_budget_is_in_share(budget, account, size)) ||
	       (budget->account[account] + size <= nvl_load(budget->limit) / NVL_BUDGET_LEAST_SHARE &&
		nvl_budget_is_below_ceiling(budget, account, size));
}

/* For memory that cannot wait. One account alone may have four fifths of the ceiling. */
static inline bool nvl_budget_can_overdraw(const struct nvl_budget *budget, uint8_t account, size_t size)
{
	return budget->charged + budget->account[account] / 4 + size <= nvl_load(budget->ceiling);
}

static inline void nvl_budget_charge(struct nvl_budget *budget, uint8_t account, size_t size)
{
	budget->charged += size;
	budget->account[account] += size;
}

static inline void nvl_budget_refund(struct nvl_budget *budget, uint8_t account, size_t size)
{
	nvl_assert(budget->account[account] >= size);
	budget->charged -= size;
	budget->account[account] -= size;
}

/* While a budget is exhausted, transports give stalled hosts less time. */
static inline void nvl_budget_note_exhaustion(struct nvl_budget *budget, uint64_t now)
{
	budget->exhausted_until = now + NVL_BUDGET_EXHAUSTION_LASTS;
}
