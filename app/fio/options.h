/* The engine's options in a job file. Their names are those of SPDK's plugin. */
#pragma once

#include "fio_api.h"
#include "util/error.h"

struct engine_options {
	struct thread_data *td; /* fio writes it */
	char *conf, *json_conf, *log_flags, *env_context, *rpc_socket;
	unsigned mem_mib, single_segment, initial_zone_reset, zone_append;
};

extern struct fio_option engine_option_table[];

/* The configuration file under either of its names, or NULL. */
const char *options_config_path(const struct engine_options *options);

/* Refuses a job that the engine cannot run. */
int options_check(const struct thread_data *td, struct nvl_error *err);

/* Sets the log flags, and reports the options that have no effect. One caller at a time. */
void options_apply(const struct engine_options *options);
