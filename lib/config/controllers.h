/* Controllers and their paths, the multipath policies of disks, and discovery services. */
#pragma once

#include "config/kinds.h"

#define NVL_DISCOVERIES_MAX 64U
#define NVL_DISCOVERED_MAX 1024U /* entries of one service's log */

/* A controller is saved as one call for each path. A PCIe drive has one. */
struct nvl_controller_params {
	struct nvl_controller_opts
		paths[NVL_PATHS_MAX];	    /* first, since a call's arguments are one of these */
	unsigned more_paths;		    /* than the first */
	char discovery[NVL_BDEV_NAME_SIZE]; /* the service that it belongs to, or empty */
	/* A path that is new, and cannot be connected, waits and does not fail the change. */
	bool awaits_paths;
};

/* Names some of a controller's paths. An empty text matches all. */
struct nvl_path_filter {
	char trtype[16], traddr[256], adrfam[16], trsvcid[32], subnqn[NVL_NQN_SIZE], hostaddr[256];
};

/* Adds a controller or one more path, or attaches one that has failed again. */
int nvl_config_attach_controller(struct nvl_change *change, const struct nvl_controller_opts *opts);
/* Removes the paths that match, and the controller if those are all. */
int nvl_config_detach_paths(struct nvl_change *change, struct nvl_object *object,
			    const struct nvl_path_filter *filter);
int nvl_config_set_controller_keys(struct nvl_change *change, struct nvl_object *object, const char *key,
				   const char *ctrlr_key);
/* `path` is one of nvl_controller_paths. */
int nvl_config_reset_path(struct nvl_change *change, struct nvl_object *object, struct nvl_controller *path,
			  const char *address);
bool nvl_controller_is_failover(const struct nvl_controller_params *params);

struct nvl_path_policy_params {
	char name[NVL_BDEV_NAME_SIZE];
	uint32_t policy, selector, rr_min_io;
};
extern const struct nvl_kind nvl_path_policy_kind;
extern const struct nvl_param nvl_path_policy_params[];

struct nvl_discovery_params {
	struct nvl_controller_opts service;
	bool wait_for_attach;
	uint64_t attach_timeout_ms;
	/* Lines of NAME=SUBNQN. A subsystem keeps its name for good, because other objects use its disks. */
	char names[NVL_DISCOVERED_MAX * 128];
};
extern const struct nvl_kind nvl_discovery_kind;
extern const struct nvl_param nvl_discovery_params[];
/* Adds a service, and waits for its controllers as its parameters ask. */
int nvl_config_start_discovery(struct nvl_change *change, const struct nvl_discovery_params *params);
/* Calls `visit` for each entry of the latest log of a service that is live. */
void nvl_discovery_visit_log(const struct nvl_object *discovery,
			     void (*visit)(const struct nvl_discovery_entry *entry, void *arg), void *arg);
/* Why the latest attempt to read its log has failed. Returns false if it has not. */
bool nvl_discovery_failure(const struct nvl_object *discovery, struct nvl_error *why);

/* The rest is private to lib/config. */

/* NOLINTBEGIN(bugprone-macro-parentheses): `opts` is the name of a variable */
#define nvl_for_each_path_opts(opts, params)                                                                 \
	for (__auto_type opts = (params)->paths; opts <= (params)->paths + (params)->more_paths; opts++)
/* NOLINTEND(bugprone-macro-parentheses) */

#define NVL_PATHS_NEED_KEEP_ALIVE                                                                            \
	"a second path needs a keep_alive_timeout_ms above 0, since only that tells when a write on a lost " \
	"path "                                                                                              \
	"can no longer land"

/* controllers.c */
extern const struct nvl_kind nvl_discovered_controller_kind;
/* The label of a path's far end. No two controllers may share one. */
struct nvl_id nvl_path_place(const struct nvl_controller_opts *opts);
int nvl_path_settle(struct nvl_change *change, struct nvl_controller_opts *opts);
bool nvl_controller_has_failed(const struct nvl_object *object);
int nvl_controller_refuse_twin(struct nvl_change *change, const char *param, const struct nvl_object *other);
/* Returns a copy to change and to free(), or NULL after recording the lack of memory. */
struct nvl_controller_params *nvl_controller_params_copy(struct nvl_change *change, const void *params);

/* paths.c */
/* Whether both lead from the same local address to the same far end. */
bool nvl_path_has_same_ends(const struct nvl_controller_opts *a, const struct nvl_controller_opts *b);
bool nvl_path_has_same_keys(const struct nvl_controller_opts *a, const struct nvl_controller_opts *b);
/* Whether a connection that was made for one can serve as the other, perhaps after a change of keys. */
bool nvl_path_connects_alike(const struct nvl_controller_opts *a, const struct nvl_controller_opts *b);
const struct nvl_controller_opts *nvl_paths_find(const struct nvl_controller_params *params,
						 const struct nvl_controller_opts *opts);
/* Returns NULL if the path has not been connected yet. */
struct nvl_controller *nvl_paths_find_live(struct nvl_controller *controller,
					   const struct nvl_controller_opts *opts);
/* The work of a controller's `update`. */
int nvl_paths_update(struct nvl_object *object, const struct nvl_object *old, struct nvl_error *err);
/* Gives each path that has not been connected an object that waits. `params` are, or will be, the
 * controller's. */
void nvl_paths_await(struct nvl_config *config, struct nvl_controller *controller,
		     const struct nvl_controller_params *params);

/* discovery.c */
/* Whether a service could give a controller this name. */
bool nvl_discovery_may_bring(const struct nvl_config *config, const char *name);
/* Ends the services' threads. The caller must not be the control thread. */
void nvl_discoveries_stop(struct nvl_config *config);
