#include "pdu/reader.h"

#include "pdu/digest.h"

#define FIELD(name) offsetof(struct nvl_pdu_header, name)

static const struct shape {
	uint8_t hlen;
	bool from_host, has_digests, has_data;
} shapes[] = {
	[NVL_PDU_IC_REQ] = { sizeof(struct nvl_pdu_handshake), true, false, false },
	[NVL_PDU_IC_RESP] = { sizeof(struct nvl_pdu_handshake), false, false, false },
	[NVL_PDU_H2C_TERM] = { sizeof(struct nvl_pdu_term), true, false, true },
	[NVL_PDU_C2H_TERM] = { sizeof(struct nvl_pdu_term), false, false, true },
	[NVL_PDU_COMMAND] = { sizeof(struct nvl_pdu_command), true, true, true },
	[NVL_PDU_RESPONSE] = { sizeof(struct nvl_pdu_response), false, true, false },
	[NVL_PDU_H2C_DATA] = { sizeof(struct nvl_pdu_transfer), true, true, true },
	[NVL_PDU_C2H_DATA] = { sizeof(struct nvl_pdu_transfer), false, true, true },
	[NVL_PDU_R2T] = { sizeof(struct nvl_pdu_transfer), false, true, false },
};

static size_t available(const struct nvl_pdu_reader *reader)
{
	return (size_t)(reader->in_end - reader->in);
}

/* Copies input to `to`, or discards it if `to` is NULL, until the current stage has `need` bytes. Returns
 * whether it has. */
static bool fill(struct nvl_pdu_reader *reader, uint8_t *to, uint32_t need)
{
	size_t len = need > reader->have ? NVL_MIN(need - reader->have, available(reader)) : 0;

	if (to && len)
		memcpy(to + reader->have, reader->in, len);
	reader->in += len;
	reader->have += (uint32_t)len;
	return reader->have >= need;
}

static NVL_COLD enum nvl_pdu_event fail(struct nvl_pdu_reader *reader, enum nvl_term_status status,
					uint32_t information, const char *reason)
{
	reader->fault = (struct nvl_pdu_fault){ status, information, reason };
	return NVL_PDU_FAULT;
}

static uint32_t load_digest(const uint8_t *at)
{
	uint32_t digest;

	memcpy(&digest, at, sizeof(digest));
	return digest;
}

/* Checks PLEN and PDO, and computes the length of the PDU's data. `size` is the length of the header with its
 * digest. */
static enum nvl_pdu_event measure_data(struct nvl_pdu_reader *reader, const struct shape *shape,
				       uint32_t size)
{
	const struct nvl_pdu_header *header = reader->header;
	uint32_t offset = shape->has_digests ? header->pdo : size;

	reader->data_len = 0;
	if (header->plen == size)
		return NVL_PDU_HEADER;
	if (header->plen < size || !shape->has_data)
		return fail(reader, NVL_FES_HEADER_FIELD, FIELD(plen), "its length does not fit its type");
	reader->has_digest = shape->has_digests && (reader->digests & NVL_PDU_DDGST);
	if (shape->has_digests && reader->has_digest != !!(header->flags & NVL_PDU_DDGST))
		return fail(reader, NVL_FES_HEADER_FIELD, FIELD(flags),
			    "its data digest flag is not as agreed");
	if (offset < size || offset > header->plen)
		return fail(reader, NVL_FES_HEADER_FIELD, FIELD(pdo), "its data offset is outside it");

	uint32_t overhead = offset + reader->has_digest * NVL_DIGEST_SIZE;

	if (header->plen <= overhead)
		return fail(reader, NVL_FES_HEADER_FIELD, FIELD(plen), "its length leaves no room for data");
	reader->data_len = header->plen - overhead;
	reader->padding = offset - size;
	reader->data = NULL;
	reader->stage = NVL_READ_PADDING;
	return NVL_PDU_HEADER;
}

/* A header that arrives in one piece is parsed in place. Only a split header is copied. */
static enum nvl_pdu_event read_header(struct nvl_pdu_reader *reader)
{
	bool in_place = !reader->have && available(reader) >= sizeof(struct nvl_pdu_header);

	if (!in_place && !fill(reader, reader->cut, sizeof(struct nvl_pdu_header)))
		return NVL_PDU_MORE;

	const struct nvl_pdu_header *header = (const void *)(in_place ? reader->in : reader->cut);
	const struct shape *shape = header->type < NVL_COUNT(shapes) ? &shapes[header->type] : NULL;

	reader->header = header;
	reader->header_bytes = sizeof(*header);
	if (unlikely(!shape || !shape->hlen || shape->from_host != reader->from_host))
		return fail(reader, NVL_FES_HEADER_FIELD, FIELD(type),
			    "its type is unknown in this direction");
	if (unlikely(header->hlen != shape->hlen))
		return fail(reader, NVL_FES_HEADER_FIELD, FIELD(hlen),
			    "its header length does not fit its type");

	bool has_digest = shape->has_digests && (reader->digests & NVL_PDU_HDGST);
	uint32_t size = shape->hlen + has_digest * NVL_DIGEST_SIZE;

	if (unlikely(shape->has_digests && has_digest != !!(header->flags & NVL_PDU_HDGST)))
		return fail(reader, NVL_FES_HEADER_FIELD, FIELD(flags),
			    "its header digest flag is not as agreed");
	if (likely(in_place && available(reader) >= size)) {
		reader->in += size;
	} else {
		if (!fill(reader, reader->cut, size))
			return NVL_PDU_MORE;
		reader->header = header = (const void *)reader->cut;
		reader->have = 0;
	}
	reader->header_bytes = shape->hlen;
	if (has_digest) {
		uint32_t digest = load_digest((const uint8_t *)header + shape->hlen);

		if (unlikely(digest != nvl_digest(header, shape->hlen)))
			return fail(reader, NVL_FES_HEADER_DIGEST, digest, "its header digest is wrong");
	}
	return measure_data(reader, shape, size);
}

uint8_t *nvl_pdu_take_in_place(struct nvl_pdu_reader *reader)
{
	if (available(reader) <
	    (size_t)reader->padding + reader->data_len + (size_t)reader->has_digest * NVL_DIGEST_SIZE)
		return NULL;
	reader->data = reader->in + reader->padding;
	reader->in = reader->data + reader->data_len;
	reader->stage = NVL_READ_DIGEST;
	return reader->data;
}

static bool finish_stage(struct nvl_pdu_reader *reader, uint8_t *to, uint32_t need, unsigned next)
{
	if (!fill(reader, to, need))
		return false;
	reader->have = 0;
	reader->stage = next;
	return true;
}

enum nvl_pdu_event nvl_pdu_next(struct nvl_pdu_reader *reader)
{
	if (reader->stage == NVL_READ_HEADER)
		return reader->in == reader->in_end ? NVL_PDU_MORE : read_header(reader);
	if (reader->stage == NVL_READ_PADDING && !finish_stage(reader, NULL, reader->padding, NVL_READ_DATA))
		return NVL_PDU_MORE;
	if (reader->stage == NVL_READ_DATA &&
	    !finish_stage(reader, reader->data, reader->data_len, NVL_READ_DIGEST))
		return NVL_PDU_MORE;
	if (!finish_stage(reader, reader->cut, reader->has_digest * NVL_DIGEST_SIZE, NVL_READ_HEADER))
		return NVL_PDU_MORE;
	reader->data_damaged = reader->has_digest && reader->data &&
			       load_digest(reader->cut) != nvl_digest(reader->data, reader->data_len);
	return NVL_PDU_DATA;
}
