/* The target's NVMe/RDMA transport. This header needs no RDMA library. */
#pragma once

#include "nvmf_ip/port.h"

#define NVL_RDMA_SRQ_MAX 65536U

struct nvl_rdma_opts {
	uint32_t max_srq_depth, num_cqe, acceptor_backlog;
	bool no_srq, no_wr_batching;
};

/* Runs on the control thread, and may block. If there are no reactors, it only checks the options. To release
 * the transport, call its `stop` and then free(). */
int nvl_rdma_create(const struct nvl_ip_env *env, const struct nvl_transport_opts *common,
		    const struct nvl_rdma_opts *opts, struct nvl_transport **out, struct nvl_error *err);

struct nvl_rdma_counts {
	uint64_t requests, early_requests, sends, send_calls, receives, receive_calls;
};

struct nvl_rdma_report {
	const char *device;
	bool has_srq;
	uint64_t polls, idle_polls, completions, armings;
	struct nvl_rdma_counts counts;
};

/* Calls `take` for each device of one reactor. From any thread. */
void nvl_rdma_report(struct nvl_transport *transport, unsigned reactor,
		     void (*take)(void *context, const struct nvl_rdma_report *report), void *context);
