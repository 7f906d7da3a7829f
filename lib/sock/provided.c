#include "sock/provided.h"

#include <sys/mman.h>

#define RING_BYTES (NVL_PROVIDED_MAX * sizeof(struct io_uring_buf))

static void offer(struct nvl_provided *provided, uint16_t id)
{
	provided->slots[id].is_active = true;
	io_uring_buf_ring_add(provided->ring, provided->slots[id].buf->data, NVL_PROVIDED_SIZE, id,
			      NVL_PROVIDED_MAX - 1, 0);
	io_uring_buf_ring_advance(provided->ring, 1);
}

static void set_active_count(struct nvl_provided *provided, unsigned wanted)
{
	unsigned active_count = NVL_MIN(NVL_MAX(wanted, NVL_PROVIDED_MIN), NVL_PROVIDED_MAX);

	for (unsigned id = provided->active_count; id < active_count; id++)
		if (!provided->slots[id].is_active)
			offer(provided, (uint16_t)id);
	provided->active_count = active_count;
	provided->most_taken = provided->taken;
	provided->uses_since_review = 0;
}

int nvl_provided_create(struct nvl_provided *provided, struct nvl_pool *pool)
{
	void *ring = mmap(NULL, RING_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (ring == MAP_FAILED)
		return -errno;
	provided->ring = ring;
	for (unsigned id = 0; id < NVL_PROVIDED_MAX; id++) {
		provided->slots[id].buf = nvl_buf_get(pool, NVL_PROVIDED_SIZE);
		if (!provided->slots[id].buf)
			return -ENOMEM;
	}
	set_active_count(provided, 0);
	return 0;
}

void nvl_provided_destroy(struct nvl_provided *provided, struct nvl_pool *pool)
{
	for (unsigned id = 0; id < NVL_PROVIDED_MAX && provided->slots[id].buf; id++)
		nvl_buf_put(pool, provided->slots[id].buf);
	if (provided->ring)
		munmap(provided->ring, RING_BYTES);
}

void nvl_provided_note_taken(struct nvl_provided *provided)
{
	provided->taken++;
	provided->most_taken = NVL_MAX(provided->most_taken, provided->taken);
	if (unlikely(++provided->uses_since_review == NVL_PROVIDED_REVIEW_USES))
		set_active_count(provided, 2 * provided->most_taken);
}

void nvl_provided_note_shortage(struct nvl_provided *provided)
{
	set_active_count(provided, 2 * provided->active_count);
}

void nvl_provided_give_back(struct nvl_provided *provided, uint16_t id)
{
	nvl_assert(provided->taken > 0);
	provided->taken--;
	if (likely(id < provided->active_count))
		offer(provided, id);
	else
		provided->slots[id].is_active = false;
}
