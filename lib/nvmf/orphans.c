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

void nvl_req_orphan(struct nvl_req *req)
{
	struct nvl_qpair *qp = req->qp;

	if (!qp->io_commands || !(qp->io_commands[req->cmd.opcode].flags & NVL_CMD_CHANGES_BLOCKS))
		return;
	pthread_mutex_lock(&qp->subsystem->nvmf->lock);
	nvl_store(req->is_orphan, true);
	nvl_list_append(&qp->subsystem->orphans, &req->link);
	nvl_count(qp->subsystem->orphan_count, 1);
	pthread_mutex_unlock(&qp->subsystem->nvmf->lock);
}

void nvl_req_forget_orphan(struct nvl_req *req)
{
	struct nvl_subsystem *subsystem = req->qp->subsystem;

	pthread_mutex_lock(&subsystem->nvmf->lock);
	req->is_orphan = false;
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
