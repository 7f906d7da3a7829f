/* Holds writes back while Ceph takes a snapshot of an image that has no exclusive lock.
 *
 * A write tells the OSD which snapshots its client knows. One that is in flight while a snapshot is taken
 * does not know that snapshot, and so changes it when it lands. With the exclusive lock, librbd drains the
 * writes by itself. Without it, librbd only asks the image's users to quiesce, and waits for their answer. */
#include "rbd/session.h"

#include "util/clock.h"

/* If the client that takes the snapshot dies, librbd ends the quiescing by itself after 10 s. */
#define UNQUIESCE_TIMEOUT (30 * SEC)
/* The news of the snapshot follows the end of the quiescing. None comes if the snapshot has failed. */
#define NEWS_TIMEOUT (5 * SEC)

static void complete_quiescing(struct nvl_rbd_session *session)
{
	nvl_ceph.rbd_quiesce_complete(session->image.handle, session->snapshots.watch, 0);
}

static bool is_stopping(struct nvl_rbd_session *session)
{
	return nvl_load(session->snapshots.is_stopping);
}

static void pause_writes(struct nvl_list *job)
{
	struct nvl_rbd_session *session = nvl_container_of(job, struct nvl_rbd_session, snapshots.job);
	struct nvl_membership *membership = &session->membership;
	bool is_drained = false;

	nvl_token_pause(&membership->token, true);
	/* Like librbd, this waits for as long as the writes take. */
	while (!is_drained && !is_stopping(session))
		is_drained = nvl_wait_until(!nvl_token_has_writes(&membership->token), 100 * MSEC);

	unsigned unquiesces = nvl_load(session->snapshots.unquiesces);
	unsigned header_changes = nvl_load(session->header_changes);

	complete_quiescing(session);
	nvl_wait_until(nvl_load(session->snapshots.unquiesces) != unquiesces || is_stopping(session),
		       UNQUIESCE_TIMEOUT);
	nvl_wait_until(nvl_load(session->header_changes) != header_changes || is_stopping(session),
		       NEWS_TIMEOUT);
	nvl_token_pause(&membership->token, false);
	membership->on_token_change(membership);
}

/* With the exclusive lock, a write may be waiting for the client that takes the snapshot, so draining here
 * could deadlock. librbd makes no second call before the first one has been completed. */
static void on_quiesce(void *arg)
{
	struct nvl_rbd_session *session = arg;
	bool has_lock = nvl_load(session->known_features) & RBD_FEATURE_EXCLUSIVE_LOCK;
	bool is_queued = false;

	pthread_mutex_lock(&session->lock);
	if (!has_lock && !is_stopping(session))
		is_queued = nvl_workers_submit(&session->snapshots.pauser, &session->snapshots.job);
	pthread_mutex_unlock(&session->lock);
	if (!is_queued)
		complete_quiescing(session);
}

static void on_unquiesce(void *arg)
{
	struct nvl_rbd_session *session = arg;

	nvl_atomic_add(session->snapshots.unquiesces, 1);
}

int nvl_rbd_watch_snapshots(struct nvl_rbd_session *session, struct nvl_error *err)
{
	struct nvl_rbd_snapshot_watch *snapshots = &session->snapshots;

	nvl_workers_init(&snapshots->pauser, "nvl-snapshot", 1, pause_writes);

	int rc = nvl_ceph.rbd_quiesce_watch(session->image.handle, on_quiesce, on_unquiesce, session,
					    &snapshots->watch);

	snapshots->is_watching = !rc;
	return rc ? nvl_rbd_image_fail(&session->image, "watch", rc, err) : 0;
}

void nvl_rbd_unwatch_snapshots(struct nvl_rbd_session *session)
{
	struct nvl_rbd_snapshot_watch *snapshots = &session->snapshots;

	if (!snapshots->is_watching)
		return;
	pthread_mutex_lock(&session->lock);
	nvl_store(snapshots->is_stopping, true);
	pthread_mutex_unlock(&session->lock);
	nvl_workers_stop(&snapshots->pauser);
	nvl_ceph.rbd_quiesce_unwatch(session->image.handle, snapshots->watch);
}
