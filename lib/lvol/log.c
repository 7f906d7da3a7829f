/* Writes commits, and runs every flush of the store's disk.
 *
 * After any failure, nobody knows which writes the disk has. The log then trusts only the map, and writes it
 * as a checkpoint before it does anything else. */
#include "lvol/store.h"

#include "util/log.h"

/* A batch fits into the smallest journal. */
#define BATCH_BYTES (32 * KIB)
/* Until a seal is written, and until the background tries again after a failure. */
#define PAUSE SEC

static struct nvl_lvs *store_of_io(struct nvl_bdev_io *io)
{
	return nvl_container_of(io, struct nvl_lvs, log.io);
}

static void pause_over(struct nvl_timer *timer)
{
	struct nvl_lvs *store = nvl_container_of(timer, struct nvl_lvs, log.timer);

	store->log.is_seal_due = true;
	nvl_lv_kick(store);
}

void nvl_lv_log_init(struct lv_log *log)
{
	nvl_list_init(&log->ops);
	nvl_list_init(&log->flushes);
	nvl_list_init(&log->cycle_ops);
	nvl_list_init(&log->cycle_flushes);
	log->timer.fire = pause_over;
	log->is_closed = true;
}

void nvl_lv_break(struct nvl_lvs *store, const char *reason)
{
	nvl_log(NVL_LOG_ERROR, "lvstore '%s' takes no more writes until it is opened again: %s",
		store->map.record.name, reason);
	nvl_store(store->is_broken, true);
	nvl_store(store->has_ghost, true);
}

bool nvl_lv_apply_commit(struct nvl_lvs *store, const struct lv_records *commit)
{
	struct nvl_error err;
	int rc = nvl_lv_apply(&store->map, commit->bytes, commit->len, &err);

	if (rc)
		nvl_lv_break(store, err.message);
	nvl_assert(rc != -EUCLEAN);
	return !rc;
}

/* The blocking call may have stopped waiting. */
static bool has_change(const struct nvl_lvs *store)
{
	return store->log.carries_change && store->control.change == LV_CHANGE_QUEUED;
}

static void end_cycle(struct nvl_lvs *store, uint16_t status)
{
	struct lv_log *log = &store->log;

	nvl_list_drain(io, &log->cycle_flushes, struct nvl_bdev_io, link)
		nvl_lv_end_flush(store, io, status);
	nvl_list_drain(op, &log->cycle_ops, struct lv_op, link)
		nvl_lv_op_finish(op, status ?: op->status);
	if ((log->needs_seal || log->is_in_doubt) && !nvl_timer_armed(&log->timer) && !store->is_broken)
		nvl_after(store->home, &log->timer, PAUSE);
	log->commit = NULL;
	log->is_busy = false;
	nvl_lv_kick(store);
	if (has_change(store)) {
		store->control.status = status;
		nvl_store(store->control.change, LV_CHANGE_ENDED);
	}
}

void nvl_lv_log_fail(struct nvl_lvs *store, uint16_t status)
{
	struct lv_log *log = &store->log;
	bool is_passing = status == NVL_BDEV_WRITES_LOST && log->losses_in_a_row++ < LV_REPEATS_MAX;
	uint16_t write_status = status == NVL_BDEV_WRITES_LOST ? NVL_SC_WRITE_FAULT : status;

	if (!is_passing && !log->is_failing && !store->is_broken)
		nvl_log_limited(NVL_LOG_ERROR,
				"lvstore '%s' cannot write its metadata: bdev '%s' answers with status %#x; "
				"it keeps trying",
				store->map.record.name, store->base->opts.name, status & NVL_SC_MASK);
	if (log->commit || !store->is_durable)
		nvl_store(store->has_ghost, true);
	log->is_in_doubt = true;
	log->is_seal_due = false;
	if (!is_passing) {
		nvl_store(log->is_failing, true);
		nvl_list_drain(op, &store->ops_without_space, struct lv_op, link)
			nvl_lv_op_finish(op, write_status);
		if (nvl_load(store->has_ghost) && !log->commit)
			nvl_lv_fail_requests(store, write_status);
	}
	end_cycle(store, status);
}

static void deliver_step(struct nvl_msg *msg)
{
	struct nvl_lvs *store = nvl_container_of(msg, struct nvl_lvs, log.io.msg);

	nvl_count(store->log.progress, 1);
	if (store->log.io.status)
		nvl_lv_log_fail(store, store->log.io.status);
	else
		store->log.next(store);
}

static void write_done(struct nvl_bdev_io *io)
{
	struct nvl_lvs *store = store_of_io(io);

	nvl_lv_note_status(store, io->status);
	nvl_post(store->home, &io->msg, deliver_step);
}

/* A flush only counts if the disk has lost nothing since the one before. Its own status does not show that if
 * another I/O has been given the failure. */
static void flush_done(struct nvl_bdev_io *io)
{
	struct nvl_lvs *store = store_of_io(io);

	nvl_lv_note_status(store, io->status);

	uint64_t mishaps = io->status ? nvl_atomic_add(store->mishaps, 1) : nvl_load(store->mishaps);

	if (!io->status && mishaps != store->log.mishaps_seen)
		io->status = NVL_BDEV_WRITES_LOST;
	store->log.mishaps_seen = mishaps;
	nvl_post(store->home, &io->msg, deliver_step);
}

void nvl_lv_log_write(struct nvl_lvs *store, uint64_t offset, size_t len, void (*next)(struct nvl_lvs *store))
{
	struct lv_log *log = &store->log;
	size_t padded = NVL_ROUND_UP(len, store->map.page_size);

	memset(log->buffer + len, 0, padded - len);
	log->next = next;
	log->io = (struct nvl_bdev_io){
		.op = NVL_BDEV_WRITE, .offset = offset, .len = padded, .data = log->buffer, .done = write_done
	};
	nvl_lv_submit_at_home(store, &log->io);
}

void nvl_lv_log_flush(struct nvl_lvs *store, void (*next)(struct nvl_lvs *store))
{
	store->log.next = next;
	store->log.io = (struct nvl_bdev_io){ .op = NVL_BDEV_FLUSH, .done = flush_done };
	nvl_lv_submit_at_home(store, &store->log.io);
}

void nvl_lv_log_yield(struct nvl_lvs *store, void (*next)(struct nvl_lvs *store))
{
	store->log.next = next;
	store->log.io.status = NVL_SC_SUCCESS;
	nvl_post(store->home, &store->log.io.msg, deliver_step);
}

static void succeed(struct nvl_lvs *store)
{
	if (store->log.is_failing)
		nvl_log_limited(NVL_LOG_NOTICE, "lvstore '%s' writes its metadata again",
				store->map.record.name);
	nvl_store(store->log.is_failing, false);
	store->log.losses_in_a_row = 0;
	end_cycle(store, NVL_SC_SUCCESS);
}

static void commit_written(struct nvl_lvs *store)
{
	struct lv_log *log = &store->log;

	log->end += NVL_ROUND_UP(log->commit->len, store->map.page_size);
	log->sequence++;
	log->needs_seal = !nvl_lv_records_are_empty(log->commit);
	nvl_count(log->commits, 1);
	if (log->carries_change) {
		nvl_lv_log_flush(store, succeed);
		return;
	}
	if (log->needs_seal)
		nvl_store(store->is_durable, false);
	if (nvl_lv_apply_commit(store, log->commit))
		succeed(store);
	else
		nvl_lv_log_fail(store, NVL_SC_INTERNAL);
}

static void write_commit(struct nvl_lvs *store)
{
	struct lv_log *log = &store->log;
	size_t at = log->written, len = NVL_MIN(log->commit->len - at, LV_LOG_BUFFER_SIZE);

	memcpy(log->buffer, log->commit->bytes + at, len);
	log->written += len;
	nvl_lv_log_write(store, nvl_lv_log_offset(&log->super) + log->end + at, len,
			 log->written < log->commit->len ? write_commit : commit_written);
}

/* The disk now durably says what the map does. */
static void note_durable(struct nvl_lvs *store)
{
	struct lv_trash *retired = &store->map.trash, *durable = &store->reclaim.durable;

	nvl_store(store->is_durable, true);
	nvl_lv_chain_move(&durable->memory, &retired->memory);
	nvl_lv_chain_move(&durable->entries, &retired->entries);
	nvl_list_drain(io, &store->log.cycle_flushes, struct nvl_bdev_io, link)
		nvl_lv_end_flush(store, io, NVL_SC_SUCCESS);
}

void nvl_lv_log_proceed(struct nvl_lvs *store)
{
	struct lv_log *log = &store->log;
	struct lv_records *commit = has_change(store) ? &store->control.records : &log->batch;
	bool seals = log->needs_seal && (log->is_seal_due || has_change(store));
	bool has_commit = seals || !nvl_lv_records_are_empty(commit);
	uint64_t room = has_commit ? NVL_ROUND_UP(commit->len, store->map.page_size) : 0;
	bool fits = !has_commit || (!log->is_closed && room <= log->super.log_size - log->end);
	bool grows = has_change(store) && store->control.geometry.cluster_count > log->super.cluster_count;

	if (log->is_in_doubt || nvl_load(store->has_ghost) || ((!fits || grows) && !log->has_checkpointed)) {
		nvl_lv_checkpoint(store, room);
		return;
	}
	note_durable(store);
	log->is_seal_due = false;
	if (!has_commit) {
		succeed(store);
	} else if (!fits) {
		nvl_lv_log_fail(store, NVL_SC_CAPACITY_EXCEEDED | NVL_SC_DNR);
	} else {
		nvl_lv_finish_commit(commit->bytes, commit->len, log->super.log_id, log->sequence);
		log->commit = commit;
		log->written = 0;
		write_commit(store);
	}
}

/* The flush has made the data of the cycle's ops durable, unless the disk had lost it before. */
static void collect_records(struct nvl_lvs *store)
{
	struct lv_log *log = &store->log;

	nvl_lv_records_reset(&log->batch);
	nvl_list_for_each(op, &log->cycle_ops, struct lv_op, link) {
		if (op->mishaps != log->mishaps_seen) {
			/* Its entry may be in the map, and it may never come back with a record. */
			log->is_in_doubt |= op->has_allocated;
			nvl_list_remove(&op->link);
			nvl_lv_op_finish(op, NVL_BDEV_WRITES_LOST);
		} else {
			nvl_lv_records_add(&log->batch, &op->record.head);
		}
	}
	if (log->batch.lacks_memory)
		nvl_lv_log_fail(store, NVL_SC_INTERNAL);
	else
		nvl_lv_log_proceed(store);
}

static bool has_work(const struct nvl_lvs *store)
{
	const struct lv_log *log = &store->log;

	if (store->is_read_only)
		return false;
	if (store->control.hold == LV_HELD)
		return store->control.change == LV_CHANGE_QUEUED;
	if (!nvl_list_empty(&log->ops) || !nvl_list_empty(&log->flushes))
		return true;
	if (nvl_load(store->has_ghost) && !nvl_list_empty(&store->requests) &&
	    store->control.hold == LV_NOT_HELD)
		return true;
	if (store->is_broken)
		return !nvl_list_empty(&store->ops_without_space);
	if (log->is_seal_due && (log->needs_seal || log->is_in_doubt))
		return true;
	/* Clusters that have been freed wait for a flush. */
	return store->map.trash.entries.first &&
	       (!log->is_failing || !nvl_list_empty(&store->ops_without_space));
}

void nvl_lv_log_run(struct nvl_lvs *store)
{
	struct lv_log *log = &store->log;
	size_t bytes = 0;

	if (log->is_busy || !has_work(store))
		return;
	log->is_busy = true;
	log->has_checkpointed = false;
	log->carries_change = store->control.hold == LV_HELD;
	nvl_list_take_all(&log->cycle_flushes, &log->flushes);
	while (bytes < BATCH_BYTES && !nvl_list_empty(&log->ops)) {
		struct lv_op *op = nvl_container_of(nvl_list_pop(&log->ops), struct lv_op, link);

		bytes += op->record.head.length;
		nvl_list_append(&log->cycle_ops, &op->link);
	}
	if (store->is_broken)
		nvl_lv_log_fail(store, NVL_SC_INTERNAL);
	else
		nvl_lv_log_flush(store, collect_records);
}
