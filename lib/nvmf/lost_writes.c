#include "nvmf/lost_writes.h"

#include "nvmf/ctrlr.h"

#include <stdlib.h>

static void note_host(const char *hostnqn, void *arg)
{
	struct nvl_ns *ns = arg;

	if (nvl_hosts_find(&ns->untold, hostnqn) || ns->untold_count == NVL_HOSTS_MAX)
		return;

	const struct nvl_host *host = nvl_hosts_add(&ns->untold, hostnqn);

	if (host)
		nvl_count(ns->untold_count, 1);
}

void nvl_ns_note_lost_writes(struct nvl_ns *ns)
{
	nvl_stats_visit_writers(ns->subsystem, note_host, ns);
}

/* A host does not act on a failed shutdown, so it is told again by its next Flush. */
static NVL_COLD uint16_t tell_host(struct nvl_req *req, uint16_t status)
{
	struct nvl_ctrlr *ctrlr = req->qp->ctrlr;
	struct nvl_ns *ns = req->ns;

	nvl_ctrlr_lock(ctrlr);

	struct nvl_host *host = nvl_hosts_find(&ns->untold, ctrlr->hostnqn);

	if (host)
		status = NVL_BDEV_WRITES_LOST;
	if (host && !req->is_internal && !nvl_load(req->is_orphan)) {
		nvl_hosts_remove(&ns->untold, host);
		nvl_count(ns->untold_count, -1);
		free(host);
	}
	nvl_ctrlr_unlock(ctrlr);
	return status;
}

/* After any other failure the host sends the Flush again, and hears of the loss then. */
uint16_t nvl_req_flush_status(struct nvl_req *req, uint16_t status)
{
	if (likely(!nvl_load(req->ns->untold_count)) || (status && status != NVL_BDEV_WRITES_LOST))
		return status;
	return tell_host(req, status);
}
