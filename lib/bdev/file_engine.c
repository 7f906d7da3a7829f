/* The life of a target's file engine, from its first file disk to its last. */
#include "bdev/file_engine.h"

#include "util/log.h"

#include <stdlib.h>

/* All reactors together take at most a quarter of the default fs.aio-max-nr. */
#define AIO_ENTRIES_IN_ALL 16384U
#define AIO_ENTRIES_OF_REACTOR 1024U

static pthread_mutex_t engines_lock = PTHREAD_MUTEX_INITIALIZER;
static struct nvl_list engines = { .next = &engines, .prev = &engines };

static void free_engine(struct nvl_file_engine *engine)
{
	for (unsigned i = 0; i < engine->reactors->count; i++)
		if (engine->queue[i])
			nvl_file_queue_close(engine->queue[i]);
	nvl_workers_stop(&engine->workers);
	free(engine);
}

static int find_or_create(struct nvl_reactors *reactors, struct nvl_file_engine **out)
{
	nvl_list_for_each(existing, &engines, struct nvl_file_engine, link) {
		if (existing->reactors == reactors) {
			*out = existing;
			return 0;
		}
	}

	struct nvl_file_engine *engine = nvl_alloc_lines(sizeof(*engine));

	if (!engine)
		return -ENOMEM;
	engine->reactors = reactors;
	nvl_file_init_workers(engine);

	int rc = nvl_workers_keep_one(&engine->workers);

	for (unsigned i = 0; !rc && i < reactors->count; i++)
		rc = nvl_file_queue_open(reactors->at[i], &engine->queue[i]);
	if (rc) {
		free_engine(engine);
		return rc;
	}
	nvl_list_append(&engines, &engine->link);
	*out = engine;
	return 0;
}

/* Each new disk tries again for the contexts that are missing, since the limit may have been raised. */
static void open_contexts(struct nvl_file_engine *engine, const struct nvl_bdev *bdev)
{
	unsigned count = engine->reactors->count;
	int rc = 0;

	for (unsigned i = 0; !rc && i < count; i++)
		if (!engine->queue[i]->aio.depth)
			rc = nvl_aio_open(&engine->queue[i]->aio,
					  NVL_MIN(AIO_ENTRIES_IN_ALL / count, AIO_ENTRIES_OF_REACTOR));
	if (rc)
		nvl_warn_limited("bdev '%s' gets no AIO context and uses threads, which is slower: %s",
				 bdev->opts.name,
				 rc == -EAGAIN ? "raise fs.aio-max-nr" : strerrordesc_np(-rc));
}

int nvl_file_join_engine(struct nvl_file_disk *disk, struct nvl_error *err)
{
	pthread_mutex_lock(&engines_lock);

	int rc = find_or_create(disk->base.reactors, &disk->engine);

	if (!rc) {
		disk->engine->disks++;
		if (disk->access == NVL_FILE_BY_AIO)
			open_contexts(disk->engine, &disk->base);
	}
	pthread_mutex_unlock(&engines_lock);
	nvl_list_init(&disk->waiting);
	return rc ? nvl_fail(err, -rc, "cannot start the threads for filename '%s': %m",
			     disk->base.opts.filename)
		  : 0;
}

static void stop_polling(struct nvl_reactor *reactor, void *arg)
{
	struct nvl_file_engine *engine = arg;

	nvl_list_remove(&engine->queue[reactor->index]->poller.link);
}

void nvl_file_leave_engine(struct nvl_file_disk *disk)
{
	struct nvl_file_engine *engine = disk->engine;

	pthread_mutex_lock(&engines_lock);

	bool is_last = !--engine->disks;

	if (is_last)
		nvl_list_remove(&engine->link);
	pthread_mutex_unlock(&engines_lock);
	if (!is_last)
		return;
	nvl_reactors_call(engine->reactors, stop_polling, engine);
	free_engine(engine);
}
