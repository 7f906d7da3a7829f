/* The target's NVMe/TCP transport. */
#pragma once

#include "nvmf_ip/port.h"

struct nvl_tcp_opts {
	bool c2h_success;
	uint32_t sock_priority;
};

/* On the control thread. Release it with free(). */
int nvl_tcp_create(const struct nvl_ip_env *env, const struct nvl_transport_opts *common,
		   const struct nvl_tcp_opts *opts, struct nvl_transport **out, struct nvl_error *err);
