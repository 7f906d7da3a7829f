/* Making the objects of the state file, when the target starts. */
#include "config/retry.h"

#include "config/kinds.h"
#include "config/record.h"
#include "config/returning.h"
#include "target/heritage.h"

/* A namespace can wait for its disk, so a slow disk keeps hosts out only for this long. */
#define HOSTS_WAIT (2 * SEC)
/* The start lasts until a silent machine has had its timeout, so that the first RPC sees every outcome. */
#define START_WAITS (11 * SEC)

static void queue_first_attempt(struct nvl_object *object, NVL_UNUSED void *arg)
{
	if (object->kind->family <= NVL_DISK && nvl_object_is_untried(object) &&
	    !nvl_object_unmet_need(object))
		nvl_retry_now(object);
}

/* Walking the list is safe: the caller keeps other changes out, and an attempt never frees a declared object
 * of its own family. */
static int make_family(struct nvl_config *config, enum nvl_family family, struct nvl_error *err)
{
	nvl_list_for_each(object, &config->objects[family], struct nvl_object, in_family) {
		bool is_queued = object->is_busy || nvl_list_linked(&object->in_queue);

		if (nvl_object_is_untried(object) && (family > NVL_DISK || !is_queued))
			nvl_object_attempt(object);
		if (object->state == NVL_OBJECT_WAITING && !object->kind->may_wait)
			return nvl_fail(err, EINVAL, "%s: %s: %s", nvl_record_path(config),
					object->kind->method,
					object->error ? object->error->message : "out of memory");
	}
	return 0;
}

/* A host that must authenticate has to be listed before any listener opens, or allow_any_host would let it in
 * without a key. So no listener opens after a failure. */
int nvl_config_start(struct nvl_config *config, struct nvl_error *err)
{
	int rc = 0;

	config->started_families = NVL_DISK + 1;
	if (!config->target->heritage) { /* an upgrade waits for no disk, and queues the slow ones below */
		nvl_config_walk(config, queue_first_attempt, NULL);
		nvl_retry_await(config, HOSTS_WAIT);
	}
	nvl_target_keep_control(config->target, true);
	for (enum nvl_family family = 0; !rc && family < NVL_FAMILIES; family++) {
		config->started_families = NVL_MAX(config->started_families, family + 1);
		rc = make_family(config, family, err);
		if (config->target->heritage && family <= NVL_DISK)
			nvl_retry_ready(config);
	}
	nvl_retry_ready(config);
	nvl_target_keep_control(config->target, false);
	return rc;
}

void nvl_config_end_start(struct nvl_config *config)
{
	bool follows_upgrade = config->target->heritage;

	if (follows_upgrade)
		nvl_config_await_return(config);
	nvl_retry_await(config, follows_upgrade ? 0 : START_WAITS - HOSTS_WAIT);
}
