/* The Abort command. It asks the reactor that has the queue, and reports what that one did.
 *
 * Only a command that is still waiting is aborted; see cancel.c. One that a back end has, or whose data has
 * been asked for, runs to its end. */
#include "nvmf/command.h"

#include "nvmf/ctrlr.h"

#define RESULT_NOT_ABORTED 1U

void nvl_run_abort(struct nvl_req *req)
{
	struct nvl_ctrlr *ctrlr = req->qp->ctrlr;
	struct nvl_abort wanted = { req, (uint16_t)req->cmd.cdw10, (uint16_t)(req->cmd.cdw10 >> 16), false,
				    false };
	struct nvl_abort *record = NULL;

	nvl_ctrlr_lock(ctrlr);
	for (unsigned i = 0; i < NVL_ABORTS_MAX; i++)
		if (!ctrlr->aborts[i].req)
			record = &ctrlr->aborts[i];

	struct nvl_qpair *queue = nvl_ctrlr_find_queue(ctrlr, wanted.sqid);

	if (record && queue) {
		*record = wanted;
		nvl_qpair_signal(queue, NVL_SIGNAL_ABORT);
	}
	nvl_ctrlr_unlock(ctrlr);
	req->cqe.result = RESULT_NOT_ABORTED;
	if (record && queue)
		nvl_req_hold(req);
	else
		nvl_req_complete(req, record ? NVL_SC_SUCCESS : NVL_SC_ABORT_LIMIT);
}

void nvl_ctrlr_answer_aborts(struct nvl_ctrlr *ctrlr, uint16_t sqid)
{
	nvl_assert_locked(&ctrlr->subsystem->nvmf->lock);
	for (struct nvl_abort *record = ctrlr->aborts; record < ctrlr->aborts + NVL_ABORTS_MAX; record++) {
		if (record->req && record->sqid == sqid) {
			record->answered = true;
			nvl_qpair_signal(ctrlr->admin, NVL_SIGNAL_ABORT);
		}
	}
}

void nvl_ctrlr_report_abort(struct nvl_qpair *qp, uint16_t cid, bool aborted)
{
	struct nvl_ctrlr *ctrlr = qp->ctrlr;

	nvl_ctrlr_lock(ctrlr);
	for (struct nvl_abort *record = ctrlr->aborts; record < ctrlr->aborts + NVL_ABORTS_MAX; record++) {
		if (!record->req || record->answered || record->sqid != qp->qid || record->cid != cid)
			continue;
		record->answered = true;
		record->aborted = aborted;
		aborted = false; /* of several Aborts for one command, only one has aborted it */
		nvl_qpair_signal(ctrlr->admin, NVL_SIGNAL_ABORT);
	}
	nvl_ctrlr_unlock(ctrlr);
}

static enum nvl_cancel_result abort_command(struct nvl_qpair *qp, uint16_t cid)
{
	enum nvl_cancel_result result = NVL_CANCEL_TOO_LATE;

	for (uint32_t i = 0; result == NVL_CANCEL_TOO_LATE && i < qp->slots_made; i++) {
		struct nvl_req *req = nvl_qpair_slot(qp, i);
		bool is_abort = !qp->qid && req->cmd.opcode == NVL_OPC_ABORT;

		if (req->cmd.cid != cid || is_abort)
			continue;
		req->revocation = NVL_SC_SUCCESS; /* so that its status agrees with this Abort's result */
		result = nvl_req_cancel(req, NVL_SC_ABORT_REQUESTED);
	}
	return result;
}

/* Completing a request takes the lock, so the work is done on a copy of the record. */
static void serve_abort(struct nvl_qpair *qp, struct nvl_abort *record)
{
	struct nvl_ctrlr *ctrlr = qp->ctrlr;

	nvl_ctrlr_lock(ctrlr);

	struct nvl_abort seen = *record;

	if (!qp->qid && seen.answered)
		*record = (struct nvl_abort){ 0 };
	nvl_ctrlr_unlock(ctrlr);
	if (!qp->qid && seen.answered) {
		seen.req->cqe.result = seen.aborted ? 0 : RESULT_NOT_ABORTED;
		nvl_req_cancel(seen.req, NVL_SC_SUCCESS);
	} else if (seen.req && !seen.answered && seen.sqid == qp->qid) {
		enum nvl_cancel_result result = abort_command(qp, seen.cid);

		if (result != NVL_CANCEL_PENDING)
			nvl_ctrlr_report_abort(qp, seen.cid, result == NVL_CANCEL_DONE);
	}
}

void nvl_ctrlr_serve_aborts(struct nvl_qpair *qp)
{
	for (unsigned i = 0; i < NVL_ABORTS_MAX; i++)
		serve_abort(qp, &qp->ctrlr->aborts[i]);
}
