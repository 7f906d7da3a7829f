#include "bdev/file_layers.h"

#include "util/text.h"
#include "util/uuid.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <linux/btrfs.h>
#include <linux/dm-ioctl.h>
#include <linux/loop.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define SECTOR 512U
#define DM_TABLE_BYTES (256 * KIB)

struct nvl_layer_id nvl_layer_id_of(const struct statx *about)
{
	if (S_ISBLK(about->stx_mode))
		return (struct nvl_layer_id){ makedev(about->stx_rdev_major, about->stx_rdev_minor), 0 };
	return (struct nvl_layer_id){ makedev(about->stx_dev_major, about->stx_dev_minor), about->stx_ino };
}

/* Reads MAJOR:MINOR, and returns what follows it. */
static const char *parse_device(const char *text, struct nvl_layer_id *id)
{
	char *rest;
	unsigned major = (unsigned)strtoul(text, &rest, 10);
	unsigned minor = *rest == ':' ? (unsigned)strtoul(rest + 1, &rest, 10) : 0;

	*id = (struct nvl_layer_id){ makedev(major, minor), 0 };
	return rest;
}

bool nvl_layer_read_device(const char *directory, struct nvl_layer_id *id)
{
	char text[32];

	if (!nvl_text_read_file(text, sizeof(text), "%s/dev", directory))
		return false;
	parse_device(text, id);
	return true;
}

bool nvl_layer_find_node(dev_t device, char *path, size_t size)
{
	char text[512];
	struct stat about;

	if (!nvl_text_read_file(text, sizeof(text), "/sys/dev/block/%u:%u/uevent", major(device),
				minor(device)))
		return false;

	const char *name = strstr(text, "DEVNAME=");

	if (!name)
		return false;
	name += strlen("DEVNAME=");
	snprintf(path, size, "/dev/%.*s", (int)strcspn(name, "\n"), name);
	return !stat(path, &about) && S_ISBLK(about.st_mode) && about.st_rdev == device;
}

static bool ask_loop_device(const char *directory, struct nvl_layer_id *id)
{
	struct nvl_layer_id loop;
	struct loop_info64 info;
	char node[PATH_MAX];

	if (!nvl_layer_read_device(directory, &loop) || !nvl_layer_find_node(loop.device, node, sizeof(node)))
		return false;

	int fd = open(node, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return false;

	int rc = ioctl(fd, LOOP_GET_STATUS64, &info);

	close(fd);
	if (!rc)
		*id = info.lo_rdevice ? (struct nvl_layer_id){ info.lo_rdevice, 0 }
				      : (struct nvl_layer_id){ info.lo_device, info.lo_inode };
	return !rc;
}

/* The name comes first, because it needs no rights and does not wait for a file server. It leads nowhere if
 * that link to the file has been removed, or lies outside this container. */
bool nvl_layer_read_backing(const char *directory, struct nvl_layer_id *id, char *path)
{
	struct statx about;

	if (!nvl_text_read_file(path, PATH_MAX, "%s/loop/backing_file", directory))
		return false;
	if (statx(AT_FDCWD, path, AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO, &about)) {
		*path = '\0';
		return ask_loop_device(directory, id);
	}
	*id = nvl_layer_id_of(&about);
	return true;
}

static uint64_t read_number(const char *directory, const char *name)
{
	char text[32];

	return nvl_text_read_file(text, sizeof(text), "%s/%s", directory, name) ? strtoull(text, NULL, 10)
										: 0;
}

static void add(struct nvl_extents *extents, struct nvl_extent extent, const char *path)
{
	if (extent.start >= extent.end || extents->error)
		return;
	for (unsigned i = 0; i < extents->count; i++) {
		const struct nvl_extent *known = &extents->at[i];

		if (nvl_layer_is(known->layer, extent.layer) && known->kind == extent.kind &&
		    known->start <= extent.start && extent.end <= known->end)
			return;
	}
	if (extents->count == NVL_EXTENTS_MAX) {
		extents->error = E2BIG;
		return;
	}

	struct nvl_extent *all = reallocarray(extents->at, extents->count + 1, sizeof(*all));

	if (!all) {
		extents->error = ENOMEM;
		return;
	}
	extent.path = path && *path && extent.layer.inode ? strdup(path) : NULL;
	all[extents->count++] = extent;
	extents->at = all;
}

/* Translates `upper` for a layer that shows `len` bytes of `lower`, from `offset` on, at its own byte `at`.
 */
static struct nvl_extent shift(const struct nvl_extent *upper, uint64_t at, uint64_t len,
			       struct nvl_layer_id lower, uint64_t offset)
{
	uint64_t start = NVL_MAX(upper->start, at) - at, end = NVL_MIN(NVL_MAX(upper->end, at) - at, len);

	return (struct nvl_extent){ .layer = lower,
				    .start = offset + start,
				    .end = offset + NVL_MIN(end, NVL_EXTENT_NO_END - offset),
				    .kind = upper->kind };
}

static void add_somewhere_in(struct nvl_extents *extents, struct nvl_layer_id layer)
{
	add(extents,
	    (struct nvl_extent){ .layer = layer, .end = NVL_EXTENT_NO_END, .kind = NVL_EXTENT_WITHIN }, NULL);
}

static void add_devices_in(struct nvl_extents *extents, const char *directory, const char *list)
{
	char pattern[PATH_MAX];
	struct nvl_layer_id layer;
	glob_t found;

	snprintf(pattern, sizeof(pattern), "%s/%s/*", directory, list);
	glob(pattern, 0, NULL, &found);
	for (size_t i = 0; i < found.gl_pathc; i++)
		if (nvl_layer_read_device(found.gl_pathv[i], &layer))
			add_somewhere_in(extents, layer);
	globfree(&found);
}

/* Returns the table for the caller to free, or NULL. Only an administrator may read it. */
static struct dm_ioctl *read_dm_table(dev_t device)
{
	int control = open("/dev/mapper/control", O_RDWR | O_CLOEXEC);

	if (control < 0)
		return NULL;

	struct dm_ioctl *table = calloc(1, DM_TABLE_BYTES);

	if (table) {
		*table = (struct dm_ioctl){ .version = { DM_VERSION_MAJOR },
					    .data_size = DM_TABLE_BYTES,
					    .data_start = sizeof(*table),
					    .flags = DM_STATUS_TABLE_FLAG | DM_SECURE_DATA_FLAG,
					    .dev = device };
		if (ioctl(control, DM_TABLE_STATUS, table) || table->flags & DM_BUFFER_FULL_FLAG)
			table->target_count = 0;
	}
	close(control);
	return table;
}

/* Returns false unless the whole table is known and linear. */
static bool add_linear_targets(struct nvl_extents *extents, const struct nvl_extent *upper)
{
	struct dm_ioctl *table = read_dm_table(upper->layer.device);
	bool is_linear = table && table->target_count;

	for (unsigned i = 0, next = 0; table && i < table->target_count; i++) {
		const struct dm_target_spec *target = (void *)((char *)table + table->data_start + next);
		struct nvl_layer_id layer;

		next = target->next;
		if (strcmp(target->target_type, "linear") != 0) {
			is_linear = false;
			continue;
		}

		uint64_t offset = strtoull(parse_device((const char *)(target + 1), &layer), NULL, 10);
		struct nvl_extent lower = shift(upper, target->sector_start * SECTOR, target->length * SECTOR,
						layer, offset * SECTOR);

		lower.kind = NVL_MAX(lower.kind, NVL_EXTENT_MAPPED);
		add(extents, lower, NULL);
	}
	if (table) /* that of an encrypted device holds its key */
		explicit_bzero(table, NVL_MIN(table->data_size, DM_TABLE_BYTES));
	free(table);
	return is_linear;
}

static void add_below_device(struct nvl_extents *extents, const struct nvl_extent *upper)
{
	char directory[64], parent[80], path[PATH_MAX];
	struct nvl_layer_id layer;

	snprintf(directory, sizeof(directory), "/sys/dev/block/%u:%u", major(upper->layer.device),
		 minor(upper->layer.device));
	snprintf(parent, sizeof(parent), "%s/..", directory);
	if (read_number(directory, "partition") && nvl_layer_read_device(parent, &layer)) {
		add(extents,
		    shift(upper, 0, read_number(directory, "size") * SECTOR, layer,
			  read_number(directory, "start") * SECTOR),
		    NULL);
	} else if (nvl_layer_read_backing(directory, &layer, path)) {
		add(extents,
		    shift(upper, 0, read_number(directory, "loop/sizelimit") ?: NVL_EXTENT_NO_END, layer,
			  read_number(directory, "loop/offset")),
		    path);
	} else {
		bool is_dm = nvl_text_read_file(path, sizeof(path), "%s/dm/name", directory);

		if (!is_dm || !add_linear_targets(extents, upper))
			add_devices_in(extents, directory, "slaves");
	}
}

/* A btrfs file has a made-up device number, since its file system may span several devices. */
static void add_below_file(struct nvl_extents *extents, const struct nvl_extent *file)
{
	struct btrfs_ioctl_fs_info_args info = { 0 };
	char directory[64], text[NVL_UUID_TEXT_SIZE];
	struct nvl_uuid uuid;
	struct statfs system;

	if (major(file->layer.device)) {
		add_somewhere_in(extents, (struct nvl_layer_id){ file->layer.device, 0 });
		return;
	}
	if (!file->path || statfs(file->path, &system) || system.f_type != BTRFS_SUPER_MAGIC)
		return;

	int fd = open(file->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);

	if (fd < 0)
		return;
	if (!ioctl(fd, BTRFS_IOC_FS_INFO, &info)) {
		memcpy(uuid.bytes, info.fsid, sizeof(uuid.bytes));
		snprintf(directory, sizeof(directory), "/sys/fs/btrfs/%s", nvl_uuid_format(&uuid, text));
		add_devices_in(extents, directory, "devices");
	}
	close(fd);
}

void nvl_extents_find(struct nvl_extents *extents, struct nvl_layer_id top, const char *path)
{
	add(extents, (struct nvl_extent){ .layer = top, .end = NVL_EXTENT_NO_END }, path);
	for (unsigned i = 0; i < extents->count; i++) {
		struct nvl_extent upper = extents->at[i]; /* a copy, because adding moves the array */

		if (upper.layer.inode)
			add_below_file(extents, &upper);
		else
			add_below_device(extents, &upper);
	}
}

void nvl_extents_free(struct nvl_extents *extents)
{
	for (unsigned i = 0; i < extents->count; i++)
		free(extents->at[i].path);
	free(extents->at);
	*extents = (struct nvl_extents){ 0 };
}

/* Two files in one file system, or two volumes in one pool, are kept apart by that layer. A volume manager
 * also keeps a linear volume apart from its other kinds. */
static bool extent_overlaps(const struct nvl_extent *a, const struct nvl_extent *b)
{
	bool is_certain = a->kind == NVL_EXTENT_DIRECT || b->kind == NVL_EXTENT_DIRECT ||
			  (a->kind == NVL_EXTENT_MAPPED && b->kind == NVL_EXTENT_MAPPED);

	return is_certain && nvl_layer_is(a->layer, b->layer) && a->start < b->end && b->start < a->end;
}

bool nvl_extents_overlap(const struct nvl_extents *a, const struct nvl_extents *b)
{
	for (unsigned i = 0; i < a->count; i++)
		for (unsigned j = 0; j < b->count; j++)
			if (extent_overlaps(&a->at[i], &b->at[j]))
				return true;
	return false;
}
