/* The target: the only place that wires the parts together.
 *
 * Changes are linear, blocking code, made by one thread at a time: the control thread of the moment. It holds
 * `lock` too, but lets go of it around everything slow, so that a reader never waits for a disk. */
#pragma once

#include "bdev/drive.h"
#include "env/env.h"
#include "keys/keyring.h"
#include "nvmf/nvmf.h"
#include "rbd/rbd.h"
#include "target/transports.h"

/* How long a removal waits for I/O that a disk still has. */
#define NVL_DRAIN_TIMEOUT (30 * SEC)
#define NVL_BDEVS_MAX 16384U

/* What must be chosen before the target starts. */
struct nvl_settings {
	struct nvl_sock_config sockets;
	cpu_set_t poll_group_cores;
	uint32_t max_subsystems;
	unsigned discovery_filter;
	uint16_t retry_delays[3];
	uint32_t dhchap_digests, dhchap_dhgroups;
};

struct nvl_target {
	pthread_mutex_t control, lock;
	bool started, stopping;
	bool may_signal, serves_rpc; /* for lib/api and lib/rpc */
	bool is_rehearsal;	     /* it has no threads, and its disks, drives and ports are stand-ins */
	struct nvl_settings settings;
	struct nvl_nvme_opts nvme_opts;
	struct nvl_drive_env drive_env;
	struct nvl_reactors reactors;
	struct nvl_acceptor acceptor;
	struct nvl_sock_layer sockets;
	struct nvl_nvmf *nvmf;
	struct nvl_keyring keyring;
	struct nvl_target_transport transports[NVL_TRTYPES];

	struct nvl_list bdevs, drives, ceph_clusters, ports;
	struct nvl_list draining; /* subsystems whose deletion has not ended */
	struct nvl_index bdevs_by_name, bdevs_by_uuid, ports_by_address, ports_by_id;
	unsigned bdev_count;
	unsigned malloc_names_taken; /* MallocN exists for every N below this */
	uint32_t last_port_id;
	struct nvl_rpc *rpc;	     /* for lib/api */
	struct nvl_metrics *metrics; /* the same */
	/* Optional. Runs as the control thread, when a controller may have brought new disks by itself. */
	void (*disks_came)(struct nvl_rpc *rpc);
};

/* A listening address as an admin writes it. */
struct nvl_listen_address {
	char trtype[16];
	uint32_t adrfam; /* an enum nvl_adrfam */
	char traddr[256], trsvcid[32];
};

int nvl_target_new(const struct nvl_cores *cores, struct nvl_target **out, struct nvl_error *err);

/* A target that takes every change and checks it as usual, but touches nothing. NULL without memory. */
struct nvl_target *nvl_target_new_rehearsal(void);

/* Finishes the I/O in flight, flushes, and frees everything. If a disk never answers, the reactors stop
 * all the same, but the memory stays, since freeing would be unsafe. */
int nvl_target_free(struct nvl_target *target, struct nvl_error *err);

/* Makes the calling thread the control thread. Every call below needs that. */
void nvl_target_begin(struct nvl_target *target);
void nvl_target_end(struct nvl_target *target);

/* Ends the start-up phase. */
int nvl_target_start_serving(struct nvl_target *target, struct nvl_error *err);

/* Gives the value of `slow`, without the lock while that runs. */
#define nvl_unlocked(target, slow)                                                                           \
	({                                                                                                   \
		pthread_mutex_unlock(&(target)->lock);                                                       \
		__auto_type nvl_outcome = (slow);                                                            \
		pthread_mutex_lock(&(target)->lock);                                                         \
		nvl_outcome;                                                                                 \
	})

/* Disks. Readers may call the look-ups. */
struct nvl_bdev *nvl_target_find_bdev(struct nvl_target *target, const char *name, struct nvl_error *err);
struct nvl_drive *nvl_target_find_drive(struct nvl_target *target, const char *name, struct nvl_error *err);
int nvl_target_create_bdev(struct nvl_target *target, const struct nvl_bdev_driver *driver,
			   const struct nvl_bdev_opts *opts, struct nvl_bdev **out, struct nvl_error *err);
/* Lists a new bdev, or destroys it. */
int nvl_target_adopt_bdev(struct nvl_target *target, struct nvl_bdev *bdev, struct nvl_error *err);
int nvl_target_delete_bdev(struct nvl_target *target, struct nvl_bdev *bdev, struct nvl_error *err);
int nvl_target_resize_bdev(struct nvl_target *target, struct nvl_bdev *bdev, uint64_t blocks);
int nvl_target_rescan_bdev(struct nvl_target *target, struct nvl_bdev *bdev, struct nvl_error *err);
int nvl_target_attach_drive(struct nvl_target *target, const struct nvl_drive_opts *opts,
			    struct nvl_drive **out, struct nvl_error *err);
/* `address` counts only for a drive that has failed, and may be back in another slot. */
int nvl_target_reset_drive(struct nvl_target *target, struct nvl_drive *drive, const char *address,
			   struct nvl_error *err);
/* By their names; an empty one stands for none. */
int nvl_target_set_drive_keys(struct nvl_target *target, struct nvl_drive *drive, const char *key,
			      const char *ctrlr_key, struct nvl_error *err);
int nvl_target_detach_drive(struct nvl_target *target, struct nvl_drive *drive, struct nvl_error *err);
bool nvl_target_follow_drive(struct nvl_drive *drive);

/* Ceph, in a build that has it. A cluster that `is_lazy` connects only for its first disk. */
int nvl_target_register_cluster(struct nvl_target *target, const struct nvl_rbd_cluster_opts *opts,
				bool is_lazy, struct nvl_error *err);
struct nvl_rbd_cluster *nvl_target_find_cluster(struct nvl_target *target, const char *name,
						struct nvl_error *err);
int nvl_target_unregister_cluster(struct nvl_target *target, struct nvl_rbd_cluster *cluster,
				  struct nvl_error *err);
/* Completes `opts`. */
int nvl_target_create_rbd(struct nvl_target *target, struct nvl_rbd_opts *opts, struct nvl_error *err);
int nvl_target_grow_rbd(struct nvl_target *target, struct nvl_bdev *bdev, uint64_t bytes,
			struct nvl_error *err);

/* Transports and listeners. */
int nvl_target_create_transport(struct nvl_target *target, const struct nvl_transport_args *given,
				struct nvl_error *err);
/* Its place, whether or not it has been created. */
struct nvl_target_transport *nvl_target_find_transport(struct nvl_target *target, const char *trtype,
						       struct nvl_error *err);

struct nvl_listener_opts {
	enum nvl_sock_kind sock_kind; /* NVL_SOCK_KINDS for the default */
	enum nvl_ana_state ana_state;
	bool secure_channel;
};

/* `opts` may be NULL. */
int nvl_target_add_listener(struct nvl_target *target, struct nvl_subsystem *subsystem,
			    const struct nvl_listen_address *address, const struct nvl_listener_opts *opts,
			    struct nvl_error *err);
int nvl_target_find_listener(struct nvl_target *target, struct nvl_subsystem *subsystem,
			     const struct nvl_listen_address *address, struct nvl_listener **out,
			     struct nvl_error *err);
/* Fills in a referral's transport and address. The transport need not exist here. */
int nvl_target_describe_referral(struct nvl_target *target, const struct nvl_listen_address *address,
				 struct nvl_referral *referral, struct nvl_error *err);
int nvl_target_remove_listener(struct nvl_target *target, struct nvl_subsystem *subsystem,
			       const struct nvl_listen_address *address, struct nvl_error *err);
void nvl_target_drop_listeners(struct nvl_target *target, struct nvl_subsystem *subsystem);
void nvl_target_stop_listening(struct nvl_target *target);

/* The socket implementation that was asked for on a port, or NVL_SOCK_KINDS. */
enum nvl_sock_kind nvl_target_port_sock_kind(struct nvl_target *target, uint32_t port_id);

/* Subsystems. A removal that meets its deadline fails with ETIMEDOUT, and can be repeated. */
struct nvl_subsystem *nvl_target_find_subsystem(struct nvl_target *target, const char *nqn,
						struct nvl_error *err);
int nvl_target_create_subsystem(struct nvl_target *target, const struct nvl_subsystem_opts *opts,
				struct nvl_error *err);
int nvl_target_delete_subsystem(struct nvl_target *target, const char *nqn, struct nvl_error *err);
int nvl_target_add_ns(struct nvl_target *target, struct nvl_subsystem *subsystem,
		      const struct nvl_ns_opts *opts, uint32_t *nsid, struct nvl_error *err);
int nvl_target_remove_ns(struct nvl_target *target, struct nvl_subsystem *subsystem, uint32_t nsid,
			 struct nvl_error *err);
int nvl_target_remove_host(struct nvl_target *target, struct nvl_subsystem *subsystem, const char *hostnqn,
			   uint64_t timeout, struct nvl_error *err);

/* It may block. */
int nvl_reservation_file_open(const char *path, const struct nvl_uuid *disk,
			      struct nvl_reservation_store **out, struct nvl_error *err);

/* Only for a rehearsal. These stand in for a name server, a file lock, bind and a controller. */
void nvl_rehearse_host(char *host, size_t size, bool ipv6);
int nvl_rehearse_lock(struct nvl_target *target, const struct nvl_bdev_opts *opts, struct nvl_error *err);
int nvl_rehearse_bind(const union nvl_endpoint *at, const union nvl_endpoint *taken, struct nvl_error *err);
int nvl_rehearse_attach(struct nvl_target *target, const struct nvl_drive_opts *opts, struct nvl_drive **out,
			struct nvl_error *err);
void nvl_rehearse_detach(struct nvl_drive *drive);

/* Only a controller knows its namespaces. Makes the bdev, if one that is attached could have it. */
bool nvl_rehearse_namespace(struct nvl_target *target, const char *name);
/* Whether some disk would get its UUID from the machine. */
bool nvl_rehearsal_hides_uuids(struct nvl_target *target);

extern const struct nvl_param nvl_subsystem_params[], nvl_ns_params[];
