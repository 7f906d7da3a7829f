/* A read-only disk is not a member, so no check tells it that Ceph is away. Its handle may not even be told
 * of a resize. So it reads the image's size from the image's header object at regular intervals. */
#include "rbd/session.h"

#include "util/clock.h"

#include <endian.h>
#include <stdio.h>

static int read_size(const struct nvl_rbd_image *image, uint64_t *size)
{
	const uint64_t no_snapshot = htole64(LIBRADOS_SNAP_HEAD);
	struct __attribute__((packed)) {
		uint8_t order;
		uint64_t size;
	} reply;
	char header[sizeof("rbd_header.") + sizeof(image->spec.identity.image_id)];

	snprintf(header, sizeof(header), "rbd_header.%s", image->spec.identity.image_id);

	int rc = nvl_ceph.rados_exec(image->pool, header, "rbd", "get_size", (const char *)&no_snapshot,
				     sizeof(no_snapshot), (char *)&reply, sizeof(reply));

	if (rc != sizeof(reply))
		return rc < 0 ? rc : -EPROTO;
	*size = le64toh(reply.size);
	return 0;
}

void nvl_rbd_run_poll(struct nvl_list *job)
{
	struct nvl_rbd_session *session = nvl_container_of(job, struct nvl_rbd_session, poll_job);
	uint64_t size = 0;
	int rc = read_size(&session->image, &size);

	/* Only a new handle learns the new size. */
	bool is_outdated = !rc && session->image.misses_changes && size != session->image.size;

	if (rc == NVL_RBD_FENCED)
		nvl_store(session->image.connection->is_fenced, true);
	nvl_store(session->is_outdated, is_outdated);
	pthread_mutex_lock(&session->lock);
	nvl_store(session->poll_began_at, 0);
	if (session->bdev && (is_outdated || rc == NVL_RBD_FENCED))
		session->callbacks->must_reopen(session->bdev);
	pthread_mutex_unlock(&session->lock);
}

void nvl_rbd_start_poll(struct nvl_rbd_session *session)
{
	pthread_mutex_lock(&session->lock);
	if (!session->poll_began_at) {
		bool is_queued = nvl_workers_submit(&session->poller, &session->poll_job);

		nvl_store(session->poll_began_at, is_queued ? nvl_clock_now() : 0);
	}
	pthread_mutex_unlock(&session->lock);
}

bool nvl_rbd_poll_is_overdue(const struct nvl_rbd_session *session)
{
	uint64_t began_at = nvl_load(session->poll_began_at);

	return began_at && nvl_clock_now() - began_at >= NVL_RBD_PATIENCE;
}
