/* Decides when a write goes to Ceph; token.h gives the rules. A write that must wait is set aside, so that it
 * holds up neither reads nor other hosts. Everything here runs on the submitter, unless it says otherwise. */
#include "rbd/disk.h"

#include "util/clock.h"

static struct nvl_token *token_of(const struct nvl_rbd_disk *disk)
{
	return &disk->session->membership.token;
}

/* This runs on any thread. */
bool nvl_rbd_has_orphans(struct nvl_bdev *bdev)
{
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(bdev);
	bool found = false;

	pthread_mutex_lock(&disk->lock);
	nvl_list_for_each(io, &disk->writes, struct nvl_bdev_io, link)
		found |= nvl_rbd_is_orphan(io) && nvl_rbd_progress_of(io)->generation == disk->generation;
	pthread_mutex_unlock(&disk->lock);
	return found;
}

/* This runs on any thread. */
void nvl_rbd_end_write(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	pthread_mutex_lock(&disk->lock);

	bool is_of_this_session = disk->session && nvl_rbd_progress_of(io)->generation == disk->generation;
	bool may_free_others = disk->split_pair.io;

	nvl_assert(nvl_list_linked(&io->link));
	nvl_list_remove(&io->link);
	if (disk->split_pair.io == io) {
		if (is_of_this_session)
			nvl_token_end_split_pair(token_of(disk));
		nvl_store(disk->split_pair.io, NULL);
	}
	if (is_of_this_session)
		may_free_others |= nvl_token_end_write(token_of(disk));
	pthread_mutex_unlock(&disk->lock);
	if (may_free_others)
		nvl_rbd_queue_review(disk);
}

static void begin_write(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	/* The write may have waited since an earlier session. */
	nvl_rbd_progress_of(io)->generation = disk->generation;
	pthread_mutex_lock(&disk->lock);
	nvl_list_append(&disk->writes, &io->link);
	pthread_mutex_unlock(&disk->lock);
	nvl_rbd_begin_step(disk, io);
}

/* The write does not begin, and neither will any later one on its controller. */
static void refuse(struct nvl_bdev_io *io, const char *reason)
{
	io->origin->disconnect(io->origin, reason);
	nvl_rbd_complete(io, NVL_SC_PATH_ERROR);
}

/* Returns false if the write has failed instead. */
static bool await_host(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	uint64_t asked_at = nvl_load(io->origin->asked_at);

	if (asked_at && nvl_clock_now() - asked_at >= NVL_RBD_PATIENCE) {
		refuse(io, "has not replaced its Asynchronous Event Request in 10 s, so its writes may be "
			   "older than those of another Ceph gateway");
		return false;
	}
	/* The question stays open until the host answers, and that comes after the watch has begun. */
	nvl_origins_watch(&disk->origin_watcher);
	io->origin->ask(io->origin);
	disk->last_asked_at = NVL_MAX(disk->last_asked_at, asked_at ?: nvl_clock_now());
	return true;
}

/* Begins the write or fails it, or else returns true. */
static bool must_wait(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	if (nvl_rbd_is_orphan(io)) {
		nvl_rbd_complete(io, NVL_SC_PATH_ERROR);
		return false;
	}
	if (nvl_rbd_waits_for_split_pair(disk, io))
		return true;
	switch (nvl_token_begin_write(token_of(disk), io->origin)) {
	case NVL_WRITE_BEGINS:
		begin_write(disk, io);
		return false;
	case NVL_WRITE_IS_STALE:
		refuse(io, "has since written through another Ceph gateway, and takes no asynchronous "
			   "events, so its writes here may be older");
		return false;
	case NVL_WRITE_NEEDS_HOST:
		return await_host(disk, io);
	case NVL_WRITE_NEEDS_ROUND:
		nvl_membership_start_check(&disk->session->membership);
		return true;
	default:
		return true;
	}
}

void nvl_rbd_admit(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	bool waits = must_wait(disk, io);

	nvl_assert(nvl_rbd_on_submitter(disk));
	if (waits)
		nvl_list_append(&disk->waiting, &io->link);
}

static void admit_waiting_writes(struct nvl_rbd_disk *disk)
{
	struct nvl_list writes;

	disk->last_asked_at = 0;
	nvl_list_take_all(&writes, &disk->waiting);
	nvl_list_drain(io, &writes, struct nvl_bdev_io, link)
		nvl_rbd_admit(disk, io);
}

void nvl_rbd_review(struct nvl_rbd_disk *disk)
{
	nvl_assert(nvl_rbd_on_submitter(disk) && !disk->spec.read_only);
	nvl_rbd_advance_split_pair(disk);
	if (!disk->session || nvl_load(disk->is_fenced)) {
		/* They begin again, and so wait for the image to be reopened. */
		nvl_list_drain(io, &disk->waiting, struct nvl_bdev_io, link)
			nvl_rbd_queue(io);
		return;
	}

	/* The reservation of a token that comes during this review is left for the next one. */
	uint64_t began_at = nvl_clock_now();

	admit_waiting_writes(disk);
	nvl_token_end_reservation(token_of(disk), began_at, disk->last_asked_at);

	bool had_waiters = nvl_membership_hand_over(&disk->session->membership);

	if (had_waiters) /* The writes that are left must ask for the token again. */
		admit_waiting_writes(disk);
}

void nvl_rbd_fail_waiting_writes(struct nvl_rbd_disk *disk, uint16_t status)
{
	nvl_list_drain(io, &disk->waiting, struct nvl_bdev_io, link)
		nvl_rbd_complete(io, status);
}
