/* The bits of the Critical Warning field, in words. */
#pragma once

#include "util/base.h"

#define NVL_WARNING_BITS 8U

/* Entry N names bit N, for results and metrics. */
extern const char *const nvl_warning_names[NVL_WARNING_BITS];

/* Logs each warning that has come or gone. `kind` is a noun, such as "drive". */
void nvl_log_warnings(const char *kind, const char *name, uint8_t before, uint8_t now);
