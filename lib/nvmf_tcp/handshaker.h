/* The thread that runs the TLS handshakes of all hosts concurrently, so that neither their cryptography nor a
 * slow host delays a reactor or the acceptor. It starts when the first TLS connection arrives. */
#pragma once

#include "handover/record.h"
#include "nvmf/conn_set.h"
#include "sock/address.h"
#include "sock/ready.h"

#include <pthread.h>

#define NVL_HANDSHAKES_MAX 1024U

struct nvl_tcp_port;

struct nvl_handshaker {
	pthread_mutex_t lock; /* taken before the nvmf lock */
	pthread_t thread;
	pthread_cond_t released;
	bool started;
	bool is_held; /* no handshake advances or expires */
	struct nvl_ready_set sockets;
	struct nvl_list handshakes; /* the oldest first */
	unsigned count;		    /* any thread may read it */
	/* Deadlines are in `uptime`, which stands still while the thread is stalled. */
	uint64_t uptime, uptime_read_at;
	struct nvl_conn_set pending;
};

void nvl_handshaker_init(struct nvl_handshaker *handshaker);
/* Every port must have been removed with nvl_handshaker_forget_port. */
void nvl_handshaker_stop(struct nvl_handshaker *handshaker);

/* Takes the descriptor, and passes it to nvl_tcp_serve if the handshake succeeds. */
void nvl_handshaker_add(struct nvl_handshaker *handshaker, struct nvl_tcp_port *port, int fd);
void nvl_handshaker_forget_port(struct nvl_handshaker *handshaker, const struct nvl_tcp_port *port);

/* Evicts one unfinished handshake. Returns false if there is none. `newcomer` is the address that needs room,
 * or NULL. `shortage` is the reason to log. */
bool nvl_handshaker_make_room(struct nvl_handshaker *handshaker, const union nvl_endpoint *newcomer,
			      const char *shortage);

/* For an upgrade. Gives the handshakes that have begun up to `patience` to end, and then holds all. */
void nvl_handshaker_hold(struct nvl_handshaker *handshaker, uint64_t patience);
void nvl_handshaker_release(struct nvl_handshaker *handshaker);
/* Adds the connections whose handshake has not begun to a list. The others end with the program, and are
 * noted as closed. */
void nvl_handshaker_save(struct nvl_handshaker *handshaker, struct nvl_writer *writer);
