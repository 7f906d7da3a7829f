/* Carrying out a reservation command. A namespace's changes come one at a time: each is worked out on a copy,
 * saved, and published, and completes once every write that began under the old rules has ended. */
#include "nvmf/command.h"

#include "nvmf/ctrlr.h"
#include "util/clock.h"
#include "util/log.h"

#include <stdlib.h>

#define EXTENDED_REPORT 1U

static const struct nvl_reservation untouched;

/* What a request keeps while it changes a reservation. */
struct nvl_reservation_work {
	struct nvl_reservation_change change;
	struct nvl_reservation *old, *new;
	struct nvl_req *req;
	struct nvl_list job;
	struct nvl_barrier barrier;
	bool saved;
};

static bool is_feature(const struct nvl_req *req)
{
	return !req->qp->qid;
}

uint16_t nvl_check_reservation_command(struct nvl_req *req)
{
	if (req->ns->is_shared)
		return NVL_SC_INVALID_OPCODE;
	if (req->cmd.opcode != NVL_OPC_REPORT) {
		if (nvl_uuid_is_null(&req->qp->ctrlr->hostid)) /* all such hosts would count as one */
			return NVL_SC_SEQUENCE_ERROR;
		return req->len < (req->cmd.opcode == NVL_OPC_RELEASE ? sizeof(uint64_t)
								      : sizeof(struct nvl_reservation_keys))
			       ? NVL_SC_SGL_LENGTH
			       : NVL_SC_SUCCESS;
	}
	if (!(req->cmd.cdw11 & EXTENDED_REPORT))
		return NVL_SC_HOST_ID_FORMAT;
	return req->len < (req->cmd.cdw10 + UINT64_C(1)) * 4 ? NVL_SC_SGL_LENGTH : NVL_SC_SUCCESS;
}

static void end(struct nvl_req *req, uint16_t status)
{
	if (req->reservation_work)
		free(req->reservation_work->new);
	free(req->reservation_work);
	nvl_req_finish(req, status);
}

static void notify(const struct nvl_req *req, const struct nvl_reservation *old,
		   const struct nvl_reservation *new)
{
	const struct nvl_reservation_change *change = &req->reservation_work->change;
	struct nvl_subsystem *subsystem = req->qp->subsystem;

	if (!old || (!change->for_remaining && !change->for_removed))
		return;
	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link) {
		if (nvl_uuid_equal(&ctrlr->hostid, &change->host) ||
		    !nvl_reservation_find(old, &ctrlr->hostid))
			continue;

		enum nvl_reservation_notice kind = nvl_reservation_find(new, &ctrlr->hostid)
							   ? change->for_remaining
							   : change->for_removed;

		if (kind)
			nvl_ctrlr_notify(ctrlr, req->cmd.nsid, kind);
	}
	pthread_mutex_unlock(&subsystem->nvmf->lock);
}

static void fenced(struct nvl_barrier *barrier)
{
	struct nvl_req *req = nvl_container_of(barrier, struct nvl_reservation_work, barrier)->req;

	notify(req, req->reservation_work->old, req->ns->reservation);
	free(req->reservation_work->old);
	end(req, NVL_SC_SUCCESS);
}

static void abort_preempted(struct nvl_subsystem *subsystem, const struct nvl_reservation *state)
{
	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
		if (nvl_reservation_check(state, &ctrlr->hostid, true, state->aborted_at) == NVL_SC_PREEMPTED)
			nvl_ctrlr_retry_waiting(ctrlr);
	pthread_mutex_unlock(&subsystem->nvmf->lock);
}

/* Set Features changes nobody's access, and an admin command must not wait for a disk. So its barrier covers
 * no block, and only ensures that no reactor still reads the old state. */
static void publish(struct nvl_req *req)
{
	struct nvl_reservation_work *work = req->reservation_work;
	uint64_t fenced_bytes = is_feature(req) ? 0 : NVL_RANGE_DISK_END;

	nvl_store(req->ns->reservation, work->new);
	if (work->new->aborted_at == work->change.now)
		abort_preempted(req->qp->subsystem, work->new);
	work->new = NULL;
	nvl_barrier_start(req->ns->bdev->ranges, req->reactor, &work->barrier, 0, fenced_bytes, fenced);
}

static void after_saving(struct nvl_msg *msg)
{
	struct nvl_req *req = nvl_container_of(msg, struct nvl_req, io.msg);

	if (req->reservation_work->saved)
		publish(req);
	else
		end(req, NVL_SC_INTERNAL);
}

void nvl_reservation_save_job(struct nvl_list *job)
{
	struct nvl_reservation_work *work = nvl_container_of(job, struct nvl_reservation_work, job);
	struct nvl_reservation_store *store = work->req->ns->store;
	struct nvl_error err;

	work->saved = !store->save(store, work->new, &err);
	if (!work->saved)
		nvl_warn_limited("a reservation command has failed: %s", err.message);
	nvl_post(work->req->reactor, &work->req->io.msg, after_saving);
}

static void save_and_publish(struct nvl_req *req)
{
	struct nvl_reservation_store *store = req->ns->store;
	struct nvl_workers *workers =
		store->is_default ? &req->qp->transport->nvmf->ptpl_workers : &store->workers;
	bool is_queued = nvl_workers_submit(workers, &req->reservation_work->job);

	if (!is_queued)
		end(req, NVL_SC_INTERNAL);
}

/* A disk in memory needs no file: its reservations last as long as the data that they guard. A stand-in knows
 * its disk's size only from a state file. */
bool nvl_ns_can_persist(const struct nvl_ns *ns)
{
	const struct nvl_bdev *bdev = ns->bdev;

	if (ns->store || *ns->opts.ptpl_file || (nvl_bdev_is_absent(bdev) && bdev->blocks))
		return true;
	while (bdev->driver->passes_flags_down)
		bdev = nvl_bdev_lower(bdev, 0);
	return bdev->driver == &nvl_malloc_driver || bdev->driver == &nvl_null_driver;
}

static uint16_t set_persistence(const struct nvl_req *req, struct nvl_reservation *state)
{
	unsigned wish = req->cmd.opcode == NVL_OPC_REGISTER ? NVL_RESERVATION_PERSISTENCE(req->cmd.cdw10)
							    : NVL_PERSISTENCE_STAYS;

	if (is_feature(req))
		wish = req->cmd.cdw11 & 1 ? NVL_PERSISTENCE_ON : NVL_PERSISTENCE_OFF;
	if (wish == NVL_PERSISTENCE_ON && !nvl_ns_can_persist(req->ns)) {
		nvl_warn_limited("%s: refused host %s: it asks that the reservations of namespace %u "
				 "persist, as Linux's IOC_PR_REGISTER always does; start the daemon with "
				 "--state-file, or "
				 "add the namespace with a ptpl_file",
				 req->qp->name, req->qp->ctrlr->hostnqn, req->cmd.nsid);
		return is_feature(req) ? NVL_SC_NOT_CHANGEABLE : NVL_SC_INVALID_FIELD;
	}
	if (wish >= NVL_PERSISTENCE_OFF)
		state->persists = wish == NVL_PERSISTENCE_ON;
	return wish == NVL_PERSISTENCE_STAYS || wish >= NVL_PERSISTENCE_OFF ? NVL_SC_SUCCESS
									    : NVL_SC_INVALID_FIELD;
}

static void change_alone(struct nvl_range *range)
{
	struct nvl_req *req = nvl_req_of_range(range);
	struct nvl_reservation_work *work = req->reservation_work = calloc(1, sizeof(*work));
	struct nvl_reservation *new = work ? malloc(sizeof(*new)) : NULL;

	if (!new) {
		end(req, NVL_SC_INTERNAL);
		return;
	}
	*work = (struct nvl_reservation_work){
		.change = { .cmd = &req->cmd, .host = req->qp->ctrlr->hostid, .now = nvl_clock_now() },
		.old = nvl_load(req->ns->reservation),
		.new = new,
		.req = req
	};
	*new = work->old ? *work->old : untouched;

	bool persisted = new->persists;
	uint16_t status = set_persistence(req, new);

	if (!status && !is_feature(req)) {
		memcpy(&work->change.keys, req->data, NVL_MIN(req->len, sizeof(work->change.keys)));
		status = nvl_reservation_apply(new, &work->change);
	}
	if (status)
		end(req, status | NVL_SC_DNR);
	else if (req->ns->store && (persisted || new->persists))
		save_and_publish(req);
	else
		publish(req);
}

/* The lock on a byte beyond the disk lets one change run at a time, and holds up no write. */
void nvl_run_reservation_change(struct nvl_req *req)
{
	nvl_req_lock(req, NVL_RANGE_DISK_END, 1, change_alone);
}

static uint16_t newest_cntlid(struct nvl_subsystem *subsystem, const struct nvl_uuid *host)
{
	uint16_t cntlid = NVL_CNTLID_ANY;

	nvl_assert_locked(&subsystem->nvmf->lock);
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
		if (ctrlr->is_admitted && !ctrlr->ended && nvl_uuid_equal(&ctrlr->hostid, host))
			cntlid = ctrlr->cntlid;
	return cntlid;
}

void nvl_run_reservation_report(struct nvl_req *req)
{
	const struct nvl_reservation *known = nvl_load(req->ns->reservation),
				     *state = known ? known : &untouched;
	struct nvl_log_window window = { .data = req->data, .len = (req->cmd.cdw10 + UINT64_C(1)) * 4 };
	struct nvl_reservation_status status = { .gen = state->generation,
						 .rtype = state->type,
						 .regctl = (uint16_t)state->count,
						 .ptpls = state->persists };

	memset(req->data, 0, req->len);
	nvl_log_append(&window, &status, sizeof(status));
	nvl_ctrlr_lock(req->qp->ctrlr);
	for (const struct nvl_registrant *one = state->registrants; one < state->registrants + state->count;
	     one++) {
		struct nvl_registrant_status entry = { .cntlid =
							       newest_cntlid(req->qp->subsystem, &one->host),
						       .rcsts = nvl_reservation_is_held_by(state, &one->host),
						       .rkey = one->key };

		memcpy(entry.hostid, &one->host, sizeof(entry.hostid));
		nvl_log_append(&window, &entry, sizeof(entry));
	}
	nvl_ctrlr_unlock(req->qp->ctrlr);
	nvl_req_complete(req, NVL_SC_SUCCESS);
}
