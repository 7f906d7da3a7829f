/* An image as a disk uses it: open, on its roll, and followed for changes of size. A session that has been
 * fenced is of no more use. It may outlive its disk, since closing it can take for ever. */
#pragma once

#include "rbd/roll.h"

/* These are called on any thread, and must not block. */
struct nvl_rbd_session_user {
	void (*fenced)(struct nvl_bdev *bdev);
	bool (*has_orphans)(struct nvl_bdev *bdev); /* in Ceph's hands */
};

struct nvl_rbd_session {
	struct nvl_rbd_image image;
	struct nvl_roll roll; /* unused if it only reads */
	uint64_t header_watch;
	bool watches_header;
	struct nvl_workers follower;
	struct nvl_list job;

	pthread_mutex_t lock;  /* for the rest */
	struct nvl_bdev *bdev; /* NULL unless it is attached */
	const struct nvl_rbd_session_user *user;
	unsigned changes;
	bool is_following, may_hold_writes; /* the second, once it is detached */
};

/* These two run errands. */
int nvl_rbd_session_open(const struct nvl_rbd_place *place, struct nvl_rbd_session **out,
			 struct nvl_error *err);
/* Detaches it at once. False if it is still closing after `patience`. */
bool nvl_rbd_session_close(struct nvl_rbd_session *session, uint64_t patience);

void nvl_rbd_session_attach(struct nvl_rbd_session *session, struct nvl_bdev *bdev,
			    const struct nvl_rbd_session_user *user);
