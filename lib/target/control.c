/* Taking turns as the control thread. */
#include "target/target.h"

#include "util/assert.h"
#include "util/clock.h"

void nvl_target_begin(struct nvl_target *target)
{
	pthread_mutex_lock(&target->control);
	target->control_depth++;
	pthread_mutex_lock(&target->lock);
}

bool nvl_target_try_begin(struct nvl_target *target)
{
	if (pthread_mutex_trylock(&target->control))
		return false;
	target->control_depth++;
	pthread_mutex_lock(&target->lock);
	return true;
}

void nvl_target_end(struct nvl_target *target)
{
	nvl_assert(target->control_depth);
	pthread_mutex_unlock(&target->lock);
	target->control_depth--;
	pthread_mutex_unlock(&target->control);
}

bool nvl_target_can_yield(const struct nvl_target *target)
{
	return target->control_depth == 1;
}

void nvl_target_keep_control(struct nvl_target *target, bool keeps)
{
	target->control_depth += keeps ? 1 : -1;
}

bool nvl_target_yield(struct nvl_target *target)
{
	bool yields = nvl_target_can_yield(target);

	if (yields)
		nvl_target_end(target);
	else
		pthread_mutex_unlock(&target->lock);
	return yields;
}

void nvl_target_resume(struct nvl_target *target, bool has_yielded)
{
	if (has_yielded)
		nvl_target_begin(target);
	else
		pthread_mutex_lock(&target->lock);
}

void nvl_target_sleep(struct nvl_target *target, uint64_t duration)
{
	bool has_yielded = nvl_target_yield(target);

	nvl_clock_sleep(duration);
	nvl_target_resume(target, has_yielded);
}
