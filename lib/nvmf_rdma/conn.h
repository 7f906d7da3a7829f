/* The parts of the RDMA transport. Private to lib/nvmf_rdma.
 *
 * Reactors post and poll. Every call that enters the kernel's connection manager, or makes or destroys a
 * queue pair, is slow, and belongs to the manager thread. A connection goes between the two by message:
 *
 *   manager: request -> reactor: arrive -> manager: accept
 *   reactor: close -> manager: disconnect -> reactor: drain -> manager: destroy -> reactor: gone */
#pragma once

#include "nvmf/qpair.h"
#include "nvmf_rdma/rdma.h"
#include "rdma/cq.h"
#include "spec/rdma.h"

#define NVL_RDMA_DESCRIPTORS_MAX 16U
/* The number of work requests in the longest reply: an RDMA write for each descriptor, and one send. */
#define NVL_RDMA_REPLY_MAX (NVL_RDMA_DESCRIPTORS_MAX + 1)
#define NVL_RDMA_BATCH_MAX 128U

/* The flags in a work request's ID. An ID without them is a pointer to a receive. In an ID with them, the
 * upper bits count the send queue entries that were posted up to and including this one. */
enum { NVL_WORK_SEND_QUEUE = 1 << 0, NVL_WORK_READ = 1 << 1, NVL_WORK_SHIFT = 2 };

struct nvl_rdma_transport {
	struct nvl_transport base;
	struct nvl_rdma_opts opts;
	struct nvl_ip_env env;

	/* The thread that holds this lock acts as the manager: either nvl-rdma or the control thread.
	 * Reactors never take it. */
	pthread_mutex_t lock;
	pthread_mutex_t devices_lock; /* held to change `devices`, and by other threads to read it */
	struct rdma_event_channel *channel;
	struct nvl_list ports, devices;
	struct nvl_list unaccepted, disconnecting; /* of connections, by `wait_link` */
	unsigned load[NVL_MAX_REACTORS][2];	   /* admin queues, and I/O queues */
	uint64_t next_retry;			   /* for the ports that have lost their device */
	pthread_t thread;
	bool stopping;
	struct nvl_mailbox mailbox;
};

struct nvl_rdma_port {
	struct nvl_ip_port base;
	struct nvl_list link;
	struct rdma_cm_id *id; /* NULL while its device is away */
};

struct nvl_rdma_receive {
	struct nvl_sqe *sqe;
	struct nvl_buf *data; /* a command with in-capsule data takes over this buffer */
	struct nvl_rdma_receives *set;
	struct nvl_rdma_receive *next_due;
};

/* The buffers of a receive queue. A receive is posted again in the same turn in which it completed. */
struct nvl_rdma_receives {
	struct nvl_rdma_group *group;
	struct ibv_qp *qp; /* NULL for the shared queue */
	struct nvl_rdma_keys *keys;
	unsigned count;
	struct nvl_rdma_receive *at, *due;
	struct nvl_buf **pages; /* for the commands */
	struct nvl_task post;
	struct nvl_timer retry;
};

/* See backlog.c. */
struct nvl_rdma_backlog {
	struct nvl_timer heartbeat;
	uint64_t awake_at;
	uint64_t since; /* when the last stall began */
	uint64_t idle_polls,
		completions_end; /* the queue's counts at the end of that stall and of its backlog */
};

/* What one reactor has on one device. */
struct nvl_rdma_group {
	struct nvl_rdma_cq cq;
	struct nvl_rdma_device *device;
	struct nvl_reactor *reactor;
	struct nvl_rdma_keys keys;
	struct nvl_index conns; /* by queue pair number */
	struct ibv_srq *srq;
	struct nvl_rdma_receives shared;
	uint32_t capsule_data;
	struct nvl_rdma_counts counts;
	struct nvl_rdma_backlog backlog;

	/* Only the manager uses these. */
	unsigned srq_depth, completions_promised;
	struct nvl_error start_error;
};

/* An RDMA device. Only the manager changes it. */
struct nvl_rdma_device {
	struct nvl_list link, conns;
	struct nvl_rdma_transport *rdma;
	struct nvl_rdma_domain *domain;
	struct rdma_cm_id *removal_id; /* keeps the device open, and receives its removal event */
	bool is_lost;
	struct nvl_rdma_group *group[NVL_MAX_REACTORS]; /* NULL for a reactor that takes no connections */
};

struct nvl_rdma_req {
	struct nvl_req base;
	struct nvl_keyed_sgl only;
	const struct nvl_keyed_sgl *descriptors; /* point to `only`, or into `capsule` */
	struct nvl_buf *capsule;
	uint8_t descriptor_count, next_descriptor;
	bool invalidates;
	uint32_t invalidated_key;
	uint32_t moved;	  /* bytes for which work has been posted */
	uint32_t landed;  /* how many of those belong to the next descriptor; only on iWARP */
	uint64_t ends_at; /* the work is done when the connection's `ended` reaches this */
} NVL_OWN_LINE;

struct nvl_rdma_conn {
	struct nvl_qpair qp;
	struct nvl_rdma_group *group;
	struct rdma_cm_id *id;
	struct ibv_qp *verbs;
	struct nvl_rdma_keys *keys;	      /* its group's, or its enclosure's */
	struct nvl_rdma_enclosure *enclosure; /* NULL unless the device is iWARP */
	uint32_t depth, send_depth, reads_max, reads;
	uint64_t posted, ended; /* running totals of send queue entries */
	struct nvl_list to_reply, to_fetch, on_wire;
	uint32_t replies;    /* whose request has not been released */
	uint64_t last_batch; /* the completion queue's count when it last had something for this connection */
	struct nvl_list early;
	uint32_t early_count;
	struct nvl_task flush;
	struct nvl_timer watchdog;
	uint64_t progress_at;
	struct nvl_countdown countdown; /* for the host to make further progress */
	uint64_t counted_from;		/* the value of `progress_at` that it runs for */
	bool can_invalidate, core_is_done, is_gone;
	struct nvl_index_link by_number;
	struct nvl_rdma_receives own;
	/* Buffers that the device may still use after the connection has closed. They are held until the
	 * queue pair is destroyed. There is room for one for each request slot. */
	struct nvl_buf **kept;
	uint32_t kept_count;
	struct nvl_msg accept, hang_up, ending;

	/* Only the manager uses these. */
	struct nvl_list link, wait_link;
	uint16_t qid;
	bool accepted, hung_up, took_last_receive;
	uint64_t drain_at;
};

extern const struct nvl_transport_ops nvl_rdma_ops;

static inline struct nvl_rdma_transport *nvl_rdma_of(struct nvl_transport *transport)
{
	return nvl_container_of(transport, struct nvl_rdma_transport, base);
}

static inline struct nvl_rdma_conn *nvl_rdma_conn_of(const struct nvl_qpair *qp)
{
	return nvl_container_of(qp, struct nvl_rdma_conn, qp);
}

static inline struct nvl_rdma_req *nvl_rdma_req_of(struct nvl_req *req)
{
	return nvl_container_of(req, struct nvl_rdma_req, base);
}

/* The manager's functions, in manager.c, admit.c and device.c. */
int nvl_rdma_listen(struct nvl_port *base, struct nvl_error *err);
void nvl_rdma_unlisten(struct nvl_port *base);
void nvl_rdma_stop(struct nvl_transport *transport);

/* Handles a connection request. Returns false if it was rejected, and the caller must then destroy its ID. */
bool nvl_rdma_admit(struct nvl_rdma_port *port, const struct rdma_cm_event *event);
/* Adds a connection to the load of its reactor and completion queue if `sign` is 1, or removes it if `sign`
 * is -1. */
void nvl_rdma_count_conn(struct nvl_rdma_conn *conn, int sign);
void nvl_rdma_accept(struct nvl_rdma_conn *conn);
void nvl_rdma_reject(struct rdma_cm_id *id, enum nvl_rdma_reject_status status);

/* Finds the device of a connection manager ID. A new device is set up with a group on each usable reactor. */
int nvl_rdma_device_get(struct nvl_rdma_transport *rdma, struct rdma_cm_id *id, struct nvl_rdma_device **out,
			struct nvl_error *err);
/* The device must have no connections. */
void nvl_rdma_device_close(struct nvl_rdma_device *device);

/* The life of a connection, in conn.c. The manager calls the first two functions, and the reactor calls the
 * others. */
void nvl_rdma_hang_up(struct nvl_rdma_conn *conn);
void nvl_rdma_begin_drain(struct nvl_rdma_conn *conn);
void nvl_rdma_take_completions(struct nvl_rdma_cq *cq, const struct ibv_wc *done, unsigned count);
void nvl_rdma_break(struct nvl_rdma_conn *conn, const char *reason);
void nvl_rdma_check_on_host(struct nvl_timer *timer);

/* Allocates and posts `count` receives; see receives.c. `conn` is NULL for the shared queue. The set must be
 * freed after a failure too. */
int nvl_rdma_receives_start(struct nvl_rdma_receives *set, struct nvl_rdma_group *group,
			    struct nvl_rdma_conn *conn, unsigned count, struct nvl_error *err);
/* Call nvl_rdma_receives_stop before the receive queue is destroyed, and nvl_rdma_receives_free
 * afterwards. */
void nvl_rdma_receives_stop(struct nvl_rdma_receives *set);
void nvl_rdma_receives_free(struct nvl_rdma_receives *set);
struct nvl_buf *nvl_rdma_receive_take_data(struct nvl_rdma_receive *receive);
void nvl_rdma_receive_again(struct nvl_rdma_receive *receive);
/* Posts the receives that are due now, instead of later in the turn. */
void nvl_rdma_receives_post(struct nvl_rdma_receives *set);

/* For iWARP, in enclosure.c. The manager calls the first two. Free the enclosure, which may be NULL, after
 * the queue pair has been destroyed, and also after a failure to make it. */
int nvl_rdma_enclose(struct nvl_rdma_conn *conn, struct nvl_error *err);
void nvl_rdma_free_enclosure(struct nvl_rdma_enclosure *enclosure);
/* Returns the buffer for an RDMA read, which may take fewer than `len` bytes. */
struct ibv_sge nvl_rdma_begin_landing(struct nvl_rdma_enclosure *enclosure, void *destination, uint32_t len);
/* Copies the data of the oldest read to its destination. */
void nvl_rdma_end_landing(struct nvl_rdma_enclosure *enclosure);

/* Commands, in capsule.c. */
void nvl_rdma_start_heartbeat(struct nvl_rdma_group *group);
void nvl_rdma_date_input(struct nvl_qpair *qp, struct nvl_write_origin *input);
void nvl_rdma_take_capsule(struct nvl_rdma_conn *conn, struct nvl_rdma_receive *receive, uint32_t len);
void nvl_rdma_begin_early_commands(struct nvl_rdma_conn *conn);
void nvl_rdma_drop_early_commands(struct nvl_rdma_conn *conn);
void nvl_rdma_drop_descriptors(struct nvl_rdma_req *req);

/* The send queue, in send.c. */
void nvl_rdma_fetch(struct nvl_req *req);
void nvl_rdma_reply(struct nvl_req *req);
void nvl_rdma_flush(struct nvl_task *task);
void nvl_rdma_work_ended(struct nvl_rdma_conn *conn, uint64_t id);
