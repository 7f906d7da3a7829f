#include "bdev/aio.h"

#include "util/assert.h"

#define DEPTH_MIN 32U
#define RING_MAGIC 0xa10a10a1U

/* The start of the kernel's completion ring, which is mapped at the context's address. */
struct completion_ring {
	unsigned id, size, head, tail, magic, compatible, incompatible, header_size;
	struct io_event events[];
};

int nvl_aio_open(struct nvl_aio *aio, unsigned depth)
{
	int rc;

	nvl_assert_may_block();
	while ((rc = io_setup((int)depth, &aio->context)) == -EAGAIN && depth / 2 >= DEPTH_MIN)
		depth /= 2;
	if (!rc)
		nvl_store(aio->depth, depth);
	return rc;
}

void nvl_aio_close(struct nvl_aio *aio)
{
	nvl_assert_may_block();
	if (aio->depth)
		io_destroy(aio->context);
}

unsigned nvl_aio_reap(struct nvl_aio *aio, struct io_event *events, unsigned room)
{
	struct completion_ring *ring = (struct completion_ring *)aio->context;
	unsigned head = ring->head, tail = nvl_load(ring->tail), count = 0;

	if (unlikely(ring->magic != RING_MAGIC || ring->incompatible)) {
		int rc = io_getevents(aio->context, 0, room, events, &(struct timespec){ 0 });

		return rc > 0 ? (unsigned)rc : 0;
	}
	for (; count < room && head != tail; head = head + 1 == ring->size ? 0 : head + 1)
		events[count++] = ring->events[head];
	if (count)
		nvl_store(ring->head, head);
	return count;
}
