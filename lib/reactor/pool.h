/* One reactor's I/O buffers, and the accounts that divide its memory budget among users.
 *
 * Taking a buffer never waits. Memory is bounded because a large transfer must be charged to an account
 * before it takes its buffer. */
#pragma once

#include "reactor/mailbox.h"
#include "util/assert.h"

#define NVL_BUF_MIN_SHIFT 12
#define NVL_BUF_MAX_SHIFT 21
#define NVL_BUF_MAX (1U << NVL_BUF_MAX_SHIFT)
#define NVL_POOL_BUDGET ((size_t)64 * MIB)
#define NVL_POOL_ACCOUNTS 256U

/* Page-aligned, DMA-capable memory. All holders of one buffer are on the same core. */
struct nvl_buf {
	uint8_t *data;
	uint32_t size, holders;
	struct nvl_pool *pool;
	union {
		struct nvl_buf *next_free;
		struct nvl_msg return_msg;
	};
};

struct nvl_pool {
	struct nvl_buf *free[NVL_BUF_MAX_SHIFT - NVL_BUF_MIN_SHIFT + 1];
	uint32_t in_use[NVL_BUF_MAX_SHIFT - NVL_BUF_MIN_SHIFT + 1];
	uint32_t awaiting_input; /* buffers in use that are only posted to a device as receives */
	struct nvl_slab *slabs;
	struct nvl_mailbox *mailbox;
	int node;
	size_t budget, charged;
	size_t account[NVL_POOL_ACCOUNTS];
};

void nvl_pool_init(struct nvl_pool *pool, struct nvl_mailbox *mailbox, int node);
void nvl_pool_destroy(struct nvl_pool *pool);
unsigned nvl_pool_buffers_in_use(const struct nvl_pool *pool);
bool nvl_pool_grow(struct nvl_pool *pool, unsigned size_class);
void nvl_buf_return_by_message(struct nvl_buf *buf);

/* For assertions: whether the caller is a reactor, and the pool belongs to another one. */
bool nvl_pool_is_foreign(const struct nvl_pool *pool);

static inline unsigned nvl_buf_class(size_t size)
{
	return nvl_log2((size - 1) | ((1U << NVL_BUF_MIN_SHIFT) - 1)) + 1 - NVL_BUF_MIN_SHIFT;
}

/* Returns the most recently freed buffer that holds `size` bytes, from 1 to NVL_BUF_MAX. Returns NULL only if
 * the system is out of memory. */
static inline struct nvl_buf *nvl_buf_get(struct nvl_pool *pool, size_t size)
{
	unsigned size_class = nvl_buf_class(size);

	nvl_assert(!nvl_pool_is_foreign(pool));
	if (unlikely(!pool->free[size_class]) && !nvl_pool_grow(pool, size_class))
		return NULL;

	struct nvl_buf *buf = pool->free[size_class];

	nvl_assert(!buf->holders);
	pool->free[size_class] = buf->next_free;
	nvl_count(pool->in_use[size_class], 1);
	buf->holders = 1;
	return buf;
}

static inline struct nvl_buf *nvl_buf_hold(struct nvl_buf *buf)
{
	nvl_assert(buf->holders > 0);
	buf->holders++;
	return buf;
}

/* Drops one reference. `pool` is that of the calling reactor. A buffer that came here with a moved connection
 * returns to its own pool by message. */
static inline void nvl_buf_put(struct nvl_pool *pool, struct nvl_buf *buf)
{
	nvl_assert(!nvl_pool_is_foreign(pool));
	nvl_assert(buf->holders > 0);
	if (--buf->holders)
		return;
	if (unlikely(buf->pool != pool)) {
		nvl_buf_return_by_message(buf);
		return;
	}

	unsigned size_class = nvl_buf_class(buf->size);

	buf->next_free = pool->free[size_class];
	pool->free[size_class] = buf;
	nvl_count(pool->in_use[size_class], -1);
}

/* An account may hold no more than the part of the budget that is still free. So one account alone gets half
 * of the budget, two get a third each, and some is always left for a new one. */
static inline bool nvl_pool_can_charge(const struct nvl_pool *pool, uint8_t account, size_t size)
{
	return pool->charged + pool->account[account] + size <= pool->budget;
}

static inline void nvl_pool_charge(struct nvl_pool *pool, uint8_t account, size_t size)
{
	nvl_assert(!nvl_pool_is_foreign(pool));
	pool->charged += size;
	pool->account[account] += size;
}

static inline void nvl_pool_refund(struct nvl_pool *pool, uint8_t account, size_t size)
{
	nvl_assert(!nvl_pool_is_foreign(pool));
	nvl_assert(pool->account[account] >= size);
	pool->charged -= size;
	pool->account[account] -= size;
}
