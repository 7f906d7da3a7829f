/* The home reactor's loop for one mirror, and the events that start it. */
#include "raid/mirror.h"

static void deliver_kick(struct nvl_msg *msg)
{
	struct rd_mirror *mirror = nvl_container_of(msg, struct rd_mirror, kick);

	/* As an exchange, this sees all that was published by those who found the flag set. */
	(void)rd_take(mirror->is_kicked);
	nvl_rd_run(mirror);
}

void nvl_rd_kick(struct rd_mirror *mirror)
{
	if (!__atomic_exchange_n(&mirror->is_kicked, true, __ATOMIC_ACQ_REL))
		nvl_post(mirror->home, &mirror->kick, deliver_kick);
}

static void time_is_up(struct nvl_timer *timer)
{
	nvl_rd_run(nvl_container_of(timer, struct rd_mirror, timer));
}

bool nvl_rd_is_due(struct rd_mirror *mirror, uint64_t time)
{
	if (time <= mirror->home->now)
		return true;
	mirror->timer.fire = time_is_up;
	if (!nvl_timer_armed(&mirror->timer) || time < mirror->timer.due)
		nvl_timer_arm(&mirror->home->timers, &mirror->timer, time);
	return false;
}

void nvl_rd_publish_view(struct rd_mirror *mirror)
{
	union rd_view view = { .current = nvl_load(mirror->is_superseded) ? 0 : mirror->current,
			       .writable = mirror->writable,
			       .is_settled = mirror->is_settled };

	rd_for_each_slot(slot, mirror->writable) view.unavailable |=
		(uint8_t)(nvl_load(mirror->disks[slot]->is_unavailable) << slot);
	if (view.word != rd_view_of(mirror).word)
		nvl_store(mirror->view.word, view.word);
}

static bool is_quiet(const struct rd_mirror *mirror)
{
	const struct rd_commit *commit = &mirror->commit;

	return !mirror->sweep.is_wanted && mirror->sweep.phase == RD_SWEEP_IDLE &&
	       commit->batches_ended == commit->batches_begun &&
	       !(mirror->is_closing && mirror->sync.is_running);
}

void nvl_rd_run(struct rd_mirror *mirror)
{
	nvl_assert_on_reactor(mirror->home);
	if (mirror->is_stopped || mirror->is_paused || !mirror->is_started)
		return;
	nvl_rd_take_events(mirror);
	nvl_rd_run_visits(mirror);
	nvl_rd_run_probes(mirror);
	/* The last sweep waits for the background work, so that it can record all of it. */
	if (!mirror->is_closing || !mirror->sync.is_running)
		nvl_rd_run_sweep(mirror);
	nvl_rd_run_commit(mirror);
	nvl_rd_run_sync(mirror);
	nvl_rd_publish_status(mirror);
	nvl_store(mirror->is_quiet, is_quiet(mirror));
}

void nvl_rd_follow_lower(struct nvl_bdev *bdev, struct nvl_bdev *lower, enum nvl_bdev_event event)
{
	struct rd_mirror *mirror = rd_mirror_of(bdev);

	if (event == NVL_BDEV_HEALTH || !nvl_load(mirror->takes_events))
		return;
	for (unsigned slot = 0; slot < NVL_RAID_MIRRORS_MAX; slot++) {
		if (nvl_load(mirror->disks[slot]) != lower)
			continue;
		if (event == NVL_BDEV_LOST_WRITES)
			rd_set_bits(mirror->suspects, (uint16_t)(0x101U << slot));
		else if (event == NVL_BDEV_RESCANNED)
			nvl_store(mirror->may_be_taken, true);
		else if (event == NVL_BDEV_BACK || event == NVL_BDEV_RESIZED)
			rd_set_bits(mirror->returned, (uint8_t)rd_bit(slot));
	}
	nvl_rd_kick(mirror);
}
