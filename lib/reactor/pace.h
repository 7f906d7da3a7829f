/* When a reactor spins and when it sleeps, whichever thread takes its turns. */
#pragma once

#include "reactor/reactor.h"

/* Work that comes at least this often keeps a reactor spinning. */
#define NVL_SPIN_MAX (1 * MSEC)
/* Spinning starts after this many short sleeps in a row, so that an occasional Keep Alive does not start
 * it. */
#define NVL_SHORT_SLEEPS_TO_SPIN 2
/* While a reactor waits for a slow disk, it sleeps for an eighth of the time that it has waited so far. So
 * sleeping adds at most an eighth to the latency. */
#define NVL_NAP_FRACTION 8
#define NVL_NAP_MAX (2 * MSEC)
#define NVL_SLEEP_MAX (60 * SEC)
#define NVL_WATCHED_MAX 512

/* Stops the spinning, for I/O that takes far longer than a wake-up and whose completion wakes the reactor.
 * Other work starts the spinning again. */
static inline void nvl_pace_expect_wait(struct nvl_pace *pace)
{
	pace->short_sleeps = 0;
}

static inline uint64_t nvl_longest_sleep(enum nvl_progress progress, uint64_t quiet)
{
	return progress == NVL_IDLE ? NVL_SLEEP_MAX : NVL_MIN(quiet / NVL_NAP_FRACTION, NVL_NAP_MAX);
}

/* Returns the longest time to sleep after a turn that began at `now`, or 0 to take the next turn at once. */
static inline uint64_t nvl_pace_after(struct nvl_pace *pace, enum nvl_progress progress, uint64_t now)
{
	uint64_t quiet = now - pace->last_work;

	if (progress == NVL_WORKED) {
		if (pace->slept)
			pace->short_sleeps = quiet < NVL_SPIN_MAX ? pace->short_sleeps + 1 : 0;
		pace->slept = false;
		pace->last_work = now;
		return 0;
	}
	if (quiet < NVL_SPIN_MAX && (progress != NVL_IDLE || pace->short_sleeps >= NVL_SHORT_SLEEPS_TO_SPIN))
		return 0;
	pace->slept = true;
	return nvl_longest_sleep(progress, quiet);
}

/* Shortens a sleep so that it ends when the first timer is due. */
static inline uint64_t nvl_until_timer(const struct nvl_reactor *reactor, uint64_t longest)
{
	const struct nvl_timer *timer = reactor->timers.first;

	return timer ? NVL_MIN(longest, timer->due - NVL_MIN(timer->due, reactor->now)) : longest;
}

/* Collects the descriptors that can wake the reactor, and returns their number. */
static inline unsigned nvl_watch_sources(struct nvl_reactor *reactor, struct pollfd *fds, unsigned room)
{
	unsigned count = 0;

	nvl_list_for_each(source, &reactor->sources, struct nvl_source, link)
		count += source->watch(source, fds + count, room - count);
	return count;
}
