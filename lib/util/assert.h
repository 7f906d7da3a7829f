/* Assertions for rules that only a bug in nvlane can break. Input from a host, a file or a user is never
 * checked with one. mk/flags.mk switches them on in the debug, sanitizer, fuzz and simulator builds. */
#pragma once

#include "util/base.h"

#include <pthread.h>

#ifndef NVL_ASSERTIONS
#define NVL_ASSERTIONS 0
#endif

/* Logs the condition and aborts if it is false. The release build type-checks the condition but does not
 * evaluate it, so the condition must have no side effects. */
#define nvl_assert(condition)                                                                                \
	(NVL_ASSERTIONS && unlikely(!(condition))                                                            \
		 ? nvl_assert_failed(#condition, __FILE__, __LINE__, __func__)                               \
		 : (void)0)

/* Asserts that a mutex is locked. It cannot tell which thread has locked it. */
#define nvl_assert_locked(mutex) nvl_assert(nvl_mutex_is_locked(mutex))

/* The reactor that the calling thread runs, has borrowed, or is taking a turn of. Each turn sets it,
 * because the simulator, the fuzzers and an adopting thread run several reactors on one thread. Only builds
 * with assertions keep it up to date. */
extern _Thread_local const struct nvl_reactor *nvl_current_reactor;

/* For a function that sleeps or waits for another thread, which would stall all I/O of a reactor. */
#define nvl_assert_may_block() nvl_assert(!nvl_current_reactor)

_Noreturn NVL_COLD void nvl_assert_failed(const char *condition, const char *file, int line,
					  const char *function);
bool nvl_mutex_is_locked(const pthread_mutex_t *mutex);
