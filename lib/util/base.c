#include "util/base.h"

#include <stdlib.h>

void *nvl_alloc_lines(size_t size)
{
	size_t rounded = NVL_ROUND_UP(size, NVL_CACHE_LINE);
	void *memory = aligned_alloc(NVL_CACHE_LINE, rounded);

	return memory ? memset(memory, 0, rounded) : NULL;
}
