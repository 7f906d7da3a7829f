/* How a blocking call takes turns with the home reactor. */
#include "lvol/control.h"

#include "util/clock.h"

#define HOLD_PATIENCE_MIN SEC
#define HOLD_PATIENCE_MAX (8 * SEC)

struct call {
	struct nvl_lvs *store;
	void (*fn)(struct nvl_lvs *store, void *arg);
	void *arg;
};

/* Like nvl_wait_until, with a timeout that starts again whenever the counter `progress` has moved. */
#define wait_while_progress(condition, progress, timeout)                                                    \
	do {                                                                                                 \
		uint64_t seen = nvl_load(progress);                                                          \
		if (nvl_wait_until(condition, timeout) || nvl_load(progress) == seen)                        \
			break;                                                                               \
	} while (true)

static void call_if_home(struct nvl_reactor *reactor, void *arg)
{
	struct call *call = arg;

	if (reactor == call->store->home)
		call->fn(call->store, call->arg);
}

void nvl_lv_call(struct nvl_lvs *store, void (*fn)(struct nvl_lvs *store, void *arg), void *arg)
{
	nvl_reactors_call(store->bdev.reactors, call_if_home, &(struct call){ store, fn, arg });
}

static int time_out(const struct nvl_lvs *store, struct nvl_error *err)
{
	return nvl_fail(err, ETIMEDOUT, "lvstore '%s': bdev '%s' does not answer", store->described.name,
			store->base->opts.name);
}

static void want_hold(struct nvl_lvs *store, void *drains)
{
	nvl_store(store->control.hold, LV_HOLD_WANTED);
	store->control.ticket = *(bool *)drains ? nvl_lv_take_ticket(store) : 0;
	nvl_lv_run(store);
}

static void stop_wanting(struct nvl_lvs *store, NVL_UNUSED void *arg)
{
	if (store->control.hold == LV_HELD)
		return;
	nvl_store(store->control.hold, LV_NOT_HELD);
	nvl_lv_run(store);
}

static bool try_to_hold(struct nvl_lvs *store, bool drains, uint64_t patience)
{
	nvl_lv_call(store, want_hold, &drains);
	if (!nvl_wait_until(nvl_load(store->control.hold) == LV_HELD, patience))
		nvl_lv_call(store, stop_wanting, NULL);
	return nvl_load(store->control.hold) == LV_HELD;
}

/* One op that is stuck, such as on an external parent, must not stall the first writes of all volumes for the
 * whole timeout. So the requests that have been waiting are let in between the attempts. */
int nvl_lv_hold(struct nvl_lvs *store, bool drains, struct nvl_error *err)
{
	struct lv_control *control = &store->control;
	uint64_t left = store->timeout, patience = NVL_MIN(left, HOLD_PATIENCE_MIN);

	while (!try_to_hold(store, drains, patience)) {
		left -= patience;
		patience = NVL_MIN(NVL_MIN(2 * patience, HOLD_PATIENCE_MAX), left);
		if (!patience)
			return time_out(store, err);
	}
	nvl_lv_records_reset(&control->records);
	control->geometry.cluster_count = 0;
	control->order = (struct lv_job){ 0 };
	return 0;
}

int nvl_lv_begin(struct nvl_lvs *store, bool drains, struct nvl_error *err)
{
	if (store->is_read_only)
		return nvl_fail(err, EROFS, "lvstore '%s' is read-only", store->described.name);
	if (nvl_load(store->is_broken))
		return nvl_fail(err, EIO,
				"lvstore '%s' takes no changes until it is opened again; the log says why",
				store->described.name);
	return nvl_lv_hold(store, drains, err);
}

static bool has_enough(const struct lv_map *map, uint64_t clusters)
{
	uint32_t pending = nvl_load(map->pending_count);

	return !pending || clusters + pending <= nvl_lv_free_count(map);
}

int nvl_lv_begin_taking(struct nvl_lvs *store, uint64_t clusters, struct nvl_error *err)
{
	nvl_wait_until(has_enough(&store->map, clusters), store->timeout);
	return nvl_lv_begin(store, false, err);
}

static void queue_change(struct nvl_lvs *store, NVL_UNUSED void *arg)
{
	nvl_store(store->control.change, LV_CHANGE_QUEUED);
	nvl_lv_run(store);
}

/* The commit may yet reach the disk, so a checkpoint has to replace it. */
static void abandon_change(struct nvl_lvs *store, NVL_UNUSED void *arg)
{
	if (store->control.change == LV_CHANGE_ENDED)
		return;
	nvl_store(store->control.change, LV_NO_CHANGE);
	if (store->log.commit) {
		store->log.is_in_doubt = true;
		nvl_store(store->has_ghost, true);
	}
}

static int write_change(struct nvl_lvs *store, struct nvl_error *err)
{
	struct lv_control *control = &store->control;
	unsigned repeats = 0;

	do {
		nvl_lv_call(store, queue_change, NULL);
		wait_while_progress(nvl_load(control->change) == LV_CHANGE_ENDED, store->log.progress,
				    store->timeout);
		if (nvl_load(control->change) != LV_CHANGE_ENDED)
			nvl_lv_call(store, abandon_change, NULL);
		if (nvl_load(control->change) != LV_CHANGE_ENDED)
			return time_out(store, err);
	} while (control->status == NVL_BDEV_WRITES_LOST && repeats++ < LV_REPEATS_MAX);
	if (control->status)
		return nvl_fail(err, EIO,
				"lvstore '%s': writing its metadata to bdev '%s' failed with status %#x",
				store->described.name, store->base->opts.name, control->status & NVL_SC_MASK);
	return 0;
}

int nvl_lv_commit(struct nvl_lvs *store, struct nvl_error *err)
{
	struct lv_records *records = &store->control.records;
	int rc = records->lacks_memory ? nvl_fail_no_memory(err) : write_change(store, err);

	if (rc || nvl_lv_records_are_empty(records))
		return rc;
	nvl_lvs_lock(store);
	nvl_lv_foresee(store, records);

	bool is_applied = nvl_lv_apply_commit(store, records);

	rc = is_applied ? nvl_lv_describe(store, records, NULL) : -ENOMEM;
	nvl_lvs_unlock(store);
	nvl_assert(rc != -EUCLEAN);
	if (rc && is_applied)
		nvl_lv_break(store, "out of memory");
	nvl_lv_records_reset(records);
	return rc ? nvl_fail_no_memory(err) : 0;
}

static void release(struct nvl_lvs *store, NVL_UNUSED void *arg)
{
	nvl_store(store->control.hold, LV_NOT_HELD);
	nvl_lv_tidy_restart(store, &store->control.order);
	nvl_lv_run(store);
}

int nvl_lv_end(struct nvl_lvs *store, int rc)
{
	nvl_lv_call(store, release, NULL);
	nvl_lv_release_externals(store);
	return rc;
}

static void withdraw(struct nvl_lvs *store, NVL_UNUSED void *arg)
{
	nvl_lv_tidy_withdraw(store);
}

void nvl_lvs_set_interrupter(struct nvl_lvs *store, bool (*is_wanted)(void *arg), void *arg)
{
	store->control.is_wanted = is_wanted;
	store->control.wanted_arg = arg;
}

/* A job takes a step before it gives way, so it ends however often it is interrupted. */
static bool must_give_way(const struct nvl_lvs *store, uint64_t steps_before)
{
	const struct lv_control *control = &store->control;

	return control->is_wanted && nvl_load(store->tidy.steps) != steps_before &&
	       control->is_wanted(control->wanted_arg);
}

int nvl_lv_order(struct nvl_lvs *store, struct lv_job job, struct nvl_error *err)
{
	struct lv_tidy *tidy = &store->tidy;
	uint64_t steps = nvl_load(tidy->steps);
	int rc;

	store->control.order = job;
	nvl_lv_call(store, release, NULL);
	wait_while_progress(nvl_load(tidy->order_has_ended) || must_give_way(store, steps), tidy->progress,
			    store->timeout);
	if (!nvl_load(tidy->order_has_ended))
		rc = must_give_way(store, steps)
			     ? nvl_fail(err, EAGAIN, "lvstore '%s' was interrupted while it copied data",
					store->described.name)
			     : time_out(store, err);
	else if (tidy->order_status)
		rc = nvl_fail(err, EIO, "lvstore '%s': copying data failed with status %#x",
			      store->described.name, tidy->order_status & NVL_SC_MASK);
	else
		rc = nvl_lv_begin(store, false, err);
	if (rc) {
		nvl_lv_call(store, withdraw, NULL);
		nvl_lv_release_externals(store);
	}
	return rc;
}

static void add_to_run(struct lv_filler *filler, uint32_t index, uint32_t cluster, uint32_t flags)
{
	struct lv_assign_record *run = &filler->run;
	uint32_t next_cluster = run->cluster == LV_NONE ? LV_NONE : run->cluster + run->count;

	if (run->count && index == run->index + run->count && cluster == next_cluster &&
	    flags == run->flags) {
		run->count++;
		return;
	}
	if (run->count)
		nvl_lv_add(filler->store, &run->head);
	*run = (struct lv_assign_record){ LV_HEAD(LV_ASSIGN, *run, filler->layer), index, cluster, 1, flags };
}

void nvl_lv_fill(struct lv_filler *filler, uint32_t index, uint32_t flags)
{
	uint32_t cluster =
		filler->lacks_space ? LV_NONE : nvl_lv_find_free(&filler->store->map, filler->next_cluster);

	filler->clusters_wanted++;
	filler->lacks_space = cluster == LV_NONE;
	if (filler->lacks_space)
		return;
	filler->next_cluster = cluster + 1;
	add_to_run(filler, index, cluster, flags);
}

void nvl_lv_fill_with_hole(struct lv_filler *filler, uint32_t index)
{
	const struct lv_map *map = &filler->store->map;

	if (map->hole_count + filler->holes >= nvl_lv_holes_max(map)) {
		nvl_lv_fill(filler, index, LV_OPAQUE);
		return;
	}
	filler->holes++;
	add_to_run(filler, index, LV_NONE, LV_OPAQUE);
}

int nvl_lv_finish_filling(struct lv_filler *filler, struct nvl_error *err)
{
	const struct lv_map *map = &filler->store->map;

	if (filler->lacks_space)
		return nvl_fail(err, ENOSPC,
				"that takes %" PRIu64 " clusters, and lvstore '%s' has %u free%s",
				filler->clusters_wanted, map->record.name,
				nvl_lv_free_count(map) - map->pending_count,
				map->pending_count ? "; more are still being cleared" : "");
	if (filler->run.count)
		nvl_lv_add(filler->store, &filler->run.head);
	return 0;
}
