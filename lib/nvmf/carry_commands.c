/* Saving and restoring the commands of a queue pair. None is running. Each keeps its slot, whose number is
 * also the tag under which the transport has asked for its data. */
#include "nvmf/carry.h"

#include "nvmf/command.h"

enum stage { WAITING, RECEIVING, REPLYING, AWAITING_EVENT };
static const char *const stage_names[] = { "waiting", "receiving", "replying", "awaiting_event", NULL };

/* No namespace has it. */
#define SERIAL_OF_REMOVED UINT32_MAX
/* As the time of a write, it lets any other writer's write count as much later. */
#define LONG_AGO 1U

static uint32_t slot_of(const struct nvl_req *req)
{
	return (uint32_t)((size_t)((const char *)req - req->qp->slots) / req->qp->ops->req_size);
}

static bool is_fused(const struct nvl_req *req)
{
	return req->cmd.flags & NVL_SQE_FUSED && req->state != NVL_REQ_REPLYING;
}

static void save_age(const struct nvl_req *req, struct nvl_writer *writer)
{
	bool is_watched = req->is_watched && req->range.watched_in;

	nvl_save_uint(writer, "received_at", req->received_at);
	if (req->state == NVL_REQ_REPLYING)
		return;
	if (is_watched)
		nvl_save_bool(writer, req->range.is_overtaken ? "overtaken" : "slow_data", true);
	if (req->has_own_origin) {
		nvl_save_uint(writer, "earliest", req->origin.earliest);
		nvl_save_uint(writer, "latest", req->origin.latest);
	}
	nvl_save_nonzero(writer, "had_begun", req->was_withdrawn);
	nvl_save_nonzero(writer, "blocks_copied", req->step);
}

static void save_command(const struct nvl_req *req, enum stage stage, struct nvl_writer *writer)
{
	const struct nvl_ns *ns = req->ns_serial ? nvl_ns_find(req->qp->subsystem, req->cmd.nsid) : NULL;

	nvl_save_object(writer, NULL);
	nvl_save_uint(writer, "slot", slot_of(req));
	nvl_save_text(writer, "stage", stage_names[stage]);
	nvl_save_bytes(writer, "sqe", &req->cmd, sizeof(req->cmd));
	nvl_save_nonzero(writer, "length", req->len);
	if (stage == REPLYING)
		nvl_save_bytes(writer, "cqe", &req->cqe, sizeof(req->cqe));
	nvl_save_nonzero(writer, "unread", req->borrows);
	nvl_save_nonzero(writer, "namespace_removed",
			 req->ns_serial && (!ns || ns->serial != req->ns_serial));
	save_age(req, writer);
	if (is_fused(req) && req->partner && req->cmd.flags & NVL_SQE_SECOND)
		nvl_save_uint(writer, "fused_with", slot_of(req->partner));
	if (is_fused(req))
		nvl_save_nonzero(writer, "fused_status", req->fused_failure);
	if (req->data && (stage != REPLYING || req->to_host))
		nvl_save_bytes(writer, "data", req->data, req->len);
	nvl_save_end(writer);
}

/* Half of a fused pair that is held simply waits. Running it again holds it again. */
void nvl_commands_save(const struct nvl_qpair *qp, struct nvl_writer *writer)
{
	nvl_save_nonzero(writer, "awaits_second_fused", qp->awaits_second);
	if (qp->first_fused)
		nvl_save_uint(writer, "first_fused", slot_of(qp->first_fused));
	if (!qp->slots_busy)
		return;
	nvl_save_list(writer, "commands");
	if (qp->ctrlr && !qp->qid)
		nvl_list_for_each(req, &qp->ctrlr->event_requests, struct nvl_req, link)
			save_command(req, AWAITING_EVENT, writer);
	for (uint32_t i = 0; i < qp->slots_made; i++) {
		const struct nvl_req *req = nvl_qpair_slot(qp, i);

		if (req->state == NVL_REQ_RECEIVING || req->state == NVL_REQ_REPLYING)
			save_command(req, req->state == NVL_REQ_RECEIVING ? RECEIVING : REPLYING, writer);
		else if (req->state == NVL_REQ_HELD && qp->qid)
			save_command(req, WAITING, writer);
		else if (req->state == NVL_REQ_RUNNING)
			nvl_save_fail(writer, EBUSY, "a command of %s is still running", qp->name);
	}
	nvl_list_for_each(req, &qp->parked, struct nvl_req, link)
		save_command(req, WAITING, writer);
	nvl_save_end(writer);
}

/* Returns NULL if the slot does not exist, or is taken. */
static struct nvl_req *take_slot(struct nvl_qpair *qp, uint64_t index)
{
	if (index >= qp->slot_count)
		return NULL;
	while (qp->slots_made <= index) {
		struct nvl_req *unused = nvl_qpair_slot(qp, qp->slots_made++);

		memset(unused, 0, qp->ops->req_size);
		unused->qp = qp;
		nvl_list_append(&qp->free_slots, &unused->link);
	}

	struct nvl_req *req = nvl_qpair_slot(qp, (uint32_t)index);

	if (req->state != NVL_REQ_FREE)
		return NULL;
	/* The last free slot is the next to be taken. */
	nvl_list_remove(&req->link);
	nvl_list_append(&qp->free_slots, &req->link);
	return nvl_req_take_slot(qp);
}

/* The old program had room for this data, or had promised it with an R2T, so the charge is not refused. */
static void restore_charge(struct nvl_req *req, bool has_data)
{
	bool is_promised = !has_data && req->state == NVL_REQ_RECEIVING && req->len <= req->qp->max_transfer;

	if (!req->len ||
	    !(is_promised || (has_data && nvl_pool_needs_charge(nvl_qpair_pool(req->qp), req->len))))
		return;
	nvl_req_add_charge(req, req->len);
	if (req->qp->io_commands && req->cmd.opcode == NVL_OPC_COMPARE)
		nvl_req_add_charge(req, req->len);
}

static bool restore_data(struct nvl_req *req, struct nvl_reader saved)
{
	size_t len;
	const void *data = nvl_saved_bytes(saved, "data", NVL_BUF_MAX, &len);

	if (len && len != req->len)
		return false;
	restore_charge(req, len);
	if (!len)
		return true;

	bool has_buffer = nvl_req_own_buffer(req);

	if (has_buffer)
		memcpy(req->data, data, len);
	return has_buffer;
}

static void restore_age(struct nvl_req *req, struct nvl_reader saved)
{
	bool is_overtaken = nvl_saved_bool(saved, "overtaken");
	uint64_t earliest = is_overtaken ? LONG_AGO : nvl_saved_instant(saved, "earliest");
	uint64_t latest = nvl_saved_instant(saved, "latest");

	if (!req->qp->io_commands || req->state == NVL_REQ_REPLYING)
		return;
	req->origin = (struct nvl_write_origin){ req->qp->ctrlr, earliest, NVL_MAX(earliest, latest) };
	req->has_own_origin = earliest;
	req->was_withdrawn = req->state == NVL_REQ_PARKED && nvl_saved_bool(saved, "had_begun");
	if (req->cmd.opcode == NVL_OPC_COPY)
		NVL_RESTORE(req->step, saved, "blocks_copied");
	if (nvl_saved_bool(saved, "slow_data"))
		nvl_req_watch(req);
}

/* The disk may no longer lend its blocks. Borrowing beyond its end fails, and the Read is then run again. */
static bool restore_reply(struct nvl_req *req, struct nvl_reader saved)
{
	req->borrows = nvl_saved_bool(saved, "unread");
	req->to_host = req->borrows || req->data;
	req->io.offset = NVL_RANGE_DISK_END;
	if (req->borrows && (req->data || !req->qp->io_commands))
		return false;
	return nvl_saved_copy(saved, "cqe", &req->cqe, sizeof(req->cqe));
}

static bool enter_stage(struct nvl_req *req, enum stage stage)
{
	struct nvl_qpair *qp = req->qp;

	if (stage == WAITING) {
		req->state = NVL_REQ_PARKED;
		nvl_list_append(&qp->parked, &req->link);
	} else if (stage == REPLYING) {
		req->state = NVL_REQ_REPLYING;
	} else if (stage == AWAITING_EVENT) {
		if (!qp->ctrlr || qp->qid || qp->slots_held == NVL_EVENT_REQUESTS_MAX ||
		    req->cmd.opcode != NVL_OPC_ASYNC_EVENT)
			return false;
		nvl_req_hold(req);
		nvl_list_append(&qp->ctrlr->event_requests, &req->link);
	}
	return true;
}

static bool restore_command(struct nvl_qpair *qp, struct nvl_reader saved)
{
	struct nvl_req *req = take_slot(qp, nvl_saved_uint(saved, "slot", UINT16_MAX));
	enum stage stage = nvl_saved_choice(saved, "stage", stage_names);

	if (!req)
		return false;

	bool has_sqe = nvl_saved_copy(saved, "sqe", &req->cmd, sizeof(req->cmd));
	const struct nvl_ns *ns = qp->io_commands ? nvl_ns_find(qp->subsystem, req->cmd.nsid) : NULL;
	uint64_t received_at = nvl_saved_instant(saved, "received_at");

	req->reactor = qp->group->reactor;
	req->received_at = NVL_MIN(received_at, req->reactor->now);
	req->ns_serial = ns ? ns->serial : 0;
	if (qp->io_commands && nvl_saved_bool(saved, "namespace_removed"))
		req->ns_serial = SERIAL_OF_REMOVED;
	NVL_RESTORE(req->len, saved, "length");
	req->fused_failure = (uint16_t)nvl_saved_uint(saved, "fused_status", NVL_SC_MASK);

	bool is_restored = has_sqe && enter_stage(req, stage) && restore_data(req, saved) &&
			   (stage != REPLYING || restore_reply(req, saved));

	if (is_restored)
		restore_age(req, saved);
	return is_restored;
}

/* Returns the command in the slot that the member names, if that is the given half of a fused pair. */
static struct nvl_req *find_fused(struct nvl_qpair *qp, struct nvl_reader saved, const char *name,
				  uint8_t half)
{
	uint64_t index = nvl_saved_uint(saved, name, UINT16_MAX);
	struct nvl_req *req = index < qp->slots_made ? nvl_qpair_slot(qp, (uint32_t)index) : NULL;

	if (!req || req->state == NVL_REQ_FREE || !is_fused(req) || req->partner)
		return NULL;
	return (req->cmd.flags & NVL_SQE_FUSED) == half ? req : NULL;
}

/* The Write of each pair names its Compare. */
static bool restore_pairs(struct nvl_qpair *qp, struct nvl_reader queue)
{
	nvl_for_each_saved(item, queue, "commands") {
		if (!nvl_saved_has(item, "fused_with"))
			continue;

		struct nvl_req *first = find_fused(qp, item, "fused_with", NVL_SQE_FIRST);
		struct nvl_req *second = find_fused(qp, item, "slot", NVL_SQE_SECOND);

		if (!first || !second || !nvl_fused_is_pair(&first->cmd, &second->cmd))
			return false;
		first->partner = second;
		second->partner = first;
	}
	qp->awaits_second = nvl_saved_bool(queue, "awaits_second_fused");
	if (!nvl_saved_has(queue, "first_fused"))
		return true;
	qp->first_fused = find_fused(qp, queue, "first_fused", NVL_SQE_FIRST);
	return qp->first_fused && qp->awaits_second;
}

void nvl_commands_restore(struct nvl_qpair *qp, struct nvl_reader queue)
{
	bool is_restored = true;

	nvl_for_each_saved(item, queue, "commands") {
		is_restored = restore_command(qp, item);
		if (!is_restored)
			break;
	}
	if (is_restored)
		is_restored = restore_pairs(qp, queue);
	if (is_restored)
		nvl_qpair_watch_slow_data(qp);
	else
		nvl_saved_reject(queue);
}
