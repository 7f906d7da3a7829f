/* Controllers that are reached over NVMe/TCP. */
#pragma once

#include "nvme/nvme.h"
#include "sock/sock.h"
#include "spec/log_pages.h"

#define NVL_DEFAULT_PORT "4420"
#define NVL_DISCOVERY_ENTRIES_MAX 65536U

/* Only `traddr` and `subnqn` are needed. */
struct nvl_nvme_remote {
	char traddr[256], trsvcid[32], adrfam[16];
	char subnqn[NVL_NQN_SIZE], hostnqn[NVL_NQN_SIZE];
	char hostaddr[256];
	char priority[16];
	bool hdgst, ddgst, disable_sq_flow_control;
	uint64_t fabrics_connect_timeout_us;
};

/* What attaching checks before it connects. */
int nvl_nvme_check_remote(const struct nvl_nvme_remote *remote, struct nvl_error *err);

/* Connects up to `queues` I/O queues, which may be none. Their sockets join the groups of their reactors. */
int nvl_nvme_attach_tcp(const struct nvl_nvme_remote *remote, const struct nvl_nvme_opts *opts,
			struct nvl_sock_layer *sockets, unsigned queues, const int *nodes,
			struct nvl_nvme_ctrlr **out, struct nvl_error *err);

/* Reads the discovery log at that address; `subnqn` is ignored. Release the entries with free(). Their texts
 * are terminated, unpadded and printable. */
int nvl_nvme_discover(const struct nvl_nvme_remote *remote, const struct nvl_nvme_opts *opts,
		      struct nvl_sock_layer *sockets, struct nvl_discovery_entry **entries, size_t *count,
		      struct nvl_error *err);
