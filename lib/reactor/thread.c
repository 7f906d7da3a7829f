/* A reactor's own thread: when it spins, when it sleeps, and when it stands aside for a borrower. */
#include "reactor/reactor.h"

#include "env/env.h"
#include "util/clock.h"

#include <stdio.h>
#include <unistd.h>

/* Work that comes at least this often keeps a reactor spinning. */
#define SPIN_MAX (1 * MSEC)
/* Short sleeps in a row that start the spinning: a Keep Alive now and then must not. */
#define SHORT_SLEEPS_TO_SPIN 2
/* While a disk is slow, naps grow with the wait, and add at most an eighth to it. */
#define NAP_FRACTION 8
#define NAP_MAX (2 * MSEC)
#define SLEEP_MAX (60 * SEC)
#define WATCHED_MAX 512

static void sleep_for(struct nvl_reactor *reactor, uint64_t longest)
{
	struct pollfd fds[WATCHED_MAX];
	const struct nvl_timer *timer = reactor->timers.first;
	unsigned count = 1;

	if (timer)
		longest = NVL_MIN(longest, timer->due - NVL_MIN(timer->due, reactor->now));
	fds[0] = (struct pollfd){ .fd = reactor->mailbox.wake_fd, .events = POLLIN };
	nvl_list_for_each(source, &reactor->sources, struct nvl_source, link)
		count += source->watch(source, fds + count, WATCHED_MAX - count);

	struct timespec timeout = nvl_timespec(longest);

	if (nvl_mailbox_begin_sleep(&reactor->mailbox))
		ppoll(fds, count, &timeout, NULL);
	nvl_mailbox_end_sleep(&reactor->mailbox, fds[0].revents);
}

static uint64_t longest_sleep(enum nvl_progress progress, uint64_t quiet)
{
	return progress == NVL_IDLE ? SLEEP_MAX : NVL_MIN(quiet / NAP_FRACTION, NAP_MAX);
}

void nvl_reactor_wait(struct nvl_reactor *reactor, enum nvl_progress progress, uint64_t last_work,
		      uint64_t longest)
{
	uint64_t quiet = reactor->now - last_work;

	if (quiet >= SPIN_MAX)
		sleep_for(reactor, NVL_MIN(longest, longest_sleep(progress, quiet)));
}

static void note_loan_request(struct nvl_msg *msg)
{
	nvl_container_of(msg, struct nvl_loan, request)->requested = true;
}

void nvl_reactor_borrow(struct nvl_reactor *reactor)
{
	TEMP_FAILURE_RETRY(sem_wait(&reactor->loan.vacant));
	nvl_post(reactor, &reactor->loan.request, note_loan_request);
	TEMP_FAILURE_RETRY(sem_wait(&reactor->loan.parked));
}

void nvl_reactor_give_back(struct nvl_reactor *reactor)
{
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
	uint64_t last_work = 0;
	unsigned short_sleeps = 0;
	bool slept = false;

	nvl_env_enter_core(&reactor->core.cpus);
	nvl_store(reactor->tid, gettid());
	while (!reactor->stopping) {
		uint64_t previous_turn = reactor->now;
		bool had_worked = progress == NVL_WORKED;

		progress = nvl_reactor_turn(reactor);
		if (had_worked)
			nvl_count(reactor->busy_time, reactor->now - previous_turn);

		uint64_t quiet = reactor->now - last_work;

		if (progress == NVL_WORKED) {
			if (slept)
				short_sleeps = quiet < SPIN_MAX ? short_sleeps + 1 : 0;
			slept = false;
			last_work = reactor->now;
			if (unlikely(reactor->loan.requested))
				park(reactor);
		} else if (quiet >= SPIN_MAX ||
			   (progress == NVL_IDLE && short_sleeps < SHORT_SLEEPS_TO_SPIN)) {
			sleep_for(reactor, longest_sleep(progress, quiet));
			slept = true;
		}
	}
	nvl_env_leave_core();
	return NULL;
}

static void mark_stopping(struct nvl_reactor *reactor, NVL_UNUSED void *arg)
{
	reactor->stopping = true;
}

void nvl_reactors_stop(struct nvl_reactors *reactors)
{
	nvl_reactors_call(reactors, mark_stopping, NULL);
	for (unsigned i = 0; i < reactors->count; i++)
		pthread_join(reactors->at[i]->thread, NULL);
}

int nvl_reactors_start(struct nvl_reactors *reactors, struct nvl_error *err)
{
	for (unsigned i = 0; i < reactors->count; i++) {
		struct nvl_reactor *reactor = reactors->at[i];
		char name[16];

		snprintf(name, sizeof(name), "reactor_%u", reactor->core.id);
		sem_init(&reactor->loan.vacant, 0, 1);
		sem_init(&reactor->loan.parked, 0, 0);
		sem_init(&reactor->loan.returned, 0, 0);

		int rc = nvl_env_start_thread(&reactor->thread, name, run_reactor, reactor);

		if (rc) {
			struct nvl_reactors started = *reactors;

			started.count = i;
			nvl_reactors_stop(&started);
			return nvl_fail(err, -rc, "cannot start the reactor of core %u: %m",
					reactor->core.id);
		}
	}
	nvl_reactors_sync(reactors);
	return 0;
}
