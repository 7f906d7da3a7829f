/* Commands that a disk still has after their queue has closed.
 *
 * A host takes such a command as failed, and sends it again on a new connection at once. If it is a write,
 * it could land after newer data. So until it ends, it holds back the writes to its blocks.
 *
 * Orphans also keep their queue pair and their buffers. A host that reconnects to a stuck disk again and
 * again would use up all memory, so a namespace with too many orphans takes no new command for a while. */
#include "nvmf/command.h"

#include "nvmf/ctrlr.h"
#include "util/log.h"

#define ORPHANS_MAX 4096U

/* The request's own pointer may be out of date, if it ran on another reactor and has ended there. */
static struct nvl_ns *namespace_of(const struct nvl_req *req)
{
	struct nvl_ns *ns = nvl_ns_find(req->qp->subsystem, req->cmd.nsid);

	return ns && ns->serial == req->ns_serial ? ns : NULL;
}

/* Every I/O command is marked, so that a rate limit drops it. */
void nvl_req_orphan(struct nvl_req *req)
{
	const struct nvl_qpair *qp = req->qp;

	if (!qp->io_commands || req->cmd.opcode == NVL_OPC_FABRICS)
		return;
	nvl_store(req->is_orphan, true);

	const struct nvl_ns *ns = namespace_of(req);

	if (ns && qp->io_commands[req->cmd.opcode].flags & NVL_CMD_CHANGES_BLOCKS)
		nvl_range_settle(ns->bdev->ranges, req->reactor, qp->group->reactor);
}

static void update_congestion(struct nvl_ns *ns)
{
	struct nvl_subsystem *subsystem = ns->subsystem;

	pthread_mutex_lock(&subsystem->nvmf->lock);

	bool is_congested = nvl_load(ns->orphan_count) >= (ns->is_congested ? ORPHANS_MAX / 2 : ORPHANS_MAX);
	bool changes = is_congested != ns->is_congested && nvl_ns_find(subsystem, ns->opts.nsid) == ns;

	if (changes) {
		ns->is_congested = is_congested;
		nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
			nvl_ctrlr_update_view(ctrlr, ns);
	}
	pthread_mutex_unlock(&subsystem->nvmf->lock);
	if (changes && is_congested)
		nvl_warn_limited("bdev '%s' still has %u commands of closed queues; new commands wait until "
				 "half of those have ended",
				 ns->bdev->opts.name, ORPHANS_MAX);
}

void nvl_req_count_orphan(struct nvl_req *req)
{
	struct nvl_ns *ns = req->is_orphan ? namespace_of(req) : NULL;

	if (!ns)
		return;
	req->is_counted_orphan = true;

	unsigned count = nvl_atomic_add(ns->orphan_count, 1);

	if (count == ORPHANS_MAX)
		update_congestion(ns);
}

void nvl_req_forget_orphan(struct nvl_req *req)
{
	struct nvl_ns *ns = req->is_counted_orphan ? namespace_of(req) : NULL;

	req->is_orphan = req->is_counted_orphan = false;
	if (!ns)
		return;

	unsigned count = nvl_atomic_add(ns->orphan_count, -1);

	if (count == ORPHANS_MAX / 2 - 1)
		update_congestion(ns);
}
