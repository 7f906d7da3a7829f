/* Which job runs on which reactor, and which controllers it needs there. It is made once, from all of fio's
 * jobs, since queues are created when the configuration is loaded. */
#pragma once

#include "options.h"
#include "util/cpus.h"

/* Gives the reactors that the jobs need, and the options of the first job that names a configuration. */
int plan_make(struct nvl_cores *cores, const struct engine_options **options, struct nvl_error *err);

unsigned plan_reactor_of(const struct thread_data *td);
bool plan_uses_controller(const char *name, unsigned reactor);

/* Notes the end of a job. Returns whether no other is running or still to come. */
bool plan_end_job(const struct thread_data *td);
