/* Sweeps: clearing the bits of regions that are no longer written, and recording how far a rebuild has come.
 * Both are true only of what a flush has covered, so a sweep notes them, flushes, and then acts. */
#include "raid/mirror.h"

#define REGIONS_PER_TURN 4096U

/* While a member is away, the bitmap is the record of what it misses. */
static bool may_clear(const struct rd_mirror *mirror)
{
	const struct rd_header *header = &mirror->array.header;

	for (unsigned slot = 0; slot < header->slot_count; slot++)
		if (header->slots[slot].state == RD_STALE && header->slots[slot].rebuilt)
			return false;
	return mirror->is_settled && !mirror->is_growing && !nvl_load(mirror->is_superseded);
}

static void mark(struct rd_mirror *mirror, uint32_t region)
{
	uint8_t state = nvl_load(mirror->regions[region]);

	/* A batch that has failed leaves its bits set, though no write has followed. */
	if (!state && !mirror->is_growing && !rd_rebuilding(mirror))
		nvl_rd_change_bit(mirror, region, false);
	if (!(state & RD_DIRTY))
		return;
	rd_clear_bits(mirror->regions[region], RD_TOUCHED | RD_CANDIDATE);
	if ((!(state & RD_TOUCHED) || mirror->is_closing) &&
	    !(mirror->lacking[region] & rd_rebuilding(mirror)))
		mirror->sweep.candidates += nvl_rd_mark_if_idle(mirror, region);
}

static void clear(struct rd_mirror *mirror, uint32_t region)
{
	uint8_t expected = RD_DIRTY | RD_CANDIDATE;

	if (nvl_load(mirror->regions[region]) == expected && rd_swap_if(mirror->regions[region], expected, 0))
		nvl_rd_change_bit(mirror, region, false);
}

/* Returns true once it has been through all regions. */
static bool go_through_regions(struct rd_mirror *mirror, void (*visit)(struct rd_mirror *, uint32_t))
{
	struct rd_sweep *sweep = &mirror->sweep;
	uint32_t end = NVL_MIN(sweep->region + REGIONS_PER_TURN, mirror->region_count);

	while (sweep->region < end)
		visit(mirror, sweep->region++);
	nvl_rd_kick(mirror);
	return end == mirror->region_count;
}

static uint64_t rebuilt_so_far(const struct rd_mirror *mirror, unsigned slot)
{
	uint64_t region = mirror->array.header.slots[slot].rebuilt;

	/* A member may become current only once the others know that it might. */
	if (!mirror->members[slot].lacking_count && rd_is_recorded(&mirror->commit))
		return RD_COMPLETE;
	while (region < mirror->region_count && !(mirror->lacking[region] & rd_bit(slot)))
		region++;
	return NVL_MIN(region, mirror->region_count);
}

static void record_rebuilds(struct rd_mirror *mirror)
{
	rd_for_each_slot(slot, rd_rebuilding(mirror))
	{
		struct rd_slot *stored = &mirror->array.header.slots[slot];
		uint64_t rebuilt = mirror->sweep.rebuilt[slot];

		if (rebuilt == RD_COMPLETE) {
			nvl_rd_promote(mirror, slot);
		} else if (rebuilt > stored->rebuilt) {
			stored->rebuilt = rebuilt;
			mirror->commit.needs_header = true;
		}
	}
}

static void end_sweep(struct rd_mirror *mirror)
{
	mirror->sweep.phase = RD_SWEEP_IDLE;
	nvl_rd_kick(mirror);
}

static void flushed(struct rd_op *op)
{
	struct rd_mirror *mirror = op->channel->mirror;
	struct rd_sweep *sweep = &mirror->sweep;
	unsigned failed = op->failed & ~op->abandoned;

	nvl_rd_take_events(mirror);
	if (!(op->succeeded & mirror->current))
		failed &= ~(unsigned)mirror->current;
	nvl_rd_drop(mirror, failed, "it has failed a flush");
	nvl_store(sweep->has_failed, (op->failed & mirror->current) != 0);
	if (sweep->has_failed)
		nvl_store(mirror->may_differ, true);
	/* The disk tells only one flush of a loss, and that was not the host's. */
	if (sweep->has_failed && op->status == NVL_BDEV_WRITES_LOST)
		nvl_store(mirror->has_untold_loss, true);
	end_sweep(mirror);
	if (op->failed || sweep->epoch != mirror->epoch || nvl_load(mirror->is_superseded))
		return;
	record_rebuilds(mirror);
	/* A promotion changes nothing about the candidates. */
	sweep->epoch = mirror->epoch;
	sweep->region = 0;
	if (sweep->candidates)
		sweep->phase = RD_SWEEP_CLEARING;
}

static void flush(struct rd_mirror *mirror)
{
	struct rd_sweep *sweep = &mirror->sweep;

	if (!sweep->candidates && !sweep->must_flush && !rd_rebuilding(mirror)) {
		end_sweep(mirror);
		return;
	}
	sweep->phase = RD_SWEEP_FLUSHING;
	rd_for_each_slot(slot, rd_rebuilding(mirror)) sweep->rebuilt[slot] = rebuilt_so_far(mirror, slot);
	nvl_rd_op_begin(&sweep->op, rd_channel_of(mirror, mirror->home), RD_OP_ALL, flushed);
	rd_for_each_slot(slot, mirror->writable)
		nvl_rd_op_send(&sweep->op, slot, &(struct rd_command){ .op = NVL_BDEV_FLUSH });
	nvl_rd_op_launch(&sweep->op);
}

static bool is_period_over(struct rd_mirror *mirror)
{
	struct rd_sweep *sweep = &mirror->sweep;
	bool has_work = (mirror->dirty_count && may_clear(mirror)) || rd_rebuilding(mirror) ||
			mirror->needs_confirmation;

	if (!has_work || mirror->is_closing || nvl_load(mirror->is_superseded)) {
		sweep->due_at = 0;
		return false;
	}
	if (!sweep->due_at)
		sweep->due_at = mirror->home->now + mirror->sweep_period;
	return nvl_rd_is_due(mirror, sweep->due_at);
}

/* A member that has all regions is promoted at once. After a failed flush that waits for the period. */
static bool can_promote(const struct rd_mirror *mirror)
{
	const struct rd_commit *commit = &mirror->commit;

	if (mirror->sweep.has_failed || mirror->is_closing || nvl_load(mirror->is_superseded))
		return false;
	rd_for_each_slot(
		slot,
		rd_rebuilding(
			mirror)) if (!mirror->members[slot].lacking_count) return rd_is_recorded(commit);
	return false;
}

static void begin(struct rd_mirror *mirror)
{
	struct rd_sweep *sweep = &mirror->sweep;
	bool is_periodic = is_period_over(mirror);
	bool must_ask = nvl_load(mirror->may_be_taken) ? rd_take(mirror->may_be_taken) : false;

	if (!is_periodic && !must_ask && !sweep->is_wanted && !can_promote(mirror))
		return;
	sweep->must_flush = must_ask || (sweep->is_wanted && mirror->dirty_count);
	sweep->is_wanted = false;
	sweep->epoch = mirror->epoch;
	sweep->candidates = 0;
	sweep->region = mirror->region_count;
	sweep->phase = RD_SWEEP_MARKING;
	if (!is_periodic && !mirror->is_closing)
		return;
	sweep->due_at = 0;
	if (mirror->dirty_count && may_clear(mirror))
		sweep->region = 0;
	/* One more header records that the members hold the last one. */
	mirror->commit.needs_header |= mirror->needs_confirmation;
	mirror->needs_confirmation = false;
}

void nvl_rd_run_sweep(struct rd_mirror *mirror)
{
	struct rd_sweep *sweep = &mirror->sweep;

	if (sweep->phase == RD_SWEEP_IDLE)
		begin(mirror);
	if (sweep->phase == RD_SWEEP_MARKING && go_through_regions(mirror, mark))
		flush(mirror);
	if (sweep->phase == RD_SWEEP_CLEARING &&
	    (sweep->epoch != mirror->epoch || go_through_regions(mirror, clear)))
		end_sweep(mirror);
}
