/* The state and functions that disk.c, submitter.c and io.c share. */
#pragma once

#include "rbd/session.h"

#define NVL_RBD_SECTOR 512U

struct nvl_rbd_disk {
	struct nvl_bdev base;
	struct nvl_rbd_opts opts;
	struct nvl_rbd_image_spec spec; /* the disk holds a reference to its cluster */
	struct nvl_workers submitter;
	uint64_t reopen_failed_at; /* only the submitter uses it */
	bool is_fenced;		   /* any thread may set it, and the submitter clears it */

	/* The lock guards the fields below. Take it before the membership's lock. Only the submitter changes
	 * `session` and `generation`, so it may read those two without the lock. */
	pthread_mutex_t lock;
	struct nvl_rbd_session *session; /* NULL while the image is being reopened, or if that has failed */
	unsigned generation;		 /* counts the sessions */
	struct nvl_list writes;		 /* the writes that have been passed to Ceph */
	bool is_closing, health_check_is_queued;
	struct nvl_bdev_io health_check; /* a job for the submitter; only its link and channel are used */
};

/* The state of an I/O, which is kept in its scratch space. An I/O takes one or more steps, and each step is
 * one call to Ceph. */
struct nvl_rbd_progress {
	struct nvl_list link; /* in the submitter's queue, or in the disk's `writes` */
	uint64_t bytes_done, step_bytes, mismatch_at;
	unsigned generation;  /* of the session in which the last step began */
	bool was_fenced;      /* the last step failed because this gateway is on the blocklist */
	uint8_t phase, tries; /* for Compare and Write only */
};
_Static_assert(sizeof(struct nvl_rbd_progress) <= sizeof(((struct nvl_bdev_io *)0)->scratch), "it must fit");

static inline struct nvl_rbd_disk *nvl_rbd_disk_of(const struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct nvl_rbd_disk, base);
}

static inline struct nvl_rbd_progress *nvl_rbd_progress_of(struct nvl_bdev_io *io)
{
	return (struct nvl_rbd_progress *)io->scratch;
}

/* The disk must have an open session. */
void nvl_rbd_submitter_start(struct nvl_rbd_disk *disk);

/* The disk must have no I/O in flight. If the submitter is waiting for Ceph, that wait is cancelled. */
void nvl_rbd_submitter_stop(struct nvl_rbd_disk *disk);

/* For assertions only. */
bool nvl_rbd_on_submitter(const struct nvl_rbd_disk *disk);

/* Has the submitter find out whether the image can be reached, and tell the hosts of any change. The check
 * repeats itself until it succeeds. Any thread may call this. */
void nvl_rbd_queue_health_check(struct nvl_rbd_disk *disk);

/* The first passes an I/O to the submitter, and the second back to its reactor. Any thread may call them. */
void nvl_rbd_queue(struct nvl_bdev_io *io);
void nvl_rbd_complete(struct nvl_bdev_io *io, uint16_t status);

/* Only the submitter calls this. When the step ends, the I/O completes. It is queued again instead if it
 * needs another step, or if this gateway has been fenced. */
void nvl_rbd_begin_step(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io);

/* Returns true if the current session has passed a write to Ceph whose host has since disconnected. */
bool nvl_rbd_has_orphans(struct nvl_bdev *bdev);
