/* Retrying the objects that wait or drain, with no call from the admin. */
#pragma once

#include "config/object.h"

/* The control thread calls these two once the target has started. nvl_config_start makes the objects of the
 * state file, and leaves waiting those that cannot be made yet. It fails only for a mistake that waiting
 * could not mend. Hosts can be let in after it. nvl_config_end_start then waits for the disks that are slow
 * to open. */
int nvl_config_start(struct nvl_config *config, struct nvl_error *err);
void nvl_config_end_start(struct nvl_config *config);

/* Begins the attempts that are due, and returns when it should be called next. The caller holds the target's
 * lock. The thread nvl-retry calls this, so only a test without threads needs to. */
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
/* Tries, on this thread, the users that nvl_retry_users has queued, except for those on other machines. */
void nvl_retry_ready(struct nvl_config *config);
/* Queues an object for a worker. */
void nvl_retry_now(struct nvl_object *object);
/* Queues an object whose attempt waits for I/O. It is for nvl_retry_ready, unless this thread keeps control:
 * it may then be a controller's monitor, which that I/O needs. */
void nvl_retry_soon(struct nvl_object *object);
/* Waits until every queued object has had its first attempt. It gives up when no attempt has ended for the
 * time `patience`. */
void nvl_retry_await(struct nvl_config *config, uint64_t patience);
