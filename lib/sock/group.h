/* What the socket implementations share. Private to lib/sock. */
#pragma once

#include "sock/busy_poll.h"
#include "sock/windows.h"
#include "util/log.h"

/* How many bytes one connection may receive and send in a turn. The lower, contended limits apply to large
 * transfers while other connections have small ones, to keep the latency of those low. */
#define NVL_TURN_RECEIVE_BYTES (256 * KIB)
#define NVL_TURN_SEND_BYTES (2 * MIB)
#define NVL_CONTENDED_RECEIVE_BYTES (136 * KIB) /* a transfer of the default size, and what follows it */
#define NVL_CONTENDED_SEND_BYTES (256 * KIB)
#define NVL_CONTENTION_LASTS (1 * MSEC)

/* The size of the buffer for the TLS records of one system call, in either direction. */
#define NVL_GROUP_WIRE ((size_t)160 * KIB)

#define NVL_SEND_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL)

/* The room for the sends of one system call. */
#define NVL_GROUP_PARTS (8 * NVL_SEND_PARTS)
#define NVL_GROUP_SCRATCH (8 * NVL_SEND_SCRATCH)

/* For functions that take `is_tls`. Inlining gives each caller a copy without the branches for the other
 * case. */
#define NVL_SPECIALISED static inline __attribute__((always_inline))

struct nvl_sock_impl {
	size_t group_size;	      /* of its own struct, which starts with a struct nvl_sock_group */
	enum nvl_progress when_quiet; /* NVL_WAITING if its sockets cannot wake a reactor */
	int (*create)(struct nvl_sock_group *group);
	void (*destroy)(struct nvl_sock_group *group);
	/* Optional. Prepares the kernel to spin on the NIC queues inside `poll`. Returns the method, or
	 * NVL_POLLING_OFF if there is none. */
	enum nvl_polling (*enable_spin)(struct nvl_sock_group *group);
	int (*add)(struct nvl_sock *sock);
	/* Removes a socket. Input that was already taken from the kernel is delivered first, unless the
	 * socket has ended. */
	void (*remove)(struct nvl_sock *sock);
	/* Follows a change of `is_paused`, which `add` honours too. Input that was already taken from the
	 * kernel is delivered. An implementation whose sockets cannot outlive the program has none. */
	void (*follow_pause)(struct nvl_sock *sock);
	/* Receives on every socket that is ready. Returns whether there was any. */
	bool (*poll)(struct nvl_sock_group *group, bool spin);
	unsigned (*watch)(struct nvl_sock_group *group, struct pollfd *fds, unsigned room);
	/* Sends once on each socket of `to_send`. */
	void (*flush)(struct nvl_sock_group *group);
	/* Reads the kernel's reports of sends without a copy, at least those of `flight`. */
	void (*read_reports)(struct nvl_flight *flight);

	/* These three are needed only to send from registered memory. The first runs on a thread that may
	 * block. It returns a descriptor that keeps the memory pinned, or a negative errno value. */
	int (*pin_window)(void *start, size_t size);
	int (*register_window)(struct nvl_sock_group *group, unsigned slot, int handle);
	void (*unregister_window)(struct nvl_sock_group *group, unsigned slot);
};

extern const struct nvl_sock_impl nvl_posix_sockets, nvl_uring_sockets, nvl_ssl_sockets;

/* Under a preloaded TCP stack, replaces all of those and turns off the options that need the kernel's. */
void nvl_sock_layer_follow_preload(struct nvl_sock_layer *layer);

struct nvl_sock_group {
	const struct nvl_sock_impl *impl;
	const struct nvl_sock_opts *opts;
	struct nvl_sock_layer *layer;
	struct nvl_reactor *reactor;
	struct nvl_source source;
	struct nvl_task flush;
	struct nvl_list to_send, to_send_next_turn;
	struct nvl_list sockets, active;
	struct nvl_placement *placement;
	struct nvl_timer review;
	unsigned reviewed_epoch;
	uint32_t mark; /* for outgoing sockets: the first NIC queue that one of them was on */
	/* All sockets read into this shared buffer. It is reused from its start when no request holds a part
	 * of it. */
	struct nvl_buf *chunk;
	size_t chunk_used;
	uint64_t small_input_at; /* when a socket that awaits no large payload last had input */
	uint64_t small_output_at;
	uint64_t measure_at; /* the earliest time to measure all send queues again */
	struct nvl_busy_poll busy;
	struct nvl_zerocopy_group zerocopy;
	struct nvl_windows windows;
	struct nvl_buf *bufs[NVL_SEND_PARTS / 2];
	struct nvl_lent lent[NVL_SEND_PARTS / 2];
	struct iovec parts[NVL_GROUP_PARTS];
	uint8_t scratch[NVL_GROUP_SCRATCH];
};

static inline struct nvl_gather nvl_group_gather(struct nvl_sock_group *group)
{
	return (struct nvl_gather){ .parts = group->parts,
				    .next = group->parts,
				    .parts_end = group->parts + NVL_SEND_PARTS,
				    .bufs = group->bufs,
				    .next_buf = group->bufs,
				    .lent = group->lent,
				    .next_lent = group->lent,
				    .scratch_start = group->scratch,
				    .scratch = group->scratch,
				    .scratch_end = group->scratch + NVL_SEND_SCRATCH,
				    .budget = group->reactor->now <
							      group->small_output_at + NVL_CONTENTION_LASTS
						      ? NVL_CONTENDED_SEND_BYTES
						      : NVL_TURN_SEND_BYTES };
}

/* Has the owner fill in `gather`. Returns false if there is nothing to send. Otherwise
 * `sock->zerocopy.current` says how to send it, and nvl_sock_report_send must follow. */
bool nvl_sock_gather(struct nvl_sock *sock, struct nvl_gather *gather);

/* Sends what has been gathered, with a plain system call. Returns whether the socket is now blocked. */
bool nvl_sock_send_gathered(struct nvl_sock *sock, const struct nvl_gather *gather);

/* Reads and delivers up to the socket's limit for one turn. Returns whether more may be waiting. */
bool nvl_sock_read(struct nvl_sock *sock);
/* Gathers and sends once. Returns whether the socket is now blocked. */
bool nvl_sock_write(struct nvl_sock *sock);
/* Like nvl_sock_read and nvl_sock_write, for TLS. `wire` is a work area of NVL_GROUP_WIRE bytes. */
void nvl_sock_read_tls(struct nvl_sock *sock, uint8_t *wire);
bool nvl_sock_write_tls(struct nvl_sock *sock, uint8_t *wire);
void nvl_sock_deliver(struct nvl_sock *sock, const struct nvl_received *bytes);

/* Reports a send's result, a count or a negative errno value. Returns whether the socket is now blocked. */
bool nvl_sock_report_send(struct nvl_sock *sock, ssize_t result, size_t offered);
void nvl_sock_unblock(struct nvl_sock *sock);

/* Ends a socket whose peer has closed, and discards its unread input. The peer has given up on those commands
 * and may have sent newer ones on another connection, so running them now could overwrite newer data. */
void nvl_sock_hung_up(struct nvl_sock *sock);

/* How many bytes the peer has not acknowledged, or `fallback` if the stack does not tell. */
size_t nvl_sock_unacknowledged(const struct nvl_sock *sock, size_t fallback);

/* Takes over an accepted descriptor, but does not place the socket. Returns whether its placement is
 * automatic. */
bool nvl_sock_init(struct nvl_sock *sock, struct nvl_sock_layer *layer, enum nvl_sock_kind kind, int fd,
		   const struct nvl_sock_handler *handler);

/* Reads the kernel's view of where the socket's packets arrive, as the placement mode asks. */
uint32_t nvl_sock_read_id(struct nvl_sock *sock);
uint32_t nvl_sock_read_napi_id(const struct nvl_sock *sock);

/* What the log has said about the ways of sending. */
enum nvl_told {
	NVL_TOLD_REGISTERED = 1 << 0,
	NVL_TOLD_PINNED = 1 << 1,
	NVL_TOLD_KERNEL_COPIES = 1 << 2,
	NVL_TOLD_NO_ZEROCOPY = 1 << 3,
	NVL_TOLD_CANNOT_PIN = 1 << 4,
	NVL_TOLD_CANNOT_REGISTER = 1 << 5,
	NVL_TOLD_NO_WINDOW = 1 << 6,
};

#define nvl_sock_tell_once(layer, topic, ...)                                                                \
	do {                                                                                                 \
		if (unlikely(!(nvl_load((layer)->told) & (topic))) &&                                        \
		    !(__atomic_fetch_or(&(layer)->told, (topic), __ATOMIC_RELAXED) & (topic)))               \
			nvl_notice(__VA_ARGS__);                                                             \
	} while (0)
