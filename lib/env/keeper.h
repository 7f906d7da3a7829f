/* A child that shares this process's memory, and only keeps it alive across an exec.
 *
 * The last user of an address space frees it. That takes tens of milliseconds if there is an AIO context, for
 * which the kernel waits for RCU grace periods, and more for large mappings. With a keeper it happens in the
 * keeper's exit, beside the new program's start, and not in the exec. */
#pragma once

#include <sys/types.h>

/* A zeroed one stands for none. */
struct nvl_keeper {
	pid_t pid;
	int fd; /* the keeper exits when this is closed; -1 afterwards */
	void *stack;
};

/* There is no keeper if the next program needs what the mappings hold, or if no process can be started. */
void nvl_keeper_start(struct nvl_keeper *keeper);
void nvl_keeper_dismiss(struct nvl_keeper *keeper);
/* Dismisses it, and waits for its exit. */
void nvl_keeper_reap(struct nvl_keeper *keeper);
