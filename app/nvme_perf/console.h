/* stderr: log lines, and a status line that a terminal shows in one place. From any thread. */
#pragma once

#include "util/log.h"

nvl_log_handler console_log;

void console_status(const char *format, ...) NVL_PRINTF(1);
void console_clear_status(void);
