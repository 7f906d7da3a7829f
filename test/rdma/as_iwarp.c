/* Preloaded into the target, this makes every device pass for iWARP, and holds the target to iWARP's rule
 * that the buffer of an RDMA read allows remote writes. It lists each region that allows them in the file
 * that NVL_OPEN_REGIONS names, as an address and a key. */
#include <dlfcn.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define REAL(name, version) ((typeof(name) *)dlvsym(RTLD_NEXT, #name, version))
#define EXPORTED __attribute__((visibility("default")))
#define REGIONS_MAX 4096U

static uint32_t open_keys[REGIONS_MAX];
static unsigned open_count;
static int (*real_post_send)(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **refused);

static bool is_open(uint32_t key)
{
	for (unsigned i = 0; i < REGIONS_MAX; i++)
		if (open_keys[i] == key)
			return true;
	return false;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **refused)
{
	for (const struct ibv_send_wr *work = first; work; work = work->next)
		if (work->opcode == IBV_WR_RDMA_READ && !is_open(work->sg_list->lkey))
			errx(1, "the buffer of an RDMA read allows no remote writes");
	return real_post_send(qp, first, refused);
}

EXPORTED struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	context->device->transport_type = IBV_TRANSPORT_IWARP;
	if (context->ops.post_send != post_send) {
		real_post_send = context->ops.post_send;
		context->ops.post_send = post_send;
	}
	return REAL(ibv_alloc_pd, "IBVERBS_1.1")(context);
}

EXPORTED struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
					 unsigned access)
{
	struct ibv_mr *mr = REAL(ibv_reg_mr_iova2, "IBVERBS_1.8")(pd, addr, length, iova, access);

	if (!mr || !(access & IBV_ACCESS_REMOTE_WRITE))
		return mr;

	const char *path = getenv("NVL_OPEN_REGIONS");
	FILE *list = path ? fopen(path, "ab") : NULL;
	uint64_t entry[] = { iova, mr->rkey };

	if (!list || fwrite(entry, sizeof(entry), 1, list) != 1 || fclose(list))
		err(1, "cannot add to NVL_OPEN_REGIONS");
	open_keys[__atomic_fetch_add(&open_count, 1, __ATOMIC_RELAXED) % REGIONS_MAX] = mr->lkey;
	return mr;
}

EXPORTED struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, (unsigned)access);
}
