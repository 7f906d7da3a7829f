/* Choosing how a file disk's reads and writes reach the kernel. */
#include "bdev/file.h"

#include <linux/magic.h>
#include <stdio.h>
#include <sys/statfs.h>
#include <unistd.h>

#define GFS2_MAGIC 0x01161970

/* Other file systems, such as ZFS and many on FUSE, finish a transfer inside io_submit. One submitter would
 * then do one at a time. */
static bool is_asynchronous(unsigned long type)
{
	static const unsigned long types[] = { EXT4_SUPER_MAGIC,      XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
					       F2FS_SUPER_MAGIC,      NFS_SUPER_MAGIC, OCFS2_SUPER_MAGIC,
					       OVERLAYFS_SUPER_MAGIC, GFS2_MAGIC };

	for (size_t i = 0; i < NVL_COUNT(types); i++)
		if (type == types[i])
			return true;
	return false;
}

/* md can write a transfer with RWF_NOWAIT to some mirrors and not to others. Any virtual device may have md
 * below it, or get it later, as a logical volume does when it is moved. Only hardware has a `device` link. */
static bool is_on_hardware(const struct nvl_file_disk *disk, const struct statx *about)
{
	unsigned major = disk->is_device ? about->stx_rdev_major : about->stx_dev_major;
	unsigned minor = disk->is_device ? about->stx_rdev_minor : about->stx_dev_minor;
	char whole[64], of_partition[64];

	snprintf(whole, sizeof(whole), "/sys/dev/block/%u:%u/device", major, minor);
	snprintf(of_partition, sizeof(of_partition), "/sys/dev/block/%u:%u/../device", major, minor);
	return !access(whole, F_OK) || !access(of_partition, F_OK);
}

void nvl_file_choose_access(struct nvl_file_disk *disk, const struct statx *about)
{
	bool nowait = disk->base.opts.nowait;
	struct statfs system = { 0 };

	if (!disk->is_device)
		fstatfs(disk->fd, &system);
	if (system.f_type == TMPFS_MAGIC) {
		disk->access = NVL_FILE_BY_COPYING;
	} else if (disk->direct && (disk->is_device || is_asynchronous((unsigned long)system.f_type))) {
		disk->access = NVL_FILE_BY_AIO;
		disk->uses_nowait[NVL_BDEV_READ] = nowait;
		disk->uses_nowait[NVL_BDEV_WRITE] = nowait && is_on_hardware(disk, about);
	} else {
		/* A uring disk has no such parameter, and always looks in the page cache first. */
		disk->access = NVL_FILE_BY_WORKERS;
		disk->uses_nowait[NVL_BDEV_READ] =
			!disk->direct && (nowait || disk->base.driver == &nvl_uring_driver);
	}
}
