/* What a background job does at one index. Each step is worked out from the map alone, so a job can be
 * interrupted at any point, also by a crash, and simply starts again. No step changes what any volume reads.
 */
#include "lvol/store.h"

/* What lies between an entry and `floor`, which is a lower entry or NULL. */
struct gap {
	const struct lv_entry *entry, *floor;
	bool has_external; /* so every piece has data */
	bool must_be_opaque;
};

static uint64_t missing_pieces(const struct lv_map *map, const struct gap *gap, uint32_t word, unsigned *cost)
{
	uint64_t below = gap->has_external ? nvl_lv_full_word(map, word) : 0;

	for (const struct lv_entry *at = gap->entry->below; at && at != gap->floor; at = at->below) {
		below |= nvl_lv_word(map, at, word);
		++*cost;
	}
	return below & ~nvl_lv_word(map, gap->entry, word);
}

/* Plans to copy the first window that has missing pieces. With none left, the entry may have to become
 * opaque. */
static enum lv_step plan_pull(const struct lv_map *map, const struct gap *gap, struct lv_op *op,
			      unsigned *cost)
{
	const struct lv_entry *entry = gap->entry;
	uint32_t first = 0;

	while (first < map->word_count && !missing_pieces(map, gap, first, cost))
		first++;
	op->cluster = entry->cluster;
	op->record.pieces = (struct lv_pieces_record){ LV_HEAD(LV_PIECES, op->record.pieces,
							       entry->owner->record.head.layer),
						       op->index, entry->cluster, first };

	uint32_t count = NVL_MIN(map->word_count - first, LV_WINDOW_WORDS);

	for (uint32_t i = 0; i < count; i++)
		op->record.words[i] = missing_pieces(map, gap, first + i, cost);
	op->record.head.length += (uint16_t)(count * sizeof(uint64_t));
	if (first + count == map->word_count && gap->must_be_opaque)
		op->record.pieces.flags = LV_OPAQUE;
	if (count)
		return LV_STEP_COPY;
	return gap->must_be_opaque ? LV_STEP_RECORD : LV_STEP_NONE;
}

/* The lowest entry above `floor`, which may be the first one itself. */
static const struct lv_entry *last_above(const struct lv_entry *entry, const struct lv_entry *floor)
{
	while (entry->below && entry->below != floor)
		entry = entry->below;
	return entry;
}

static enum lv_step plan_filling(const struct lv_map *map, const struct lv_job *job, struct lv_op *op,
				 unsigned *cost)
{
	const struct lv_entry *entry = nvl_lv_own(job->layer, op->index);

	if (!entry || entry->is_opaque || nvl_lv_is_whole(entry))
		return LV_STEP_NONE;

	struct gap gap = { entry, job->stop ? nvl_lv_top(job->stop, op->index) : NULL };
	bool ends_opaque = last_above(entry, gap.floor)->is_opaque;

	gap.has_external = job->kind != LV_ABSORB && !ends_opaque && nvl_lv_origin(job->layer, op->index);
	gap.must_be_opaque = ends_opaque || job->kind == LV_SEAL || (job->kind == LV_DETACH && entry->below);
	return plan_pull(map, &gap, op, cost);
}

/* An entry that two dependants inherit has to stay. Otherwise those with an entry of their own copy what they
 * lack, and it then goes to the one that inherits it, or is dropped. No step needs a free cluster. */
static enum lv_step plan_dissolving(const struct lv_map *map, const struct lv_layer *hidden, struct lv_op *op,
				    unsigned *cost)
{
	const struct lv_entry *entry = nvl_lv_own(hidden, op->index);
	const struct lv_layer *heir = NULL;
	uint32_t number = hidden->record.head.layer;

	if (!entry)
		return LV_STEP_NONE;
	nvl_list_for_each(dependant, &hidden->dependants, struct lv_layer, link) {
		++*cost;
		if (nvl_lv_top(dependant, op->index) != entry)
			continue;
		if (heir)
			return LV_STEP_NONE;
		heir = dependant;
	}
	nvl_list_for_each(dependant, &hidden->dependants, struct lv_layer, link) {
		struct gap gap = { nvl_lv_own(dependant, op->index), entry->below, false, entry->is_opaque };
		enum lv_step step = gap.entry && gap.entry->below == entry ? plan_pull(map, &gap, op, cost)
									   : LV_STEP_NONE;

		if (step != LV_STEP_NONE)
			return step;
	}
	if (!heir) {
		op->record.drop =
			(struct lv_drop_record){ LV_HEAD(LV_DROP, op->record.drop, number), op->index, 1 };
		return LV_STEP_RECORD;
	}
	op->record.move = (struct lv_move_record){ LV_HEAD(LV_MOVE, op->record.move, number), op->index,
						   heir->record.head.layer };
	return LV_STEP_MOVE;
}

enum lv_step nvl_lv_plan_step(const struct lv_map *map, const struct lv_job *job, struct lv_op *op,
			      unsigned *cost)
{
	++*cost;
	return job->kind == LV_DISSOLVE ? plan_dissolving(map, job->layer, op, cost)
					: plan_filling(map, job, op, cost);
}

/* Copies the next run of the record's pieces. `first_piece` counts from the start of its words. */
static void copy_next_run(struct lv_op *op)
{
	const struct lv_map *map = &op->store->map;
	uint32_t limit = 8 * (uint32_t)(op->record.head.length - sizeof(op->record.pieces));
	uint32_t base = 64 * op->record.pieces.first_word, first = op->first_piece, end;

	if (op->status) {
		nvl_lv_op_finish(op, op->status);
		return;
	}
	while (first < limit && !nvl_lv_bit(op->record.words, first))
		first++;
	for (end = first; end < limit && nvl_lv_bit(op->record.words, end);)
		end++;
	op->first_piece = end;
	if (first == end)
		nvl_lv_op_commit(op);
	else
		nvl_lv_op_copy(op, map->layers[op->record.head.layer], (base + first) << map->page_shift,
			       (base + end) << map->page_shift, copy_next_run);
}

void nvl_lv_take_step(struct lv_op *op, enum lv_step step)
{
	if (step == LV_STEP_COPY) {
		op->first_piece = 0;
		copy_next_run(op);
	} else if (step == LV_STEP_MOVE) {
		/* The heir will write to the cluster, which other volumes may have begun to read before they
		 * got copies of its pieces. */
		op->ticket = nvl_lv_take_ticket(op->store);
		nvl_list_append(&op->store->ops_in_grace, &op->link);
	} else {
		nvl_lv_op_commit(op);
	}
}
