/* The RPC methods: tables, thin over lib/config and lib/target. The server and configuration files both call
 * them. */
#pragma once

#include "config/plan.h"
#include "jsonrpc/server.h"
#include "util/log.h"

#define NVL_UPLOADS_MAX 4U

/* A configuration file that a client is sending in pieces. */
struct nvl_upload {
	uint32_t id; /* 0 if the place is free */
	char *text;
	size_t len, room;
};

struct nvl_rpc {
	struct nvl_target *target;
	struct nvl_config *config;
	struct nvl_rpc_server *server;
	char *allowed;		      /* comma-separated methods that clients may call; NULL for all */
	struct nvl_config_file *file; /* the -c file, until framework_start_init runs the rest of it */
	bool has_restored;	      /* a state file that existed */
	bool start_failed;
	enum nvl_log_level levels[2]; /* as log_set_level and log_set_print_level last set them */
	struct nvl_upload uploads[NVL_UPLOADS_MAX];
	uint32_t last_upload;
	struct nvl_upgrader *upgrader; /* NULL unless the program has opted in; see upgrade.h */
	unsigned calls_running;	       /* changes that have begun, including those that have yielded */
	bool is_upgrading;	       /* no further change may begin */
};

/* The line lasts until the function returns. */
typedef void nvl_line_reporter(void *context, const char *line);

struct nvl_rpc *nvl_rpc_create(struct nvl_target *target);
void nvl_rpc_destroy(struct nvl_rpc *rpc);
int nvl_rpc_listen(struct nvl_rpc *rpc, const char *path, const char *allowed, struct nvl_error *err);
/* The same, with the socket and the clients of the previous program. */
int nvl_rpc_listen_on(struct nvl_rpc *rpc, struct nvl_reader saved, const char *allowed,
		      struct nvl_error *err);

/* As the control thread. Loading runs the file's start-up methods; the rest follows when the target starts.
 */
int nvl_rpc_load_file(struct nvl_rpc *rpc, const char *path, bool ignore_errors, struct nvl_error *err);
int nvl_rpc_use_state_file(struct nvl_rpc *rpc, const char *path, bool *found, struct nvl_error *err);
int nvl_rpc_start_target(struct nvl_rpc *rpc, struct nvl_error *err);

/* See nvl_config_check and nvl_target_apply_config. The caller must not be the control thread. */
int nvl_rpc_check_file(const char *path, nvl_line_reporter *report, void *context, struct nvl_error *err);
int nvl_rpc_apply_file(struct nvl_rpc *rpc, const char *path, const struct nvl_apply_opts *opts,
		       nvl_line_reporter *report, void *context, struct nvl_error *err);
