#include "env/blocks.h"

#include "util/assert.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *tree;
static void (*before_freeing)(const void *start);

/* Blocks that overlap compare as equal, so a search for any address inside a block finds that block. */
static int compare(const void *left, const void *right)
{
	const struct nvl_dma_block *a = left, *b = right;

	if ((uintptr_t)a->start + a->size <= (uintptr_t)b->start)
		return -1;
	return (uintptr_t)b->start + b->size <= (uintptr_t)a->start;
}

static struct nvl_dma_block *find(const void *address)
{
	struct nvl_dma_block **node = tfind(&(struct nvl_dma_block){ (uint8_t *)address, 1 }, &tree, compare);

	nvl_assert_locked(&lock);
	return node ? *node : NULL;
}

bool nvl_dma_find_block(const void *address, struct nvl_dma_block *block)
{
	pthread_mutex_lock(&lock);

	const struct nvl_dma_block *found = find(address);

	if (found)
		*block = *found;
	pthread_mutex_unlock(&lock);
	return found;
}

void nvl_dma_watch_blocks(void (*watcher)(const void *start))
{
	nvl_store(before_freeing, watcher);
}

bool nvl_dma_list_block(void *start, size_t size)
{
	struct nvl_dma_block *block = malloc(sizeof(*block));

	if (!block)
		return false;
	*block = (struct nvl_dma_block){ start, size };
	pthread_mutex_lock(&lock);

	bool listed = tsearch(block, &tree, compare);

	pthread_mutex_unlock(&lock);
	if (!listed)
		free(block);
	return listed; /* NOLINT(clang-analyzer-unix.Malloc): the tree has it */
}

void nvl_dma_unlist_block(const void *start)
{
	void (*watcher)(const void *) = nvl_load(before_freeing);

	if (watcher)
		watcher(start);
	pthread_mutex_lock(&lock);

	struct nvl_dma_block *block = find(start);

	if (block)
		tdelete(block, &tree, compare);
	pthread_mutex_unlock(&lock);
	free(block);
}
