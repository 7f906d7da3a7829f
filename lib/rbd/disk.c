/* The back end for Ceph images. No reactor calls Ceph: the disk's submitter thread begins each I/O, and one
 * of Ceph's threads posts its completion to the reactor. There is no cache, so a completed write is durable,
 * and every gateway reads it. */
#include "rbd/disk.h"

#include "bdev/handover.h"
#include "reactor/pace.h"
#include "util/log.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>

/* librbd's caches and its zeroing may split a larger write. */
#define ATOMIC_WRITE_MAX (4 * KIB)
/* The default of rbd_discard_granularity_bytes. librbd passes over smaller discards. */
#define DISCARD_GRANULARITY (64 * KIB)

#define HEALTH_CHECK_INTERVAL (NVL_MEMBERSHIP_LEASE / 2)
#define IDLE_CHECK_INTERVAL (5 * SEC)

static void arm_idle_timer(struct nvl_reactor *reactor, void *disk);

/* Hosts must also learn that an idle disk has lost Ceph, or they would choose a path that does not work. */
static void on_idle_timer(struct nvl_timer *timer)
{
	struct nvl_rbd_disk *disk = nvl_container_of(timer, struct nvl_rbd_disk, idle_timer);

	nvl_rbd_queue_idle_check(disk);
	arm_idle_timer(disk->base.channel[0]->reactor, disk);
}

/* The timers of all disks fire together, so that the first reactor wakes only once for them. */
static void arm_idle_timer(struct nvl_reactor *reactor, void *disk)
{
	struct nvl_timer *timer = &((struct nvl_rbd_disk *)disk)->idle_timer;

	if (reactor->index)
		return;
	timer->fire = on_idle_timer;
	nvl_after(reactor, timer, IDLE_CHECK_INTERVAL - reactor->now % IDLE_CHECK_INTERVAL);
}

static void cancel_idle_timer(struct nvl_reactor *reactor, void *disk)
{
	if (!reactor->index)
		nvl_timer_cancel(&reactor->timers, &((struct nvl_rbd_disk *)disk)->idle_timer);
}

/* If all of a host's I/O hangs in Ceph, no new I/O arrives to start a membership check. This timer starts
 * one, which finds out whether Ceph is unreachable, or whether the holder of the image's lock is dead. It
 * also ends the waits of writes whose hosts have gone or do not answer. */
static void on_health_timer(struct nvl_timer *timer)
{
	struct nvl_bdev_channel *channel = nvl_container_of(timer, struct nvl_bdev_channel, timer);

	if (!channel->in_flight)
		return;
	nvl_rbd_queue_health_check(nvl_rbd_disk_of(channel->bdev));
	nvl_after(channel->reactor, timer, HEALTH_CHECK_INTERVAL);
}

static void rbd_submit(struct nvl_bdev_io *io)
{
	struct nvl_timer *timer = &io->channel->timer;

	nvl_assert_on_reactor(io->channel->reactor);
	*nvl_rbd_progress_of(io) = (struct nvl_rbd_progress){ 0 };
	if (io->op == NVL_BDEV_FLUSH || !io->len) {
		nvl_bdev_complete(io, NVL_SC_SUCCESS);
		return;
	}
	if (!nvl_timer_armed(timer)) {
		timer->fire = on_health_timer;
		nvl_after(io->channel->reactor, timer, HEALTH_CHECK_INTERVAL);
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
	const struct nvl_rbd_identity *found = &disk->session->image.spec.identity;
	char source[2 * NVL_RBD_NAME_SIZE], identity[NVL_BDEV_IDENTITY_SIZE];

	snprintf(source, sizeof(source), "%s/%s", disk->spec.pool_name, disk->spec.rbd_name);
	snprintf(identity, sizeof(identity), "image %s of pool %" PRId64 " in cluster %s", found->image_id,
		 found->pool_id, found->fsid);
	return nvl_bdev_check_identity(&disk->base.opts, source, identity, err);
}

static int take_geometry(struct nvl_rbd_disk *disk, struct nvl_error *err)
{
	const struct nvl_rbd_image *image = &disk->session->image;
	const struct nvl_rbd_identity *identity = &image->spec.identity;
	struct nvl_bdev *bdev = &disk->base;

	if (image->stripe_unit % bdev->block_size)
		return nvl_fail(err, EINVAL,
				"block_size %u does not divide the stripe unit of image '%s/%s', %" PRIu64
				", so a block could be half written; use a smaller one",
				bdev->block_size, disk->spec.pool_name, disk->spec.rbd_name,
				image->stripe_unit);
	if (image->size < bdev->block_size)
		return nvl_fail(err, EINVAL, "image '%s/%s' is smaller than one block; see 'rbd resize'",
				disk->spec.pool_name, disk->spec.rbd_name);
	bdev->blocks = image->size / bdev->block_size;
	/* A write within one stripe unit is one transaction on one object. */
	bdev->atomic_write_size = (uint32_t)NVL_MIN(nvl_lowest_bit(image->stripe_unit), ATOMIC_WRITE_MAX);
	bdev->discard_granularity = (uint32_t)NVL_MIN(image->stripe_unit, DISCARD_GRANULARITY);
	bdev->writes_if_equal = image->stripe_unit > bdev->block_size; /* see can_be_atomic in io.c */
	disk->spec.identity = *identity;
	/* Hosts store the UUID, so this text must never change. It includes the block size, so that a host
	 * does not take two gateways with different block sizes for paths to one disk. */
	if (nvl_uuid_is_null(&bdev->uuid))
		nvl_uuid_derive(&bdev->uuid, "nvlane rbd %s %" PRId64 " %s %u", identity->fsid,
				identity->pool_id, identity->image_id, bdev->block_size);
	return 0;
}

/* A session has its own reference to the cluster, so the disk's reference goes first. If the connection has
 * no other user, it is then shut down as part of closing the session, and one timeout covers both. */
static void close_session_and_cluster(struct nvl_rbd_disk *disk)
{
	nvl_rbd_cluster_close(disk->spec.cluster);
	if (!disk->session)
		return;

	bool is_closed = nvl_rbd_session_close(disk->session, NVL_RBD_PATIENCE);

	if (!is_closed)
		nvl_warn("bdev '%s': Ceph does not answer, so the image is being closed in the background; "
			 "nothing is lost",
			 disk->base.opts.name);
}

static int rbd_open_disk(struct nvl_bdev *bdev, struct nvl_error *err)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(bdev);
	const struct nvl_rbd_opts *opts = &disk->opts;
	int rc = nvl_ceph_load(err);

	if (rc)
		return rc;
	take_opts(bdev);
	disk->spec.cluster =
		opts->cluster ? nvl_rbd_cluster_get(opts->cluster) : nvl_rbd_cluster_new("", &opts->access);
	if (!disk->spec.cluster)
		return nvl_fail_no_memory(err);
	NVL_TEXT_COPY(disk->spec.pool_name, opts->pool_name);
	NVL_TEXT_COPY(disk->spec.rbd_name, opts->rbd_name);
	disk->spec.read_only = bdev->read_only;
	disk->spec.has_old_hosts = opts->has_old_hosts;
	disk->spec.has_heard_hosts = opts->has_heard_hosts;
	rc = nvl_rbd_session_open(&disk->spec, NULL, &disk->session, err) ?: check_identity(disk, err) ?: take_geometry(disk, err);
	if (rc) {
		close_session_and_cluster(disk);
		return rc;
	}
	nvl_rbd_submitter_start(disk);
	nvl_reactors_call(bdev->reactors, arm_idle_timer, disk);
	return 0;
}

static int rbd_close_disk(struct nvl_bdev *bdev)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(bdev);

	nvl_reactors_call(bdev->reactors, cancel_idle_timer, disk);
	nvl_rbd_submitter_stop(disk);
	free(disk->split_pair.buffer);
	close_session_and_cluster(disk);
	return 0;
}

int nvl_rbd_grow(struct nvl_bdev *bdev, uint64_t bytes, struct nvl_error *err)
{
	return nvl_rbd_image_grow(&nvl_rbd_disk_of(bdev)->spec, bytes, err);
}

/* A gateway that cannot reach Ceph cannot leave either. It has no write there, and its peers fence it. */
static int rbd_release(struct nvl_bdev *bdev, NVL_UNUSED uint64_t deadline, struct nvl_error *err)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(bdev);

	if (!disk->must_leave && nvl_load(bdev->is_unavailable))
		return 0;
	if (!disk->must_leave)
		nvl_store(disk->is_out, false);
	nvl_store(disk->must_leave, true);
	if (nvl_load(disk->is_out))
		return 0;
	nvl_rbd_queue_health_check(disk);
	return nvl_fail(err, EINPROGRESS, "Ceph has not closed its image; see 'ceph status'");
}

static void rbd_resume(struct nvl_bdev *bdev)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(bdev);

	if (!disk->must_leave)
		return;
	nvl_store(disk->must_leave, false);
	nvl_rbd_queue_health_check(disk);
}

static void rbd_save(struct nvl_bdev *bdev, struct nvl_writer *writer)
{
	const struct nvl_rbd_disk *disk = nvl_rbd_disk_of(bdev);

	nvl_save_bool(writer, "hosts_wrote_elsewhere", !disk->must_leave || disk->spec.has_heard_hosts);
}

static const struct nvl_bdev_handover rbd_handover = {
	.release = rbd_release,
	.resume = rbd_resume,
	.save = rbd_save,
};

const struct nvl_bdev_driver nvl_rbd_driver = {
	.name = "rbd",
	.product = "Ceph Rbd Disk",
	.params = nvl_rbd_params,
	.size = sizeof(struct nvl_rbd_disk),
	.channel_size = sizeof(struct nvl_bdev_channel),
	.open = rbd_open_disk,
	.opens_slowly = true,
	.handover = &rbd_handover,
	.close = rbd_close_disk,
	.submit = rbd_submit,
};
