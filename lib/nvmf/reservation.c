#include "nvmf/reservation.h"

#define CONFLICT NVL_SC_RESERVATION_CONFLICT

static bool all_hold(uint8_t type)
{
	return type >= NVL_WRITE_EXCLUSIVE_ALL_REGISTRANTS;
}

static bool admits_registrants(uint8_t type)
{
	return type >= NVL_WRITE_EXCLUSIVE_REGISTRANTS_ONLY;
}

static bool admits_readers(uint8_t type)
{
	return type % 2; /* the Write Exclusive ones */
}

const struct nvl_registrant *nvl_reservation_find(const struct nvl_reservation *state,
						  const struct nvl_uuid *host)
{
	for (unsigned i = 0; i < state->count; i++)
		if (nvl_uuid_equal(&state->registrants[i].host, host))
			return &state->registrants[i];
	return NULL;
}

bool nvl_reservation_is_held_by(const struct nvl_reservation *state, const struct nvl_uuid *host)
{
	if (all_hold(state->type))
		return nvl_reservation_find(state, host);
	return state->type && nvl_uuid_equal(&state->holder, host);
}

uint16_t nvl_reservation_check(const struct nvl_reservation *state, const struct nvl_uuid *host, bool writes,
			       uint64_t received_at)
{
	for (unsigned i = 0; received_at <= state->aborted_at && i < state->aborted_count; i++)
		if (nvl_uuid_equal(&state->aborted[i], host))
			return NVL_SC_PREEMPTED;
	if (!state->type || (!writes && admits_readers(state->type)))
		return NVL_SC_SUCCESS;
	if (admits_registrants(state->type))
		return nvl_reservation_find(state, host) ? NVL_SC_SUCCESS : CONFLICT;
	return nvl_uuid_equal(&state->holder, host) ? NVL_SC_SUCCESS : CONFLICT;
}

static void reserve(struct nvl_reservation *state, uint8_t type, const struct nvl_uuid *holder)
{
	state->type = type;
	state->holder = type && !all_hold(type) ? *holder : (struct nvl_uuid){ 0 };
}

static void release(struct nvl_reservation *state, struct nvl_reservation_change *change)
{
	if (admits_registrants(state->type))
		change->for_remaining = NVL_RESERVATION_RELEASED;
	reserve(state, NVL_UNRESERVED, NULL);
}

static void remove_at(struct nvl_reservation *state, size_t index)
{
	state->count--;
	memmove(&state->registrants[index], &state->registrants[index + 1],
		(state->count - index) * sizeof(*state->registrants));
}

/* Linux's IOC_PR_REGISTER has SCSI's rules: a new key of 0 unregisters, and with PR_FL_IGNORE_KEY the call
 * works whatever came before. Linux does not always choose the action that would do that. It always asks for
 * persistence, so other commands keep the specification's rules. */
static bool may_be_linux_ioctl(const struct nvl_sqe *cmd)
{
	return NVL_RESERVATION_PERSISTENCE(cmd->cdw10) == NVL_PERSISTENCE_ON;
}

static unsigned meant_action(const struct nvl_reservation_change *change)
{
	unsigned action = NVL_RESERVATION_ACTION(change->cmd->cdw10);

	if (!may_be_linux_ioctl(change->cmd) || (action != NVL_REGISTER && action != NVL_REPLACE))
		return action;
	if (!change->keys.nrkey)
		return NVL_UNREGISTER;
	return change->cmd->cdw10 & NVL_RESERVATION_IGNORE_KEY ? NVL_REPLACE : action;
}

static uint16_t change_registration(struct nvl_reservation *state, struct nvl_reservation_change *change)
{
	const struct nvl_registrant *known = nvl_reservation_find(state, &change->host);
	unsigned action = meant_action(change);
	size_t index = known ? (size_t)(known - state->registrants) : state->count;
	bool ignores_key = change->cmd->cdw10 & NVL_RESERVATION_IGNORE_KEY;

	if (action > NVL_REPLACE || (action != NVL_UNREGISTER && !change->keys.nrkey))
		return NVL_SC_INVALID_FIELD;
	if (action == NVL_REGISTER ? known && known->key != change->keys.nrkey
				   : !ignores_key && (!known || known->key != change->keys.crkey))
		return CONFLICT;
	if (action == NVL_UNREGISTER) {
		if (!known)
			return may_be_linux_ioctl(change->cmd) ? NVL_SC_SUCCESS : CONFLICT;
		if (nvl_reservation_is_held_by(state, &change->host) &&
		    (!all_hold(state->type) || state->count == 1))
			release(state, change);
		remove_at(state, index);
	} else if (index == NVL_REGISTRANTS_MAX) {
		return NVL_SC_INTERNAL;
	} else {
		state->registrants[index] = (struct nvl_registrant){ change->host, change->keys.nrkey };
		state->count += !known;
	}
	state->generation++;
	return NVL_SC_SUCCESS;
}

/* Key 0 stands for every key. Returns how many hosts have it. */
static unsigned remove_by_key(struct nvl_reservation *state, struct nvl_reservation_change *change,
			      bool spare_issuer)
{
	bool aborts = NVL_RESERVATION_ACTION(change->cmd->cdw10) == NVL_PREEMPT_AND_ABORT;
	unsigned matches = 0;

	if (aborts) {
		state->aborted_at = change->now;
		state->aborted_count = 0;
	}
	for (unsigned i = state->count; i--;) {
		const struct nvl_registrant *registrant = &state->registrants[i];

		if (change->keys.prkey && registrant->key != change->keys.prkey)
			continue;
		matches++;
		if (spare_issuer && nvl_uuid_equal(&registrant->host, &change->host))
			continue;
		if (aborts)
			state->aborted[state->aborted_count++] = registrant->host;
		remove_at(state, i);
	}
	change->for_removed = NVL_REGISTRATION_PREEMPTED;
	return matches;
}

static uint16_t preempt(struct nvl_reservation *state, struct nvl_reservation_change *change, uint8_t type)
{
	const struct nvl_registrant *holder = nvl_reservation_find(state, &state->holder);
	bool takes_over =
		all_hold(state->type) ? !change->keys.prkey : holder && holder->key == change->keys.prkey;

	if (takes_over ? !type || type > NVL_EXCLUSIVE_ACCESS_ALL_REGISTRANTS : !change->keys.prkey)
		return NVL_SC_INVALID_FIELD;
	if (!remove_by_key(state, change, takes_over) && state->type)
		return CONFLICT;
	if (takes_over && type != state->type)
		change->for_remaining = NVL_RESERVATION_RELEASED;
	if (takes_over)
		reserve(state, type, &change->host);
	else if (!state->count)
		reserve(state, NVL_UNRESERVED, NULL);
	state->generation++;
	return NVL_SC_SUCCESS;
}

static uint16_t acquire(struct nvl_reservation *state, struct nvl_reservation_change *change, uint8_t type)
{
	if (!type || type > NVL_EXCLUSIVE_ACCESS_ALL_REGISTRANTS)
		return NVL_SC_INVALID_FIELD;
	if (state->type && (state->type != type || !nvl_reservation_is_held_by(state, &change->host)))
		return CONFLICT;
	reserve(state, type, &change->host);
	return NVL_SC_SUCCESS;
}

static uint16_t release_or_clear(struct nvl_reservation *state, struct nvl_reservation_change *change,
				 uint8_t type)
{
	if (NVL_RESERVATION_ACTION(change->cmd->cdw10) == NVL_CLEAR) {
		reserve(state, NVL_UNRESERVED, NULL);
		state->count = 0;
		state->generation++;
		change->for_removed = NVL_RESERVATION_PREEMPTED;
	} else if (nvl_reservation_is_held_by(state, &change->host)) {
		if (type != state->type)
			return NVL_SC_INVALID_FIELD;
		release(state, change);
	}
	return NVL_SC_SUCCESS;
}

uint16_t nvl_reservation_apply(struct nvl_reservation *state, struct nvl_reservation_change *change)
{
	const struct nvl_sqe *cmd = change->cmd;
	const struct nvl_registrant *issuer = nvl_reservation_find(state, &change->host);
	unsigned action = NVL_RESERVATION_ACTION(cmd->cdw10);
	uint8_t type = NVL_RESERVATION_TYPE(cmd->cdw10);

	if (cmd->opcode == NVL_OPC_REGISTER)
		return change_registration(state, change);
	if (cmd->cdw10 & NVL_RESERVATION_IGNORE_KEY ||
	    action > (cmd->opcode == NVL_OPC_ACQUIRE ? (unsigned)NVL_PREEMPT_AND_ABORT : (unsigned)NVL_CLEAR))
		return NVL_SC_INVALID_FIELD;
	if (!issuer || issuer->key != change->keys.crkey)
		return CONFLICT;
	if (cmd->opcode == NVL_OPC_RELEASE)
		return release_or_clear(state, change, type);
	return action == NVL_ACQUIRE ? acquire(state, change, type) : preempt(state, change, type);
}
