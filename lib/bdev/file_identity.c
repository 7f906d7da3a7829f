/* Hosts drop a namespace whose identifiers change: the texts hashed here are a stored format. */
#include "bdev/file.h"

#include "util/text.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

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

void nvl_file_identify(const struct statx *about, const char *path, struct nvl_uuid *uuid)
{
	char directory[64], whole[80], start[32], name[512];

	if (!S_ISBLK(about->stx_mode)) {
		identify_file(about, path, uuid);
		return;
	}
	snprintf(directory, sizeof(directory), "/sys/dev/block/%u:%u", about->stx_rdev_major,
		 about->stx_rdev_minor);

	bool is_partition = nvl_text_read_file(start, sizeof(start), "%s/start", directory);

	snprintf(whole, sizeof(whole), "%s%s", directory, is_partition ? "/.." : "");
	if (read_device_name(whole, name, sizeof(name)))
		nvl_uuid_derive(uuid, "nvlane device %s %s", name, start);
	else
		identify_by_path(path, uuid);
}
