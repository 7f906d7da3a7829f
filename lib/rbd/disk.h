/* What disk.c, submitter.c and io.c share. */
#pragma once

#include "rbd/session.h"

#define NVL_RBD_SECTOR 512U

struct nvl_rbd_disk {
	struct nvl_bdev base;
	struct nvl_rbd_opts opts;
	struct nvl_rbd_place place;
	struct nvl_workers submitter;

	/* The submitter's. */
	struct nvl_rbd_session *session; /* NULL after a failure to open it again */
	uint64_t reopen_failed_at;

	pthread_mutex_t lock;	/* for the rest */
	unsigned generation;	/* one more with each session */
	struct nvl_list writes; /* that Ceph has */
	bool is_fenced, is_closing, check_is_queued;
	struct nvl_bdev_io check; /* only its link and channel are used */
};

/* In an I/O's scratch space. */
struct nvl_rbd_progress {
	struct nvl_list link; /* in the submitter's queue, or among the writes */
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

/* With a session open. */
void nvl_rbd_submitter_start(struct nvl_rbd_disk *disk);
void nvl_rbd_submitter_stop(struct nvl_rbd_disk *disk);

/* From any thread. The submitter finds out whether the image is in reach, tells the hosts, and goes on until
 * it is. */
void nvl_rbd_check_up(struct nvl_rbd_disk *disk);

/* From any thread. */
void nvl_rbd_queue(struct nvl_bdev_io *io);
void nvl_rbd_end(struct nvl_bdev_io *io, uint16_t status);

/* On the submitter. The I/O then ends, or is queued again: for its next step, or because it met a fence. */
void nvl_rbd_begin_step(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io);

/* Whether Ceph has a write of the present session whose host has gone. */
bool nvl_rbd_has_orphans(struct nvl_bdev *bdev);
