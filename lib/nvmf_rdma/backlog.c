/* Tells how long a capsule may have lain in the completion queue. A completion carries no time, so this looks
 * for stalls of the reactor instead. */
#include "nvmf_rdma/conn.h"

/* While a group has connections, its reactor takes a turn at least this often. */
#define HEARTBEAT (200 * MSEC)
#define STALL (300 * MSEC)

/* The backlog of a stall ends when the queue has been empty, or has given all that it can hold. */
static bool has_backlog(const struct nvl_rdma_group *group)
{
	const struct nvl_rdma_backlog *backlog = &group->backlog;

	return group->cq.idle_polls == backlog->idle_polls &&
	       group->cq.completions < backlog->completions_end;
}

static void note_turn(struct nvl_rdma_group *group, uint64_t now)
{
	struct nvl_rdma_backlog *backlog = &group->backlog;

	if (unlikely(now >= backlog->awake_at + STALL)) {
		if (!has_backlog(group))
			backlog->since = backlog->awake_at;
		backlog->idle_polls = group->cq.idle_polls;
		backlog->completions_end =
			group->cq.completions + (uint64_t)group->cq.cq->cqe + NVL_RDMA_POLL_MAX;
	}
	backlog->awake_at = NVL_MAX(backlog->awake_at, now);
}

static void beat(struct nvl_timer *timer)
{
	struct nvl_rdma_group *group = nvl_container_of(timer, struct nvl_rdma_group, backlog.heartbeat);

	note_turn(group, group->reactor->now);
	if (group->conns.count)
		nvl_after(group->reactor, timer, HEARTBEAT);
}

void nvl_rdma_start_heartbeat(struct nvl_rdma_group *group)
{
	struct nvl_rdma_backlog *backlog = &group->backlog;

	if (nvl_timer_armed(&backlog->heartbeat))
		return;
	backlog->awake_at = group->reactor->now;
	backlog->heartbeat.fire = beat;
	nvl_after(group->reactor, &backlog->heartbeat, HEARTBEAT);
}

void nvl_rdma_date_input(struct nvl_qpair *qp, struct nvl_write_origin *input)
{
	struct nvl_rdma_group *group = nvl_rdma_conn_of(qp)->group;

	note_turn(group, input->latest);
	if (has_backlog(group))
		input->earliest = group->backlog.since;
}
