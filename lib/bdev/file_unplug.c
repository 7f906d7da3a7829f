#include "bdev/file_unplug.h"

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
static pthread_cond_t emptied = PTHREAD_COND_INITIALIZER;
static struct nvl_list devices = { &devices, &devices };
static pthread_t thread;
static bool has_thread;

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

static void *watch_devices(NVL_UNUSED void *arg)
{
	pthread_mutex_lock(&lock);
	while (!nvl_list_empty(&devices)) {
		struct timespec next = nvl_timespec(nvl_clock_now() + PERIOD);

		pthread_cond_clockwait(&emptied, &lock, CLOCK_MONOTONIC, &next);
		nvl_list_for_each(device, &devices, struct device, link)
			check_device(device);
	}
	pthread_mutex_unlock(&lock);
	return NULL;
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

/* Without the thread, a removal is still noticed at the first I/O that fails. */
void nvl_plugs_watch(struct nvl_plugs *plugs, struct nvl_bdev *bdev, const struct nvl_extents *extents)
{
	plugs->bdev = bdev;
	plugs->top = extents->at[0].layer;
	plugs->at = calloc(extents->count + 1, sizeof(*plugs->at));
	pthread_mutex_lock(&thread_lock);
	pthread_mutex_lock(&lock);
	for (unsigned i = 0; plugs->at && i < extents->count; i++)
		if (!extents->at[i].layer.inode && !find_in_sysfs(extents->at[i].layer.device, ""))
			add_plug(plugs, extents->at[i].layer.device);
	/* Its device was removed before an upgrade. No device has the number 0, so that stands for it. */
	if (plugs->at && plugs->is_gone) {
		add_plug(plugs, 0);
		plugs->had_bottom = true;
		nvl_bdev_set_availability(bdev, NVL_BDEV_GONE);
	}
	pthread_mutex_unlock(&lock);
	if (plugs->count && !has_thread)
		has_thread = !nvl_env_start_thread(&thread, "nvl-unplug", watch_devices, NULL);
	pthread_mutex_unlock(&thread_lock);
}

void nvl_plugs_unwatch(struct nvl_plugs *plugs)
{
	pthread_mutex_lock(&thread_lock);
	pthread_mutex_lock(&lock);
	for (unsigned i = 0; i < plugs->count; i++) {
		struct device *device = plugs->at[i].device;

		nvl_list_remove(&plugs->at[i].link);
		if (nvl_list_empty(&device->plugs)) {
			nvl_list_remove(&device->link);
			free(device);
		}
	}

	bool stops = has_thread && nvl_list_empty(&devices);

	if (stops)
		pthread_cond_signal(&emptied);
	pthread_mutex_unlock(&lock);
	if (stops) {
		pthread_join(thread, NULL);
		has_thread = false;
	}
	pthread_mutex_unlock(&thread_lock);
	free(plugs->at);
	*plugs = (struct nvl_plugs){ 0 };
}

bool nvl_plugs_are_pulled(struct nvl_plugs *plugs)
{
	if (!plugs->count)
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
