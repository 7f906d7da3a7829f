/* A Compare and Write that is longer than a sector, for a librbd that refuses those, as Debian 12's does.
 *
 * Such a pair is split into a read and a write. Both go through librbd, so snapshots, clones, the object map
 * and the journal treat them like any other I/O. The pair is atomic because it keeps the write token from
 * start to end, and because this disk's other writes to its blocks wait. One pair is split at a time.
 *
 * A legacy member writes without the token. While there is one, the pair goes directly to its object instead,
 * as one operation of the OSD's, which is also what that member does. */
#include "rbd/disk.h"

#include <stdio.h>
#include <stdlib.h>

#define TRIES_MAX 8U

bool nvl_rbd_is_long_pair(const struct nvl_rbd_disk *disk, const struct nvl_bdev_io *io)
{
	return io->flags & NVL_BDEV_IF_EQUAL && io->len > NVL_RBD_SECTOR &&
	       nvl_load(disk->compares_one_sector);
}

static bool overlaps_pair(const struct nvl_rbd_split_pair *pair, const struct nvl_bdev_io *io)
{
	return io->offset < pair->offset + pair->len && pair->offset < io->offset + io->len;
}

bool nvl_rbd_waits_for_split_pair(const struct nvl_rbd_disk *disk, const struct nvl_bdev_io *io)
{
	if (likely(!nvl_load(disk->split_pair.io)))
		return false;
	return nvl_rbd_is_long_pair(disk, io) || overlaps_pair(&disk->split_pair, io);
}

static void on_read(rbd_completion_t completion, void *arg)
{
	struct nvl_bdev_io *io = arg;
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(io->channel->bdev);
	ssize_t result = nvl_ceph.rbd_aio_get_return_value(completion);

	nvl_ceph.rbd_aio_release(completion);
	if (result >= 0 && (uint64_t)result < io->len)
		result = -ERANGE;
	if (result >= 0 && memcmp(disk->split_pair.buffer, io->expected, io->len) != 0)
		result = -EILSEQ;
	if (result < 0) {
		nvl_rbd_end_step(io, result);
		return;
	}
	/* Once the lock is released, the pair may end and the disk may close. */
	pthread_mutex_lock(&disk->lock);
	nvl_rbd_progress_of(io)->phase = NVL_PAIR_COMPARED;
	nvl_rbd_queue_review_locked(disk);
	pthread_mutex_unlock(&disk->lock);
}

static int begin_read(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	char *buffer = realloc(disk->split_pair.buffer, io->len);
	rbd_completion_t completion;

	if (!buffer)
		return -ENOMEM;
	disk->split_pair.buffer = buffer;

	int rc = nvl_ceph.rbd_aio_create_completion(io, on_read, &completion);

	if (rc)
		return rc;
	rc = nvl_ceph.rbd_aio_read(disk->session->image.handle, io->offset, io->len, buffer, completion);
	if (rc)
		nvl_ceph.rbd_aio_release(completion);
	return rc;
}

static bool has_earlier_writes(struct nvl_rbd_disk *disk)
{
	nvl_assert_locked(&disk->lock);
	nvl_list_for_each(io, &disk->writes, struct nvl_bdev_io, link)
		if (io != disk->split_pair.io && overlaps_pair(&disk->split_pair, io))
			return true;
	return false;
}

/* Moves the split pair to its next phase and returns it, or returns NULL if there is none that can go on. */
static struct nvl_bdev_io *take_next_phase(struct nvl_rbd_disk *disk)
{
	pthread_mutex_lock(&disk->lock);

	struct nvl_bdev_io *io = disk->split_pair.io;
	uint8_t *phase = io ? &nvl_rbd_progress_of(io)->phase : NULL;

	if (io && *phase == NVL_PAIR_COMPARED)
		*phase = NVL_PAIR_WRITING;
	else if (io && *phase == NVL_PAIR_DRAINING && !has_earlier_writes(disk))
		*phase = NVL_PAIR_READING;
	else
		io = NULL;
	pthread_mutex_unlock(&disk->lock);
	return io;
}

void nvl_rbd_advance_split_pair(struct nvl_rbd_disk *disk)
{
	struct nvl_bdev_io *io = take_next_phase(disk);
	int rc;

	if (!io)
		return;
	if (!disk->session || nvl_rbd_progress_of(io)->generation != disk->generation)
		rc = NVL_RBD_FENCED;
	else if (nvl_rbd_is_orphan(io))
		rc = -ECANCELED;
	else if (nvl_rbd_progress_of(io)->phase == NVL_PAIR_READING)
		rc = begin_read(disk, io);
	else
		rc = nvl_rbd_begin_in_librbd(&disk->session->image, io);
	if (rc)
		nvl_rbd_end_step(io, rc);
}

static void on_object_completion(rados_completion_t completion, void *io)
{
	int result = nvl_ceph.rados_aio_get_return_value(completion);

	nvl_ceph.rados_aio_release(completion);
	nvl_rbd_end_step(io, result);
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

/* The journal would miss a write that goes directly to the object. */
static bool may_bypass_librbd(const struct nvl_rbd_image *image)
{
	uint64_t features = 0;
	int rc = nvl_ceph.rbd_get_features(image->handle, &features);

	return !rc && !(features & RBD_FEATURE_JOURNALING);
}

int nvl_rbd_begin_long_pair(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	const struct nvl_rbd_image *image = &disk->session->image;
	struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);
	bool may_split = nvl_token_begin_split_pair(&disk->session->membership.token);

	if (may_split) {
		progress->phase = NVL_PAIR_DRAINING;
		disk->split_pair.offset = io->offset;
		disk->split_pair.len = io->len;
		pthread_mutex_lock(&disk->lock);
		nvl_store(disk->split_pair.io, io);
		pthread_mutex_unlock(&disk->lock);
		nvl_rbd_advance_split_pair(disk);
		return 0;
	}
	if (!may_bypass_librbd(image))
		return NVL_RBD_NOT_ATOMIC;
	if (progress->phase == NVL_PAIR_ON_OBJECT)
		return begin_on_object(image, io);
	progress->phase = NVL_PAIR_FIRST_SECTOR;
	return nvl_rbd_begin_in_librbd(image, io);
}

bool nvl_rbd_pair_needs_another_step(struct nvl_bdev_io *io, ssize_t result)
{
	struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);

	switch (progress->phase) {
	case NVL_PAIR_BY_LIBRBD:
		if (result != -EINVAL || io->len <= NVL_RBD_SECTOR)
			return false;
		nvl_store(nvl_rbd_disk_of(io->channel->bdev)->compares_one_sector, true);
		return true;
	case NVL_PAIR_FIRST_SECTOR:
		progress->phase = NVL_PAIR_ON_OBJECT;
		return result >= 0;
	case NVL_PAIR_ON_OBJECT:
		/* After ENOENT, a discard has removed the object since the previous phase. */
		progress->phase = NVL_PAIR_FIRST_SECTOR;
		progress->tries++;
		return result == -ENOENT && progress->tries < TRIES_MAX;
	default:
		return false;
	}
}
