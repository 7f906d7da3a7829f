/* A file disk in an upgrade. It keeps its descriptor, and with that its lock, its claim on a device, and any
 * writeback error that the kernel has yet to report. The new program takes all else from the record, since
 * the name may lead elsewhere by now, and the storage may not answer. */
#include "bdev/file.h"

#include "bdev/handover.h"
#include "util/text.h"

#include <fcntl.h>

static void save(struct nvl_bdev *bdev, struct nvl_writer *writer)
{
	const struct nvl_file_disk *disk = nvl_file_of(bdev);

	nvl_save_fd(writer, "file", disk->fd);
	nvl_save_text(writer, "filename", bdev->opts.filename);
	nvl_save_uint(writer, "blocks", bdev->blocks);
	nvl_save_uint(writer, "block_size", bdev->block_size);
	nvl_save_uint(writer, "physical_block_size", bdev->physical_block_size);
	nvl_save_uint(writer, "atomic_write_size", bdev->atomic_write_size);
	nvl_save_uint(writer, "discard_granularity", bdev->discard_granularity);
	nvl_save_uint(writer, "alignment", bdev->alignment);
	nvl_save_bool(writer, "read_only", bdev->read_only);
	nvl_save_bool(writer, "on_tmpfs", disk->access == NVL_FILE_BY_COPYING);
	nvl_save_bool(writer, "asynchronous", disk->access == NVL_FILE_BY_AIO);
	nvl_save_bool(writer, "nowait_reads", disk->uses_nowait[NVL_BDEV_READ]);
	nvl_save_bool(writer, "nowait_writes", disk->uses_nowait[NVL_BDEV_WRITE]);
	nvl_save_uint(writer, "flush_errno", (uint64_t)nvl_load(disk->sync_error));
	if (nvl_load(disk->has_untold_loss))
		nvl_save_bool(writer, "lost_writes", true);
}

/* The descriptor must stay the one that is saved. */
static int pause_disk(struct nvl_bdev *bdev, uint64_t deadline, struct nvl_error *err)
{
	return nvl_plugs_hold(&nvl_file_of(bdev)->plugs, deadline)
		       ? 0
		       : nvl_fail(err, ETIMEDOUT, "its device is being opened again");
}

static void resume_disk(struct nvl_bdev *bdev)
{
	nvl_plugs_let_go(&nvl_file_of(bdev)->plugs);
}

const struct nvl_bdev_handover nvl_file_handover = {
	.opens_at_once = true, .pause = pause_disk, .resume = resume_disk, .save = save
};

static void take_geometry(struct nvl_bdev *bdev, struct nvl_reader saved)
{
	bdev->block_size = (uint32_t)nvl_saved_uint(saved, "block_size", NVL_BDEV_BLOCK_MAX);
	bdev->opts.block_size = bdev->block_size;
	bdev->blocks = nvl_saved_uint(saved, "blocks", INT64_MAX / NVL_MAX(bdev->block_size, 1));
	bdev->physical_block_size = (uint32_t)nvl_saved_uint(saved, "physical_block_size", UINT32_MAX);
	bdev->atomic_write_size = (uint32_t)nvl_saved_uint(saved, "atomic_write_size", UINT32_MAX);
	bdev->discard_granularity = (uint32_t)nvl_saved_uint(saved, "discard_granularity", UINT32_MAX);
	bdev->alignment = (uint32_t)nvl_saved_uint(saved, "alignment", NVL_BDEV_BLOCK_MAX);
	bdev->read_only = nvl_saved_bool(saved, "read_only");
}

static void take_access(struct nvl_file_disk *disk, struct nvl_reader saved)
{
	disk->direct = fcntl(disk->fd, F_GETFL) & O_DIRECT;
	disk->access = NVL_FILE_BY_WORKERS;
	if (nvl_saved_bool(saved, "on_tmpfs"))
		disk->access = NVL_FILE_BY_COPYING;
	else if (nvl_saved_bool(saved, "asynchronous"))
		disk->access = NVL_FILE_BY_AIO;
	disk->uses_nowait[NVL_BDEV_READ] = nvl_saved_bool(saved, "nowait_reads");
	disk->uses_nowait[NVL_BDEV_WRITE] = nvl_saved_bool(saved, "nowait_writes");
}

int nvl_file_inherit(struct nvl_file_disk *disk, struct nvl_error *err)
{
	struct nvl_bdev *bdev = &disk->base;
	struct nvl_reader saved = bdev->heritage->saved;
	struct statx about;

	disk->fd = bdev->heritage->fd;
	NVL_TEXT_COPY(bdev->opts.filename, nvl_saved_text(saved, "filename", sizeof(bdev->opts.filename)));
	if (statx(disk->fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO, &about))
		return nvl_fail(err, errno, "cannot examine filename '%s': %m", bdev->opts.filename);
	disk->is_device = S_ISBLK(about.stx_mode);
	take_geometry(bdev, saved);
	if (!bdev->blocks || !nvl_is_power_of_2(bdev->block_size) || !nvl_is_power_of_2(bdev->alignment))
		return nvl_fail(err, EBADMSG, "the handover record does not describe its blocks");
	take_access(disk, saved);
	nvl_saved_copy(saved, "uuid", bdev->uuid.bytes, sizeof(bdev->uuid.bytes));
	disk->sync_error = (int)nvl_saved_uint(saved, "flush_errno", INT_MAX);
	disk->has_untold_loss = nvl_saved_bool(saved, "lost_writes");
	disk->plugs.is_gone = nvl_saved_bool(saved, "unavailable");

	int rc = nvl_file_keep_extents(disk, &about, err) ?: nvl_file_join_engine(disk, err);

	if (rc)
		nvl_file_release_extents(disk);
	else
		bdev->heritage->fd = -1;
	return rc;
}
