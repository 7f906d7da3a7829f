#include "reactor/region.h"

void nvl_region_get(struct nvl_region *region)
{
	nvl_atomic_add(region->references, 1);
}

void nvl_region_put(struct nvl_region *region, struct nvl_reactor *reactor)
{
	if (nvl_atomic_add(region->references, -1))
		return;

	bool is_queued = reactor ? nvl_chore_submit(reactor->pool.trimmer, &region->free) : false;

	if (!is_queued)
		region->free.run(&region->free);
}

static void drop_retired_regions(struct nvl_reactor *reactor, NVL_UNUSED void *arg)
{
	if (reactor->region_user)
		reactor->region_user->run(reactor->region_user);
}

void nvl_region_retire(struct nvl_region *region, struct nvl_reactors *reactors)
{
	nvl_store(region->is_retired, true);
	/* In each call, a reactor lets go of only one window. */
	for (unsigned before = UINT32_MAX, left; (left = nvl_load(region->references)) > 1 && left < before;
	     before = left)
		nvl_reactors_call(reactors, drop_retired_regions, NULL);
	nvl_region_put(region, NULL);
}

static inline void count_holds(const struct nvl_lent *lent, uint32_t change)
{
	const struct nvl_region *region = lent->region;

	if (!region->holds)
		return;

	const uint32_t *last = nvl_region_holds_of(region, lent->data + lent->len - 1);

	for (uint32_t *holds = nvl_region_holds_of(region, lent->data); holds <= last; holds++) {
		if (region->is_shared)
			nvl_atomic_add(*holds, change);
		else
			*holds += change;
	}
}

/* Neighbours from the same region share one reference. */
void nvl_lent_hold(const struct nvl_lent *lent, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		count_holds(&lent[i], 1);
		if (i && lent[i].region == lent[i - 1].region)
			continue;
		nvl_region_get(lent[i].region);
		if (!nvl_load(lent[i].region->was_held))
			nvl_store(lent[i].region->was_held, true);
	}
}

void nvl_lent_release(const struct nvl_lent *lent, size_t count, struct nvl_reactor *reactor)
{
	for (size_t i = 0; i < count; i++) {
		count_holds(&lent[i], (uint32_t)-1);
		if (i + 1 == count || lent[i].region != lent[i + 1].region)
			nvl_region_put(lent[i].region, reactor);
	}
}
