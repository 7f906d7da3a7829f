#include "audit.h"

#include "history.h"
#include "host.h"
#include "nvmf_tcp/conn.h"
#include "trace.h"

/* A RAM disk ends a write within the turn, unless its range is locked. */
static bool waits_for_range_lock(const struct nvl_qpair *qp)
{
	for (uint32_t slot = 0; qp->qid && slot < qp->slots_made; slot++) {
		const struct nvl_req *req = nvl_qpair_slot(qp, slot);

		if (req->state != NVL_REQ_RUNNING || req->cmd.opcode != NVL_OPC_WRITE)
			continue;

		const struct sim_volume *volume = &sim_config.volumes[req->cmd.nsid - 1];

		if (volume->is_ram && !volume->has_delay && !volume->has_faults &&
		    req->io.progress < req->io.len)
			return true;
	}
	return false;
}

static void observe_ranges(struct nvl_range_shard *shard)
{
	unsigned reactor = shard->reactor->index;
	bool has_noted_lock = false;

	nvl_list_for_each(req, &shard->writes, struct nvl_req, range.link) {
		const struct nvl_range *range = &req->range;

		for (const struct nvl_barrier *barrier = range->barriers; barrier;
		     barrier = barrier->next_waiting)
			sim_note(barrier->ignores_locks ? SIM_FUSED_WAITS_FOR_WRITE
							: SIM_RESERVATION_WAITS_FOR_WRITE,
				 reactor, barrier->start);
		if (range->holds_back && !range->is_lock && !nvl_list_empty(&range->waiters))
			sim_note(req->qp->closed ? SIM_WAIT_FOR_OLD_WRITE : SIM_WAIT_FOR_SLOW_WRITE, reactor,
				 req->cmd.cid);
		if (!has_noted_lock && range->is_lock && (req->qp->closed || !range->is_granted)) {
			sim_note(req->qp->closed ? SIM_CLOSED_WITH_LOCK : SIM_WAIT_FOR_LOCK, reactor,
				 req->cmd.cid);
			has_noted_lock = true;
		}
	}
}

/* This shows only in the turns of the other reactors. */
static void observe_overdue(const struct nvl_range_table *table)
{
	for (unsigned i = 0; i < sim_config.reactor_count; i++) {
		const struct nvl_range *catch_all = &table->shards[i].catch_all;

		if (catch_all->holds_back && !nvl_list_empty(&catch_all->waiters))
			sim_note(SIM_WAIT_FOR_REVIEW, i, 0);
	}
}

/* nvl_bdev_cancel changes nothing unless the check fails. */
static void observe_cancelling(const struct nvl_qpair *qp)
{
	for (uint32_t slot = 0; (qp->closed || qp->remote_cancels) && slot < qp->slots_made; slot++) {
		struct nvl_req *req = nvl_qpair_slot(qp, slot);

		if (req->state != NVL_REQ_RUNNING)
			continue;
		if (req->remote_cancel.is_pending) {
			sim_note(req->remote_cancel.only_withdraws ? SIM_WITHDRAWAL_ASKS_OLD_REACTOR
								   : SIM_CANCEL_ASKS_OLD_REACTOR,
				 qp->qid, req->cmd.cid);
		} else if (qp->closed) {
			const struct nvl_reactor *previous = nvl_reactor_set_current(req->reactor);
			bool still_waited = nvl_bdev_cancel(&req->io);

			nvl_reactor_set_current(previous);
			sim_require(!still_waited, "%s is closed, and its I/O still waits for a rate limit",
				    qp->name);
		}
	}
}

void sim_observe_turn(const struct nvl_reactor *reactor)
{
	if (!sim_config.target || sim_config.stopping || !sim_config.target->started)
		return;
	for (unsigned volume = 0; volume < sim_config.volume_count; volume++) {
		const struct nvl_ns *ns = sim_config.volumes[volume].ns;

		sim_history_observe(volume);
		if (!ns)
			continue;
		observe_ranges(&ns->bdev->ranges->shards[reactor->index]);
		observe_overdue(ns->bdev->ranges);
	}
	nvl_list_for_each(qp, &sim_config.target->nvmf->groups[reactor->index].qpairs, struct nvl_qpair,
			  link) {
		observe_cancelling(qp);
		if (!nvl_list_empty(&qp->starved))
			sim_note(SIM_WAIT_FOR_BUFFER, reactor->index, qp->qid);
		if (!nvl_list_empty(&qp->delayed))
			sim_note(SIM_WAIT_FOR_OLD_QUEUE, reactor->index, qp->qid);
		if (!nvl_list_empty(&reactor->pollers) && waits_for_range_lock(qp))
			sim_note(SIM_WAIT_FOR_RANGE_LOCK, reactor->index, qp->qid);
	}
}

void sim_observe_move(struct nvl_sock *sock, uint32_t wire)
{
	const struct nvl_tcp_conn *conn = nvl_container_of(sock, struct nvl_tcp_conn, sock);
	const struct nvl_qpair *qp = &conn->qp;
	unsigned at_disk = 0;

	for (uint32_t slot = 0; slot < qp->slots_made; slot++) {
		const struct nvl_req *req = nvl_qpair_slot(qp, slot);

		at_disk += req->state == NVL_REQ_RUNNING;
		if (req->state == NVL_REQ_RUNNING && req->io.cancel && !req->io.channel->bdev->lower_count)
			sim_note(SIM_MOVE_UNDER_RATE_LIMIT, wire, req->cmd.cid);
		if (req->state == NVL_REQ_HELD && qp->qid)
			sim_note(SIM_MOVE_WITH_HALF_A_PAIR, wire, req->cmd.cid);
		if (req->range.is_lock)
			sim_note(SIM_MOVE_WITH_LOCK, wire, req->cmd.cid);
		sim_require(req->state == NVL_REQ_RUNNING || req->to_host || !req->buf ||
				    req->buf->holders == 1,
			    "connection %u has moved with a buffer that its old reactor shares", wire);
	}
	sim_note(SIM_MOVE, wire, qp->group->reactor->index);
	if (at_disk)
		sim_note(SIM_MOVE_WITH_IO_AT_DISK, wire, at_disk);
	if (!nvl_list_empty(&qp->starved) || !nvl_list_empty(&qp->delayed))
		sim_note(SIM_MOVE_WITH_WAITING_IO, wire, 0);
	if (conn->receiving || conn->first_sent)
		sim_note(SIM_MOVE_INSIDE_PDU, wire, 0);
}

bool sim_observe_partial_pdu(const struct sim_wire *wire)
{
	const struct nvl_tcp_conn *conn =
		nvl_container_of(wire->interest.data.ptr, struct nvl_tcp_conn, sock);

	return conn->reader.stage != NVL_READ_HEADER || conn->reader.have;
}

void sim_observe_close(const struct sim_wire *wire)
{
	const struct sim_queue *queue = wire->queue;
	enum sim_event event = SIM_TARGET_CLOSES;

	if (queue && queue->at_fault && sim_now >= queue->paused_at + SIM_DATA_TIMEOUT &&
	    !sim_config.stopping) {
		if (sim_now < queue->withholds_until)
			event = SIM_CLOSED_FOR_WITHHOLDING;
		else if (sim_now < wire->to_host.paused_until)
			event = SIM_CLOSED_FOR_NOT_READING;
	} else if (wire->host_vanished && !sim_config.stopping) {
		event = SIM_CLOSED_FOR_SILENCE;
	}
	sim_note(event, wire->serial, 0);
}
