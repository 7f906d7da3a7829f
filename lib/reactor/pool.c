/* A pool consists of slabs of 2 MiB, each of which is cut into buffers of one size. A slab whose buffers are
 * all free can become a spare, which is cut again for whichever size next runs out. */
#include "reactor/pool.h"

#include "env/memory.h"
#include "reactor/reactor.h"
#include "reactor/workers.h"
#include "util/log.h"

#include <stdlib.h>

#define SLAB_SIZE ((size_t)NVL_BUF_MAX)
#define TRIM_PERIOD (1 * SEC)

struct nvl_slab {
	struct nvl_list link;
	uint8_t *memory;
	uint32_t count, free_count; /* `free_count` is valid only in collect_spares */
	struct nvl_buf bufs[];
};

void nvl_pool_init(struct nvl_pool *pool, struct nvl_mailbox *mailbox, int node)
{
	*pool = (struct nvl_pool){ .mailbox = mailbox,
				   .node = node,
				   .uncharged_max = NVL_POOL_UNCHARGED_BYTES,
				   .size_max = SIZE_MAX };
	nvl_list_init(&pool->slabs);
	nvl_list_init(&pool->spares);
	nvl_budget_init(&pool->budget);
}

void nvl_pool_free_slab(struct nvl_list *link)
{
	struct nvl_slab *slab = nvl_container_of(link, struct nvl_slab, link);

	nvl_dma_free(slab->memory, SLAB_SIZE);
	free(slab);
}

void nvl_pool_destroy(struct nvl_pool *pool)
{
	for (struct nvl_list *link; (link = nvl_list_pop(&pool->slabs) ?: nvl_list_pop(&pool->spares));)
		nvl_pool_free_slab(link);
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

static void collect_spares(struct nvl_pool *pool)
{
	nvl_list_for_each(slab, &pool->slabs, struct nvl_slab, link)
		slab->free_count = 0;
	for (size_t size_class = 0; size_class < NVL_COUNT(pool->free); size_class++) {
		for (struct nvl_buf *buf = pool->free[size_class]; buf; buf = buf->next_free)
			buf->slab->free_count++;
		for (struct nvl_buf **link = &pool->free[size_class], *buf; (buf = *link);) {
			if (buf->slab->free_count == buf->slab->count)
				*link = buf->next_free;
			else
				link = &buf->next_free;
		}
	}
	nvl_list_for_each(slab, &pool->slabs, struct nvl_slab, link) {
		if (slab->free_count < slab->count)
			continue;
		nvl_list_remove(&slab->link);
		nvl_list_append(&pool->spares, &slab->link);
	}
}

/* A slab that is still a spare after a whole period goes back to the system. A worker does that, because
 * unmapping memory for a drive or an RDMA device can wait for the device. */
static void trim(struct nvl_timer *timer)
{
	struct nvl_reactor *reactor = nvl_container_of(timer, struct nvl_reactor, pool.trim);
	struct nvl_pool *pool = &reactor->pool;

	for (struct nvl_list *link; pool->size > NVL_POOL_KEPT && (link = nvl_list_pop(&pool->spares));) {
		bool is_queued = nvl_workers_submit(pool->trimmer, link);

		if (!is_queued) {
			nvl_list_append(&pool->spares, link);
			break;
		}
		nvl_count(pool->size, -SLAB_SIZE);
	}
	if (pool->size <= NVL_POOL_KEPT)
		return;
	collect_spares(pool);
	nvl_after(reactor, timer, TRIM_PERIOD);
}

static uint8_t *take_new_memory(struct nvl_pool *pool)
{
	uint8_t *memory = pool->size + SLAB_SIZE <= nvl_load(pool->size_max)
				  ? nvl_dma_alloc(SLAB_SIZE, pool->node)
				  : NULL;

	if (!memory)
		return NULL;
	nvl_count(pool->size, SLAB_SIZE);
	if (pool->trimmer && pool->size > NVL_POOL_KEPT && !nvl_timer_armed(&pool->trim)) {
		pool->trim.fire = trim;
		nvl_after(nvl_container_of(pool, struct nvl_reactor, pool), &pool->trim, TRIM_PERIOD);
	}
	return memory;
}

/* Collecting spares walks all free buffers, so it is done here only for a pool that has become large. */
static uint8_t *take_memory(struct nvl_pool *pool)
{
	size_t large = NVL_MIN(nvl_load(pool->size_max), NVL_POOL_KEPT + nvl_load(pool->budget.limit));

	if (nvl_list_empty(&pool->spares) && pool->size + SLAB_SIZE > large)
		collect_spares(pool);
	if (nvl_list_empty(&pool->spares))
		return take_new_memory(pool);

	struct nvl_slab *spare = nvl_container_of(pool->spares.prev, struct nvl_slab, link);
	uint8_t *memory = spare->memory;

	nvl_list_remove(&spare->link);
	free(spare);
	return memory;
}

NVL_COLD bool nvl_pool_grow(struct nvl_pool *pool, unsigned size_class)
{
	uint32_t buf_size = 1U << (size_class + NVL_BUF_MIN_SHIFT), count = SLAB_SIZE / buf_size;
	struct nvl_slab *slab = nvl_alloc_lines(sizeof(*slab) + count * sizeof(slab->bufs[0]));
	uint8_t *memory = slab ? take_memory(pool) : NULL;

	if (!memory) {
		nvl_warn_limited("out of memory for I/O buffers; check the memory limit, and with drives "
				 "attached ulimit -l too");
		free(slab);
		return false;
	}
	*slab = (struct nvl_slab){ .memory = memory, .count = count };
	nvl_list_append(&pool->slabs, &slab->link);
	for (size_t i = count; i--;) {
		slab->bufs[i] = (struct nvl_buf){
			.data = memory + i * buf_size, .size = buf_size, .pool = pool, .slab = slab
		};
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
