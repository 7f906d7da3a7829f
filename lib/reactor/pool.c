#include "reactor/pool.h"

#include "env/memory.h"
#include "reactor/reactor.h"
#include "util/log.h"

#include <stdlib.h>

#define SLAB_MIN (512 * KIB)

struct nvl_slab {
	struct nvl_slab *next;
	uint8_t *memory;
	size_t size;
	struct nvl_buf bufs[];
};

void nvl_pool_init(struct nvl_pool *pool, struct nvl_mailbox *mailbox, int node)
{
	*pool = (struct nvl_pool){ .mailbox = mailbox, .node = node, .budget = NVL_POOL_BUDGET };
}

void nvl_pool_destroy(struct nvl_pool *pool)
{
	for (struct nvl_slab *slab; (slab = pool->slabs);) {
		pool->slabs = slab->next;
		nvl_dma_free(slab->memory, slab->size);
		free(slab);
	}
}

bool nvl_pool_is_foreign(const struct nvl_pool *pool)
{
	return nvl_current_reactor && &nvl_current_reactor->pool != pool;
}

unsigned nvl_pool_buffers_in_use(const struct nvl_pool *pool)
{
	unsigned count = 0;

	for (size_t i = 0; i < NVL_COUNT(pool->in_use); i++)
		count += nvl_load(pool->in_use[i]);

	unsigned awaiting = nvl_load(pool->awaiting_input);

	return count - NVL_MIN(count, awaiting);
}

NVL_COLD bool nvl_pool_grow(struct nvl_pool *pool, unsigned size_class)
{
	uint32_t buf_size = 1U << (size_class + NVL_BUF_MIN_SHIFT);
	size_t size = NVL_MAX(buf_size, SLAB_MIN), count = size / buf_size;
	struct nvl_slab *slab = nvl_alloc_lines(sizeof(*slab) + count * sizeof(slab->bufs[0]));
	uint8_t *memory = slab ? nvl_dma_alloc(size, pool->node) : NULL;

	if (!memory) {
		nvl_warn_limited("out of memory for I/O buffers; with drives attached, check ulimit -l too");
		free(slab);
		return false;
	}
	*slab = (struct nvl_slab){ pool->slabs, memory, size };
	pool->slabs = slab;
	for (size_t i = count; i--;) {
		slab->bufs[i] =
			(struct nvl_buf){ .data = memory + i * buf_size, .size = buf_size, .pool = pool };
		slab->bufs[i].next_free = pool->free[size_class];
		pool->free[size_class] = &slab->bufs[i];
	}
	return true;
}

static void return_to_pool(struct nvl_msg *msg)
{
	struct nvl_buf *buf = nvl_container_of(msg, struct nvl_buf, return_msg);

	buf->holders = 1;
	nvl_buf_put(buf->pool, buf);
}

NVL_COLD void nvl_buf_return_by_message(struct nvl_buf *buf)
{
	nvl_mailbox_post(buf->pool->mailbox, &buf->return_msg, return_to_pool);
}
