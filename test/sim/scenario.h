#pragma once

#include "util/base.h"

/* Runs one seed, from the target's start to its end, and returns the hash of its trace. A failure ends the
 * process. */
uint64_t sim_run(uint64_t seed, bool print_trace);

/* The same for a store of volumes; see store/scenario.c. */
uint64_t sim_run_store(uint64_t seed, bool print_trace);

/* The same for a mirror or a stripe; see array/scenario.c. */
uint64_t sim_run_array(uint64_t seed, bool print_trace);
