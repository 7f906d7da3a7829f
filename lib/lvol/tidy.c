/* Runs the background jobs, one at a time: dissolving hidden layers, finishing inflated ones, and the copying
 * that a blocking call orders. A job goes through a layer's indexes and starts an op wherever there is a step
 * to take.
 *
 * Each layer is visited once in a round. A new round begins whenever a layer may have become easier to tidy.
 */
#include "lvol/store.h"

#include "util/log.h"

#define COPIES_MAX 4U
#define OPS_MAX 256U
/* Applying a step visits the layer's descendants, so a store with many layers takes fewer steps at once. */
#define LAYER_VISITS_MAX 8192U
#define COST_PER_TURN 4096U
#define LATER (10 * SEC)

static void begin_round(struct lv_tidy *tidy)
{
	tidy->round++;
	tidy->has_scanned = false;
}

static void later_has_come(struct nvl_timer *timer)
{
	struct nvl_lvs *store = nvl_container_of(timer, struct nvl_lvs, tidy.timer);

	begin_round(&store->tidy);
	nvl_lv_kick(store);
}

void nvl_lv_tidy_later(struct nvl_lvs *store)
{
	store->tidy.timer.fire = later_has_come;
	if (!nvl_timer_armed(&store->tidy.timer))
		nvl_after(store->home, &store->tidy.timer, LATER);
}

void nvl_lv_tidy_restart(struct nvl_lvs *store, const struct lv_job *order)
{
	struct lv_tidy *tidy = &store->tidy;

	nvl_assert(!tidy->ops);
	begin_round(tidy);
	tidy->job = *order;
	tidy->job.layer = order->top;
	tidy->has_order = tidy->job.is_ordered = order->kind != LV_NO_JOB;
	nvl_store(tidy->order_has_ended, false);
}

void nvl_lv_tidy_withdraw(struct nvl_lvs *store)
{
	store->tidy.has_order = false;
	store->tidy.job.is_withdrawn = store->tidy.job.is_ordered;
	nvl_lv_kick(store);
}

static bool must_pause(const struct nvl_lvs *store)
{
	const struct lv_job *job = &store->tidy.job;

	if (job->is_withdrawn || (job->is_ordered && job->status))
		return true;
	/* The log tries again by itself, and an order is told of the failure. */
	return store->control.hold != LV_NOT_HELD || (store->log.is_failing && !job->is_ordered);
}

static void stop_copying(struct lv_op *op)
{
	op->store->tidy.copies -= op->is_copying;
	op->is_copying = false;
}

static void end_op(struct lv_op *op, uint16_t status)
{
	struct lv_tidy *tidy = &op->store->tidy;

	stop_copying(op);
	tidy->job.status = tidy->job.status ?: status;
	tidy->ops--;
	nvl_lv_op_free(op);
}

static void end_step(struct lv_op *op, uint16_t status)
{
	struct lv_tidy *tidy = &op->store->tidy;

	if (!status) {
		tidy->job.has_changed = true;
		nvl_count(tidy->steps, 1);
		nvl_count(tidy->progress, 1);
	}
	if (status || op->record.head.type != LV_PIECES)
		end_op(op, status);
	else
		nvl_lv_op_defer(op, nvl_lv_op_start);
}

static void begin_step(struct lv_op *op)
{
	struct nvl_lvs *store = op->store;
	struct lv_tidy *tidy = &store->tidy;
	bool pauses = must_pause(store);
	unsigned cost = 0;
	enum lv_step step = pauses ? LV_STEP_NONE : nvl_lv_plan_step(&store->map, &tidy->job, op, &cost);

	tidy->job.must_repeat |= pauses;
	stop_copying(op);
	op->is_copying = step == LV_STEP_COPY;
	tidy->copies += op->is_copying;
	op->end = step == LV_STEP_NONE ? end_op : end_step;
	if (step == LV_STEP_NONE)
		nvl_lv_op_finish(op, NVL_SC_SUCCESS);
	else
		nvl_lv_take_step(op, step);
}

static struct lv_op *new_op(struct nvl_lvs *store, uint32_t index, void (*begin)(struct lv_op *op))
{
	struct lv_op *op = nvl_lv_op_new(store, index);

	if (!op) {
		store->tidy.job.status = NVL_SC_INTERNAL;
		return NULL;
	}
	op->begin = begin;
	op->end = end_step;
	store->tidy.ops++;
	return op;
}

/* Returns true once it has passed the last index. */
static bool advance(struct nvl_lvs *store)
{
	struct lv_tidy *tidy = &store->tidy;
	struct lv_job *job = &tidy->job;
	unsigned ops_max = NVL_MIN(LAYER_VISITS_MAX / store->map.layer_count + COPIES_MAX, OPS_MAX), cost = 0;
	struct lv_op probe;

	while ((job->index = nvl_lv_skip_shared(job->layer, job->index)) < job->layer->record.size) {
		if (tidy->ops >= ops_max || tidy->copies >= COPIES_MAX)
			return false;
		if (cost >= COST_PER_TURN) {
			nvl_count(tidy->progress, 1);
			nvl_lv_kick(store);
			return false;
		}
		probe.index = job->index++;

		bool has_step = nvl_lv_plan_step(&store->map, job, &probe, &cost) != LV_STEP_NONE;
		struct lv_op *op = has_step ? new_op(store, probe.index, begin_step) : NULL;

		if (op)
			nvl_lv_op_start(op);
	}
	return true;
}

/* Starts the op that removes a dissolved layer, or unlinks an inflated one. */
static void start_last_step(struct nvl_lvs *store)
{
	const struct lv_job *job = &store->tidy.job;
	const struct lv_layer *layer = job->layer;
	bool is_detached =
		!layer->backing || (layer->entry_count == layer->record.size && !layer->linked_count);
	bool is_ready = job->kind == LV_DISSOLVE ? !layer->entry_count : is_detached;
	struct lv_op *op = is_ready ? new_op(store, 0, nvl_lv_op_commit) : NULL;

	if (!op)
		return;
	if (job->kind == LV_DISSOLVE) {
		op->record.head = LV_HEAD(LV_REMOVE, op->record.head, layer->record.head.layer);
	} else {
		op->record.layer = layer->record;
		op->record.layer.flags &= ~LV_INFLATING;
		op->record.layer.backing = 0;
		op->record.layer.backed = layer->external ? layer->record.backed : 0;
	}
	nvl_lv_op_start(op);
}

static void end_job(struct nvl_lvs *store)
{
	struct lv_tidy *tidy = &store->tidy;
	const struct lv_job *job = &tidy->job;

	if (job->is_ordered) {
		tidy->order_status = job->status;
		nvl_store(tidy->order_has_ended, true);
	} else if (job->status) {
		nvl_warn_limited(
			"lvstore '%s': copying or freeing clusters in the background failed with status %#x, "
			"and is tried again later",
			store->map.record.name, job->status & NVL_SC_MASK);
		nvl_lv_tidy_later(store);
	}
	if (job->has_changed)
		begin_round(tidy);
	tidy->job = (struct lv_job){ 0 };
	nvl_lv_kick(store);
}

/* For when a pass over a layer has ended, and its ops too. */
static void end_pass(struct nvl_lvs *store)
{
	struct lv_job *job = &store->tidy.job;
	struct lv_layer *next =
		job->kind == LV_SEAL ? nvl_lv_next_layer(&store->map, job->layer, job->top) : NULL;

	nvl_lv_kick(store);
	if (job->status || (job->is_ordered && !job->must_repeat && !next)) {
		end_job(store);
	} else if (job->must_repeat || next) {
		job->layer = job->must_repeat ? job->layer : next;
		job->index = 0;
		job->must_repeat = false;
	} else {
		job->is_finishing = true;
		start_last_step(store);
	}
}

/* A hidden layer that is inflating needs its entries until that is done, unless nobody reads it. */
static enum lv_job_kind job_for(const struct lv_layer *layer)
{
	bool inflates = layer->record.flags & LV_INFLATING;

	if (layer->record.flags & LV_HIDDEN && (!inflates || nvl_list_empty(&layer->dependants)))
		return LV_DISSOLVE;
	return inflates ? LV_DETACH : LV_NO_JOB;
}

/* Dissolving comes first, because it frees space. */
static void choose_job(struct nvl_lvs *store)
{
	struct lv_tidy *tidy = &store->tidy;
	struct lv_job job = { 0 };

	nvl_list_for_each(layer, &store->map.untidy, struct lv_layer, untidy_link) {
		enum lv_job_kind kind = layer->tidied_in == tidy->round ? LV_NO_JOB : job_for(layer);

		if (kind == LV_DISSOLVE || (kind && !job.kind))
			job = (struct lv_job){ .kind = kind, .top = layer, .layer = layer };
		if (kind == LV_DISSOLVE)
			break;
	}
	if (job.layer)
		job.layer->tidied_in = tidy->round;
	tidy->has_scanned = !job.kind;
	tidy->job = job;
}

void nvl_lv_tidy_run(struct nvl_lvs *store)
{
	struct lv_tidy *tidy = &store->tidy;
	struct lv_job *job = &tidy->job;

	if (store->is_read_only)
		return;
	if (job->kind && !tidy->ops &&
	    (job->is_finishing || job->is_withdrawn || (job->is_ordered && job->status)))
		end_job(store);
	if (!job->kind && !tidy->has_order && !tidy->has_scanned && !store->is_broken)
		choose_job(store);
	nvl_store(tidy->doing, job->kind);
	if (job->kind && !job->is_finishing && !must_pause(store) && advance(store) && !tidy->ops)
		end_pass(store);
}
