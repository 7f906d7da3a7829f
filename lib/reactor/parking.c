#include "reactor/parking.h"

#include "util/clock.h"

#include <unistd.h>

static void stand_still(struct nvl_msg *msg)
{
	struct nvl_parking_place *place = nvl_container_of(msg, struct nvl_parking_place, msg);

	sem_post(&place->parking->parked);
	TEMP_FAILURE_RETRY(sem_wait(&place->parking->released));
	place->reactor->now = nvl_clock_now();
}

void nvl_reactors_park(struct nvl_reactors *reactors, struct nvl_parking *parking)
{
	nvl_assert_may_block();
	sem_init(&parking->parked, 0, 0);
	sem_init(&parking->released, 0, 0);
	for (unsigned i = 0; i < reactors->count; i++) {
		parking->places[i] =
			(struct nvl_parking_place){ .parking = parking, .reactor = reactors->at[i] };
		nvl_post(reactors->at[i], &parking->places[i].msg, stand_still);
	}
	for (unsigned i = 0; i < reactors->count; i++)
		TEMP_FAILURE_RETRY(sem_wait(&parking->parked));
}

void nvl_reactors_unpark(struct nvl_reactors *reactors, struct nvl_parking *parking)
{
	for (unsigned i = 0; i < reactors->count; i++)
		sem_post(&parking->released);
	nvl_reactors_sync(reactors);
}
