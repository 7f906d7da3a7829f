/* Controllers that are reached over TCP or RDMA. */
#pragma once

#include "nvme/nvme.h"
#include "sock/sock.h"
#include "spec/log_pages.h"

#define NVL_DEFAULT_PORT "4420"
#define NVL_DISCOVERY_ENTRIES_MAX 65536U

/* Either key may be NULL. The caller keeps the keys alive until it detaches the controller or sets other
 * keys. */
struct nvl_dhchap_keys {
	struct nvl_key *host, *ctrlr;
};

/* Only `traddr` and `subnqn` are needed. */
struct nvl_nvme_remote {
	char traddr[256], trsvcid[32], adrfam[16];
	char subnqn[NVL_NQN_SIZE], hostnqn[NVL_NQN_SIZE];
	char hostaddr[256];
	bool is_rdma, disable_sq_flow_control;
	char priority[16]; /* these three are only for TCP */
	bool hdgst, ddgst;
	uint64_t fabrics_connect_timeout_us;
	/* If set, TCP connections use TLS. The key must outlive the controller. */
	struct nvl_key *tls_key;
	struct nvl_dhchap_keys dhchap;
};

static inline const char *nvl_nvme_remote_trtype(const struct nvl_nvme_remote *remote)
{
	return remote->is_rdma ? "RDMA" : "TCP";
}

static inline const char *nvl_nvme_remote_trsvcid(const struct nvl_nvme_remote *remote)
{
	return *remote->trsvcid ? remote->trsvcid : NVL_DEFAULT_PORT;
}

static inline const char *nvl_nvme_remote_adrfam(const struct nvl_nvme_remote *remote)
{
	return strchr(remote->traddr, ':') || strchr(remote->adrfam, '6') ? "IPv6" : "IPv4";
}

/* Makes the checks that nvl_nvme_attach_remote makes before it connects. */
int nvl_nvme_check_remote(const struct nvl_nvme_remote *remote, struct nvl_error *err);

/* Connects the admin queue and up to `queues` I/O queues, which may be 0. Over TCP, each I/O queue later
 * joins the socket group of its reactor. */
int nvl_nvme_attach_remote(const struct nvl_nvme_remote *remote, const struct nvl_nvme_opts *opts,
			   struct nvl_sock_layer *sockets, unsigned queues, const int *nodes,
			   struct nvl_nvme_ctrlr **out, struct nvl_error *err);

/* The NQN with which it connects. It never changes. */
const char *nvl_nvme_hostnqn(struct nvl_nvme_ctrlr *ctrlr);

/* Sets the keys for later connections. If the admin queue is connected, it authenticates with the new keys at
 * once, while I/O continues. If that fails, the old keys stay in use. */
int nvl_nvme_set_keys(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_dhchap_keys *keys,
		      struct nvl_error *err);

/* A thread that stays connected to a discovery service. */
struct nvl_nvme_log_watch {
	/* These run on that thread. The first gets each new log, whose entries it must free(). The second is
	 * called after that, and again every second while it returns false. */
	void (*take_log)(struct nvl_nvme_log_watch *watch, struct nvl_discovery_entry *entries, size_t count);
	bool (*follow)(struct nvl_nvme_log_watch *watch);
	/* Gets the reason for each failed attempt to connect or to read the log. */
	void (*take_failure)(struct nvl_nvme_log_watch *watch, const struct nvl_error *why);
	struct nvl_nvme_remote remote;
	struct nvl_nvme_opts opts;
	struct nvl_sock_layer *sockets;

	pthread_t thread;
	int wake_fd;
	bool is_stopping, is_behind;
};

/* Set the first six fields before. Stopping waits for the thread. */
int nvl_nvme_start_log_watch(struct nvl_nvme_log_watch *watch, struct nvl_error *err);
void nvl_nvme_stop_log_watch(struct nvl_nvme_log_watch *watch);
/* Has `follow` called again. Any thread may call this. */
void nvl_nvme_wake_log_watch(struct nvl_nvme_log_watch *watch);

/* Reads the discovery log at the address in `remote`, whose `subnqn` is ignored. Release the entries with
 * free(). Their strings are terminated, unpadded and printable. */
int nvl_nvme_discover(const struct nvl_nvme_remote *remote, const struct nvl_nvme_opts *opts,
		      struct nvl_sock_layer *sockets, struct nvl_discovery_entry **entries, size_t *count,
		      struct nvl_error *err);
