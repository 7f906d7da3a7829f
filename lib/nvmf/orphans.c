/* A host takes a command as failed once its connection has closed, and sends it again on a new one. If the
 * disk still has the old write, that could land after newer data. So until it ends, writes to its blocks
 * wait. */
#include "nvmf/command.h"

static bool has_ranges(const struct nvl_req *req)
{
	return req->cmd.opcode == NVL_OPC_DSM || req->cmd.opcode == NVL_OPC_COPY;
}

/* Dataset Management and Copy count as touching every block. */
static bool overlap(const struct nvl_req *a, const struct nvl_req *b)
{
	if (a->ns_serial != b->ns_serial)
		return false;
	if (has_ranges(a) || has_ranges(b))
		return true;
	return a->cmd.rw.slba <= b->cmd.rw.slba + b->cmd.rw.nlb &&
	       b->cmd.rw.slba <= a->cmd.rw.slba + a->cmd.rw.nlb;
}

static bool changes_blocks(const struct nvl_req *req)
{
	return req->qp->io_commands[req->cmd.opcode].flags & NVL_CMD_CHANGES_BLOCKS;
}

/* Every I/O command is marked, so that a rate limit drops it. Only those that change blocks are listed. */
void nvl_req_orphan(struct nvl_req *req)
{
	struct nvl_subsystem *subsystem = req->qp->subsystem;

	if (!req->qp->io_commands || req->cmd.opcode == NVL_OPC_FABRICS)
		return;
	nvl_store(req->is_orphan, true);
	if (!changes_blocks(req))
		return;
	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_list_append(&subsystem->orphans, &req->link);
	nvl_count(subsystem->orphan_count, 1);
	pthread_mutex_unlock(&subsystem->nvmf->lock);
}

void nvl_req_forget_orphan(struct nvl_req *req)
{
	struct nvl_subsystem *subsystem = req->qp->subsystem;

	req->is_orphan = false;
	if (!changes_blocks(req))
		return;
	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_list_remove(&req->link);
	nvl_count(subsystem->orphan_count, -1);
	pthread_mutex_unlock(&subsystem->nvmf->lock);
}

bool nvl_req_overlaps_orphan(struct nvl_req *req)
{
	struct nvl_subsystem *subsystem = req->qp->subsystem;
	bool found = false;

	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_list_for_each(orphan, &subsystem->orphans, struct nvl_req, link) {
		found = overlap(req, orphan);
		if (found)
			break;
	}
	pthread_mutex_unlock(&subsystem->nvmf->lock);
	return found;
}
