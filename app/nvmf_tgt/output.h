#pragma once

#include <nvlane/log.h>

/* The log handler: one timed line on stderr. */
void write_log_line(void *context, enum nvl_log_level level, const char *line);
__attribute__((format(printf, 2, 3))) void say(enum nvl_log_level level, const char *format, ...);
