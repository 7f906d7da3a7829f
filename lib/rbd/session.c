#include "rbd/session.h"

#include "rbd/timed_call.h"
#include "util/assert.h"
#include "util/clock.h"

#include <stdlib.h>

#define RESIZE_RETRY_INTERVAL (20 * MSEC)

static bool has_orphans(struct nvl_membership *membership)
{
	struct nvl_rbd_session *session = nvl_container_of(membership, struct nvl_rbd_session, membership);

	pthread_mutex_lock(&session->lock);

	bool found =
		session->bdev ? session->callbacks->has_orphans(session->bdev) : session->may_have_orphans;

	pthread_mutex_unlock(&session->lock);
	return found;
}

static void on_fenced(struct nvl_membership *membership)
{
	struct nvl_rbd_session *session = nvl_container_of(membership, struct nvl_rbd_session, membership);

	pthread_mutex_lock(&session->lock);
	if (session->bdev)
		session->callbacks->must_reopen(session->bdev);
	pthread_mutex_unlock(&session->lock);
}

static void on_token_change(struct nvl_membership *membership)
{
	struct nvl_rbd_session *session = nvl_container_of(membership, struct nvl_rbd_session, membership);

	pthread_mutex_lock(&session->lock);
	if (session->bdev)
		session->callbacks->on_token_change(session->bdev);
	pthread_mutex_unlock(&session->lock);
}

/* Returns false if the disk cannot take a new size at the moment. */
static bool set_disk_size(struct nvl_bdev *bdev, uint64_t bytes)
{
	uint64_t blocks = bytes / bdev->block_size;

	if (blocks == nvl_load(bdev->blocks))
		return true;
	return nvl_rbd_opts_of(bdev)->follow_size(bdev, blocks);
}

/* Gives the disk the image's size. Returns false if the caller must try again. */
static bool try_to_update_size(struct nvl_rbd_session *session)
{
	unsigned header_changes = nvl_load(session->header_changes);
	uint64_t size, features;
	int rc = nvl_ceph.rbd_get_size(session->image.handle, &size)
			 ?: nvl_ceph.rbd_get_features(session->image.handle, &features);
	bool is_done = true;

	if (!rc) {
		nvl_store(session->known_size, size);
		nvl_store(session->known_features, features);
	}
	pthread_mutex_lock(&session->lock);
	if (session->bdev && header_changes != session->header_changes)
		is_done = false; /* The size may have changed again while it was being read. */
	else if (session->bdev && !rc)
		is_done = set_disk_size(session->bdev, size);
	session->is_resizing = !is_done;
	pthread_mutex_unlock(&session->lock);
	return is_done;
}

static void update_size(struct nvl_list *job)
{
	struct nvl_rbd_session *session = nvl_container_of(job, struct nvl_rbd_session, resize_job);

	for (;;) {
		bool is_done = try_to_update_size(session);

		if (is_done)
			return;
		nvl_clock_sleep(RESIZE_RETRY_INTERVAL);
	}
}

/* bdev_rbd_resize uses a handle of its own, so hosts can learn the new size before the resizer has read it
 * through this one. librbd checks an I/O against the size that it has cached, and would refuse the I/O.
 * Asking for the size updates that cache. */
void nvl_rbd_session_refresh_size(struct nvl_rbd_session *session, uint64_t io_end)
{
	uint64_t size;

	if (io_end > nvl_load(session->known_size))
		nvl_ceph.rbd_get_size(session->image.handle, &size);
}

static void on_header_change(void *arg)
{
	struct nvl_rbd_session *session = arg;

	pthread_mutex_lock(&session->lock);
	nvl_count(session->header_changes, 1);
	if (session->bdev && !session->is_resizing)
		session->is_resizing = nvl_workers_submit(&session->resizer, &session->resize_job);
	pthread_mutex_unlock(&session->lock);
}

static int open_blocking(void *arg, struct nvl_error *err)
{
	struct nvl_rbd_session *session = arg;
	struct nvl_rbd_image *image = &session->image;
	int rc = nvl_rbd_image_open(image, err);

	if (rc)
		return rc;
	rc = nvl_ceph.rbd_update_watch(image->handle, &session->header_watch, on_header_change, session);
	if (rc)
		return nvl_rbd_image_fail(image, "watch", rc, err);
	session->watches_header = true;
	session->known_size = image->size;
	session->known_features = image->features;
	if (image->spec.read_only)
		return 0;
	return nvl_membership_join(&session->membership, err) ?: nvl_rbd_watch_snapshots(session, err);
}

static void close_blocking(void *arg)
{
	struct nvl_rbd_session *session = arg;

	nvl_assert(!session->bdev);
	nvl_rbd_unwatch_snapshots(session);
	if (session->watches_header)
		nvl_ceph.rbd_update_unwatch(session->image.handle, session->header_watch);
	nvl_workers_stop(&session->resizer);
	nvl_workers_stop(&session->poller);
	nvl_rbd_image_close_handle(&session->image);
	nvl_membership_leave(&session->membership);
	nvl_rbd_image_close(&session->image);
	free(session);
}

static int open_with_timeout(struct nvl_rbd_session *session, const bool *is_cancelled, struct nvl_error *err)
{
	const struct nvl_rbd_image_spec *spec = &session->image.spec;
	const struct nvl_rbd_access *access = &spec->cluster->opts.access;
	struct nvl_timed_call call = {
		.run = open_blocking, .cleanup = close_blocking, .arg = session, .is_cancelled = is_cancelled
	};

	/* A known identity means that a fenced disk is being reopened, and hosts are waiting for that. */
	call.is_essential = *spec->identity.image_id;
	/* The key keeps attempts to open the same image from piling up. */
	nvl_uuid_derive(&call.key, "%s/%s %s %s %s %s", spec->pool_name, spec->rbd_name,
			spec->cluster->opts.name, access->user_id, access->config_file, access->config);
	return nvl_timed_call_run(&call, err);
}

static int explain_timeout(const struct nvl_rbd_image_spec *spec, struct nvl_error *err)
{
	if (!nvl_rbd_cluster_is_connected(spec->cluster))
		return nvl_rbd_fail_unreachable(err);
	return nvl_fail(err, ETIMEDOUT, "Ceph has not opened image '%s/%s' in %u s; see 'ceph status'",
			spec->pool_name, spec->rbd_name, (unsigned)(NVL_RBD_PATIENCE / SEC));
}

int nvl_rbd_session_open(const struct nvl_rbd_image_spec *spec, const bool *is_cancelled,
			 struct nvl_rbd_session **out, struct nvl_error *err)
{
	struct nvl_rbd_session *session = calloc(1, sizeof(*session));

	if (!session)
		return nvl_fail_no_memory(err);
	nvl_rbd_image_init(&session->image, spec);
	session->membership = (struct nvl_membership){ .image = &session->image,
						       .has_orphans = has_orphans,
						       .on_fenced = on_fenced,
						       .on_token_change = on_token_change };
	nvl_workers_init(&session->resizer, "nvl-resize", 1, update_size);
	nvl_workers_init(&session->poller, "nvl-rbd-poll", 1, nvl_rbd_run_poll);
	pthread_mutex_init(&session->lock, NULL);

	int rc = open_with_timeout(session, is_cancelled, err);

	if (rc == NVL_CALL_ABANDONED)
		return explain_timeout(spec, err);
	if (rc == -EALREADY)
		nvl_error_set(err, EALREADY,
			      "Ceph has yet to answer the last try to open image '%s/%s'; see 'ceph status'",
			      spec->pool_name, spec->rbd_name);
	if (rc)
		nvl_timed_cleanup(close_blocking, session, SEC);
	else
		*out = session;
	return rc;
}

void nvl_rbd_session_attach(struct nvl_rbd_session *session, struct nvl_bdev *bdev,
			    const struct nvl_rbd_session_callbacks *callbacks)
{
	pthread_mutex_lock(&session->lock);
	nvl_assert(!session->bdev);
	session->bdev = bdev;
	session->callbacks = callbacks;
	pthread_mutex_unlock(&session->lock);
	on_header_change(session); /* The size may have changed since the image was opened. */
	/* After a crash, the list still has this gateway's previous process. An early check fences that one
	 * before a host has to wait for it. */
	if (!session->image.spec.read_only)
		nvl_membership_start_check(&session->membership);
}

bool nvl_rbd_session_is_silent(struct nvl_rbd_session *session)
{
	if (!session->image.spec.read_only)
		return nvl_membership_is_silent(&session->membership);
	nvl_rbd_start_poll(session);
	return nvl_rbd_poll_is_overdue(session);
}

bool nvl_rbd_session_close(struct nvl_rbd_session *session, uint64_t timeout)
{
	pthread_mutex_lock(&session->lock);
	session->may_have_orphans = session->bdev && nvl_bdev_in_flight(session->bdev);
	session->bdev = NULL;
	pthread_mutex_unlock(&session->lock);
	return nvl_timed_cleanup(close_blocking, session, timeout);
}
