/* Stopping every reactor, so that one thread can read all their data. */
#pragma once

#include "reactor/reactor.h"

struct nvl_parking {
	sem_t parked, released;
	struct nvl_parking_place {
		struct nvl_msg msg;
		struct nvl_parking *parking;
		struct nvl_reactor *reactor;
	} places[NVL_MAX_REACTORS];
};

/* Each reactor stops while it delivers the messages at the start of a turn. Both calls block. */
void nvl_reactors_park(struct nvl_reactors *reactors, struct nvl_parking *parking);
void nvl_reactors_unpark(struct nvl_reactors *reactors, struct nvl_parking *parking);
