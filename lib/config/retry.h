/* Making the objects that wait, by themselves. */
#pragma once

#include "config/object.h"

/* These two are for the control thread, once the target has started. The first makes the stored objects, and
 * leaves those that cannot be made waiting; it fails only for a mistake that waiting could not mend. Hosts
 * can be let in then. The second waits for the disks that are slow to open. */
int nvl_config_start(struct nvl_config *config, struct nvl_error *err);
void nvl_config_end_start(struct nvl_config *config);

/* Begins the attempts that are due, with the target's lock held. Returns the time of the next call. The
 * thread nvl-retry does this, so only a test that has no threads needs to. */
uint64_t nvl_retry_due(struct nvl_config *config);

/* The rest is private to lib/config. */

static inline bool nvl_object_is_untried(const struct nvl_object *object)
{
	return object->error && object->error->code == EINPROGRESS;
}

/* Returns false without memory. */
bool nvl_retries_init(struct nvl_config *config);
/* Waits for the attempts that are under way. The caller must not be the control thread. */
void nvl_retries_stop(struct nvl_config *config);

/* Plans the next attempt at an object that waits or drains. */
void nvl_retry_later(struct nvl_object *object);
/* Queues the users of an object that has become present. */
void nvl_retry_users(const struct nvl_object *object);
/* Tries the queued users that cannot be slow, on this thread. */
void nvl_retry_ready(struct nvl_config *config);
/* Queues an object for a worker. */
void nvl_retry_now(struct nvl_object *object);
/* Waits for the first attempts at the queued objects, but not once none has ended for `patience`. */
void nvl_retry_await(struct nvl_config *config, uint64_t patience);
