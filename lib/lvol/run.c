/* The home reactor's loop for one store. */
#include "lvol/store.h"

static void deliver_kick(struct nvl_msg *msg)
{
	struct nvl_lvs *store = nvl_container_of(msg, struct nvl_lvs, kick);

	store->is_kicked = false;
	nvl_lv_run(store);
}

void nvl_lv_kick(struct nvl_lvs *store)
{
	nvl_assert_on_reactor(store->home);
	nvl_assert(!store->is_stopped);
	if (store->is_kicked)
		return;
	store->is_kicked = true;
	nvl_post(store->home, &store->kick, deliver_kick);
}

static bool can_be_held(const struct nvl_lvs *store)
{
	return !store->op_count && !store->log.is_busy &&
	       nvl_lv_grace_has_ended(store, store->control.ticket);
}

void nvl_lv_run(struct nvl_lvs *store)
{
	struct lv_control *control = &store->control;

	nvl_assert_on_reactor(store->home);
	if (control->hold == LV_HOLD_WANTED && can_be_held(store))
		nvl_store(control->hold, LV_HELD);
	if (control->hold != LV_HELD) {
		nvl_lv_reclaim_run(store);
		nvl_lv_resume_ops(store);
	}
	if (control->hold == LV_NOT_HELD) {
		nvl_lv_admit(store);
		nvl_lv_tidy_run(store);
	}
	nvl_lv_log_run(store);
}
