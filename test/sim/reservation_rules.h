/* What the reservation commands do, written apart from the target's own rules. */
#pragma once

#include "spec/reservations.h"

/* A host gets a number when it first sends a reservation command. 0 stands for any host that has not. */
#define SIM_REGISTRANTS 100

struct sim_reservation {
	uint32_t generation;
	uint8_t type;
	uint8_t holder; /* 0 if there is none, or if every registrant is one */
	uint8_t keys[SIM_REGISTRANTS +
		     2]; /* 0 if it is not registered; two more, so that there is no padding */
};

bool sim_rules_admit(const struct sim_reservation *state, unsigned host, bool writes);
bool sim_rules_is_holder(const struct sim_reservation *state, unsigned host);

/* Returns the status. The command's type is valid, and a key that it registers is not 0. */
uint16_t sim_rules_apply(struct sim_reservation *state, unsigned host, const struct nvl_sqe *sqe,
			 struct nvl_reservation_keys keys);
