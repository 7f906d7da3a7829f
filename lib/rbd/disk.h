/* What the disk's life, in disk.c, and the steps of its I/O, in io.c, share. */
#pragma once

#include "rbd/session.h"

#define NVL_RBD_SECTOR 512U

struct nvl_rbd_disk {
	struct nvl_bdev base;
	struct nvl_rbd_opts opts;
	struct nvl_rbd_place place;
	struct nvl_workers submitter;
	unsigned generation; /* one more with each session */
	uint64_t reopened_at, reopen_failed_at;
	struct nvl_rbd_session *session; /* the submitter's; NULL after a failure to open it again */

	pthread_mutex_t lock; /* for the rest */
	bool is_fenced, is_closing, reopen_is_queued;
	struct nvl_bdev_io reopen_job; /* only its link and channel are used */
};

/* In an I/O's scratch space. */
struct nvl_rbd_progress {
	struct nvl_list link;
	uint64_t done, step, mismatch_at;
	unsigned generation; /* when it was last begun */
	bool met_fence;
	uint8_t way, tries; /* of a write that compares */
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

/* From any thread. */
void nvl_rbd_queue(struct nvl_bdev_io *io);
void nvl_rbd_end(struct nvl_bdev_io *io, uint16_t status);

/* On the submitter. The I/O then ends, or is queued again: for its next step, or because it met a fence. */
void nvl_rbd_begin_step(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io);
