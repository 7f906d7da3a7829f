/* The RPC methods: tables, thin over lib/target. The server and configuration files both call them. */
#pragma once

#include "jsonrpc/params.h"
#include "jsonrpc/server.h"
#include "target/target.h"
#include "util/log.h"

#define NVL_CONFIG_FILE_MAX (64 * MIB)

struct nvl_rpc {
	struct nvl_target *target;
	struct nvl_rpc_server *server;
	char *allowed;		      /* comma-separated methods that clients may call; NULL for all */
	struct json_object *settings; /* for each method that sets options, all that it was given */
	struct nvl_config_file *file; /* whose second half waits for framework_start_init */
	struct nvl_state *state;      /* NULL without a state file */
	struct nvl_retries *retries;  /* NULL unless the state file had to wait for Ceph */
	enum nvl_log_level levels[2]; /* as log_set_level and log_set_print_level last set them */
};

struct nvl_rpc *nvl_rpc_create(struct nvl_target *target);
void nvl_rpc_destroy(struct nvl_rpc *rpc);
int nvl_rpc_listen(struct nvl_rpc *rpc, const char *path, const char *allowed, struct nvl_error *err);

/* As the control thread. Loading runs the file's start-up methods; the rest follows when the target starts.
 */
int nvl_rpc_load_file(struct nvl_rpc *rpc, const char *path, bool ignore_errors, struct nvl_error *err);
int nvl_rpc_use_state_file(struct nvl_rpc *rpc, const char *path, bool *found, struct nvl_error *err);
int nvl_rpc_start_target(struct nvl_rpc *rpc, struct nvl_error *err);

/* See nvl_config_check. */
int nvl_rpc_check_file(const char *path, void (*report)(void *context, const char *mistake), void *context,
		       struct nvl_error *err);
