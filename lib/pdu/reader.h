/* Cuts a byte stream into PDUs, wherever the stream itself is cut. It does no I/O and owns no buffers.
 *
 * Give it bytes with nvl_pdu_feed, then call nvl_pdu_next until it asks for more. */
#pragma once

#include "spec/tcp.h"

enum nvl_pdu_event {
	NVL_PDU_MORE,	/* the input is used up */
	NVL_PDU_HEADER, /* `header` is whole and sound; if `data_len` is not 0, set `data` or take it in place
			 */
	NVL_PDU_DATA,	/* that PDU's data has all arrived; see `data_damaged` */
	NVL_PDU_FAULT,	/* the stream is broken for good; see `fault` */
};

struct nvl_pdu_fault {
	enum nvl_term_status status;
	uint32_t information; /* the offset of the field at fault, or the wrong digest */
	const char *reason;
};

struct nvl_pdu_reader {
	uint8_t *in, *in_end;
	enum { NVL_READ_HEADER, NVL_READ_PADDING, NVL_READ_DATA, NVL_READ_DIGEST } stage;
	uint8_t digests;   /* as agreed in the handshake */
	bool from_host;	   /* which direction's PDUs to accept */
	bool data_damaged; /* its digest was wrong */
	bool has_digest;
	uint32_t have; /* bytes of this stage so far */
	uint32_t padding, data_len;
	uint8_t *data;			     /* where the data goes; NULL discards it */
	const struct nvl_pdu_header *header; /* valid until the next call */
	uint32_t header_bytes;		     /* of `header`, after a fault */
	struct nvl_pdu_fault fault;
	uint8_t cut[NVL_PDU_HEADER_MAX + NVL_DIGEST_SIZE]; /* a header or digest that arrives in pieces */
};

static inline void nvl_pdu_feed(struct nvl_pdu_reader *reader, uint8_t *bytes, size_t len)
{
	reader->in = bytes;
	reader->in_end = bytes + len;
}

enum nvl_pdu_event nvl_pdu_next(struct nvl_pdu_reader *reader);

/* After NVL_PDU_HEADER: if the whole PDU is in the input, returns its data, and nothing is copied. */
uint8_t *nvl_pdu_take_in_place(struct nvl_pdu_reader *reader);

/* Where the stream's next bytes belong, if that is inside a PDU's data. Returns how many. */
static inline uint32_t nvl_pdu_direct(const struct nvl_pdu_reader *reader, uint8_t **to)
{
	if (reader->stage != NVL_READ_DATA || !reader->data)
		return 0;
	*to = reader->data + reader->have;
	return reader->data_len - reader->have;
}

/* That many bytes were put there. */
static inline void nvl_pdu_advance_direct(struct nvl_pdu_reader *reader, size_t len)
{
	reader->have += (uint32_t)len;
}

/* How far to read past `direct` while `count` transfers of `bytes` in all are due; 0 for freely. If they are
 * large, little past each header, so that the rest lands in its buffer. */
static inline uint32_t nvl_pdu_read_ahead(uint32_t count, uint64_t bytes)
{
	return count && bytes >= (uint64_t)count * 32 * KIB ? 4 * KIB + 512 : 0;
}

/* A termination request about the PDU just read. The reader's `header_bytes` of that PDU must follow it. */
static inline struct nvl_pdu_term nvl_pdu_termination(const struct nvl_pdu_reader *reader,
						      enum nvl_term_status status, uint32_t information)
{
	return (struct nvl_pdu_term){
		.header = { .type = reader->from_host ? NVL_PDU_C2H_TERM : NVL_PDU_H2C_TERM,
			    .hlen = sizeof(struct nvl_pdu_term),
			    .plen = sizeof(struct nvl_pdu_term) + reader->header_bytes },
		.fes = status,
		.fei = information,
	};
}
