/* After a power cut, gateways are up long before Ceph is. The state file's images are tried until they come.
 */
#include "rpc/method.h"

#include "util/clock.h"

#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

#define PAUSE_FIRST (1 * SEC)
#define PAUSE_LONGEST (30 * SEC)

struct nvl_retries {
	pthread_t thread;
	sem_t stop;
};

static bool is_stopped_within(sem_t *stop, uint64_t pause)
{
	struct timespec deadline = nvl_timespec(nvl_clock_now() + pause);

	return !TEMP_FAILURE_RETRY(sem_clockwait(stop, CLOCK_MONOTONIC, &deadline));
}

static void *retry(void *arg)
{
	struct nvl_rpc *rpc = arg;
	bool some_wait = true;
	size_t turn = 0;

	for (uint64_t pause = PAUSE_FIRST; some_wait && !is_stopped_within(&rpc->retries->stop, pause);
	     pause = NVL_MIN(2 * pause, PAUSE_LONGEST)) {
		nvl_target_begin(rpc->target);
		some_wait = nvl_state_retry_images(rpc, &turn);
		nvl_target_end(rpc->target);
	}
	return NULL;
}

void nvl_retries_start(struct nvl_rpc *rpc)
{
	if (rpc->retries)
		return;
	rpc->retries = malloc(sizeof(*rpc->retries));
	if (rpc->retries && !sem_init(&rpc->retries->stop, 0, 0) &&
	    !nvl_env_start_thread(&rpc->retries->thread, "nvl-retry", retry, rpc))
		return;
	nvl_warn("cannot start a thread; the images that the state file waits for are tried at the next "
		 "start");
	free(rpc->retries);
	rpc->retries = NULL;
}

void nvl_retries_stop(struct nvl_rpc *rpc)
{
	if (!rpc->retries)
		return;
	sem_post(&rpc->retries->stop);
	pthread_join(rpc->retries->thread, NULL);
	free(rpc->retries);
}
