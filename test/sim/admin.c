/* A host's admin queue: enabling, reset and shutdown, Keep Alive, events and Abort. */
#include "host.h"

#include "machine.h"
#include "nvmf/ctrlr.h"
#include "random.h"
#include "spec/identify.h"
#include "trace.h"

/* No admin command waits for a disk or for a change of configuration. */
#define ANSWER_TIME_MAX (100 * MSEC)
#define POLL_PAUSE_MAX (200 * MSEC)
/* The rest of the queue is kept for commands that cannot wait. */
#define CASUAL_COMMANDS_MAX 14
#define LOG_BYTES (4 * KIB)

enum abort_fact { SAID_ABORTED = 1, SAID_NOT_ABORTED = 2, WAS_ABORTED = 4, WAS_NOT_ABORTED = 8 };

static void submit(struct sim_host *host, struct sim_command *command)
{
	sim_queue_submit(&host->queues[0], command);
}

/* If it has failed without an Abort, the host has given up its controller. */
static bool has_succeeded(struct sim_queue *queue, const struct sim_command *command)
{
	uint64_t excused = sim_time_preempted() - command->preempted_before;

	sim_require(sim_now - command->sent_at < ANSWER_TIME_MAX + excused,
		    "admin command %#x of host %u took %" PRIu64 " ms", command->sqe.opcode,
		    queue->host->index, (sim_now - command->sent_at) / MSEC);
	if (!command->status)
		return true;
	/* An Abort can reach a command while it waits for a buffer. */
	if (command->status == NVL_SC_ABORT_REQUESTED && command->abort_sent && command->len)
		return false;
	/* So can a reset, after which the controller runs only Fabrics commands. */
	if (command->status == NVL_SC_SEQUENCE_ERROR && command->len && queue->host->phase == SIM_RESETTING)
		return false;
	sim_require(command->status == NVL_SC_INTERNAL && sim_memory.failed_at > command->began,
		    "admin command %#x of host %u failed with %#x", command->sqe.opcode, queue->host->index,
		    command->status);
	sim_host_drop(queue->host, false);
	return false;
}

static void plain_done(struct sim_queue *queue, struct sim_command *command)
{
	has_succeeded(queue, command);
}

static void access_register(struct sim_host *host, uint8_t type, uint32_t offset, uint32_t value,
			    sim_completion *done)
{
	struct sim_command *command = sim_command_new(NVL_OPC_FABRICS, 0, done);

	command->sqe.fctype = type;
	command->sqe.property.ofst = offset;
	command->sqe.property.value = value;
	submit(host, command);
}

static void enabled(struct sim_queue *queue, struct sim_command *command)
{
	if (!has_succeeded(queue, command))
		return;
	queue->host->phase = SIM_READY;
	for (unsigned log = 0; log < SIM_LOGS; log++) {
		queue->host->log_read_at[log] = sim_moment();
		queue->host->must_read_log[log] = false;
	}
	sim_turn(&queue->host->cache_off, SIM_OFF);
}

void sim_admin_enable(struct sim_host *host)
{
	host->phase = SIM_STARTING;
	access_register(host, NVL_FC_PROPERTY_SET, NVL_REG_CC, NVL_CC_ENABLE | NVL_CC_ENTRY_SIZES, enabled);
}

static void forget_io_queues(struct sim_host *host)
{
	for (struct sim_queue *queue = host->queues + 1; queue < host->queues + SIM_QUEUES; queue++) {
		sim_require(queue->phase != SIM_LIVE || queue->wire->target_closed,
			    "a reset or shutdown has ended with connection %u open", queue->wire->serial);
		if (queue->wire)
			sim_queue_close(queue, 0);
	}
}

static void finish_shutdown(struct sim_host *host, bool fatal)
{
	forget_io_queues(host);
	sim_note(SIM_SHUTDOWN, host->index, fatal);
	if (fatal)
		sim_require(sim_subsystem_failed_since(host->subsystem, host->phase_began),
			    "a shutdown failed though no disk did");
	else if (sim_subsystem_check_durable(host->subsystem, &host->at_shutdown, host->phase_began,
					     "on the media after a shutdown"))
		sim_note(SIM_DURABLE_BY_SHUTDOWN, host->index, 0);
	sim_host_drop(host, false);
}

static void status_read(struct sim_queue *queue, struct sim_command *command)
{
	struct sim_host *host = queue->host;

	if (!has_succeeded(queue, command))
		return;
	if (host->phase == SIM_RESETTING && !(command->result & NVL_CSTS_READY)) {
		sim_note(SIM_CONTROLLER_RESET, host->index, 0);
		forget_io_queues(host);
		sim_admin_enable(host);
	} else if ((command->result & NVL_CSTS_SHUTDOWN) == NVL_CSTS_SHUT_DOWN) {
		finish_shutdown(host, command->result & NVL_CSTS_FATAL);
	} else {
		host->poll_pause = NVL_MIN(2 * host->poll_pause, POLL_PAUSE_MAX);
		host->poll_due = sim_now + host->poll_pause;
	}
}

/* A reset ends the event requests without a completion. */
static void disabling(struct sim_queue *queue, struct sim_command *command)
{
	struct sim_host *host = queue->host;

	if (!has_succeeded(queue, command))
		return;
	host->poll_due = sim_now;
	for (unsigned slot = 0; host->phase == SIM_RESETTING && slot < SIM_QUEUE_SIZE; slot++) {
		if (queue->commands[slot] && queue->commands[slot]->sqe.opcode == NVL_OPC_ASYNC_EVENT) {
			sim_command_free(queue->commands[slot]);
			queue->commands[slot] = NULL;
			queue->outstanding--;
			host->event_requests--;
		}
	}
}

void sim_admin_disable(struct sim_host *host, enum sim_host_phase phase)
{
	host->phase = phase;
	host->phase_began = sim_moment();
	host->at_shutdown = sim_floors;
	host->poll_due = SIM_NEVER;
	host->poll_pause = 20 * USEC;
	sim_turn(&host->cache_off, SIM_CHANGING);
	access_register(host, NVL_FC_PROPERTY_SET, NVL_REG_CC,
			NVL_CC_ENTRY_SIZES |
				(phase == SIM_RESETTING ? 0 : NVL_CC_ENABLE | NVL_CC_SHUTDOWN_NORMAL),
			disabling);
}

static void kept_alive(struct sim_queue *queue, struct sim_command *command)
{
	if (has_succeeded(queue, command))
		sim_note(SIM_KEEP_ALIVE, queue->host->index, 0);
}

static const uint8_t log_pages[SIM_LOGS] = { NVL_PAGE_CHANGED_NS, NVL_PAGE_ANA, NVL_PAGE_RESERVATION };

static enum sim_log log_of(uint8_t page)
{
	return page == NVL_PAGE_ANA	      ? SIM_LOG_ANA
	       : page == NVL_PAGE_RESERVATION ? SIM_LOG_RESERVATION
					      : SIM_LOG_NAMESPACES;
}

static void event_reported(struct sim_queue *queue, struct sim_command *command)
{
	queue->host->event_requests--;
	if (command->status == NVL_SC_ABORT_REQUESTED)
		return;
	sim_require(!command->status, "an event request failed with %#x", command->status);
	sim_note(SIM_NOTICE, queue->host->index, command->result);
	queue->host->must_read_log[log_of((uint8_t)(command->result >> 16))] = true;
}

static void log_read(struct sim_queue *queue, struct sim_command *command)
{
	if (command->status == NVL_SC_ABORT_REQUESTED)
		queue->host->must_read_log[log_of(command->sqe.log.lid)] = true;
	if (!has_succeeded(queue, command))
		return;
	queue->host->log_read_at[log_of(command->sqe.log.lid)] = sim_moment();
	if (command->sqe.log.lid == NVL_PAGE_ANA)
		sim_access_check_log(queue->host, command);
	if (command->sqe.log.lid == NVL_PAGE_RESERVATION)
		sim_note(SIM_RESERVATION_NOTICE, queue->host->index,
			 ((struct nvl_reservation_page *)command->data)->rnlpt);
	if (command->sqe.log.lid == NVL_PAGE_DISCOVERY)
		sim_note(SIM_DISCOVERY_LOG, queue->host->index,
			 ((struct nvl_discovery_header *)command->data)->numrec);
}

static void read_log(struct sim_host *host, uint8_t page, sim_completion *done)
{
	struct sim_command *command = sim_command_new(NVL_OPC_GET_LOG, LOG_BYTES, done);

	command->sqe.log.lid = page;
	command->sqe.log.numdl = LOG_BYTES / 4 - 1;
	submit(host, command);
}

static bool is_due(struct sim_host *host, uint64_t time)
{
	if (sim_now < time)
		sim_wake_by(&host->actor, time);
	return sim_now >= time;
}

void sim_admin_tend(struct sim_host *host)
{
	if ((host->phase == SIM_RESETTING || host->phase == SIM_SHUTTING_DOWN) &&
	    is_due(host, host->poll_due)) {
		host->poll_due = SIM_NEVER;
		access_register(host, NVL_FC_PROPERTY_GET, NVL_REG_CSTS, 0, status_read);
	}
	if (host->phase != SIM_READY)
		return;
	if (host->kato && is_due(host, host->keep_alive_due)) {
		host->keep_alive_due = sim_now + host->kato / 2;
		submit(host, sim_command_new(NVL_OPC_KEEP_ALIVE, 0, kept_alive));
	}
	for (unsigned log = 0; log < SIM_LOGS; log++) {
		if (host->must_read_log[log])
			read_log(host, host->subsystem == SIM_DISCOVERY ? NVL_PAGE_DISCOVERY : log_pages[log],
				 log_read);
		host->must_read_log[log] = false;
	}
	if (host->event_requests <= host->index && host->event_requests < NVL_EVENT_REQUESTS_MAX) {
		host->event_requests++;
		submit(host, sim_command_new(NVL_OPC_ASYNC_EVENT, 0, event_reported));
	}
}

static void learn(struct sim_host *host, uint16_t cid, enum abort_fact fact)
{
	uint8_t facts = host->abort_facts[cid / SIM_QUEUE_SIZE] |= fact;

	sim_require(facts != (SAID_ABORTED | WAS_NOT_ABORTED) && facts != (SAID_NOT_ABORTED | WAS_ABORTED),
		    "Abort did not tell the truth about command %#x of host %u", cid, host->index);
}

void sim_admin_check_abort(struct sim_host *host, const struct sim_command *completed)
{
	bool aborted = completed->status == NVL_SC_ABORT_REQUESTED;

	sim_require(!aborted || completed->abort_sent, "command %#x was aborted unasked", completed->sqe.cid);
	learn(host, completed->sqe.cid, aborted ? WAS_ABORTED : WAS_NOT_ABORTED);
}

static void abort_answered(struct sim_queue *queue, struct sim_command *command)
{
	bool missed = command->result & 1;

	if (command->status == NVL_SC_ABORT_LIMIT || !has_succeeded(queue, command))
		return;
	sim_note(missed ? SIM_ABORT_MISSES : SIM_ABORT_HITS, queue->host->index, command->sqe.cdw10);
	learn(queue->host, (uint16_t)(command->sqe.cdw10 >> 16), missed ? SAID_NOT_ABORTED : SAID_ABORTED);
}

static void abort_some(struct sim_host *host)
{
	struct sim_queue *queue = &host->queues[sim_below(host->queue_count)];

	for (uint64_t tries = sim_skewed(8); tries && queue->phase == SIM_LIVE; tries--) {
		struct sim_command *victim = queue->commands[sim_below(queue->outstanding + 1)];

		if (!victim || victim->abort_sent)
			continue;

		struct sim_command *command = sim_command_new(NVL_OPC_ABORT, 0, abort_answered);

		victim->abort_sent = true;
		command->sqe.cdw10 = (uint32_t)victim->sqe.cid << 16 | queue->qid;
		submit(host, command);
	}
}

static void cache_switched(struct sim_queue *queue, struct sim_command *command)
{
	if (has_succeeded(queue, command) && queue->host->phase == SIM_READY)
		sim_turn(&queue->host->cache_off, command->sqe.cdw11 ? SIM_OFF : SIM_ON);
}

static void switch_cache(struct sim_host *host)
{
	struct sim_command *command = sim_command_new(NVL_OPC_SET_FEATURES, 0, cache_switched);

	command->sqe.cdw10 = NVL_FEAT_WRITE_CACHE;
	command->sqe.cdw11 = host->cache_off.position == SIM_ON;
	sim_turn(&host->cache_off, SIM_CHANGING);
	submit(host, command);
}

static void namespace_identified(struct sim_queue *queue, struct sim_command *command)
{
	const struct sim_volume *volume = &sim_config.volumes[command->sqe.nsid - 1];
	const struct sim_switch *visible = &volume->visible[queue->host->index];
	uint64_t blocks = ((struct nvl_id_ns *)command->data)->nsze;

	if (!has_succeeded(queue, command))
		return;
	if (volume->subsystem != queue->host->subsystem ||
	    (sim_stayed(visible, SIM_OFF, command->began) && volume->attached.position != SIM_CHANGING) ||
	    sim_stayed(&volume->attached, SIM_OFF, command->began))
		sim_require(nvl_all_zero(command->data, command->len), "Identify shows an absent namespace");
	else if (sim_stayed(&volume->attached, SIM_ON, command->began) &&
		 sim_stayed(visible, SIM_ON, command->began) && volume->resized_at < command->began)
		sim_require(blocks == volume->blocks, "Identify gives a wrong size for volume %u",
			    volume->index);
}

static void identify_namespace(struct sim_host *host)
{
	struct sim_command *command =
		sim_command_new(NVL_OPC_IDENTIFY, NVL_IDENTIFY_SIZE, namespace_identified);

	command->sqe.cdw10 = NVL_CNS_NS;
	command->sqe.nsid = (uint32_t)sim_between(1, sim_config.volume_count);
	submit(host, command);
}

void sim_admin_submit_any(struct sim_host *host)
{
	uint64_t choice = sim_below(12);

	if (host->queues[0].outstanding >= CASUAL_COMMANDS_MAX)
		return;
	if (host->subsystem == SIM_DISCOVERY)
		read_log(host, NVL_PAGE_DISCOVERY, log_read);
	else if (choice == 0 && host->cache_off.position != SIM_CHANGING)
		switch_cache(host);
	else if (choice == 1)
		read_log(host, (uint8_t)SIM_PICK(NVL_PAGE_ERRORS, NVL_PAGE_HEALTH), plain_done);
	else if (choice == 2)
		identify_namespace(host);
	else
		abort_some(host);
}
