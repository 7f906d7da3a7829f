/* Keeping a live controller's paths as its parameters list them.
 *
 * A path that could not be connected yet is a found object that waits, so it is shown and tried again like
 * any other. Once it has been connected, its own monitor looks after it. */
#include "config/controllers.h"

#include "config/record.h"
#include "config/retry.h"
#include "util/clock.h"
#include "util/text.h"

#define JOIN_PAUSE (2 * MSEC)
/* It is longer than one attempt to reach a silent machine. */
#define JOIN_TIMEOUT (30 * SEC)

bool nvl_path_has_same_ends(const struct nvl_controller_opts *a, const struct nvl_controller_opts *b)
{
	return !strcmp(nvl_path_place(a).text, nvl_path_place(b).text) &&
	       !strcmp(a->at.hostaddr, b->at.hostaddr);
}

bool nvl_path_has_same_keys(const struct nvl_controller_opts *a, const struct nvl_controller_opts *b)
{
	return !strcmp(a->dhchap_key, b->dhchap_key) && !strcmp(a->dhchap_ctrlr_key, b->dhchap_ctrlr_key);
}

static struct json_object *encode_connection(const struct nvl_controller_opts *opts)
{
	struct nvl_controller_opts copy = *opts;

	*copy.dhchap_key = *copy.dhchap_ctrlr_key = *copy.multipath = '\0';
	return nvl_params_encode(json_object_new_object(), nvl_controller_params, &copy);
}

bool nvl_path_connects_alike(const struct nvl_controller_opts *a, const struct nvl_controller_opts *b)
{
	if (!nvl_path_has_same_ends(a, b))
		return false;

	struct json_object *these = encode_connection(a), *those = encode_connection(b);
	bool are_alike = json_object_equal(these, those);

	json_object_put(these);
	json_object_put(those);
	return are_alike;
}

const struct nvl_controller_opts *nvl_paths_find(const struct nvl_controller_params *params,
						 const struct nvl_controller_opts *opts)
{
	nvl_for_each_path_opts(known, params) if (nvl_path_has_same_ends(known, opts)) return known;
	return NULL;
}

static const struct nvl_controller_opts *find_alike(const struct nvl_controller_params *params,
						    const struct nvl_controller_opts *opts)
{
	const struct nvl_controller_opts *known = nvl_paths_find(params, opts);

	return known && nvl_path_connects_alike(known, opts) ? known : NULL;
}

struct nvl_controller *nvl_paths_find_live(struct nvl_controller *controller,
					   const struct nvl_controller_opts *opts)
{
	struct nvl_controller *paths[NVL_HEAD_PATHS_MAX];

	for (unsigned i = nvl_controller_paths(controller, paths); i--;)
		if (nvl_path_connects_alike(&paths[i]->opts, opts))
			return paths[i];
	return NULL;
}

/* The order of the calls is the order of preference. */
static void rank_paths(struct nvl_controller *controller, const struct nvl_controller_params *params)
{
	if (!nvl_controller_has_head(controller))
		return;
	nvl_for_each_path_opts(opts, params)
	{
		struct nvl_controller *path = nvl_paths_find_live(controller, opts);

		if (!path)
			continue;
		nvl_nvme_rank_path(path->ctrlr, (unsigned)(opts - params->paths));
		nvl_list_remove(&path->link);
		nvl_list_append(&controller->paths, &path->link);
	}
	nvl_nvme_set_failover(controller->ctrlr, nvl_controller_is_failover(params));
}

/* `waiting` is the path's object, or NULL if the caller keeps the controller's object busy. Without that,
 * the controller's parameters can change whenever this yields, and another thread may be using its paths. */
static int try_to_join(struct nvl_controller *controller, struct nvl_controller *path, bool is_failover,
		       const struct nvl_object *waiting, struct nvl_error *err)
{
	struct nvl_target *target = nvl_container_of(controller->env, struct nvl_target, controller_env);
	const struct nvl_object *owner = waiting ? nvl_object_needed(waiting, NVL_CONTROLLER) : NULL;
	const struct nvl_controller_opts *known = owner ? find_alike(owner->params, &path->opts) : NULL;

	if (owner && owner->is_busy)
		return nvl_fail(err, EAGAIN, "its controller is being changed");
	if (owner && (!known || nvl_paths_find_live(controller, known)))
		return nvl_fail(err, ECANCELED, "it is no longer wanted");
	if (owner && !nvl_path_has_same_keys(known, &path->opts))
		return nvl_fail(err, EBUSY, "its keys have changed");
	return nvl_target_join_path(target, controller, path, is_failover, err);
}

static int add_path(struct nvl_controller *controller, const struct nvl_controller_opts *opts,
		    bool is_failover, const struct nvl_object *waiting, struct nvl_error *err)
{
	struct nvl_target *target = nvl_container_of(controller->env, struct nvl_target, controller_env);
	struct nvl_controller *path;

	if (!target->settings.nvme_opts.keep_alive_timeout_ms)
		return nvl_fail(err, EINVAL, NVL_PATHS_NEED_KEEP_ALIVE);

	int rc = nvl_target_open_path(target, opts, &path, err);

	if (rc)
		return rc;

	uint64_t deadline = nvl_clock_now() + JOIN_TIMEOUT;

	while ((rc = try_to_join(controller, path, is_failover, waiting, err)) == -EAGAIN &&
	       nvl_clock_now() < deadline && !nvl_load(target->stopping))
		nvl_target_sleep(target, JOIN_PAUSE);
	if (rc)
		nvl_target_close_path(target, path);
	return rc;
}

static struct nvl_id key_of(const void *params)
{
	const struct nvl_controller_opts *opts = params;

	return nvl_id_of(NVL_PATH, "%s\t%s\t%s\t%s%s%s", opts->name, opts->trtype, opts->at.traddr,
			 nvl_nvme_remote_trsvcid(&opts->at), *opts->at.hostaddr ? "\t" : "",
			 opts->at.hostaddr);
}

/* While this object is busy, its controller cannot be removed. */
static int create(struct nvl_change *change, struct nvl_object *object)
{
	struct nvl_object *owner = nvl_object_needed(object, NVL_CONTROLLER);
	const struct nvl_controller_opts *known = nvl_paths_find(owner->params, object->params);

	if (!known || nvl_paths_find_live(owner->live, known))
		return 0;

	struct nvl_controller_opts opts = *known;
	int rc = add_path(owner->live, &opts, nvl_controller_is_failover(owner->params), object, change->err);

	owner = nvl_object_needed(object, NVL_CONTROLLER);
	if (rc)
		return nvl_paths_find(owner->params, &opts) ? rc : 0;
	rank_paths(owner->live, owner->params);
	nvl_found_disks_follow(owner);
	return 0;
}

static int leave_to_controller(NVL_UNUSED struct nvl_object *object, NVL_UNUSED struct nvl_error *err)
{
	return 0;
}

static const struct nvl_kind path_kind = {
	.family = NVL_PATH,
	.size = sizeof(struct nvl_controller_opts),
	.may_wait = true,
	.is_remote = true,
	.is_found = true,
	.key = key_of,
	.create = create,
	.remove = leave_to_controller,
};

void nvl_paths_await(struct nvl_config *config, struct nvl_controller *controller,
		     const struct nvl_controller_params *params)
{
	struct nvl_id id = nvl_controller_kind.key(params);

	nvl_list_for_each(link, &nvl_config_find_name(config, &id)->links, struct nvl_link, in_name) {
		struct nvl_object *path = link->from;

		if (path->kind != &path_kind || path->is_busy)
			continue;

		const struct nvl_controller_opts *known = nvl_paths_find(params, path->params);

		if (!known || path->is_present || nvl_paths_find_live(controller, known))
			nvl_object_free(path);
	}
	nvl_for_each_path_opts(opts, params)
	{
		id = key_of(opts);
		if (!nvl_paths_find_live(controller, opts) && !nvl_config_find(config, &id))
			nvl_config_add_later(config, &path_kind, opts);
	}
}

static int change_keys(struct nvl_object *object, const struct nvl_controller_params *to, bool is_forced,
		       struct nvl_error *err)
{
	nvl_for_each_path_opts(opts, to)
	{
		struct nvl_controller *path = nvl_paths_find_live(object->live, opts);
		int rc = path && (is_forced || !nvl_path_has_same_keys(opts, &path->opts))
				 ? nvl_target_set_controller_keys(object->config->target, path,
								  opts->dhchap_key, opts->dhchap_ctrlr_key,
								  err)
				 : 0;

		if (rc)
			return rc;
	}
	return 0;
}

static int add_new_paths(struct nvl_object *object, const struct nvl_controller_params *old,
			 struct nvl_error *err)
{
	const struct nvl_controller_params *params = object->params;

	nvl_for_each_path_opts(opts, params)
	{
		int rc =
			find_alike(old, opts) || nvl_paths_find_live(object->live, opts)
				? 0
				: add_path(object->live, opts, nvl_controller_is_failover(params), NULL, err);

		if (rc)
			return rc;
	}
	return 0;
}

static bool keeps_a_live_path(struct nvl_controller *controller, const struct nvl_controller_params *params)
{
	nvl_for_each_path_opts(opts, params) if (nvl_paths_find_live(controller, opts)) return true;
	return false;
}

static void remove_other_paths(struct nvl_object *object, const struct nvl_controller_params *kept)
{
	struct nvl_controller *paths[NVL_HEAD_PATHS_MAX];

	for (unsigned i = nvl_controller_paths(object->live, paths); i--;)
		if (!find_alike(kept, &paths[i]->opts))
			nvl_target_remove_path(object->config->target, object->live, paths[i]);
}

/* A call that sets the same keys again still authenticates again. */
static int change_paths(struct nvl_object *object, const struct nvl_controller_params *old,
			struct nvl_error *err)
{
	const struct nvl_controller_params *params = object->params;
	bool is_same = nvl_params_are_same(&nvl_controller_kind, params, old);
	int rc = params->awaits_paths ? 0 : add_new_paths(object, old, err);

	if (!rc && !keeps_a_live_path(object->live, params))
		rc = nvl_fail(err, EBUSY,
			      "no other path of controller '%s' has been connected yet; wait for one, or "
			      "detach the "
			      "whole controller",
			      params->paths->name);
	if (!rc)
		rc = change_keys(object, params, is_same, err);
	if (rc)
		change_keys(object, old, false, NULL);
	remove_other_paths(object, rc ? old : params);
	rank_paths(object->live, rc ? old : params);
	return rc;
}

int nvl_paths_update(struct nvl_object *object, const struct nvl_object *old, struct nvl_error *err)
{
	struct nvl_controller_params *params = object->params;
	struct nvl_object *named = object->name->object;

	named->is_busy = true;

	int rc = change_paths(object, old->params, err);

	named->is_busy = false;
	if (rc)
		return rc;
	params->awaits_paths = true; /* in case an undo comes back to these parameters */
	nvl_paths_await(object->config, object->live, params);
	return 0;
}
