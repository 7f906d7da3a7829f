/* The RDMA transport's wire formats. */
#pragma once

#include "spec/fabrics.h"

enum { NVL_WIRE_TRTYPE_RDMA = 1 };

/* In the discovery log: reliable connections, any provider, made by the RDMA connection manager. */
enum { NVL_RDMA_QP_RELIABLE = 1, NVL_RDMA_PROVIDER_ANY = 1, NVL_RDMA_SERVICE_CM = 1 };
#define NVL_RDMA_ADDRESS_SUBTYPE NVL_RDMA_QP_RELIABLE, NVL_RDMA_PROVIDER_ANY, NVL_RDMA_SERVICE_CM

enum nvl_rdma_sgl_type {
	NVL_SGL_LAST_SEGMENT = 0x31, /* a list of descriptors in the capsule */
	NVL_SGL_KEYED = 0x40,
	NVL_SGL_KEYED_INVALIDATE = 0x4f, /* the response should invalidate the key */
};

#define NVL_KEYED_LENGTH_MAX 0xffffffU

struct nvl_keyed_sgl {
	uint64_t address;
	uint64_t length : 24, key : 32, type : 8;
};
NVL_WIRE_SIZE(struct nvl_keyed_sgl, 16);

/* The private data of the connection manager's messages. */
struct nvl_rdma_request {
	uint16_t recfmt, qid;
	uint16_t hrqsize; /* receives that the host has posted */
	uint16_t hsqsize; /* the size of the host's send queue, 0's based */
	uint16_t cntlid;
	uint8_t reserved10[22];
};
NVL_WIRE_SIZE(struct nvl_rdma_request, 32);

struct nvl_rdma_accept {
	uint16_t recfmt, crqsize;
	uint8_t reserved4[28];
};
NVL_WIRE_SIZE(struct nvl_rdma_accept, 32);

struct nvl_rdma_reject {
	uint16_t recfmt, sts;
};
NVL_WIRE_SIZE(struct nvl_rdma_reject, 4);

enum nvl_rdma_reject_status {
	NVL_REJECT_LENGTH = 1,
	NVL_REJECT_FORMAT,
	NVL_REJECT_QID,
	NVL_REJECT_HSQSIZE,
	NVL_REJECT_HRQSIZE,
	NVL_REJECT_NO_RESOURCES,
	NVL_REJECT_IRD,
	NVL_REJECT_ORD,
	NVL_REJECT_CNTLID,
};
