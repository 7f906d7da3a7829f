#include "unit.h"

#include "env/memory.h"
#include "sock/group.h"
#include "sock/uring_zerocopy.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CLONE_BUFFERS 30
#define SLOTS 3U
#define PAGE ((size_t)4 * KIB)

/* Takes the place of liburing's function. A clone then does what it does in Linux 6.15: it empties the slots
 * behind those that it fills. */
int io_uring_register(unsigned fd, unsigned opcode, const void *arg, unsigned nr_args)
{
	long rc = syscall(SYS_io_uring_register, fd, opcode, arg, nr_args);

	if (rc < 0)
		return -errno;
	if (opcode != CLONE_BUFFERS)
		return (int)rc;

	const struct {
		uint32_t src_fd, flags, src_off, dst_off, nr;
	} *clone = arg;
	struct iovec nothing = { 0 };
	struct io_uring_rsrc_update2 update = { .data = (uintptr_t)&nothing, .nr = 1 };

	for (update.offset = clone->dst_off + clone->nr; update.offset < SLOTS; update.offset++)
		syscall(SYS_io_uring_register, fd, IORING_REGISTER_BUFFERS_UPDATE, &update, sizeof(update));
	return 0;
}

static bool is_registered(struct io_uring *ring, int slot, const uint8_t *page)
{
	struct io_uring_cqe *cqe;
	int fd = memfd_create("sink", MFD_CLOEXEC);

	io_uring_prep_write_fixed(io_uring_get_sqe(ring), fd, page, 1, 0, slot);
	io_uring_submit(ring);

	bool is_written = !TEMP_FAILURE_RETRY(io_uring_wait_cqe(ring, &cqe)) && cqe->res == 1;

	io_uring_cq_advance(ring, 1);
	close(fd);
	return is_written;
}

TEST(registering_a_window_keeps_those_in_later_slots)
{
	static uint8_t pages[SLOTS][PAGE] __attribute__((aligned(PAGE)));
	struct io_uring ring;

	if (io_uring_queue_init(4, &ring, 0))
		return; /* io_uring is forbidden here */
	if (nvl_uring_probe_ways(&ring, true, 0) == NVL_SEND_REGISTERED) {
		for (unsigned slot = SLOTS; slot--;) {
			int handle = nvl_uring_pin_window(pages[slot], PAGE);

			CHECK(handle >= 0 && !nvl_uring_register_window(&ring, slot, SLOTS, handle));
			close(handle);
		}
		for (unsigned slot = 0; slot < SLOTS; slot++)
			CHECK(is_registered(&ring, (int)slot, pages[slot]));
	}
	io_uring_queue_exit(&ring);
}

TEST(the_memory_for_a_window_is_present_before_it_is_pinned)
{
	uint8_t *memory = nvl_dma_alloc_run(NVL_BUF_MAX, -1), is_present[NVL_BUF_MAX / PAGE] = { 0 };

	REQUIRE(memory);
	CHECK(!mincore(memory, NVL_BUF_MAX, is_present) && !memchr(is_present, 0, sizeof(is_present)));
	nvl_dma_free(memory, NVL_BUF_MAX);
}

/* The region's references show how many of its windows are left. */
TEST(a_turn_drops_only_one_window)
{
	static struct nvl_reactor reactor;
	static struct nvl_sock_opts opts;
	static struct nvl_sock_group group = { .reactor = &reactor,
					       .impl = &nvl_uring_sockets,
					       .opts = &opts };
	uint64_t claims[SLOTS] = { 0 };
	struct nvl_region region = { .size = SLOTS * NVL_WINDOW_SIZE,
				     .header_claims = claims,
				     .references = 1 };

	region.memory = mmap(NULL, region.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	REQUIRE(region.memory != MAP_FAILED);
	nvl_windows_init(&group);
	for (size_t at = NVL_WINDOW_HEADERS; at < region.size; at += NVL_WINDOW_SIZE) {
		struct nvl_gather gather = nvl_group_gather(&group);

		nvl_gather_note_loan(&gather, &region, region.memory + at, PAGE);
		nvl_gather_data(&gather, region.memory + at, PAGE, NULL);
		nvl_window_get(&group, &gather, &(uint8_t *){ NULL }, 0);
	}
	reactor.now = 60 * SEC;
	for (unsigned left = SLOTS; left; left--, reactor.now += 100 * MSEC) {
		CHECK(region.references == 1 + left);
		nvl_timers_run(&reactor.timers, reactor.now);
	}
	CHECK(region.references == 1);
	nvl_windows_destroy(&group);
	munmap(region.memory, region.size);
}
