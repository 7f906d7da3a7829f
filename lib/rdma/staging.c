#include "rdma/staging.h"

#include <stdlib.h>
#include <sys/mman.h>

#define STAGES_PER_CHUNK 16U
#define CHUNK_SIZE_MAX ((size_t)512 * KIB)

/* One region, cut into buffers of one size. Its bookkeeping lies outside it, where the target cannot reach.
 */
struct nvl_rdma_chunk {
	struct nvl_rdma_chunk *next;
	void *memory;
	size_t size;
	struct ibv_mr *mr;
	struct nvl_rdma_stage stages[STAGES_PER_CHUNK];
};

static void free_chunk(struct nvl_rdma_chunk *chunk)
{
	if (chunk->mr)
		ibv_dereg_mr(chunk->mr);
	if (chunk->memory != MAP_FAILED)
		munmap(chunk->memory, chunk->size);
	free(chunk);
}

/* The memory comes from the kernel, so it is zeroed and has never held another disk's data. */
static NVL_COLD int grow(struct nvl_rdma_staging *staging, uint8_t size_class, struct nvl_error *err)
{
	size_t stage_size = (size_t)1 << (size_class + NVL_STAGE_SHIFT_MIN);
	struct nvl_rdma_chunk *chunk = calloc(1, sizeof(*chunk));

	if (!chunk)
		return nvl_fail_no_memory(err);
	chunk->size = NVL_MIN(STAGES_PER_CHUNK * stage_size, CHUNK_SIZE_MAX);
	chunk->memory = mmap(NULL, chunk->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (chunk->memory != MAP_FAILED)
		chunk->mr =
			ibv_reg_mr(staging->pd, chunk->memory, chunk->size,
				   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
	if (!chunk->mr) {
		int rc = nvl_rdma_fail(err, errno, "register I/O buffers", staging->device);

		free_chunk(chunk);
		return rc;
	}
	chunk->next = staging->chunks;
	staging->chunks = chunk;
	for (size_t i = 0; i < chunk->size / stage_size; i++) {
		chunk->stages[i] = (struct nvl_rdma_stage){ (uint8_t *)chunk->memory + i * stage_size,
							    chunk->mr->lkey, chunk->mr->rkey, size_class };
		nvl_rdma_stage_give_back(staging, &chunk->stages[i]);
	}
	return 0;
}

struct nvl_rdma_stage *nvl_rdma_stage_take(struct nvl_rdma_staging *staging, uint32_t len,
					   struct nvl_error *err)
{
	uint8_t size_class =
		(uint8_t)(nvl_log2((len - 1) | ((1U << NVL_STAGE_SHIFT_MIN) - 1)) + 1 - NVL_STAGE_SHIFT_MIN);

	nvl_assert(size_class < NVL_COUNT(staging->free));
	if (unlikely(!staging->free[size_class]))
		grow(staging, size_class, err);

	struct nvl_rdma_stage *stage = staging->free[size_class];

	if (likely(stage))
		staging->free[size_class] = stage->next_free;
	return stage;
}

/* The first buffers are registered now, while a failure can still be explained to whoever attaches. */
int nvl_rdma_staging_open(struct nvl_rdma_staging *staging, const struct nvl_rdma_domain *domain,
			  struct nvl_error *err)
{
	nvl_assert_may_block();
	*staging = (struct nvl_rdma_staging){ .pd = ibv_alloc_pd(domain->verbs), .device = domain->name };
	return staging->pd ? grow(staging, 0, err)
			   : nvl_rdma_fail(err, errno, "make a protection domain", domain->name);
}

void nvl_rdma_staging_close(struct nvl_rdma_staging *staging)
{
	nvl_assert_may_block();
	for (struct nvl_rdma_chunk *chunk = staging->chunks, *next; chunk; chunk = next) {
		next = chunk->next;
		free_chunk(chunk);
	}
	if (staging->pd)
		ibv_dealloc_pd(staging->pd);
	*staging = (struct nvl_rdma_staging){ 0 };
}
