/* Each disk has one submitter thread. It passes I/O to Ceph once the membership lease covers that I/O, and it
 * reopens the image after this gateway has been fenced. */
#include "rbd/disk.h"

#include "util/assert.h"
#include "util/clock.h"
#include "util/log.h"

/* Hosts retry failed I/O at once. This pause after a failure keeps that from becoming a busy loop. */
#define RETRY_PAUSE (1 * SEC)
#define HEALTH_CHECK_PAUSE (100 * MSEC)

static __thread const struct nvl_rbd_disk *current_disk;

bool nvl_rbd_on_submitter(const struct nvl_rbd_disk *disk)
{
	return current_disk == disk;
}

static void pause_unless_closing(struct nvl_rbd_disk *disk, uint64_t duration)
{
	nvl_wait_until(nvl_load(disk->is_closing), duration);
}

static void queue_job(struct nvl_rbd_disk *disk, struct nvl_rbd_job *job)
{
	nvl_assert_locked(&disk->lock);
	if (!disk->is_closing && !job->is_queued)
		job->is_queued = nvl_workers_submit(&disk->submitter, &job->io.link);
}

/* Lets the job be queued again. Returns false if the disk is closing, so that the job need not run. */
static bool begin_job(struct nvl_rbd_disk *disk, struct nvl_rbd_job *job)
{
	pthread_mutex_lock(&disk->lock);
	job->is_queued = false;
	pthread_mutex_unlock(&disk->lock);
	return !nvl_load(disk->is_closing);
}

void nvl_rbd_queue_health_check(struct nvl_rbd_disk *disk)
{
	pthread_mutex_lock(&disk->lock);
	queue_job(disk, &disk->health_check);
	pthread_mutex_unlock(&disk->lock);
}

void nvl_rbd_queue_idle_check(struct nvl_rbd_disk *disk)
{
	pthread_mutex_lock(&disk->lock);
	queue_job(disk, &disk->idle_check);
	pthread_mutex_unlock(&disk->lock);
}

void nvl_rbd_queue_review_locked(struct nvl_rbd_disk *disk)
{
	queue_job(disk, &disk->review);
}

void nvl_rbd_queue_review(struct nvl_rbd_disk *disk)
{
	pthread_mutex_lock(&disk->lock);
	queue_job(disk, &disk->review);
	pthread_mutex_unlock(&disk->lock);
}

static void on_token_change(struct nvl_bdev *bdev)
{
	nvl_rbd_queue_review(nvl_rbd_disk_of(bdev));
}

static void on_host_answer(struct nvl_origin_watcher *watcher)
{
	nvl_rbd_queue_review(nvl_container_of(watcher, struct nvl_rbd_disk, origin_watcher));
}

static void on_must_reopen(struct nvl_bdev *bdev)
{
	nvl_store(nvl_rbd_disk_of(bdev)->is_fenced, true);
	nvl_rbd_queue_health_check(nvl_rbd_disk_of(bdev));
}

static const struct nvl_rbd_session_callbacks session_callbacks = { on_must_reopen, on_token_change,
								    nvl_rbd_has_orphans };

/* Returns true if hosts have been told to use their other paths. */
static bool report_unreachable(struct nvl_rbd_disk *disk)
{
	if (!disk->base.is_unavailable)
		nvl_warn("bdev '%s' cannot reach its image; hosts that have ANA are told to use another "
			 "gateway",
			 disk->base.opts.name);
	nvl_rbd_queue_health_check(disk);
	return disk->opts.set_unavailable(&disk->base, true);
}

static void close_old_session(struct nvl_rbd_disk *disk)
{
	struct nvl_rbd_session *session = disk->session;

	if (nvl_load(session->is_outdated))
		nvl_notice("bdev '%s': its image has been resized; opening it again", disk->base.opts.name);
	else
		nvl_warn("bdev '%s' has been fenced, as happens to a gateway that is silent for %u s; "
			 "opening it "
			 "again",
			 disk->base.opts.name, (unsigned)(NVL_MEMBERSHIP_GRACE / SEC));
	pthread_mutex_lock(&disk->lock);
	disk->session = NULL;
	pthread_mutex_unlock(&disk->lock);
	nvl_rbd_session_close(session, SEC);
}

/* While this gateway was fenced, a host may have moved to another gateway and written newer data. Its older
 * writes could still be on their way here, so every connection from that time is closed. */
static int open_new_session(struct nvl_rbd_disk *disk, struct nvl_rbd_session **session,
			    struct nvl_error *err)
{
	int rc = nvl_rbd_session_open(&disk->spec, &disk->is_closing, session, err);

	if (rc || disk->spec.read_only || disk->has_left)
		return rc;

	bool hosts_are_gone = disk->opts.drop_hosts(&disk->base);

	if (hosts_are_gone)
		return 0;
	nvl_rbd_session_close(*session, SEC);
	return nvl_fail(err, ETIMEDOUT, "a reactor is too slow to close its connections");
}

static void reopen(struct nvl_rbd_disk *disk)
{
	const char *name = disk->base.opts.name;
	struct nvl_rbd_session *session;
	struct nvl_error err;

	nvl_assert(nvl_rbd_on_submitter(disk));
	if (disk->session)
		close_old_session(disk);
	nvl_store(disk->is_fenced, false);

	int rc = open_new_session(disk, &session, &err);

	if (rc) {
		if (!nvl_load(disk->is_closing))
			nvl_log_limited(NVL_LOG_ERROR, "bdev '%s': %s. Its I/O fails meanwhile", name,
					err.message);
		pause_unless_closing(disk, RETRY_PAUSE);
		disk->reopen_failed_at = nvl_clock_now();
		return;
	}
	nvl_notice("bdev '%s' is open again%s", name,
		   disk->spec.read_only || disk->has_left ? "" : "; its hosts must connect anew");
	disk->has_left = false;
	pthread_mutex_lock(&disk->lock);
	disk->session = session;
	disk->generation++;
	pthread_mutex_unlock(&disk->lock);
	nvl_rbd_session_attach(session, &disk->base, &session_callbacks);
}

/* An I/O that was already waiting when reopening failed shares that failure, and causes no new attempt. */
static bool must_reopen(const struct nvl_rbd_disk *disk, uint64_t arrived)
{
	if (nvl_load(disk->is_closing))
		return false;
	return disk->session ? nvl_load(disk->is_fenced) : arrived > disk->reopen_failed_at;
}

/* Blocks until an I/O that arrived at the time `arrived` may begin. Fails like nvl_membership_await_lease. */
static int await_session(struct nvl_rbd_disk *disk, uint64_t arrived, uint64_t timeout)
{
	int rc = NVL_RBD_FENCED;

	/* If the first attempt discovers that this gateway is fenced, the second one reopens the image. */
	for (unsigned attempt = 0; attempt < 2 && rc == NVL_RBD_FENCED; attempt++) {
		if (must_reopen(disk, arrived))
			reopen(disk);
		if (!disk->session)
			continue;
		if (disk->spec.read_only)
			return 0;
		rc = nvl_membership_await_lease(&disk->session->membership, arrived, timeout,
						&disk->is_closing);
	}
	return rc;
}

/* Returns the status with which I/O fails after await_session has. If hosts cannot be told to use another
 * path, I/O waits for as long as Ceph takes, and the result is 0. */
static uint16_t report_failure(struct nvl_rbd_disk *disk, int rc)
{
	bool hosts_were_told = report_unreachable(disk);

	if (hosts_were_told)
		return NVL_SC_ANA_INACCESSIBLE;
	return rc == -ETIMEDOUT ? 0 : NVL_SC_PATH_ERROR;
}

/* Returns 0 once the I/O may begin, or else the status with which it fails. */
static uint16_t await_permission(struct nvl_rbd_disk *disk, const struct nvl_bdev_io *io)
{
	for (uint64_t timeout = NVL_RBD_PATIENCE;; timeout += RETRY_PAUSE) {
		int rc = await_session(disk, io->started_at, timeout);

		if (!rc)
			return NVL_SC_SUCCESS;

		uint16_t status = report_failure(disk, rc);

		if (status)
			return status;
	}
}

static void run_io(struct nvl_rbd_disk *disk, struct nvl_bdev_io *io)
{
	struct nvl_rbd_progress *progress = nvl_rbd_progress_of(io);
	bool used_this_session = disk->session && progress->generation == disk->generation;

	if (progress->was_fenced && used_this_session) {
		nvl_store(disk->session->image.connection->is_fenced, true);
		nvl_store(disk->is_fenced, true);
	}
	progress->was_fenced = false;
	/* This may block, so it comes before the lease is checked. */
	if (disk->session)
		nvl_rbd_session_refresh_size(disk->session, io->offset + io->len);

	uint16_t status = await_permission(disk, io);

	if (status) {
		nvl_rbd_complete(io, status);
		return;
	}
	progress->generation = disk->generation;
	if (io->op == NVL_BDEV_READ)
		nvl_rbd_begin_step(disk, io);
	else
		nvl_rbd_admit(disk, io);
}

/* A gateway that closes the image in order leaves no watch, lock or entry behind that its peers would have to
 * wait for and fence. One that has been fenced must still drop its hosts, so it does not count as having
 * left.
 */
static void leave(struct nvl_rbd_disk *disk)
{
	struct nvl_rbd_session *session = disk->session;

	if (!session || nvl_load(disk->is_fenced))
		return;
	disk->spec.has_old_hosts = true;
	if (!disk->spec.read_only)
		disk->spec.has_heard_hosts = nvl_token_has_heard_hosts(&session->membership.token);
	pthread_mutex_lock(&disk->lock);
	disk->session = NULL;
	pthread_mutex_unlock(&disk->lock);
	nvl_rbd_session_close(session, NVL_RBD_PATIENCE);
	disk->has_left = true;
}

static void run_health_check(struct nvl_rbd_disk *disk)
{
	if (nvl_load(disk->must_leave)) {
		leave(disk);
		nvl_store(disk->is_out, disk->has_left);
		if (disk->has_left)
			return;
	}

	int rc = await_session(disk, nvl_clock_now(), NVL_RBD_PATIENCE);

	if (nvl_load(disk->is_closing))
		return;
	if (!rc && disk->spec.read_only && nvl_rbd_poll_is_overdue(disk->session))
		rc = -ETIMEDOUT;
	if (rc) {
		bool must_report = !disk->base.is_unavailable || !nvl_list_empty(&disk->waiting);
		uint16_t status = must_report ? report_failure(disk, rc) : 0;

		if (status)
			nvl_rbd_fail_waiting_writes(disk, status);
		nvl_rbd_queue_health_check(disk);
		pause_unless_closing(disk, HEALTH_CHECK_PAUSE);
	} else if (disk->base.is_unavailable) {
		nvl_notice("bdev '%s' reaches its image again", disk->base.opts.name);
		disk->opts.set_unavailable(&disk->base, false);
	}
	if (!disk->spec.read_only)
		nvl_rbd_review(disk);
}

static void run_idle_check(struct nvl_rbd_disk *disk)
{
	bool is_silent = disk->session && nvl_rbd_session_is_silent(disk->session);

	if (is_silent)
		run_health_check(disk);
}

static void run_job(struct nvl_list *job)
{
	struct nvl_bdev_io *io = nvl_container_of(job, struct nvl_bdev_io, link);
	struct nvl_rbd_disk *disk = nvl_rbd_disk_of(io->channel->bdev);

	if (NVL_ASSERTIONS)
		current_disk = disk;
	if (io != &disk->health_check.io && io != &disk->idle_check.io && io != &disk->review.io) {
		run_io(disk, io);
		return;
	}

	bool must_run = begin_job(disk, nvl_container_of(io, struct nvl_rbd_job, io));

	if (!must_run)
		return;
	if (io == &disk->review.io)
		nvl_rbd_review(disk);
	else if (io == &disk->idle_check.io)
		run_idle_check(disk);
	else
		run_health_check(disk);
}

void nvl_rbd_submitter_start(struct nvl_rbd_disk *disk)
{
	nvl_assert(disk->session);
	pthread_mutex_init(&disk->lock, NULL);
	nvl_list_init(&disk->writes);
	nvl_list_init(&disk->waiting);
	disk->origin_watcher.on_answer = on_host_answer;
	disk->health_check.io.channel = disk->idle_check.io.channel = disk->review.io.channel =
		disk->base.channel[0];
	nvl_workers_init(&disk->submitter, "nvl-rbd", 1, run_job);
	nvl_rbd_session_attach(disk->session, &disk->base, &session_callbacks);
}

void nvl_rbd_submitter_stop(struct nvl_rbd_disk *disk)
{
	nvl_assert_may_block();
	pthread_mutex_lock(&disk->lock);
	nvl_assert(nvl_list_empty(&disk->writes));
	nvl_store(disk->is_closing, true);
	if (disk->session && !disk->spec.read_only)
		nvl_membership_wake(&disk->session->membership);
	pthread_mutex_unlock(&disk->lock);
	nvl_workers_stop(&disk->submitter);
	nvl_origins_unwatch(&disk->origin_watcher);
}
