/* Memory for I/O. */
#pragma once

#include "util/error.h"

#define NVL_HUGE_PAGE_SHIFT 21
#define NVL_HUGE_PAGE ((size_t)1 << NVL_HUGE_PAGE_SHIFT)

/* Page-aligned memory that attached drives can reach, at an I/O address equal to its pointer. It comes from
 * DPDK's hugepage heap if there is one, and otherwise from the arena. Its contents are undefined. Any thread
 * may call these. Freeing 2 MiB or more returns the memory to the system, which may wait for a device. */
void *nvl_dma_alloc(size_t size, int node);
void nvl_dma_free(void *memory, size_t size);

/* Like nvl_dma_alloc, for adjacent blocks of 2 MiB. Each of them is freed by itself. */
void *nvl_dma_alloc_run(size_t size, int node);

/* Returns ulimit -l, or UINT64_MAX if the process may lock any amount of memory. */
uint64_t nvl_lockable_bytes(void);

/* Whether --iova-mode pa is in effect. DMA memory then consists of pinned hugepages, and has physical
 * addresses too. Those are contiguous only within each 2 MiB, and a block of less than that lies within one.
 */
bool nvl_dma_is_physical(void);
uint64_t nvl_dma_physical(const volatile void *memory);

/* Zeroed memory for a RAM disk, with every page already faulted in. Drives cannot reach it by DMA. */
struct nvl_bulk {
	uint8_t *memory;
	size_t size;
	bool is_claimed;	    /* it counts against the limit of env/limits.h */
	struct nvl_bulk_file *file; /* NULL for private memory */
	uint64_t offset;
};

int nvl_bulk_alloc(struct nvl_bulk *bulk, size_t size, int node, struct nvl_error *err);
void nvl_bulk_free(struct nvl_bulk *bulk);
