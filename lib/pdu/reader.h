/* Splits a byte stream into PDUs, however the bytes are divided among receives. It does no I/O and owns no
 * buffers.
 *
 * Give it bytes with nvl_pdu_feed, then call nvl_pdu_next until that returns NVL_PDU_MORE. */
#pragma once

#include "spec/tcp.h"

enum nvl_pdu_event {
	NVL_PDU_MORE, /* the input is used up */
	/* `header` is complete and valid. If `data_len` is not 0, set `data` or call
	 * nvl_pdu_take_in_place. */
	NVL_PDU_HEADER,
	NVL_PDU_DATA,  /* that PDU's data has all arrived; see `data_damaged` */
	NVL_PDU_FAULT, /* the stream is broken for good; see `fault` */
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

/* Call this after NVL_PDU_HEADER. If the whole PDU is in the input, it returns the data without copying it.
 * Otherwise it returns NULL. */
uint8_t *nvl_pdu_take_in_place(struct nvl_pdu_reader *reader);

/* If the stream's next bytes are PDU data, sets `to` to their destination and returns their number, so that
 * the socket can receive them there directly. Otherwise returns 0. */
static inline uint32_t nvl_pdu_direct(const struct nvl_pdu_reader *reader, uint8_t **to)
{
	if (reader->stage != NVL_READ_DATA || !reader->data)
		return 0;
	*to = reader->data + reader->have;
	return reader->data_len - reader->have;
}

/* Reports that `len` bytes were received directly into the place that nvl_pdu_direct gave. */
static inline void nvl_pdu_advance_direct(struct nvl_pdu_reader *reader, size_t len)
{
	reader->have += (uint32_t)len;
}

/* Returns how many bytes a socket should read beyond its `direct` buffer, or 0 for no limit. `count`
 * transfers with `bytes` in total are expected. If they are large, reading only a little beyond each header
 * lets the rest of the data be received directly into its own buffer. */
static inline uint32_t nvl_pdu_read_ahead(uint32_t count, uint64_t bytes)
{
	return count && bytes >= (uint64_t)count * 32 * KIB ? 4 * KIB + 512 : 0;
}

/* Builds a termination request about the PDU just read. The caller must send `header_bytes` of that PDU's
 * header after it. */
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
