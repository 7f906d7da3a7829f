/* A registry of the blocks of DMA memory, for code that must register them with a device. Any thread may call
 * these functions. */
#pragma once

#include "util/base.h"

struct nvl_dma_block {
	uint8_t *start;
	size_t size;
};

/* Finds the block from nvl_dma_alloc that contains `address`. It takes a lock, so callers cache the
 * result. */
bool nvl_dma_find_block(const void *address, struct nvl_dma_block *block);

/* Sets the function that is called before each block is freed. There is only one watcher. */
void nvl_dma_watch_blocks(void (*watcher)(const void *start));

/* For the rest of lib/env. */
bool nvl_dma_list_block(void *start, size_t size);
void nvl_dma_unlist_block(const void *start);
