/* SIGHUP applies the file of -c again. That has a thread of its own, since the main one serves the watchdog.
 */
#pragma once

#include "options.h"

#include <pthread.h>

struct reloader {
	struct nvl_target *target;
	const struct options *options;
	pthread_t thread;
	bool has_thread, stopping;
};

/* SIGHUP must be blocked in every thread. */
void reloader_start(struct reloader *reloader, struct nvl_target *target, const struct options *options);

/* Waits for a reload that is under way. */
void reloader_stop(struct reloader *reloader);
