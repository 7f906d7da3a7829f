/* A run's results, on stdout. */
#pragma once

#include "run.h"

void report_as_text(const struct run *run);
void report_as_json(const struct run *run);
