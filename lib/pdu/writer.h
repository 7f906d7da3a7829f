/* Lays out outgoing PDUs as the handshake agreed. */
#pragma once

#include "pdu/digest.h"
#include "spec/tcp.h"

struct nvl_pdu_format {
	uint8_t digests;
	uint8_t alignment; /* of data, in bytes, as the peer asked */
};

/* The bytes before a PDU's data: its header, that header's digest, and padding. */
static inline uint32_t nvl_pdu_head_size(struct nvl_pdu_format format, uint32_t hlen, bool has_data)
{
	uint32_t size = hlen + (format.digests & NVL_PDU_HDGST ? NVL_DIGEST_SIZE : 0);

	return has_data && unlikely(format.alignment > 4) ? NVL_ROUND_UP(size, format.alignment) : size;
}

/* Completes a PDU whose own fields are filled in. It must have room for nvl_pdu_head_size bytes. */
static inline void nvl_pdu_seal(struct nvl_pdu_format format, void *pdu, uint8_t type, uint8_t flags,
				uint8_t hlen, uint32_t data_len)
{
	uint32_t head = nvl_pdu_head_size(format, hlen, data_len);
	uint8_t digests = format.digests & (data_len ? NVL_PDU_HDGST | NVL_PDU_DDGST : NVL_PDU_HDGST);

	*(struct nvl_pdu_header *)pdu = (struct nvl_pdu_header){
		.type = type,
		.flags = flags | digests,
		.hlen = hlen,
		.pdo = data_len ? (uint8_t)head : 0,
		.plen = head + data_len + (digests & NVL_PDU_DDGST ? NVL_DIGEST_SIZE : 0),
	};
	if (unlikely(head > hlen + NVL_DIGEST_SIZE * (digests & NVL_PDU_HDGST)))
		memset((uint8_t *)pdu + hlen, 0, head - hlen);
	if (digests & NVL_PDU_HDGST) {
		uint32_t digest = nvl_digest(pdu, hlen);

		memcpy((uint8_t *)pdu + hlen, &digest, sizeof(digest));
	}
}
