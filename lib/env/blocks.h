/* Which blocks of DMA memory exist, for those who must register them with a device. From any thread. */
#pragma once

#include "util/base.h"

struct nvl_dma_block {
	uint8_t *start;
	size_t size;
};

/* The block of nvl_dma_alloc that `address` is in. This is slow. */
bool nvl_dma_find_block(const void *address, struct nvl_dma_block *block);

/* Has `watcher`, of which there is one, called before each block is freed. */
void nvl_dma_watch_blocks(void (*watcher)(const void *start));

/* For the rest of lib/env. */
bool nvl_dma_list_block(void *start, size_t size);
void nvl_dma_unlist_block(const void *start);
