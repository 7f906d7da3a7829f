#include "audit.h"

#include "host.h"
#include "kernel.h"
#include "machine.h"
#include "nvmf/qpair.h"
#include "random.h"
#include "trace.h"
#include "util/clock.h"

#include <stdarg.h>
#include <stdio.h>

/* Longer than a stuck disk and any timeout together. */
#define HANG_LIMIT (90 * SEC)
/* Shorter than any timeout, which would hide a leak by closing its connection. */
#define RETURN_LIMIT (500 * MSEC)
#define PAUSE_MAX (100 * MSEC)

static char complaint[200];

static bool complain(const char *format, ...) NVL_PRINTF(1);

static bool complain(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(complaint, sizeof(complaint), format, args);
	va_end(args);
	return false;
}

static void insist(bool (*holds)(void), uint64_t limit)
{
	uint64_t deadline = sim_now + limit;

	for (uint64_t pause = 200 * USEC; !holds(); pause = NVL_MIN(2 * pause, PAUSE_MAX)) {
		sim_require(sim_now < deadline, "%s", complaint);
		nvl_clock_sleep(pause);
	}
}

static bool queue_is_idle(const struct sim_queue *queue)
{
	if (queue->phase == SIM_HANDSHAKE || queue->sent_bad_header ||
	    (queue->at_fault && sim_now < queue->paused_until))
		return complain("connection %u hangs", queue->wire->serial);
	for (unsigned slot = 0; slot < SIM_QUEUE_SIZE; slot++) {
		const struct sim_command *command = queue->commands[slot];

		if (command && (queue->qid || command->sqe.opcode != NVL_OPC_ASYNC_EVENT))
			return complain("command %#x, opcode %#x, on connection %u hangs", command->sqe.cid,
					command->sqe.opcode, queue->wire->serial);
	}
	return true;
}

static bool host_is_idle(const struct sim_host *host)
{
	static const char *const topics[SIM_LOGS] = { "what it sees", "ANA", "a reservation" };

	for (unsigned qid = 0; qid < SIM_QUEUES; qid++)
		if (!queue_is_idle(&host->queues[qid]))
			return false;
	if (host->phase == SIM_DOWN)
		return true;
	if (host->phase != SIM_READY)
		return complain("the reset or shutdown of host %u hangs", host->index);
	if (host->subsystem == SIM_DISCOVERY &&
	    sim_config.listeners_changed_at > host->log_read_at[SIM_LOG_NAMESPACES])
		return complain("host %u is never told that the discovery log has changed", host->index);
	for (unsigned i = 0; i < sim_config.volume_count; i++)
		if (sim_config.volumes[i].subsystem == host->subsystem &&
		    sim_config.volumes[i].announced_at > host->log_read_at[SIM_LOG_NAMESPACES] &&
		    sim_config.volumes[i].visible[host->index].position == SIM_ON)
			return complain("host %u is never told that volume %u has changed", host->index, i);
	for (unsigned log = 0; log < SIM_LOGS; log++)
		if (host->log_changed_at[log] > host->log_read_at[log])
			return complain("host %u is never told of a change to %s", host->index, topics[log]);
	return true;
}

static unsigned count_connections(void)
{
	unsigned count = 0;

	for (unsigned i = 0; i < sim_config.host_count; i++)
		for (unsigned qid = 0; qid < SIM_QUEUES; qid++)
			count += sim_hosts[i].queues[qid].wire != NULL;
	return count;
}

static bool commands_are_over(void)
{
	for (unsigned i = 0; i < sim_config.host_count; i++)
		if (!host_is_idle(&sim_hosts[i]))
			return false;
	return true;
}

static bool hosts_are_idle(void)
{
	if (!commands_are_over())
		return false;
	if (sim_wire_count() != count_connections())
		return complain("the target never closes a connection that its host has left");
	if (sim_config.target->transports[NVL_TRTYPE_TCP].base->connections != count_connections())
		return complain("a closed queue pair is never freed");
	return sim_mishaps_are_over() || complain("a host's pause does not end");
}

static unsigned length_of(const struct nvl_list *head)
{
	unsigned length = 0;

	for (const struct nvl_list *link = head->next; link != head; link = link->next)
		length++;
	return length;
}

static bool has_charges(const struct nvl_budget *budget)
{
	return budget->charged || !nvl_all_zero(budget->account, sizeof(budget->account));
}

static bool pool_is_whole(const struct nvl_reactor *reactor, unsigned kept)
{
	if (nvl_pool_buffers_in_use(&reactor->pool) != kept)
		return complain("reactor %u has %u buffers out, not %u", reactor->index,
				nvl_pool_buffers_in_use(&reactor->pool), kept);
	if (has_charges(&reactor->pool.budget))
		return complain("reactor %u has buffer space charged to nobody", reactor->index);
	return !reactor->disk_ios || complain("reactor %u counts I/O that no disk has", reactor->index);
}

static unsigned receive_chunks(unsigned reactor)
{
	unsigned count = 0;

	for (unsigned kind = 0; kind < NVL_SOCK_KINDS; kind++) {
		const struct nvl_sock_group *group = sim_config.target->sockets.group[reactor][kind];

		count += group && group->chunk;
	}
	return count;
}

static bool ranges_are_back(void)
{
	for (unsigned i = 0; i < sim_config.volume_count; i++) {
		const struct nvl_bdev *bdev = sim_config.volumes[i].top;
		const struct nvl_range_table *table = bdev->ranges;

		if (table->order->entry_count || table->order->holders.root || table->order->watched.root ||
		    nvl_bdev_in_flight(bdev))
			return complain("volume %u is still locked or in use", i);
		if (sim_config.volumes[i].ns && sim_config.volumes[i].ns->orphan_count)
			return complain("volume %u still counts an orphan", i);
		for (unsigned r = 0; r < sim_config.reactor_count; r++)
			if (!nvl_list_empty(&table->shards[r].writes))
				return complain("reactor %u still lists a write of volume %u", r, i);
	}
	return true;
}

static bool all_is_back(void)
{
	struct nvl_target *target = sim_config.target;
	unsigned slots = 0, event_requests = 0, controllers = 0;

	for (unsigned i = 0; i < target->reactors.count; i++) {
		if (!pool_is_whole(target->reactors.at[i], receive_chunks(i)))
			return false;
		nvl_list_for_each(qp, &target->nvmf->groups[i].qpairs, struct nvl_qpair, link) {
			if (qp->slots_busy != qp->slots_held || qp->charged_reqs ||
			    length_of(&qp->free_slots) + qp->slots_busy != qp->slots_made)
				return complain("%s: a slot has not come back", qp->name);
			slots += qp->slots_busy;
		}
	}
	for (unsigned i = 0; i < sim_config.host_count; i++) {
		event_requests += sim_hosts[i].event_requests;
		controllers += sim_hosts[i].phase != SIM_DOWN;
	}
	nvl_list_for_each(subsystem, &target->nvmf->subsystems, struct nvl_subsystem, link)
		controllers -= length_of(&subsystem->ctrlrs);
	if (controllers)
		return complain("the target's controllers are not those of the hosts");
	return slots == event_requests ||
	       complain("%u slots are held for %u event requests", slots, event_requests);
}

static bool is_settled(void)
{
	return hosts_are_idle() && all_is_back() && ranges_are_back();
}

/* No command may wait for a missing zero-copy report. The memory of that send rightly does. */
void sim_audit_idle(void)
{
	insist(commands_are_over, HANG_LIMIT);
	sim_lose_reports(false);
	insist(hosts_are_idle, HANG_LIMIT);
	insist(is_settled, RETURN_LIMIT);
	sim_lose_reports(sim_one_in(3));
	sim_note(SIM_IDLE_CHECK, count_connections(), 0);
}

void sim_audit_reset(void)
{
	sim_lose_reports(sim_one_in(3));
}

void sim_audit_abandoned_send(uint32_t wire)
{
	sim_require(sim_config.stopping,
		    "connection %u is closed while the kernel still sends from its buffers", wire);
}

void sim_audit_stopped(const struct nvl_reactors *reactors)
{
	for (unsigned i = 0; i < reactors->count; i++) {
		const struct nvl_reactor *reactor = reactors->at[i];

		sim_require(pool_is_whole(reactor, 0), "after the stop, %s", complaint);
		sim_require(!has_charges(&reactor->send_budget), "after the stop, reactor %u counts output",
			    i);
		sim_require(!reactor->timers.first && nvl_list_empty(&reactor->pollers) &&
				    !reactor->mailbox.newest,
			    "after the stop, reactor %u has a timer, a poller or a message", i);
	}
}

static bool wires_are_gone(void)
{
	return (!sim_wire_count() && sim_mishaps_are_over()) || complain("a connection outlives the target");
}

void sim_audit_freed(void)
{
	sim_require(!sim_open_descriptors(), "%u descriptors outlive the target", sim_open_descriptors());
	sim_require(!sim_memory.taken, "%zu bytes of buffers and RAM disks outlive the target",
		    sim_memory.taken);
	insist(wires_are_gone, HANG_LIMIT);
}
