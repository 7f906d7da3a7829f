/* Cores and memory: what takes the place of lib/reactor/thread.c and lib/env. */
#pragma once

#include "reactor/reactor.h"

#define SIM_REACTORS_MAX 4

struct sim_memory {
	unsigned failure_odds; /* of an allocation for buffers */
	uint32_t failed_at;    /* a moment */
	size_t taken;
	unsigned heap_failure_odds; /* of malloc and calloc */
};
extern struct sim_memory sim_memory;

/* Keeps a reactor off its core, as another program would. */
void sim_stall_reactor(unsigned index, uint64_t duration);

/* For a process without a target. The first draws how many there are; the second checks for leaks. */
void sim_start_reactors(struct nvl_reactors *reactors);
void sim_stop_reactors(struct nvl_reactors *reactors);
