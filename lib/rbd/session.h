/* A session is an open image, together with its membership and a watch for changes of its size.
 *
 * A fenced session cannot recover, so the disk replaces it. A session may outlive its disk, because closing
 * it takes as long as Ceph does. It therefore uses the disk only while it is attached. */
#pragma once

#include "rbd/membership.h"

/* These run on any thread, and must not block. */
struct nvl_rbd_session_callbacks {
	void (*on_fenced)(struct nvl_bdev *bdev);
	bool (*has_orphans)(struct nvl_bdev *bdev);
};

struct nvl_rbd_session {
	struct nvl_rbd_image image;
	struct nvl_membership membership; /* unused if the image is read-only */
	uint64_t header_watch;
	bool watches_header;
	struct nvl_workers resizer;
	struct nvl_list resize_job;
	uint64_t known_size; /* as the resizer last read it from librbd; any thread may read this */

	pthread_mutex_t lock;  /* guards the fields below; take it before the disk's lock */
	struct nvl_bdev *bdev; /* NULL unless the session is attached */
	const struct nvl_rbd_session_callbacks *callbacks;
	unsigned header_changes;
	bool is_resizing;
	bool may_have_orphans; /* the disk had I/O in flight when the session was detached */
};

/* Waits for NVL_RBD_PATIENCE at most. `is_cancelled` may be NULL; see struct nvl_timed_call. */
int nvl_rbd_session_open(const struct nvl_rbd_image_spec *spec, const bool *is_cancelled,
			 struct nvl_rbd_session **out, struct nvl_error *err);

/* Detaches the session at once, and closes it. Returns false if it is still closing after `timeout`. */
bool nvl_rbd_session_close(struct nvl_rbd_session *session, uint64_t timeout);

/* Makes sure that librbd knows the image's latest size, if an I/O ends beyond the known one. It may block. */
void nvl_rbd_session_refresh_size(struct nvl_rbd_session *session, uint64_t io_end);

void nvl_rbd_session_attach(struct nvl_rbd_session *session, struct nvl_bdev *bdev,
			    const struct nvl_rbd_session_callbacks *callbacks);
