/* The messages of in-band authentication. */
#pragma once

#include "spec/nvme.h"

/* CDW10 of Authentication Send and Receive: SECP, SPSP1 and SPSP0. CDW11 is the length. */
#define NVL_AUTH_PROTOCOL 0xe9010100U
#define NVL_AUTH_PROTOCOL_MASK 0xffffff00U
#define NVL_AUTH_DHCHAP 1

/* A message's first two bytes: AUTH_TYPE in the low byte, and AUTH_ID in the high byte. */
enum nvl_auth_kind {
	NVL_AUTH_NEGOTIATE = 0x0000,
	NVL_AUTH_FAILURE2 = 0xf000,
	NVL_AUTH_FAILURE1 = 0xf100,
	NVL_AUTH_CHALLENGE = 0x0101,
	NVL_AUTH_REPLY = 0x0201,
	NVL_AUTH_SUCCESS1 = 0x0301,
	NVL_AUTH_SUCCESS2 = 0x0401,
};

enum nvl_auth_explanation {
	NVL_AUTH_FAILED = 1,
	NVL_AUTH_NO_PROTOCOL,
	NVL_AUTH_NO_CONCATENATION,
	NVL_AUTH_NO_HASH,
	NVL_AUTH_NO_GROUP,
	NVL_AUTH_BAD_PAYLOAD,
	NVL_AUTH_BAD_MESSAGE,
};

struct nvl_auth_offer {
	uint8_t authid, reserved, halen, dhlen;
	uint8_t hashes[30], groups[30];
};
NVL_WIRE_SIZE(struct nvl_auth_offer, 64);

#define NVL_AUTH_SHORT_HEADER 8U /* Negotiate's header, and the whole of a failure message */
#define NVL_AUTH_LONG_HEADER 16U
#define NVL_AUTH_OFFERS_MAX 18U

/* Any of the messages, with room for the longest Reply. */
struct nvl_auth_message {
	uint16_t kind, reserved, t_id;
	union {
		struct {
			uint8_t sc_c, napd;
			struct nvl_auth_offer offers[NVL_AUTH_OFFERS_MAX];
		} __attribute__((packed)) negotiate;
		struct {
			uint8_t rcode, rcodeex;
		} failure;
		struct {
			uint8_t hl, reserved7;
			union {
				uint8_t hashid; /* in Challenge */
				uint8_t cvalid; /* in Reply: the host sends a challenge of its own */
				uint8_t rvalid; /* in Success1: the controller answers that challenge */
			};
			uint8_t dhgid;
			uint16_t dhvlen;
			uint32_t seqnum;
			uint8_t values[2 * 64 + 1024];
		} __attribute__((packed));
	};
};
NVL_WIRE_SIZE(struct nvl_auth_message, 1168);
