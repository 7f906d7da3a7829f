/* Whether the user has asked fio to stop. A job's own `terminate` is also set at its normal end. */
#pragma once

#include <stdbool.h>

/* Call it once, after fio has set its handlers of SIGINT and SIGTERM. They go on working. */
void interrupt_watch(void);
bool interrupt_has_come(void);
