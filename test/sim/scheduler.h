/* Simulated time, and who runs next. The caller of nvl_clock_sleep is the control thread; everything else
 * is an actor that takes steps inside that call. */
#pragma once

#include "util/list.h"

#include <pthread.h>

#define SIM_START (1000 * SEC)
#define SIM_NEVER UINT64_MAX

/* Marks a function that takes the place of libc's `name`. mk/sim.mk finds these marks. */
#define SIM_WRAPS(name) __asm__("__wrap_" #name) __attribute__((used))

struct sim_actor {
	struct nvl_list link;
	uint64_t due;
	void (*step)(struct sim_actor *actor);
	/* Optional. Brings `due` up to date before each choice. */
	void (*review)(struct sim_actor *actor);
	bool preemptible, running;
};

extern uint64_t sim_now;

void sim_scheduler_reset(void);
void sim_actor_start(struct sim_actor *actor, void (*step)(struct sim_actor *));

static inline void sim_actor_stop(struct sim_actor *actor)
{
	nvl_list_remove(&actor->link);
}

static inline void sim_wake_by(struct sim_actor *actor, uint64_t time)
{
	actor->due = NVL_MIN(actor->due, time);
}

/* Perhaps lets others run, as other cores would during a system call or around a lock. */
void sim_yield(void);

/* How long some thread has been held up so in this run. Nested, that can stretch one turn to 100 ms. */
uint64_t sim_time_preempted(void);

/* Adds a long stall of a reactor to that time. */
void sim_count_stall(uint64_t duration);

/* The control thread sleeps with these two held, and no actor takes them. */
void sim_ignore_locks(const pthread_mutex_t *first, const pthread_mutex_t *second);

/* Moments order events exactly, also within one nanosecond. Each call gives a later one. */
uint32_t sim_moment(void);
#define SIM_ONGOING UINT32_MAX

/* Something that is turned on and off under traffic. While it changes, either behaviour is right. */
struct sim_switch {
	enum sim_position { SIM_OFF, SIM_CHANGING, SIM_ON } position;
	uint32_t since;
};

static inline void sim_turn(struct sim_switch *which, enum sim_position position)
{
	*which = (struct sim_switch){ position, sim_moment() };
}

static inline bool sim_stayed(const struct sim_switch *which, enum sim_position position, uint32_t since)
{
	return which->position == position && which->since < since;
}
