/* A TCP connection: two streams whose bytes arrive late and in pieces. It lasts until both ends let go. */
#pragma once

#include "scheduler.h"

#include <sys/epoll.h>

struct sim_queue;

/* How long a host waits before it takes the writes of a silent connection as failed. */
#define SIM_SHORTEST_TIMEOUT (500 * MSEC)

/* Positions count from the connection's start. */
struct sim_stream {
	uint8_t *bytes;
	size_t room;
	uint64_t base, taken, arrived, end;
	uint64_t paused_until, moved_at;
	uint64_t pause_at; /* a pause lets the bytes before this position through */
	uint64_t cut_at;   /* the host resets the connection when this much has arrived; 0 for never */
};

struct sim_wire {
	struct sim_actor actor;
	struct sim_stream to_target, to_host;
	uint32_t serial;
	uint32_t window; /* bytes that the target may have under way */
	unsigned splitting_odds;
	uint64_t latency;

	struct sim_queue *queue; /* NULL once the host has let go */
	uint64_t hangs_up_at;	 /* when the target can see that */
	uint64_t gives_up_at;	 /* when a host that has vanished takes its writes as failed */
	bool hung_up, host_vanished;

	/* The target's end, which belongs to kernel.c. */
	int fd; /* -1 once it is closed */
	bool sends_no_more, target_closed;
	uint64_t blocked_since; /* 0 if its last send was taken whole */
	uint16_t port;
	int cpu; /* where its packets arrive */
	struct nvl_list epoll_link;
	struct epoll_event interest;
	const void *last_epoll;
	struct nvl_list pinned; /* sends without a copy */
	uint32_t next_pinned_number;
};

void sim_wires_reset(void);
unsigned sim_wire_count(void);

/* NULL if nothing listens on that port. */
struct sim_wire *sim_wire_connect(struct sim_queue *queue, uint16_t port);

/* The host lets go, and the target can see it after `delay`, which may be SIM_NEVER. */
void sim_wire_abandon(struct sim_wire *wire, uint64_t delay);

/* Gives the place for `len` more bytes. */
uint8_t *sim_wire_append(struct sim_wire *wire, struct sim_stream *stream, size_t len);

static inline const uint8_t *sim_stream_next(const struct sim_stream *stream)
{
	return stream->bytes + (stream->taken - stream->base);
}

static inline size_t sim_stream_readable(const struct sim_stream *stream)
{
	return stream->arrived - stream->taken;
}

static inline size_t sim_stream_under_way(const struct sim_stream *stream)
{
	return stream->end - stream->arrived;
}
