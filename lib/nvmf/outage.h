/* What hosts are told when this daemon loses touch with a disk that others serve too. */
#pragma once

#include "nvmf/nvmf.h"

/* These two are for the lowest disk of a stack, on any thread that may block. */

/* While a disk is cut off its ANA group is inaccessible, unless another of its namespaces works. Returns
 * whether the group now is. */
bool nvl_nvmf_cut_off(struct nvl_nvmf *nvmf, struct nvl_bdev *disk, bool is_cut_off);

/* Closes its hosts' connections, so that all their writes are orphans. False if that takes over `patience`.
 */
bool nvl_nvmf_drop_hosts(struct nvl_nvmf *nvmf, struct nvl_bdev *disk, uint64_t patience);

/* These two with the lock. Review the groups whenever their namespaces have changed. */
void nvl_ana_review(struct nvl_subsystem *subsystem);

static inline bool nvl_ana_group_is_cut_off(const struct nvl_subsystem *subsystem, uint32_t group)
{
	return subsystem->cut_off_groups[(group - 1) / 64] >> (group - 1) % 64 & 1;
}
