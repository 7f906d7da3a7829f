/* Getting pages from the kernel. Private to lib/env. */
#pragma once

#include "env/memory.h"

#define NVL_PAGE 4096U
#define NVL_MAX_NODES 64

/* Maps anonymous memory at a multiple of 2 MiB. Returns NULL on failure. */
void *nvl_pages_map_aligned(void *hint, size_t size, int protection, int flags);

/* Maps hugepages and faults them in. `at` is NULL, or the address of a mapping to replace. A `size_shift` of
 * 0 asks for the kernel's default size. Returns NULL if there are too few. */
void *nvl_pages_map_huge(void *at, size_t size, unsigned size_shift, int node);

/* Whether enough hugepages of that size are free for `size` bytes, and at least one. */
bool nvl_pages_can_reserve(uint64_t size, uint64_t page_size);

void nvl_pages_prefer_node(void *memory, size_t size, int node);

/* Asks for transparent hugepages in a new mapping, in such a way that no page fault waits while the kernel
 * compacts memory. */
void nvl_pages_advise_huge(char *memory, size_t size, int node);
