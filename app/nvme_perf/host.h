/* This process as an NVMe host: its reactors, its sockets and the driver's settings. */
#pragma once

#include "options.h"

struct host {
	const struct options *options;
	struct nvl_reactors reactors;
	struct nvl_sock_layer sockets;
	struct nvl_nvme_opts nvme_opts;
};

int host_start(struct host *host, const struct options *options, struct nvl_error *err);
void host_stop(struct host *host);

/* Opens a controller with no I/O queues. nvl_nvme_detach closes it. */
int host_open_admin(struct host *host, const struct transport_id *id, struct nvl_nvme_ctrlr **ctrlr,
		    struct nvl_error *err);
