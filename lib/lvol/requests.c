/* The I/Os of volumes that need the home reactor: flushes, discards, zeroing, and writes that may change the
 * map.
 *
 * A request runs in rounds, each of which starts an op for each cluster and waits for them all. A store is
 * held only between rounds. A write has one round, so a snapshot has all of it or none. */
#include "lvol/store.h"

#define ROUND_CLUSTERS 256U
#define CLUSTERS_PER_TURN 512U
/* No round starts while there are this many ops. */
#define OPS_MAX 4096U

/* It lives in the I/O, whose own `link` it shares. */
struct request {
	struct nvl_list link;
	uint64_t begun;	  /* bytes */
	uint64_t mishaps; /* the store's count when it arrived */
	unsigned pending, repeats;
};

_Static_assert(sizeof(struct request) <= sizeof(((struct nvl_bdev_io *)NULL)->scratch), "it lives there");

static struct request *request_of(struct nvl_bdev_io *io)
{
	return (struct request *)io->scratch;
}

static void complete(struct nvl_bdev_io *io, uint16_t status)
{
	io->status = status;
	nvl_bdev_complete_from_afar(io);
}

/* The disk fails one flush after it has lost writes, and each volume must fail one. */
static uint16_t tell_of_losses(const struct nvl_lvs *store, struct lv_disk *disk, uint16_t status)
{
	uint64_t losses = nvl_load(store->losses), told = disk->losses_told;

	disk->losses_told = losses;
	return told == losses ? status : NVL_BDEV_WRITES_LOST;
}

void nvl_lv_end_flush(struct nvl_lvs *store, struct nvl_bdev_io *io, uint16_t status)
{
	struct request *request = request_of(io);
	uint64_t mishaps = nvl_load(store->mishaps);
	bool has_other_failure = status && status != NVL_BDEV_WRITES_LOST;

	if (io->op == NVL_BDEV_FLUSH && !has_other_failure) {
		complete(io, tell_of_losses(store, nvl_lv_disk_of(io), status));
	} else if (has_other_failure || (!status && request->mishaps == mishaps)) {
		complete(io, status);
	} else if (request->repeats < LV_REPEATS_MAX) {
		/* The data of this write with FUA may have been lost. */
		*request = (struct request){ .mishaps = mishaps, .repeats = request->repeats + 1 };
		nvl_list_append(&store->requests, &io->link);
	} else {
		complete(io, NVL_SC_WRITE_FAULT);
	}
}

void nvl_lv_fail_requests(struct nvl_lvs *store, uint16_t status)
{
	nvl_list_drain(io, &store->requests, struct nvl_bdev_io, link)
		complete(io, status);
}

static void end_part_of_round(struct nvl_lvs *store, struct nvl_bdev_io *io, uint16_t status)
{
	struct request *request = request_of(io);

	io->status = io->status ?: status;
	if (--request->pending)
		return;
	if (!io->status && request->begun < io->len)
		nvl_list_append(&store->requests, &io->link);
	else if (!io->status && io->flags & NVL_BDEV_FUA && store->base->has_cache)
		nvl_list_append(&store->log.flushes, &io->link);
	else
		complete(io, io->status);
}

static void end_op(struct lv_op *op, uint16_t status)
{
	end_part_of_round(op->store, op->request, status);
	nvl_lv_op_free(op);
}

/* Starts an op for the request's next bytes. It covers a cluster, or lies within one window of pieces. */
static void start_op(struct nvl_lvs *store, struct lv_layer *layer, struct nvl_bdev_io *io)
{
	const struct lv_map *map = &store->map;
	struct request *request = request_of(io);
	uint64_t offset = io->offset + request->begun;
	uint32_t index = nvl_lv_index_of(map, offset), start = (uint32_t)(offset - nvl_lv_bytes(map, index));
	uint32_t len = (uint32_t)NVL_MIN(io->len - request->begun, map->cluster_size - start);
	uint32_t window = LV_WINDOW_PIECES * map->page_size;
	bool discards = io->op != NVL_BDEV_WRITE && len == map->cluster_size;

	if (!discards && io->op != NVL_BDEV_UNMAP)
		len = NVL_MIN(len, window - start % window);
	request->begun += len;
	if (!discards && io->op == NVL_BDEV_UNMAP)
		return;

	struct lv_op *op = nvl_lv_op_new(store, index);

	if (!op) {
		io->status = NVL_SC_INTERNAL;
		return;
	}
	op->layer = layer;
	op->first_piece = start >> map->page_shift;
	op->end_piece = (start + len + map->page_size - 1) >> map->page_shift;
	op->request = io;
	op->start = start;
	op->len = len;
	op->begin = discards ? nvl_lv_discard : nvl_lv_write;
	op->end = end_op;
	request->pending++;
	nvl_lv_op_start(op);
}

/* The volume may have changed since its user checked the I/O. */
static uint16_t check(const struct nvl_lvs *store, const struct lv_layer *layer, const struct nvl_bdev_io *io)
{
	if (layer->record.flags & LV_READ_ONLY || store->is_read_only)
		return NVL_SC_WRITE_PROTECTED | NVL_SC_DNR;
	if (io->offset + io->len > nvl_lv_bytes(&store->map, layer->record.size))
		return NVL_SC_LBA_OUT_OF_RANGE | NVL_SC_DNR;
	return NVL_SC_SUCCESS;
}

/* Returns how many clusters it has looked at. */
static unsigned start_round(struct nvl_lvs *store, struct nvl_bdev_io *io)
{
	struct lv_layer *layer = nvl_lv_disk_of(io)->volume->layer;
	struct request *request = request_of(io);
	unsigned count = 1;

	io->status = check(store, layer, io);
	request->pending = 1;
	for (;
	     !io->status && request->begun < io->len && (count <= ROUND_CLUSTERS || io->op == NVL_BDEV_WRITE);
	     count++)
		start_op(store, layer, io);
	end_part_of_round(store, io, NVL_SC_SUCCESS);
	return count;
}

void nvl_lv_admit(struct nvl_lvs *store)
{
	bool must_wait = nvl_load(store->has_ghost) && !store->is_read_only;
	unsigned count = 0;

	while (!nvl_list_empty(&store->requests) && !must_wait && store->op_count < OPS_MAX) {
		if (count >= CLUSTERS_PER_TURN) {
			nvl_lv_kick(store);
			return;
		}
		count += start_round(
			store, nvl_container_of(nvl_list_pop(&store->requests), struct nvl_bdev_io, link));
	}
}

static void arrive(struct nvl_msg *msg)
{
	struct nvl_bdev_io *io = nvl_container_of(msg, struct nvl_bdev_io, msg);
	struct nvl_lvs *store = nvl_lv_disk_of(io)->store;

	*request_of(io) = (struct request){ .mishaps = nvl_load(store->mishaps) };
	nvl_list_append(io->op == NVL_BDEV_FLUSH ? &store->log.flushes : &store->requests, &io->link);
	nvl_lv_kick(store);
}

void nvl_lv_send_home(struct nvl_bdev_io *io)
{
	nvl_post(nvl_lv_disk_of(io)->store->home, &io->msg, arrive);
}
