/* The notations of flags' values. A message quotes the text; the caller adds the flag. */
#pragma once

#include "nvme/remote.h"

/* Decimal, with k, m, g or t for powers of 1,024. */
int parse_count(const char *text, uint64_t min, uint64_t max, uint64_t *count, struct nvl_error *err);
int parse_real(const char *text, double min, double max, double *real, struct nvl_error *err);

/* What one -r names. With no subnqn, or no traddr for PCIe, it stands for all that can be found. */
struct transport_id {
	bool is_remote;
	uint32_t nsid; /* 0 for all */
	struct nvl_nvme_remote at;
};

static inline const char *trtype_of(const struct transport_id *id)
{
	return id->is_remote ? nvl_nvme_remote_trtype(&id->at) : "PCIe";
}

static inline bool is_tcp(const struct transport_id *id)
{
	return id->is_remote && !id->at.is_rdma;
}

int parse_transport_id(const char *text, struct transport_id *id, struct nvl_error *err);
