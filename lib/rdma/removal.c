/* Letting go of an RDMA device that has been removed.
 *
 * The kernel may wait until every process has closed the device. But librdmacm keeps all devices open, closes
 * a removed one only when it lists them, and never closes the machine's last. It tells of a removal only
 * through a connection. So while it has any device open, a thread looks now and then whether that is still
 * there. */
#include "rdma/domain.h"

#include "env/env.h"
#include "util/clock.h"
#include "util/log.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define PERIOD (2 * SEC)
#define DEVICES_MAX 256U

/* librdmacm may free its own struct at any time, from any thread. */
struct device {
	int cmd_fd, async_fd;
	dev_t number;
	ino_t inode;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct device devices[DEVICES_MAX];
static unsigned device_count;
static bool has_thread;

/* The descriptors are replaced by /dev/null. Their numbers stay valid for the library to close later, and
 * every command on them fails. */
void nvl_rdma_release_fds(int cmd_fd, int async_fd)
{
	int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);

	if (nothing < 0)
		return;
	dup3(nothing, async_fd, O_CLOEXEC);
	dup3(nothing, cmd_fd, O_CLOEXEC);
	close(nothing);
}

static bool is_open(const struct device *device)
{
	struct stat status;

	return !fstat(device->cmd_fd, &status) && S_ISCHR(status.st_mode) &&
	       status.st_rdev == device->number && status.st_ino == device->inode;
}

static bool is_removed(const struct device *device)
{
	char path[64];

	snprintf(path, sizeof(path), "/sys/dev/char/%u:%u", major(device->number), minor(device->number));
	return access(path, F_OK) && errno == ENOENT && !access("/sys/dev/char", F_OK);
}

static void remember(const struct ibv_context *verbs)
{
	struct stat status;

	for (unsigned i = 0; i < device_count; i++)
		if (devices[i].cmd_fd == verbs->cmd_fd)
			return;
	if (device_count < DEVICES_MAX && !fstat(verbs->cmd_fd, &status) && S_ISCHR(status.st_mode))
		devices[device_count++] =
			(struct device){ verbs->cmd_fd, verbs->async_fd, status.st_rdev, status.st_ino };
}

/* Whoever still has a domain on a removed device releases that device with the domain. */
static void sweep(void)
{
	struct ibv_context **listed = rdma_get_devices(NULL);
	unsigned kept = 0;

	for (const struct device *device = devices; device < devices + device_count; device++) {
		if (is_open(device) && is_removed(device) && !nvl_rdma_has_domain_on(device->cmd_fd))
			nvl_rdma_release_fds(device->cmd_fd, device->async_fd);
		if (is_open(device))
			devices[kept++] = *device;
	}
	device_count = kept;
	for (struct ibv_context **verbs = listed; verbs && *verbs; verbs++)
		remember(*verbs);
	if (listed)
		rdma_free_devices(listed);
}

/* Returns whether any device is still open. */
static bool look(void)
{
	bool has_changed = false;

	pthread_mutex_lock(&lock);
	for (unsigned i = 0; i < device_count; i++)
		has_changed |= is_removed(&devices[i]);
	if (has_changed)
		sweep();

	bool goes_on = has_thread = device_count;

	pthread_mutex_unlock(&lock);
	return goes_on;
}

static void *watch(NVL_UNUSED void *arg)
{
	do
		nvl_clock_sleep(PERIOD);
	while (look());
	return NULL;
}

void nvl_rdma_forget_removed_devices(void)
{
	pthread_mutex_lock(&lock);
	sweep();
	pthread_mutex_unlock(&lock);
}

void nvl_rdma_watch_idle_devices(void)
{
	pthread_t thread;

	pthread_mutex_lock(&lock);
	sweep();
	if (device_count && !has_thread) {
		has_thread = !nvl_env_start_thread(&thread, "nvl-rdma-idle", watch, NULL);
		if (has_thread)
			pthread_detach(thread);
		else
			nvl_warn_limited("cannot start a thread, so the removal of an RDMA device may wait "
					 "for nvlane");
	}
	pthread_mutex_unlock(&lock);
}
