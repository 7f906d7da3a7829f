/* Sending without a copy, and choosing for each send whether that is worth it.
 *
 * Such a send holds its buffers, the pages that a disk has lent it, and a copy of its headers, until the
 * kernel reports that it has finished with them. That may be after the request has ended, or even after the
 * socket has been closed. Until then all of it is charged to the pool's budget, and a send for which the
 * budget has no room copies instead. */
#pragma once

#include "reactor/reactor.h"
#include "sock/gather.h"

struct nvl_sock;
struct nvl_sock_group;

enum nvl_send_way {
	NVL_SEND_COPIED,
	NVL_SEND_PINNED,     /* the kernel pins the pages for this one send */
	NVL_SEND_REGISTERED, /* from a window; see windows.h */
	NVL_SEND_WAYS
};
extern const char *const nvl_send_way_names[];

/* A send that the kernel may still read from. The struct is stored in the pool buffer `self`. */
struct nvl_held_send {
	struct nvl_list link;
	struct nvl_flight *flight;
	struct nvl_buf *self;
	struct nvl_window *window; /* NULL unless it is sent from registered memory */
	uint8_t *headers;
	size_t headers_len, charge;
	uint32_t number, buf_count, lent_count;
	uint8_t account;
	bool has_result, is_empty; /* it is empty if the kernel took none of its bytes */
	bool is_reported, was_copied;
	struct nvl_buf *bufs[]; /* followed by `lent_count` of struct nvl_lent */
};

static inline struct nvl_lent *nvl_held_send_lent(struct nvl_held_send *send)
{
	return (struct nvl_lent *)&send->bufs[send->buf_count];
}

/* The held sends of one socket. It outlives the socket until the kernel has reported them all. */
struct nvl_flight {
	struct nvl_list sends; /* oldest first */
	unsigned count;
	struct nvl_list link; /* on its group's list once the socket is closed */
	struct nvl_sock_group *group;
	struct nvl_sock *sock; /* NULL once that is closed */
	int fd;
	unsigned references; /* one for the socket, and one for the sends of a closed socket */
};

/* The zero-copy state of one socket. */
struct nvl_zerocopy {
	struct nvl_flight *flight;     /* NULL until its first such send */
	struct nvl_held_send *current; /* the send that is under way, or NULL if that one copies */
	uint64_t paused_until;	       /* it copies until then; for ever if zero-copy is off */
	uint32_t next_number;	       /* counts as the kernel does for MSG_ZEROCOPY, and wraps */
	uint32_t first_number;	       /* earlier programs made the sends before it; see handover.h */
	uint8_t copied_in_a_row;
	bool is_proven;	 /* the kernel has reported a send that it did not copy after all */
	bool is_leaving; /* it waits to move to another reactor */
	bool skips_next;
	bool has_old_sends;	     /* the socket comes from an earlier program */
	struct nvl_task *on_release; /* set by the owner, or NULL: deferred whenever a send is released */
};

/* The zero-copy state of one socket group. */
struct nvl_zerocopy_group {
	enum nvl_send_way best;	 /* that its kernel offers; the implementation's `create` sets it */
	struct nvl_list flights; /* of closed sockets */
	struct nvl_timer timer;
	uint64_t sends;
	uint64_t bytes[NVL_SEND_WAYS];
};

void nvl_zerocopy_init_group(struct nvl_sock_group *group);
void nvl_zerocopy_destroy_group(struct nvl_sock_group *group);

void nvl_zerocopy_open(struct nvl_sock *sock);

/* The kernel's reports go to the reactor that sent, so a socket cannot move while it has held sends. Returns
 * whether it can move now. If not, it makes no more such sends while `wants_to` stays true. */
bool nvl_zerocopy_prepare_move(struct nvl_sock *sock, bool wants_to);

/* Closes the descriptor, either now or when the kernel has reported every send. */
void nvl_zerocopy_close(struct nvl_sock *sock);

/* Returns NULL if the send should copy. Otherwise `gather` now names only memory that the result holds, and
 * nvl_zerocopy_note_result must follow in the same turn. */
struct nvl_held_send *nvl_zerocopy_prepare(struct nvl_sock *sock, struct nvl_gather *gather);
void nvl_zerocopy_note_result(struct nvl_sock *sock, ssize_t result);

/* For the implementations: the kernel has finished with the send's memory. They also call this if the kernel
 * has refused the send and will not report it. The call may come before nvl_zerocopy_note_result. */
void nvl_zerocopy_note_report(struct nvl_held_send *send, bool was_copied);

/* In error_queue.c: reads the reports of sends with MSG_ZEROCOPY. `flight` may be NULL. */
void nvl_zerocopy_read_error_queue(struct nvl_flight *flight);
/* Also there: empties the error queue of a socket that awaits no report there. Any report in it is of an
 * earlier program's send, and would keep the socket ready for ever. */
void nvl_zerocopy_drop_old_reports(struct nvl_sock *sock);

/* The next two are for an owner that sends from memory which is neither a buffer nor lent. That memory must
 * not change while the kernel has a send that began before `next_number` reached `number`. */
static inline bool nvl_zerocopy_has_send_before(const struct nvl_zerocopy *zerocopy, uint32_t number)
{
	const struct nvl_held_send *oldest =
		zerocopy->flight ? nvl_list_first(&zerocopy->flight->sends, struct nvl_held_send, link)
				 : NULL;

	return oldest && (int32_t)(oldest->number - number) < 0;
}

/* Must follow the close of an outgoing socket, on a thread that may block. Waits until the kernel has
 * reported every send, and returns false if that takes longer than `timeout`. */
bool nvl_zerocopy_await_reports(struct nvl_zerocopy *zerocopy, uint64_t timeout);

static inline bool nvl_zerocopy_in_range(uint32_t number, uint32_t first, uint32_t last)
{
	return number - first <= last - first;
}
