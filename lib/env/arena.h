/* The arena: a reserved range of low addresses that is filled and emptied in pages of 2 MiB. While a drive is
 * attached, each page in use is mapped for DMA. Private to lib/env. Any thread may call these functions. */
#pragma once

#include "env/memory.h"

/* Many IOMMUs translate only 39 bits. */
#define NVL_NARROW_IOMMU_END (UINT64_C(1) << 39)

int nvl_arena_reserve(struct nvl_error *err);
uint64_t nvl_arena_end(void);
bool nvl_arena_contains(const void *memory);

/* `size` is a multiple of 2 MiB. Giving pages back returns them to the system. */
void *nvl_arena_take(size_t size, int node);
void nvl_arena_give_back(void *memory, size_t size);
int nvl_arena_node_of(const void *memory);

/* The caller keeps these two from running at the same time. Remove a device before VFIO releases it. */
int nvl_arena_add_device(struct nvl_error *err);
void nvl_arena_remove_device(void);
