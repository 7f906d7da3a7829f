/* What NVMe over Fabrics adds to NVMe. */
#pragma once

#include "spec/nvme.h"

#define NVL_NQN_MAX 223
#define NVL_NQN_SIZE (NVL_NQN_MAX + 1)
#define NVL_DISCOVERY_NQN "nqn.2014-08.org.nvmexpress.discovery"
#define NVL_CNTLID_ANY 0xffffU
#define NVL_CNTLID_MAX 0xffefU
#define NVL_ADMIN_CAPSULE_DATA 8192U
#define NVL_SQ_HEAD_UNUSED 0xffffU

enum nvl_fabrics_type {
	NVL_FC_PROPERTY_SET = 0x00,
	NVL_FC_CONNECT = 0x01,
	NVL_FC_PROPERTY_GET = 0x04,
	NVL_FC_AUTH_SEND = 0x05,
	NVL_FC_AUTH_RECEIVE = 0x06,
};
enum { NVL_CONNECT_NO_FLOW_CONTROL = 1 << 2 };
/* Bits of the result of Connect. */
enum { NVL_CONNECT_AUTHENTICATE = 1 << 17, NVL_CONNECT_AUTHENTICATE_FOR_TLS = 1 << 18 };
enum { NVL_WIRE_TRTYPE_TCP = 3 };
enum { NVL_WIRE_ADRFAM_IPV4 = 1, NVL_WIRE_ADRFAM_IPV6 = 2 };

struct nvl_connect_data {
	uint8_t hostid[16];
	uint16_t cntlid;
	uint8_t reserved18[238];
	char subnqn[256], hostnqn[256];
	uint8_t reserved768[256];
};
NVL_WIRE_SIZE(struct nvl_connect_data, 1024);
