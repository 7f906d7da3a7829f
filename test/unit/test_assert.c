/* Each ownership rule is broken in a child process, which must abort if the build has assertions. */
#include "unit.h"

#include "reactor/reactor.h"
#include "util/clock.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static bool aborts(void (*mistake)(void))
{
	pid_t child = fork();
	int status = 0;

	if (!child) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
		close(STDERR_FILENO);
		mistake();
		_exit(0);
	}
	waitpid(child, &status, 0);
	return WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
}

static void link_twice(void)
{
	static struct nvl_list first, second, link;

	nvl_list_init(&first);
	nvl_list_init(&second);
	nvl_list_append(&first, &link);
	nvl_list_append(&second, &link);
}

static void arm_on_two_reactors(void)
{
	static struct nvl_timers first, second;
	static struct nvl_timer timer;

	nvl_timer_arm(&first, &timer, 1);
	nvl_timer_arm(&second, &timer, 1);
}

static void put_buffer_twice(void)
{
	static struct nvl_pool pool;
	static struct nvl_buf buf = { .size = 4 * KIB, .holders = 1, .pool = &pool, .free_list = pool.free };

	nvl_buf_put(&pool, &buf);
	nvl_buf_put(&pool, &buf);
}

static struct nvl_reactor own, other = { .started = true };

static void defer_from_outside(void)
{
	static struct nvl_task task;

	nvl_list_init(&other.tasks);
	nvl_defer(&other, &task);
}

static void defer_from_another_reactor(void)
{
	nvl_reactor_set_current(&own);
	defer_from_outside();
}

static void sleep_on_reactor(void)
{
	nvl_reactor_set_current(&own);
	nvl_clock_sleep(1);
}

static void forget_lock(void)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

	nvl_assert_locked(&lock);
}

TEST(a_broken_ownership_rule_aborts)
{
	if (!NVL_ASSERTIONS)
		return;
	CHECK(aborts(link_twice));
	CHECK(aborts(arm_on_two_reactors));
	CHECK(aborts(put_buffer_twice));
	CHECK(aborts(defer_from_outside));
	CHECK(aborts(defer_from_another_reactor));
	CHECK(aborts(sleep_on_reactor));
	CHECK(aborts(forget_lock));
}

TEST(the_release_build_does_not_evaluate_an_assertion)
{
	int evaluations = 0;

	nvl_assert(++evaluations);
	CHECK(evaluations == NVL_ASSERTIONS);
}
