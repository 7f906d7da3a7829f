#include "reservation_rules.h"

#define CONFLICT NVL_SC_RESERVATION_CONFLICT

static const struct {
	bool all_read, registrants_write, registrants_hold;
} types[] = {
	[NVL_WRITE_EXCLUSIVE] = { true, false, false },
	[NVL_EXCLUSIVE_ACCESS] = { false, false, false },
	[NVL_WRITE_EXCLUSIVE_REGISTRANTS_ONLY] = { true, true, false },
	[NVL_EXCLUSIVE_ACCESS_REGISTRANTS_ONLY] = { false, true, false },
	[NVL_WRITE_EXCLUSIVE_ALL_REGISTRANTS] = { true, true, true },
	[NVL_EXCLUSIVE_ACCESS_ALL_REGISTRANTS] = { false, true, true },
};

bool sim_rules_is_holder(const struct sim_reservation *state, unsigned host)
{
	return state->keys[host] && (state->holder == host || types[state->type].registrants_hold);
}

bool sim_rules_admit(const struct sim_reservation *state, unsigned host, bool writes)
{
	return !state->type || sim_rules_is_holder(state, host) || (!writes && types[state->type].all_read) ||
	       (state->keys[host] && types[state->type].registrants_write);
}

static void hand_to(struct sim_reservation *state, unsigned host, uint8_t type)
{
	state->type = type;
	state->holder = types[type].registrants_hold ? 0 : (uint8_t)host;
}

/* A reservation ends with its last holder. */
static uint16_t end_generation(struct sim_reservation *state)
{
	bool is_held = false;

	for (unsigned host = 1; host < SIM_REGISTRANTS; host++)
		is_held |= sim_rules_is_holder(state, host);
	if (!is_held)
		hand_to(state, 0, NVL_UNRESERVED);
	state->generation++;
	return NVL_SC_SUCCESS;
}

static uint16_t preempt(struct sim_reservation *state, unsigned host, uint8_t type, uint64_t key)
{
	bool takes_over = types[state->type].registrants_hold
				  ? !key
				  : state->holder && state->keys[state->holder] == key;
	bool found = false;

	if (!key && !takes_over)
		return NVL_SC_INVALID_FIELD;
	for (unsigned other = 1; other < SIM_REGISTRANTS; other++) {
		if ((!key || state->keys[other] == key) && (other != host || !takes_over)) {
			state->keys[other] = 0;
			found = true;
		}
	}
	if (takes_over)
		hand_to(state, host, type);
	else if (!found && state->type)
		return CONFLICT;
	return end_generation(state);
}

uint16_t sim_rules_apply(struct sim_reservation *state, unsigned host, const struct nvl_sqe *sqe,
			 struct nvl_reservation_keys keys)
{
	unsigned action = NVL_RESERVATION_ACTION(sqe->cdw10);
	uint8_t type = NVL_RESERVATION_TYPE(sqe->cdw10), own = state->keys[host];
	bool joins = sqe->opcode == NVL_OPC_REGISTER && action == NVL_REGISTER;

	if (joins ? own && own != keys.nrkey : !own || own != keys.crkey)
		return CONFLICT;
	if (sqe->opcode == NVL_OPC_REGISTER) {
		state->keys[host] = action == NVL_UNREGISTER ? 0 : (uint8_t)keys.nrkey;
		return end_generation(state);
	}
	if (sqe->opcode == NVL_OPC_ACQUIRE && action != NVL_ACQUIRE)
		return preempt(state, host, type, keys.prkey);
	if (sqe->opcode == NVL_OPC_ACQUIRE) {
		if (state->type && (state->type != type || !sim_rules_is_holder(state, host)))
			return CONFLICT;
		hand_to(state, host, type);
	} else if (action == NVL_CLEAR) {
		memset(state->keys, 0, sizeof(state->keys));
		return end_generation(state);
	} else if (sim_rules_is_holder(state, host)) {
		if (type != state->type)
			return NVL_SC_INVALID_FIELD;
		hand_to(state, 0, NVL_UNRESERVED);
	}
	return NVL_SC_SUCCESS;
}
