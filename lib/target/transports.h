/* The target's transports, and the parameters of nvmf_create_transport. */
#pragma once

#include "nvmf_rdma/rdma.h"
#include "nvmf_tcp/tcp.h"

enum nvl_trtype { NVL_TRTYPE_TCP, NVL_TRTYPE_RDMA, NVL_TRTYPES };

struct nvl_transport_args {
	struct nvl_transport_opts common; /* first, for NVL_TRANSPORT_PARAMS */
	char trtype[16];
	uint32_t max_qpairs_per_ctrlr;
	struct nvl_tcp_opts tcp;
	struct nvl_rdma_opts rdma;
};
extern const struct nvl_param nvl_transport_params[];

extern const struct nvl_trtype_row {
	const char *name;
	/* The parameters that apply to this transport type, and those that apply only to other types. */
	const struct nvl_param *params, *foreign_params;
} nvl_trtypes[NVL_TRTYPES];

/* Takes the name in any letter case. Returns an enum nvl_trtype, or -EINVAL. */
int nvl_trtype_of(const char *name, struct nvl_error *err);

struct nvl_target_transport {
	struct nvl_transport *base; /* NULL until it is created */
	struct nvl_transport_args config;
	const struct nvl_param *params; /* those that concern it */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `item` is declared */
#define nvl_for_each_transport(item, target)                                                                 \
	for (struct nvl_target_transport *item = (target)->transports;                                       \
	     (item) < (target)->transports + NVL_TRTYPES; (item)++)                                          \
		if ((item)->base)
/* NOLINTEND(bugprone-macro-parentheses) */
