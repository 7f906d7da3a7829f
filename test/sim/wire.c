#include "wire.h"

#include "host.h"
#include "kernel.h"
#include "random.h"
#include "trace.h"

#include <stdlib.h>

static uint32_t last_serial;
static unsigned wire_count;

void sim_wires_reset(void)
{
	last_serial = 0;
}

unsigned sim_wire_count(void)
{
	return wire_count;
}

uint8_t *sim_wire_append(struct sim_wire *wire, struct sim_stream *stream, size_t len)
{
	size_t kept = stream->end - stream->taken;

	if (!kept)
		stream->base = stream->taken;
	if (stream->end - stream->base + len > stream->room) {
		size_t room = 2 * (kept + len);
		uint8_t *bytes = malloc(room);

		sim_require(bytes, "the simulator is out of memory");
		if (kept)
			memcpy(bytes, sim_stream_next(stream), kept);
		free(stream->bytes);
		stream->bytes = bytes;
		stream->room = room;
		stream->base = stream->taken;
	}
	stream->end += len;
	sim_wake_by(&wire->actor, sim_now + wire->latency);
	return stream->bytes + (stream->end - len - stream->base);
}

/* Returns whether the stream has reached its cut. */
static bool carry(struct sim_wire *wire, struct sim_stream *stream)
{
	size_t len = sim_stream_under_way(stream);

	if (sim_now < stream->paused_until) {
		sim_wake_by(&wire->actor, stream->paused_until);
		if (stream->arrived >= stream->pause_at)
			return false;
		len = NVL_MIN(len, stream->pause_at - stream->arrived);
	}
	if (len && sim_one_in(wire->splitting_odds))
		len = sim_one_in(2) ? sim_skewed(len) : sim_between(1, len);
	if (stream->cut_at)
		len = NVL_MIN(len, stream->cut_at - stream->arrived);
	stream->arrived += len;
	if (len)
		stream->moved_at = sim_now;
	if (sim_stream_under_way(stream))
		sim_wake_by(&wire->actor, sim_now + sim_skewed(wire->latency));
	return stream->cut_at && stream->arrived == stream->cut_at;
}

static void serve_host(struct sim_wire *wire)
{
	bool send_is_cut = carry(wire, &wire->to_target), reply_is_cut = carry(wire, &wire->to_host);

	sim_queue_receive(wire->queue);
	if (!wire->queue)
		return;
	if (send_is_cut || reply_is_cut) {
		if (send_is_cut && sim_stream_under_way(&wire->to_target))
			sim_note(SIM_RESET_INSIDE_SEND, wire->serial, wire->to_target.arrived);
		if (reply_is_cut && sim_stream_readable(&wire->to_host))
			sim_note(SIM_RESET_INSIDE_REPLY, wire->serial, wire->to_host.arrived);
		sim_host_reset_queue(wire->queue);
	} else if (wire->sends_no_more && !sim_stream_under_way(&wire->to_host) &&
		   sim_now >= wire->to_host.paused_until) {
		sim_host_lose_queue(wire->queue, "the target closed it");
	}
}

static void step(struct sim_actor *actor)
{
	struct sim_wire *wire = nvl_container_of(actor, struct sim_wire, actor);

	if (wire->queue) {
		serve_host(wire);
	} else if (wire->fd < 0) {
		sim_model_fence(wire->serial);
		sim_actor_stop(actor);
		free(wire->to_target.bytes);
		free(wire->to_host.bytes);
		free(wire);
		wire_count--;
	} else if (sim_now >= wire->hangs_up_at) {
		wire->hung_up = true;
	} else if (sim_now >= wire->gives_up_at) {
		sim_model_fence(wire->serial);
	} else {
		sim_wake_by(actor, NVL_MIN(wire->hangs_up_at, wire->gives_up_at));
	}
}

struct sim_wire *sim_wire_connect(struct sim_queue *queue, uint16_t port)
{
	if (!sim_is_listening(port))
		return NULL;

	struct sim_wire *wire = calloc(1, sizeof(*wire));

	sim_require(wire, "the simulator is out of memory");
	wire_count++;
	sim_actor_start(&wire->actor, step);
	wire->serial = ++last_serial;
	wire->queue = queue;
	wire->port = port;
	wire->window = (uint32_t)SIM_PICK(1500, 6000, 20000, 70000, MIB, MIB);
	wire->splitting_odds = (unsigned)SIM_PICK(0, 2, 2, 5);
	wire->latency = sim_skewed(40) * USEC;
	sim_note(SIM_CONNECTION, wire->serial, port);
	sim_accept(wire);
	return wire;
}

void sim_wire_abandon(struct sim_wire *wire, uint64_t delay)
{
	wire->queue = NULL;
	wire->host_vanished = delay == SIM_NEVER;
	wire->hangs_up_at = wire->host_vanished ? SIM_NEVER : sim_now + delay;
	wire->gives_up_at = wire->host_vanished ? sim_now + SIM_SHORTEST_TIMEOUT : SIM_NEVER;
	wire->hung_up = !delay;
	sim_wake_by(&wire->actor, sim_now);
}
