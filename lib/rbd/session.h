/* An image as a disk uses it: open, on its roll, and followed for changes of size. A session that has been
 * fenced is of no more use. It may outlive its disk, since closing it can take for ever. */
#pragma once

#include "rbd/roll.h"

struct nvl_rbd_session {
	struct nvl_rbd_image image;
	struct nvl_roll roll; /* unused if it only reads */
	uint64_t header_watch;
	bool watches_header;
	struct nvl_workers follower;
	struct nvl_list job;

	pthread_mutex_t lock;  /* for the rest */
	struct nvl_bdev *bdev; /* NULL unless it is attached */
	void (*fenced)(struct nvl_bdev *bdev);
	unsigned changes;
	bool inherits_orphans;
	bool is_following, may_hold_writes; /* the second, once it is detached */
};

/* These two run errands. */
int nvl_rbd_session_open(const struct nvl_rbd_place *place, struct nvl_rbd_session **out,
			 struct nvl_error *err);
/* Detaches it at once. False if it is still closing after `patience`. */
bool nvl_rbd_session_close(struct nvl_rbd_session *session, uint64_t patience);

/* `fenced` is called on any thread, and must not block. */
void nvl_rbd_session_attach(struct nvl_rbd_session *session, struct nvl_bdev *bdev,
			    void (*fenced)(struct nvl_bdev *bdev));

/* True until the orphans from before it was attached have ended. They could be waiting anywhere above it, and
 * cannot be told from other writes. For the thread that begins I/O. */
bool nvl_rbd_session_refuses_writes(struct nvl_rbd_session *session);
