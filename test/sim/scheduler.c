#include "scheduler.h"

#include "random.h"
#include "reactor/reactor.h"
#include "trace.h"
#include "util/clock.h"

#define STEP_TIME_MAX (3 * USEC)
#define PREEMPTION_MAX (200 * USEC)
#define NESTING_MAX 3
#define READY_MAX 64

uint64_t sim_random_state, sim_now;

static struct nvl_list actors;
static struct sim_actor *current; /* NULL for the control thread */
static unsigned preemption_odds, nesting, locks_held;
static uint32_t last_moment;
static uint64_t time_preempted, preempted_at, stalls_before, stall_began, stall_length;
static const pthread_mutex_t *ignored_locks[2];

void sim_scheduler_reset(void)
{
	nvl_list_init(&actors);
	sim_now = SIM_START;
	last_moment = 0;
	time_preempted = stalls_before = stall_began = stall_length = 0;
	preemption_odds = (unsigned)SIM_PICK(0, 3, 10, 40);
	sim_ignore_locks(NULL, NULL);
}

uint32_t sim_moment(void)
{
	return ++last_moment;
}

void sim_actor_start(struct sim_actor *actor, void (*step)(struct sim_actor *))
{
	*actor = (struct sim_actor){ .due = SIM_NEVER, .step = step };
	nvl_list_append(&actors, &actor->link);
}

/* One of those that are due. If there is none, time goes on to the next that is, or to `deadline`. */
static struct sim_actor *choose(uint64_t deadline)
{
	struct sim_actor *ready[READY_MAX], *earliest = NULL;
	unsigned count = 0;

	nvl_list_for_each(actor, &actors, struct sim_actor, link) {
		if (actor->running)
			continue;
		if (actor->review)
			actor->review(actor);
		if (actor->due <= sim_now && count < READY_MAX) {
			ready[count++] = actor;
		} else if (actor->due < deadline) {
			deadline = actor->due;
			earliest = actor;
		}
	}
	if (count)
		return ready[sim_below(count)];
	sim_now = deadline;
	return earliest;
}

static void run_for(uint64_t duration)
{
	struct sim_actor *interrupted = current;
	const struct nvl_reactor *interrupted_reactor = nvl_reactor_set_current(NULL);

	for (uint64_t deadline = sim_now + duration; sim_now < deadline;) {
		struct sim_actor *actor = current = choose(deadline);

		if (!actor)
			break;
		actor->due = SIM_NEVER;
		/* Any other actor is never interrupted, and may free itself. */
		if (actor->preemptible) {
			actor->running = true;
			actor->step(actor);
			actor->running = false;
		} else {
			actor->step(actor);
		}
		sim_now += sim_between(1, STEP_TIME_MAX);
	}
	current = interrupted;
	nvl_reactor_set_current(interrupted_reactor);
}

void sim_yield(void)
{
	if (locks_held || nesting == NESTING_MAX || (current && !current->preemptible) ||
	    !sim_one_in(preemption_odds))
		return;
	if (!nesting)
		preempted_at = sim_now;
	sim_note(SIM_PREEMPTION, nesting++, 0);
	run_for(sim_skewed(PREEMPTION_MAX / USEC) * USEC);
	if (!--nesting)
		time_preempted += sim_now - preempted_at;
}

uint64_t sim_time_preempted(void)
{
	return stalls_before + NVL_MIN(sim_now - stall_began, stall_length) + time_preempted +
	       (nesting ? sim_now - preempted_at : 0);
}

void sim_count_stall(uint64_t duration)
{
	stall_began = sim_now;
	stalls_before += stall_length;
	stall_length = duration;
}

uint64_t nvl_clock_now(void)
{
	return sim_now;
}

void nvl_clock_sleep(uint64_t duration)
{
	sim_require(!current, "a reactor sleeps inside its turn");
	sim_require(!locks_held, "the control thread sleeps with a lock that reactors take");
	run_for(duration);
}

void sim_ignore_locks(const pthread_mutex_t *first, const pthread_mutex_t *second)
{
	ignored_locks[0] = first;
	ignored_locks[1] = second;
}

int sim_lock(const pthread_mutex_t *lock) SIM_WRAPS(pthread_mutex_lock);
int sim_unlock(const pthread_mutex_t *lock) SIM_WRAPS(pthread_mutex_unlock);
int libc_lock(const pthread_mutex_t *lock) __asm__("__real_pthread_mutex_lock");
int libc_unlock(const pthread_mutex_t *lock) __asm__("__real_pthread_mutex_unlock");

/* Nobody is interrupted with a lock held, so the real call blocks only on a lock that is taken twice. */
int sim_lock(const pthread_mutex_t *lock)
{
	if (lock != ignored_locks[0] && lock != ignored_locks[1]) {
		sim_yield();
		locks_held++;
	}
	return libc_lock(lock);
}

int sim_unlock(const pthread_mutex_t *lock)
{
	int rc = libc_unlock(lock);

	if (lock != ignored_locks[0] && lock != ignored_locks[1]) {
		locks_held--;
		sim_yield();
	}
	return rc;
}
