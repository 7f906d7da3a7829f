/* Physical addresses of the arena's pages, for drives that are behind no IOMMU. Private to lib/env.
 *
 * Such a drive writes to whatever is at the address that it was given. So a page must stay where it is while
 * the arena has it, and must outlast the drive's DMA even if the process is killed. Being a hugepage is not
 * enough: the kernel moves those to take memory offline or to make room, and frees them before it closes a
 * dead process's files. So each page is also pinned, as a buffer of an io_uring that does nothing else. */
#pragma once

#include "env/memory.h"

/* Logs why, if the process cannot have physical addresses. `size` is the memory to plan for, or 0 for all
 * hugepages that are free. */
void nvl_physical_start(bool has_hugepages, uint64_t size);

/* Fails with the reason unless nvl_dma_is_physical. */
int nvl_physical_check(struct nvl_error *err);

/* The memory that is planned for, or UINT64_MAX. */
uint64_t nvl_physical_size(void);

/* `index` is the hugepage's number in the arena. Returns its physical address, or 0. */
uint64_t nvl_physical_pin(size_t index, void *page);
void nvl_physical_unpin(size_t index);

/* Takes a descriptor whose closing ends a device's DMA, and returns one for the same file that a dying
 * process closes before its pages are unpinned. Returns -1 on failure. */
int nvl_physical_close_first(int fd);
