/* A reactor's own thread: when it spins, when it sleeps, and when it stands aside for a borrower. */
#include "reactor/pace.h"

#include "env/env.h"
#include "reactor/chore.h"
#include "reactor/workers.h"
#include "util/clock.h"
#include "util/wait.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

_Thread_local bool nvl_on_reactor;

static void sleep_for(struct nvl_reactor *reactor, uint64_t longest)
{
	struct pollfd fds[NVL_WATCHED_MAX];
	uint64_t timeout = nvl_until_timer(reactor, longest);
	unsigned count = 1 + nvl_watch_sources(reactor, fds + 1, NVL_WATCHED_MAX - 1);

	fds[0] = (struct pollfd){ .fd = reactor->mailbox.wake_fd, .events = POLLIN };
	if (nvl_mailbox_begin_sleep(&reactor->mailbox))
		nvl_wait(fds, count, timeout);
	nvl_mailbox_end_sleep(&reactor->mailbox, fds[0].revents);
}

void nvl_reactor_wait(struct nvl_reactor *reactor, enum nvl_progress progress, uint64_t last_work,
		      uint64_t longest)
{
	uint64_t quiet = reactor->now - last_work;

	nvl_assert_on_reactor(reactor);
	if (quiet >= NVL_SPIN_MAX)
		sleep_for(reactor, NVL_MIN(longest, nvl_longest_sleep(progress, quiet)));
}

static void note_loan_request(struct nvl_msg *msg)
{
	nvl_container_of(msg, struct nvl_loan, request)->requested = true;
}

void nvl_reactor_borrow(struct nvl_reactor *reactor)
{
	nvl_assert_may_block();
	TEMP_FAILURE_RETRY(sem_wait(&reactor->loan.vacant));
	nvl_post(reactor, &reactor->loan.request, note_loan_request);
	TEMP_FAILURE_RETRY(sem_wait(&reactor->loan.parked));
	nvl_reactor_set_current(reactor);
}

void nvl_reactor_give_back(struct nvl_reactor *reactor)
{
	nvl_assert_on_reactor(reactor);
	nvl_reactor_set_current(NULL);
	sem_post(&reactor->loan.returned);
	sem_post(&reactor->loan.vacant);
}

static NVL_COLD void park(struct nvl_reactor *reactor)
{
	reactor->loan.requested = false;
	sem_post(&reactor->loan.parked);
	TEMP_FAILURE_RETRY(sem_wait(&reactor->loan.returned));
	reactor->now = nvl_clock_now();
}

static void *run_reactor(void *arg)
{
	struct nvl_reactor *reactor = arg;
	enum nvl_progress progress = NVL_IDLE;

	nvl_on_reactor = true;
	nvl_reactor_set_current(reactor);
	nvl_env_enter_core(&reactor->core.cpus);
	nvl_store(reactor->tid, gettid());
	while (!reactor->stopping) {
		uint64_t previous_turn = reactor->now;
		bool had_worked = progress == NVL_WORKED;

		progress = nvl_reactor_turn(reactor);
		if (had_worked)
			nvl_count(reactor->busy_time, reactor->now - previous_turn);

		uint64_t longest = nvl_pace_after(&reactor->pace, progress, reactor->now);

		if (longest)
			sleep_for(reactor, longest);
		else if (unlikely(reactor->loan.requested))
			park(reactor);
	}
	nvl_env_leave_core();
	return NULL;
}

static void mark_stopping(struct nvl_reactor *reactor, NVL_UNUSED void *arg)
{
	reactor->stopping = true;
}

static void stop_threads(struct nvl_reactors *reactors)
{
	nvl_reactors_call(reactors, mark_stopping, NULL);
	for (unsigned i = 0; i < reactors->count; i++) {
		if (reactors->at[i]->adopted)
			TEMP_FAILURE_RETRY(sem_wait(&reactors->at[i]->adopter_left));
		else
			pthread_join(reactors->at[i]->thread, NULL);
	}
	nvl_reactors_set_started(reactors, false);
}

void nvl_reactors_stop(struct nvl_reactors *reactors)
{
	stop_threads(reactors);
	nvl_spawner_release();
}

void nvl_reactor_vacate(struct nvl_reactor *reactor)
{
	stop_threads(&(struct nvl_reactors){ .count = 1, .at = { reactor } });
	sem_init(&reactor->adopter_left, 0, 0);
	reactor->stopping = false;
	reactor->adopted = true;
	nvl_store(reactor->started, true);
}

static bool prepare_memory(struct nvl_reactors *reactors)
{
	reactors->trimmer = malloc(sizeof(*reactors->trimmer));
	if (!reactors->trimmer)
		return false;
	nvl_workers_init(reactors->trimmer, "nvl-trim", 1, nvl_chore_run);
	for (unsigned i = 0; i < reactors->count; i++)
		reactors->at[i]->pool.trimmer = reactors->trimmer;
	nvl_reactors_share_memory(reactors);
	return true;
}

int nvl_reactors_start(struct nvl_reactors *reactors, struct nvl_error *err)
{
	if (!prepare_memory(reactors))
		return nvl_fail_no_memory(err);

	int rc = nvl_spawner_hold();

	if (rc)
		return nvl_fail(err, -rc, "cannot start a thread: %m");
	for (unsigned i = 0; i < reactors->count; i++) {
		struct nvl_reactor *reactor = reactors->at[i];
		char name[16];

		snprintf(name, sizeof(name), "reactor_%u", reactor->core.id);
		sem_init(&reactor->loan.vacant, 0, 1);
		sem_init(&reactor->loan.parked, 0, 0);
		sem_init(&reactor->loan.returned, 0, 0);
		rc = nvl_env_start_thread(&reactor->thread, name, run_reactor, reactor);

		if (rc) {
			struct nvl_reactors started = *reactors;

			started.count = i;
			nvl_reactors_stop(&started);
			return nvl_fail(err, -rc, "cannot start the reactor of core %u: %m",
					reactor->core.id);
		}
	}
	nvl_reactors_set_started(reactors, true);
	nvl_reactors_sync(reactors);
	return 0;
}
