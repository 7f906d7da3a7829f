#include "output.h"

#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static unsigned dropped;

/* Reactors log too, so a reader that has stopped must cost lines and not time. */
void write_log_line(void *context, enum nvl_log_level level, const char *line)
{
	struct pollfd out = { .fd = STDERR_FILENO, .events = POLLOUT };
	char text[2048], stamp[32], gap[64] = "";
	struct timespec now;
	struct tm calendar;

	(void)context;
	if (poll(&out, 1, 0) != 1) {
		__atomic_fetch_add(&dropped, 1, __ATOMIC_RELAXED);
		return;
	}

	unsigned lost = __atomic_exchange_n(&dropped, 0, __ATOMIC_RELAXED);

	if (lost)
		snprintf(gap, sizeof(gap), " (stderr was full: %u earlier lines are lost)", lost);
	clock_gettime(CLOCK_REALTIME, &now);
	strftime(stamp, sizeof(stamp), "%F %T", localtime_r(&now.tv_sec, &calendar));

	int len = snprintf(text, sizeof(text), "[%s.%06ld] %s: %.1800s%s\n", stamp, now.tv_nsec / 1000,
			   nvl_log_level_name(level), line, gap);

	if (write(STDERR_FILENO, text, (size_t)len) != len)
		__atomic_fetch_add(&dropped, 1, __ATOMIC_RELAXED);
}

void say(enum nvl_log_level level, const char *format, ...)
{
	char line[1200];
	va_list args;

	va_start(args, format);
	vsnprintf(line, sizeof(line), format, args);
	va_end(args);
	write_log_line(NULL, level, line);
}
