/* Byte streams, polled in groups: one group for each reactor and implementation.
 *
 * The group drives a socket's owner through its handler. A socket belongs to one reactor at a time. */
#pragma once

#include "reactor/reactor.h"
#include "sock/address.h"
#include "sock/gather.h"
#include "sock/napi.h"
#include "sock/options.h"
#include "sock/placement.h"
#include "sock/send_queue.h"
#include "sock/tls.h"
#include "sock/zerocopy.h"

#define NVL_LARGE_TRANSFER (32 * KIB)

struct nvl_sock;

/* Bytes that have arrived. */
struct nvl_received {
	/* Bytes that were received into the socket's `direct` buffer. `data` follows them in the stream. */
	size_t direct_bytes;
	uint8_t *data;
	size_t len;
	struct nvl_buf *buf; /* hold it to keep `data` after the call; if NULL, `data` must be copied */
};

struct nvl_sock_handler {
	/* Must take all of the bytes. */
	void (*receive)(struct nvl_sock *sock, const struct nvl_received *bytes);
	/* A `gather` that adds anything is followed by `sent` in the same turn, even if nothing went out. */
	void (*gather)(struct nvl_sock *sock, struct nvl_gather *gather);
	/* Returns the size of the data that `gather` would add first. Outgoing sockets need none. */
	size_t (*next_size)(struct nvl_sock *sock);
	/* Returns whether there is more to send. */
	bool (*sent)(struct nvl_sock *sock, size_t bytes);
	/* Reports that the connection has ended. `error` is 0 if the peer closed it. The owner must close the
	 * socket later, from a deferred task. */
	void (*ended)(struct nvl_sock *sock, int error);
	/* Asks the owner to move the socket, which has already left its group. To agree, the owner hands the
	 * socket to reactor `to`, calls nvl_sock_attach there, and returns true. */
	bool (*move)(struct nvl_sock *sock, struct nvl_reactor *to);
};

enum nvl_queue_polling {
	NVL_QUEUE_UNPOLLED,
	NVL_QUEUE_POLLED,
	NVL_QUEUE_PREFERRED, /* polled with SO_PREFER_BUSY_POLL */
};

struct nvl_sock {
	const struct nvl_sock_handler *handler;
	struct nvl_sock_group *group;
	int fd;
	bool ended;
	bool outgoing;	   /* it stays on its reactor, and is not counted in placement */
	bool blocked;	   /* until the kernel has room to send again */
	bool is_paused;	   /* see handover.h */
	unsigned receives; /* since the last review of its placement */
	size_t received_bytes;

	/* Set by the owner. The stream's next `direct_len` bytes are received straight into `direct`.
	 * `read_ahead` limits how much is read beyond them; 0 means no limit. */
	uint8_t *direct;
	uint32_t direct_len, read_ahead;

	struct nvl_list send_link, active_link, link;
	void *impl_state;
	struct nvl_send_queue send_queue;
	struct nvl_zerocopy zerocopy;
	struct nvl_nic_queue *nic_queue; /* its NIC queue, if that belongs to its reactor */
	enum nvl_queue_polling polling;	 /* what its socket options are set for */
	struct nvl_list queue_link;
	struct nvl_sock_layer *layer;
	enum nvl_sock_kind kind;
	uint32_t id;	  /* its NIC queue or incoming CPU, for placement */
	uint32_t napi_id; /* any thread may read it */
	uint32_t mark;
	struct nvl_place place;
	union nvl_endpoint local, peer;
	uint64_t drained_at; /* only under a preloaded stack: all unread input has arrived after this time */
	struct nvl_tls *tls; /* set if and only if its kind is ssl */
};

struct nvl_sock_layer {
	struct nvl_reactors *reactors;
	struct nvl_sock_config config;
	const struct nvl_sock_impl *impl[NVL_SOCK_KINDS];
	struct nvl_sock_group *group[NVL_MAX_REACTORS][NVL_SOCK_KINDS]; /* each made by its reactor */
	struct nvl_placement placement;
	struct nvl_napi_table napis;
	unsigned told; /* bits of nvl_told */
};

/* Connections go only to reactors whose core is in `usable`. */
void nvl_sock_layer_init(struct nvl_sock_layer *layer, struct nvl_reactors *reactors,
			 const struct nvl_sock_config *config, const cpu_set_t *usable);

/* Sets up each reactor's group, so that its polling method is known before the first host connects. */
void nvl_sock_layer_start(struct nvl_sock_layer *layer);

#define NVL_REPORT_QUEUES 256U

enum nvl_polling {
	NVL_POLLING_OFF,
	NVL_POLLING_EPOLL,
	NVL_POLLING_SOCKET,
	NVL_POLLING_SYSCTL,
	NVL_POLLING_UNAVAILABLE,
};
extern const char *const nvl_polling_names[];

struct nvl_sock_report {
	bool usable;
	enum nvl_polling polling;
	unsigned connections, busy_connections, queue_count;
	uint64_t moves_in, moves_out, zerocopy_sends;
	uint64_t sent_bytes[NVL_SEND_WAYS];
	struct {
		uint32_t napi_id;
		unsigned connections;
		bool is_polled, suspends;
	} queues[NVL_REPORT_QUEUES];
};

/* Fills in one report for each reactor. From any thread that is not a reactor. */
void nvl_sock_layer_report(struct nvl_sock_layer *layer, struct nvl_sock_report *reports);

/* Every socket must be closed, and the reactors still running. */
void nvl_sock_layer_destroy(struct nvl_sock_layer *layer);

/* Takes over an accepted descriptor, and returns the reactor that must attach the socket. For the kind ssl,
 * set `tls` before attaching. Call this on a thread that may block. */
struct nvl_reactor *nvl_sock_open(struct nvl_sock *sock, struct nvl_sock_layer *layer,
				  enum nvl_sock_kind kind, int fd, const struct nvl_sock_handler *handler);

/* Takes over a descriptor from nvl_sock_connect, and its TLS state if it has one. Any reactor may attach the
 * socket. */
void nvl_sock_open_outgoing(struct nvl_sock *sock, struct nvl_sock_layer *layer, int fd, struct nvl_tls *tls,
			    const struct nvl_sock_handler *handler);

/* Adds the socket to a group of the calling reactor. A failure is reported through the handler's `ended`. */
void nvl_sock_attach(struct nvl_sock *sock, struct nvl_reactor *reactor);

/* Asks for a `gather` call: in this turn, unless the socket is blocked. */
void nvl_sock_want_send(struct nvl_sock *sock);

/* Asks for another `gather` call in the next turn. Call this from a `gather` that adds nothing. */
void nvl_sock_send_later(struct nvl_sock *sock);

/* Whether a socket of its group that awaits no large payload has had input just now. */
bool nvl_sock_is_contended(const struct nvl_sock *sock);

/* Tells the peer that nothing more will be sent. Returns whether the peer has acknowledged everything that
 * was sent. */
bool nvl_sock_finish_sending(struct nvl_sock *sock);

/* Chooses the account to which the socket's output is charged from now on. */
void nvl_sock_set_account(struct nvl_sock *sock, uint8_t account);

/* Returns since when the peer has taken none of the output that the kernel holds, or UINT64_MAX if it holds
 * none. Call it periodically after sending, because it also refunds what the peer has taken. */
uint64_t nvl_sock_unread_since(struct nvl_sock *sock);

/* Stops all I/O, and reports that through `ended`. */
void nvl_sock_end(struct nvl_sock *sock, int error);

/* Do not call this from inside one of the handler's functions. */
void nvl_sock_close(struct nvl_sock *sock);

/* How long ago the kernel received the socket's newest bytes, read or not; 0 if it does not tell. */
uint64_t nvl_sock_silence(const struct nvl_sock *sock);
