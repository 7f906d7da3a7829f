#include "env/physical.h"

#include "env/pages.h"
#include "env/pins.h"
#include "util/log.h"
#include "util/text.h"

#include <fcntl.h>
#include <liburing.h>
#include <stdlib.h>
#include <unistd.h>

#define PINS_MAX 16384U /* the kernel's limit for one ring */
#define POOL "/sys/kernel/mm/hugepages/hugepages-2048kB/"
#define PAGEMAP_PRESENT (UINT64_C(1) << 63)
#define PAGEMAP_FRAME ((UINT64_C(1) << 55) - 1)

static struct {
	bool is_on;
	const char *obstacle;
	uint64_t size;
	int pagemap_fd;
	struct io_uring ring;
} physical = { .obstacle = "it was not given", .size = UINT64_MAX };

/* The kernel shows a frame of 0 to a process without CAP_SYS_ADMIN. */
static uint64_t look_up(const volatile void *memory)
{
	uint64_t page_size = (uint64_t)getpagesize(), entry = 0;
	off_t at = (off_t)((uintptr_t)memory / page_size * sizeof(entry));

	if (pread(physical.pagemap_fd, &entry, sizeof(entry), at) != sizeof(entry) ||
	    !(entry & PAGEMAP_PRESENT))
		return 0;
	return (entry & PAGEMAP_FRAME) * page_size;
}

static uint64_t count_pages(const char *which)
{
	char text[32];

	return nvl_text_read_file(text, sizeof(text), POOL "%s_hugepages", which) ? strtoull(text, NULL, 10)
										  : 0;
}

/* Returns what is missing, or NULL. */
static const char *open_files(void)
{
	volatile char present = 0;

	physical.pagemap_fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
	if (!look_up(&present))
		return "reading physical addresses needs CAP_SYS_ADMIN";
	if (io_uring_queue_init(1, &physical.ring, 0))
		return "pinning pages needs io_uring";
	if (!io_uring_register_buffers_sparse(&physical.ring, PINS_MAX))
		return NULL;
	io_uring_queue_exit(&physical.ring);
	return "pinning pages needs Linux 5.19";
}

void nvl_physical_start(bool has_hugepages, uint64_t size)
{
	physical.pagemap_fd = -1;
	physical.obstacle = has_hugepages ? open_files() : "it needs free hugepages of 2 MiB";
	if (physical.obstacle) {
		if (physical.pagemap_fd >= 0)
			close(physical.pagemap_fd);
		nvl_warn("--iova-mode pa has no effect: %s", physical.obstacle);
		return;
	}

	uint64_t unused = count_pages("free"), pages = unused - NVL_MIN(unused, count_pages("resv"));

	physical.size = NVL_MIN(NVL_MIN(pages, PINS_MAX) * NVL_HUGE_PAGE, size ?: UINT64_MAX);
	physical.is_on = true;
}

bool nvl_dma_is_physical(void)
{
	return physical.is_on;
}

int nvl_physical_check(struct nvl_error *err)
{
	if (physical.is_on)
		return 0;
	return nvl_fail(err, EPERM, "a drive without an IOMMU needs --iova-mode pa, and %s",
			physical.obstacle);
}

uint64_t nvl_physical_size(void)
{
	return physical.size;
}

static bool set_pin(size_t index, void *page)
{
	struct iovec buffer = { page, page ? NVL_HUGE_PAGE : 0 };

	return index < PINS_MAX &&
	       io_uring_register_buffers_update_tag(&physical.ring, (unsigned)index, &buffer, NULL, 1) == 1;
}

/* Pinning comes first, because it moves a page out of memory that must stay movable. */
uint64_t nvl_physical_pin(size_t index, void *page)
{
	return set_pin(index, page) ? look_up(page) : 0;
}

void nvl_physical_unpin(size_t index)
{
	set_pin(index, NULL);
}

int nvl_pins_descriptor(void)
{
	return physical.is_on ? physical.ring.ring_fd : -1;
}

void nvl_pins_drop_inherited(int fd)
{
	if (fd < 0)
		return;
	io_uring_register((unsigned)fd, IORING_UNREGISTER_BUFFERS, NULL, 0);
	close(fd);
}

/* The kernel releases a dead process's files from the highest descriptor down. */
int nvl_physical_close_first(int fd)
{
	int higher = fcntl(fd, F_DUPFD_CLOEXEC, physical.ring.ring_fd + 1);

	close(fd);
	return higher;
}
