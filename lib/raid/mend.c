/* Mending a piece: reading it from the current members, and making all members equal. */
#include "raid/mirror.h"

#include "util/log.h"

static struct rd_mirror *mirror_of(const struct rd_request *request)
{
	return request->op.channel->mirror;
}

static void release(struct rd_request *request)
{
	for (unsigned slot = 0; slot < NVL_RAID_MIRRORS_MAX; slot++)
		rd_put(request->op.channel, &request->copies[slot]);
	nvl_rd_unlock(request);
}

static void end(struct rd_request *request, uint16_t status)
{
	release(request);
	nvl_rd_end_piece(request, status);
}

/* Begins the piece again, by way of a piece of no length. */
static void repeat(struct rd_request *request)
{
	request->len = 0;
	end(request, NVL_SC_SUCCESS);
}

static void settled(struct rd_request *request, uint16_t status)
{
	if (status == RD_NOBODY_HAS_IT && request->good & request->asked) {
		repeat(request);
		return;
	}
	if (status == RD_NOBODY_HAS_IT)
		status = request->op.status ?: NVL_SC_WRITE_FAULT;

	/* A host can have good data even if a member's failure to take it back cannot be recorded. */
	bool is_served = request->io && !request->was_unsynced && status != NVL_BDEV_TAKEN;

	end(request, is_served ? NVL_SC_SUCCESS : status);
}

static void written(struct rd_op *op)
{
	struct rd_request *request = nvl_container_of(op, struct rd_request, op);

	request->good |= (uint8_t)op->succeeded;
	request->bad = (uint8_t)(op->failed & ~op->abandoned);
	nvl_rd_settle(request, settled);
}

/* What a current member is given must be durable, because a host may read it before the next flush. A member
 * that is being rebuilt is flushed before anything relies on it, and stays thin where the data is zeros. */
static void write_back(struct rd_request *request, struct nvl_buf *data, unsigned targets)
{
	const struct rd_mirror *mirror = mirror_of(request);
	union rd_view view = rd_view_of(mirror);
	bool is_zeros = targets & ~(unsigned)view.current && nvl_all_zero(data->data, request->len);

	nvl_rd_op_begin(&request->op, request->op.channel, RD_OP_ALL, written);
	request->op.spared = request->good;
	rd_for_each_slot(slot, targets & view.writable)
	{
		bool is_current = view.current & rd_bit(slot);
		uint8_t durability = is_current || request->was_unsynced ? NVL_BDEV_FUA : 0;
		struct rd_command command = { .op = NVL_BDEV_ZERO,
					      .flags = NVL_BDEV_DEALLOCATE | durability,
					      .offset = mirror->data_offset + request->offset,
					      .len = request->len };

		if (is_current || !is_zeros) {
			command.op = NVL_BDEV_WRITE;
			command.flags = durability;
			command.data = data->data;
			command.buf = data;
		}
		nvl_rd_op_send(&request->op, slot, &command);
	}
	nvl_rd_op_launch(&request->op);
}

/* Which of `members` have other bytes than member `slot`. */
static unsigned differing_from(const struct rd_request *request, unsigned members, unsigned slot, uint64_t at,
			       uint64_t len)
{
	unsigned differing = 0;

	rd_for_each_slot(other, members & ~rd_bit(slot)) if (memcmp(request->copies[other]->data + at,
								    request->copies[slot]->data + at,
								    len) != 0) differing |= rd_bit(other);
	return differing;
}

static unsigned elect(const struct rd_request *request, unsigned members, uint64_t at, uint32_t block_size)
{
	unsigned source = mirror_of(request)->sync.scrub_source, winner = 0;
	int fewest = INT_MAX;

	if (source != NVL_RAID_ANY_SLOT && members & rd_bit(source))
		return source;
	rd_for_each_slot(slot, members)
	{
		int against = __builtin_popcount(differing_from(request, members, slot, at, block_size));

		if (against < fewest) {
			fewest = against;
			winner = slot;
		}
	}
	return winner;
}

/* For a scrub, which runs on the home. It counts the blocks that differ, and leaves the right version of each
 * in the first member's copy. Returns the members that need a repair. */
static unsigned judge_blocks(struct rd_request *request, unsigned members)
{
	struct rd_mirror *mirror = mirror_of(request);
	struct nvl_raid_scrub_report *report = &mirror->sync.scrub;
	uint32_t block_size = mirror->array.base.block_size;
	unsigned first = rd_first(members), wrong = 0;

	for (uint64_t at = 0; at < request->len; at += block_size) {
		if (!differing_from(request, members, first, at, block_size))
			continue;

		unsigned winner = elect(request, members, at, block_size);

		if (!report->differing_blocks++)
			report->first_difference = request->offset + at;
		report->repaired_blocks += request->purpose == RD_FOR_REPAIR;
		wrong |= differing_from(request, members, winner, at, block_size);
		memmove(request->copies[first]->data + at, request->copies[winner]->data + at, block_size);
	}
	return request->purpose == RD_FOR_REPAIR ? wrong : 0;
}

/* Each member may have its bad blocks elsewhere, so a piece that none can read is tried block by block. */
static void nobody_can_read(struct rd_request *request)
{
	struct rd_mirror *mirror = mirror_of(request);
	uint32_t block_size = mirror->array.base.block_size;
	uint16_t status = request->op.status ?: NVL_SC_READ_ERROR;

	if (nvl_load(mirror->is_superseded)) {
		end(request, NVL_BDEV_TAKEN);
	} else if (rd_readable(mirror) & ~(unsigned)request->unreadable) {
		repeat(request);
	} else if (request->len > block_size || request->unreadable & ~request->asked) {
		request->singly_until = request->offset + request->len;
		repeat(request);
	} else {
		nvl_atomic_add(mirror->unreadable_blocks, 1);
		nvl_warn_limited("raid bdev '%s': no member can read block %" PRIu64
				 "; a write to it may cure that",
				 rd_name(mirror), request->offset / block_size);
		end(request, request->purpose >= RD_FOR_CHECK ? NVL_SC_SUCCESS : status);
	}
}

static void all_read(struct rd_op *op)
{
	struct rd_request *request = nvl_container_of(op, struct rd_request, op);
	struct rd_mirror *mirror = mirror_of(request);
	unsigned members = op->succeeded & rd_readable(mirror);
	const struct nvl_bdev_io *io = request->io;

	rd_for_each_slot(slot, op->failed & ~op->abandoned)
	{
		nvl_atomic_add(mirror->members[slot].read_errors, 1);
		request->unreadable |= (uint8_t)rd_bit(slot);
	}
	if (!members) {
		nobody_can_read(request);
		return;
	}

	unsigned first = rd_first(members), writable = rd_view_of(mirror).writable;
	unsigned wrong = differing_from(request, members, first, 0, request->len);

	if (wrong && request->purpose >= RD_FOR_CHECK && !request->was_unsynced)
		wrong = judge_blocks(request, members);
	if (io)
		memcpy(io->data + (request->offset - io->offset), request->copies[first]->data, request->len);
	request->good = (uint8_t)(members & ~wrong);
	/* The members that were not read may have been given the wrong version before. */
	if (wrong || request->was_unsynced)
		wrong |= writable & ~members;
	else if (request->purpose == RD_FOR_SYNC)
		wrong = mirror->lacking[request->region] & writable & ~members;
	write_back(request, request->copies[first], wrong | request->unreadable);
}

static void read_all(struct rd_request *request)
{
	struct rd_channel *channel = request->op.channel;
	const struct rd_mirror *mirror = channel->mirror;

	request->was_unsynced = rd_is_unsynced(mirror, request->region);
	request->asked = (uint8_t)(rd_readable(mirror) & ~(unsigned)request->unreadable);
	rd_for_each_slot(slot, request->asked)
	{
		request->copies[slot] = nvl_buf_get(&channel->base.reactor->pool, request->len);
		if (!request->copies[slot]) {
			end(request, NVL_SC_INTERNAL);
			return;
		}
	}
	nvl_rd_op_begin(&request->op, channel, RD_OP_ALL, all_read);
	rd_for_each_slot(slot, request->asked)
		nvl_rd_op_send(&request->op, slot,
			       &(struct rd_command){ .op = NVL_BDEV_READ,
						     .offset = mirror->data_offset + request->offset,
						     .len = request->len,
						     .data = request->copies[slot]->data,
						     .buf = request->copies[slot] });
	nvl_rd_op_launch(&request->op);
}

void nvl_rd_mend_piece(struct rd_request *request, unsigned unreadable)
{
	const struct rd_mirror *mirror = mirror_of(request);
	uint64_t failed_len = request->len;
	bool is_single = request->offset < request->singly_until;

	nvl_rd_cut_piece(request, is_single ? mirror->array.base.block_size : mirror->piece_max);
	/* If the failed read was longer than this piece, its bad blocks may lie in a later one. */
	request->unreadable = (uint8_t)(request->len == failed_len ? unreadable : 0);
	nvl_rd_lock(request, read_all);
}
