/* A method is one table row. Private to lib/rpc and lib/api. */
#pragma once

#include "rpc/rpc.h"

enum nvl_method_flag {
	NVL_AT_STARTUP = 1 << 0,
	NVL_AT_RUNTIME = 1 << 1,
	NVL_ANY_TIME = NVL_AT_STARTUP | NVL_AT_RUNTIME,
	NVL_READ_ONLY = 1 << 2,	     /* it does not wait for the control thread, and must not block */
	NVL_LENIENT = 1 << 3,	     /* unknown keys are logged, not refused */
	NVL_NOT_FROM_FILES = 1 << 4, /* it is about the start, which is what runs a file's calls */
	NVL_NOT_STATE = 1 << 5,	     /* what it changes is saved by the calls that it makes, or not at all */
	NVL_QUERY = NVL_AT_RUNTIME | NVL_READ_ONLY,
};

struct nvl_call {
	struct nvl_rpc *rpc;
	struct nvl_target *target;
	const struct nvl_method *method;
	struct nvl_rpc_request *request;
	struct nvl_error *err;
	struct nvl_decoder decoder;
	bool is_decoded;   /* its parameters fit the method's table */
	bool is_restoring; /* it comes from a file, and the start goes on without what is missing */
};

/* A table ends with a row that has no name. */
struct nvl_method {
	const char *name, *old_name, *help;
	unsigned flags;
	const struct nvl_param *params;
	size_t size;		 /* of the struct that `params` describes */
	const char *positional;	 /* rpc.py's arguments; an optional one ends in "?" */
	const char *target_flag; /* rpc.py's flag for tgt_name, if the method takes that */
	const char *saved_in;	 /* the section of a saved configuration that repeats what it was given */
	int failure_code;	 /* instead of the errno value; EINVAL always gives NVL_RPC_INVALID_PARAMS */
	/* Returns 0, NVL_RPC_NOT_YET or a negative errno value. The result is true unless it sets another.
	 * A method without one has no effect, and `help` says why. */
	int (*run)(struct nvl_call *call, const void *args);
	const void *data;
	/* Follows any failure of a call that is restoring, also one to decode its parameters. */
	void (*fail_closed)(struct nvl_call *call);
};

extern const struct nvl_method nvl_framework_methods[], nvl_log_methods[], nvl_sock_methods[],
	nvl_bdev_methods[], nvl_bdev_queries[], nvl_drive_methods[], nvl_rbd_methods[], nvl_nvmf_methods[],
	nvl_nvmf_queries[], nvl_access_methods[], nvl_nvmf_stats_methods[], nvl_keyring_methods[],
	nvl_inert_methods[];

#define NVL_ADDED_METHODS_MAX 256U

/* Adds all of these methods or none, for the life of the process. From any thread. */
int nvl_methods_add(const struct nvl_method *rows, unsigned count, struct nvl_error *err);

/* Creates a disk with the back end in the row's `data`. */
int nvl_bdev_method_create(struct nvl_call *call, const void *args);

/* Deletes one. The arguments must begin with its name. */
int nvl_bdev_method_delete(struct nvl_call *call, const void *args);

/* Only a disk of that back end. */
struct nvl_bdev *nvl_call_find_disk(struct nvl_call *call, const char *name);

/* Every method, in turn: start with NULL. */
const struct nvl_method *nvl_method_next(const struct nvl_method *method);
const struct nvl_method *nvl_method_find(const char *name);
bool nvl_method_is_added(const struct nvl_method *method); /* by the program */
bool nvl_method_is_current(const struct nvl_method *method, const struct nvl_target *target);
bool nvl_method_is_allowed(const struct nvl_method *method, const struct nvl_rpc *rpc);

/* Takes the locks, runs the method and saves the state. Returns 0, NVL_RPC_NOT_YET or the error's code. */
int nvl_rpc_call(struct nvl_rpc *rpc, const struct nvl_method *method, struct nvl_rpc_request *request);

/* With the locks that the method needs. Returns 0 or the error's code. */
int nvl_call_run(struct nvl_call *call);

/* Applies the parameters that were given, and only those, to a struct of the method's table. */
void nvl_call_overlay(struct nvl_call *call, void *settings);

static inline struct json_object *nvl_call_result(struct nvl_call *call, struct json_object *result)
{
	return call->request->result = result;
}

/* Saving. Each adds its calls to a section's array. */
struct json_object *nvl_config_add(struct json_object *section, const char *method);
void nvl_save_keyring(struct nvl_rpc *rpc, struct json_object *section);
void nvl_save_sockets(struct nvl_rpc *rpc, struct json_object *section);
void nvl_save_bdevs(struct nvl_rpc *rpc, struct json_object *section);
void nvl_save_nvmf(struct nvl_rpc *rpc, struct json_object *section);

/* NULL for an unknown section. */
struct json_object *nvl_config_section(struct nvl_rpc *rpc, const char *name);
struct json_object *nvl_config_section_names(void);

/* The calls of all sections, in one array. */
struct json_object *nvl_config_all_calls(struct nvl_rpc *rpc);

/* The state file. The first stands in for nvl_call_run, for a client's call that changes something. */
int nvl_state_run_and_save(struct nvl_call *call);
int nvl_state_restore(struct nvl_rpc *rpc, struct nvl_error *err);
int nvl_state_end_start(struct nvl_rpc *rpc, int outcome, struct nvl_error *err);
void nvl_state_free(struct nvl_state *state);
const char *nvl_state_path(const struct nvl_state *state);

/* Makes the waiting calls for Ceph's images, from the `*turn`th on, until one finds Ceph silent. False if
 * none is left. */
bool nvl_state_retry_images(struct nvl_rpc *rpc, size_t *turn);
/* Does that now and then, on a thread of its own. The second must not be called as the control thread. */
void nvl_retries_start(struct nvl_rpc *rpc);
void nvl_retries_stop(struct nvl_rpc *rpc);

void nvl_config_file_free(struct nvl_config_file *file);
void nvl_put_group_name(struct json_object *object, const char *key, unsigned core);
void nvl_put_address(struct json_object *object, const struct nvl_port *port,
		     const struct nvl_address *address);
void nvl_put_named_address(struct json_object *object, const char *trtype, const struct nvl_address *address);
void nvl_put_host_keys(struct json_object *object, const struct nvl_host_keys *keys);
void nvl_put_referral(struct json_object *row, const struct nvl_referral *referral);
extern const struct nvl_param nvl_address_params[], nvl_qos_params[];
void nvl_put_rbd_details(struct json_object *object, const struct nvl_rbd_opts *opts);
void nvl_put_drive_address(struct json_object *object, const struct nvl_drive *drive);

/* clang-format off */
#define NVL_ARGS(type, ...) .size = sizeof(type), .params = NVL_PARAMS(__VA_ARGS__)
#define NVL_METHODS_END { .name = NULL }
/* clang-format on */
