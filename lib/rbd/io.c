/* An I/O as calls to Ceph. */
#include "rbd/disk.h"

#include "util/log.h"

#include <stdio.h>

/* Ceph would begin all the objects of a long discard at once, with other I/O behind them. */
#define STEP_MAX (UINT64_C(128) * MIB)
#define TRIES_MAX 8U
/* An OSD reports a difference as this, less its offset. */
#define DIFFERENCE (-4095)

/* Debian 12's librbd compares and writes only one sector, although an OSD can do more. So if it refuses, it
 * is given the first sector to write as it is. That takes the lock, and makes the object exist, with its
 * parent's data and its copies for snapshots. The whole then goes straight to the object, as one operation.
 */
enum way { BY_LIBRBD, FIRST_SECTOR, ON_OBJECT };

void nvl_rbd_end(struct nvl_bdev_io *io, uint16_t status)
{
	io->status = status;
	nvl_bdev_complete_from_afar(io);
}

void nvl_rbd_queue(struct nvl_bdev_io *io)
{
	if (!nvl_workers_submit(&nvl_rbd_disk_of(io->channel->bdev)->submitter,
				&nvl_rbd_progress_of(io)->link))
		nvl_rbd_end(io, NVL_SC_INTERNAL);
}

static uint16_t status_of(const struct nvl_bdev_io *io, ssize_t result)
{
	static const char *const verbs[] = { "read", "write", "discard", "zero" };
	const struct nvl_rbd_disk *disk = nvl_rbd_disk_of(io->channel->bdev);
	int error = (int)-result;

	if (io->flags & NVL_BDEV_IF_EQUAL && (error == EILSEQ || result <= DIFFERENCE))
		return NVL_SC_COMPARE_FAILURE | NVL_SC_DNR;
	nvl_warn_limited("bdev '%s': cannot %s image '%s/%s' at byte %" PRIu64 ": %s", disk->base.opts.name,
			 verbs[io->op], disk->place.pool_name, disk->place.rbd_name, io->offset,
			 error == ERANGE ? "it has shrunk"
			 : error == EROFS
				 ? "another client keeps its lock, or it is a mirror's copy; see 'rbd status'"
				 : strerrordesc_np(error));
	return nvl_bdev_status_of_errno(io->op, error);
}

/* True if a write that compares goes on in another way. */
static bool change_way(struct nvl_bdev_io *io, ssize_t result)
{
	struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);
	bool was_refused = progress->way == BY_LIBRBD && result == -EINVAL && io->len > NVL_RBD_SECTOR;
	bool was_discarded = progress->way == ON_OBJECT && result == -ENOENT && ++progress->tries < TRIES_MAX;

	if (was_refused || was_discarded)
		progress->way = FIRST_SECTOR;
	else if (progress->way == FIRST_SECTOR && result >= 0)
		progress->way = ON_OBJECT;
	else
		return false;
	return true;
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

/* False if its host has gone, and so may have written newer data through another gateway. */
static bool enlist_write(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	pthread_mutex_lock(&disk->lock);

	bool is_wanted = !is_orphan(io);

	if (is_wanted)
		nvl_list_append(&disk->writes, &io->link);
	pthread_mutex_unlock(&disk->lock);
	return is_wanted;
}

/* On a thread of Ceph's. */
static void step_ended(struct nvl_bdev_io *io, ssize_t result)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(io->channel->bdev);
	struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);

	if (io->op != NVL_BDEV_READ) {
		pthread_mutex_lock(&disk->lock);
		nvl_list_remove(&io->link);
		pthread_mutex_unlock(&disk->lock);
	}
	progress->met_fence = result == NVL_RBD_FENCED;
	if (progress->met_fence || (io->flags & NVL_BDEV_IF_EQUAL && change_way(io, result))) {
		nvl_rbd_queue(io);
		return;
	}
	if (result >= 0 && io->op == NVL_BDEV_READ && (uint64_t)result < io->len)
		result = -ERANGE;
	progress->done += progress->step;
	if (result >= 0 && progress->done < io->len)
		nvl_rbd_queue(io);
	else
		nvl_rbd_end(io, result < 0 ? status_of(io, result) : NVL_SC_SUCCESS);
}

static void librbd_has_ended(rbd_completion_t completion, void *io)
{
	ssize_t result = nvl_ceph.rbd_aio_get_return_value(completion);

	nvl_ceph.rbd_aio_release(completion);
	step_ended(io, result);
}

static int call_librbd(rbd_image_t image, struct nvl_bdev_io *io, rbd_completion_t completion)
{
	struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);
	uint64_t at = io->offset + progress->done, len = progress->step;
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

	bool is_whole = progress->way == BY_LIBRBD;

	return (int)nvl_ceph.rbd_aio_compare_and_write(image, at, is_whole ? len : NVL_RBD_SECTOR, expected,
						       is_whole ? data : expected, completion,
						       &progress->mismatch_at, 0);
}

static int begin_in_librbd(const struct nvl_rbd_image *image, struct nvl_bdev_io *io)
{
	rbd_completion_t completion;
	int rc = nvl_ceph.rbd_aio_create_completion(io, librbd_has_ended, &completion);

	if (rc)
		return rc;
	rc = call_librbd(image->handle, io, completion);
	if (rc)
		nvl_ceph.rbd_aio_release(completion);
	return rc;
}

static void object_has_ended(rados_completion_t completion, void *io)
{
	int result = nvl_ceph.rados_aio_get_return_value(completion);

	nvl_ceph.rados_aio_release(completion);
	step_ended(io, result);
}

static int begin_on_object(const struct nvl_rbd_image *image, struct nvl_bdev_io *io)
{
	uint64_t unit = io->offset / image->stripe_unit, stripe = unit / image->stripe_count;
	uint64_t stripes_per_object = image->object_size / image->stripe_unit;
	uint64_t number = stripe / stripes_per_object * image->stripe_count + unit % image->stripe_count;
	uint64_t at = stripe % stripes_per_object * image->stripe_unit + io->offset % image->stripe_unit;
	char object[sizeof(image->object_prefix) + 20];
	rados_completion_t completion;
	int rc = nvl_ceph.rados_aio_create_completion2(io, object_has_ended, &completion);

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

/* librbd asserts that a difference and the length after it fit a stripe unit. A journal would miss a write
 * that goes straight to its object. */
static bool can_be_atomic(const struct nvl_rbd_image *image, struct nvl_bdev_io *io)
{
	uint64_t features = RBD_FEATURE_JOURNALING;

	if (io->offset % image->stripe_unit + io->len > image->stripe_unit ||
	    2 * io->len > image->stripe_unit)
		return false;
	return nvl_rbd_progress_of(io)->way != ON_OBJECT ||
	       (!nvl_ceph.rbd_get_features(image->handle, &features) && !(features & RBD_FEATURE_JOURNALING));
}

void nvl_rbd_begin_step(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	const struct nvl_rbd_image *image = &disk->session->image;
	struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);
	uint64_t at = io->offset + progress->done, left = io->len - progress->done;

	if (io->flags & NVL_BDEV_IF_EQUAL && !can_be_atomic(image, io)) {
		nvl_rbd_end(io, NVL_SC_ATOMIC_UNIT | NVL_SC_DNR);
		return;
	}
	progress->generation = disk->generation;
	if (io->op != NVL_BDEV_READ && !enlist_write(disk, io)) {
		nvl_rbd_end(io, NVL_SC_PATH_ERROR);
		return;
	}
	progress->step = io->op <= NVL_BDEV_WRITE ? left : NVL_MIN(left, STEP_MAX - at % STEP_MAX);

	int rc = progress->way == ON_OBJECT ? begin_on_object(image, io) : begin_in_librbd(image, io);

	if (rc)
		step_ended(io, rc);
}
