/* One NVMe/TCP connection. Private to lib/nvmf_tcp. */
#pragma once

#include "nvmf/qpair.h"
#include "nvmf_tcp/handshaker.h"
#include "nvmf_tcp/tcp.h"
#include "pdu/reader.h"
#include "pdu/writer.h"

struct nvl_tcp_transport {
	struct nvl_transport base;
	struct nvl_tcp_opts opts;
	struct nvl_sock_layer *sockets;
	struct nvl_acceptor *acceptor;
	struct nvl_handshaker handshaker;
	enum nvl_tcp_input input; /* any thread may read it */
};

struct nvl_tcp_port {
	struct nvl_ip_port base;
	struct nvl_listening listening;
};

struct nvl_tcp_req {
	struct nvl_req base;
	uint32_t wire_bytes; /* of its PDUs, as last gathered */
	uint32_t received;   /* of the data that an R2T asked for */
	uint32_t digest;     /* of the data to send */
	uint16_t failure;    /* a status to complete with once its data has been received */
	bool awaits_data;    /* its R2T has been sent */
	bool has_digest;
} NVL_OWN_LINE;

enum nvl_tcp_phase {
	NVL_TCP_HANDSHAKE,
	NVL_TCP_OPEN,
	NVL_TCP_ENDING, /* input is dropped; the last bytes go out, and then the host should close */
};

#define NVL_NOT_ONLY_BULK (1U << 30)

struct nvl_tcp_conn {
	struct nvl_qpair qp;
	struct nvl_sock sock;
	enum nvl_tcp_phase phase;
	struct nvl_pdu_format format;
	bool c2h_success;

	struct nvl_pdu_reader reader;
	struct nvl_tcp_req *receiving; /* the request whose data is arriving */
	uint32_t awaited_reqs;
	uint64_t awaited_bytes;

	struct nvl_list to_send; /* requests with a reply or an R2T */
	uint32_t first_sent;	 /* bytes of the first request's PDUs that have been sent */
	uint32_t gathered;	 /* requests in the send that is under way */
	uint32_t bulk_replies;	 /* large writes on `to_send`; NVL_NOT_ONLY_BULK or more beside any other
				    request */
	uint32_t control_len;
	uint8_t control[sizeof(struct nvl_pdu_handshake) + sizeof(struct nvl_pdu_term) + NVL_TERM_DATA_MAX];

	struct nvl_timer watchdog;
	uint64_t watchdog_due; /* or 0; unlike the timer, it outlasts a move to another reactor */
	uint64_t received_at, data_at,
		sent_at; /* when any input, data for an R2T, and output last made progress */
	uint64_t ending_since;
};

extern const struct nvl_transport_ops nvl_tcp_ops;
extern const struct nvl_sock_handler nvl_tcp_handler;

static inline struct nvl_tcp_transport *nvl_tcp_of(struct nvl_transport *transport)
{
	return nvl_container_of(transport, struct nvl_tcp_transport, base);
}

static inline struct nvl_tcp_conn *nvl_conn_of(const struct nvl_qpair *qp)
{
	return nvl_container_of(qp, struct nvl_tcp_conn, qp);
}

static inline struct nvl_tcp_req *nvl_tcp_req_of(struct nvl_req *req)
{
	return nvl_container_of(req, struct nvl_tcp_req, base);
}

static inline uint64_t nvl_conn_now(const struct nvl_tcp_conn *conn)
{
	return conn->qp.group->reactor->now;
}

/* The SUCCESS flag can replace the response only if the host needs neither the SQ head pointer nor a result.
 */
static inline bool nvl_tcp_data_ends_command(const struct nvl_tcp_conn *conn, const struct nvl_req *req)
{
	return conn->c2h_success && !conn->qp.flow_control && !req->cqe.result;
}

static inline uint16_t nvl_tcp_tag_of(const struct nvl_tcp_conn *conn, const struct nvl_tcp_req *req)
{
	return (uint16_t)(req - nvl_tcp_req_of(nvl_qpair_slot(&conn->qp, 0)));
}

int nvl_tcp_listen(struct nvl_port *base, struct nvl_error *err);
void nvl_tcp_unlisten(struct nvl_port *base);

void nvl_tcp_stop(struct nvl_transport *transport);

/* Returns a connection without a socket, or NULL if there is no memory. Open the socket, and then call
 * nvl_tcp_describe. */
struct nvl_tcp_conn *nvl_tcp_new_conn(const struct nvl_tcp_port *port);
void nvl_tcp_describe(struct nvl_tcp_conn *conn);

/* Starts serving a connected descriptor, or closes it if there is no room for it. `tls` is set if the port is
 * secure. Call it on a thread that may block. */
void nvl_tcp_serve(struct nvl_tcp_port *port, int fd, struct nvl_tls *tls);

/* Evicts one connection that must give way, and waits until it has been freed. Returns false
 * if there is none, or the wait times out. `newcomer` is the address that needs room, or NULL. `shortage` is
 * the reason to log. */
bool nvl_tcp_make_room(struct nvl_tcp_transport *tcp, const union nvl_endpoint *newcomer,
		       const char *shortage);

/* Arms the watchdog, which closes the connection if the host stalls for data_timeout_sec. */
void nvl_tcp_watch(struct nvl_tcp_conn *conn);

/* Stops or resumes the connection's input, as the transport's `input` says. Its time limits begin anew when
 * it resumes. */
void nvl_tcp_follow_input(struct nvl_tcp_conn *conn);

/* Discards further input, and ends the connection once any PDU in `control` has been sent. */
void nvl_tcp_end(struct nvl_tcp_conn *conn);

void nvl_tcp_receive(struct nvl_sock *sock, const struct nvl_received *bytes);
void nvl_tcp_plan_reads(struct nvl_tcp_conn *conn);

void nvl_tcp_queue(struct nvl_req *req);
void nvl_tcp_gather(struct nvl_sock *sock, struct nvl_gather *gather);
size_t nvl_tcp_next_size(struct nvl_sock *sock);
bool nvl_tcp_sent(struct nvl_sock *sock, size_t bytes);

/* Upgrades, in handover.c and stream_state.c. */
void nvl_tcp_save_port(const struct nvl_port *port, struct nvl_writer *writer);
void nvl_tcp_save_stream(const struct nvl_tcp_conn *conn, struct nvl_writer *writer);
/* The queue pair has its requests already. Rejects `saved` if it does not agree with them. */
void nvl_tcp_restore_stream(struct nvl_tcp_conn *conn, struct nvl_reader saved);
