/* The load generator's connections. Unlike those of test/load they never copy or look at data, since they
 * must cost less than the fastest target's. Any error ends the program. */
#pragma once

#include "tls.h"

#include <netinet/in.h>

#define DEPTH_MAX 127
#define PDU_MAX (MIB + 4 * KIB)

struct host {
	struct sockaddr_in target;
	const char *subnqn, *hostnqn;
	const char *psk_identity, *psk; /* for TLS */
	bool digests;
	/* What open_controller finds. */
	uint16_t cntlid;
	uint32_t block_size, in_capsule, max_transfer;
	uint64_t blocks;
};

struct queue {
	int fd;
	struct tls *tls;
	bool digests, is_bulk;
	unsigned depth, read_percent;
	uint32_t io_size, max_h2c;
	size_t first_part, part_count, headers_used, input_len;
	uint64_t started_at[DEPTH_MAX];
	struct iovec parts[16 * KIB];
	uint8_t headers[512 * KIB]; /* a ring, far larger than all the headers that can be unsent */
	uint8_t input[PDU_MAX + TLS_RECORD_MAX];
};

void open_controller(struct host *host, unsigned io_queues);
struct queue *open_queue(struct host *host, uint16_t qid, unsigned depth);

/* The header is copied. The data must last until it is sent. */
void queue_add_pdu(struct queue *queue, struct nvl_pdu_header *header, const void *data, uint32_t len);

/* Neither blocks. The second returns whether more input has come. */
void queue_flush(struct queue *queue);
bool queue_receive(struct queue *queue);

/* Drops the input's first bytes. */
void queue_consume(struct queue *queue, size_t len);

/* The PDU at that offset of the input, or NULL if it is not all there. */
static inline const struct nvl_pdu_header *queue_pdu_at(const struct queue *queue, size_t at)
{
	const struct nvl_pdu_header *header = (const void *)(queue->input + at);

	if (queue->input_len - at < sizeof(*header))
		return NULL;
	if (header->plen < sizeof(struct nvl_pdu_response) || header->plen > PDU_MAX)
		die("a PDU has %u bytes", header->plen);
	return header->plen <= queue->input_len - at ? header : NULL;
}
