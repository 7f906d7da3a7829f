/* Divides the memory that the process may use among the reactors, and among the ways in which hosts can make
 * the target hold memory. docs/memory.md states the result. */
#include "reactor/reactor.h"

#include "env/limits.h"
#include "util/log.h"

/* For the program itself, its threads and its configuration. */
#define PROCESS_NEEDS ((uint64_t)16 * MIB)
/* The least share, with which a reactor can still serve a transfer of the largest size. */
#define SHARE_MIN ((uint64_t)16 * MIB)

/* Of a share, half is for the pool, a quarter for connections and an eighth for the kernel's send queues. The
 * last eighth is left for what the kernel holds of input. Only half of the pool can be charged, because
 * receive buffers and partly used slabs need room too. */
static void give_share(struct nvl_reactor *reactor, uint64_t share)
{
	struct nvl_pool *pool = &reactor->pool;
	uint64_t uncharged = NVL_MIN(NVL_POOL_UNCHARGED_BYTES, share / 32);

	nvl_store(pool->size_max, NVL_POOL_KEPT + NVL_MAX(share / 2, SHARE_MIN));
	nvl_store(pool->budget.ceiling, share / 4);
	nvl_store(pool->budget.limit, NVL_MIN(NVL_BUDGET_LIMIT, share / 8));
	nvl_store(pool->uncharged_max, (uint32_t)uncharged);
	nvl_store(reactor->send_budget.ceiling, share / 8);
	nvl_store(reactor->send_budget.limit, NVL_MIN(NVL_BUDGET_LIMIT, share / 16));
}

void nvl_reactors_share_memory(struct nvl_reactors *reactors)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	uint64_t fixed = PROCESS_NEEDS + reactors->count * NVL_POOL_KEPT;
	uint64_t least = fixed + reactors->count * SHARE_MIN;

	nvl_assert_may_block();
	pthread_mutex_lock(&lock);
	nvl_memory_set_reserve(least);

	uint64_t unclaimed = nvl_memory_unclaimed(), shared = NVL_MAX(unclaimed, least) - fixed;

	for (unsigned i = 0; i < reactors->count; i++)
		give_share(reactors->at[i], shared / reactors->count);
	nvl_store(reactors->connection_memory, shared / 4);
	pthread_mutex_unlock(&lock);
	if (unclaimed < least)
		nvl_warn_limited("the memory limit leaves %" PRIu64
				 " MiB, and under load %u reactors can need %" PRIu64
				 "; raise the limit, or use fewer cores",
				 unclaimed / MIB, reactors->count, least / MIB);
}
