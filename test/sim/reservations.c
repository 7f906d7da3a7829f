/* The reservation commands that hosts send, and the verdict on each. */
#include "host.h"

#include "history.h"
#include "random.h"
#include "trace.h"

/* So few that hosts share them. */
#define KEYS 4
#define REPORT_BYTES                                                                                         \
	(sizeof(struct nvl_reservation_status) + SIM_REGISTRANTS * sizeof(struct nvl_registrant_status))

static bool are_equal(const struct sim_reservation *one, const struct sim_reservation *other)
{
	return !memcmp(one, other, sizeof(*one));
}

static enum sim_event event_of(const struct nvl_sqe *sqe)
{
	unsigned action = NVL_RESERVATION_ACTION(sqe->cdw10);

	if (sqe->opcode == NVL_OPC_REGISTER)
		return action == NVL_UNREGISTER ? SIM_UNREGISTER : SIM_REGISTER;
	if (sqe->opcode == NVL_OPC_RELEASE)
		return action == NVL_CLEAR ? SIM_CLEAR : SIM_RELEASE;
	return action == NVL_ACQUIRE   ? SIM_ACQUIRE
	       : action == NVL_PREEMPT ? SIM_PREEMPT
				       : SIM_PREEMPT_AND_ABORT;
}

/* Hosts that have lost their registration are told, and so are registrants whose access has ended. */
static void expect_notices(const struct sim_host *issuer, const struct sim_command *command,
			   const struct sim_era *era)
{
	const struct sim_volume *volume = &sim_config.volumes[command->extent.volume];
	const struct sim_reservation *before = &era[-1].state, *after = &era->state;
	bool released = before->type >= NVL_WRITE_EXCLUSIVE_REGISTRANTS_ONLY && before->type != after->type;

	for (struct sim_host *host = sim_hosts; host < sim_hosts + sim_config.host_count; host++) {
		unsigned number = sim_registrant_of(host->began);

		if (host != issuer && before->keys[number] && (released || !after->keys[number]) &&
		    sim_stayed(&volume->visible[host->index], SIM_ON, command->began))
			sim_expect_notice(host, SIM_LOG_RESERVATION, command->began);
	}
}

/* The rules must give its status in some era and, if that is success, lead to the next one. */
static void judge_change(const struct sim_host *host, const struct sim_command *command)
{
	unsigned volume = command->extent.volume, matches = 0;
	const struct sim_era *now = sim_history_now(volume), *first = NULL;
	struct nvl_reservation_keys keys = { 0 };

	memcpy(&keys, command->data, command->len);
	for (const struct sim_era *era = sim_history_at(volume, command->began); era <= now; era++) {
		struct sim_reservation state = era->state;

		if (sim_rules_apply(&state, sim_registrant_of(host->began), &command->sqe, keys) !=
		    command->status)
			continue;
		if (command->status) {
			sim_note(SIM_RESERVATION_REFUSED, volume, command->status);
			return;
		}
		if (era < now && are_equal(&state, &era[1].state) && !matches++)
			first = era + 1;
	}
	sim_require(first, "no reservation explains status %#x of command %#x, opcode %#x, of host %u",
		    command->status, command->sqe.cid, command->sqe.opcode, host->index);
	sim_note(event_of(&command->sqe), volume, first->state.type);
	sim_history_enforce(volume, first);
	if (matches == 1)
		expect_notices(host, command, first);
}

static void judge_report(const struct sim_command *command)
{
	const struct nvl_reservation_status *status = (const void *)command->data;
	const struct nvl_registrant_status *rows = (const void *)(status + 1);
	struct sim_reservation told = { status->gen, status->rtype };
	unsigned volume = command->extent.volume;

	sim_require(!command->status && status->regctl < SIM_REGISTRANTS,
		    "a Reservation Report has status %#x, or too many hosts", command->status);
	for (unsigned i = 0; i < status->regctl; i++) {
		uint32_t id;

		memcpy(&id, rows[i].hostid, sizeof(id));
		told.keys[sim_registrant_of(id)] = (uint8_t)rows[i].rkey;
		if (rows[i].rcsts && told.type < NVL_WRITE_EXCLUSIVE_ALL_REGISTRANTS)
			told.holder = (uint8_t)sim_registrant_of(id);
	}
	sim_note(SIM_REPORT, volume, status->regctl);
	for (const struct sim_era *era = sim_history_at(volume, command->began);
	     !are_equal(&era->state, &told); era++)
		sim_require(era < sim_history_now(volume), "a Reservation Report shows what never was");
}

static void judge(struct sim_queue *queue, struct sim_command *command)
{
	if (command->status && command->status != NVL_SC_RESERVATION_CONFLICT &&
	    command->status != NVL_SC_INVALID_FIELD) {
		sim_io_judge(queue, command);
		return;
	}
	sim_require(!command->damaged && sim_access_was_open(queue->host, command),
		    "reservation command %#x has run, though it was damaged or barred", command->sqe.cid);
	if (sim_config.stopping ||
	    !sim_stayed(&sim_config.volumes[command->extent.volume].attached, SIM_ON, command->began))
		return;
	if (command->sqe.opcode == NVL_OPC_REPORT)
		judge_report(command);
	else
		judge_change(queue->host, command);
}

/* Mostly what would work in the present state. */
static struct sim_command *draw_change(const struct sim_reservation *state, unsigned host)
{
	struct nvl_reservation_keys keys = { .crkey = state->keys[host], .nrkey = sim_between(1, KEYS) };
	uint8_t opcode = (uint8_t)SIM_PICK(NVL_OPC_REGISTER, NVL_OPC_ACQUIRE, NVL_OPC_ACQUIRE,
					   NVL_OPC_ACQUIRE, NVL_OPC_RELEASE);
	uint32_t action = (uint32_t)sim_below(opcode == NVL_OPC_RELEASE ? 2 : 3), type = state->type;

	if (!keys.crkey && !sim_one_in(8)) {
		opcode = NVL_OPC_REGISTER;
		action = NVL_REGISTER;
	}
	if (sim_one_in(10))
		keys.crkey = sim_between(1, KEYS);
	if (opcode == NVL_OPC_ACQUIRE && state->type && !sim_one_in(3))
		keys.prkey = state->keys[state->holder];
	if (!type || sim_one_in(opcode == NVL_OPC_RELEASE ? 6 : 2))
		type = (uint32_t)sim_between(NVL_WRITE_EXCLUSIVE, NVL_EXCLUSIVE_ACCESS_ALL_REGISTRANTS);

	struct sim_command *command =
		sim_command_new(opcode, opcode == NVL_OPC_RELEASE ? sizeof(keys.crkey) : sizeof(keys), judge);

	command->sqe.cdw10 = action | (opcode == NVL_OPC_REGISTER ? 0 : type << 8);
	memcpy(command->data, &keys, command->len);
	return command;
}

void sim_reservation_submit_any(struct sim_queue *queue, unsigned volume)
{
	unsigned host = sim_registrant_enroll(queue->host->began);
	struct sim_command *command;

	if (host && !sim_one_in(8) && sim_config.reservation_commands++ < SIM_RESERVATION_COMMANDS) {
		command = draw_change(&sim_history_now(volume)->state, host);
	} else {
		command = sim_command_new(NVL_OPC_REPORT, REPORT_BYTES, judge);
		command->sqe.cdw10 = REPORT_BYTES / 4 - 1;
		command->sqe.cdw11 = 1; /* with 128-bit host IDs */
	}
	command->extent.volume = volume;
	command->sqe.nsid = volume + 1;
	sim_queue_submit(queue, command);
}
