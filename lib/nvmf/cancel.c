/* The one way to cancel a request. Abort uses it, and so does a queue pair that closes, whether its host has
 * left or its controller is being reset. So do the removal of a namespace and a Preempt and Abort, which
 * would otherwise wait for a whole backlog.
 *
 * A running request can be cancelled while it waits for a rate limit or a range lock. Only the reactor that
 * began it can tell. If the queue pair has moved since then, its new reactor asks the old one by message.
 * Until the answer is back the request is not completed, so that its slot is not reused, and the queue pair
 * does not move again. */
#include "nvmf/command.h"

#include "nvmf/ctrlr.h"

/* Runs on the reactor that began the request. */
static bool cancel_running(struct nvl_req *req)
{
	nvl_assert_on_reactor(req->reactor);
	if (req->is_forwarded)
		return false;
	/* An aborted command must have had no effect, and one that has taken a step may have. A command whose
	 * queue has closed gets no status, so it can be stopped halfway. */
	if (req->step && !nvl_load(req->is_orphan))
		return false;
	if (req->cmd.flags & NVL_SQE_FUSED)
		return nvl_fused_cancel(req);

	bool waited_for_lock = nvl_range_cancel(&req->range);

	if (!waited_for_lock)
		return nvl_bdev_cancel(&req->io);
	nvl_req_finish(req, NVL_BDEV_CANCELLED);
	return true;
}

void nvl_req_withdraw_whole(struct nvl_req *req)
{
	struct nvl_req *compare = req->cmd.flags & NVL_SQE_FUSED ? req->partner : NULL;

	/* A write that has begun without delay has kept no origin. It went to its disk as it arrived. */
	if (!req->has_own_origin && nvl_range_is_active(&req->range)) {
		req->origin =
			(struct nvl_write_origin){ req->qp->ctrlr, req->io.started_at, req->io.started_at };
		req->has_own_origin = req->range.start < NVL_RANGE_DISK_END;
	}
	if (compare) {
		compare->range.number = 0; /* so that it stays before its Write */
		nvl_req_withdraw(compare);
	}
	nvl_req_withdraw(req);
}

static void take_back_io(struct nvl_bdev_io *io)
{
	nvl_req_withdraw_whole(nvl_req_of_io(io));
}

/* Runs on the reactor that began the request. Only a Copy can go on from the step that it has reached. */
static void withdraw_running(struct nvl_req *req)
{
	nvl_assert_on_reactor(req->reactor);
	if (req->is_forwarded || (req->step && req->cmd.opcode != NVL_OPC_COPY))
		return;

	bool waited_for_lock = nvl_range_cancel(&req->range);

	if (waited_for_lock) {
		nvl_req_withdraw_whole(req);
		return;
	}
	if (!req->io.cancel)
		return;

	void (*done)(struct nvl_bdev_io * io) = req->io.done;

	req->io.done = take_back_io;

	bool is_cancelled = nvl_bdev_cancel(&req->io);

	if (!is_cancelled)
		req->io.done = done;
}

void nvl_req_complete_forwarded(struct nvl_req *req)
{
	req->remote_cancel.holds_completion = req->remote_cancel.is_pending;
	if (req->remote_cancel.holds_completion)
		return;
	req->is_forwarded = false;
	if (req->io.status == NVL_REQ_WITHDRAWN)
		nvl_req_park_withdrawn(req);
	else
		nvl_req_complete(req, req->io.status);
}

static void take_answer(struct nvl_msg *msg)
{
	struct nvl_req *req = nvl_container_of(msg, struct nvl_req, remote_cancel.msg);
	struct nvl_qpair *qp = req->qp;
	uint16_t cid = req->cmd.cid;
	bool succeeded = req->remote_cancel.succeeded, is_revoked = req->revocation;

	req->remote_cancel.is_pending = false;
	qp->remote_cancels--;
	if (req->remote_cancel.holds_completion)
		nvl_req_complete_forwarded(req);
	else if (req->remote_cancel.must_repeat)
		nvl_req_cancel(req, NVL_SC_QUEUE_DELETED);
	/* Closing has answered the queue's Aborts already, and its ID may belong to a new queue. A
	 * revoked command keeps its own status, so an Abort that has yet to be served must not claim it. */
	if (!qp->closed && !is_revoked)
		nvl_ctrlr_report_abort(qp, cid, succeeded);
}

static void cancel_for_other_reactor(struct nvl_msg *msg)
{
	struct nvl_req *req = nvl_container_of(msg, struct nvl_req, remote_cancel.msg);

	req->remote_cancel.succeeded = false;
	if (req->remote_cancel.only_withdraws)
		withdraw_running(req);
	else
		req->remote_cancel.succeeded = cancel_running(req);
	nvl_post(nvl_load(req->qp->owner), msg, take_answer);
}

static void ask_other_reactor(struct nvl_req *req, bool only_withdraws)
{
	if (req->remote_cancel.is_pending)
		return;
	req->remote_cancel.is_pending = true;
	req->remote_cancel.only_withdraws = only_withdraws;
	req->qp->remote_cancels++;
	nvl_post(req->reactor, &req->remote_cancel.msg, cancel_for_other_reactor);
}

void nvl_req_try_to_withdraw(struct nvl_req *req)
{
	if (req->cmd.opcode == NVL_OPC_FABRICS) {
		nvl_auth_withdraw(req->qp);
	} else if (req->reactor == req->qp->group->reactor) {
		withdraw_running(req);
	} else {
		req->remote_cancel.must_repeat &= req->remote_cancel.is_pending;
		ask_other_reactor(req, true);
	}
}

static enum nvl_cancel_result cancel_where_it_runs(struct nvl_req *req)
{
	struct nvl_qpair *qp = req->qp;

	if (!qp->io_commands || req->cmd.opcode == NVL_OPC_FABRICS)
		return NVL_CANCEL_TOO_LATE;
	if (req->reactor == qp->group->reactor) {
		bool succeeded = cancel_running(req);

		return succeeded ? NVL_CANCEL_DONE : NVL_CANCEL_TOO_LATE;
	}
	/* A message that an Abort sent may have been judged before the request became an orphan. */
	req->remote_cancel.must_repeat = req->remote_cancel.is_pending && qp->closing;
	ask_other_reactor(req, false);
	return NVL_CANCEL_PENDING;
}

enum nvl_cancel_result nvl_req_cancel(struct nvl_req *req, uint16_t status)
{
	nvl_assert_on_reactor(req->qp->group->reactor);
	if (req->state == NVL_REQ_RUNNING)
		return cancel_where_it_runs(req);
	if (req->state == NVL_REQ_HELD)
		req->qp->slots_held--;
	else if (req->state != NVL_REQ_STARVED && req->state != NVL_REQ_DELAYED &&
		 req->state != NVL_REQ_PARKED)
		return NVL_CANCEL_TOO_LATE;
	if (req->step && !req->qp->closing) /* a Copy that has been withdrawn halfway */
		return NVL_CANCEL_TOO_LATE;
	nvl_list_remove(&req->link);
	nvl_req_complete(req, status);
	return NVL_CANCEL_DONE;
}

/* Returns the status of a running request that has lost its right to run, or 0. */
static uint16_t find_revocation(const struct nvl_req *req)
{
	const struct nvl_qpair *qp = req->qp;
	uint16_t flags = qp->io_commands[req->cmd.opcode].flags;
	const struct nvl_ns *ns = nvl_ctrlr_find_ns(qp->ctrlr, req->cmd.nsid);

	if (!req->ns_serial || !(flags & (NVL_CMD_CHANGES_BLOCKS | NVL_CMD_READS)))
		return NVL_SC_SUCCESS;
	if (!ns || ns->serial != req->ns_serial)
		return NVL_SC_INVALID_NS | NVL_SC_DNR;

	const struct nvl_reservation *reservation = nvl_load(ns->reservation);
	bool is_preempted = reservation && nvl_reservation_check(reservation, &qp->ctrlr->hostid, true,
								 req->received_at) == NVL_SC_PREEMPTED;

	return is_preempted ? NVL_SC_PREEMPTED : NVL_SC_SUCCESS;
}

void nvl_qpair_cancel_revoked(struct nvl_qpair *qp)
{
	for (uint32_t i = 0; qp->io_commands && i < qp->slots_made; i++) {
		struct nvl_req *req = nvl_qpair_slot(qp, i);

		if (req->state != NVL_REQ_RUNNING || req->remote_cancel.is_pending)
			continue;
		req->revocation = find_revocation(req);
		if (req->revocation)
			nvl_req_cancel(req, req->revocation);
	}
}
