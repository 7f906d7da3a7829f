/* The state and functions that the files of a Ceph disk share. */
#pragma once

#include "rbd/session.h"

#define NVL_RBD_SECTOR 512U
/* The result of a Compare and Write that cannot be done as one step. Ceph never gives this error. */
#define NVL_RBD_NOT_ATOMIC (-EDOM)

/* A job for the submitter that is not an I/O. Only the link and the channel of `io` are used. */
struct nvl_rbd_job {
	struct nvl_bdev_io io;
	bool is_queued;
};

/* See long_pair.c. */
struct nvl_rbd_split_pair {
	struct nvl_bdev_io *io; /* NULL if there is none; it changes under the disk's lock */
	uint64_t offset, len;
	char *buffer; /* for the read */
};

struct nvl_rbd_disk {
	struct nvl_bdev base;
	struct nvl_rbd_opts opts;
	struct nvl_rbd_image_spec spec; /* the disk holds a reference to its cluster */
	struct nvl_workers submitter;
	struct nvl_timer idle_timer; /* on the first reactor */
	uint64_t reopen_failed_at;   /* only the submitter uses it */
	bool is_fenced;		     /* any thread may set it, and the submitter clears it */
	bool compares_one_sector;    /* librbd has refused a longer Compare and Write */

	/* Only the submitter uses these two. */
	struct nvl_list waiting; /* the writes that may not begin yet */
	uint64_t last_asked_at;	 /* the time of the latest question that one of them waits for, or 0 */
	struct nvl_origin_watcher origin_watcher;
	struct nvl_rbd_split_pair split_pair;

	/* The lock guards the fields below. Take it before the membership's lock. Only the submitter changes
	 * `session` and `generation`, so it may read those two without the lock. */
	pthread_mutex_t lock;
	struct nvl_rbd_session *session; /* NULL while the image is being reopened, or if that has failed */
	unsigned generation;		 /* counts the sessions */
	struct nvl_list writes;		 /* the writes that have been passed to Ceph */
	bool is_closing;
	struct nvl_rbd_job health_check, idle_check, review;

	/* For an upgrade, the control thread sets the first and clears the second. The submitter then closes
	 * the session, and sets the second. */
	bool must_leave, is_out;
	bool has_left; /* so it has no session although it has not been fenced; only the submitter uses it */
};

enum nvl_rbd_pair_phase {
	NVL_PAIR_BY_LIBRBD, /* the whole command is given to librbd */

	/* A split pair waits for the earlier writes to its blocks, reads them, and writes. */
	NVL_PAIR_DRAINING,
	NVL_PAIR_READING,
	NVL_PAIR_COMPARED,
	NVL_PAIR_WRITING,

	/* Beside a legacy member, librbd first compares one sector and rewrites it unchanged. That takes the
	 * image's lock and creates the object, with the data of a clone's parent and the copies that
	 * snapshots need. The whole command then goes directly to the object. */
	NVL_PAIR_FIRST_SECTOR,
	NVL_PAIR_ON_OBJECT,
};

/* The state of an I/O, which is kept in its scratch space. An I/O takes one or more steps, and each step is
 * one call to Ceph. */
struct nvl_rbd_progress {
	struct nvl_list link; /* in the submitter's queue, or in the disk's `waiting` or `writes` */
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

static inline bool nvl_rbd_is_orphan(const struct nvl_bdev_io *io)
{
	return io->is_orphan && nvl_load(*io->is_orphan);
}

/* The submitter, in submitter.c. */

/* The disk must have an open session. */
void nvl_rbd_submitter_start(struct nvl_rbd_disk *disk);

/* The disk must have no I/O in flight. If the submitter is waiting for Ceph, that wait is cancelled. */
void nvl_rbd_submitter_stop(struct nvl_rbd_disk *disk);

/* For assertions only. */
bool nvl_rbd_on_submitter(const struct nvl_rbd_disk *disk);

/* Has the submitter find out whether the image can be reached, and tell the hosts of any change. The check
 * repeats itself until it succeeds. Any thread may call this. */
void nvl_rbd_queue_health_check(struct nvl_rbd_disk *disk);

/* The same, but only if there is a sign that Ceph is away. */
void nvl_rbd_queue_idle_check(struct nvl_rbd_disk *disk);

/* Has the submitter call nvl_rbd_review. Any thread may call these; the second needs the disk's lock. */
void nvl_rbd_queue_review(struct nvl_rbd_disk *disk);
void nvl_rbd_queue_review_locked(struct nvl_rbd_disk *disk);

/* Steps, in io.c. */

/* The first passes an I/O to the submitter, and the second back to its reactor. Any thread may call them. */
void nvl_rbd_queue(struct nvl_bdev_io *io);
void nvl_rbd_complete(struct nvl_bdev_io *io, uint16_t status);

/* Only the submitter calls this. When the step ends, the I/O completes. It is queued again instead if it
 * needs another step, or if this gateway has been fenced. */
void nvl_rbd_begin_step(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io);

/* Any thread calls this with the step's result. */
void nvl_rbd_end_step(struct nvl_bdev_io *io, ssize_t result);

/* After an error, the caller must end the step. */
int nvl_rbd_begin_in_librbd(const struct nvl_rbd_image *image, struct nvl_bdev_io *io);

/* Admitting writes, in admission.c. */

/* Begins the write's next step, now or during a later review. */
void nvl_rbd_admit(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io);
void nvl_rbd_end_write(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io);

/* Tries the waiting writes again, and hands the write token over if that is due. */
void nvl_rbd_review(struct nvl_rbd_disk *disk);
void nvl_rbd_fail_waiting_writes(struct nvl_rbd_disk *disk, uint16_t status);

/* Returns true if the current session has passed a write to Ceph whose host has since disconnected. */
bool nvl_rbd_has_orphans(struct nvl_bdev *bdev);

/* Compare and Write of over one sector, in long_pair.c. Only the last of these runs on any thread. */

bool nvl_rbd_is_long_pair(const struct nvl_rbd_disk *disk, const struct nvl_bdev_io *io);
bool nvl_rbd_waits_for_split_pair(const struct nvl_rbd_disk *disk, const struct nvl_bdev_io *io);
/* After an error, the caller must end the step. */
int nvl_rbd_begin_long_pair(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io);
void nvl_rbd_advance_split_pair(struct nvl_rbd_disk *disk);
/* Returns false if the result of the pair's last step is final. */
bool nvl_rbd_pair_needs_another_step(struct nvl_bdev_io *io, ssize_t result);
