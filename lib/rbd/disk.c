/* The disk. No reactor calls Ceph: one thread for each disk begins its I/O, and Ceph's threads post the ends.
 * There is no cache, so a write is durable and seen by every gateway when it completes. */
#include "rbd/disk.h"

#include "reactor/pace.h"
#include "util/log.h"
#include "util/text.h"

#include <stdio.h>

#define CHECK_UP_INTERVAL (NVL_ROLL_HOLDS / 2)

/* Keeps the roll called while all of a host's I/O hangs: Ceph may be out of reach, or the lock's owner dead.
 */
static void check_up(struct nvl_timer *timer)
{
	struct nvl_bdev_channel *channel = nvl_container_of(timer, struct nvl_bdev_channel, timer);

	if (!channel->in_flight)
		return;
	nvl_rbd_check_up(nvl_rbd_disk_of(channel->bdev));
	nvl_after(channel->reactor, timer, CHECK_UP_INTERVAL);
}

static void rbd_submit(struct nvl_bdev_io *io)
{
	struct nvl_timer *timer = &io->channel->timer;

	*nvl_rbd_progress_of(io) = (struct nvl_rbd_progress){ 0 };
	if (io->op == NVL_BDEV_FLUSH || !io->len) {
		nvl_bdev_complete(io, NVL_SC_SUCCESS);
		return;
	}
	if (!nvl_timer_armed(timer)) {
		timer->fire = check_up;
		nvl_after(io->channel->reactor, timer, CHECK_UP_INTERVAL);
	}
	nvl_pace_expect_wait(&io->channel->reactor->pace);
	nvl_rbd_queue(io);
}

static void take_opts(struct nvl_bdev *bdev)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(bdev);

	disk->opts = *(const struct nvl_rbd_opts *)bdev->opts.whole;
	bdev->opts.whole = &disk->opts;
	bdev->opts.shared = true;
	bdev->read_only = bdev->opts.readonly;
}

static int check_identity(struct nvl_rbd_disk *disk, struct nvl_error *err)
{
	const struct nvl_rbd_identity *found = &disk->session->image.place.identity;
	char source[2 * NVL_RBD_NAME_SIZE], identity[NVL_BDEV_IDENTITY_SIZE];

	snprintf(source, sizeof(source), "%s/%s", disk->place.pool_name, disk->place.rbd_name);
	snprintf(identity, sizeof(identity), "image %s of pool %" PRId64 " in cluster %s", found->image_id,
		 found->pool_id, found->fsid);
	return nvl_bdev_check_identity(&disk->base.opts, source, identity, err);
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
		image->stripe_unit > bdev->block_size &&
		(bdev->block_size == NVL_RBD_SECTOR || !(image->features & RBD_FEATURE_JOURNALING));
	disk->place.identity = *identity;
	/* Hosts store the result: this text is fixed. Paths with different block sizes must not be joined. */
	if (nvl_uuid_is_null(&bdev->uuid))
		nvl_uuid_derive(&bdev->uuid, "nvlane rbd %s %" PRId64 " %s %u", identity->fsid,
				identity->pool_id, identity->image_id, bdev->block_size);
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
	int rc = nvl_ceph_load(err);

	if (rc)
		return rc;
	take_opts(bdev);
	disk->place.cluster =
		opts->cluster ? nvl_rbd_cluster_hold(opts->cluster) : nvl_rbd_cluster_new("", &opts->access);
	if (!disk->place.cluster)
		return nvl_fail_no_memory(err);
	NVL_TEXT_COPY(disk->place.pool_name, opts->pool_name);
	NVL_TEXT_COPY(disk->place.rbd_name, opts->rbd_name);
	disk->place.read_only = bdev->read_only;
	rc = nvl_rbd_session_open(&disk->place, &disk->session, err) ?: check_identity(disk, err) ?: take_geometry(disk, err);
	if (rc) {
		let_go(disk);
		return rc;
	}
	nvl_rbd_submitter_start(disk);
	return 0;
}

static int rbd_close_disk(struct nvl_bdev *bdev)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(bdev);

	nvl_rbd_submitter_stop(disk);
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
	.opens_slowly = true,
	.close = rbd_close_disk,
	.submit = rbd_submit,
};
