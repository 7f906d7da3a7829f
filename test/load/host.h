/* A small NVMe/TCP host, for tests that need more I/O than Python makes. Any error ends the program. */
#pragma once

#include "pdu/reader.h"
#include "pdu/writer.h"
#include "sock/address.h"

struct host_options {
	union nvl_endpoint target;
	const char *subnqn, *hostnqn;
	uint8_t digests;
};

struct command {
	uint8_t *data;
	uint32_t len;
	bool outstanding;
	uint64_t result;
};

struct queue {
	int fd;
	bool blocked;
	struct nvl_pdu_format format;
	struct nvl_pdu_reader reader;
	struct nvl_pdu_transfer transfer; /* the C2HData whose data is arriving */
	uint32_t in_capsule, max_h2c;
	uint8_t *out;
	size_t out_len, out_sent, out_size;
	unsigned depth;
	struct command *commands;
	void (*completed)(struct queue *queue, uint16_t cid);
	void *context;
};

struct controller {
	struct queue *admin;
	uint16_t cntlid, queues;
	uint32_t in_capsule, block_size;
	uint64_t blocks;
};

void die(const char *format, ...) NVL_PRINTF(1) __attribute__((noreturn));

void open_controller(const struct host_options *options, struct controller *controller);
struct queue *open_io_queue(const struct host_options *options, struct controller *controller,
			    unsigned depth);

void queue_submit(struct queue *queue, struct nvl_sqe sqe, void *data, uint32_t len, bool to_target);

/* Neither blocks. The first returns whether everything has gone out. */
bool queue_send(struct queue *queue);
void queue_receive(struct queue *queue);
