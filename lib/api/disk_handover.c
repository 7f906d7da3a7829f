/* A program's own disks in an upgrade. The old program closes them, and the new one opens them anew. If the
 * upgrade is called off, they are opened again in place. */
#include "api/vendor.h"

#include "bdev/handover.h"
#include "util/clock.h"
#include "util/log.h"

static struct nvl_vendor_disk *disk_of(struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct nvl_vendor_disk, base);
}

/* A read-only disk has nothing that hosts have written. */
static int prepare(struct nvl_bdev *bdev, struct nvl_error *err)
{
	if (nvl_load(disk_of(bdev)->phase) == NVL_VENDOR_ABANDONED)
		return nvl_fail(err, EBUSY, "it is still closing for the last upgrade");
	if (!bdev->is_volatile || bdev->read_only)
		return 0;
	return nvl_fail(err, ENOTSUP,
			"closing it would lose its data, since it has no identity and no disk below; delete "
			"it first");
}

static void open_again(struct nvl_vendor_disk *disk)
{
	struct nvl_bdev *bdev = &disk->base;
	struct nvl_error err;

	if (disk->close_result)
		nvl_bdev_report_lost_writes(bdev);

	int rc = nvl_vendor_open_again(disk, &err);

	if (rc)
		nvl_log(NVL_LOG_ERROR, "bdev '%s' was closed for an upgrade, and cannot be opened again: %s",
			bdev->opts.name, err.message);
	nvl_store(disk->phase, rc ? NVL_VENDOR_LOST : NVL_VENDOR_OPEN);
	nvl_bdev_set_availability(bdev, rc ? NVL_BDEV_GONE : NVL_BDEV_BACK);
}

static void *close_on_own_thread(void *arg)
{
	struct nvl_vendor_disk *disk = arg;
	uint8_t expected = NVL_VENDOR_CLOSING;

	disk->close_result = nvl_vendor_close(disk);
	if (__atomic_compare_exchange_n(&disk->phase, &expected, NVL_VENDOR_CLOSED, false, __ATOMIC_ACQ_REL,
					__ATOMIC_ACQUIRE))
		return NULL;
	open_again(disk);
	nvl_store(disk->base.is_pinned, false);
	return NULL;
}

/* One disk closes at a time, as ever. A thread does it, so that a close which hangs does not stop all hosts.
 */
static int release(struct nvl_bdev *bdev, uint64_t deadline, struct nvl_error *err)
{
	struct nvl_vendor_disk *disk = disk_of(bdev);
	uint64_t now = nvl_clock_now();
	pthread_t thread;

	if (nvl_load(disk->phase) != NVL_VENDOR_OPEN || !disk->kind->close)
		return 0;
	nvl_store(disk->phase, NVL_VENDOR_CLOSING);

	int rc = nvl_env_start_thread(&thread, "nvl-close", close_on_own_thread, disk);

	if (rc) {
		nvl_store(disk->phase, NVL_VENDOR_OPEN);
		return nvl_fail(err, -rc, "cannot start a thread to close it: %m");
	}
	pthread_detach(thread);
	if (!nvl_wait_until(nvl_load(disk->phase) == NVL_VENDOR_CLOSED, NVL_MAX(deadline, now) - now))
		return nvl_fail(err, ETIMEDOUT, "it has not closed in time, and is opened again when it has");
	return disk->close_result ? nvl_fail(err, EIO, "closing it failed, so its last writes may be lost")
				  : 0;
}

static void resume(struct nvl_bdev *bdev)
{
	struct nvl_vendor_disk *disk = disk_of(bdev);
	uint8_t phase = nvl_load(disk->phase);

	if (phase == NVL_VENDOR_CLOSING) {
		nvl_bdev_set_availability(bdev, NVL_BDEV_GONE);
		nvl_store(bdev->is_pinned, true);
		if (__atomic_compare_exchange_n(&disk->phase, &phase, NVL_VENDOR_ABANDONED, false,
						__ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
			return;
		nvl_store(bdev->is_pinned, false);
	}
	if (phase == NVL_VENDOR_CLOSED)
		open_again(disk);
}

const struct nvl_bdev_handover nvl_vendor_handover = { .prepare = prepare,
						       .release = release,
						       .resume = resume };
