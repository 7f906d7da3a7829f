/* The thread that begins a disk's I/O once that is safe, and that brings the disk back after a fence. */
#include "rbd/disk.h"

#include "util/clock.h"
#include "util/log.h"

/* After a failure, since hosts send their I/O again at once. */
#define PAUSE (1 * SEC)

void nvl_rbd_check_up(struct nvl_rbd_disk *disk)
{
	pthread_mutex_lock(&disk->lock);
	if (!disk->is_closing && !disk->check_is_queued)
		disk->check_is_queued = nvl_workers_submit(&disk->submitter, &disk->check.link);
	pthread_mutex_unlock(&disk->lock);
}

static void note_fence(struct nvl_bdev *bdev)
{
	nvl_store(nvl_rbd_disk_of(bdev)->is_fenced, true);
	nvl_rbd_check_up(nvl_rbd_disk_of(bdev));
}

static const struct nvl_rbd_session_user session_user = { note_fence, nvl_rbd_has_orphans };

/* Returns whether hosts have been sent to their other paths. */
static bool cut_off(struct nvl_rbd_disk *disk)
{
	if (!disk->base.is_cut_off)
		nvl_warn("bdev '%s' cannot reach its image; hosts that have ANA are told to use another "
			 "gateway",
			 disk->base.opts.name);
	nvl_rbd_check_up(disk);
	return disk->opts.cut_off(&disk->base, true);
}

static void close_session(struct nvl_rbd_disk *disk)
{
	nvl_rbd_session_close(disk->session, SEC);
	disk->session = NULL;
}

/* While this gateway was off the roll, a host may have moved to another and written newer data. What it had
 * sent here could still be anywhere on its way, so no connection from that time may stay. */
static int open_again(struct nvl_rbd_disk *disk, struct nvl_error *err)
{
	int rc = nvl_rbd_session_open(&disk->place, &disk->session, err);

	if (rc || disk->place.read_only || disk->opts.drop_hosts(&disk->base))
		return rc;
	close_session(disk);
	return nvl_fail(err, ETIMEDOUT, "a reactor is too slow to close its connections");
}

static void reopen(struct nvl_rbd_disk *disk)
{
	const char *name = disk->base.opts.name;
	struct nvl_error err;

	if (disk->session) {
		nvl_warn("bdev '%s' has been fenced, as happens to a gateway that is silent for %u s; "
			 "opening it again",
			 name, (unsigned)(NVL_ROLL_GRACE / SEC));
		close_session(disk);
	}
	nvl_store(disk->is_fenced, false);
	if (open_again(disk, &err)) {
		nvl_log_limited(NVL_LOG_ERROR, "bdev '%s': %s. Its I/O fails meanwhile", name, err.message);
		nvl_clock_sleep(PAUSE);
		disk->reopen_failed_at = nvl_clock_now();
		return;
	}
	nvl_notice("bdev '%s' is open again%s", name,
		   disk->place.read_only ? "" : "; its hosts must connect anew");
	pthread_mutex_lock(&disk->lock);
	disk->generation++;
	pthread_mutex_unlock(&disk->lock);
	nvl_rbd_session_attach(disk->session, &disk->base, &session_user);
}

/* Blocks until I/O that arrived then may begin. It fails as nvl_roll_await does. */
static int await_session(struct nvl_rbd_disk *disk, uint64_t arrived, uint64_t patience)
{
	int rc = NVL_RBD_FENCED;

	/* A second round, if the roll call of the first is what finds the fence. */
	for (unsigned round = 0; round < 2 && rc == NVL_RBD_FENCED; round++) {
		if (disk->session ? nvl_load(disk->is_fenced) : arrived > disk->reopen_failed_at)
			reopen(disk);
		if (disk->session)
			rc = disk->place.read_only ? 0
						   : nvl_roll_await(&disk->session->roll, arrived, patience);
	}
	return rc;
}

/* If its host cannot be sent elsewhere, it waits for as long as Ceph takes. */
static uint16_t await_turn(struct nvl_rbd_disk *disk, const struct nvl_bdev_io *io)
{
	for (uint64_t patience = NVL_RBD_PATIENCE;; patience += PAUSE) {
		int rc = await_session(disk, io->started_at, patience);

		if (!rc)
			return NVL_SC_SUCCESS;
		if (cut_off(disk))
			return NVL_SC_ANA_INACCESSIBLE;
		if (rc != -ETIMEDOUT)
			return NVL_SC_PATH_ERROR;
	}
}

static void begin(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	const struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);

	if (disk->session && progress->met_fence && progress->generation == disk->generation) {
		nvl_store(disk->session->image.connection->is_fenced, true);
		nvl_store(disk->is_fenced, true);
	}

	uint16_t status = await_turn(disk, io);

	if (status)
		nvl_rbd_end(io, status);
	else
		nvl_rbd_begin_step(disk, io);
}

static void check_up(struct nvl_rbd_disk *disk)
{
	pthread_mutex_lock(&disk->lock);
	disk->check_is_queued = false;

	bool is_closing = disk->is_closing;

	pthread_mutex_unlock(&disk->lock);
	if (is_closing)
		return;

	int rc = await_session(disk, nvl_clock_now(), NVL_RBD_PATIENCE);

	if (rc) {
		if (!disk->base.is_cut_off)
			cut_off(disk);
		nvl_rbd_check_up(disk);
		nvl_clock_sleep(PAUSE / 10);
	}
	if (rc || !disk->base.is_cut_off)
		return;
	nvl_notice("bdev '%s' reaches its image again", disk->base.opts.name);
	disk->opts.cut_off(&disk->base, false);
}

static void run_job(struct nvl_list *job)
{
	struct nvl_bdev_io *io = nvl_container_of(job, struct nvl_bdev_io, link);
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(io->channel->bdev);

	if (io == &disk->check)
		check_up(disk);
	else
		begin(disk, io);
}

void nvl_rbd_submitter_start(struct nvl_rbd_disk *disk)
{
	pthread_mutex_init(&disk->lock, NULL);
	nvl_list_init(&disk->writes);
	disk->check.channel = disk->base.channel[0];
	nvl_workers_init(&disk->submitter, "nvl-rbd", 1, run_job);
	nvl_rbd_session_attach(disk->session, &disk->base, &session_user);
}

void nvl_rbd_submitter_stop(struct nvl_rbd_disk *disk)
{
	pthread_mutex_lock(&disk->lock);
	disk->is_closing = true;
	pthread_mutex_unlock(&disk->lock);
	nvl_workers_stop(&disk->submitter);
}
