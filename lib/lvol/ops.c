/* What all ops share: their locks, their waiting, and copying into a cluster. */
#include "lvol/store.h"

#include <stdlib.h>

#define COPY_SIZE (256 * KIB)

struct lv_op *nvl_lv_op_new(struct nvl_lvs *store, uint32_t index)
{
	struct lv_op *op = malloc(sizeof(*op));

	if (!op)
		return NULL;
	*op = (struct lv_op){ .store = store, .index = index };
	nvl_list_init(&op->waiters);
	store->op_count++;
	return op;
}

void nvl_lv_op_free(struct lv_op *op)
{
	op->store->op_count--;
	nvl_lv_kick(op->store);
	free(op);
}

void nvl_lv_op_defer(struct lv_op *op, void (*resume)(struct lv_op *op))
{
	op->resume = resume;
	nvl_list_append(&op->store->ready_ops, &op->link);
	nvl_lv_kick(op->store);
}

void nvl_lv_resume_ops(struct nvl_lvs *store)
{
	struct nvl_list due;

	nvl_list_take_all(&due, &store->ready_ops);
	nvl_list_drain(op, &due, struct lv_op, link)
		op->resume(op);
	nvl_list_for_each(op, &store->ops_in_grace, struct lv_op, link) {
		if (!nvl_lv_grace_has_ended(store, op->ticket))
			break;
		nvl_list_remove(&op->link);
		nvl_lv_op_commit(op);
	}
}

static bool conflict(const struct lv_op *a, const struct lv_op *b)
{
	if (a->index != b->index)
		return false;
	if (!a->layer || !b->layer)
		return true;
	return a->layer == b->layer && a->first_piece < b->end_piece && b->first_piece < a->end_piece;
}

static void begin(struct lv_op *op)
{
	op->mishaps = nvl_load(op->store->mishaps);
	op->status = NVL_SC_SUCCESS;
	op->begin(op);
}

void nvl_lv_op_start(struct lv_op *op)
{
	struct nvl_list *bucket = &op->store->locks[op->index % LV_LOCK_BUCKETS];

	nvl_list_for_each(holder, bucket, struct lv_op, lock_link) {
		if (conflict(op, holder)) {
			nvl_list_append(&holder->waiters, &op->link);
			return;
		}
	}
	nvl_list_append(bucket, &op->lock_link);
	op->repeats = 0;
	begin(op);
}

void nvl_lv_op_finish(struct lv_op *op, uint16_t status)
{
	if (status == NVL_BDEV_WRITES_LOST && op->repeats++ < LV_REPEATS_MAX) {
		nvl_lv_op_defer(op, begin);
		return;
	}
	op->store->holes_promised -= op->counts_as_hole;
	op->counts_as_hole = false;
	nvl_list_remove(&op->lock_link);
	nvl_list_drain(waiter, &op->waiters, struct lv_op, link)
		nvl_lv_op_defer(waiter, nvl_lv_op_start);
	op->end(op, status == NVL_BDEV_WRITES_LOST ? NVL_SC_WRITE_FAULT : status);
}

void nvl_lv_op_commit(struct lv_op *op)
{
	nvl_list_append(&op->store->log.ops, &op->link);
	nvl_lv_kick(op->store);
}

static void end_copy(struct lv_op *op, uint16_t status)
{
	if (op->copying.buf)
		nvl_buf_put(&op->store->home->pool, op->copying.buf);
	op->status = status;
	nvl_lv_op_defer(op, op->copying.next);
}

static void copy_more(struct lv_op *op);

static void copy_written(struct nvl_bdev_io *io)
{
	struct lv_op *op = nvl_container_of(io, struct lv_op, io);

	nvl_lv_note_status(op->store, io->status);
	op->copying.at += (uint32_t)io->len;
	if (io->status || op->copying.at == op->copying.end)
		end_copy(op, io->status);
	else
		nvl_lv_op_defer(op, copy_more);
}

static void copy_read(struct lv_transfer *read)
{
	struct lv_op *op = nvl_container_of(read, struct lv_op, copying.read);

	if (read->status) {
		end_copy(op, read->status);
		return;
	}
	op->io.op = NVL_BDEV_WRITE;
	op->io.offset = nvl_lv_cluster_offset(&op->store->map, op->cluster) + op->copying.at;
	nvl_lv_submit_at_home(op->store, &op->io);
}

static void copy_more(struct lv_op *op)
{
	struct lv_copying *copying = &op->copying;
	struct nvl_lvs *store = op->store;

	op->io = (struct nvl_bdev_io){ .op = NVL_BDEV_READ,
				       .offset = nvl_lv_bytes(&store->map, op->index) + copying->at,
				       .len = NVL_MIN(copying->end - copying->at, COPY_SIZE),
				       .data = copying->buf->data,
				       .done = copy_written };
	nvl_lv_transfer(nvl_lv_channel(store, store->home), copying->from, &op->io, &copying->read);
}

void nvl_lv_op_copy(struct lv_op *op, const struct lv_layer *from, uint32_t start, uint32_t end,
		    void (*next)(struct lv_op *op))
{
	op->copying = (struct lv_copying){ .from = from,
					   .at = start,
					   .end = end,
					   .buf = nvl_buf_get(&op->store->home->pool,
							      NVL_MIN(end - start, COPY_SIZE)),
					   .read.done = copy_read,
					   .next = next };
	if (op->copying.buf)
		copy_more(op);
	else
		end_copy(op, NVL_SC_INTERNAL);
}
