/* Stores and volumes in an upgrade. A store is only held, and not closed. The new program opens it as after a
 * kill -9, which loses nothing, and goes on with its tidying. */
#include "lvol/control.h"

#include "bdev/handover.h"
#include "util/clock.h"

static struct nvl_lvs *store_of(struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct nvl_lvs, bdev);
}

/* The next program would not know that these clusters are still to be cleared. */
static int prepare_store(struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	return nvl_load(store_of(bdev)->map.pending_count) ? -EINPROGRESS : 0;
}

/* After a failure or a loss of writes only the map is right, so a checkpoint must bring it to the disk. */
static int pause_store(struct nvl_bdev *bdev, uint64_t deadline, struct nvl_error *err)
{
	struct nvl_lvs *store = store_of(bdev);
	uint64_t usual_timeout = store->timeout, now = nvl_clock_now();

	store->timeout = NVL_MAX(deadline, now + MSEC) - now;

	int rc = nvl_lv_hold(store, false, err);

	store->is_paused = !rc;
	if (!rc && !store->is_read_only && (nvl_load(store->has_ghost) || store->log.is_in_doubt)) {
		now = nvl_clock_now();
		store->timeout = NVL_MAX(deadline, now + MSEC) - now;
		rc = nvl_lv_commit(store, err);
	}
	store->timeout = usual_timeout;
	return rc;
}

static void resume_store(struct nvl_bdev *bdev)
{
	struct nvl_lvs *store = store_of(bdev);

	if (store->is_paused)
		nvl_lv_end(store, 0);
	store->is_paused = false;
}

const struct nvl_bdev_handover nvl_lv_store_handover = {
	.prepare = prepare_store,
	.pause = pause_store,
	.resume = resume_store,
};

struct nvl_bdev *nvl_lvs_bdev(struct nvl_lvs *store)
{
	return &store->bdev;
}

void nvl_lvs_save(const struct nvl_lvs *store, struct nvl_writer *writer)
{
	nvl_save_uint(writer, "refused_writes", store->refused_writes);
}

void nvl_lvs_restore(struct nvl_lvs *store, struct nvl_reader saved)
{
	nvl_store(store->refused_writes, nvl_saved_uint(saved, "refused_writes", INT64_MAX));
}

static struct lv_disk *disk_of(struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct lv_disk, base);
}

static void save_volume(struct nvl_bdev *bdev, struct nvl_writer *writer)
{
	if (disk_of(bdev)->losses_told != nvl_load(disk_of(bdev)->store->losses))
		nvl_save_bool(writer, "lost_writes", true);
}

static void restore_volume(struct nvl_bdev *bdev, struct nvl_reader saved)
{
	disk_of(bdev)->losses_told -= nvl_saved_bool(saved, "lost_writes");
}

const struct nvl_bdev_handover nvl_lv_volume_handover = { .save = save_volume, .restore = restore_volume };
