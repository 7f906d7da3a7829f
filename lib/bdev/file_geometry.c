/* What the storage under a file disk guarantees and prefers, as the kernel describes it in sysfs. */
#include "bdev/file.h"

#include "util/text.h"

#include <glob.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/statfs.h>
#include <unistd.h>

/* The kernel may split a plain write between pages, whatever the device could do. */
#define ATOMIC_WRITE_MAX 4096U
#define STACK_DEPTH_MAX 16

/* A partition has no queue of its own, and so is described by its parent's. */
static uint32_t read_number(const char *device, const char *attribute)
{
	char text[32];

	if (nvl_text_read_file(text, sizeof(text), "%s/%s", device, attribute) ||
	    nvl_text_read_file(text, sizeof(text), "%s/../%s", device, attribute))
		return (uint32_t)strtoul(text, NULL, 10);
	return 0;
}

/* A device writes a physical block whole, if its own blocks are aligned with those. But a device of md or of
 * the device mapper reports the largest physical block of its members, and only the smallest is a guarantee.
 */
/* NOLINTNEXTLINE(misc-no-recursion): as deep as the devices are stacked */
static uint32_t atomic_size_of(const char *device, unsigned depth)
{
	uint32_t size = read_number(device, "queue/physical_block_size");
	char pattern[PATH_MAX];
	glob_t members;

	if (depth == STACK_DEPTH_MAX || read_number(device, "alignment_offset"))
		return 0;
	snprintf(pattern, sizeof(pattern), "%s/{.,..}/slaves/*", device);
	glob(pattern, GLOB_BRACE, NULL, &members);
	for (size_t i = 0; i < members.gl_pathc; i++) {
		uint32_t below = atomic_size_of(members.gl_pathv[i], depth + 1);

		size = NVL_MIN(size, below);
	}
	globfree(&members);
	return size;
}

/* These two put each block of a file on one aligned range of the one device that `stat` names. */
static bool maps_blocks_in_place(const struct statfs *fs)
{
	return fs->f_type == EXT4_SUPER_MAGIC || fs->f_type == XFS_SUPER_MAGIC;
}

static void describe_file(struct nvl_bdev *bdev, int fd, const char *device)
{
	struct statfs fs;

	if (fstatfs(fd, &fs) || fs.f_bsize > NVL_BDEV_BLOCK_MAX)
		return;
	bdev->discard_granularity = (uint32_t)fs.f_bsize;
	if (!maps_blocks_in_place(&fs))
		return;

	uint32_t physical = read_number(device, "queue/physical_block_size"),
		 atomic = atomic_size_of(device, 0);

	bdev->physical_block_size = NVL_MIN(physical, (uint32_t)fs.f_bsize);
	bdev->atomic_write_size = NVL_MIN(atomic, (uint32_t)fs.f_bsize);
}

void nvl_file_describe_storage(struct nvl_file_disk *disk, const struct statx *about)
{
	struct nvl_bdev *bdev = &disk->base;
	char device[48];

	snprintf(device, sizeof(device), "/sys/dev/block/%u:%u",
		 disk->is_device ? about->stx_rdev_major : about->stx_dev_major,
		 disk->is_device ? about->stx_rdev_minor : about->stx_dev_minor);
	if (disk->is_device) {
		bdev->atomic_write_size = atomic_size_of(device, 0);
		bdev->discard_granularity = read_number(device, "queue/discard_granularity");
	} else {
		describe_file(bdev, disk->fd, device);
	}
	/* The page cache may write a page back while a write is half copied into it. */
	bdev->atomic_write_size = disk->direct ? NVL_MIN(bdev->atomic_write_size, ATOMIC_WRITE_MAX) : 0;
}
