/* The pool's memory. In a slab ASan would see neither an overrun nor a use after nvl_buf_put, so here each
 * buffer is an allocation of its own, and is poisoned while it is free. */
#include "fuzz.h"

#include <sanitizer/asan_interface.h>
#include <stdlib.h>

#define SIZE_CLASSES (NVL_BUF_MAX_SHIFT - NVL_BUF_MIN_SHIFT + 1)

struct spare {
	struct nvl_buf buf;
	uint8_t *memory;
	struct spare *next;
};

/* Kept from one input to the next, since large allocations are slow under ASan. */
static struct spare *spares[SIZE_CLASSES];

REPLACE(nvl_pool_grow);
bool fake_nvl_pool_grow(struct nvl_pool *pool, unsigned size_class)
{
	REQUIRE(size_class < SIZE_CLASSES, "a buffer of size class %u is asked for", size_class);

	uint32_t size = 1U << (size_class + NVL_BUF_MIN_SHIFT);
	struct spare *spare = spares[size_class];

	if (!spare) {
		spare = calloc(1, sizeof(*spare));
		spare->memory = aligned_alloc(1U << NVL_BUF_MIN_SHIFT, size);
	}
	spares[size_class] = spare->next;
	ASAN_UNPOISON_MEMORY_REGION(&spare->buf, sizeof(spare->buf));
	ASAN_UNPOISON_MEMORY_REGION(spare->memory, size);
	spare->buf = (struct nvl_buf){
		.data = spare->memory, .size = size, .pool = pool, .free_list = &pool->free[size_class]
	};
	pool->free[size_class] = &spare->buf;
	return true;
}

void buffers_quarantine(struct nvl_pool *pool)
{
	for (unsigned size_class = 0; size_class < SIZE_CLASSES; size_class++) {
		for (struct nvl_buf *buf; (buf = pool->free[size_class]);) {
			struct spare *spare = nvl_container_of(buf, struct spare, buf);

			pool->free[size_class] = buf->next_free;
			spare->next = spares[size_class];
			spares[size_class] = spare;
			ASAN_POISON_MEMORY_REGION(spare->memory, buf->size);
			ASAN_POISON_MEMORY_REGION(buf, sizeof(*buf));
		}
	}
}

REPLACE(nvl_pool_destroy);
void fake_nvl_pool_destroy(struct nvl_pool *pool)
{
	REQUIRE(!nvl_pool_buffers_in_use(pool), "%u buffers have not come back",
		nvl_pool_buffers_in_use(pool));
	REQUIRE(!pool->budget.charged && nvl_all_zero(pool->budget.account, sizeof(pool->budget.account)),
		"a charge of %zu bytes has not been refunded", pool->budget.charged);
	buffers_quarantine(pool);
}
