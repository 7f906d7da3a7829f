#include "bdev/file_unplug.h"

#include "bdev/file.h"
#include "env/env.h"
#include "util/clock.h"
#include "util/log.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define PERIOD (2 * SEC)
#define SYSFS_DEVICES "/sys/dev/block"

struct device {
	struct nvl_list link, plugs;
	dev_t number;
	bool is_removed;
};

/* One disk's use of one device. */
struct nvl_plug {
	struct nvl_list link;
	struct nvl_plugs *owner;
	struct device *device;
};

/* The first lock is held while the thread is started or stopped. The second guards the rest. */
static pthread_mutex_t thread_lock = PTHREAD_MUTEX_INITIALIZER, lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t emptied = PTHREAD_COND_INITIALIZER, attempt_ended = PTHREAD_COND_INITIALIZER;
static struct nvl_list devices = { &devices, &devices };
static pthread_t thread;
static bool has_thread;
static struct nvl_plugs *reopening;

/* Returns 0 or an errno value. */
static int find_in_sysfs(dev_t number, const char *entry)
{
	char path[64];

	snprintf(path, sizeof(path), SYSFS_DEVICES "/%u:%u/%s", major(number), minor(number), entry);
	return access(path, F_OK) ? errno : 0;
}

/* Only hardware has the link `device`. */
static bool is_at_bottom(dev_t number)
{
	return !find_in_sysfs(number, "device");
}

static bool lacks_a_device(const struct nvl_plugs *plugs, const struct nvl_extents *extents)
{
	bool has_bottom = false;

	for (const struct nvl_extent *extent = extents->at; extent < extents->at + extents->count; extent++) {
		if (extent->layer.inode)
			continue;
		if (extent->kind != NVL_EXTENT_WITHIN && find_in_sysfs(extent->layer.device, "") == ENOENT)
			return true;
		has_bottom |= is_at_bottom(extent->layer.device);
	}
	return plugs->had_bottom && !has_bottom;
}

/* The layers are looked at anew, because LVM or md may have moved the data before the device was removed, and
 * dm-multipath may get new paths afterwards. */
static void judge(struct nvl_plugs *plugs)
{
	struct nvl_bdev *bdev = plugs->bdev;
	struct nvl_extents extents = { 0 };

	nvl_extents_find(&extents, plugs->top, bdev->opts.filename);

	bool is_gone = extents.error ? plugs->is_gone : lacks_a_device(plugs, &extents);

	nvl_extents_free(&extents);
	if (is_gone == plugs->is_gone)
		return;
	plugs->is_gone = is_gone;
	if (is_gone)
		nvl_log(NVL_LOG_ERROR, "bdev '%s': the device under '%s' has been removed; its I/O fails",
			bdev->opts.name, bdev->opts.filename);
	else
		nvl_notice("bdev '%s' has a device again", bdev->opts.name);
	nvl_bdev_set_availability(bdev, is_gone ? NVL_BDEV_GONE : NVL_BDEV_BACK);
}

static bool is_removed(struct device *device)
{
	nvl_assert_locked(&lock);
	if (!device->is_removed)
		device->is_removed =
			find_in_sysfs(device->number, "") == ENOENT && !access(SYSFS_DEVICES, F_OK);
	return device->is_removed;
}

static void check_device(struct device *device)
{
	bool is_missing = is_removed(device);

	if (!is_missing)
		return;
	nvl_list_for_each(plug, &device->plugs, struct nvl_plug, link)
		judge(plug->owner);
}

static struct device *find_or_add(dev_t number)
{
	nvl_list_for_each(known, &devices, struct device, link)
		if (known->number == number && !known->is_removed)
			return known;

	struct device *device = calloc(1, sizeof(*device));

	if (!device)
		return NULL;
	device->number = number;
	nvl_list_init(&device->plugs);
	nvl_list_append(&devices, &device->link);
	return device;
}

static void add_plug(struct nvl_plugs *plugs, dev_t number)
{
	struct nvl_plug *plug = &plugs->at[plugs->count];

	*plug = (struct nvl_plug){ .owner = plugs, .device = find_or_add(number) };
	if (!plug->device)
		return;
	nvl_list_append(&plug->device->plugs, &plug->link);
	plugs->had_bottom |= is_at_bottom(number);
	plugs->count++;
}

static void add_plugs(struct nvl_plugs *plugs, const struct nvl_extents *extents)
{
	plugs->top = extents->at[0].layer;
	for (unsigned i = 0; plugs->at && i < extents->count; i++)
		if (!extents->at[i].layer.inode && !find_in_sysfs(extents->at[i].layer.device, ""))
			add_plug(plugs, extents->at[i].layer.device);
}

static void remove_plugs(struct nvl_plug *at, unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		struct device *device = at[i].device;

		nvl_list_remove(&at[i].link);
		if (nvl_list_empty(&device->plugs)) {
			nvl_list_remove(&device->link);
			free(device);
		}
	}
	free(at);
}

/* A device that has gone again at once is watched all the same, so that the disk is tried again. */
static void watch_new_device(struct nvl_plugs *plugs, const struct nvl_extents *extents)
{
	struct nvl_plug *old = plugs->at, *fresh = calloc(extents->count + 1, sizeof(*fresh));
	unsigned old_count = plugs->count;

	if (!fresh)
		return;
	plugs->at = fresh;
	plugs->count = 0;
	plugs->had_bottom = false;
	add_plugs(plugs, extents);
	if (!plugs->count)
		add_plug(plugs, plugs->top.device);
	remove_plugs(old, old_count);
	judge(plugs);
}

/* A mapping or a file system stays when a device below it goes, so only the disk's own device comes anew. */
static struct nvl_plugs *next_to_reopen(uint64_t round)
{
	nvl_list_for_each(device, &devices, struct device, link) {
		if (!device->is_removed)
			continue;
		nvl_list_for_each(plug, &device->plugs, struct nvl_plug, link) {
			struct nvl_plugs *plugs = plug->owner;

			if (plugs->is_gone && !plugs->is_held && plugs->tried_in != round &&
			    !plugs->top.inode && find_in_sysfs(plugs->top.device, "") == ENOENT)
				return plugs;
		}
	}
	return NULL;
}

/* The lock is released meanwhile, since a device that has just come may be slow to answer. */
static void reopen_disks(uint64_t round)
{
	while ((reopening = next_to_reopen(round))) {
		struct nvl_plugs *plugs = reopening;
		struct nvl_file_disk *disk = nvl_file_of(plugs->bdev);

		plugs->tried_in = round;
		pthread_mutex_unlock(&lock);

		bool is_open = nvl_file_reopen(disk);

		pthread_mutex_lock(&lock);
		if (is_open)
			watch_new_device(plugs, &disk->extents);
		pthread_cond_broadcast(&attempt_ended);
	}
}

static void *watch_devices(NVL_UNUSED void *arg)
{
	pthread_mutex_lock(&lock);
	for (uint64_t round = 1; !nvl_list_empty(&devices); round++) {
		struct timespec next = nvl_timespec(nvl_clock_now() + PERIOD);

		pthread_cond_clockwait(&emptied, &lock, CLOCK_MONOTONIC, &next);
		nvl_list_for_each(device, &devices, struct device, link)
			check_device(device);
		reopen_disks(round);
	}
	pthread_mutex_unlock(&lock);
	return NULL;
}

/* Without the thread, a removal is still noticed at the first I/O that fails. */
void nvl_plugs_watch(struct nvl_plugs *plugs, struct nvl_bdev *bdev, const struct nvl_extents *extents)
{
	plugs->bdev = bdev;
	plugs->at = calloc(extents->count + 1, sizeof(*plugs->at));
	pthread_mutex_lock(&thread_lock);
	pthread_mutex_lock(&lock);
	add_plugs(plugs, extents);
	/* Its device was removed before an upgrade. No device has the number 0, so that stands for it. */
	if (plugs->at && plugs->is_gone) {
		add_plug(plugs, 0);
		plugs->had_bottom = true;
		nvl_bdev_set_availability(bdev, NVL_BDEV_GONE);
	}
	plugs->is_watched = plugs->count;
	pthread_mutex_unlock(&lock);
	if (plugs->is_watched && !has_thread)
		has_thread = !nvl_env_start_thread(&thread, "nvl-unplug", watch_devices, NULL);
	pthread_mutex_unlock(&thread_lock);
}

bool nvl_plugs_hold(struct nvl_plugs *plugs, uint64_t deadline)
{
	struct timespec end = nvl_timespec(deadline);

	pthread_mutex_lock(&lock);
	plugs->is_held = true;
	while (reopening == plugs &&
	       pthread_cond_clockwait(&attempt_ended, &lock, CLOCK_MONOTONIC, &end) != ETIMEDOUT)
		continue;

	bool is_still = reopening != plugs;

	pthread_mutex_unlock(&lock);
	return is_still;
}

void nvl_plugs_let_go(struct nvl_plugs *plugs)
{
	pthread_mutex_lock(&lock);
	plugs->is_held = false;
	pthread_mutex_unlock(&lock);
}

void nvl_plugs_unwatch(struct nvl_plugs *plugs)
{
	while (!nvl_plugs_hold(plugs, nvl_clock_now() + PERIOD))
		continue;
	pthread_mutex_lock(&thread_lock);
	pthread_mutex_lock(&lock);
	remove_plugs(plugs->at, plugs->count);

	bool stops = has_thread && nvl_list_empty(&devices);

	if (stops)
		pthread_cond_signal(&emptied);
	pthread_mutex_unlock(&lock);
	if (stops) {
		pthread_join(thread, NULL);
		has_thread = false;
	}
	pthread_mutex_unlock(&thread_lock);
	*plugs = (struct nvl_plugs){ 0 };
}

bool nvl_plugs_are_pulled(struct nvl_plugs *plugs)
{
	if (!plugs->is_watched)
		return false;

	bool is_suspect = false;

	pthread_mutex_lock(&lock);
	for (unsigned i = 0; i < plugs->count; i++)
		is_suspect |= is_removed(plugs->at[i].device);
	if (is_suspect && !plugs->is_gone)
		judge(plugs);

	bool is_gone = plugs->is_gone;

	pthread_mutex_unlock(&lock);
	return is_gone;
}
