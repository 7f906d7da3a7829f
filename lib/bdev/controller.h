/* An attached NVMe controller, local or remote. Each of its namespaces is a bdev. */
#pragma once

#include "bdev/bdev.h"
#include "nvme/multipath.h"
#include "nvme/remote.h"

#define NVL_DRIVE_IDENTITY_SIZE 128
#define NVL_PATH_ADDRESS_SIZE 600

struct nvl_controller_opts {
	char name[NVL_BDEV_NAME_SIZE - 16];
	char trtype[16];
	char psk[NVL_KEY_NAME_SIZE]; /* names at.tls_key */
	struct nvl_nvme_remote at;   /* for PCIe only its `traddr` counts */
	uint32_t num_io_queues, queues_per_core, io_queue_size;
	bool separate_write_queues, avoid_write_zeroes;
	/* 0 leaves what bdev_nvme_set_options has set. */
	int32_t ctrlr_loss_timeout_sec;
	uint32_t reconnect_delay_sec, fast_io_fail_timeout_sec;
	char dhchap_key[NVL_KEY_NAME_SIZE], dhchap_ctrlr_key[NVL_KEY_NAME_SIZE]; /* the names of at.dhchap */
	char multipath[16]; /* disable, failover, multipath, or empty */
	struct nvl_multipath_opts multipath_opts;
	char identity[NVL_DRIVE_IDENTITY_SIZE]; /* which PCIe drive it was, or empty */
	bool may_search;			/* for that drive, if it is no longer at `traddr` */
};
extern const struct nvl_param nvl_controller_params[];

/* clang-format off */
#define NVL_CONTROLLER_KEY_PARAMS(owner) \
	NVL_PARAM(TEXT, owner, dhchap_key, .flags = NVL_SAVE_IF_SET, \
		  .help = "Name of the key with which this host proves itself"), \
	NVL_PARAM(TEXT, owner, dhchap_ctrlr_key, .flags = NVL_SAVE_IF_SET, \
		  .help = "Name of the key that the target must prove it has")
/* clang-format on */

/* Checks the options, and spells `trtype` and a PCI address in the one usual way. */
int nvl_controller_opts_settle(struct nvl_controller_opts *opts, bool is_quiet, struct nvl_error *err);

/* What names a path in a handover record. Returns `text`. */
const char *nvl_path_address(const struct nvl_controller_opts *opts, char text[NVL_PATH_ADDRESS_SIZE]);

static inline bool nvl_controller_is_remote(const struct nvl_controller_opts *opts)
{
	return strcmp(opts->trtype, "PCIe") != 0;
}

/* One I/O queue on the reactor that runs it. */
struct nvl_controller_lane {
	struct nvl_nvme_queue *queue;
	struct nvl_reactor *reactor;
	struct nvl_poller poller;
	struct nvl_task doorbell;
} NVL_OWN_LINE;

struct nvl_controller;

/* What all controllers of a program share. It must outlive them. */
struct nvl_controller_env {
	struct nvl_reactors *reactors;
	struct nvl_sock_layer *sockets;
	const struct nvl_nvme_opts *nvme_opts;
	/* Optional. Reactors that will not use a controller get no queues of it. */
	bool (*is_used_on)(const char *name, unsigned reactor);
	/* Optional; see struct nvl_nvme_user. */
	bool (*namespaces_changed)(struct nvl_controller *controller);
};

/* Lane i is on reactor users[i % user_count].
 *
 * From its second path on, a controller's `ctrlr` is a head; see nvme/multipath.h. Each path is then one more
 * struct of this type, which has no bdevs, and is linked to `paths`. */
struct nvl_controller {
	struct nvl_controller_opts opts;
	struct nvl_nvme_ctrlr *ctrlr;
	const struct nvl_controller_env *env;
	struct nvl_nvme_user user;
	struct nvl_list link, paths;
	unsigned holds; /* on its bdevs, by raw commands; they follow its namespaces only afterwards */
	unsigned user_count;
	struct nvl_reactor *users[NVL_MAX_REACTORS];
	struct nvl_controller_lane lane[];
};

/* `opts` must be settled. Create the first bdevs, from ctrlr->id, between these two: after the second the
 * namespaces may change, and I/O may begin. */
int nvl_controller_attach(const struct nvl_controller_opts *opts, const struct nvl_controller_env *env,
			  struct nvl_controller **out, struct nvl_error *err);
int nvl_controller_start(struct nvl_controller *controller, struct nvl_error *err);

/* Its bdevs must be gone. */
void nvl_controller_detach(struct nvl_controller *controller);

static inline bool nvl_controller_has_head(const struct nvl_controller *controller)
{
	return !nvl_list_empty(&controller->paths);
}

/* Lists its paths, and returns their number. A controller without a head is its own path. */
unsigned nvl_controller_paths(struct nvl_controller *controller,
			      struct nvl_controller *paths[NVL_HEAD_PATHS_MAX]);
/* The first path that is connected, or else the first. It has an admin queue, which a head lacks. */
struct nvl_controller *nvl_controller_live_path(struct nvl_controller *controller);

/* Makes an attached controller that has not been started one more path of `controller`. The caller holds the
 * lock of the monitor of `controller->ctrlr`. That may be another one afterwards. After a failure, detach
 * `path`. */
int nvl_controller_add_path(struct nvl_controller *controller, struct nvl_controller *path, bool is_failover,
			    struct nvl_error *err);
/* Call nvl_nvme_retire_path before this, and detach the path afterwards. Another path must remain. */
void nvl_controller_remove_path(struct nvl_controller *controller, struct nvl_controller *path);

/* Sets how a bdev uses its paths. What `opts` leaves out is as for its controller. */
void nvl_controller_steer_bdev(struct nvl_bdev *bdev, const struct nvl_multipath_opts *opts);

/* For controller_paths.c. The first gives a controller with the same lanes as `model`, for the queues of
 * `ctrlr`, or NULL. The second points the channels that a reactor runs at a namespace of the head. */
struct nvl_controller *nvl_controller_new_like(const struct nvl_controller *model,
					       struct nvl_nvme_ctrlr *ctrlr);
void nvl_controller_redirect_channels(struct nvl_nvme_ns *ns, const struct nvl_reactor *runner);
void nvl_controller_redirect_bdev(struct nvl_nvme_ns *ns);

int nvl_controller_create_bdev(struct nvl_controller *controller, struct nvl_nvme_ns *ns,
			       struct nvl_bdev **out, struct nvl_error *err);

/* NULL for a bdev of another kind. */
struct nvl_controller *nvl_controller_of(const struct nvl_bdev *bdev);
struct nvl_nvme_ns *nvl_controller_ns_of(const struct nvl_bdev *bdev);
