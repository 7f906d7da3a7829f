/* Timers, in an intrusive pairing heap: arming one never allocates. */
#pragma once

#include "util/assert.h"
#include "util/base.h"

struct nvl_timer {
	uint64_t due; /* 0 while it is not armed */
	void (*fire)(struct nvl_timer *timer);
	struct nvl_timer *child, *sibling;
	struct nvl_timer *before; /* the previous sibling, or the parent of a first child */
#if NVL_ASSERTIONS
	const struct nvl_timers *heap; /* that it was last armed in */
#endif
};

struct nvl_timers {
	struct nvl_timer *first;
};

static inline bool nvl_timer_armed(const struct nvl_timer *timer)
{
	return timer->due != 0;
}

/* Arms the timer, or moves it if it is armed. */
void nvl_timer_arm(struct nvl_timers *timers, struct nvl_timer *timer, uint64_t due);
void nvl_timer_cancel(struct nvl_timers *timers, struct nvl_timer *timer);

/* Disarms and fires every timer that is due. */
void nvl_timers_run(struct nvl_timers *timers, uint64_t now);
