/* Byte streams, polled in groups: one group for each reactor and implementation.
 *
 * The group drives a socket's owner through its handler. A socket belongs to one reactor at a time. */
#pragma once

#include "reactor/reactor.h"
#include "sock/address.h"
#include "sock/gather.h"
#include "sock/options.h"
#include "sock/placement.h"
#include "sock/tls.h"
#include "sock/zerocopy.h"

struct nvl_sock;

/* Bytes that have arrived. */
struct nvl_received {
	size_t direct_bytes; /* this many went to the socket's `direct` buffer; `data` follows them in the
				stream */
	uint8_t *data;
	size_t len;
	struct nvl_buf *buf; /* hold it to keep `data` after the call; if NULL, `data` must be copied */
};

struct nvl_sock_handler {
	/* Must take all of the bytes. */
	void (*receive)(struct nvl_sock *sock, const struct nvl_received *bytes);
	/* A `gather` that adds anything is followed by `sent` in the same turn, even if nothing went out. */
	void (*gather)(struct nvl_sock *sock, struct nvl_gather *gather);
	/* Returns whether there is more to send. */
	bool (*sent)(struct nvl_sock *sock, size_t bytes);
	/* `error` is 0 if the peer closed. The owner must close the socket from a deferred task. */
	void (*ended)(struct nvl_sock *sock, int error);
	/* The socket is in no group. To agree, hand it to `to`, which calls nvl_sock_attach, and return true.
	 */
	bool (*move)(struct nvl_sock *sock, struct nvl_reactor *to);
};

struct nvl_sock {
	const struct nvl_sock_handler *handler;
	struct nvl_sock_group *group;
	int fd;
	bool ended;
	bool outgoing;	   /* it stays on its reactor, and is not counted in placement */
	bool blocked;	   /* until the kernel has room to send again */
	unsigned receives; /* since the last review of its placement */

	/* Set by the owner: where the stream's next bytes belong, and how far to read past them (0: freely).
	 */
	uint8_t *direct;
	uint32_t direct_len, read_ahead;

	struct nvl_list send_link, active_link, link;
	void *impl_state;
	struct nvl_zerocopy zerocopy;
	struct nvl_nic_queue *nic_queue; /* that its reactor polls for it */
	struct nvl_list queue_link;
	struct nvl_sock_layer *layer;
	enum nvl_sock_kind kind;
	uint32_t id;	  /* of its placement */
	uint32_t napi_id; /* any thread may read it */
	uint32_t mark;
	struct nvl_place place;
	union nvl_endpoint local, peer;
	struct nvl_tls *tls; /* exactly if its kind is ssl */
};

struct nvl_sock_layer {
	struct nvl_reactors *reactors;
	struct nvl_sock_config config;
	const struct nvl_sock_impl *impl[NVL_SOCK_KINDS];
	struct nvl_sock_group *group[NVL_MAX_REACTORS][NVL_SOCK_KINDS]; /* each made by its reactor */
	struct nvl_placement placement;
};

/* Connections go only to reactors whose core is in `usable`. */
void nvl_sock_layer_init(struct nvl_sock_layer *layer, struct nvl_reactors *reactors,
			 const struct nvl_sock_config *config, const cpu_set_t *usable);

/* Sets up each reactor's group, so that the way it polls is known before the first host comes. */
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
	struct {
		uint32_t napi_id;
		unsigned connections;
	} queues[NVL_REPORT_QUEUES];
};

/* Fills in one report for each reactor. From any thread that is not a reactor. */
void nvl_sock_layer_report(struct nvl_sock_layer *layer, struct nvl_sock_report *reports);

/* Every socket must be closed, and the reactors still running. */
void nvl_sock_layer_destroy(struct nvl_sock_layer *layer);

/* Takes a connected descriptor, on any thread that may block. Returns the reactor that must attach it. For
 * the kind ssl, set `tls` before that. */
struct nvl_reactor *nvl_sock_open(struct nvl_sock *sock, struct nvl_sock_layer *layer,
				  enum nvl_sock_kind kind, int fd, const struct nvl_sock_handler *handler);

/* Takes a descriptor from nvl_sock_connect, and its TLS if any, for whichever reactor attaches it. */
void nvl_sock_open_outgoing(struct nvl_sock *sock, struct nvl_sock_layer *layer, int fd, struct nvl_tls *tls,
			    const struct nvl_sock_handler *handler);

/* A failure arrives through `ended`. */
void nvl_sock_attach(struct nvl_sock *sock, struct nvl_reactor *reactor);

/* Asks for a `gather` call: in this turn, unless the socket is blocked. */
void nvl_sock_want_send(struct nvl_sock *sock);

/* From a `gather` call that adds nothing: asks for another in the next turn. */
void nvl_sock_send_later(struct nvl_sock *sock);

/* Tells the peer that nothing more will be sent. Returns whether it has everything already. */
bool nvl_sock_finish_sending(struct nvl_sock *sock);

/* Stops all I/O, and reports that through `ended`. */
void nvl_sock_end(struct nvl_sock *sock, int error);

/* Not from inside a handler call. */
void nvl_sock_close(struct nvl_sock *sock);
