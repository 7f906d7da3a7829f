/* Requests that cannot go on yet, because they wait for buffer space, for a retry or for their controller. */
#include "nvmf/ctrlr.h"

#define RETRY_PERIOD (1 * MSEC)
/* A late disk can take hours, and the commands that wait for it should cost almost nothing. */
#define LATE_DISK_RETRY_PERIOD (100 * MSEC)

/* Each pair of host and namespace has an account, so neither a greedy host nor a slow disk takes all. */
static uint8_t account_of(const struct nvl_req *req)
{
	return (uint8_t)(req->qp->host_hash + req->ns_serial * 157U);
}

/* A queue that holds nothing always gets one transfer: that is its guarantee of progress. */
static bool try_charge(struct nvl_req *req)
{
	struct nvl_qpair *qp = req->qp;
	uint32_t size = 1U << (nvl_buf_class(req->len) + NVL_BUF_MIN_SHIFT);

	if (qp->charged_reqs && !nvl_pool_can_charge(nvl_qpair_pool(qp), req->account, size))
		return false;
	nvl_pool_charge(nvl_qpair_pool(qp), req->account, size);
	req->charge = size;
	qp->charged_reqs++;
	return true;
}

bool nvl_req_charge(struct nvl_req *req)
{
	struct nvl_qpair *qp = req->qp;
	const struct nvl_req *first = nvl_list_first(&qp->starved, struct nvl_req, link);

	req->account = account_of(req);

	bool would_overtake = first && first->account == req->account;
	bool is_charged = likely(!would_overtake) ? try_charge(req) : false;

	if (likely(is_charged))
		return true;
	req->state = NVL_REQ_STARVED;
	nvl_list_append(&qp->starved, &req->link);
	nvl_list_append_once(&qp->group->starved, &qp->starved_link);
	nvl_count(qp->group->parked_ever, 1);
	return false;
}

void nvl_req_refund(struct nvl_req *req)
{
	struct nvl_poll_group *group = req->qp->group;

	nvl_pool_refund(&group->reactor->pool, req->account, req->charge);
	req->charge = 0;
	req->qp->charged_reqs--;
	if (unlikely(!nvl_list_empty(&group->starved)))
		nvl_defer(group->reactor, &group->feed);
}

/* Serves the oldest request whose account has room. Only the first of each run of one account is tried. */
static bool feed_one(struct nvl_qpair *qp)
{
	int refused = -1;

	nvl_list_for_each(req, &qp->starved, struct nvl_req, link) {
		bool is_charged = req->account != refused ? try_charge(req) : false;

		if (is_charged) {
			nvl_list_remove(&req->link);
			nvl_req_advance(req);
			return true;
		}
		refused = req->account;
	}
	return false;
}

/* Each queue gets one grant in turn. The queues that got none come first the next time. */
void nvl_poll_group_feed(struct nvl_task *task)
{
	struct nvl_poll_group *group = nvl_container_of(task, struct nvl_poll_group, feed);
	struct nvl_list hopeful;

	nvl_list_take_all(&hopeful, &group->starved);
	nvl_list_drain(qp, &hopeful, struct nvl_qpair, starved_link) {
		bool fed = feed_one(qp);

		if (!nvl_list_empty(&qp->starved))
			nvl_list_append_once(fed ? &hopeful : &group->starved, &qp->starved_link);
	}
}

void nvl_req_delay(struct nvl_req *req)
{
	struct nvl_qpair *qp = req->qp;

	/* The data may lie in a receive buffer, which could not follow the queue pair to another reactor. */
	bool needs_copy = req->buf && req->len && req->state != NVL_REQ_DELAYED;
	bool has_data = needs_copy ? nvl_req_own_buffer(req) : true;

	if (!has_data) {
		nvl_req_complete(req, NVL_SC_INTERNAL);
		return;
	}
	nvl_req_keep_origin(req);
	req->state = NVL_REQ_DELAYED;
	nvl_list_append(&qp->delayed, &req->link);
	nvl_qpair_resume_waiting(qp);
}

void nvl_qpair_retry(struct nvl_timer *timer)
{
	struct nvl_qpair *qp = nvl_container_of(timer, struct nvl_qpair, retry);
	struct nvl_list due;

	nvl_list_take_all(&due, &qp->delayed);
	nvl_list_drain(req, &due, struct nvl_req, link)
		nvl_req_advance(req);
}

static uint64_t retry_period(const struct nvl_qpair *qp)
{
	const struct nvl_subsystem *subsystem = qp->subsystem;

	return subsystem && nvl_load(subsystem->waiting_count)
		       ? LATE_DISK_RETRY_PERIOD
		       : RETRY_PERIOD;
}

void nvl_qpair_resume_waiting(struct nvl_qpair *qp)
{
	struct nvl_poll_group *group = qp->group;

	if (!nvl_list_empty(&qp->delayed) && !nvl_timer_armed(&qp->retry))
		nvl_after(group->reactor, &qp->retry, retry_period(qp));
	if (!nvl_list_empty(&qp->starved)) {
		nvl_list_append_once(&group->starved, &qp->starved_link);
		nvl_defer(group->reactor, &group->feed);
	}
}

void nvl_req_hold(struct nvl_req *req)
{
	req->state = NVL_REQ_HELD;
	req->qp->slots_held++;
}
