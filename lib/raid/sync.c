/* Background work, one window at a time: resyncs and rebuilds, and scrubs when there is nothing else. */
#include "raid/mirror.h"

#include "util/log.h"

static uint64_t size_of(const struct rd_mirror *mirror)
{
	return mirror->array.header.blocks * mirror->array.header.block_size;
}

/* The members may differ in what a growth adds, and that is marked only just before the disk gets its size.
 */
static uint64_t scrub_end(const struct rd_mirror *mirror)
{
	return nvl_load(mirror->array.base.blocks) * mirror->array.base.block_size;
}

static uint64_t region_len(const struct rd_mirror *mirror, uint32_t region)
{
	return NVL_MIN(mirror->region_size, size_of(mirror) - region * mirror->region_size);
}

static void note_region_synced(struct rd_mirror *mirror, uint32_t region)
{
	uint8_t state = nvl_load(mirror->regions[region]);

	rd_for_each_slot(slot, mirror->lacking[region] & rd_rebuilding(mirror)) mirror->members[slot]
		.lacking_count--;
	mirror->lacking[region] = 0;
	while ((state & (RD_UNSYNCED | RD_UNSYNCED_AGAIN)) == RD_UNSYNCED) {
		if (rd_swap_if(mirror->regions[region], state, (uint8_t)(state & ~RD_UNSYNCED))) {
			nvl_atomic_add(mirror->unsynced_count, -1);
			return;
		}
	}
}

static void end_scrub(struct rd_mirror *mirror, bool is_complete)
{
	struct nvl_raid_scrub_report *report = &mirror->sync.scrub;

	report->is_running = false;
	report->is_complete = is_complete;
	nvl_log(report->differing_blocks || !is_complete ? NVL_LOG_WARNING : NVL_LOG_NOTICE,
		"raid bdev '%s': the scrub %s; %" PRIu64 " blocks differed, and %" PRIu64 " were repaired",
		rd_name(mirror), is_complete ? "is complete" : "cannot go on", report->differing_blocks,
		report->repaired_blocks);
}

static void end_scrub_step(struct rd_mirror *mirror, uint16_t status)
{
	struct rd_sync *sync = &mirror->sync;

	if (!sync->scrub.is_running)
		return;
	if (!status)
		sync->scrubbed = sync->request.end;
	if (status || sync->scrubbed == scrub_end(mirror))
		end_scrub(mirror, !status);
}

void nvl_rd_end_sync_step(struct rd_mirror *mirror, uint16_t status)
{
	struct rd_sync *sync = &mirror->sync;
	uint64_t done = sync->request.end - sync->region * mirror->region_size;

	nvl_store(sync->is_running, false);
	nvl_rd_kick(mirror);
	if (sync->request.purpose != RD_FOR_SYNC) {
		end_scrub_step(mirror, status);
		return;
	}
	/* The other regions are still worth having, and a later pass tries this one again. */
	if (status) {
		sync->has_skipped = true;
		sync->region++;
		sync->done_in_region = 0;
		sync->resume_at = NVL_MAX(sync->resume_at, mirror->home->now + mirror->timeout / 64);
		return;
	}
	mirror->synced_bytes += done - sync->done_in_region;
	sync->done_in_region = done;
	if (sync->epoch == mirror->epoch && done == region_len(mirror, sync->region)) {
		note_region_synced(mirror, sync->region++);
		sync->done_in_region = 0;
	}
}

static void start_step(struct rd_mirror *mirror, enum rd_purpose purpose, uint64_t offset, uint64_t end)
{
	struct rd_sync *sync = &mirror->sync;
	struct rd_request *request = &sync->request;
	uint32_t block_size = mirror->array.base.block_size;
	uint64_t window = NVL_MAX(nvl_load(sync->window) / block_size, 1) * block_size;

	request->op.channel = rd_channel_of(mirror, mirror->home);
	request->purpose = (uint8_t)purpose;
	request->offset = offset;
	request->end = NVL_MIN(end, offset + window);
	request->singly_until = 0;
	nvl_store(sync->is_running, true);
	/* A step that starts a little late does not lower the rate. */
	if (sync->rate_in_use) {
		uint64_t now = mirror->home->now, slack = NVL_MIN(now, 10 * MSEC);

		sync->resume_at = NVL_MAX(sync->resume_at, now - slack) +
				  (request->end - offset) * SEC / sync->rate_in_use;
	}
	nvl_rd_start_piece(request);
}

static bool has_sync_work(const struct rd_mirror *mirror)
{
	rd_for_each_slot(slot, rd_rebuilding(mirror)) if (mirror->members[slot].lacking_count) return true;
	return nvl_load(mirror->unsynced_count);
}

/* Returns false at the end of a pass. A member that is alone has nobody to differ from. */
static bool find_region(struct rd_mirror *mirror)
{
	struct rd_sync *sync = &mirror->sync;
	bool is_alone = nvl_is_power_of_2(mirror->writable);
	unsigned rebuilding = rd_rebuilding(mirror);

	for (; sync->region < mirror->region_count; sync->region++) {
		if (!(mirror->lacking[sync->region] & rebuilding) && !rd_is_unsynced(mirror, sync->region))
			continue;
		rd_clear_bits(mirror->regions[sync->region], RD_UNSYNCED_AGAIN);
		if (!is_alone)
			return true;
		note_region_synced(mirror, sync->region);
	}
	return false;
}

static void go_on_syncing(struct rd_mirror *mirror)
{
	struct rd_sync *sync = &mirror->sync;

	/* A member that has joined since has not been given the start of the region. */
	if (sync->epoch != mirror->epoch) {
		sync->epoch = mirror->epoch;
		sync->region = 0;
		sync->done_in_region = 0;
	}
	if (sync->done_in_region || find_region(mirror)) {
		uint64_t start = sync->region * mirror->region_size;

		start_step(mirror, RD_FOR_SYNC, start + sync->done_in_region,
			   start + region_len(mirror, sync->region));
		return;
	}
	if (sync->has_skipped)
		sync->resume_at = mirror->home->now + mirror->timeout;
	sync->has_skipped = false;
	sync->region = 0;
	nvl_rd_kick(mirror);
}

void nvl_rd_run_sync(struct rd_mirror *mirror)
{
	struct rd_sync *sync = &mirror->sync;
	uint64_t rate = nvl_load(sync->rate);
	union rd_view view = rd_view_of(mirror);

	if (sync->is_running || mirror->is_closing)
		return;
	if (rate != sync->rate_in_use) {
		sync->rate_in_use = rate;
		sync->resume_at = 0;
	}
	if (sync->scrub.is_running && __builtin_popcount(view.current) < 2 && !rd_rebuilding(mirror))
		end_scrub(mirror, false);

	bool must_sync = has_sync_work(mirror);

	/* A member's own header says that it is being rebuilt before its data is changed. */
	if (!(must_sync || (sync->scrub.is_running && !rd_rebuilding(mirror))) ||
	    !(view.current & ~view.unavailable) || !rd_is_recorded(&mirror->commit) ||
	    !nvl_rd_is_due(mirror, sync->resume_at))
		return;
	if (must_sync)
		go_on_syncing(mirror);
	else
		start_step(mirror, sync->scrub.kind == NVL_RAID_SCRUB_REPAIR ? RD_FOR_REPAIR : RD_FOR_CHECK,
			   sync->scrubbed, scrub_end(mirror));
}
