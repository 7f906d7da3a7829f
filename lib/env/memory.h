/* Memory for I/O. */
#pragma once

#include "util/error.h"

#define NVL_HUGE_PAGE ((size_t)2 * MIB)

/* Page-aligned memory that attached drives can reach, at an I/O address equal to its pointer. It comes from
 * DPDK's hugepage heap while that lasts, and then from an arena that is mapped through
 * DPDK's VFIO container. Its contents are undefined. Any thread may call these. */
void *nvl_dma_alloc(size_t size, int node);
void nvl_dma_free(void *memory, size_t size);

/* Zeroed memory for a RAM disk, with every page already faulted in. Drives cannot reach it by DMA. */
void *nvl_bulk_alloc(size_t size, int node, struct nvl_error *err);
void nvl_bulk_free(void *memory, size_t size);

/* For the rest of lib/env. */
int nvl_dma_reserve_arena(struct nvl_error *err);
uint64_t nvl_dma_arena_end(void);
int nvl_dma_add_device(struct nvl_error *err);
void nvl_dma_remove_device(void);
