/* Which formats of a namespace can be served as plain blocks. Private to lib/nvme. */
#pragma once

#include "nvme/transport.h"

/* The index of the namespace's present format. */
unsigned nvl_nvme_format_index(const struct nvl_id_ns *id);

/* Fills in the block size and the protection of `ns`, which has its ID. `elbaf` is the extended part of the
 * format, or 0. If the namespace cannot be served, this logs why and returns false. */
bool nvl_nvme_take_format(const struct nvl_nvme_ctrlr *ctrlr, uint32_t max_transfer,
			  const struct nvl_id_ns *id, uint32_t elbaf, struct nvl_nvme_ns *ns);

/* Has the controller add protection information to the blocks that a command writes, or check and strip that
 * of the blocks that it reads. The reference tag is the block's address, as Linux has it. */
static inline void nvl_nvme_protect(const struct nvl_nvme_ns *ns, struct nvl_sqe *sqe)
{
	/* Write Zeroes must ask for no check. */
	sqe->rw.control |= sqe->opcode == NVL_OPC_WRITE_ZEROES ? NVL_RW_PRACT : ns->protection.control;
	sqe->cdw14 = (uint32_t)sqe->rw.slba;
	sqe->cdw3 = ns->protection.has_long_tags ? (uint16_t)(sqe->rw.slba >> 32) : 0;
}
