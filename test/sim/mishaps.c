/* What hosts and their connections do wrong. */
#include "host.h"

#include "audit.h"
#include "random.h"
#include "trace.h"

#include <stdlib.h>

#define SHORT_PAUSE_MAX (50 * MSEC)
/* The target looks four times a second. */
#define GRACE (500 * MSEC)
#define LONG_PAUSE (SIM_DATA_TIMEOUT + 2 * GRACE)

enum pause_kind { WITHHOLDS_DATA, STOPS_READING, STOPS_SENDING, PAUSE_KINDS };

/* Looks at a connection near the end of its long pause. */
struct inspector {
	struct sim_actor actor;
	struct sim_queue *queue;
	uint32_t wire;
	enum pause_kind kind;
	uint64_t began;
};

static const char *const debts[] = { "withheld data", "not read", "left a PDU unfinished" };
static unsigned inspectors;

bool sim_mishaps_are_over(void)
{
	return !inspectors;
}

/* When the host began to owe what its pause keeps back; SIM_NEVER if it owes nothing. */
static uint64_t in_debt_since(const struct sim_queue *queue, enum pause_kind kind)
{
	uint64_t since = SIM_NEVER;

	if (kind == STOPS_SENDING)
		return sim_observe_partial_pdu(queue->wire) ? queue->wire->to_target.moved_at : SIM_NEVER;
	if (kind == STOPS_READING)
		return queue->wire->blocked_since ? queue->wire->blocked_since : SIM_NEVER;
	for (unsigned slot = 0; slot < SIM_QUEUE_SIZE; slot++) {
		const struct sim_command *command = queue->commands[slot];

		if (command && command->has_r2t && command->moved < command->len)
			since = NVL_MIN(since, command->asked_at);
	}
	return since;
}

static void inspect(struct sim_actor *actor)
{
	struct inspector *inspector = nvl_container_of(actor, struct inspector, actor);
	const struct sim_queue *queue = inspector->queue;

	if (queue->wire && queue->wire->serial == inspector->wire && !queue->wire->target_closed)
		sim_require(NVL_MAX(in_debt_since(queue, inspector->kind), inspector->began) >
				    sim_now - SIM_DATA_TIMEOUT - GRACE,
			    "connection %u is still open though its host has %s for too long",
			    inspector->wire, debts[inspector->kind]);
	sim_actor_stop(actor);
	free(inspector);
	inspectors--;
}

static void send_inspector(struct sim_queue *queue, enum pause_kind kind)
{
	struct inspector *inspector = malloc(sizeof(*inspector));

	sim_require(inspector, "the simulator is out of memory");
	*inspector = (struct inspector){
		.queue = queue, .wire = queue->wire->serial, .kind = kind, .began = sim_now
	};
	sim_actor_start(&inspector->actor, inspect);
	inspector->actor.due = queue->paused_until - GRACE / 2;
	inspectors++;
}

static void stop_sending_soon(struct sim_stream *stream, uint64_t until)
{
	stream->paused_until = until;
	stream->pause_at = stream->arrived + sim_skewed(4 * KIB);
}

static void pause_queue(struct sim_queue *queue)
{
	enum pause_kind kind = sim_below(PAUSE_KINDS);
	bool is_long = sim_one_in(4);

	if (!queue->qid || sim_now < queue->paused_until)
		return;
	sim_note(SIM_HOST_PAUSES, queue->wire->serial, (unsigned)is_long << 4 | kind);
	queue->at_fault |= is_long;
	queue->paused_at = sim_now;
	queue->paused_until = sim_now + (is_long ? LONG_PAUSE : sim_skewed(SHORT_PAUSE_MAX / MSEC) * MSEC);
	if (kind == WITHHOLDS_DATA)
		queue->withholds_until = queue->paused_until;
	else if (kind == STOPS_READING)
		queue->wire->to_host.paused_until = queue->paused_until;
	else
		stop_sending_soon(&queue->wire->to_target, queue->paused_until);
	if (is_long)
		send_inspector(queue, kind);
}

static void plan_cut(struct sim_wire *wire)
{
	struct sim_stream *stream = sim_one_in(2) ? &wire->to_target : &wire->to_host;

	stream->cut_at = stream->arrived + sim_skewed(32 * KIB);
}

void sim_cause_mishap(void)
{
	struct sim_host *host = &sim_hosts[sim_below(sim_config.host_count)];

	if (host->phase == SIM_DOWN)
		return;

	struct sim_queue *queue = &host->queues[sim_below(host->queue_count)];
	uint64_t choice = sim_below(20);

	if (!queue->qid && !sim_one_in(3))
		queue = &host->queues[host->queue_count - 1];
	if (!queue->wire)
		return;
	if (choice < 5) {
		sim_host_reset_queue(queue);
	} else if (choice < 11) {
		plan_cut(queue->wire);
	} else if (choice < 17) {
		pause_queue(queue);
	} else if (choice < 19 && host->phase == SIM_READY) {
		sim_admin_disable(host, choice == 17 ? SIM_RESETTING : SIM_SHUTTING_DOWN);
	} else if (choice == 19 && host->kato) {
		sim_note(SIM_HOST_VANISHES, host->index, 0);
		sim_host_drop(host, true);
	}
}
