/* Writes the whole map as the start of a new log, in the other area, and then names that log in the
 * superblocks.
 *
 * No commit is applied meanwhile. Ops may add entries that have no pieces yet; their own records follow, and
 * are right whether or not the checkpoint has those entries. */
#include "lvol/store.h"

#define SLOTS_PER_TURN 8192U
/* The journal is twice as long as its checkpoint, within these limits and the area. That bounds both the time
 * that opening takes, and the share of checkpoints in what is written. */
#define JOURNAL_MIN ((uint64_t)8 * MIB)
#define JOURNAL_MAX ((uint64_t)256 * MIB)

static void *add_record(struct lv_log *log, const struct lv_record *record, size_t len)
{
	uint8_t *place = log->buffer + log->checkpoint.filled;

	memcpy(place, record, len);
	log->checkpoint.filled += record->length;
	return place + len;
}

static uint32_t flags_of(const struct lv_entry *entry)
{
	if (nvl_lv_is_whole(entry))
		return LV_ALL_PIECES | (entry->is_opaque ? LV_OPAQUE : 0);
	return entry->is_opaque ? LV_OPAQUE : 0;
}

static bool is_partial(const struct lv_entry *entry)
{
	return entry->pieces && !nvl_lv_is_whole(entry);
}

static void describe_pieces(struct nvl_lvs *store, const struct lv_entry *entry, uint32_t index)
{
	const uint64_t *words = entry->pieces->words;
	uint32_t first = 0, end = store->map.word_count;

	while (!words[first])
		first++;
	while (!words[end - 1])
		end--;

	size_t len = (end - first) * sizeof(uint64_t);
	struct lv_pieces_record record = { LV_HEAD(LV_PIECES, record, entry->owner->record.head.layer), index,
					   entry->cluster, first, flags_of(entry) };

	record.head.length += (uint16_t)len;
	memcpy(add_record(&store->log, &record.head, sizeof(record)), words + first, len);
}

/* Describes the entries from `index` on that one ASSIGN can, within a leaf. Returns how many those are. */
static uint32_t describe_run(struct nvl_lvs *store, const struct lv_entry *first, uint32_t index)
{
	struct lv_assign_record record = { LV_HEAD(LV_ASSIGN, record, first->owner->record.head.layer), index,
					   first->cluster, 1, flags_of(first) };

	for (; (index + record.count) % LV_LEAF_SLOTS; record.count++) {
		const struct lv_entry *next = nvl_lv_own(first->owner, index + record.count);
		uint32_t cluster = first->cluster == LV_NONE ? LV_NONE : first->cluster + record.count;

		if (!next || is_partial(next) || next->cluster != cluster || flags_of(next) != record.flags)
			break;
	}
	add_record(&store->log, &record.head, sizeof(record));
	return record.count;
}

/* Adds at most one record. Returns how many slots it has looked at. */
static uint32_t describe_next(struct nvl_lvs *store)
{
	struct lv_checkpoint *checkpoint = &store->log.checkpoint;
	struct lv_layer *layer = checkpoint->layer;

	if (!checkpoint->has_layer_record) {
		add_record(&store->log, &layer->record.head, sizeof(layer->record));
		checkpoint->has_layer_record = true;
		checkpoint->index = 0;
	}

	uint32_t index = nvl_lv_skip_shared(layer, checkpoint->index), count = 1;
	uint32_t skipped = (index - checkpoint->index) / LV_LEAF_SLOTS;
	const struct lv_entry *entry = index < layer->record.size ? nvl_lv_own(layer, index) : NULL;

	if (entry && is_partial(entry))
		describe_pieces(store, entry, index);
	else if (entry)
		count = describe_run(store, entry, index);
	checkpoint->index = index + count;
	if (checkpoint->index >= layer->record.size) {
		checkpoint->layer = nvl_lv_next_layer(&store->map, layer, NULL);
		checkpoint->has_layer_record = false;
	}
	return skipped + count;
}

static void write_super(struct nvl_lvs *store);

static void adopt(struct nvl_lvs *store)
{
	struct lv_log *log = &store->log;

	log->super = log->checkpoint.super;
	log->end = log->super.checkpoint_size;
	log->sequence = log->checkpoint.sequence;
	log->is_closed = log->needs_seal = false;
	nvl_count(log->checkpoints, 1);
	nvl_lv_map_adopt(&store->map, &log->super);
	if (!log->checkpoint.is_resumed) {
		log->is_in_doubt = false;
		log->has_checkpointed = true;
		nvl_store(store->has_ghost, false);
	}
	nvl_lv_log_proceed(store);
}

static void super_is_durable(struct nvl_lvs *store)
{
	struct lv_log *log = &store->log;

	log->good_copy = !log->good_copy;
	if (--log->checkpoint.copies_left)
		write_super(store);
	else
		adopt(store);
}

static void super_written(struct nvl_lvs *store)
{
	nvl_lv_log_flush(store, super_is_durable);
}

static void write_super(struct nvl_lvs *store)
{
	struct lv_log *log = &store->log;

	memcpy(log->buffer, &log->checkpoint.super, sizeof(log->checkpoint.super));
	nvl_lv_log_write(store, LV_SUPER_OFFSET(!log->good_copy), sizeof(log->checkpoint.super),
			 super_written);
}

static void commits_are_durable(struct nvl_lvs *store)
{
	struct lv_checkpoint *checkpoint = &store->log.checkpoint;
	struct lv_super *super = &checkpoint->super;
	uint64_t journal =
		store->journal_max ?: NVL_MIN(NVL_MAX(2 * super->checkpoint_size, JOURNAL_MIN), JOURNAL_MAX);

	journal = NVL_MAX(journal - journal % super->page_size, checkpoint->room_needed);
	super->log_size =
		super->checkpoint_size + NVL_MIN(journal, super->area_size - super->checkpoint_size);
	nvl_lv_stamp(&super->stamp, LV_SUPER_MAGIC, sizeof(*super));
	checkpoint->copies_left = 2;
	write_super(store);
}

static void fill_commit(struct nvl_lvs *store);

static void commit_written(struct nvl_lvs *store)
{
	struct lv_checkpoint *checkpoint = &store->log.checkpoint;

	checkpoint->filled = sizeof(struct lv_commit);
	if (checkpoint->layer)
		fill_commit(store);
	else
		nvl_lv_log_flush(store, commits_are_durable);
}

static void fill_commit(struct nvl_lvs *store)
{
	struct lv_checkpoint *checkpoint = &store->log.checkpoint;
	struct lv_super *super = &checkpoint->super;
	size_t step_max = sizeof(struct lv_layer_record) + sizeof(struct lv_pieces_record) +
			  store->map.word_count * sizeof(uint64_t);

	for (uint32_t slots = 0; checkpoint->layer && checkpoint->filled + step_max <= LV_LOG_BUFFER_SIZE;) {
		if (slots >= SLOTS_PER_TURN) {
			nvl_lv_log_yield(store, fill_commit);
			return;
		}
		slots += describe_next(store);
	}

	uint64_t offset = nvl_lv_log_offset(super) + super->checkpoint_size;

	super->checkpoint_size += NVL_ROUND_UP(checkpoint->filled, super->page_size);
	if (super->checkpoint_size > super->area_size) {
		nvl_lv_log_fail(store, NVL_SC_CAPACITY_EXCEEDED | NVL_SC_DNR);
		return;
	}
	nvl_lv_finish_commit(store->log.buffer, checkpoint->filled, super->log_id, checkpoint->sequence++);
	nvl_lv_log_write(store, offset, checkpoint->filled, commit_written);
}

/* A store grows by a checkpoint into the new area 1. That never overlaps the old area 0, but may overlap the
 * old area 1. If the log is there, this checkpoint only moves it away, and the caller asks again. */
static struct lv_super next_geometry(const struct nvl_lvs *store)
{
	const struct lv_super *now = &store->log.super;
	struct lv_super next = store->control.geometry;
	bool grows = store->log.carries_change && store->control.change == LV_CHANGE_QUEUED &&
		     next.cluster_count > now->cluster_count;

	next.area = 1;
	if (grows && nvl_lv_log_offset(&next) >= nvl_lv_log_offset(now) + now->area_size)
		return next;
	next = *now;
	next.area = !now->area;
	return next;
}

void nvl_lv_checkpoint(struct nvl_lvs *store, uint64_t room_needed)
{
	struct lv_log *log = &store->log;
	struct lv_checkpoint *checkpoint = &log->checkpoint;

	/* A superblock whose write failed may be on the disk. Both areas must then stay as they are until
	 * both superblocks name the new one. */
	if (checkpoint->copies_left) {
		checkpoint->is_resumed = true;
		write_super(store);
		return;
	}
	*checkpoint = (struct lv_checkpoint){ .super = next_geometry(store),
					      .room_needed = room_needed,
					      .filled = sizeof(struct lv_commit),
					      .layer = nvl_lv_next_layer(&store->map, NULL, NULL) };
	checkpoint->super.generation = log->super.generation + 1;
	checkpoint->super.log_id = nvl_lv_new_log_id();
	checkpoint->super.checkpoint_size = 0;
	add_record(log, &store->map.record.head, sizeof(store->map.record));
	fill_commit(store);
}
