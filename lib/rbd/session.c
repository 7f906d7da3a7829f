#include "rbd/session.h"

#include "rbd/errand.h"
#include "util/clock.h"

#include <stdlib.h>

#define RETRY (20 * MSEC)

static bool is_busy(struct nvl_roll *roll)
{
	struct nvl_rbd_session *session = nvl_container_of(roll, struct nvl_rbd_session, roll);

	pthread_mutex_lock(&session->lock);

	bool busy = session->bdev && nvl_bdev_in_flight(session->bdev);

	pthread_mutex_unlock(&session->lock);
	return busy;
}

static bool has_orphans(struct nvl_roll *roll)
{
	struct nvl_rbd_session *session = nvl_container_of(roll, struct nvl_rbd_session, roll);

	pthread_mutex_lock(&session->lock);

	bool has = session->may_hold_writes ||
		   (session->bdev && !session->inherits_orphans && nvl_load(session->bdev->orphans));

	pthread_mutex_unlock(&session->lock);
	return has;
}

static void struck_off(struct nvl_roll *roll)
{
	struct nvl_rbd_session *session = nvl_container_of(roll, struct nvl_rbd_session, roll);

	pthread_mutex_lock(&session->lock);
	if (session->bdev)
		session->fenced(session->bdev);
	pthread_mutex_unlock(&session->lock);
}

/* False if it must be tried again. A size counts only if no change was announced while it was read. */
static bool try_to_follow(struct nvl_rbd_session *session)
{
	unsigned changes = nvl_load(session->changes);
	uint64_t size;
	int rc = nvl_ceph.rbd_get_size(session->image.handle, &size);

	pthread_mutex_lock(&session->lock);

	struct nvl_bdev *bdev = session->bdev;
	bool done = !bdev || (changes == session->changes &&
			      (rc || size / bdev->block_size == nvl_load(bdev->blocks) ||
			       nvl_rbd_opts_of(bdev)->follow_size(bdev, size / bdev->block_size)));

	session->is_following = !done;
	pthread_mutex_unlock(&session->lock);
	return done;
}

static void follow_size(struct nvl_list *job)
{
	while (!try_to_follow(nvl_container_of(job, struct nvl_rbd_session, job)))
		nvl_clock_sleep(RETRY);
}

static void header_changed(void *arg)
{
	struct nvl_rbd_session *session = arg;

	pthread_mutex_lock(&session->lock);
	nvl_count(session->changes, 1);
	if (session->bdev && !session->is_following)
		session->is_following = nvl_workers_submit(&session->follower, &session->job);
	pthread_mutex_unlock(&session->lock);
}

static int open_all(void *arg, struct nvl_error *err)
{
	struct nvl_rbd_session *session = arg;
	struct nvl_rbd_image *image = &session->image;
	int rc = nvl_rbd_image_open(image, err);

	if (rc)
		return rc;
	rc = nvl_ceph.rbd_update_watch(image->handle, &session->header_watch, header_changed, session);
	if (rc)
		return nvl_rbd_image_fail(image, "watch", rc, err);
	session->watches_header = true;
	return image->place.read_only ? 0 : nvl_roll_join(&session->roll, err);
}

static void close_all(void *arg)
{
	struct nvl_rbd_session *session = arg;

	if (session->watches_header)
		nvl_ceph.rbd_update_unwatch(session->image.handle, session->header_watch);
	nvl_workers_stop(&session->follower);
	nvl_rbd_image_end_io(&session->image);
	nvl_roll_leave(&session->roll);
	nvl_rbd_image_close(&session->image);
	free(session);
}

int nvl_rbd_session_open(const struct nvl_rbd_place *place, struct nvl_rbd_session **out,
			 struct nvl_error *err)
{
	struct nvl_rbd_session *session = calloc(1, sizeof(*session));

	if (!session)
		return nvl_fail_no_memory(err);
	nvl_rbd_image_init(&session->image, place);
	session->roll = (struct nvl_roll){ .image = &session->image,
					   .is_busy = is_busy,
					   .has_orphans = has_orphans,
					   .struck_off = struck_off };
	nvl_workers_init(&session->follower, "nvl-resize", 1, follow_size);
	pthread_mutex_init(&session->lock, NULL);

	int rc = nvl_errand_run(open_all, close_all, session, err);

	if (rc == NVL_ERRAND_LEFT)
		return nvl_rbd_cluster_is_connected(place->cluster)
			       ? nvl_fail(err, ETIMEDOUT,
					  "Ceph has not opened image '%s/%s' in %u s; see 'ceph status'",
					  place->pool_name, place->rbd_name,
					  (unsigned)(NVL_RBD_PATIENCE / SEC))
			       : nvl_rbd_fail_unreachable(err);
	if (rc)
		nvl_errand_tidy(close_all, session, SEC);
	else
		*out = session;
	return rc;
}

void nvl_rbd_session_attach(struct nvl_rbd_session *session, struct nvl_bdev *bdev,
			    void (*fenced)(struct nvl_bdev *bdev))
{
	pthread_mutex_lock(&session->lock);
	session->bdev = bdev;
	session->fenced = fenced;
	session->inherits_orphans = nvl_load(bdev->orphans);
	pthread_mutex_unlock(&session->lock);
	header_changed(session);
	/* After a crash this finds the gateway's own last life, before a host has to wait for that. */
	if (!session->image.place.read_only)
		nvl_roll_call(&session->roll);
}

bool nvl_rbd_session_refuses_writes(struct nvl_rbd_session *session)
{
	if (likely(!session->inherits_orphans))
		return false;
	pthread_mutex_lock(&session->lock);
	session->inherits_orphans = nvl_load(session->bdev->orphans);
	pthread_mutex_unlock(&session->lock);
	return session->inherits_orphans;
}

bool nvl_rbd_session_close(struct nvl_rbd_session *session, uint64_t patience)
{
	pthread_mutex_lock(&session->lock);
	session->may_hold_writes = session->bdev && nvl_bdev_in_flight(session->bdev);
	session->bdev = NULL;
	pthread_mutex_unlock(&session->lock);
	return nvl_errand_tidy(close_all, session, patience);
}
