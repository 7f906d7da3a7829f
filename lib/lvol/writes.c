/* The ops that write, zero and discard for a host. */
#include "lvol/store.h"

#include "util/log.h"

/* The warning comes when a tenth is left, and again only after a fifth was. */
static void warn_if_low(struct nvl_lvs *store)
{
	const struct lv_map *map = &store->map;
	uint64_t free_count = nvl_lv_free_count(map);

	if (5 * (free_count + 1) >= map->cluster_count)
		store->has_warned = false;
	if (10 * free_count > map->cluster_count || store->has_warned)
		return;
	store->has_warned = true;
	nvl_log_limited(NVL_LOG_WARNING,
			"lvstore '%s' is nearly full: %" PRIu64
			" of its %u clusters are free; delete volumes or snapshots, or grow the store",
			map->record.name, free_count, map->cluster_count);
}

static void promise_hole(struct lv_op *op)
{
	op->store->holes_promised += !op->counts_as_hole;
	op->counts_as_hole = true;
}

/* This may be the last but one of the dependants that needed a hidden layer's entry. */
static void note_new_entry(const struct lv_op *op)
{
	if (op->layer->backing && op->layer->backing->record.flags & LV_HIDDEN)
		nvl_lv_tidy_later(op->store);
}

static void lack_space(struct lv_op *op)
{
	struct nvl_lvs *store = op->store;

	if (store->map.pending_count && !store->is_broken) {
		op->resume = op->begin;
		nvl_list_append(&store->ops_without_space, &op->link);
		nvl_lv_kick(store);
		return;
	}
	nvl_count(store->refused_writes, 1);
	nvl_warn_limited("lvstore '%s' is full, so a write to volume '%s' fails with Capacity Exceeded",
			 store->map.record.name, op->layer->record.name);
	nvl_lv_op_finish(op, NVL_SC_CAPACITY_EXCEEDED | NVL_SC_DNR);
}

/* Returns the layer's entry, with a cluster; or NULL if the op waits or has ended. A new entry has no pieces
 * and so changes no byte. That is why it can enter the map before its record is written. */
static struct lv_entry *provide_entry(struct lv_op *op)
{
	struct nvl_lvs *store = op->store;
	struct lv_entry *entry = nvl_lv_own(op->layer, op->index);

	if (entry && entry->cluster != LV_NONE)
		return entry;

	uint32_t cluster = nvl_lv_find_free(&store->map, 0);

	if (cluster == LV_NONE) {
		lack_space(op);
		return NULL;
	}
	if (entry)
		promise_hole(op);
	entry = nvl_lv_assign(&store->map, op->layer, op->index, cluster, entry ? LV_OPAQUE : 0);
	if (!entry) {
		nvl_lv_op_finish(op, NVL_SC_INTERNAL);
		return NULL;
	}
	op->has_allocated = true;
	warn_if_low(store);
	note_new_entry(op);
	return entry;
}

static void start_record(struct lv_op *op, uint32_t flags)
{
	op->record.pieces = (struct lv_pieces_record){
		.head = LV_HEAD(LV_PIECES, op->record.pieces, op->layer->record.head.layer),
		.index = op->index,
		.cluster = op->cluster,
		.first_word = op->first_piece / 64,
		.flags = flags,
	};
}

/* Returns whether the entry lacks any of them. */
static bool record_pieces(struct lv_op *op)
{
	const struct lv_entry *entry = nvl_lv_own(op->layer, op->index);
	uint32_t first_word = op->record.pieces.first_word;
	uint64_t lacking = 0;

	for (uint32_t word = first_word; 64 * word < op->end_piece; word++) {
		uint64_t bits = UINT64_MAX;

		if (word == first_word)
			bits <<= op->first_piece % 64;
		if (op->end_piece < 64 * (word + 1))
			bits &= (UINT64_C(1) << op->end_piece % 64) - 1;
		lacking |= bits & ~nvl_lv_word(&op->store->map, entry, word);
		op->record.words[word - first_word] = bits;
		op->record.head.length += sizeof(uint64_t);
	}
	return lacking;
}

static void end_write(struct lv_op *op)
{
	start_record(op, 0);

	bool adds_pieces = !op->status && record_pieces(op);

	if (adds_pieces || op->has_allocated || (!op->status && nvl_load(op->store->has_ghost)))
		nvl_lv_op_commit(op);
	else
		nvl_lv_op_finish(op, op->status);
}

static void data_written(struct nvl_bdev_io *io)
{
	struct lv_op *op = nvl_container_of(io, struct lv_op, io);

	nvl_lv_note_status(op->store, io->status);
	op->status = io->status;
	end_write(op);
}

static void write_aligned(struct lv_op *op, uint8_t *data, void (*done)(struct nvl_bdev_io *io))
{
	const struct nvl_bdev_io *request = op->request;

	op->io = (struct nvl_bdev_io){ .op = request->op,
				       .flags = request->flags & NVL_BDEV_DEALLOCATE,
				       .offset = nvl_lv_cluster_offset(&op->store->map, op->cluster) +
						 op->start,
				       .len = op->len,
				       .data = data,
				       .origin = request->origin,
				       .done = done };
	nvl_lv_submit_at_home(op->store, &op->io);
}

static void copy_of_data_written(struct nvl_bdev_io *io)
{
	struct lv_op *op = nvl_container_of(io, struct lv_op, io);

	nvl_buf_put(&op->store->home->pool, op->copying.buf);
	data_written(io);
}

static void write_data(struct lv_op *op)
{
	const struct nvl_bdev_io *request = op->request;
	uint64_t offset = nvl_lv_bytes(&op->store->map, op->index) + op->start;
	uint8_t *data = request->op == NVL_BDEV_WRITE ? request->data + (offset - request->offset) : NULL;

	if (op->status) {
		end_write(op);
	} else if (!data || !((uintptr_t)data & (op->store->base->alignment - 1))) {
		write_aligned(op, data, data_written);
	} else if ((op->copying.buf =
			    op->len <= NVL_BUF_MAX ? nvl_buf_get(&op->store->home->pool, op->len) : NULL)) {
		write_aligned(op, memcpy(op->copying.buf->data, data, op->len), copy_of_data_written);
	} else {
		op->status = NVL_SC_INTERNAL;
		end_write(op);
	}
}

/* A new piece that the write covers only in part gets the rest of its bytes from below. */
static void pad(struct lv_op *op, uint32_t start, uint32_t end, void (*next)(struct lv_op *op))
{
	const struct lv_entry *entry = nvl_lv_own(op->layer, op->index);

	if (op->status || start == end || nvl_lv_has_piece(entry, start >> op->store->map.page_shift))
		next(op);
	else
		nvl_lv_op_copy(op, op->layer, start, end, next);
}

static void pad_end(struct lv_op *op)
{
	pad(op, op->start + op->len, op->end_piece << op->store->map.page_shift, write_data);
}

static bool is_zero_already(const struct lv_op *op)
{
	const struct lv_map *map = &op->store->map;
	struct lv_run run = nvl_lv_locate(map, op->layer, nvl_lv_bytes(map, op->index) + op->start, op->len);

	return run.kind == LV_RUN_ZEROS && run.len == op->len;
}

void nvl_lv_write(struct lv_op *op)
{
	if (op->request->op == NVL_BDEV_ZERO && !op->has_allocated && is_zero_already(op)) {
		nvl_lv_op_finish(op, NVL_SC_SUCCESS);
		return;
	}

	const struct lv_entry *entry = provide_entry(op);

	if (!entry)
		return;
	op->cluster = entry->cluster;
	pad(op, op->first_piece << op->store->map.page_shift, op->start, pad_end);
}

static void commit_opaque(struct lv_op *op, uint32_t cluster)
{
	op->record.assign = (struct lv_assign_record){ LV_HEAD(LV_ASSIGN, op->record.assign,
							       op->layer->record.head.layer),
						       op->index, cluster, 1, LV_OPAQUE };
	nvl_lv_op_commit(op);
}

static void commit_drop(struct lv_op *op)
{
	op->record.drop =
		(struct lv_drop_record){ LV_HEAD(LV_DROP, op->record.drop, op->layer->record.head.layer),
					 op->index, 1 };
	nvl_lv_op_commit(op);
}

/* For zeroing when there can be no more holes. */
static void hide_with_cluster(struct lv_op *op)
{
	const struct lv_entry *entry = provide_entry(op);

	if (!entry)
		return;
	op->cluster = entry->cluster;
	start_record(op, LV_OPAQUE);
	nvl_lv_op_commit(op);
}

static void discard_cluster(struct lv_op *op, const struct lv_entry *entry, bool hides_data, bool may_be_hole)
{
	const struct nvl_bdev_io *request = op->request;
	bool must_keep = op->layer->record.flags & LV_THICK ||
			 (request->op == NVL_BDEV_ZERO && !(request->flags & NVL_BDEV_DEALLOCATE));

	if (!must_keep && !hides_data) {
		commit_drop(op);
	} else if (!must_keep && may_be_hole) {
		promise_hole(op);
		commit_opaque(op, LV_NONE);
	} else if (entry->piece_count || (hides_data && !entry->is_opaque) || op->has_allocated) {
		commit_opaque(op, entry->cluster);
	} else {
		nvl_lv_op_finish(op, NVL_SC_SUCCESS);
	}
}

void nvl_lv_discard(struct lv_op *op)
{
	const struct nvl_lvs *store = op->store;
	const struct lv_entry *entry = nvl_lv_own(op->layer, op->index);
	bool hides_data = nvl_lv_inherited(op->layer, op->index) || nvl_lv_origin(op->layer, op->index);
	bool may_be_hole = store->map.hole_count + store->holes_promised < nvl_lv_holes_max(&store->map);

	if (entry && entry->cluster != LV_NONE) {
		discard_cluster(op, entry, hides_data, may_be_hole);
	} else if (entry || is_zero_already(op) || (!may_be_hole && op->request->op == NVL_BDEV_UNMAP)) {
		nvl_lv_op_finish(op, NVL_SC_SUCCESS);
	} else if (may_be_hole) {
		note_new_entry(op);
		promise_hole(op);
		commit_opaque(op, LV_NONE);
	} else {
		hide_with_cluster(op);
	}
}
