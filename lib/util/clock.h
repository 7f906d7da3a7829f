/* The only source of time, so that a test can link its own. */
#pragma once

#include "util/base.h"

#include <time.h>

/* Monotonic nanoseconds. */
uint64_t nvl_clock_now(void);

/* Lets time pass. For threads that may block: never call it on a reactor. */
void nvl_clock_sleep(uint64_t duration);

/* Checks `condition` at growing intervals until it holds or `timeout` has passed. Gives its last value. */
#define nvl_wait_until(condition, timeout)                                                                   \
	({                                                                                                   \
		uint64_t nvl_deadline = nvl_clock_now() + (timeout), nvl_pause = 20 * USEC;                  \
		bool nvl_held;                                                                               \
		while (!(nvl_held = (condition)) && nvl_clock_now() < nvl_deadline) {                        \
			nvl_clock_sleep(nvl_pause);                                                          \
			nvl_pause = NVL_MIN(2 * nvl_pause, 5 * MSEC);                                        \
		}                                                                                            \
		nvl_held;                                                                                    \
	})

static inline struct timespec nvl_timespec(uint64_t time)
{
	return (struct timespec){ .tv_sec = (time_t)(time / SEC), .tv_nsec = (long)(time % SEC) };
}
