/* Shallow copies by their IDs. A copy's outcome is kept after its end, until somebody has asked for it. */
#include "target/stores.h"

#include <stdlib.h>

struct nvl_target_copy *nvl_target_find_copy(struct nvl_target *target, uint32_t id)
{
	nvl_list_for_each(copy, &target->copies, struct nvl_target_copy, link)
		if (copy->id == id)
			return copy;
	return NULL;
}

int nvl_target_check_not_copied(struct nvl_target *target, const struct nvl_target_store *store,
				const struct nvl_lvol *source, struct nvl_error *err)
{
	nvl_list_for_each(copy, &target->copies, struct nvl_target_copy, link)
		if (copy->running && copy->store == store && (!source || copy->source == source))
			return nvl_fail(err, EBUSY, "shallow copy %u still reads from the %s", copy->id,
					source ? "volume" : "store");
	return 0;
}

void nvl_target_forget_copy(struct nvl_target_copy *copy)
{
	nvl_list_remove(&copy->link);
	free(copy);
}

/* At the limit, the oldest outcome gives way. */
static int make_room(struct nvl_target *target, struct nvl_error *err)
{
	struct nvl_target_copy *oldest_ended = NULL;
	unsigned count = 0;

	nvl_list_for_each(copy, &target->copies, struct nvl_target_copy, link) {
		count++;
		if (!oldest_ended && !copy->running && !copy->interrupted.member)
			oldest_ended = copy;
	}
	if (count < NVL_COPIES_MAX)
		return 0;
	if (!oldest_ended)
		return nvl_fail(err, ENOSPC, "%u shallow copies are running, the most there can be", count);
	nvl_target_forget_copy(oldest_ended);
	return 0;
}

int nvl_target_start_copy(struct nvl_target *target, const struct nvl_target_store *store,
			  struct nvl_lvol *source, struct nvl_bdev *to, uint32_t *id, struct nvl_error *err)
{
	struct nvl_target_copy *copy = calloc(1, sizeof(*copy));
	int rc = copy ? make_room(target, err) : nvl_fail_no_memory(err);

	if (!rc)
		rc = nvl_yielding(target, nvl_lvol_copy_start(source, to, NULL, NULL, &copy->running, err));
	if (rc) {
		free(copy);
		return rc;
	}
	*id = copy->id = ++target->last_copy_id;
	copy->source = source;
	copy->store = store;
	nvl_list_append(&target->copies, &copy->link);
	return 0;
}

void nvl_target_abandon_copy(struct nvl_target_copy *copy, int error)
{
	copy->interrupted = (struct nvl_reader){ 0 };
	copy->outcome.has_ended = true;
	copy->outcome.error = error;
}

int nvl_target_go_on_copying(struct nvl_target *target, struct nvl_target_copy *copy,
			     const struct nvl_target_store *store, struct nvl_lvol *source,
			     struct nvl_bdev *to, struct nvl_error *err)
{
	uint64_t offset = nvl_saved_uint(copy->interrupted, "offset", INT64_MAX);
	struct nvl_lvol_copy *running;
	int rc = nvl_unlocked(target, nvl_lvol_copy_start_at(source, to, offset, &running, err));

	if (rc) {
		nvl_target_abandon_copy(copy, -rc);
		return rc;
	}
	copy->interrupted = (struct nvl_reader){ 0 };
	copy->running = running;
	copy->source = source;
	copy->store = store;
	return 0;
}

int nvl_target_end_copy(struct nvl_target *target, struct nvl_target_copy *copy, struct nvl_error *err)
{
	if (!copy->running)
		return 0;
	copy->outcome = nvl_lvol_copy_progress(copy->running);

	int rc = nvl_unlocked(target, nvl_lvol_copy_free(copy->running, err));

	if (rc != -EBUSY)
		copy->running = NULL;
	return rc == -EBUSY ? rc : 0;
}
