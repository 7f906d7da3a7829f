/* uio_pci_generic does one thing for nvlane: when /dev/uioN is closed, also by a crash, it ends the device's
 * DMA. Unlike VFIO it neither keeps a second user out, nor waits for its user before it lets the device go.
 */
#include "env/uio.h"

#include "env/physical.h"
#include "util/text.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <linux/pci_regs.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEVICES_MAX 256U

/* The devices whose registers are mapped. */
static struct nvl_pci_device *mapped[DEVICES_MAX];
static struct sigaction earlier_action;

/* The kernel takes the mapping of a removed device away, and a reactor may still ring a doorbell. Plain
 * memory then takes the mapping's place, until the monitor has noticed the removal. */
static void on_bus_error(int number, siginfo_t *info, void *context)
{
	int saved_errno = errno;

	for (unsigned i = 0; info->si_code > 0 && i < DEVICES_MAX; i++) {
		const struct nvl_pci_device *device = nvl_load(mapped[i]);

		if (!device || (uintptr_t)info->si_addr - (uintptr_t)device->bar0 >= device->bar0_size)
			continue;

		void *memory = mmap((void *)device->bar0, device->bar0_size, PROT_READ | PROT_WRITE,
				    MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);

		errno = saved_errno;
		if (memory != MAP_FAILED)
			return;
	}
	if (earlier_action.sa_flags & SA_SIGINFO) {
		earlier_action.sa_sigaction(number, info, context);
		return;
	}
	sigaction(SIGBUS, &earlier_action, NULL);
	raise(SIGBUS);
}

static void catch_bus_errors(void)
{
	sigaction(SIGBUS, &(struct sigaction){ .sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO },
		  &earlier_action);
}

static bool replace_entry(struct nvl_pci_device *old, struct nvl_pci_device *new)
{
	for (unsigned i = 0; i < DEVICES_MAX; i++)
		if (__atomic_compare_exchange_n(&mapped[i], &(struct nvl_pci_device *){ old }, new, false,
						__ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
			return true;
	return false;
}

static int open_attribute(const struct nvl_pci_device *device, const char *name, int flags)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), NVL_PCI_SYSFS "/%s/%s", device->address, name);
	return open(path, flags | O_CLOEXEC);
}

/* Closing /dev/uioN would end another user's DMA, so this comes before that is opened. A user that takes no
 * lock, such as SPDK, shows by its DMA. */
static int claim(struct nvl_pci_device *device, struct nvl_error *err)
{
	uint16_t command = 0;

	device->fd = open_attribute(device, "config", O_RDWR);
	if (device->fd >= 0)
		device->uio.registers_fd = open_attribute(device, "resource0", O_RDWR);
	if (device->uio.registers_fd < 0)
		return nvl_fail(err, errno,
				"cannot open %s in " NVL_PCI_SYSFS
				": %m; that needs root and a writable /sys",
				device->address);
	if (flock(device->uio.registers_fd, LOCK_EX | LOCK_NB))
		return nvl_fail(err, EBUSY, "the drive at %s is already attached, here or in another process",
				device->address);
	if (pread(device->fd, &command, sizeof(command), PCI_COMMAND) != sizeof(command) ||
	    command & PCI_COMMAND_MASTER)
		return nvl_fail(err, EBUSY,
				"the drive at %s has DMA turned on, so another process seems to have it; if "
				"none has, "
				"reset and bind it again with nvlane-setup" NVL_SETUP_NOTE,
				device->address);
	return 0;
}

static int open_node(struct nvl_pci_device *device, struct nvl_error *err)
{
	char path[PATH_MAX];
	glob_t found;

	snprintf(path, sizeof(path), NVL_PCI_SYSFS "/%s/uio/uio*", device->address);
	if (glob(path, 0, NULL, &found))
		return nvl_fail(err, ENODEV, "%s has just been unbound", device->address);
	snprintf(path, sizeof(path), "%s/name", found.gl_pathv[0]);
	device->uio.binding_fd = open(path, O_RDONLY | O_CLOEXEC);
	snprintf(path, sizeof(path), "/dev%s", strrchr(found.gl_pathv[0], '/'));
	globfree(&found);

	int fd = device->uio.binding_fd < 0 ? -1 : open(path, O_RDWR | O_CLOEXEC);

	device->uio.node_fd = fd < 0 ? -1 : nvl_physical_close_first(fd);
	return device->uio.node_fd < 0 ? nvl_fail(err, errno, "%s: cannot use %s: %m", device->address, path)
				       : 0;
}

static int map_registers(struct nvl_pci_device *device, struct nvl_error *err)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct stat about;
	void *bar0 = fstat(device->uio.registers_fd, &about)
			     ? MAP_FAILED
			     : mmap(NULL, (size_t)about.st_size, PROT_READ | PROT_WRITE, MAP_SHARED,
				    device->uio.registers_fd, 0);

	if (bar0 == MAP_FAILED)
		return nvl_fail(err, errno, "cannot map the registers of %s: %m%s", device->address,
				errno == EPERM ? "; a kernel in lockdown, as under Secure Boot, forbids that"
					       : "");
	device->bar0 = bar0;
	device->bar0_size = (size_t)about.st_size;
	pthread_once(&once, catch_bus_errors);
	if (!replace_entry(NULL, device))
		return nvl_fail(err, ENOSPC, "more than %u drives have no IOMMU", DEVICES_MAX);
	nvl_pci_allow_dma(device, false); /* this also turns the registers on, and interrupts off */
	return 0;
}

int nvl_uio_open(struct nvl_pci_device *device, struct nvl_error *err)
{
	char type[32] = "identity";
	int rc = nvl_physical_check(err);

	if (rc) {
		nvl_error_prefix(err, "%s is bound to " NVL_UIO_DRIVER ": ", device->address);
		return rc;
	}
	if (nvl_text_read_file(type, sizeof(type), NVL_PCI_SYSFS "/%s/iommu_group/type", device->address) &&
	    strcmp(type, "identity") != 0)
		return nvl_fail(
			err, EINVAL,
			"%s is behind an IOMMU, so bind it to vfio-pci with nvlane-setup" NVL_SETUP_NOTE,
			device->address);
	device->is_physical = true;
	device->fd = device->uio.registers_fd = device->uio.binding_fd = device->uio.node_fd = -1;
	rc = claim(device, err);
	if (!rc)
		rc = open_node(device, err);
	if (!rc)
		rc = map_registers(device, err);
	if (rc)
		nvl_uio_close(device);
	return rc;
}

/* The lock goes last. */
void nvl_uio_close(struct nvl_pci_device *device)
{
	const int fds[] = { device->uio.node_fd, device->uio.binding_fd, device->fd,
			    device->uio.registers_fd };

	if (device->bar0) {
		nvl_pci_allow_dma(device, false);
		replace_entry(device, NULL);
		munmap((void *)device->bar0, device->bar0_size);
	}
	for (size_t i = 0; i < NVL_COUNT(fds); i++)
		if (fds[i] >= 0)
			close(fds[i]);
}

/* The attribute vanishes with the binding, and an open one then fails for good. */
bool nvl_uio_is_bound(const struct nvl_pci_device *device)
{
	char name[64];

	return pread(device->uio.binding_fd, name, sizeof(name), 0) >= 0 || errno != ENODEV;
}

bool nvl_uio_reset(const struct nvl_pci_device *device)
{
	int fd = nvl_uio_is_bound(device) ? open_attribute(device, "reset", O_WRONLY) : -1;
	bool is_reset = fd >= 0 && write(fd, "1", 1) == 1;

	if (fd >= 0)
		close(fd);
	return is_reset;
}
