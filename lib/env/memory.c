#include "env/memory.h"

#include "env/blocks.h"
#include "env/env.h"
#include "util/assert.h"
#include "util/log.h"
#include "util/text.h"

#include <linux/capability.h>
#include <numaif.h>
#include <rte_malloc.h>
#include <rte_vfio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The arena lies at a low address, because many IOMMUs translate only 39 bits. */
#define ARENA_ADDRESS (UINT64_C(4) << 30)
#define ARENA_SIZE (UINT64_C(60) << 30)
#define ARENA_STEP (UINT64_C(32) << 30)
#define NARROW_IOMMU_END (UINT64_C(1) << 39)
#define PAGE 4096U
#define MAX_NODES 64

/* Part of the arena that was freed, kept for the next request of its size. */
struct spare {
	struct spare *next;
	size_t size;
	int node;
};

/* The arena grows in huge pages and never shrinks. Its first `mapped` bytes are known to the IOMMU. */
static struct {
	pthread_mutex_t lock;
	char *base;
	size_t used, mapped;
	struct {
		char *next, *end;
	} open[MAX_NODES + 1]; /* the rest of each node's last huge page */
	struct spare *spares;
	int8_t node_of_page[ARENA_SIZE / NVL_HUGE_PAGE];
	unsigned devices;
} arena = { .lock = PTHREAD_MUTEX_INITIALIZER };

static void *map_aligned(void *hint, size_t size, int protection, int flags)
{
	char *start =
		mmap(hint, size + NVL_HUGE_PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);

	if (start == MAP_FAILED)
		return NULL;

	size_t skip = NVL_ROUND_UP((uintptr_t)start, NVL_HUGE_PAGE) - (uintptr_t)start;

	if (skip)
		munmap(start, skip);
	munmap(start + skip + size, NVL_HUGE_PAGE - skip);
	return start + skip;
}

static void prefer_node(void *memory, size_t size, int node)
{
	if (node >= 0 && node < MAX_NODES)
		mbind(memory, size, MPOL_PREFERRED, &(unsigned long){ 1UL << node }, MAX_NODES + 1, 0);
}

/* Reserves the arena at the lowest address that is free. If the embedding program has started DPDK, DPDK
 * already occupies the first address. The last attempt is kept even if it is too high for a narrow IOMMU. */
static char *map_low(void)
{
	for (uint64_t at = ARENA_ADDRESS;; at += ARENA_STEP) {
		/* NOLINTNEXTLINE(performance-no-int-to-ptr): an address hint */
		char *base = map_aligned((void *)at, ARENA_SIZE, PROT_NONE, MAP_NORESERVE);

		if (!base || (uintptr_t)base + ARENA_SIZE <= NARROW_IOMMU_END ||
		    at + ARENA_STEP + ARENA_SIZE > NARROW_IOMMU_END)
			return base;
		munmap(base, ARENA_SIZE);
	}
}

int nvl_dma_reserve_arena(struct nvl_error *err)
{
	if (!arena.base)
		arena.base = map_low();
	if (!arena.base)
		return nvl_fail(err, errno, "cannot reserve %d GiB of address space: %m; raise ulimit -v",
				(int)(ARENA_SIZE >> 30));
	return 0;
}

uint64_t nvl_dma_arena_end(void)
{
	return (uintptr_t)arena.base + ARENA_SIZE;
}

static bool map_for_devices(size_t end)
{
	uint64_t start = (uintptr_t)arena.base + arena.mapped;

	nvl_assert_locked(&arena.lock);
	if (end > arena.mapped &&
	    rte_vfio_container_dma_map(RTE_VFIO_DEFAULT_CONTAINER_FD, start, start, end - arena.mapped))
		return false;
	arena.mapped = end;
	return true;
}

static char *map_hugepages(void *at, size_t size)
{
	char *memory =
		mmap(at, size, PROT_READ | PROT_WRITE,
		     MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | 21 << MAP_HUGE_SHIFT | (at ? MAP_FIXED : 0),
		     -1, 0);

	return memory == MAP_FAILED ? NULL : memory;
}

static char *grow_arena(size_t size, int node)
{
	char *start = arena.base + arena.used;

	if (size > ARENA_SIZE - arena.used)
		return NULL;

	void *pages = nvl_env_has_hugepages() ? map_hugepages(start, size) : NULL;

	if (!pages)
		pages = mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
			     0);
	if (pages == MAP_FAILED)
		return NULL;
	madvise(start, size, MADV_HUGEPAGE);
	madvise(start, size, MADV_DONTFORK);
	prefer_node(start, size, node);
	if (arena.devices && !map_for_devices(arena.used + size))
		return NULL;
	memset(&arena.node_of_page[arena.used / NVL_HUGE_PAGE], node, size / NVL_HUGE_PAGE);
	arena.used += size;
	return start;
}

static void *take_from_arena(size_t size, int node)
{
	nvl_assert_locked(&arena.lock);
	for (struct spare **link = &arena.spares, *spare; (spare = *link); link = &spare->next) {
		if (spare->size == size && spare->node == node) {
			*link = spare->next;
			return spare;
		}
	}
	if (size >= NVL_HUGE_PAGE)
		return grow_arena(NVL_ROUND_UP(size, NVL_HUGE_PAGE), node);

	typeof(arena.open[0]) *open = &arena.open[node + 1];

	if (size > (size_t)(open->end - open->next)) {
		char *page = grow_arena(NVL_HUGE_PAGE, node);

		if (!page)
			return NULL;
		open->next = page;
		open->end = page + NVL_HUGE_PAGE;
	}
	open->next += size;
	return open->next - size;
}

static bool may_lock_any_amount(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct data[_LINUX_CAPABILITY_U32S_3] = { 0 };
	struct rlimit limit;

	return (!getrlimit(RLIMIT_MEMLOCK, &limit) && limit.rlim_cur == RLIM_INFINITY) ||
	       (!syscall(SYS_capget, &header, data) && data[0].effective & 1U << CAP_IPC_LOCK);
}

/* When DPDK's heap grows, DPDK ignores an IOMMU that refuses to map the new pages. A drive's DMA to those
 * pages would then be lost without an error. So the heap is used only when the process may lock any amount of
 * memory, which makes a refusal unlikely. */
static void *take_from_heap(size_t size, int node)
{
	char *memory = nvl_env_owns_dpdk() && nvl_env_has_hugepages() && may_lock_any_amount()
			       ? rte_malloc_socket(NULL, size, PAGE, node)
			       : NULL;

	if ((uintptr_t)memory + size <= NARROW_IOMMU_END)
		return memory;
	rte_free(memory);
	return NULL;
}

void *nvl_dma_alloc(size_t size, int node)
{
	size = NVL_ROUND_UP(size, PAGE);
	if (node < 0 || node >= MAX_NODES)
		node = NVL_ANY_NODE;

	void *memory = take_from_heap(size, node);

	pthread_mutex_lock(&arena.lock);
	if (!memory && !nvl_dma_reserve_arena(NULL))
		memory = take_from_arena(size, node);
	pthread_mutex_unlock(&arena.lock);
	if (!memory || nvl_dma_list_block(memory, size))
		return memory;
	nvl_dma_free(memory, size);
	return NULL;
}

void nvl_dma_free(void *memory, size_t size)
{
	size_t offset = (uintptr_t)memory - (uintptr_t)arena.base;
	struct spare *spare = memory;

	if (!memory)
		return;
	nvl_dma_unlist_block(memory);
	if (offset >= ARENA_SIZE) {
		rte_free(memory);
		return;
	}
	pthread_mutex_lock(&arena.lock);
	*spare = (struct spare){ arena.spares, NVL_ROUND_UP(size, PAGE),
				 arena.node_of_page[offset / NVL_HUGE_PAGE] };
	arena.spares = spare;
	pthread_mutex_unlock(&arena.lock);
}

/* Maps only the part of the arena that has never been mapped. DPDK restores the earlier mappings itself when
 * an empty VFIO container gets a device again. */
int nvl_dma_add_device(struct nvl_error *err)
{
	pthread_mutex_lock(&arena.lock);

	bool mapped = map_for_devices(arena.used);

	arena.devices += mapped;
	pthread_mutex_unlock(&arena.lock);
	if (!mapped)
		return nvl_fail(
			err, ENOMEM,
			"the IOMMU cannot map the I/O buffers; raise the locked-memory limit (ulimit -l)");
	return 0;
}

void nvl_dma_remove_device(void)
{
	pthread_mutex_lock(&arena.lock);
	arena.devices--;
	pthread_mutex_unlock(&arena.lock);
}

static uint64_t available_memory(void)
{
	char text[4096];
	const char *line = nvl_text_read_file(text, sizeof(text), "/proc/meminfo")
				   ? strstr(text, "MemAvailable:")
				   : NULL;

	return line ? strtoull(strchr(line, ':') + 1, NULL, 10) * KIB : UINT64_MAX;
}

void *nvl_bulk_alloc(size_t size, int node, struct nvl_error *err)
{
	nvl_assert_may_block();
	size = NVL_ROUND_UP(size, NVL_HUGE_PAGE);

	char *memory = nvl_env_has_hugepages() ? map_hugepages(NULL, size) : NULL;
	uint64_t available = available_memory();

	if (!memory && size <= available) {
		memory = map_aligned(NULL, size, PROT_READ | PROT_WRITE, 0);
		if (memory)
			madvise(memory, size, MADV_HUGEPAGE);
	}
	if (!memory) {
		nvl_error_set(err, ENOMEM,
			      "Cannot allocate memory: %zu MiB are needed and %" PRIu64 " are free",
			      size / MIB, available / MIB);
		return NULL;
	}
	prefer_node(memory, size, node);
	madvise(memory, size, MADV_DONTDUMP);
	/* Touch every page now, because a page fault on a reactor would stall every host of that core. */
	for (size_t at = 0; at < size; at += PAGE)
		((volatile char *)memory)[at] = 0;
	return memory;
}

void nvl_bulk_free(void *memory, size_t size)
{
	munmap(memory, NVL_ROUND_UP(size, NVL_HUGE_PAGE));
}
