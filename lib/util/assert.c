#include "util/assert.h"

#include <stdio.h>
#include <stdlib.h>

_Thread_local const struct nvl_reactor *nvl_current_reactor;

#if NVL_ASSERTIONS
/* The line goes straight to stderr, because a program may have no log handler, or one that queues lines. */
void nvl_assert_failed(const char *condition, const char *file, int line, const char *function)
{
	fprintf(stderr, "%s:%d: %s: assertion failed: %s\n", file, line, function, condition);
	abort();
}
#endif

bool nvl_mutex_is_locked(const pthread_mutex_t *mutex)
{
	if (pthread_mutex_trylock((pthread_mutex_t *)mutex))
		return true;
	pthread_mutex_unlock((pthread_mutex_t *)mutex);
	return false;
}
