/* What hosts are told when a disk cannot reach its data.
 *
 * An ANA group is inaccessible while none of its namespaces is available, so that hosts use another path. */
#pragma once

#include "nvmf/nvmf.h"

/* These two act on the namespaces on a disk and on all disks above it. Any thread that may block can call
 * them. */

/* Marks the disk as unavailable, or as back. Returns whether its ANA group is now inaccessible. */
bool nvl_nvmf_mark_unavailable(struct nvl_bdev *disk, bool is_unavailable);

/* Closes the hosts' connections, so that all their writes are orphans. Returns false if that takes longer
 * than `patience`. */
bool nvl_nvmf_drop_hosts(struct nvl_bdev *disk, uint64_t patience);

/* The rest need the nvmf lock. A namespace is counted in its group for as long as hosts see it. */
void nvl_ana_join_group(struct nvl_ns *ns);
void nvl_ana_leave_group(struct nvl_ns *ns);
/* Counts it anew, after its disk has become unavailable or has come back. */
void nvl_ana_recount(struct nvl_ns *ns);

static inline bool nvl_ana_group_is_unavailable(const struct nvl_subsystem *subsystem, uint32_t group)
{
	const struct nvl_ana_census *census = &subsystem->census[group - 1];

	return census->members && census->unavailable == census->members;
}
