/* Making the disks again after an upgrade; see target/heritage.h. */
#include "config/returning.h"

#include "config/arrays.h"
#include "config/examine.h"
#include "config/retry.h"
#include "config/stores.h"
#include "target/heritage.h"
#include "util/clock.h"

#define PAUSE_MIN (200 * USEC)
#define PAUSE_MAX (10 * MSEC)

/* A found disk has no work to do but that of its parent. */
bool nvl_object_must_return_later(const struct nvl_object *object)
{
	const struct nvl_target *target = object->config->target;
	const struct nvl_kind *kind = object->kind;
	const struct nvl_bdev_driver *driver = kind->data;

	if (!nvl_heritage_is_pausing(target) || nvl_object_unmet_need(object))
		return false;
	if (kind->is_remote || kind->family == NVL_STORE)
		return true;
	if (kind->family != NVL_DISK || kind->is_found)
		return false;
	return !driver || !driver->handover || !driver->handover->opens_at_once ||
	       !nvl_heritage_find(target, object->name->text, driver);
}

/* Whether all that is missing are controllers whose fast_io_fail_timeout_sec has passed, and what needs them.
 */
static bool fails_fast(const struct nvl_config *config, uint64_t waited)
{
	bool is_due = false;

	nvl_list_for_each(object, &config->pending, struct nvl_object, in_pending) {
		const struct nvl_controller_opts *opts = object->params;

		if (object->kind->family != NVL_CONTROLLER) {
			if (object->kind == &nvl_array_kind || !nvl_object_unmet_need(object))
				return false;
			continue;
		}

		uint64_t timeout = opts->fast_io_fail_timeout_sec
					   ?: config->settings->nvme_opts.fast_io_fail_timeout_sec;

		if (!nvl_controller_is_remote(opts) || !timeout || waited < timeout * SEC)
			return false;
		is_due = true;
	}
	return is_due;
}

/* It also waits for examinations, since they may bring volumes. */
void nvl_config_await_return(struct nvl_config *config)
{
	struct nvl_target *target = config->target;
	uint64_t began_at = nvl_clock_now();

	for (uint64_t pause = PAUSE_MIN;; pause = NVL_MIN(pause + pause / 2, PAUSE_MAX)) {
		bool copies_wait = nvl_copies_go_on(config);
		bool disks_wait = nvl_heritage_awaits_any(target) || nvl_config_is_examining(config);
		uint64_t waited = nvl_clock_now() - began_at;

		if (!(copies_wait || disks_wait) || waited >= NVL_RETURN_PATIENCE ||
		    fails_fast(config, waited) || nvl_load(target->stopping))
			break;
		nvl_retry_due(config);
		nvl_target_sleep(target, pause);
	}
	nvl_heritage_end(target);
}
