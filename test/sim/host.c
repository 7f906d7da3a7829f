#include "host.h"

#include "machine.h"
#include "random.h"
#include "trace.h"
#include "util/text.h"

#define HANG_UP_DELAY_MAX (2 * MSEC)
#define RECONNECT_PAUSE (1 * MSEC)
#define BURST_MAX 16

struct sim_host sim_hosts[SIM_HOSTS];

static uint64_t hang_up_delay(void)
{
	return sim_one_in(3) ? 0 : sim_skewed(HANG_UP_DELAY_MAX / USEC) * USEC;
}

void sim_host_drop(struct sim_host *host, bool vanishes)
{
	for (unsigned qid = 0; qid < SIM_QUEUES; qid++)
		if (host->queues[qid].wire)
			sim_queue_close(&host->queues[qid], vanishes ? SIM_NEVER : hang_up_delay());
	host->phase = SIM_DOWN;
	host->event_requests = 0;
	sim_wake_by(&host->actor, sim_now + sim_skewed(RECONNECT_PAUSE / USEC) * USEC);
}

void sim_host_reset_queue(struct sim_queue *queue)
{
	sim_note(SIM_RESET, queue->wire->serial, queue->outstanding);
	if (queue->qid)
		sim_queue_close(queue, hang_up_delay());
	else
		sim_host_drop(queue->host, false);
	sim_host_wake(queue->host);
}

bool sim_host_is_shut_out(const struct sim_host *host, uint32_t since)
{
	return host->subsystem != SIM_DISCOVERY &&
	       sim_stayed(&sim_config.subsystems[host->subsystem].allows[host->index], SIM_OFF, since);
}

static bool may_lose_controller(const struct sim_host *host)
{
	if (sim_config.stopping || sim_memory.failed_at > host->began)
		return true;
	if (host->subsystem == SIM_DISCOVERY)
		return sim_config.port_closed_at > host->began;

	const struct sim_subsystem *subsystem = &sim_config.subsystems[host->subsystem];

	return !sim_stayed(&subsystem->allows[host->index], SIM_ON, host->began) ||
	       !sim_stayed(&subsystem->listens[host->port], SIM_ON, host->began);
}

void sim_host_lose_queue(struct sim_queue *queue, const char *how)
{
	struct sim_host *host = queue->host;

	if (queue->qid && (queue->at_fault || host->phase != SIM_READY)) {
		sim_queue_close(queue, hang_up_delay());
		sim_host_wake(host);
		return;
	}
	sim_require(may_lose_controller(host), "host %u lost connection %u, queue %u, without a cause: %s",
		    host->index, queue->wire->serial, queue->qid, how);
	sim_host_drop(host, false);
}

static void connected(struct sim_queue *queue, struct sim_command *command)
{
	struct sim_host *host = queue->host;

	if (command->status) {
		sim_note(SIM_CONNECT_REFUSED, queue->wire->serial, command->status);
		sim_host_lose_queue(queue, "its Connect was refused");
		return;
	}
	queue->phase = SIM_LIVE;
	if (!queue->qid) {
		host->cntlid = (uint16_t)command->result;
		sim_admin_enable(host);
		return;
	}
	/* A queue ID is given out again only when its old writes can no longer overtake. */
	if (queue->last_live_wire) {
		sim_note(SIM_QUEUE_RECONNECTS, queue->wire->serial, queue->last_live_wire);
		sim_model_fence(queue->last_live_wire);
	}
	queue->last_live_wire = queue->wire->serial;
}

void sim_host_connect_queue(struct sim_queue *queue)
{
	const struct sim_host *host = queue->host;
	struct sim_command *command =
		sim_command_new(NVL_OPC_FABRICS, sizeof(struct nvl_connect_data), connected);
	struct nvl_connect_data *data = memset(command->data, 0, command->len);

	command->sqe.fctype = NVL_FC_CONNECT;
	command->sqe.connect.qid = queue->qid;
	command->sqe.connect.sqsize = (uint16_t)queue->depth;
	command->sqe.connect.cattr = queue->flow_control ? 0 : NVL_CONNECT_NO_FLOW_CONTROL;
	command->sqe.connect.kato = (uint32_t)(host->kato / MSEC);
	/* A new ID each time, so that a Connect that was given up cannot join a later controller. */
	memcpy(data->hostid, &host->began, sizeof(host->began));
	data->cntlid = queue->qid ? host->cntlid : NVL_CNTLID_ANY;
	NVL_TEXT_COPY(data->hostnqn, sim_config.hostnqn[host->index]);
	NVL_TEXT_COPY(data->subnqn, host->subsystem == SIM_DISCOVERY
					    ? NVL_DISCOVERY_NQN
					    : sim_config.subsystems[host->subsystem].nqn);
	queue->phase = SIM_CONNECTING;
	sim_queue_submit(queue, command);
}

static void associate(struct sim_host *host)
{
	bool discovers = host->index && sim_one_in(10);

	host->credit--;
	host->subsystem = discovers ? SIM_DISCOVERY : (unsigned)sim_below(sim_config.subsystem_count);
	host->port = (unsigned)sim_below(SIM_PORTS);
	host->queue_count = discovers ? 1 : (unsigned)sim_between(2, SIM_QUEUES);
	host->kato = discovers || !sim_one_in(4) ? sim_between(1, 3) * SEC : 0;
	host->keep_alive_due = sim_now + host->kato / 2;
	host->began = sim_moment();
	for (unsigned qid = 0; qid < SIM_QUEUES; qid++)
		host->queues[qid].last_live_wire = 0;
	if (sim_queue_open(&host->queues[0]))
		host->phase = SIM_STARTING;
	else
		sim_wake_by(&host->actor, sim_now + RECONNECT_PAUSE);
}

static void use_io_queue(struct sim_queue *queue)
{
	struct sim_host *host = queue->host;

	if (queue->phase == SIM_CLOSED && host->phase == SIM_READY) {
		host->credit--;
		if (!sim_queue_open(queue))
			sim_host_drop(host, false);
	}
	for (uint64_t burst = sim_skewed(BURST_MAX);
	     burst && host->credit && queue->phase == SIM_LIVE && queue->outstanding < queue->depth;
	     burst--) {
		host->credit--;
		sim_io_submit_any(queue);
		sim_host_wake(host);
	}
}

static void step(struct sim_actor *actor)
{
	struct sim_host *host = nvl_container_of(actor, struct sim_host, actor);

	if (host->phase == SIM_DOWN) {
		if (host->credit)
			associate(host);
		return;
	}
	sim_admin_tend(host);
	if (host->credit && host->phase == SIM_READY && (host->queue_count == 1 || sim_one_in(6))) {
		host->credit--;
		sim_admin_submit_any(host);
	}
	for (unsigned qid = 0; qid < host->queue_count; qid++)
		sim_queue_answer_r2ts(&host->queues[qid]);
	for (unsigned n = 1, first = (unsigned)sim_below(SIM_QUEUES); n < host->queue_count && host->credit;
	     n++)
		use_io_queue(&host->queues[1 + (first + n) % (host->queue_count - 1)]);
}

void sim_host_grant(struct sim_host *host, unsigned credit)
{
	host->credit = credit;
	sim_host_wake(host);
}

void sim_hosts_start(void)
{
	memset(sim_hosts, 0, sizeof(sim_hosts));
	for (unsigned i = 0; i < sim_config.host_count; i++) {
		struct sim_host *host = &sim_hosts[i];

		sim_actor_start(&host->actor, step);
		host->index = i;
		host->pace = sim_skewed(100) * USEC;
		for (uint16_t qid = 0; qid < SIM_QUEUES; qid++)
			host->queues[qid] = (struct sim_queue){ .host = host, .qid = qid };
	}
}
