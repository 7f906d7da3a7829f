/* The disk. No reactor calls Ceph: one thread for each disk begins its I/O, and Ceph's threads post the ends.
 * There is no cache, so a write is durable and seen by every gateway when it completes. */
#include "rbd/disk.h"

#include "reactor/pace.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"

/* After a failure to open it again, since hosts send their I/O again at once. */
#define REOPEN_PAUSE (1 * SEC)

/* Hosts hear of a resize through a session, so an idle disk does not wait for I/O to get a new one. */
static void note_fence(struct nvl_bdev *bdev)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(bdev);

	pthread_mutex_lock(&disk->lock);
	nvl_store(disk->is_fenced, true);
	if (!disk->is_closing && !disk->reopen_is_queued)
		disk->reopen_is_queued = nvl_workers_submit(&disk->submitter, &disk->reopen_job.link);
	pthread_mutex_unlock(&disk->lock);
}

static void reopen(struct nvl_rbd_disk *disk)
{
	const char *name = disk->base.opts.name;
	struct nvl_error err;

	if (disk->session) {
		nvl_warn("bdev '%s' has been fenced, as happens to a gateway that is silent for %u s; "
			 "opening it again",
			 name, (unsigned)(NVL_ROLL_GRACE / SEC));
		nvl_rbd_session_close(disk->session, SEC);
		disk->session = NULL;
	}
	nvl_store(disk->is_fenced, false);
	if (nvl_rbd_session_open(&disk->place, &disk->session, &err)) {
		nvl_log_limited(NVL_LOG_ERROR, "bdev '%s': %s. Its I/O fails meanwhile", name, err.message);
		nvl_clock_sleep(REOPEN_PAUSE);
		disk->reopen_failed_at = nvl_clock_now();
		return;
	}
	nvl_notice("bdev '%s' is open again", name);
	disk->generation++;
	disk->reopened_at = nvl_clock_now();
	nvl_rbd_session_attach(disk->session, &disk->base, note_fence);
}

/* While this gateway was off the roll, a host may have moved to another and written newer data. A write that
 * compares may also have been done already. */
static bool may_be_outdated(const struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	if (io->op == NVL_BDEV_READ)
		return false;
	if (nvl_rbd_session_refuses_writes(disk->session))
		return true;
	return io->started_at <= disk->reopened_at &&
	       (nvl_load(disk->base.orphans) || disk->reopened_at - io->started_at >= NVL_ROLL_GRACE ||
		(nvl_rbd_progress_of(io)->met_fence && io->flags & NVL_BDEV_IF_EQUAL));
}

static void begin(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	const struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);
	int rc = NVL_RBD_FENCED;

	if (disk->session && progress->met_fence && progress->generation == disk->generation) {
		nvl_store(disk->session->image.connection->is_fenced, true);
		nvl_store(disk->is_fenced, true);
	}
	/* A second round, if the roll call of the first is what finds the fence. */
	for (unsigned round = 0; round < 2 && rc == NVL_RBD_FENCED; round++) {
		if (disk->session ? nvl_load(disk->is_fenced) : io->started_at > disk->reopen_failed_at)
			reopen(disk);
		if (disk->session)
			rc = disk->place.read_only ? 0 : nvl_roll_await(&disk->session->roll, io->started_at);
	}
	if (rc || may_be_outdated(disk, io))
		nvl_rbd_end(io, NVL_SC_PATH_ERROR);
	else
		nvl_rbd_begin_step(disk, io);
}

static void run_job(struct nvl_list *job)
{
	struct nvl_bdev_io *io = nvl_container_of(job, struct nvl_bdev_io, link);
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(io->channel->bdev);

	if (io != &disk->reopen_job) {
		begin(disk, io);
		return;
	}
	pthread_mutex_lock(&disk->lock);
	disk->reopen_is_queued = false;

	bool is_due = disk->is_fenced && !disk->is_closing;

	pthread_mutex_unlock(&disk->lock);
	if (is_due)
		reopen(disk);
}

static void rbd_submit(struct nvl_bdev_io *io)
{
	*nvl_rbd_progress_of(io) = (struct nvl_rbd_progress){ 0 };
	if (io->op == NVL_BDEV_FLUSH || !io->len) {
		nvl_bdev_complete(io, NVL_SC_SUCCESS);
		return;
	}
	nvl_pace_expect_wait(&io->channel->reactor->pace);
	nvl_rbd_queue(io);
}

static int rbd_describe(struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(bdev);

	disk->opts = *(const struct nvl_rbd_opts *)bdev->opts.whole;
	bdev->opts.whole = &disk->opts;
	bdev->opts.shared = true;
	bdev->read_only = bdev->opts.readonly;
	return 0;
}

static int take_geometry(struct nvl_rbd_disk *disk, struct nvl_error *err)
{
	const struct nvl_rbd_image *image = &disk->session->image;
	const struct nvl_rbd_identity *identity = &image->place.identity;
	struct nvl_bdev *bdev = &disk->base;

	if (image->stripe_unit % bdev->block_size)
		return nvl_fail(err, EINVAL,
				"block_size %u does not divide the stripe unit of image '%s/%s', %" PRIu64
				", so a block could be half written; use a smaller one",
				bdev->block_size, disk->place.pool_name, disk->place.rbd_name,
				image->stripe_unit);
	if (image->size < bdev->block_size)
		return nvl_fail(err, EINVAL, "image '%s/%s' is smaller than one block; see 'rbd resize'",
				disk->place.pool_name, disk->place.rbd_name);
	bdev->blocks = image->size / bdev->block_size;
	bdev->writes_if_equal =
		bdev->block_size == NVL_RBD_SECTOR || !(image->features & RBD_FEATURE_JOURNALING);
	disk->place.identity = *identity;
	if (nvl_uuid_is_null(&bdev->uuid)) /* hosts store the result: this text is fixed */
		nvl_uuid_derive(&bdev->uuid, "nvlane rbd %s %" PRId64 " %s", identity->fsid,
				identity->pool_id, identity->image_id);
	return 0;
}

static void let_go(struct nvl_rbd_disk *disk)
{
	if (disk->session && !nvl_rbd_session_close(disk->session, NVL_RBD_PATIENCE))
		nvl_warn("bdev '%s': Ceph does not answer, so the image is being closed in the background; "
			 "nothing is lost",
			 disk->base.opts.name);
	nvl_rbd_cluster_close(disk->place.cluster);
}

static int rbd_open_disk(struct nvl_bdev *bdev, struct nvl_error *err)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(bdev);
	const struct nvl_rbd_opts *opts = &disk->opts;
	int rc = rbd_describe(bdev, err) ?: nvl_ceph_load(err);

	if (rc)
		return rc;
	disk->place.cluster =
		opts->cluster ? nvl_rbd_cluster_hold(opts->cluster) : nvl_rbd_cluster_new("", &opts->access);
	if (!disk->place.cluster)
		return nvl_fail_no_memory(err);
	NVL_TEXT_COPY(disk->place.pool_name, opts->pool_name);
	NVL_TEXT_COPY(disk->place.rbd_name, opts->rbd_name);
	disk->place.read_only = bdev->read_only;
	rc = nvl_rbd_session_open(&disk->place, &disk->session, err) ?: take_geometry(disk, err);
	if (rc) {
		let_go(disk);
		return rc;
	}
	pthread_mutex_init(&disk->lock, NULL);
	disk->reopen_job.channel = bdev->channel[0];
	nvl_workers_init(&disk->submitter, "nvl-rbd", 1, run_job);
	nvl_rbd_session_attach(disk->session, bdev, note_fence);
	return 0;
}

static int rbd_close_disk(struct nvl_bdev *bdev)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(bdev);

	pthread_mutex_lock(&disk->lock);
	disk->is_closing = true;
	pthread_mutex_unlock(&disk->lock);
	nvl_workers_stop(&disk->submitter);
	let_go(disk);
	return 0;
}

int nvl_rbd_grow(struct nvl_bdev *bdev, uint64_t bytes, struct nvl_error *err)
{
	return nvl_rbd_image_grow(&nvl_rbd_disk_of(bdev)->place, bytes, err);
}

const struct nvl_bdev_driver nvl_rbd_driver = {
	.name = "rbd",
	.product = "Ceph Rbd Disk",
	.params = nvl_rbd_params,
	.size = sizeof(struct nvl_rbd_disk),
	.channel_size = sizeof(struct nvl_bdev_channel),
	.open = rbd_open_disk,
	.describe = rbd_describe,
	.close = rbd_close_disk,
	.submit = rbd_submit,
};
