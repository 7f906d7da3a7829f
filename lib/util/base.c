#include "util/base.h"

#include <stdlib.h>
#include <sys/mman.h>

#define PAGE ((size_t)4 * KIB)
#define PAGES_WORTH_A_CALL 4

void *nvl_alloc_lines(size_t size)
{
	size_t rounded = NVL_ROUND_UP(size, NVL_CACHE_LINE);
	void *memory = aligned_alloc(NVL_CACHE_LINE, rounded);

	return memory ? memset(memory, 0, rounded) : NULL;
}

void nvl_free_pages(void *memory, size_t used)
{
	size_t skip = NVL_ROUND_UP((uintptr_t)memory, PAGE) - (uintptr_t)memory;

	if (used >= skip + PAGES_WORTH_A_CALL * PAGE)
		madvise((char *)memory + skip, (used - skip) / PAGE * PAGE, MADV_DONTNEED);
	free(memory);
}
