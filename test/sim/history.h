/* The reservations that each namespace has had.
 *
 * They are read from the target, since a host cannot know the order of commands on several queues, nor the
 * fate of a lost one. A command may have met any that lasted into its lifetime. A host's ID is the moment
 * when its association began. */
#pragma once

#include "reservation_rules.h"

/* Hosts send no more reservation commands than this in a run. */
#define SIM_RESERVATION_COMMANDS 1000

struct sim_era {
	struct sim_reservation state;
	uint32_t ended;	     /* a moment */
	uint64_t aborted_at; /* the time of the last Preempt and Abort */
};

void sim_history_reset(void);

/* For a namespace that has just been added. */
void sim_history_restart(unsigned volume);
void sim_history_observe(unsigned volume);

/* The era that lasts, and the first that had not ended at a moment. Eras lie in a row. */
const struct sim_era *sim_history_now(unsigned volume);
const struct sim_era *sim_history_at(unsigned volume, uint32_t moment);

/* A host has been told that this era has begun. No write that only earlier ones admit may land any more. */
void sim_history_enforce(unsigned volume, const struct sim_era *era);
bool sim_history_lets_land(unsigned volume, uint32_t host_id, uint32_t began);

/* Whether the answer to "may it?" has been `answer` at some time. */
bool sim_history_has_said(bool answer, unsigned volume, uint32_t host_id, bool writes, uint32_t since);
bool sim_history_has_aborted(unsigned volume, uint32_t host_id, uint64_t sent_at);

/* A host's number in the rules. Enrolling gives 0 when they have run out. */
unsigned sim_registrant_of(uint32_t host_id);
unsigned sim_registrant_enroll(uint32_t host_id);
