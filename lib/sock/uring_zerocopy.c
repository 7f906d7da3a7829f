#include "sock/uring_zerocopy.h"

#include "sock/group.h"

#include <unistd.h>

/* Debian 12's liburing lacks these. */
#define REPORT_USAGE (1U << 3)	/* IORING_SEND_ZC_REPORT_USAGE, Linux 6.2 and the stable releases of 6.1 */
#define USAGE_COPIED (1U << 31) /* IORING_NOTIF_USAGE_ZC_COPIED */
#define CLONE_BUFFERS 30	/* IORING_REGISTER_CLONE_BUFFERS */
#define DST_REPLACE (1U << 1)	/* IORING_REGISTER_DST_REPLACE, Linux 6.13 */

struct clone_buffers {
	uint32_t src_fd, flags, src_off, dst_off, nr, pad[3];
};

/* The kernel refuses a flag that it lacks before it looks at the descriptor. */
static bool takes_flags(struct io_uring *ring, uint16_t flags, uint64_t ignored)
{
	struct msghdr message = { .msg_iov = &(struct iovec){ ring, 1 }, .msg_iovlen = 1 };
	struct io_uring_sqe *sqe = io_uring_get_sqe(ring);
	bool is_taken = false;

	io_uring_prep_sendmsg_zc(sqe, -1, &message, MSG_DONTWAIT);
	sqe->ioprio = flags;
	sqe->user_data = ignored;
	io_uring_submit_and_get_events(ring);
	for (struct io_uring_cqe *cqe; !io_uring_peek_cqe(ring, &cqe); io_uring_cqe_seen(ring, cqe))
		is_taken |= cqe->res == -EBADF;
	return is_taken;
}

enum nvl_send_way nvl_uring_probe_ways(struct io_uring *ring, bool may_register, uint64_t ignored)
{
	if (!takes_flags(ring, REPORT_USAGE, ignored))
		return NVL_SEND_COPIED;
	if (!may_register || !takes_flags(ring, REPORT_USAGE | IORING_RECVSEND_FIXED_BUF, ignored))
		return NVL_SEND_PINNED;
	return io_uring_register_buffers_sparse(ring, NVL_WINDOWS_MAX) ? NVL_SEND_PINNED
								       : NVL_SEND_REGISTERED;
}

/* MSG_EOR keeps the next send out of this one's last packet. From Linux 6.10, sends that share packets are
 * reported together, so on a busy link none would be reported until the last had been acknowledged. */
void nvl_uring_prep_held_send(struct io_uring_sqe *sqe, int fd, const struct msghdr *message,
			      const struct nvl_held_send *send)
{
	io_uring_prep_sendmsg_zc(sqe, fd, message, NVL_SEND_FLAGS | MSG_EOR);
	sqe->ioprio = REPORT_USAGE | (send->window ? IORING_RECVSEND_FIXED_BUF : 0);
	sqe->buf_index = send->window ? send->window->slot : 0;
}

bool nvl_uring_reports_copy(const struct io_uring_cqe *notification)
{
	return (uint32_t)notification->res & USAGE_COPIED;
}

/* Only its own reactor may use a group's ring. So the memory is registered with a ring that is made for the
 * purpose, and the reactor then clones that registration, which takes no time. */
int nvl_uring_pin_window(void *start, size_t size)
{
	int fd = io_uring_setup(1, &(struct io_uring_params){ 0 });
	int rc = fd < 0 ? fd
			: io_uring_register((unsigned)fd, IORING_REGISTER_BUFFERS,
					    &(struct iovec){ start, size }, 1);

	if (rc && fd >= 0)
		close(fd);
	return rc ? rc : fd;
}

static int clone_slots(int from, unsigned from_slot, int to, unsigned to_slot, unsigned count)
{
	struct clone_buffers clone = { .src_fd = (uint32_t)from,
				       .flags = DST_REPLACE,
				       .src_off = from_slot,
				       .dst_off = to_slot,
				       .nr = count };

	return count ? io_uring_register((unsigned)to, CLONE_BUFFERS, &clone, 1) : 0;
}

/* Before Linux 6.19, a clone empties all slots behind those that it fills. So the ring's later slots are
 * first added to the handle's table, and then come back together with the new window. */
int nvl_uring_register_window(struct io_uring *ring, unsigned slot, unsigned end, int handle)
{
	int rc = clone_slots(ring->ring_fd, slot + 1, handle, 1, end - slot - 1);

	return rc ?: clone_slots(handle, 0, ring->ring_fd, slot, end - slot);
}

void nvl_uring_unregister_window(struct io_uring *ring, unsigned slot)
{
	io_uring_register_buffers_update_tag(ring, slot, &(struct iovec){ 0 }, NULL, 1);
}
