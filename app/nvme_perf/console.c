#include "console.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#define CLEAR_LINE "\r\033[K"

static bool status_is_shown;

void console_clear_status(void)
{
	if (__atomic_exchange_n(&status_is_shown, false, __ATOMIC_ACQ_REL))
		fputs(CLEAR_LINE, stderr);
}

void console_log(NVL_UNUSED void *context, enum nvl_log_level level, const char *line)
{
	console_clear_status();
	fprintf(stderr, "nvme_perf: %s%s\n", level == NVL_LOG_WARNING ? "warning: " : "", line);
}

void console_status(const char *format, ...)
{
	bool in_place = isatty(STDERR_FILENO);
	char line[128];
	va_list args;

	va_start(args, format);
	vsnprintf(line, sizeof(line), format, args);
	va_end(args);
	fprintf(stderr, in_place ? CLEAR_LINE "%s" : "%s\n", line);
	nvl_store(status_is_shown, in_place);
}
