/* A session is an open image, together with its membership and a watch for changes of its size.
 *
 * A fenced session cannot recover, so the disk replaces it. A session may outlive its disk, because closing
 * it takes as long as Ceph does. It therefore uses the disk only while it is attached. */
#pragma once

#include "rbd/membership.h"

/* These run on any thread, and must not block. */
struct nvl_rbd_session_callbacks {
	void (*must_reopen)(struct nvl_bdev *bdev); /* the session is fenced or outdated */
	void (*on_token_change)(struct nvl_bdev *bdev);
	bool (*has_orphans)(struct nvl_bdev *bdev);
};

/* See snapshots.c. */
struct nvl_rbd_snapshot_watch {
	uint64_t watch;
	bool is_watching, is_stopping;
	unsigned unquiesces;
	struct nvl_workers pauser;
	struct nvl_list job;
};

struct nvl_rbd_session {
	struct nvl_rbd_image image;
	struct nvl_membership membership; /* unused if the image is read-only */
	uint64_t header_watch;
	bool watches_header;
	struct nvl_workers resizer;
	struct nvl_list resize_job;
	/* As the resizer last read them from librbd. Any thread may read these two. */
	uint64_t known_size, known_features;
	struct nvl_rbd_snapshot_watch snapshots; /* unused if the image is read-only */

	/* These are used only if the image is read-only; see polling.c. */
	struct nvl_workers poller;
	struct nvl_list poll_job;
	uint64_t poll_began_at; /* 0 unless a poll is running; it changes under the lock */
	bool is_outdated;	/* the image has been resized, and the handle does not know */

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

/* For an idle disk. Returns true if there is a sign that Ceph is away, so that a health check is due. */
bool nvl_rbd_session_is_silent(struct nvl_rbd_session *session);

/* In snapshots.c. Both block without a limit. */
int nvl_rbd_watch_snapshots(struct nvl_rbd_session *session, struct nvl_error *err);
void nvl_rbd_unwatch_snapshots(struct nvl_rbd_session *session);

/* In polling.c. The first is the poller's job, and the others do not block. */
void nvl_rbd_run_poll(struct nvl_list *job);
void nvl_rbd_start_poll(struct nvl_rbd_session *session);
bool nvl_rbd_poll_is_overdue(const struct nvl_rbd_session *session);
