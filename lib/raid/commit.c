/* Requests that wait at the home for the metadata, and the batches in which they are answered. */
#include "raid/mirror.h"

#include "util/log.h"

static uint8_t pending_flag(uint64_t batch)
{
	return batch % 2 ? RD_PENDING_ODD : RD_PENDING_EVEN;
}

/* A write has the bits of all its pieces set at once, or a large unmap would take a round for each region. */
static uint32_t end_region(const struct rd_mirror *mirror, const struct rd_request *request)
{
	const struct nvl_bdev_io *io = request->io;

	if (io && io->op == NVL_BDEV_FLUSH)
		return request->region;
	if (io && io->op != NVL_BDEV_READ)
		return (uint32_t)((request->end - 1) / mirror->region_size) + 1;
	return request->region + 1;
}

static void deliver_answer(struct nvl_msg *msg)
{
	struct rd_request *request = nvl_container_of(msg, struct rd_request, msg);

	if (request->io || !request->op.channel->mirror->is_stopped)
		request->next(request);
}

static void answer(struct rd_request *request, uint16_t status)
{
	request->status = status;
	nvl_post(request->op.channel->base.reactor, &request->msg, deliver_answer);
}

/* Returns false if all its regions are dirty already. */
static bool want_bits(struct rd_mirror *mirror, const struct rd_request *request)
{
	uint32_t end = end_region(mirror, request);
	bool any = false;

	for (uint32_t region = request->region; region < end; region++) {
		if (nvl_load(mirror->regions[region]) & RD_DIRTY)
			continue;
		nvl_rd_change_bit(mirror, region, true);
		rd_set_bits(mirror->regions[region], pending_flag(mirror->commit.batches_begun + 1));
		any = true;
	}
	return any;
}

static void arrive(struct nvl_msg *msg)
{
	struct rd_request *request = nvl_container_of(msg, struct rd_request, msg);
	struct rd_mirror *mirror = request->op.channel->mirror;

	if (mirror->is_stopped)
		return;
	nvl_rd_take_events(mirror);
	if (nvl_load(mirror->is_superseded)) {
		answer(request, NVL_BDEV_TAKEN);
		return;
	}

	bool has_new_bits = want_bits(mirror, request);

	if (request->good & mirror->current) {
		nvl_rd_drop(mirror, request->bad, "it has failed a write or a flush");
		request->bad = 0;
	}
	/* A new header tells the members from copies that were taken of them before these writes. */
	if (has_new_bits && !mirror->has_written && mirror->data_offset)
		mirror->has_written = mirror->commit.needs_header = mirror->needs_confirmation = true;
	if (has_new_bits || !mirror->is_settled)
		nvl_list_append(&mirror->commit.waiting, &request->link);
	else
		answer(request, NVL_SC_SUCCESS);
	nvl_rd_kick(mirror);
}

void nvl_rd_ask_home(struct rd_request *request, void (*next)(struct rd_request *request))
{
	request->next = next;
	nvl_post(request->op.channel->mirror->home, &request->msg, arrive);
}

uint64_t nvl_rd_want_batch(struct rd_mirror *mirror)
{
	mirror->commit.is_wanted = true;
	nvl_rd_kick(mirror);
	return mirror->commit.batches_begun + 1;
}

/* Only the regions that this batch has asked for become dirty. One that was dirty when the request arrived
 * may have been cleared since, and be waiting for the next batch. */
static void grant_bits(struct rd_mirror *mirror, const struct rd_request *request, bool is_durable)
{
	uint8_t own = pending_flag(mirror->commit.batches_begun);
	uint32_t end = end_region(mirror, request);

	for (uint32_t region = request->region; region < end; region++) {
		if (!(nvl_load(mirror->regions[region]) & own))
			continue;
		rd_clear_bits(mirror->regions[region], is_durable ? RD_PENDING : own);
		if (is_durable)
			rd_set_bits(mirror->regions[region], RD_DIRTY | RD_TOUCHED);
	}
}

static void end_batch(struct rd_mirror *mirror, uint16_t status)
{
	struct rd_commit *commit = &mirror->commit;

	if (status && !commit->status)
		nvl_log_limited(NVL_LOG_ERROR,
				"raid bdev '%s' cannot write its metadata (status %#x), so writes may fail",
				rd_name(mirror), status & NVL_SC_MASK);
	nvl_list_drain(request, &commit->batch, struct rd_request, link) {
		grant_bits(mirror, request, !status);
		answer(request, status == NVL_BDEV_WRITES_LOST ? NVL_SC_WRITE_FAULT : status);
	}
	nvl_store(commit->status, status);
	nvl_store(commit->batches_ended, commit->batches_begun);
}

void nvl_rd_end_round(struct rd_mirror *mirror, uint16_t status)
{
	struct rd_commit *commit = &mirror->commit;
	uint64_t now = mirror->home->now;

	commit->is_running = false;
	nvl_rd_kick(mirror);
	if (status) {
		nvl_rd_note_changed(mirror, commit->first_sector, commit->end_sector);
		commit->needs_header |= commit->has_header;
		commit->retry_at = now + mirror->timeout / RD_TICKS_PER_TIMEOUT;
		/* Such a failure is about earlier writes, and is reported only once. */
		if (status != NVL_BDEV_WRITES_LOST || ++commit->repeats == RD_ATTEMPTS_MAX)
			end_batch(mirror, status);
		return;
	}
	if (commit->has_header) {
		commit->retry_at = now + mirror->timeout;
		mirror->is_settled |= commit->drops == mirror->drops;
		nvl_rd_publish_view(mirror);
	}
	if (mirror->is_settled)
		end_batch(mirror, NVL_SC_SUCCESS);
}

static bool needs_batch(struct rd_mirror *mirror)
{
	struct rd_commit *commit = &mirror->commit;

	if (commit->is_wanted || !nvl_list_empty(&commit->waiting))
		return true;
	if (commit->needs_header || commit->end_changed)
		return !commit->status || (!mirror->is_closing && nvl_rd_is_due(mirror, commit->retry_at));
	if (commit->is_side_behind && !mirror->is_closing && nvl_rd_is_due(mirror, commit->retry_at))
		commit->needs_header = true;
	return commit->needs_header;
}

void nvl_rd_run_commit(struct rd_mirror *mirror)
{
	struct rd_commit *commit = &mirror->commit;

	if (commit->is_running)
		return;
	if (commit->batches_ended == commit->batches_begun) {
		if (!needs_batch(mirror))
			return;
		commit->batches_begun++;
		commit->is_wanted = false;
		commit->repeats = 0;
		nvl_list_take_all(&commit->batch, &commit->waiting);
	}
	commit->is_running = true;
	nvl_rd_begin_round(mirror);
}
