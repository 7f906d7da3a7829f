#include "env/memory.h"

#include "env/arena.h"
#include "env/blocks.h"
#include "env/env.h"
#include "env/pages.h"
#include "util/assert.h"

#include <linux/capability.h>
#include <rte_malloc.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A small block that was freed, kept for the next request of its size. */
struct spare {
	struct spare *next;
	size_t size;
	int node;
};

/* Blocks of less than 2 MiB, such as a drive's queues, share pages of the arena that are never given back. */
static struct {
	pthread_mutex_t lock;
	struct {
		char *next, *end;
	} open[NVL_MAX_NODES + 1]; /* the rest of each node's last page */
	struct spare *spares;
} small = { .lock = PTHREAD_MUTEX_INITIALIZER };

static void *take_small(size_t size, int node)
{
	nvl_assert_locked(&small.lock);
	for (struct spare **link = &small.spares, *spare; (spare = *link); link = &spare->next) {
		if (spare->size == size && spare->node == node) {
			*link = spare->next;
			return spare;
		}
	}

	typeof(small.open[0]) *open = &small.open[node + 1];

	if (size > (size_t)(open->end - open->next)) {
		char *page = nvl_arena_take(NVL_HUGE_PAGE, node);

		if (!page)
			return NULL;
		open->next = page;
		open->end = page + NVL_HUGE_PAGE;
	}
	open->next += size;
	return open->next - size;
}

static void *take_from_arena(size_t size, int node)
{
	if (size >= NVL_HUGE_PAGE)
		return nvl_arena_take(NVL_ROUND_UP(size, NVL_HUGE_PAGE), node);
	pthread_mutex_lock(&small.lock);

	void *memory = take_small(size, node);

	pthread_mutex_unlock(&small.lock);
	return memory;
}

uint64_t nvl_lockable_bytes(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct data[_LINUX_CAPABILITY_U32S_3] = { 0 };
	struct rlimit limit = { 0 };

	if (!syscall(SYS_capget, &header, data) && data[0].effective & 1U << CAP_IPC_LOCK)
		return UINT64_MAX;
	getrlimit(RLIMIT_MEMLOCK, &limit);
	return limit.rlim_cur == RLIM_INFINITY ? UINT64_MAX : limit.rlim_cur;
}

/* When DPDK's heap grows, DPDK ignores an IOMMU that refuses to map the new pages. A drive's DMA to those
 * pages would then be lost without an error. So the heap is used only when the process may lock any amount of
 * memory, which makes a refusal unlikely. */
static void *take_from_heap(size_t size, int node)
{
	if (!nvl_env_has_hugepage_heap() || nvl_lockable_bytes() != UINT64_MAX)
		return NULL;

	char *memory = rte_malloc_socket(NULL, size, NVL_PAGE, node);

	nvl_env_unlink_heap_files();
	if ((uintptr_t)memory + size <= NVL_NARROW_IOMMU_END)
		return memory;
	rte_free(memory);
	return NULL;
}

void *nvl_dma_alloc(size_t size, int node)
{
	size = NVL_ROUND_UP(size, NVL_PAGE);
	if (node < 0 || node >= NVL_MAX_NODES)
		node = NVL_ANY_NODE;

	void *memory = take_from_heap(size, node);

	if (!memory)
		memory = take_from_arena(size, node);
	if (!memory || nvl_dma_list_block(memory, size))
		return memory;
	nvl_dma_free(memory, size);
	return NULL;
}

void *nvl_dma_alloc_run(size_t size, int node)
{
	char *memory = nvl_arena_take(size, node >= 0 && node < NVL_MAX_NODES ? node : NVL_ANY_NODE);
	bool is_listed = memory != NULL;

	for (size_t at = 0; is_listed && at < size; at += NVL_HUGE_PAGE)
		is_listed = nvl_dma_list_block(memory + at, NVL_HUGE_PAGE);
	/* Pinning would fault the pages in while it holds the lock on the process's mappings, which a reactor
	 * needs to grow its pool. */
	for (size_t at = 0; is_listed && at < size; at += NVL_PAGE)
		((volatile char *)memory)[at] = 0;
	if (is_listed)
		return memory;
	for (size_t at = 0; memory && at < size; at += NVL_HUGE_PAGE)
		nvl_dma_free(memory + at, NVL_HUGE_PAGE);
	return NULL;
}

void nvl_dma_free(void *memory, size_t size)
{
	struct spare *spare = memory;

	if (!memory)
		return;
	size = NVL_ROUND_UP(size, NVL_PAGE);
	nvl_dma_unlist_block(memory);
	if (!nvl_arena_contains(memory)) {
		rte_free(memory);
	} else if (size >= NVL_HUGE_PAGE) {
		nvl_arena_give_back(memory, NVL_ROUND_UP(size, NVL_HUGE_PAGE));
	} else {
		pthread_mutex_lock(&small.lock);
		*spare = (struct spare){ small.spares, size, nvl_arena_node_of(memory) };
		small.spares = spare;
		pthread_mutex_unlock(&small.lock);
	}
}
