/* Keeping two disks from writing to the same bytes, whatever layers lie between them.
 *
 * The disks of this process are compared by their extents. Those of other processes are found by their locks:
 * each disk locks its own file or device first, and then looks for a lock on every other that overlaps it. */
#include "bdev/file.h"

#include "util/text.h"

#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define REMEDY "if both must write to it, create both with shared: true"

static pthread_mutex_t writers_lock = PTHREAD_MUTEX_INITIALIZER;
static struct nvl_list writers = { .next = &writers, .prev = &writers };

/* A disk can move while it is served, as with pvmove, and what it has left may be given to a new one. */
static bool still_overlaps(const struct nvl_file_disk *disk, const struct nvl_file_disk *other)
{
	struct nvl_extents current = { 0 };

	nvl_extents_find(&current, other->extents.at[0].layer, other->base.opts.filename);

	bool overlaps = current.error || nvl_extents_overlap(&disk->extents, &current);

	nvl_extents_free(&current);
	return overlaps;
}

static int join_writers(struct nvl_file_disk *disk, struct nvl_error *err)
{
	const struct nvl_bdev_opts *opts = &disk->base.opts;
	int rc = 0;

	pthread_mutex_lock(&writers_lock);
	nvl_list_for_each(other, &writers, struct nvl_file_disk, writer_link) {
		const struct nvl_bdev_opts *its = &other->base.opts;

		if (!rc && !(opts->shared && its->shared) &&
		    nvl_extents_overlap(&disk->extents, &other->extents) && still_overlaps(disk, other))
			rc = nvl_fail(
				err, EBUSY,
				"filename '%.300s' overlaps '%.300s', which is in use by bdev '%s'; " REMEDY,
				opts->filename, its->filename, its->name);
	}
	if (!rc)
		nvl_list_append(&writers, &disk->writer_link);
	pthread_mutex_unlock(&writers_lock);
	return rc;
}

/* Returns F_WRLCK for a disk that is not shared, F_RDLCK for one that is, and F_UNLCK if none is seen. */
static int lock_on(const char *path)
{
	struct flock lock = { .l_type = F_WRLCK };
	int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);

	if (fd < 0)
		return F_UNLCK;
	if (fcntl(fd, F_OFD_GETLK, &lock))
		lock.l_type = F_UNLCK;
	close(fd);
	return lock.l_type;
}

static int refuse_if_locked(const struct nvl_file_disk *disk, const char *path, struct nvl_error *err)
{
	int lock = lock_on(path);

	if (lock == F_UNLCK || (lock == F_RDLCK && disk->base.opts.shared))
		return 0;
	return nvl_fail(
		err, EBUSY,
		"filename '%.300s' overlaps '%.300s', which is in use by another disk or program; " REMEDY,
		disk->base.opts.filename, path);
}

static int check_layers_below(const struct nvl_file_disk *disk, struct nvl_error *err)
{
	char node[PATH_MAX];
	int rc = 0;

	for (unsigned i = 1; !rc && i < disk->extents.count; i++) {
		const struct nvl_extent *extent = &disk->extents.at[i];

		if (extent->path)
			rc = refuse_if_locked(disk, extent->path, err);
		else if (!extent->layer.inode &&
			 nvl_layer_find_node(extent->layer.device, node, sizeof(node)))
			rc = refuse_if_locked(disk, node, err);
	}
	return rc;
}

static bool rests_on(const struct nvl_extents *extents, struct nvl_layer_id layer)
{
	for (unsigned i = 0; i < extents->count; i++)
		if (nvl_layer_is(extents->at[i].layer, layer))
			return true;
	return false;
}

/* Checks a device that is above the disk, or beside it on a common layer. A loop device does not claim what
 * it is attached to, so the kernel would not tell that the disk is mounted through one. */
static int check_device(const struct nvl_file_disk *disk, const char *directory, bool is_loop,
			struct nvl_error *err)
{
	const struct nvl_bdev_opts *opts = &disk->base.opts;
	struct nvl_extents its = { 0 };
	struct nvl_layer_id device;
	char node[PATH_MAX];

	if (!nvl_layer_read_device(directory, &device) || rests_on(&disk->extents, device))
		return 0;
	nvl_extents_find(&its, device, NULL);

	bool overlaps = nvl_extents_overlap(&disk->extents, &its);
	bool is_above = rests_on(&its, disk->extents.at[0].layer);
	bool has_node = overlaps && nvl_layer_find_node(device.device, node, sizeof(node));

	nvl_extents_free(&its);
	if (is_loop && is_above && !(opts->shared && has_node && lock_on(node) == F_RDLCK))
		return nvl_fail(err, EBUSY, "filename '%s' is in use as /dev%s; detach that first",
				opts->filename, strrchr(directory, '/'));
	return has_node && !opts->readonly ? refuse_if_locked(disk, node, err) : 0;
}

static int check_devices(const struct nvl_file_disk *disk, const char *pattern, struct nvl_error *err)
{
	glob_t found;
	int rc = 0;

	glob(pattern, 0, NULL, &found);
	for (size_t i = 0; !rc && i < found.gl_pathc; i++)
		rc = check_device(disk, found.gl_pathv[i], false, err);
	globfree(&found);
	return rc;
}

/* A partition is a directory in that of its disk, with a name that ends in a digit. */
static int check_partitions(const struct nvl_file_disk *disk, dev_t device, struct nvl_error *err)
{
	char pattern[64];

	snprintf(pattern, sizeof(pattern), "/sys/dev/block/%u:%u/*[0-9]", major(device), minor(device));
	return check_devices(disk, pattern, err);
}

static int check_loops(const struct nvl_file_disk *disk, struct nvl_error *err)
{
	struct nvl_layer_id backing, loop;
	char path[PATH_MAX];
	glob_t loops;
	int rc = 0;

	glob("/sys/block/loop*", 0, NULL, &loops);
	for (size_t i = 0; !rc && i < loops.gl_pathc; i++) {
		const char *directory = loops.gl_pathv[i];

		if (!nvl_layer_read_backing(directory, &backing, path) ||
		    (backing.inode && !rests_on(&disk->extents, backing)))
			continue;
		rc = check_device(disk, directory, true, err);
		if (!rc && nvl_layer_read_device(directory, &loop))
			rc = check_partitions(disk, loop.device, err);
	}
	globfree(&loops);
	return rc;
}

/* LVM never maps a sector twice, and may have thousands of volumes on one device. */
static bool is_logical_volume(const struct nvl_file_disk *disk)
{
	dev_t device = disk->extents.at[0].layer.device;
	char uuid[256];

	return nvl_text_read_file(uuid, sizeof(uuid), "/sys/dev/block/%u:%u/dm/uuid", major(device),
				  minor(device)) &&
	       !strncmp(uuid, "LVM-", strlen("LVM-"));
}

static int check_other_users_of_devices(const struct nvl_file_disk *disk, struct nvl_error *err)
{
	bool checks_holders = disk->is_device && !is_logical_volume(disk);
	char holders[64];
	int rc = 0;

	for (unsigned i = 0; !rc && i < disk->extents.count; i++) {
		const struct nvl_extent *extent = &disk->extents.at[i];
		dev_t device = extent->layer.device;

		if (extent->layer.inode || extent->kind == NVL_EXTENT_WITHIN)
			continue;
		rc = check_partitions(disk, device, err);
		snprintf(holders, sizeof(holders), "/sys/dev/block/%u:%u/holders/*", major(device),
			 minor(device));
		if (!rc && checks_holders)
			rc = check_devices(disk, holders, err);
	}
	return rc;
}

static int find_extents(struct nvl_file_disk *disk, const struct statx *about, struct nvl_error *err)
{
	const struct nvl_bdev_opts *opts = &disk->base.opts;

	nvl_extents_find(&disk->extents, nvl_layer_id_of(about), opts->filename);
	if (disk->extents.error == E2BIG)
		return nvl_fail(err, E2BIG, "filename '%s' is made of more than %u pieces of other devices",
				opts->filename, NVL_EXTENTS_MAX);
	return disk->extents.error ? nvl_fail_no_memory(err) : 0;
}

int nvl_file_keep_extents(struct nvl_file_disk *disk, const struct statx *about, struct nvl_error *err)
{
	int rc = find_extents(disk, about, err);

	if (rc || disk->base.opts.readonly)
		return rc;
	pthread_mutex_lock(&writers_lock);
	nvl_list_append(&writers, &disk->writer_link);
	pthread_mutex_unlock(&writers_lock);
	return 0;
}

int nvl_file_claim_extents(struct nvl_file_disk *disk, const struct statx *about, struct nvl_error *err)
{
	int rc = find_extents(disk, about, err);

	if (rc)
		return rc;
	if (disk->base.opts.readonly)
		return disk->is_device ? 0 : check_loops(disk, err);
	rc = join_writers(disk, err);
	if (!rc)
		rc = check_layers_below(disk, err);
	if (!rc)
		rc = check_loops(disk, err);
	return rc ? rc : check_other_users_of_devices(disk, err);
}

void nvl_file_release_extents(struct nvl_file_disk *disk)
{
	pthread_mutex_lock(&writers_lock);
	nvl_list_remove(&disk->writer_link);
	pthread_mutex_unlock(&writers_lock);
	nvl_extents_free(&disk->extents);
}

void nvl_file_swap_extents(struct nvl_file_disk *one, struct nvl_file_disk *other)
{
	pthread_mutex_lock(&writers_lock);

	struct nvl_extents extents = one->extents;

	one->extents = other->extents;
	other->extents = extents;
	pthread_mutex_unlock(&writers_lock);
}
