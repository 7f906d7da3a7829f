#include "pdu/handover.h"

#include "pdu/digest.h"

void nvl_pdu_reader_save(const struct nvl_pdu_reader *reader, struct nvl_writer *writer)
{
	if (reader->stage == NVL_READ_HEADER) {
		nvl_save_bytes(writer, "header", reader->cut, reader->have);
		return;
	}
	nvl_save_uint(writer, "data_length", reader->data_len);
	if (reader->stage == NVL_READ_PADDING)
		nvl_save_uint(writer, "padding_left", reader->padding - reader->have);
	else
		nvl_save_uint(writer, "data_received",
			      reader->stage == NVL_READ_DATA ? reader->have : reader->data_len);
	if (reader->stage == NVL_READ_DIGEST)
		nvl_save_bytes(writer, "digest", reader->cut, reader->have);
}

static void restore_cut(struct nvl_pdu_reader *reader, struct nvl_reader saved, const char *name, size_t most)
{
	size_t len;
	const void *bytes = nvl_saved_bytes(saved, name, most, &len);

	memcpy(reader->cut, bytes, len);
	reader->have = (uint32_t)len;
}

void nvl_pdu_reader_restore(struct nvl_pdu_reader *reader, struct nvl_reader saved)
{
	reader->data_len = (uint32_t)nvl_saved_uint(saved, "data_length", UINT32_MAX);
	if (!reader->data_len) {
		reader->stage = NVL_READ_HEADER;
		restore_cut(reader, saved, "header", sizeof(reader->cut) - 1);
		return;
	}
	reader->has_digest = reader->digests & NVL_PDU_DDGST;
	reader->padding = (uint32_t)nvl_saved_uint(saved, "padding_left", UINT8_MAX);
	reader->have =
		(uint32_t)nvl_saved_uint(saved, "data_received", reader->padding ? 0 : reader->data_len);
	reader->stage = reader->padding ? NVL_READ_PADDING : NVL_READ_DATA;
	if (reader->have < reader->data_len)
		return;
	reader->stage = NVL_READ_DIGEST;
	restore_cut(reader, saved, "digest", NVL_DIGEST_SIZE - 1);
	if (!reader->has_digest) /* the PDU would have been complete */
		nvl_saved_reject(saved);
}
