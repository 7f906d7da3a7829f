#include "history.h"

#include "config.h"
#include "trace.h"

#define ERAS_MAX (2 * SIM_RESERVATION_COMMANDS)

static struct history {
	struct sim_era eras[ERAS_MAX];
	unsigned last, enforced;
	const struct nvl_reservation *seen;
} histories[SIM_VOLUMES];

static uint32_t host_ids[SIM_REGISTRANTS];
static unsigned host_count;

void sim_history_reset(void)
{
	host_count = 1;
	for (unsigned volume = 0; volume < SIM_VOLUMES; volume++) {
		histories[volume].last = histories[volume].enforced = 0;
		histories[volume].eras[0] = (struct sim_era){ .ended = SIM_ONGOING };
	}
}

unsigned sim_registrant_of(uint32_t host_id)
{
	for (unsigned number = 1; number < host_count; number++)
		if (host_ids[number] == host_id)
			return number;
	return 0;
}

unsigned sim_registrant_enroll(uint32_t host_id)
{
	if (!sim_registrant_of(host_id) && host_count < SIM_REGISTRANTS)
		host_ids[host_count++] = host_id;
	return sim_registrant_of(host_id);
}

static uint8_t number_of(const struct nvl_uuid *host)
{
	uint32_t id;

	memcpy(&id, host, sizeof(id));
	sim_require(!id || sim_registrant_of(id), "a host is registered that never asked for it");
	return (uint8_t)sim_registrant_of(id);
}

static void begin_era(struct history *history, const struct nvl_reservation *real)
{
	sim_require(history->last + 1 < ERAS_MAX, "a history has room for only %d reservations", ERAS_MAX);
	history->eras[history->last++].ended = sim_moment();
	history->seen = real;

	struct sim_era *era = &history->eras[history->last];

	*era = (struct sim_era){ .ended = SIM_ONGOING };
	if (!real)
		return;
	era->state = (struct sim_reservation){ real->generation, real->type, number_of(&real->holder) };
	era->aborted_at = real->aborted_at;
	for (unsigned i = 0; i < real->count; i++)
		era->state.keys[number_of(&real->registrants[i].host)] = (uint8_t)real->registrants[i].key;
}

void sim_history_restart(unsigned volume)
{
	begin_era(&histories[volume], NULL);
	sim_history_observe(volume);
}

void sim_history_observe(unsigned volume)
{
	const struct nvl_ns *ns = sim_config.volumes[volume].ns;

	if (ns && ns->reservation != histories[volume].seen)
		begin_era(&histories[volume], ns->reservation);
}

const struct sim_era *sim_history_now(unsigned volume)
{
	sim_history_observe(volume);
	return &histories[volume].eras[histories[volume].last];
}

const struct sim_era *sim_history_at(unsigned volume, uint32_t moment)
{
	const struct sim_era *era = sim_history_now(volume);

	while (era > histories[volume].eras && era[-1].ended > moment)
		era--;
	return era;
}

void sim_history_enforce(unsigned volume, const struct sim_era *era)
{
	struct history *history = &histories[volume];

	history->enforced = NVL_MAX(history->enforced, (unsigned)(era - history->eras));
}

bool sim_history_has_said(bool answer, unsigned volume, uint32_t host_id, bool writes, uint32_t since)
{
	for (const struct sim_era *era = sim_history_at(volume, since); era <= sim_history_now(volume); era++)
		if (sim_rules_admit(&era->state, sim_registrant_of(host_id), writes) == answer)
			return true;
	return false;
}

bool sim_history_lets_land(unsigned volume, uint32_t host_id, uint32_t began)
{
	const struct history *history = &histories[volume];

	if (history->enforced)
		began = NVL_MAX(began, history->eras[history->enforced - 1].ended);
	return !sim_config.volumes[volume].ns || sim_history_has_said(true, volume, host_id, true, began);
}

/* The target dates a command by the start of the turn that received it, which may be before it was sent. */
bool sim_history_has_aborted(unsigned volume, uint32_t host_id, uint64_t sent_at)
{
	unsigned host = sim_registrant_of(host_id);

	for (const struct sim_era *era = sim_history_now(volume);
	     era > histories[volume].eras && era->aborted_at + sim_time_preempted() >= sent_at; era--)
		if (era->aborted_at != era[-1].aborted_at && era[-1].state.keys[host] &&
		    !era->state.keys[host])
			return true;
	return false;
}
