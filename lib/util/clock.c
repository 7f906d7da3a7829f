#include "util/clock.h"

#include "util/assert.h"

uint64_t nvl_clock_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * SEC + (uint64_t)now.tv_nsec;
}

void nvl_clock_sleep(uint64_t duration)
{
	struct timespec span = nvl_timespec(duration);

	nvl_assert_may_block();
	nanosleep(&span, NULL);
}
