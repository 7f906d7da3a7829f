/* A host's byte stream, through the real sockets and the TCP transport. The input is a plan and the stream.
 * In one role it is what the host says in its TLS handshake instead. */
#include "host.h"
#include "scene.h"
#include "tls_hello.h"

#include <stdlib.h>

/* Beyond this the rest comes at once, so that a long stream in single bytes takes no longer than others. */
#define PIECES_MAX 192U
#define ZERO_TAIL_SIZE (130 * KIB)
#define ROLE_TLS_HELLO (ROLE_NO_HANDSHAKE + 1)

enum plan_flag {
	MEND_HEADER_DIGESTS = 1 << 0,
	MEND_DATA_DIGESTS = 1 << 1,
	CUT_AFTER_PDUS = 1 << 2, /* which lets an R2T come before its data */
	ZERO_TAIL = 1 << 3,	 /* which completes a transfer that is longer than an input */
	READ_AT_END = 1 << 4,
	FALL_SILENT = 1 << 5,
	STOP_TARGET = 1 << 6,
	WANDER = 1 << 7,
};

/* seeds.py writes this too. */
struct plan {
	uint8_t scene, role, style, flags;
	uint8_t pause; /* after each piece, as a power of 2 in microseconds */
	uint8_t disturb_at, disturbance, disturb_detail; /* before that piece; 0 for never */
	uint16_t cuts[4];				 /* the sizes of the pieces, in turn; 0 for no cut */
	uint16_t rooms[4];				 /* how much the host reads after each; 0 for all */
};
NVL_WIRE_SIZE(struct plan, 24);

static struct host admin, host;

/* Where the PDU at `at` says that it ends, or the end of the stream if that makes no sense. */
static size_t end_of_pdu(const uint8_t *stream, size_t len, size_t at)
{
	if (len - at < sizeof(struct nvl_pdu_header))
		return len;

	uint32_t plen = ((const struct nvl_pdu_header *)(stream + at))->plen;

	return plen >= sizeof(struct nvl_pdu_header) && plen <= len - at ? at + plen : len;
}

static void put_digest(uint8_t *data, size_t len)
{
	memcpy(data + len, &(uint32_t){ host_crc32c(data, len) }, NVL_DIGEST_SIZE);
}

/* A fuzzer cannot guess a CRC. */
static void mend_digests(uint8_t *pdu, size_t len, uint8_t flags)
{
	const struct nvl_pdu_header *header = (const void *)pdu;

	if (len < sizeof(*header))
		return;
	if (flags & MEND_HEADER_DIGESTS && header->flags & NVL_PDU_HDGST && header->hlen >= sizeof(*header) &&
	    header->hlen + NVL_DIGEST_SIZE <= len)
		put_digest(pdu, header->hlen);
	if (flags & MEND_DATA_DIGESTS && header->flags & NVL_PDU_DDGST && header->pdo >= sizeof(*header) &&
	    header->pdo + NVL_DIGEST_SIZE < len)
		put_digest(pdu + header->pdo, len - header->pdo - NVL_DIGEST_SIZE);
}

static void exchange(const struct plan *plan, unsigned piece, const uint8_t *data, size_t len)
{
	if (piece + 1 == plan->disturb_at)
		scene_disturb(plan->disturbance, plan->disturb_detail);
	if (plan->flags & WANDER)
		host.wire->cpu = (int)(piece / 4 % REACTORS);
	host.wire->room = plan->rooms[piece % NVL_COUNT(plan->rooms)] ?: WIRE_UNLIMITED;
	host_send(&host, data, len);
	machine_wait(USEC << plan->pause % 26);
	host_receive(&host);
}

static void play(const struct plan *plan, uint8_t *stream, size_t len)
{
	unsigned piece = 0;

	for (size_t at = 0, end; at < len; at = end) {
		end = end_of_pdu(stream, len, at);
		mend_digests(stream + at, end - at, plan->flags);
	}
	for (size_t at = 0, pdu_end = 0, size; at < len && !host.wire->closed; at += size, piece++) {
		size = NVL_MIN(plan->cuts[piece % NVL_COUNT(plan->cuts)] ?: len, len - at);
		if (plan->flags & CUT_AFTER_PDUS) {
			pdu_end = at == pdu_end ? end_of_pdu(stream, len, at) : pdu_end;
			size = NVL_MIN(size, pdu_end - at);
		}
		if (piece == PIECES_MAX)
			size = len - at;
		exchange(plan, piece, stream + at, size);
	}
	if (plan->flags & ZERO_TAIL)
		exchange(plan, piece, NULL, ZERO_TAIL_SIZE);
}

static void finish(const struct plan *plan)
{
	if (plan->flags & READ_AT_END) {
		host.wire->room = WIRE_UNLIMITED;
		scene_drain_disks();
	}
	/* A larger jump of the clock would be a stall of the target, which does not count against the host.
	 */
	for (unsigned i = 0; plan->flags & FALL_SILENT && i < 240; i++)
		machine_wait(250 * MSEC);
	host_receive(&host);
	REQUIRE(!(plan->flags & FALL_SILENT && host.terminated) || host.wire->closed,
		"a connection outlives its C2HTermReq by a minute");
	scene_close(!(plan->flags & STOP_TARGET));
	host_receive(&host);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct plan plan;

	if (size <= sizeof(plan))
		return 0;
	memcpy(&plan, data, sizeof(plan));
	size -= sizeof(plan);
	plan.role %= ROLE_TLS_HELLO + 1;
	if (plan.role == ROLE_TLS_HELLO) {
		tls_hello_try(plan.flags, data + sizeof(plan), size);
		return 0;
	}

	enum host_role role = plan.role;
	uint8_t *stream = memcpy(malloc(size), data + sizeof(plan), size);

	scene_open(plan.scene);
	if (role == ROLE_IO_1 || role == ROLE_IO_2)
		host_open(&admin, ROLE_ADMIN, 0, 0);
	host_open(&host, role, plan.style, admin.cntlid);
	REQUIRE(host.cntlid || !host.command_count, "a good Connect was refused");
	host.knows_commands = false;
	play(&plan, stream, size);
	finish(&plan);
	host_free(&admin);
	host_free(&host);
	free(stream);
	return 0;
}
