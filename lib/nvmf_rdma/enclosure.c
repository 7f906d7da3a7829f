/* Keeps an iWARP host away from the buffers of other hosts.
 *
 * On iWARP the data of an RDMA read arrives as a remote write. Its buffer must allow that, the host learns
 * the key, and the key works for every connection in the protection domain. So each connection has a domain
 * of its own, in which the I/O buffers are registered for local use only. Reads land in a few buffers that
 * serve no other connection, and their data is copied from there. */
#include "nvmf_rdma/conn.h"

#include <stdlib.h>
#include <sys/mman.h>

#define LANDINGS 8U
#define LANDING_SIZE (32 * KIB)
#define ADMIN_LANDING_SIZE (4 * KIB)

/* The host can write only to `memory`. Reads complete in order, so they use its buffers in turn. */
struct nvl_rdma_enclosure {
	struct nvl_rdma_keys keys;
	uint8_t *memory;
	struct ibv_mr *mr;
	uint32_t landing_size;
	unsigned reads_begun, reads_ended;
	struct {
		void *destination;
		uint32_t len;
	} reads[LANDINGS];
};

static size_t memory_size(const struct nvl_rdma_enclosure *enclosure)
{
	return (size_t)LANDINGS * enclosure->landing_size;
}

int nvl_rdma_enclose(struct nvl_rdma_conn *conn, struct nvl_error *err)
{
	struct nvl_rdma_enclosure *enclosure = calloc(1, sizeof(*enclosure));

	if (!enclosure)
		return nvl_fail_no_memory(err);
	conn->enclosure = enclosure;
	conn->keys = &enclosure->keys;
	conn->reads_max = NVL_MIN(conn->reads_max, LANDINGS);
	enclosure->landing_size = conn->qid ? LANDING_SIZE : ADMIN_LANDING_SIZE;
	enclosure->memory = mmap(NULL, memory_size(enclosure), PROT_READ | PROT_WRITE,
				 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (enclosure->memory == MAP_FAILED)
		return nvl_fail_no_memory(err);

	int rc = nvl_rdma_domain_get_private(conn->id->verbs, &enclosure->keys.domain, err);

	if (rc)
		return rc;
	enclosure->mr = ibv_reg_mr(enclosure->keys.domain->pd, enclosure->memory, memory_size(enclosure),
				   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	return enclosure->mr
		       ? 0
		       : nvl_rdma_fail(err, errno, "register I/O buffers", enclosure->keys.domain->name);
}

void nvl_rdma_free_enclosure(struct nvl_rdma_enclosure *enclosure)
{
	if (!enclosure)
		return;
	if (enclosure->mr)
		ibv_dereg_mr(enclosure->mr);
	if (enclosure->memory != MAP_FAILED)
		munmap(enclosure->memory, memory_size(enclosure));
	if (enclosure->keys.domain)
		nvl_rdma_domain_put(enclosure->keys.domain);
	nvl_rdma_keys_free(&enclosure->keys);
	free(enclosure);
}

struct ibv_sge nvl_rdma_begin_landing(struct nvl_rdma_enclosure *enclosure, void *destination, uint32_t len)
{
	nvl_assert(enclosure->reads_begun - enclosure->reads_ended < LANDINGS);

	size_t index = enclosure->reads_begun++ % LANDINGS;

	enclosure->reads[index].destination = destination;
	enclosure->reads[index].len = NVL_MIN(len, enclosure->landing_size);
	return (struct ibv_sge){ (uintptr_t)enclosure->memory + index * enclosure->landing_size,
				 enclosure->reads[index].len, enclosure->mr->lkey };
}

void nvl_rdma_end_landing(struct nvl_rdma_enclosure *enclosure)
{
	size_t index = enclosure->reads_ended++ % LANDINGS;

	memcpy(enclosure->reads[index].destination, enclosure->memory + index * enclosure->landing_size,
	       enclosure->reads[index].len);
}
