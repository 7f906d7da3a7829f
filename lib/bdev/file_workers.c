/* Sharing the workers among the file disks. A disk can always have one call running, however many others are
 * stuck. Further calls come out of a common allowance, of which a disk takes no more than it leaves. */
#include "bdev/file_engine.h"

#define CALLS_OF_DISK_MAX 32U
#define FURTHER_CALLS_MAX 256U

static bool may_start_call(const struct nvl_file_disk *disk)
{
	unsigned left = FURTHER_CALLS_MAX - disk->engine->further_calls;

	return !disk->calls || (disk->calls < CALLS_OF_DISK_MAX && disk->calls <= left);
}

/* Returns the disk's oldest waiting I/O if it may run now. */
static struct nvl_list *start_call(struct nvl_file_disk *disk)
{
	nvl_assert_locked(&disk->engine->lock);
	if (nvl_list_empty(&disk->waiting) || !may_start_call(disk))
		return NULL;
	disk->engine->further_calls += disk->calls > 0;
	disk->calls++;
	return nvl_list_pop(&disk->waiting);
}

static struct nvl_list *end_call_and_start_next(struct nvl_file_disk *disk)
{
	pthread_mutex_lock(&disk->engine->lock);
	disk->calls--;
	disk->engine->further_calls -= disk->calls > 0;

	struct nvl_list *next = start_call(disk);

	pthread_mutex_unlock(&disk->engine->lock);
	return next;
}

/* The next call goes through the pool's queue, so that a busy disk cannot keep the last thread to itself when
 * no more can be started. The completion comes last, because the disk may be closed after it. */
static void run_on_worker(struct nvl_list *job)
{
	struct nvl_bdev_io *io = nvl_container_of(job, struct nvl_bdev_io, link);
	struct nvl_file_disk *disk = nvl_file_of(io->channel->bdev);
	struct nvl_workers *workers = &disk->engine->workers;

	io->status = nvl_file_run(io);

	struct nvl_list *next = end_call_and_start_next(disk);

	if (next)
		nvl_workers_enqueue(workers, next);
	nvl_bdev_complete_from_afar(io);
}

void nvl_file_init_workers(struct nvl_file_engine *engine)
{
	pthread_mutex_init(&engine->lock, NULL);
	nvl_workers_init(&engine->workers, "nvl-disk", UINT_MAX, run_on_worker);
}

void nvl_file_give_to_workers(struct nvl_bdev_io *io)
{
	struct nvl_file_disk *disk = nvl_file_of(io->channel->bdev);

	pthread_mutex_lock(&disk->engine->lock);
	nvl_list_append(&disk->waiting, &io->link);

	struct nvl_list *job = start_call(disk);

	pthread_mutex_unlock(&disk->engine->lock);
	if (job) /* the pool keeps a thread, so it refuses nothing */
		nvl_workers_submit(&disk->engine->workers, job);
}
