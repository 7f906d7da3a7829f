#include "env/pages.h"

#include "util/text.h"

#include <numaif.h>
#include <stdlib.h>
#include <sys/mman.h>

/* A column of /proc/buddyinfo counts the free blocks of one order. 2 MiB is order 9. */
#define HUGE_ORDER 9U
/* Other threads and processes may take some free blocks between the look and the page fault. */
#define FREE_BLOCKS_MARGIN 16U

void *nvl_pages_map_aligned(void *hint, size_t size, int protection, int flags)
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

void nvl_pages_prefer_node(void *memory, size_t size, int node)
{
	if (node >= 0 && node < NVL_MAX_NODES)
		mbind(memory, size, MPOL_PREFERRED, &(unsigned long){ 1UL << node }, NVL_MAX_NODES + 1, 0);
}

/* mmap only reserves hugepages. A cgroup's hugetlb limit or a cpuset can still refuse them at the first
 * access, with SIGBUS. MADV_POPULATE_WRITE reports that as an error instead, but Linux before 5.14 lacks it.
 * Each call holds the lock on the process's mappings, which a reactor needs to grow its pool. */
static bool populate(char *memory, size_t size)
{
	for (size_t at = 0; at < size; at += NVL_HUGE_PAGE) {
		if (!madvise(memory + at, NVL_HUGE_PAGE, MADV_POPULATE_WRITE))
			continue;
		if (errno == EFAULT || errno == ENOMEM)
			return false;
		((volatile char *)memory)[at] = 0;
	}
	return true;
}

void *nvl_pages_map_huge(void *at, size_t size, unsigned size_shift, int node)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | (int)size_shift << MAP_HUGE_SHIFT;
	void *memory = mmap(at, size, PROT_READ | PROT_WRITE, flags | (at ? MAP_FIXED : 0), -1, 0);

	if (memory == MAP_FAILED)
		return NULL;
	nvl_pages_prefer_node(memory, size, node);
	if (populate(memory, size))
		return memory;
	if (!at && munmap(memory, size))
		munmap(memory, (size_t)1024 * MIB); /* the default size is 1 GiB */
	return NULL;
}

/* A private mapping reserves its hugepages, which shows at once whether there are enough. */
bool nvl_pages_can_reserve(uint64_t size, uint64_t page_size)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | __builtin_ctzll(page_size) << MAP_HUGE_SHIFT;
	size_t len = NVL_ROUND_UP(NVL_MAX(size, 1), page_size);
	void *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, flags, -1, 0);

	return memory != MAP_FAILED && !munmap(memory, len);
}

/* Counts the free blocks of 2 MiB in the zone that the kernel would try first, which is the node's last. A
 * line is "Node 0, zone Normal" and then one count for each order. */
static uint64_t count_free_blocks(int node)
{
	char text[8192], *rest = text;
	uint64_t blocks = 0;

	if (!nvl_text_read_file(text, sizeof(text), "/proc/buddyinfo"))
		return 0;
	for (char *line; (line = strsep(&rest, "\n"));) {
		char *at = strstr(line, "zone ");

		if (!at || (node >= 0 && strtol(line + strlen("Node"), NULL, 10) != node))
			continue;
		at += strlen("zone");
		at += strspn(at, " ");
		at += strcspn(at, " ");
		blocks = 0;
		for (unsigned order = 0; order < 2 * HUGE_ORDER && *at; order++) {
			uint64_t count = strtoull(at, &at, 10);

			blocks += order >= HUGE_ORDER ? count << (order - HUGE_ORDER) : 0;
		}
	}
	return blocks;
}

/* If no block of 2 MiB is free, a fault in a range with MADV_HUGEPAGE compacts memory, which can take tenths
 * of a second. A range that already has one small page gets small pages, and khugepaged joins them later. */
void nvl_pages_advise_huge(char *memory, size_t size, int node)
{
	if (count_free_blocks(node) < size / NVL_HUGE_PAGE + FREE_BLOCKS_MARGIN) {
		madvise(memory, size, MADV_NOHUGEPAGE);
		for (size_t at = 0; at < size; at += NVL_HUGE_PAGE)
			((volatile char *)memory)[at] = 0;
	}
	madvise(memory, size, MADV_HUGEPAGE);
}
