/* Keeping writes apart, across reactors, at almost no cost while nobody asks for that.
 *
 * Each reactor lists its running writes. A command that must be alone locks its blocks, so that later writes
 * to them queue behind it, and then tours the reactors, waiting on each for the writes that had begun. */
#pragma once

#include "nvmf/qpair.h"

/* A range beyond every disk, for changes to a reservation. */
#define NVL_CLAIM_RESERVATION (UINT64_MAX - 1)

enum nvl_tour {
	NVL_TOUR_OVERLAPPING, /* waits for the writes to its blocks */
	NVL_TOUR_ALL,	      /* for every write to its namespace */
	NVL_TOUR_NONE,	      /* only until each reactor has been between two turns */
};

/* These call `next` on the request's reactor when it may go on. Claiming makes it a running one, and
 * nvl_req_finish ends the claim. Only a locked request may tour. A locked request keeps its namespace alive,
 * as one on a disk does. */
void nvl_claim_lock(struct nvl_req *req, uint64_t start, uint64_t len, void (*next)(struct nvl_req *req));
void nvl_claim_tour(struct nvl_req *req, enum nvl_tour tour, void (*next)(struct nvl_req *req));

/* For the two below. */
bool nvl_claim_meets_lock(struct nvl_ns *ns, uint64_t start, uint64_t len);
void nvl_claim_unlock(struct nvl_req *req);
void nvl_resume_tours(struct nvl_task *task);

static inline void nvl_claim_list(struct nvl_req *req, uint64_t start, uint64_t len)
{
	struct nvl_poll_group *group = req->qp->group;

	req->state = NVL_REQ_RUNNING;
	req->claim.start = start;
	req->claim.end = start + len;
	req->claim.group = group;
	req->claim.number = ++group->writes_begun;
	nvl_list_append(&group->writes, &req->claim.link);
}

/* For an ordinary write, which locks its blocks only if another command has. */
static inline void nvl_claim_blocks(struct nvl_req *req, uint64_t start, uint64_t len,
				    void (*next)(struct nvl_req *req))
{
	if (unlikely(nvl_load(req->ns->lock_count)) && nvl_claim_meets_lock(req->ns, start, len)) {
		nvl_claim_lock(req, start, len, next);
		return;
	}
	nvl_claim_list(req, start, len);
	next(req);
}

static inline void nvl_claim_end(struct nvl_req *req)
{
	struct nvl_poll_group *group = req->claim.group;

	nvl_list_remove(&req->claim.link);
	if (unlikely(!nvl_list_empty(&group->tours)))
		nvl_defer(group->reactor, &group->resume_tours);
	if (unlikely(req->claim.is_locked))
		nvl_claim_unlock(req);
}
