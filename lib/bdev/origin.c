#include "bdev/origin.h"

#include <pthread.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct nvl_list watchers = { .next = &watchers, .prev = &watchers };

void nvl_origins_watch(struct nvl_origin_watcher *watcher)
{
	pthread_mutex_lock(&lock);
	nvl_list_append_once(&watchers, &watcher->link);
	pthread_mutex_unlock(&lock);
}

void nvl_origins_unwatch(struct nvl_origin_watcher *watcher)
{
	pthread_mutex_lock(&lock);
	nvl_list_remove(&watcher->link);
	pthread_mutex_unlock(&lock);
}

void nvl_origin_note_answer(struct nvl_bdev_origin *origin, uint64_t sent_at)
{
	nvl_store(origin->present_at, sent_at);
	nvl_store(origin->asked_at, 0);
	pthread_mutex_lock(&lock);
	nvl_list_drain(watcher, &watchers, struct nvl_origin_watcher, link)
		watcher->on_answer(watcher);
	pthread_mutex_unlock(&lock);
}
