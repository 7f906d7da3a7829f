/* The host's side of an NVMe/TCP connection. Private to lib/nvme.
 *
 * A thread that waits for a synchronous command sends and receives on the socket itself, which is called
 * pumping. The admin queue is always pumped. An I/O queue is pumped until it is connected, and then its
 * socket joins its reactor's group. Both ways use nvl_host_gather, nvl_host_sent and nvl_host_receive. */
#pragma once

#include "nvme/remote.h"
#include "nvme/transport.h"
#include "pdu/reader.h"
#include "pdu/writer.h"

/* One command that is outstanding or waiting to be sent. */
struct nvl_host_req {
	struct nvl_list link; /* while it has a PDU to send, or is on `answered` */
	struct nvl_sqe sqe;
	uint8_t *data;
	uint32_t len;
	uint32_t moved;	  /* bytes of the data that have been sent or received */
	uint32_t granted; /* where the latest R2T ends */
	uint32_t wire_bytes, digest;
	uint32_t sent_before; /* the socket's number for the next zero-copy send after the last with its data
			       */
	struct nvl_cqe cqe;   /* while it is on `answered` */
	uint16_t tag;
	bool active, announced, has_digest, damaged;
};

struct nvl_host_conn {
	struct nvl_nvme_queue base;
	enum { NVL_HOST_CLOSED, NVL_HOST_HANDSHAKE, NVL_HOST_OPEN, NVL_HOST_BROKEN } phase;
	bool in_group;
	struct nvl_pdu_format format;
	uint32_t capsule_data, h2c_data_max;

	struct nvl_list to_send;
	uint32_t first_sent, gathered;
	/* Writes that the target has answered while the kernel may still send from their data. */
	struct nvl_list answered;
	struct nvl_task completer;

	struct nvl_pdu_reader reader;
	struct nvl_host_req *receiving;
	bool ends_command; /* the arriving C2HData has the SUCCESS flag, so no response follows */
	uint32_t reads;	   /* outstanding reads; `read_bytes` is their total size */
	uint64_t read_bytes;

	struct nvl_sock sock;
	struct nvl_task closer;
	unsigned answer_count;
	struct nvl_cqe answers[NVL_NVME_ADMIN_ENTRIES]; /* completions of a pumped queue */
	struct nvl_host_req reqs[];
};

static inline struct nvl_host_conn *nvl_host_conn_of(struct nvl_nvme_queue *queue)
{
	return nvl_container_of(queue, struct nvl_host_conn, base);
}

static inline struct nvl_host_conn *nvl_host_on(struct nvl_sock *sock)
{
	return nvl_container_of(sock, struct nvl_host_conn, sock);
}

static inline bool nvl_host_req_reads(const struct nvl_host_req *req)
{
	return req->len && !((req->sqe.opcode == NVL_OPC_FABRICS ? req->sqe.fctype : req->sqe.opcode) & 1);
}

/* Stops all sending and receiving, and wakes the monitor. `reason` must be a static string. */
void nvl_host_break(struct nvl_host_conn *conn, const char *reason);

void nvl_host_submit(struct nvl_nvme_queue *queue, const struct nvl_sqe *sqe, void *data, uint32_t len);
void nvl_host_queue_pdu(struct nvl_host_conn *conn, struct nvl_host_req *req);
void nvl_host_plan_reads(struct nvl_host_conn *conn);

void nvl_host_gather(struct nvl_sock *sock, struct nvl_gather *gather);
bool nvl_host_sent(struct nvl_sock *sock, size_t bytes);
void nvl_host_complete_answered(struct nvl_task *task);
void nvl_host_receive(struct nvl_sock *sock, const struct nvl_received *bytes);

/* The transport's functions for queues; see struct nvl_nvme_transport. */
struct nvl_nvme_queue *nvl_host_alloc_queue(struct nvl_nvme_ctrlr *ctrlr, uint16_t qid, uint16_t entries,
					    int node);
unsigned nvl_host_reap(struct nvl_nvme_queue *queue, struct nvl_cqe *cqes, unsigned room);
void nvl_host_leave(struct nvl_nvme_queue *queue);
/* After nvl_host_leave, on a thread that may block: waits until the kernel no longer reads commands' data. */
void nvl_host_await_sends(struct nvl_nvme_queue *queue);
void nvl_host_enter(struct nvl_host_conn *conn, struct nvl_sock_layer *sockets);

/* Like nvl_sock_connect, followed by a TLS handshake with the controller's pre-shared key. */
int nvl_host_connect_tls(struct nvl_nvme_ctrlr *ctrlr, struct nvl_tls **tls, struct nvl_error *err);

/* Takes over a connected descriptor and its TLS state, if any. Forgets all earlier commands, sends ICReq and
 * waits for ICResp. */
int nvl_host_handshake(struct nvl_host_conn *conn, int fd, struct nvl_tls *tls, uint8_t digests,
		       uint64_t timeout, struct nvl_error *err);
