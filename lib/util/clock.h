/* The only source of time, so that a test can link its own. */
#pragma once

#include "util/base.h"

#include <time.h>

/* Monotonic nanoseconds. */
uint64_t nvl_clock_now(void);

/* Sleeps. Never call it on a reactor. */
void nvl_clock_sleep(uint64_t duration);

/* Evaluates `condition` at growing intervals until it is true or `timeout` has passed, and returns its last
 * value. The condition may poll, and so have side effects. */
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
