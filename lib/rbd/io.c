/* Turns an I/O into calls to Ceph, and their results into its status. */
#include "rbd/disk.h"

#include "util/log.h"

/* A long discard or zeroing is split into steps of this size. Otherwise Ceph would start on all of its
 * objects at once, and other I/O would wait behind them. */
#define STEP_MAX (UINT64_C(128) * MIB)
/* An OSD reports a failed comparison as this value minus the offset of the first mismatch. */
#define MISMATCH_BASE (-4095)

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

	if (result == -ECANCELED)
		return NVL_SC_PATH_ERROR;
	if (result == NVL_RBD_NOT_ATOMIC)
		return NVL_SC_ATOMIC_UNIT | NVL_SC_DNR;
	if (io->flags & NVL_BDEV_IF_EQUAL && (error == EILSEQ || result <= MISMATCH_BASE))
		return NVL_SC_COMPARE_FAILURE | NVL_SC_DNR;
	nvl_warn_limited("bdev '%s': cannot %s image '%s/%s' at byte %" PRIu64 ": %s", disk->base.opts.name,
			 verbs[io->op], disk->spec.pool_name, disk->spec.rbd_name, io->offset,
			 describe_error(error));
	return nvl_bdev_status_of_errno(io->op, error);
}

void nvl_rbd_end_step(struct nvl_bdev_io *io, ssize_t result)
{
	struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);

	if (io->op != NVL_BDEV_READ)
		nvl_rbd_end_write(nvl_rbd_disk_of(io->channel->bdev), io);
	progress->was_fenced = result == NVL_RBD_FENCED;

	bool must_requeue = progress->was_fenced;

	if (!must_requeue && io->flags & NVL_BDEV_IF_EQUAL)
		must_requeue = nvl_rbd_pair_needs_another_step(io, result);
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
	nvl_rbd_end_step(io, result);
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
	if (!(io->flags & NVL_BDEV_IF_EQUAL) || progress->phase == NVL_PAIR_WRITING)
		return nvl_ceph.rbd_aio_write(image, at, len, data, completion);

	bool is_whole = progress->phase == NVL_PAIR_BY_LIBRBD;

	return (int)nvl_ceph.rbd_aio_compare_and_write(image, at, is_whole ? len : NVL_RBD_SECTOR, expected,
						       is_whole ? data : expected, completion,
						       &progress->mismatch_at, 0);
}

int nvl_rbd_begin_in_librbd(const struct nvl_rbd_image *image, struct nvl_bdev_io *io)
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

/* A Compare and Write is atomic only within one stripe unit. It may fill only half of the unit, because
 * librbd asserts that the offset of a mismatch plus the length fits in one. */
static bool can_be_atomic(const struct nvl_rbd_image *image, const struct nvl_bdev_io *io)
{
	bool crosses_unit = io->offset % image->stripe_unit + io->len > image->stripe_unit;

	return !crosses_unit && 2 * io->len <= image->stripe_unit;
}

void nvl_rbd_begin_step(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	const struct nvl_rbd_image *image = &disk->session->image;
	struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);
	uint64_t at = io->offset + progress->bytes_done, left = io->len - progress->bytes_done;
	int rc;

	nvl_assert(nvl_rbd_on_submitter(disk));
	progress->step_bytes = io->op <= NVL_BDEV_WRITE ? left : NVL_MIN(left, STEP_MAX - at % STEP_MAX);
	/* A write that becomes an orphan after this check is reported to the other members. */
	if (io->op != NVL_BDEV_READ && nvl_rbd_is_orphan(io))
		rc = -ECANCELED;
	else if (io->flags & NVL_BDEV_IF_EQUAL && !can_be_atomic(image, io))
		rc = NVL_RBD_NOT_ATOMIC;
	else if (nvl_rbd_is_long_pair(disk, io))
		rc = nvl_rbd_begin_long_pair(disk, io);
	else
		rc = nvl_rbd_begin_in_librbd(image, io);
	if (rc)
		nvl_rbd_end_step(io, rc);
}
