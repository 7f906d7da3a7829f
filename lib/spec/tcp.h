/* The PDUs of NVMe/TCP. */
#pragma once

#include "spec/nvme.h"

enum nvl_pdu_type {
	NVL_PDU_IC_REQ = 0x00,
	NVL_PDU_IC_RESP = 0x01,
	NVL_PDU_H2C_TERM = 0x02,
	NVL_PDU_C2H_TERM = 0x03,
	NVL_PDU_COMMAND = 0x04,
	NVL_PDU_RESPONSE = 0x05,
	NVL_PDU_H2C_DATA = 0x06,
	NVL_PDU_C2H_DATA = 0x07,
	NVL_PDU_R2T = 0x09,
};

/* The flags of a PDU header. The first two are also the bits of `dgst` in ICReq and ICResp. */
enum { NVL_PDU_HDGST = 1 << 0, NVL_PDU_DDGST = 1 << 1, NVL_PDU_LAST = 1 << 2, NVL_PDU_SUCCESS = 1 << 3 };

enum nvl_term_status {
	NVL_FES_HEADER_FIELD = 1,
	NVL_FES_SEQUENCE = 2,
	NVL_FES_HEADER_DIGEST = 3,
	NVL_FES_OUT_OF_RANGE = 4,
	NVL_FES_LIMIT_EXCEEDED = 5,
	NVL_FES_UNSUPPORTED = 6,
};

#define NVL_DIGEST_SIZE 4U
#define NVL_PDU_HEADER_MAX 128U
#define NVL_PDU_ALIGNMENT_MAX 31U /* HPDA and CPDA are in dwords, 0's based */
#define NVL_TERM_DATA_MAX 128U

/* PDUs lie in a byte stream, at any alignment. */
#define NVL_IN_STREAM __attribute__((packed, may_alias))

struct NVL_IN_STREAM nvl_pdu_header {
	uint8_t type, flags, hlen, pdo;
	uint32_t plen;
};

struct NVL_IN_STREAM nvl_pdu_handshake {
	struct nvl_pdu_header header;
	uint16_t pfv;
	union {
		uint8_t hpda; /* in ICReq */
		uint8_t cpda; /* in ICResp */
	};
	uint8_t dgst;
	union {
		uint32_t maxr2t;     /* in ICReq */
		uint32_t maxh2cdata; /* in ICResp */
	};
	uint8_t reserved[112];
};
NVL_WIRE_SIZE(struct nvl_pdu_handshake, 128);

struct NVL_IN_STREAM nvl_pdu_term {
	struct nvl_pdu_header header;
	uint16_t fes;
	uint32_t fei;
	uint8_t reserved[10];
};
NVL_WIRE_SIZE(struct nvl_pdu_term, 24);

struct NVL_IN_STREAM nvl_pdu_command {
	struct nvl_pdu_header header;
	struct nvl_sqe sqe;
};
NVL_WIRE_SIZE(struct nvl_pdu_command, 72);

struct NVL_IN_STREAM nvl_pdu_response {
	struct nvl_pdu_header header;
	struct nvl_cqe cqe;
};
NVL_WIRE_SIZE(struct nvl_pdu_response, 24);

/* H2CData and C2HData, which have `datao` and `datal`, and R2T, which has `r2to` and `r2tl`. */
struct NVL_IN_STREAM nvl_pdu_transfer {
	struct nvl_pdu_header header;
	uint16_t cccid, ttag;
	union {
		uint32_t datao, r2to;
	};
	union {
		uint32_t datal, r2tl;
	};
	uint32_t reserved;
};
NVL_WIRE_SIZE(struct nvl_pdu_transfer, 24);
