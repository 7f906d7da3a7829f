/* Shallow copies: the clusters in which a snapshot differs from its parent go to the same offsets of another
 * disk. The store's home reactor copies them, one buffer at a time. */
#include "lvol/control.h"

#include "env/memory.h"
#include "util/clock.h"

#include <stdio.h>
#include <stdlib.h>

#define BUFFER_SIZE ((size_t)512 * KIB)

struct nvl_lvol_copy {
	struct nvl_lvs *store;
	struct nvl_lvol *source;
	const struct lv_layer *layer;
	struct nvl_bdev *to;
	struct nvl_bdev_user user;
	char user_name[2 * NVL_LVOL_NAME_SIZE];
	void (*on_end)(void *arg);
	void *arg;

	uint64_t *wanted; /* a bit for each index */
	uint32_t size;
	uint64_t offset;
	uint8_t *buffer;
	struct lv_transfer read;
	struct nvl_bdev_io io;
	bool must_stop, must_pause, is_paused;
	struct nvl_lvol_copy_progress progress;
};

static void end(struct nvl_lvol_copy *copy, int error)
{
	copy->progress.error = error;
	nvl_store(copy->progress.has_ended, true);
	if (copy->on_end)
		copy->on_end(copy->arg);
}

static int error_of(uint16_t status)
{
	if ((status & NVL_SC_MASK) == NVL_SC_CAPACITY_EXCEEDED)
		return ENOSPC;
	return status ? EIO : 0;
}

static void submit(struct nvl_lvol_copy *copy)
{
	nvl_bdev_submit(copy->to->channel[copy->store->home->index], &copy->io);
}

static void flushed(struct nvl_bdev_io *io)
{
	end(nvl_container_of(io, struct nvl_lvol_copy, io), error_of(io->status));
}

static void take_step(struct nvl_msg *msg);

static void written(struct nvl_bdev_io *io)
{
	struct nvl_lvol_copy *copy = nvl_container_of(io, struct nvl_lvol_copy, io);

	if (io->status) {
		end(copy, error_of(io->status));
		return;
	}
	copy->offset += io->len;
	nvl_count(copy->progress.copied_clusters, copy->offset % copy->store->map.cluster_size == 0);
	nvl_post(copy->store->home, &io->msg, take_step);
}

static void has_read(struct lv_transfer *read)
{
	struct nvl_lvol_copy *copy = nvl_container_of(read, struct nvl_lvol_copy, read);

	if (read->status) {
		end(copy, EIO);
	} else if (copy->io.offset + copy->io.len > nvl_load(copy->to->blocks) * copy->to->block_size) {
		end(copy, ENOSPC);
	} else {
		copy->io.op = NVL_BDEV_WRITE;
		submit(copy);
	}
}

static void take_step(struct nvl_msg *msg)
{
	struct nvl_lvol_copy *copy = nvl_container_of(msg, struct nvl_lvol_copy, io.msg);
	const struct lv_map *map = &copy->store->map;
	uint32_t index = nvl_lv_index_of(map, copy->offset);

	while (index < copy->size && !nvl_lv_bit(copy->wanted, index))
		index = copy->wanted[index / 64] ? index + 1 : (index | 63) + 1;
	copy->offset = NVL_MAX(copy->offset, nvl_lv_bytes(map, index));
	if (nvl_load(copy->must_stop)) {
		end(copy, ECANCELED);
	} else if (nvl_load(copy->must_pause)) {
		nvl_store(copy->is_paused, true);
	} else if (index >= copy->size) {
		copy->io = (struct nvl_bdev_io){ .op = NVL_BDEV_FLUSH, .done = flushed };
		submit(copy);
	} else {
		copy->io = (struct nvl_bdev_io){ .op = NVL_BDEV_READ,
						 .offset = copy->offset,
						 .len = NVL_MIN(nvl_lv_bytes(map, index + 1) - copy->offset,
								BUFFER_SIZE),
						 .data = copy->buffer,
						 .is_orphan = &copy->must_stop,
						 .done = written };
		nvl_lv_transfer(nvl_lv_channel(copy->store, copy->store->home), copy->layer, &copy->io,
				&copy->read);
	}
}

/* Besides its own clusters, these are the ones that it has discarded, or has from a deleted snapshot. */
static int choose_clusters(struct nvl_lvol_copy *copy, struct nvl_error *err)
{
	int rc = nvl_lv_hold(copy->store, false, err);

	if (rc)
		return rc;

	const struct lv_layer *parent = nvl_lv_parent_of(copy->layer).layer;

	for (uint32_t index = 0; index < copy->size; index++) {
		if (nvl_lv_top(copy->layer, index) == (parent ? nvl_lv_top(parent, index) : NULL))
			continue;
		copy->wanted[index / 64] |= UINT64_C(1) << (index % 64);
		copy->progress.total_clusters++;
		copy->progress.copied_clusters += nvl_lv_bytes(&copy->store->map, index + 1) <= copy->offset;
	}
	return nvl_lv_end(copy->store, 0);
}

static void free_copy(struct nvl_lvol_copy *copy)
{
	if (copy->user.bdev)
		nvl_bdev_detach(&copy->user);
	if (copy->buffer)
		nvl_dma_free(copy->buffer, BUFFER_SIZE);
	free(copy->wanted);
	free(copy);
}

static int check(const struct nvl_lvol *source, const struct nvl_bdev *to, struct nvl_error *err)
{
	uint32_t block_size = source->info.store->bdev.block_size;

	if (!source->info.is_read_only)
		return nvl_fail(err, EPERM, "volume '%s' is writable; take a snapshot of it first",
				source->info.name);
	if (!to->reactors->count)
		return nvl_fail(err, ENODEV, "bdev '%s' is only a stand-in", to->opts.name);
	if (nvl_load(to->blocks) * to->block_size < source->info.size)
		return nvl_fail(err, EINVAL, "bdev '%s' is smaller than volume '%s'", to->opts.name,
				source->info.name);
	if (block_size % to->block_size)
		return nvl_fail(
			err, EINVAL,
			"the blocks of bdev '%s' have %u bytes, which does not divide the %u of volume '%s'",
			to->opts.name, to->block_size, block_size, source->info.name);
	if (to->read_only)
		return nvl_fail(err, EROFS, "bdev '%s' is read-only", to->opts.name);
	return nvl_lv_check_complete(source, err);
}

static int start(struct nvl_lvol *source, struct nvl_bdev *to, uint64_t offset, void (*on_end)(void *arg),
		 void *arg, struct nvl_lvol_copy **out, struct nvl_error *err)
{
	struct nvl_lvs *store = source->info.store;
	int rc = check(source, to, err);
	struct nvl_lvol_copy *copy = rc ? NULL : malloc(sizeof(*copy));

	if (!copy)
		return rc ?: nvl_fail_no_memory(err);
	*copy = (struct nvl_lvol_copy){ .store = store,
					.source = source,
					.layer = source->layer,
					.to = to,
					.user = { .type = NVL_USER_JOB, .name = copy->user_name },
					.on_end = on_end,
					.arg = arg,
					.offset = offset,
					.size = nvl_lv_index_of(&store->map, source->info.size),
					.buffer = nvl_dma_alloc(BUFFER_SIZE, store->home->node),
					.read.done = has_read };
	copy->wanted = calloc(copy->size / 64 + 1, sizeof(uint64_t));
	snprintf(copy->user_name, sizeof(copy->user_name), "the shallow copy of volume '%s'",
		 source->info.name);
	rc = copy->buffer && copy->wanted ? nvl_bdev_attach(to, &copy->user, err) : nvl_fail_no_memory(err);
	rc = rc ?: choose_clusters(copy, err);
	if (rc) {
		free_copy(copy);
		return rc;
	}
	source->copies++;
	*out = copy;
	nvl_post(store->home, &copy->io.msg, take_step);
	return 0;
}

int nvl_lvol_copy_start(struct nvl_lvol *source, struct nvl_bdev *to, void (*on_end)(void *arg), void *arg,
			struct nvl_lvol_copy **out, struct nvl_error *err)
{
	return start(source, to, 0, on_end, arg, out, err);
}

int nvl_lvol_copy_start_at(struct nvl_lvol *source, struct nvl_bdev *to, uint64_t offset,
			   struct nvl_lvol_copy **out, struct nvl_error *err)
{
	offset = NVL_MIN(offset, source->info.size);
	return start(source, to, offset - offset % source->info.store->map.page_size, NULL, NULL, out, err);
}

void nvl_lvol_copy_pause(struct nvl_lvol_copy *copy)
{
	nvl_store(copy->must_pause, true);
}

bool nvl_lvol_copy_is_still(const struct nvl_lvol_copy *copy)
{
	return nvl_load(copy->is_paused) || nvl_load(copy->progress.has_ended);
}

static void go_on(struct nvl_lvs *store, void *arg)
{
	struct nvl_lvol_copy *copy = arg;

	nvl_store(copy->must_pause, false);
	if (copy->is_paused)
		nvl_post(store->home, &copy->io.msg, take_step);
	nvl_store(copy->is_paused, false);
}

void nvl_lvol_copy_resume(struct nvl_lvol_copy *copy)
{
	nvl_lv_call(copy->store, go_on, copy);
}

void nvl_lvol_copy_save(const struct nvl_lvol_copy *copy, struct nvl_writer *writer)
{
	char uuid[NVL_UUID_TEXT_SIZE];

	nvl_save_text(writer, "source", nvl_uuid_format(&copy->source->info.uuid, uuid));
	nvl_save_text(writer, "destination", copy->to->opts.name);
	nvl_save_uint(writer, "offset", copy->offset);
}

struct nvl_lvol_copy_progress nvl_lvol_copy_progress(const struct nvl_lvol_copy *copy)
{
	struct nvl_lvol_copy_progress progress = { .total_clusters = copy->progress.total_clusters,
						   .has_ended = nvl_load(copy->progress.has_ended) };

	progress.copied_clusters = nvl_load(copy->progress.copied_clusters);
	progress.error = progress.has_ended ? copy->progress.error : 0;
	return progress;
}

int nvl_lvol_copy_free(struct nvl_lvol_copy *copy, struct nvl_error *err)
{
	nvl_store(copy->must_stop, true);
	if (!nvl_wait_until(nvl_load(copy->progress.has_ended), copy->store->timeout))
		return nvl_fail(err, EBUSY, "%s cannot be stopped yet: a disk has not returned its I/O",
				copy->user_name);
	nvl_reactors_sync(copy->store->bdev.reactors);
	copy->source->copies--;
	free_copy(copy);
	return 0;
}
