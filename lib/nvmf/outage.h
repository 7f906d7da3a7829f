/* What hosts are told when a disk cannot reach its data.
 *
 * An ANA group is inaccessible while none of its namespaces is available, so that hosts use another path. An
 * unavailable namespace whose group also has available ones is shown in a spare group, which is inaccessible.
 *
 * Without ANA, a command for a disk that is gone is held for a moment and then fails with a path error. Linux
 * sends it again at once, and under its default policy on the same path. If the subsystem has nothing else to
 * serve, such a host is disconnected and kept away, since only that makes it take another path. */
#pragma once

#include "nvmf/qpair.h"

/* These two act on the namespaces on a disk and on all disks above it. Any thread that may block can call
 * them. */

/* Marks the disk as unavailable, or as back. Returns whether hosts now see it in an inaccessible ANA group.
 */
bool nvl_nvmf_mark_unavailable(struct nvl_bdev *disk, bool is_unavailable);

/* Closes the hosts' connections, so that all their writes are orphans. Returns false if that takes longer
 * than `patience`. */
bool nvl_nvmf_drop_hosts(struct nvl_bdev *disk, uint64_t patience);

/* For a held command, on its reactor. The first returns UINT64_MAX unless the command's disk is gone. */
uint64_t nvl_outage_hold_ends(const struct nvl_req *req);
void nvl_outage_fail(struct nvl_req *req);

/* The rest need the nvmf lock. A namespace is counted in its group for as long as hosts see it. */
void nvl_ana_join_group(struct nvl_ns *ns);
void nvl_ana_leave_group(struct nvl_ns *ns);
/* Counts it anew, after its disk has become unavailable or has come back. */
void nvl_ana_recount(struct nvl_ns *ns);

bool nvl_outage_keeps_hosts_away(const struct nvl_subsystem *subsystem, uint64_t now);

static inline bool nvl_ana_group_is_unavailable(const struct nvl_subsystem *subsystem, uint32_t group)
{
	const struct nvl_ana_census *census = &subsystem->census[group - 1];

	return census->members ? census->unavailable == census->members : group == subsystem->spare_group;
}

/* The group in which hosts see a namespace. */
static inline uint32_t nvl_ana_group_of(const struct nvl_ns *ns)
{
	const struct nvl_subsystem *subsystem = ns->subsystem;
	bool is_displaced = ns->is_unavailable && subsystem->spare_group &&
			    !nvl_ana_group_is_unavailable(subsystem, ns->opts.anagrpid);

	return is_displaced ? subsystem->spare_group : ns->opts.anagrpid;
}
