/* Turns an I/O into calls to Ceph, and their results into its status. */
#include "rbd/disk.h"

#include "util/log.h"

#include <stdio.h>

/* A long discard or zeroing is split into steps of this size. Otherwise Ceph would start on all of its
 * objects at once, and other I/O would wait behind them. */
#define STEP_MAX (UINT64_C(128) * MIB)
#define TRIES_MAX 8U
/* An OSD reports a failed comparison as this value minus the offset of the first mismatch. */
#define MISMATCH_BASE (-4095)

/* The phases of a Compare and Write. Debian 12's librbd refuses one that is longer than a sector, although an
 * OSD can do it. The second and third phases work around that. */
enum phase {
	/* The whole command is given to librbd. */
	BY_LIBRBD,
	/* librbd compares the first sector and rewrites it unchanged. That takes the image's lock and creates
	 * the object, with the data of a clone's parent and the copies that snapshots need. */
	FIRST_SECTOR,
	/* The whole command goes directly to the object, as one operation. */
	ON_OBJECT,
};

void nvl_rbd_complete(struct nvl_bdev_io *io, uint16_t status)
{
	io->status = status;
	nvl_bdev_complete_from_afar(io);
}

void nvl_rbd_queue(struct nvl_bdev_io *io)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(io->channel->bdev);
	struct nvl_list *link = &nvl_rbd_progress_of(io)->link;

	nvl_assert(!nvl_list_linked(link));

	bool is_queued = nvl_workers_submit(&disk->submitter, link);

	if (!is_queued)
		nvl_rbd_complete(io, NVL_SC_INTERNAL);
}

static const char *describe_error(int error)
{
	if (error == ERANGE)
		return "it has shrunk";
	if (error == EROFS)
		return "another client keeps its lock, or it is a mirror's copy; see 'rbd status'";
	return strerrordesc_np(error);
}

static uint16_t status_of(const struct nvl_bdev_io *io, ssize_t result)
{
	static const char *const verbs[] = { "read", "write", "discard", "zero" };
	const struct nvl_rbd_disk *disk = nvl_rbd_disk_of(io->channel->bdev);
	int error = (int)-result;

	if (io->flags & NVL_BDEV_IF_EQUAL && (error == EILSEQ || result <= MISMATCH_BASE))
		return NVL_SC_COMPARE_FAILURE | NVL_SC_DNR;
	nvl_warn_limited("bdev '%s': cannot %s image '%s/%s' at byte %" PRIu64 ": %s", disk->base.opts.name,
			 verbs[io->op], disk->spec.pool_name, disk->spec.rbd_name, io->offset,
			 describe_error(error));
	return nvl_bdev_status_of_errno(io->op, error);
}

/* Moves a Compare and Write to its next phase. Returns false if there is none, so that `result` is final. */
static bool advance_phase(struct nvl_bdev_io *io, ssize_t result)
{
	struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);

	switch (progress->phase) {
	case BY_LIBRBD:
		if (result != -EINVAL || io->len <= NVL_RBD_SECTOR)
			return false;
		progress->phase = FIRST_SECTOR;
		return true;
	case FIRST_SECTOR:
		if (result < 0)
			return false;
		progress->phase = ON_OBJECT;
		return true;
	default:
		if (result != -ENOENT)
			return false;
		/* A discard has removed the object since the previous phase. */
		progress->phase = FIRST_SECTOR;
		progress->tries++;
		return progress->tries < TRIES_MAX;
	}
}

static bool is_orphan(const struct nvl_bdev_io *io)
{
	return io->is_orphan && nvl_load(*io->is_orphan);
}

bool nvl_rbd_has_orphans(struct nvl_bdev *bdev)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(bdev);
	bool found = false;

	pthread_mutex_lock(&disk->lock);
	nvl_list_for_each(io, &disk->writes, struct nvl_bdev_io, link)
		found |= is_orphan(io) && nvl_rbd_progress_of(io)->generation == disk->generation;
	pthread_mutex_unlock(&disk->lock);
	return found;
}

/* Adds a write to the disk's list. Returns false instead if the write's host has disconnected, because that
 * host may have written newer data through another gateway. */
static bool track_write(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	pthread_mutex_lock(&disk->lock);

	bool is_wanted = !is_orphan(io);

	if (is_wanted)
		nvl_list_append(&disk->writes, &io->link);
	pthread_mutex_unlock(&disk->lock);
	return is_wanted;
}

/* This runs on one of Ceph's threads, or on the submitter if the step could not begin. */
static void end_step(struct nvl_bdev_io *io, ssize_t result)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(io->channel->bdev);
	struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);

	if (io->op != NVL_BDEV_READ) {
		pthread_mutex_lock(&disk->lock);
		nvl_assert(nvl_list_linked(&io->link));
		nvl_list_remove(&io->link);
		pthread_mutex_unlock(&disk->lock);
	}
	progress->was_fenced = result == NVL_RBD_FENCED;

	bool must_requeue = progress->was_fenced;

	if (!must_requeue && io->flags & NVL_BDEV_IF_EQUAL)
		must_requeue = advance_phase(io, result);
	if (must_requeue) {
		nvl_rbd_queue(io);
		return;
	}
	if (result >= 0 && io->op == NVL_BDEV_READ && (uint64_t)result < io->len)
		result = -ERANGE;
	progress->bytes_done += progress->step_bytes;
	if (result >= 0 && progress->bytes_done < io->len)
		nvl_rbd_queue(io);
	else
		nvl_rbd_complete(io, result < 0 ? status_of(io, result) : NVL_SC_SUCCESS);
}

static void on_librbd_completion(rbd_completion_t completion, void *io)
{
	ssize_t result = nvl_ceph.rbd_aio_get_return_value(completion);

	nvl_ceph.rbd_aio_release(completion);
	end_step(io, result);
}

static int call_librbd(rbd_image_t image, struct nvl_bdev_io *io, rbd_completion_t completion)
{
	struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);
	uint64_t at = io->offset + progress->bytes_done, len = progress->step_bytes;
	const char *expected = (const char *)io->expected;
	char *data = (char *)io->data;

	if (io->op == NVL_BDEV_READ)
		return nvl_ceph.rbd_aio_read(image, at, len, data, completion);
	if (io->op == NVL_BDEV_UNMAP)
		return nvl_ceph.rbd_aio_discard(image, at, len, completion);
	if (io->op == NVL_BDEV_ZERO)
		return nvl_ceph.rbd_aio_write_zeroes(image, at, len, completion, 0, 0);
	if (!(io->flags & NVL_BDEV_IF_EQUAL))
		return nvl_ceph.rbd_aio_write(image, at, len, data, completion);

	bool is_whole = progress->phase == BY_LIBRBD;

	return (int)nvl_ceph.rbd_aio_compare_and_write(image, at, is_whole ? len : NVL_RBD_SECTOR, expected,
						       is_whole ? data : expected, completion,
						       &progress->mismatch_at, 0);
}

static int begin_in_librbd(const struct nvl_rbd_image *image, struct nvl_bdev_io *io)
{
	rbd_completion_t completion;
	int rc = nvl_ceph.rbd_aio_create_completion(io, on_librbd_completion, &completion);

	if (rc)
		return rc;
	rc = call_librbd(image->handle, io, completion);
	if (rc)
		nvl_ceph.rbd_aio_release(completion);
	return rc;
}

static void on_object_completion(rados_completion_t completion, void *io)
{
	int result = nvl_ceph.rados_aio_get_return_value(completion);

	nvl_ceph.rados_aio_release(completion);
	end_step(io, result);
}

static int begin_on_object(const struct nvl_rbd_image *image, struct nvl_bdev_io *io)
{
	uint64_t unit = io->offset / image->stripe_unit, stripe = unit / image->stripe_count;
	uint64_t stripes_per_object = image->object_size / image->stripe_unit;
	uint64_t number = stripe / stripes_per_object * image->stripe_count + unit % image->stripe_count;
	uint64_t at = stripe % stripes_per_object * image->stripe_unit + io->offset % image->stripe_unit;
	char object[sizeof(image->object_prefix) + 20];
	rados_completion_t completion;
	int rc = nvl_ceph.rados_aio_create_completion2(io, on_object_completion, &completion);

	if (rc)
		return rc;

	rados_write_op_t operation = nvl_ceph.rados_create_write_op();

	snprintf(object, sizeof(object), "%s.%016" PRIx64, image->object_prefix, number);
	nvl_ceph.rados_write_op_assert_exists(operation);
	nvl_ceph.rados_write_op_cmpext(operation, (const char *)io->expected, io->len, at, NULL);
	nvl_ceph.rados_write_op_write(operation, (const char *)io->data, io->len, at);
	rc = nvl_ceph.rados_aio_write_op_operate(operation, image->data_pool, completion, object, NULL, 0);
	nvl_ceph.rados_release_write_op(operation);
	if (rc)
		nvl_ceph.rados_aio_release(completion);
	return rc;
}

/* A Compare and Write is atomic only within one stripe unit. It may fill only half of the unit, because
 * librbd asserts that the offset of a mismatch plus the length fits in one. It must not go directly to the
 * object if the image has a journal, because the journal would miss the write. */
static bool can_be_atomic(const struct nvl_rbd_image *image, struct nvl_bdev_io *io)
{
	bool crosses_unit = io->offset % image->stripe_unit + io->len > image->stripe_unit;
	uint64_t features = 0;

	if (crosses_unit || 2 * io->len > image->stripe_unit)
		return false;
	if (nvl_rbd_progress_of(io)->phase != ON_OBJECT)
		return true;

	int rc = nvl_ceph.rbd_get_features(image->handle, &features);

	return !rc && !(features & RBD_FEATURE_JOURNALING);
}

void nvl_rbd_begin_step(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	const struct nvl_rbd_image *image = &disk->session->image;
	struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);
	uint64_t at = io->offset + progress->bytes_done, left = io->len - progress->bytes_done;

	nvl_assert(nvl_rbd_on_submitter(disk));
	if (io->flags & NVL_BDEV_IF_EQUAL && !can_be_atomic(image, io)) {
		nvl_rbd_complete(io, NVL_SC_ATOMIC_UNIT | NVL_SC_DNR);
		return;
	}
	progress->generation = disk->generation;

	bool may_begin = io->op == NVL_BDEV_READ ? true : track_write(disk, io);

	if (!may_begin) {
		nvl_rbd_complete(io, NVL_SC_PATH_ERROR);
		return;
	}
	progress->step_bytes = io->op <= NVL_BDEV_WRITE ? left : NVL_MIN(left, STEP_MAX - at % STEP_MAX);

	int rc = progress->phase == ON_OBJECT ? begin_on_object(image, io) : begin_in_librbd(image, io);

	if (rc)
		end_step(io, rc);
}
