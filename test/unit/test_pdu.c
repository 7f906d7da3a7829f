#include "unit.h"

#include "pdu/reader.h"
#include "pdu/writer.h"

#define PDUS 40
#define DATA_MAX 700

static uint8_t stream[PDUS * (DATA_MAX + 256)], sent[PDUS][DATA_MAX];
static uint32_t lengths[PDUS];

TEST(the_digest_is_crc32c)
{
	CHECK(nvl_digest("123456789", 9) == 0xe3069283);
}

TEST(the_digest_is_right_at_every_length_and_alignment)
{
	uint8_t bytes[600];

	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = (uint8_t)random_below(256);
	for (size_t start = 0; start < 8; start++) {
		uint32_t crc = ~0U;

		for (size_t end = start; end < sizeof(bytes); end++) {
			REQUIRE(nvl_digest(bytes + start, end - start) == ~crc);
			crc ^= bytes[end];
			for (unsigned bit = 0; bit < 8; bit++)
				crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
		}
	}
}

#ifdef __x86_64__
TEST(a_digest_leaves_the_upper_halves_of_vector_registers_clear)
{
	static uint8_t bytes[4096];
	uint64_t upper[2];

	if (!__builtin_cpu_supports("avx"))
		return;
	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = (uint8_t)random_below(256);
	__asm__ volatile("vcmptrueps %%ymm15, %%ymm15, %%ymm15" : : : "xmm15", "memory");

	uint32_t digest = nvl_digest(bytes, sizeof(bytes));

	__asm__ volatile("vextractf128 $1, %%ymm15, %0" : "=m"(upper) : "r"(digest));
	CHECK(!upper[0] && !upper[1]);
}
#endif

static size_t write_stream(struct nvl_pdu_format format)
{
	uint8_t *at = stream;

	for (uint16_t i = 0; i < PDUS; i++) {
		lengths[i] = random_below(3) ? 1 + random_below(DATA_MAX) : 0;
		for (uint32_t byte = 0; byte < lengths[i]; byte++)
			sent[i][byte] = (uint8_t)random_below(256);
		*(struct nvl_pdu_command *)at = (struct nvl_pdu_command){ .sqe.cid = i };
		nvl_pdu_seal(format, at, NVL_PDU_COMMAND, 0, sizeof(struct nvl_pdu_command), lengths[i]);
		at = mempcpy(at + nvl_pdu_head_size(format, sizeof(struct nvl_pdu_command), lengths[i]),
			     sent[i], lengths[i]);
		if (lengths[i] && format.digests & NVL_PDU_DDGST)
			at = mempcpy(at, &(uint32_t){ nvl_digest(sent[i], lengths[i]) }, NVL_DIGEST_SIZE);
	}
	return (size_t)(at - stream);
}

struct outcome {
	unsigned headers, intact, wrong, faults;
};

static void read_events(struct nvl_pdu_reader *reader, struct outcome *outcome)
{
	static uint8_t copy[DATA_MAX];

	for (enum nvl_pdu_event event; !outcome->faults && (event = nvl_pdu_next(reader)) != NVL_PDU_MORE;) {
		if (event == NVL_PDU_HEADER) {
			unsigned cid = ((const struct nvl_pdu_command *)reader->header)->sqe.cid;

			outcome->wrong +=
				cid != outcome->headers++ || cid >= PDUS || reader->data_len != lengths[cid];
			outcome->intact += !reader->data_len;
			if (reader->data_len && reader->data_len <= DATA_MAX &&
			    (random_below(2) || !nvl_pdu_take_in_place(reader)))
				reader->data = copy;
		} else if (event == NVL_PDU_FAULT) {
			outcome->faults++;
		} else if (!reader->data_damaged) {
			*(memcmp(reader->data, sent[outcome->headers - 1], reader->data_len)
				  ? &outcome->wrong
				  : &outcome->intact) += 1;
		}
	}
}

/* In random pieces, some of which land straight in the data's buffer. */
static struct outcome read_stream(uint8_t digests, size_t len, uint32_t longest_piece)
{
	struct nvl_pdu_reader reader = { .from_host = true, .digests = digests };
	struct outcome outcome = { 0 };

	for (size_t at = 0, piece; at < len && !outcome.faults; at += piece) {
		uint8_t *direct = NULL;
		size_t direct_bytes = random_below(2) ? nvl_pdu_direct(&reader, &direct) : 0;

		piece = 1 + random_below(longest_piece);
		piece = NVL_MIN(piece, len - at);
		direct_bytes = NVL_MIN(direct_bytes, piece);
		if (direct_bytes)
			memcpy(direct, stream + at, direct_bytes);
		nvl_pdu_advance_direct(&reader, direct_bytes);
		nvl_pdu_feed(&reader, stream + at + direct_bytes, piece - direct_bytes);
		read_events(&reader, &outcome);
	}
	return outcome;
}

TEST(a_stream_reads_the_same_wherever_it_is_cut)
{
	for (unsigned round = 0; round < 400; round++) {
		struct nvl_pdu_format format = { round % 4, (uint8_t)(4 + 4 * random_below(32)) };
		struct outcome outcome =
			read_stream(format.digests, write_stream(format), 1U << random_below(13));

		REQUIRE(outcome.intact == PDUS && !outcome.wrong && !outcome.faults);
	}
}

TEST(with_both_digests_no_flipped_bit_goes_unnoticed)
{
	struct nvl_pdu_format format = { NVL_PDU_HDGST | NVL_PDU_DDGST, 4 };

	for (unsigned round = 0; round < 2000; round++) {
		size_t len = write_stream(format);

		stream[random_below((uint32_t)len)] ^= (uint8_t)(1U << random_below(8));

		struct outcome outcome = read_stream(format.digests, len, 4096);

		REQUIRE(!outcome.wrong && (outcome.faults || outcome.intact == PDUS - 1));
	}
}
