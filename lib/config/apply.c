/* Carrying a plan out, and undoing it after a failure. Other changes may run while a step waits, so a step
 * finds its object by name. */
#include "config/plan.h"

#include "config/kinds.h"
#include "config/record.h"
#include "util/log.h"

#include <stdlib.h>

/* An undo removes only objects that the apply has just added, so there is little I/O to wait for. An object
 * that drains for longer goes by itself. */
#define UNDO_TIMEOUT (2 * SEC)

static struct nvl_id id_of(const struct nvl_step *step)
{
	return nvl_id_of(step->family, "%s", step->name);
}

static void forget_old(struct nvl_step *step)
{
	if (step->old_params)
		nvl_wipe(step->old_params, step->old_kind->size);
	free(step->old_params);
	step->old_params = NULL;
}

/* Keeps what an undo needs to put the object back. Returns false if there is no memory for that. */
static bool remember_old(struct nvl_step *step, const struct nvl_object *old)
{
	forget_old(step);
	step->old_kind = old->kind;
	step->old_params = malloc(old->kind->size);
	if (step->old_params)
		memcpy(step->old_params, old->params, old->kind->size);
	return step->old_params != NULL;
}

static int take_step_once(struct nvl_change *change, struct nvl_step *step)
{
	struct nvl_id id = id_of(step);

	if (step->action == NVL_ADD)
		return nvl_config_add(change, step->wanted->kind, step->wanted->params);

	struct nvl_object *old = nvl_config_find(change->config, &id);

	if (!old || !nvl_object_is_wanted(old))
		return step->action == NVL_REMOVE ? 0 : nvl_refuse_missing(change, &id, NULL);
	if (step->action == NVL_UPDATE && old->kind != step->wanted->kind)
		return nvl_refuse_duplicate(change, old);
	/* A host may have written to a RAM disk since the plan was made. */
	if (step->action == NVL_REMOVE && old->kind->holds_data && old->kind->holds_data(old))
		return nvl_refuse(
			change, NULL, EBUSY,
			"it has been written to meanwhile, and holds the only copy of its data; apply the "
			"file again");
	step->was_live = old->state == NVL_OBJECT_LIVE;

	bool is_remembered = remember_old(step, old);

	if (!is_remembered)
		return nvl_blame(change, NULL, nvl_fail_no_memory(&change->next));
	return step->action == NVL_UPDATE ? nvl_config_update(change, old, step->wanted->params)
					  : nvl_config_remove(change, &id, NVL_DRAIN_TIMEOUT);
}

/* Makes a step that is only ever undone. It is listed before `adding`, so that it is freed and not taken. */
static struct nvl_step *imply_step(const struct nvl_object *object, enum nvl_action action,
				   struct nvl_step *adding)
{
	struct nvl_step *step = nvl_step_new(action, object);

	if (!step)
		return NULL;
	nvl_list_append(&adding->link, &step->link);
	return remember_old(step, object) ? step : NULL;
}

/* An edited state file can leave objects waiting for one that it lacks. If an apply adds that one, they stand
 * in the way of the undo. So they are noted in `done` as if they had been removed before the addition and
 * added after it. */
/* NOLINTNEXTLINE(misc-no-recursion): as deep as objects are built on each other */
static bool note_dependants(struct nvl_config *config, const struct nvl_id *id, enum nvl_action action,
			    struct nvl_step *adding, struct nvl_list *done)
{
	const struct nvl_name *name = nvl_config_find_name(config, id);

	if (!name)
		return true;
	nvl_list_for_each(link, &name->links, struct nvl_link, in_name) {
		struct nvl_id its_id = nvl_id_of_name(link->from->name);

		if (!nvl_object_is_wanted(link->from) || link->from->kind->is_found ||
		    link->role == NVL_HAS_MEMBER)
			continue;

		struct nvl_step *step = imply_step(link->from, action, adding);

		if (step && action == NVL_ADD)
			nvl_list_append(done->next, &step->in_done);

		bool is_noted = step ? note_dependants(config, &its_id, action, adding, done) : false;

		if (!is_noted)
			return false;
		if (action == NVL_REMOVE)
			nvl_list_append(done->next, &step->in_done);
	}
	return true;
}

/* Takes a step, and adds it to `done` for the undo, unless that is NULL. A removal that fails may have begun,
 * so it is added too. */
static int take_step(struct nvl_change *change, struct nvl_step *step, struct nvl_list *done)
{
	char name[NVL_ID_SIZE];

	*change = (struct nvl_change){ .config = change->config,
				       .err = change->err,
				       .patience = step->may_wait ? NVL_AWAIT : NVL_AWAIT_NEEDS,
				       .is_quiet = true };

	struct nvl_id id = id_of(step);
	bool is_awaited = done && step->action == NVL_ADD && !nvl_config_find(change->config, &id) &&
			  nvl_config_find_name(change->config, &id);
	bool is_noted = is_awaited ? note_dependants(change->config, &id, NVL_REMOVE, step, done) : true;
	int rc = is_noted ? take_step_once(change, step)
			  : nvl_blame(change, NULL, nvl_fail_no_memory(&change->next));

	while (rc && nvl_change_may_repeat(change))
		rc = take_step_once(change, step);
	if (done && (!rc || step->action == NVL_REMOVE))
		nvl_list_append(done->next, &step->in_done); /* that is, at the front */
	if (is_awaited && !rc) /* without the memory for this, an undo says that it is incomplete */
		note_dependants(change->config, &id, NVL_ADD, step, done);
	if (rc)
		nvl_error_prefix(change->err, "%s '%.300s': ", nvl_families[step->family].name,
				 nvl_id_show(step->name, name));
	return rc;
}

static int undo_once(struct nvl_change *change, const struct nvl_step *step)
{
	struct nvl_id id = id_of(step);
	struct nvl_object *object = nvl_config_find(change->config, &id);
	bool exists = object && nvl_object_is_wanted(object);

	if (step->action == NVL_ADD)
		return exists ? nvl_config_remove(change, &id, UNDO_TIMEOUT) : 0;
	if (!step->old_params)
		return 0;
	if (step->action == NVL_REMOVE)
		return exists ? 0 : nvl_config_add(change, step->old_kind, step->old_params);
	return exists && object->kind == step->old_kind ? nvl_config_update(change, object, step->old_params)
							: 0;
}

/* Reverses the steps that were taken. A removed object is put back even if it cannot be made now, and then
 * waits. Returns whether every step was reversed. */
static bool undo(struct nvl_config *config, struct nvl_list *done)
{
	bool is_complete = true;

	nvl_list_drain(step, done, struct nvl_step, in_done) {
		struct nvl_error err;
		/* Another client may have deleted what the object needs, such as its subsystem. */
		bool had_its_needs = step->was_live || (step->old_kind && !step->old_kind->may_wait);
		struct nvl_change change = { .config = config,
					     .err = &err,
					     .patience = NVL_KEEP,
					     .is_quiet = true,
					     .requires_needs = had_its_needs };
		int rc = undo_once(&change, step);

		while (rc && nvl_change_may_repeat(&change))
			rc = undo_once(&change, step);
		if (rc && rc != -ETIMEDOUT) {
			nvl_warn("cannot undo a step of the apply: %s", err.message);
			is_complete = false;
		}
	}
	return is_complete;
}

/* Whether the undo has put an object back that was being served before, and that now waits or still drains.
 */
static bool leaves_object_unserved(const struct nvl_config *config, const struct nvl_list *steps)
{
	nvl_list_for_each(step, steps, struct nvl_step, link) {
		struct nvl_id id = id_of(step);
		const struct nvl_object *object = nvl_config_find(config, &id);

		if (step->old_params && step->was_live && object && object->state != NVL_OBJECT_LIVE)
			return true;
	}
	return false;
}

/* Whether a step has failed for a cause that a later removal may end, such as a file that an old disk still
 * locks. */
static bool is_conflict(const struct nvl_change *change)
{
	return *change->missing.text || change->rc == -EBUSY || change->rc == -EEXIST ||
	       change->rc == -ENOSPC || change->rc == -ENOMEM;
}

/* Opening a new disk is the likeliest step to fail, so it is tried before any host is disturbed. */
static int carry_out(struct nvl_change *change, struct nvl_list *steps, struct nvl_list *done)
{
	nvl_list_for_each(step, steps, struct nvl_step, link)
		if (step->may_go_first && take_step(change, step, done) && !is_conflict(change))
			return change->rc;

	bool is_holding = false;
	int rc = 0;

	nvl_list_for_each(step, steps, struct nvl_step, link) {
		if (!is_holding && step->action == NVL_ADD && step->family == NVL_LISTENER) {
			is_holding = true;
			nvl_config_hold_connections(change->config, true);
		}
		if (nvl_load(change->config->target->stopping))
			rc = change->rc = nvl_fail(change->err, ECANCELED, "the target is stopping");
		else if (!nvl_list_linked(&step->in_done))
			rc = take_step(change, step, done);
		if (rc)
			break;
	}
	if (is_holding)
		nvl_config_hold_connections(change->config, false);
	return rc;
}

static void copy_object(struct nvl_object *object, void *arg)
{
	struct nvl_change *change = arg;
	struct nvl_id id = nvl_id_of_name(object->name);

	if (change->rc || !nvl_object_is_wanted(object))
		return;
	if (object->kind->is_permanent)
		nvl_config_update(change, nvl_config_find(change->config, &id), object->params);
	else if (!nvl_config_find(change->config, &id))
		nvl_config_add(change, object->kind, object->params);
}

/* Tries the plan on a copy of the table, because a correct file can still clash with objects that only the
 * target has. */
static int try_on_copy(struct nvl_change *change, struct nvl_list *steps)
{
	struct nvl_config *live = change->config, *copy = nvl_config_new_draft(live);

	if (!copy)
		return nvl_blame(change, NULL, nvl_fail_no_memory(&change->next));
	*change = (struct nvl_change){
		.config = copy, .err = change->err, .patience = NVL_KEEP, .is_quiet = true
	};
	nvl_config_walk(live, copy_object, change);
	nvl_list_for_each(step, steps, struct nvl_step, link) {
		if (!change->rc)
			take_step(change, step, NULL);
		forget_old(step);
	}
	nvl_config_free(copy);
	change->config = live;
	return change->rc;
}

static int run_plan(struct nvl_change *change, struct nvl_list *steps)
{
	struct nvl_config *config = change->config;
	struct nvl_list done;

	nvl_list_init(&done);
	config->is_applying = true;

	int rc = carry_out(change, steps, &done);
	bool is_undone = rc ? undo(config, &done) : false;

	if (rc && !is_undone)
		nvl_error_prefix(change->err, "only a part could be undone; see the log: ");
	else if (rc && leaves_object_unserved(config, steps))
		nvl_error_prefix(change->err,
				 "the changes were undone, but some objects wait; see ls waiting: ");
	else if (rc)
		nvl_error_prefix(change->err, "nothing was changed: ");
	config->is_applying = false;
	return rc;
}

int nvl_config_apply(struct nvl_change *change, struct nvl_config *draft, const struct nvl_apply_opts *opts,
		     struct json_object *report)
{
	struct nvl_list steps;

	if (change->config->is_applying)
		return nvl_refuse(change, NULL, EINPROGRESS,
				  "another file is being applied; try again when that has ended");
	nvl_list_init(&steps);

	int rc = nvl_plan_make(change, draft, opts->prune, &steps, report);

	if (!rc && !nvl_list_empty(&steps))
		rc = try_on_copy(change, &steps);
	if (rc)
		nvl_error_prefix(change->err, "nothing was changed: ");
	else if (!opts->dry_run)
		rc = run_plan(change, &steps);
	change->is_blocked = false; /* the steps have waited already */
	nvl_list_drain(step, &steps, struct nvl_step, link) {
		forget_old(step);
		free(step);
	}
	return rc;
}
