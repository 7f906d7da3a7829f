#include "rbd/session.h"

#include "rbd/errand.h"
#include "util/clock.h"

#include <stdlib.h>

#define RETRY (20 * MSEC)

static bool has_orphans(struct nvl_roll *roll)
{
	struct nvl_rbd_session *session = nvl_container_of(roll, struct nvl_rbd_session, roll);

	pthread_mutex_lock(&session->lock);

	bool has = session->may_hold_writes || (session->bdev && session->user->has_orphans(session->bdev));

	pthread_mutex_unlock(&session->lock);
	return has;
}

static void struck_off(struct nvl_roll *roll)
{
	struct nvl_rbd_session *session = nvl_container_of(roll, struct nvl_rbd_session, roll);

	pthread_mutex_lock(&session->lock);
	if (session->bdev)
		session->user->fenced(session->bdev);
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

/* Tries at one image must not pile up, nor others keep a disk that hosts use from coming back. */
static struct nvl_errand plan_opening(struct nvl_rbd_session *session)
{
	const struct nvl_rbd_place *place = &session->image.place;
	const struct nvl_rbd_access *access = &place->cluster->opts.access;
	struct nvl_errand errand = {
		.work = open_all, .tidy = close_all, .arg = session, .is_vital = *place->identity.image_id
	};

	nvl_uuid_derive(&errand.purpose, "%s/%s %s %s %s %s", place->pool_name, place->rbd_name,
			place->cluster->opts.name, access->user_id, access->config_file, access->config);
	return errand;
}

int nvl_rbd_session_open(const struct nvl_rbd_place *place, struct nvl_rbd_session **out,
			 struct nvl_error *err)
{
	struct nvl_rbd_session *session = calloc(1, sizeof(*session));

	if (!session)
		return nvl_fail_no_memory(err);
	nvl_rbd_image_init(&session->image, place);
	session->roll = (struct nvl_roll){ .image = &session->image,
					   .has_orphans = has_orphans,
					   .struck_off = struck_off };
	nvl_workers_init(&session->follower, "nvl-resize", 1, follow_size);
	pthread_mutex_init(&session->lock, NULL);

	struct nvl_errand errand = plan_opening(session);
	int rc = nvl_errand_run(&errand, err);

	if (rc == -EALREADY)
		nvl_error_set(err, EALREADY,
			      "Ceph has yet to answer the last try to open image '%s/%s'; see 'ceph status'",
			      place->pool_name, place->rbd_name);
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
			    const struct nvl_rbd_session_user *user)
{
	pthread_mutex_lock(&session->lock);
	session->bdev = bdev;
	session->user = user;
	pthread_mutex_unlock(&session->lock);
	header_changed(session);
	/* After a crash this finds the gateway's own last life, before a host has to wait for that. */
	if (!session->image.place.read_only)
		nvl_roll_call(&session->roll);
}

bool nvl_rbd_session_close(struct nvl_rbd_session *session, uint64_t patience)
{
	pthread_mutex_lock(&session->lock);
	session->may_hold_writes = session->bdev && nvl_bdev_in_flight(session->bdev);
	session->bdev = NULL;
	pthread_mutex_unlock(&session->lock);
	return nvl_errand_tidy(close_all, session, patience);
}
