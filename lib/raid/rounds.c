/* One round of writing a mirror's metadata. */
#include "raid/mirror.h"

#include "util/log.h"

/* Each of the three groups gets the header's two copies, in two steps. Those that a start relies on most come
 * first, so that no disk is left with a header that they have never heard of. */
enum step { BITMAP, WITNESS, CURRENT = WITNESS + 2, REBUILDING = CURRENT + 2, STEPS = REBUILDING + 2 };

static void take_step(struct rd_mirror *mirror);

/* Smaller writes than this would make many disks read first. */
static uint32_t write_unit(const struct nvl_bdev *disk)
{
	return 4 * KIB % disk->block_size ? disk->block_size : 4 * KIB;
}

static void send(struct rd_mirror *mirror, unsigned slot, struct nvl_buf *buf, uint64_t offset, uint64_t len)
{
	struct rd_op *op = &mirror->commit.op;

	if (buf)
		nvl_rd_op_send(
			op, slot,
			&(struct rd_command){ NVL_BDEV_WRITE, NVL_BDEV_FUA, offset, len, buf->data, buf });
	else
		nvl_rd_op_fail(op, slot, NVL_SC_INTERNAL);
}

static void send_bitmap(struct rd_mirror *mirror, unsigned slots)
{
	const struct rd_commit *commit = &mirror->commit;
	const struct nvl_bdev *disk = mirror->disks[rd_first(slots)];
	uint32_t unit = write_unit(disk), start = commit->first_sector * RD_SECTOR / unit * unit;
	uint32_t len = NVL_ROUND_UP(commit->end_sector * RD_SECTOR, unit) - start;
	struct nvl_buf *buf = nvl_buf_get(&mirror->home->pool, len);

	for (uint32_t at = 0; buf && at < len; at += RD_SECTOR) {
		if (start + at < RD_BITMAP_MAX)
			memcpy(buf->data + at, mirror->bitmap + start + at, RD_SECTOR);
		else
			memset(buf->data + at, 0, RD_SECTOR);
		nvl_rd_seal_sector(&mirror->array.header.uuid, (start + at) / RD_SECTOR, buf->data + at);
	}
	mirror->bitmap_writes++;
	rd_for_each_slot(slot, slots)
		send(mirror, slot, buf, rd_bitmap_offset(disk->block_size) + start, len);
	rd_put(commit->op.channel, &buf);
}

static void send_header(struct rd_mirror *mirror, unsigned slot)
{
	const struct rd_commit *commit = &mirror->commit;
	const struct nvl_bdev *disk = mirror->disks[slot];
	uint64_t len = rd_whole_blocks(rd_header_length(&commit->header), write_unit(disk));
	struct nvl_buf *buf = nvl_buf_get(&mirror->home->pool, len);

	if (buf) {
		memset(buf->data, 0, len);
		nvl_rd_encode(&commit->header, slot == RD_SIDE ? RD_SIDE_SLOT : slot, buf->data);
	}
	send(mirror, slot, buf, rd_header_offset(commit->older_copies[slot], disk->block_size), len);
	rd_put(commit->op.channel, &buf);
}

static void note_witness(struct rd_mirror *mirror, bool is_behind)
{
	if (is_behind && !mirror->commit.is_side_behind)
		nvl_log_limited(
			NVL_LOG_ERROR,
			"raid bdev '%s' cannot write to its side file. Until it can, a start with a member "
			"missing may not notice that the others are stale",
			rd_name(mirror));
	mirror->commit.is_side_behind = is_behind;
}

/* Returns the status with which the round has failed, or 0. */
static uint16_t judge_step(struct rd_mirror *mirror)
{
	struct rd_commit *commit = &mirror->commit;
	const struct rd_op *op = &commit->op;
	uint16_t failure = op->status ?: NVL_SC_WRITE_FAULT;
	unsigned failed = op->failed & commit->members;

	if (op->failed & rd_bit(RD_SIDE)) {
		if (!mirror->data_offset)
			return failure;
		commit->has_side = false;
		note_witness(mirror, true);
	} else if (op->succeeded & rd_bit(RD_SIDE) && commit->step != BITMAP) {
		note_witness(mirror, false);
	}
	if (!(op->succeeded & mirror->current))
		failed &= ~(unsigned)mirror->current;
	nvl_rd_drop(mirror, failed, "its metadata could not be written");
	return op->failed & mirror->current ? failure : NVL_SC_SUCCESS;
}

static void step_done(struct rd_op *op)
{
	struct rd_mirror *mirror = op->channel->mirror;
	struct rd_commit *commit = &mirror->commit;

	rd_for_each_slot(slot,
			 commit->step == BITMAP ? 0 : op->succeeded & (commit->members | rd_bit(RD_SIDE)))
	{
		commit->older_copies[slot] ^= 1;
		if (slot == RD_SIDE)
			continue;
		/* The others must know that a new member has a header before it may become current. */
		if (commit->step >= REBUILDING && !commit->header.slots[slot].held.generation)
			commit->needs_header = true;
		mirror->array.header.slots[slot].held = commit->header.stamp;
	}

	uint16_t status = judge_step(mirror);

	/* The header must not call a member current that has missed the bitmap, such as the bits of a growth.
	 * The drop has asked for a new header, which the next round writes. */
	if (commit->step == BITMAP && commit->drops != mirror->drops)
		commit->has_header = false;
	if (status || ++commit->step == STEPS)
		nvl_rd_end_round(mirror, status);
	else
		take_step(mirror);
}

static void take_step(struct rd_mirror *mirror)
{
	struct rd_commit *commit = &mirror->commit;
	unsigned members = mirror->data_offset ? commit->members : 0;
	unsigned side = commit->has_side ? rd_bit(RD_SIDE) : 0;

	nvl_rd_op_begin(&commit->op, rd_channel_of(mirror, mirror->home), RD_OP_ALL, step_done);
	if (commit->step == BITMAP) {
		unsigned slots = mirror->data_offset ? members : side;

		/* No write starts after a takeover, and a failure here would keep that from being recorded.
		 */
		if (slots && commit->end_sector && !(mirror->array.header.flags & RD_SUPERSEDED))
			send_bitmap(mirror, slots);
	} else if (commit->has_header) {
		unsigned group = commit->step < REBUILDING ? commit->current : ~commit->current;

		rd_for_each_slot(slot, commit->step < CURRENT ? side : members & group)
			send_header(mirror, slot);
	}
	nvl_rd_op_launch(&commit->op);
}

void nvl_rd_begin_round(struct rd_mirror *mirror)
{
	struct rd_commit *commit = &mirror->commit;
	struct rd_header *header = &mirror->array.header;
	const struct nvl_bdev *side = mirror->array.side;

	commit->step = BITMAP;
	commit->members = mirror->writable;
	commit->current = mirror->current;
	commit->drops = mirror->drops;
	commit->first_sector = commit->first_changed;
	commit->end_sector = commit->end_changed;
	commit->first_changed = commit->end_changed = 0;
	commit->has_header = commit->needs_header;
	commit->needs_header = false;
	commit->has_side = side;
	/* A write that the witness still has must not land after a newer one. */
	if (side && commit->is_side_behind && nvl_bdev_in_flight(side))
		commit->has_side = false;
	if (commit->has_header) {
		header->stamp.generation++;
		rd_for_each_slot(slot, commit->members) header->slots[slot].offered = header->stamp;
		memcpy(&commit->header, header, rd_header_length(header));
	}
	take_step(mirror);
}
