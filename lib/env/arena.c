/* Reactors take pages too. So `lock` is never held across a system call, and `iommu_lock` only across the
 * call for one page. */
#include "env/arena.h"

#include "env/env.h"
#include "env/limits.h"
#include "env/pages.h"
#include "env/physical.h"
#include "util/assert.h"
#include "util/log.h"

#include <rte_vfio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define ARENA_ADDRESS (UINT64_C(4) << 30)
#define ARENA_SIZE_MAX (UINT64_C(60) << 30)
#define ARENA_STEP (UINT64_C(32) << 30)

struct page {
	bool is_taken;		   /* under `lock` */
	bool is_filled, is_mapped; /* under `iommu_lock` */
	int8_t node;
};

static struct {
	pthread_mutex_t lock, iommu_lock;
	char *base;
	size_t size;
	size_t first_free,
		end;	  /* no page below `first_free` is free, and none from `end` on was ever taken */
	unsigned devices; /* under `iommu_lock` */
	struct page pages[ARENA_SIZE_MAX / NVL_HUGE_PAGE];
} arena = { .lock = PTHREAD_MUTEX_INITIALIZER, .iommu_lock = PTHREAD_MUTEX_INITIALIZER };

/* Of each page, or 0. Only the page's owner uses its entry. */
static uint64_t physical_addresses[ARENA_SIZE_MAX / NVL_HUGE_PAGE];

/* Reserves the arena at the lowest address that is free. If the embedding program has started DPDK, DPDK
 * already occupies the first address. The last attempt is kept even if it is too high for a narrow IOMMU. */
static char *map_low(size_t size)
{
	for (uint64_t at = ARENA_ADDRESS;; at += ARENA_STEP) {
		/* NOLINTNEXTLINE(performance-no-int-to-ptr): an address hint */
		char *base = nvl_pages_map_aligned((void *)at, size, PROT_NONE, MAP_NORESERVE);

		if (!base || (uintptr_t)base + size <= NVL_NARROW_IOMMU_END ||
		    at + ARENA_STEP + size > NVL_NARROW_IOMMU_END)
			return base;
		munmap(base, size);
	}
}

static void reserve_once(void)
{
	size_t size = NVL_ROUND_UP(NVL_MIN(ARENA_SIZE_MAX, nvl_address_space_limit() / 4), NVL_HUGE_PAGE);

	arena.base = map_low(size);
	arena.size = arena.base ? size : 0;
}

int nvl_arena_reserve(struct nvl_error *err)
{
	static pthread_once_t reserved = PTHREAD_ONCE_INIT;

	pthread_once(&reserved, reserve_once);
	if (!arena.base)
		return nvl_fail(err, ENOMEM, "cannot reserve address space for I/O buffers; raise ulimit -v");
	return 0;
}

uint64_t nvl_arena_end(void)
{
	return (uintptr_t)arena.base + arena.size;
}

bool nvl_arena_contains(const void *memory)
{
	return (uintptr_t)memory - (uintptr_t)arena.base < arena.size;
}

static size_t index_of(const void *memory)
{
	return (size_t)((const char *)memory - arena.base) / NVL_HUGE_PAGE;
}

int nvl_arena_node_of(const void *memory)
{
	return arena.pages[index_of(memory)].node;
}

/* An IOMMU would refuse any other address. Without one, a wrong address would overwrite the machine's memory,
 * so the drive gets one at which no machine has any. */
uint64_t nvl_dma_physical(const volatile void *memory)
{
	size_t offset = (uintptr_t)memory - (uintptr_t)arena.base;
	uint64_t page = likely(offset < arena.size) ? physical_addresses[offset / NVL_HUGE_PAGE] : 0;

	nvl_assert(page);
	if (unlikely(!page)) {
		nvl_log_limited(NVL_LOG_ERROR, "a drive was about to be given %p, which is not DMA memory",
				(const void *)memory);
		page = UINT64_C(1) << 63;
	}
	return page + offset % NVL_HUGE_PAGE;
}

/* Takes the lowest free run of pages. That keeps the runs in use few, and DPDK can list only 256 of them. */
static char *take_addresses(size_t count, int node)
{
	size_t total = arena.size / NVL_HUGE_PAGE, found = 0, at;

	pthread_mutex_lock(&arena.lock);
	while (arena.first_free < total && arena.pages[arena.first_free].is_taken)
		arena.first_free++;
	for (at = arena.first_free; at < total && found < count; at++)
		found = arena.pages[at].is_taken ? 0 : found + 1;
	for (size_t i = at - count; found == count && i < at; i++) {
		arena.pages[i].is_taken = true;
		arena.pages[i].node = (int8_t)node;
		nvl_store(arena.end, NVL_MAX(arena.end, at));
	}
	pthread_mutex_unlock(&arena.lock);
	return found == count ? arena.base + (at - count) * NVL_HUGE_PAGE : NULL;
}

/* Makes the IOMMU map a page if and only if the page is filled and a device is attached. Each page has a
 * mapping of its own, because VFIO cannot remove a part of one. */
static bool update_iommu(size_t index)
{
	struct page *page = &arena.pages[index];
	uint64_t address = (uintptr_t)arena.base + index * NVL_HUGE_PAGE;
	bool is_wanted = page->is_filled && arena.devices;

	nvl_assert_locked(&arena.iommu_lock);
	if (page->is_mapped == is_wanted)
		return true;
	if ((is_wanted ? rte_vfio_container_dma_map : rte_vfio_container_dma_unmap)(
		    RTE_VFIO_DEFAULT_CONTAINER_FD, address, address, NVL_HUGE_PAGE))
		return false;
	page->is_mapped = is_wanted;
	return true;
}

static bool set_filled(size_t index, bool is_filled)
{
	pthread_mutex_lock(&arena.iommu_lock);
	arena.pages[index].is_filled = is_filled;

	bool is_updated = update_iommu(index);

	pthread_mutex_unlock(&arena.iommu_lock);
	return is_updated;
}

static bool replace_mapping(void *memory, size_t size, int protection, int flags)
{
	return mmap(memory, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | flags, -1, 0) !=
	       MAP_FAILED;
}

static bool pin(size_t index)
{
	physical_addresses[index] = nvl_physical_pin(index, arena.base + index * NVL_HUGE_PAGE);
	return physical_addresses[index];
}

static bool fill(char *memory, size_t size, int node)
{
	if (!nvl_env_has_hugepages() || !nvl_pages_map_huge(memory, size, NVL_HUGE_PAGE_SHIFT, node)) {
		if (nvl_dma_is_physical() || !replace_mapping(memory, size, PROT_READ | PROT_WRITE, 0))
			return false;
		nvl_pages_prefer_node(memory, size, node);
		nvl_pages_advise_huge(memory, size, node);
	}
	madvise(memory, size, MADV_DONTFORK);
	for (size_t i = index_of(memory); i < index_of(memory + size); i++)
		if ((nvl_dma_is_physical() && !pin(i)) || !set_filled(i, true))
			return false;
	return true;
}

void *nvl_arena_take(size_t size, int node)
{
	char *memory = nvl_arena_reserve(NULL) ? NULL : take_addresses(size / NVL_HUGE_PAGE, node);

	if (!memory || fill(memory, size, node))
		return memory;
	nvl_arena_give_back(memory, size);
	return NULL;
}

void nvl_arena_give_back(void *memory, size_t size)
{
	for (size_t i = index_of(memory); i < index_of(memory) + size / NVL_HUGE_PAGE; i++) {
		/* If the IOMMU keeps the old page, a drive would never see a new one at that address. So
		 * the address then stays taken. */
		if (!set_filled(i, false))
			continue;
		if (nvl_dma_is_physical()) {
			physical_addresses[i] = 0;
			nvl_physical_unpin(i);
		}
		replace_mapping(arena.base + i * NVL_HUGE_PAGE, NVL_HUGE_PAGE, PROT_NONE, MAP_NORESERVE);
		pthread_mutex_lock(&arena.lock);
		arena.pages[i].is_taken = false;
		arena.first_free = NVL_MIN(arena.first_free, i);
		pthread_mutex_unlock(&arena.lock);
	}
}

/* Returns false if a page that is in use could not be mapped. */
static bool count_device(int change)
{
	bool is_updated = true;

	nvl_assert_may_block();
	pthread_mutex_lock(&arena.iommu_lock);
	arena.devices += (unsigned)change;
	pthread_mutex_unlock(&arena.iommu_lock);
	for (size_t i = 0; i < nvl_load(arena.end) && (is_updated || change < 0); i++) {
		pthread_mutex_lock(&arena.iommu_lock);
		is_updated = update_iommu(i) || !arena.pages[i].is_filled;
		pthread_mutex_unlock(&arena.iommu_lock);
	}
	return is_updated;
}

int nvl_arena_add_device(struct nvl_error *err)
{
	if (count_device(1))
		return 0;
	count_device(-1);
	return nvl_fail(err, ENOMEM,
			"the IOMMU cannot map the I/O buffers; raise the locked-memory limit (ulimit -l)");
}

/* The pages are unmapped when the last device goes. Otherwise DPDK would map them again for the next device,
 * joined into runs, and a single page could then not be unmapped. */
void nvl_arena_remove_device(void)
{
	count_device(-1);
}
