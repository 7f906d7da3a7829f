/* Telling one file or device from another. Hosts store the UUIDs, and state files the identities, so all the
 * texts that are made here are a stored format. */
#include "bdev/file.h"

#include "util/log.h"
#include "util/text.h"

#include <fcntl.h>
#include <glob.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/statfs.h>

#define SYSFS_DISKS "/sys/class/block/"
#define NAMELESS "without an identifier"
#define WANTED (STATX_BASIC_STATS | STATX_BTIME)

/* A block device, as sysfs describes it. */
struct device {
	char whole[80]; /* the directory of the disk that it is, or is a partition of */
	char start[32]; /* of the partition, or empty */
	char name[512]; /* that the disk has for ever, or empty */
};

static void identify_by_path(const char *path, struct nvl_uuid *uuid)
{
	char machine[64];

	nvl_text_read_file(machine, sizeof(machine), "/etc/machine-id");
	nvl_uuid_derive(uuid, "nvlane path %s %s", machine, path);
}

/* Device numbers change from boot to boot; an inode and its time of birth do not. */
static void identify_file(const struct statx *about, const char *path, struct nvl_uuid *uuid)
{
	char real[PATH_MAX];

	if (about->stx_mask & STATX_BTIME && about->stx_btime.tv_sec)
		nvl_uuid_derive(uuid, "nvlane file %llu %lld.%09u", about->stx_ino, about->stx_btime.tv_sec,
				about->stx_btime.tv_nsec);
	else
		identify_by_path(realpath(path, real) ? real : path, uuid);
}

static bool read_device_name(const char *directory, char *name, size_t size)
{
	static const char *const attributes[] = { "wwid", "device/wwid", "dm/uuid", "md/uuid", "serial" };
	char backing[PATH_MAX], offset[32], text[NVL_UUID_TEXT_SIZE];
	struct statx about;
	struct nvl_uuid uuid;

	for (size_t i = 0; i < NVL_COUNT(attributes); i++)
		if (nvl_text_read_file(name, size, "%s/%s", directory, attributes[i]))
			return true;
	if (!nvl_text_read_file(backing, sizeof(backing), "%s/loop/backing_file", directory) ||
	    statx(AT_FDCWD, backing, 0, STATX_INO | STATX_BTIME, &about))
		return false;
	nvl_text_read_file(offset, sizeof(offset), "%s/loop/offset", directory);
	identify_file(&about, backing, &uuid);
	snprintf(name, size, "loop %s %s", nvl_uuid_format(&uuid, text), offset);
	return true;
}

static void read_device(const struct statx *about, struct device *device)
{
	char directory[64];

	snprintf(directory, sizeof(directory), "/sys/dev/block/%u:%u", about->stx_rdev_major,
		 about->stx_rdev_minor);

	bool is_partition = nvl_text_read_file(device->start, sizeof(device->start), "%s/start", directory);

	snprintf(device->whole, sizeof(device->whole), "%s%s", directory, is_partition ? "/.." : "");
	if (!read_device_name(device->whole, device->name, sizeof(device->name)))
		*device->name = '\0';
}

void nvl_file_identify(const struct statx *about, const char *path, struct nvl_uuid *uuid)
{
	struct device device;

	if (!S_ISBLK(about->stx_mode)) {
		identify_file(about, path, uuid);
		return;
	}
	read_device(about, &device);
	if (*device.name)
		nvl_uuid_derive(uuid, "nvlane device %s %s", device.name, device.start);
	else
		identify_by_path(path, uuid);
}

/* A device with no name of its own is known only by where it is connected. The kernel numbers virtio devices
 * in the order that it finds them, so that part of the path is left out. A virtual device, such as a ZFS
 * volume or a mapped Ceph image, has nothing but such a number, so only its file name says which one it is.
 */
static void describe_place(struct device *device)
{
	char place[PATH_MAX];

	if (!realpath(device->whole, place) || strstr(place, "/devices/virtual/") ||
	    strstr(place, "/devices/rbd/")) {
		NVL_TEXT_COPY(device->name, NAMELESS);
		return;
	}

	const char *end = strstr(place, "/block/");

	if (strstr(place, "/virtio") && !strstr(place, "/host"))
		end = strstr(place, "/virtio");
	snprintf(device->name, sizeof(device->name), "at %.*s", end ? (int)(end - place) : 500, place);
}

static void describe_device(const struct statx *about, char identity[NVL_BDEV_IDENTITY_SIZE])
{
	struct device device;

	read_device(about, &device);
	if (!*device.name)
		describe_place(&device);
	snprintf(identity, NVL_BDEV_IDENTITY_SIZE, "device %s%s%s", device.name,
		 *device.start ? " from sector " : "", device.start);
}

/* FAT and FUSE may number a file anew at each mount. The snapshots of a btrfs file have its inode number and
 * its time of birth, and differ only in their file system IDs. */
static void describe_file(const struct statx *about, const char *path, char identity[NVL_BDEV_IDENTITY_SIZE])
{
	struct statfs system = { 0 };
	char inode[32] = "", birth[48] = "", volume[32] = "";

	statfs(path, &system);
	if (system.f_type != MSDOS_SUPER_MAGIC && system.f_type != EXFAT_SUPER_MAGIC &&
	    system.f_type != FUSE_SUPER_MAGIC)
		snprintf(inode, sizeof(inode), " inode %llu", about->stx_ino);
	if (about->stx_mask & STATX_BTIME && about->stx_btime.tv_sec)
		snprintf(birth, sizeof(birth), " born %lld.%09u", about->stx_btime.tv_sec,
			 about->stx_btime.tv_nsec);
	if (system.f_type == BTRFS_SUPER_MAGIC)
		snprintf(volume, sizeof(volume), " in %08x%08x", system.f_fsid.__val[0],
			 system.f_fsid.__val[1]);
	snprintf(identity, NVL_BDEV_IDENTITY_SIZE, "file%s%s%s", inode, birth, volume);
}

int nvl_file_check_identity(struct nvl_bdev_opts *opts, const struct statx *about, struct nvl_error *err)
{
	char identity[NVL_BDEV_IDENTITY_SIZE];

	if (S_ISBLK(about->stx_mode))
		describe_device(about, identity);
	else
		describe_file(about, opts->filename, identity);
	return nvl_bdev_check_identity(opts, opts->filename, identity, err);
}

static int check_path(struct nvl_bdev_opts *opts, struct nvl_error *err)
{
	struct statx about;

	if (statx(AT_FDCWD, opts->filename, 0, WANTED, &about))
		return nvl_fail(err, errno, "cannot open filename '%s': %m", opts->filename);
	return nvl_file_check_identity(opts, &about, err);
}

/* Of several devices with one identity, such as cheap ones with one serial number, none can be trusted. */
static bool find_renamed_device(struct nvl_bdev_opts *opts)
{
	struct nvl_bdev_opts candidate = *opts;
	char found[PATH_MAX];
	unsigned matches = 0;
	glob_t all;

	glob(SYSFS_DISKS "*", 0, NULL, &all);
	for (size_t i = 0; i < all.gl_pathc; i++) {
		snprintf(candidate.filename, sizeof(candidate.filename), "/dev/%s",
			 all.gl_pathv[i] + strlen(SYSFS_DISKS));
		if (!check_path(&candidate, NULL) && !matches++)
			NVL_TEXT_COPY(found, candidate.filename);
	}
	globfree(&all);
	if (matches != 1)
		return false;
	nvl_warn_limited(
		"bdev '%s': the device that was %s is now %s, and is used under that name; a name in "
		"/dev/disk/by-id would last",
		opts->name, opts->filename, found);
	NVL_TEXT_COPY(opts->filename, found);
	return true;
}

static bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

bool nvl_file_has_own_identity(const struct nvl_bdev_opts *opts)
{
	return starts_with(opts->identity, "device ") && !starts_with(opts->identity, "device at ") &&
	       !starts_with(opts->identity, "device " NAMELESS);
}

/* Where a device is connected is better evidence than a name that the kernel gives, such as /dev/sdb. It is
 * no better than a link such as /dev/disk/by-label/data, so it must not overrule one. */
static bool may_search(const struct nvl_bdev_opts *opts)
{
	if (starts_with(opts->identity, "device at "))
		return starts_with(opts->filename, "/dev/") && !strchr(opts->filename + strlen("/dev/"), '/');
	return nvl_file_has_own_identity(opts);
}

/* This comes before the opening, so that somebody else's file is not even locked for a moment. */
int nvl_file_locate(struct nvl_bdev_opts *opts, struct nvl_error *err)
{
	int rc = *opts->identity ? check_path(opts, err) : 0;

	if (!rc || !may_search(opts))
		return rc;
	return find_renamed_device(opts) ? 0 : rc;
}
