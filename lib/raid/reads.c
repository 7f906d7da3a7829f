/* Hosts' reads. */
#include "raid/mirror.h"

/* One read in so many goes to the members in turn, so that one which has become faster is noticed. */
#define SAMPLING_PERIOD 256U
/* Latencies below this do not tell members apart, so the length of their queues does. */
#define LATENCY_FLOOR (10 * USEC)
#define ERROR_PENALTY (100 * MSEC)

static unsigned nth_member(unsigned members, unsigned n)
{
	for (n %= (unsigned)__builtin_popcount(members); n; n--)
		members &= members - 1;
	return rd_first(members);
}

static unsigned choose(struct rd_channel *channel, unsigned readable)
{
	unsigned members = readable & ~(unsigned)channel->stuck ?: readable, best = 0;
	uint64_t shortest = UINT64_MAX;

	members = members & ~(unsigned)rd_view_of(channel->mirror).unavailable ?: members;
	if (unlikely(++channel->reads % SAMPLING_PERIOD == 0))
		return nth_member(members, channel->reads / SAMPLING_PERIOD);
	rd_for_each_slot(slot, members)
	{
		uint64_t wait = (channel->latency[slot] + LATENCY_FLOOR) * (channel->reading[slot] + 1);

		if (wait < shortest) {
			shortest = wait;
			best = slot;
		}
	}
	return best;
}

static void note_latency(struct rd_channel *channel, unsigned slot, uint64_t latency)
{
	channel->latency[slot] = (3 * channel->latency[slot] + latency) / 4;
}

static NVL_COLD void read_failed(struct rd_request *request, unsigned slot)
{
	struct rd_channel *channel = request->op.channel;
	struct rd_mirror *mirror = channel->mirror;

	rd_put(channel, &request->buf);
	if (!request->op.status || !(rd_readable(mirror) & rd_bit(slot))) {
		nvl_rd_read_piece(request);
		return;
	}
	note_latency(channel, slot, ERROR_PENALTY);
	nvl_atomic_add(mirror->members[slot].read_errors, 1);
	request->mend_until = request->offset + request->len;
	if (rd_view_of(mirror).current & ~rd_bit(slot))
		nvl_rd_mend_piece(request, rd_bit(slot));
	else
		nvl_rd_end_piece(request, request->op.status);
}

static void read_done(struct rd_op *op)
{
	struct rd_request *request = nvl_container_of(op, struct rd_request, op);
	struct rd_channel *channel = op->channel;
	const struct nvl_bdev_io *io = request->io;
	unsigned slot = rd_first(request->asked);
	uint64_t now = channel->base.reactor->now;

	channel->reading[slot]--;
	note_latency(channel, slot, now - NVL_MIN(request->sent_at, now));
	/* The member may have lost writes while it had the read. */
	if (unlikely(!(op->succeeded & rd_readable(channel->mirror)))) {
		read_failed(request, slot);
		return;
	}
	if (request->buf)
		memcpy(io->data + (request->offset - io->offset), request->buf->data, request->len);
	nvl_rd_end_piece(request, NVL_SC_SUCCESS);
}

static void send_read(struct rd_request *request, unsigned slot)
{
	struct rd_channel *channel = request->op.channel;
	const struct rd_mirror *mirror = channel->mirror;
	struct rd_command command = { .op = NVL_BDEV_READ,
				      .offset = mirror->data_offset + request->offset,
				      .len = request->len,
				      .data = request->io->data + (request->offset - request->io->offset) };

	if (!(nvl_load(mirror->in_ram) & rd_bit(slot))) {
		command.buf = request->buf = nvl_buf_get(&channel->base.reactor->pool, request->len);
		if (unlikely(!command.buf)) {
			nvl_rd_end_piece(request, NVL_SC_INTERNAL);
			return;
		}
		command.data = command.buf->data;
	}
	request->asked = (uint8_t)rd_bit(slot);
	request->sent_at = channel->base.reactor->now;
	channel->reading[slot]++;
	nvl_rd_op_begin(&request->op, channel, RD_OP_ANY, read_done);
	nvl_rd_op_send(&request->op, slot, &command);
	nvl_rd_op_launch(&request->op);
}

static bool has_unsynced_part(const struct rd_mirror *mirror, uint64_t offset, uint64_t len)
{
	if (likely(!nvl_load(mirror->unsynced_count)))
		return false;
	for (uint64_t region = offset / mirror->region_size; region * mirror->region_size < offset + len;
	     region++)
		if (rd_is_unsynced(mirror, (uint32_t)region))
			return true;
	return false;
}

void nvl_rd_read_piece(struct rd_request *request)
{
	struct rd_channel *channel = request->op.channel;
	const struct rd_mirror *mirror = channel->mirror;
	unsigned readable = rd_readable(mirror);

	request->len = NVL_MIN(request->end - request->offset, mirror->piece_max);
	if (unlikely(!readable))
		nvl_rd_end_piece(request, NVL_BDEV_TAKEN);
	else if (unlikely(request->offset < NVL_MAX(request->mend_until, request->singly_until) ||
			  has_unsynced_part(mirror, request->offset, request->len)))
		nvl_rd_mend_piece(request, 0);
	else
		send_read(request, choose(channel, readable));
}

const uint8_t *nvl_rd_lend(struct nvl_bdev *bdev, uint64_t offset, uint32_t len, struct nvl_region **region)
{
	const struct rd_mirror *mirror = rd_mirror_of(bdev);
	unsigned readable = rd_readable(mirror);

	if (unlikely(has_unsynced_part(mirror, offset, len)))
		return NULL;
	rd_for_each_slot(slot, readable)
	{
		struct nvl_bdev *disk = nvl_load(mirror->disks[slot]);

		if (nvl_load(disk->lends))
			return disk->driver->lend(disk, mirror->data_offset + offset, len, region);
	}
	return NULL;
}
