#pragma once

#include <nvlane/log.h>

/* Until this call, lines are written at once. Call it while there is one thread. Returns 0 or an errno value.
 */
int start_log_writer(void);
/* Waits until all lines are written, or until stderr has stood still for a second. An exit does that too. */
void flush_log(void);
/* Waits for 20 ms at most, since hosts are waiting too. */
void flush_log_briefly(void);

/* The log handler: one timed line on stderr. */
void write_log_line(void *context, enum nvl_log_level level, const char *line);
__attribute__((format(printf, 2, 3))) void say(enum nvl_log_level level, const char *format, ...);
