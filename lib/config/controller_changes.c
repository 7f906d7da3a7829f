/* What the calls about controllers do to the table: they add, repeat, change or remove paths. */
#include "config/controllers.h"

#include "config/retry.h"
#include "env/pci.h"
#include "util/text.h"

#include <stdlib.h>
#include <strings.h>

int nvl_config_reset_path(struct nvl_change *change, struct nvl_object *object, struct nvl_controller *path,
			  const char *address)
{
	if (object->is_busy)
		return nvl_refuse_busy(change, object);
	object->is_busy = true;

	int rc = nvl_target_reset_controller(object->config->target, path, address, &change->next);

	object->is_busy = false;
	return nvl_blame(change, NULL, rc);
}

/* A remote controller that is attached again connects as it did before. A drive may be in another slot. */
static bool may_be_the_same(const struct nvl_controller_opts *a, const struct nvl_controller_opts *b)
{
	if (!nvl_controller_is_remote(a) || !nvl_controller_is_remote(b))
		return nvl_controller_is_remote(a) == nvl_controller_is_remote(b);
	return nvl_path_has_same_ends(a, b) && !strcmp(a->at.hostnqn, b->at.hostnqn) &&
	       !strcmp(a->at.priority, b->at.priority) && a->at.hdgst == b->at.hdgst &&
	       a->at.ddgst == b->at.ddgst && !strcmp(a->psk, b->psk) && nvl_path_has_same_keys(a, b);
}

/* For a controller with one path, which has failed. `params` is a copy of its own. */
static int attach_again(struct nvl_change *change, struct nvl_object *old,
			struct nvl_controller_params *params, const struct nvl_controller_opts *wanted)
{
	struct nvl_id place = nvl_path_place(wanted);
	struct nvl_name *label = nvl_config_find_name(change->config, &place);
	struct nvl_object *there =
		label ? nvl_list_first(&label->links, struct nvl_link, in_name)->from : old;

	if (!nvl_controller_has_failed(old) || !may_be_the_same(params->paths, wanted))
		return nvl_controller_refuse_twin(change, "name", old);
	if (there != old)
		return nvl_controller_refuse_twin(change, "traddr", there);
	if (nvl_config_reset_path(change, old, nvl_controller_live_path(old->live), wanted->at.traddr))
		return change->rc;
	if (!NVL_TEXT_COPY(params->paths->at.traddr, wanted->at.traddr) || nvl_controller_is_remote(wanted))
		return 0;
	return nvl_config_update(change, old, params);
}

/* The call names a path that a controller with several has already. That is no mistake if the path has
 * failed, or if the call comes from a script that cannot know what a restart has brought back. */
static int repeat_path(struct nvl_change *change, struct nvl_object *old,
		       const struct nvl_controller_opts *known, const struct nvl_controller_opts *wanted)
{
	struct nvl_controller *path = old->live ? nvl_paths_find_live(old->live, known) : NULL;
	bool is_same = may_be_the_same(known, wanted);

	if (is_same && path && nvl_load(path->ctrlr->state) == NVL_NVME_FAILED)
		return nvl_config_reset_path(change, old, path, path->opts.at.traddr);
	if (is_same && change->config->target && (!path || old->came_late))
		return 0;
	return nvl_refuse(change, "traddr", EALREADY,
			  "A controller named %s already exists with the specified network path",
			  wanted->name);
}

bool nvl_controller_is_failover(const struct nvl_controller_params *params)
{
	nvl_for_each_path_opts(opts, params) if (!strcmp(opts->multipath, "failover")) return true;
	return false;
}

static int check_mode(struct nvl_change *change, const struct nvl_controller_params *params,
		      const struct nvl_controller_opts *added)
{
	bool is_failover = !strcmp(added->multipath, "failover");

	if (!strcmp(added->multipath, "disable"))
		return nvl_refuse(change, "multipath", EALREADY,
				  "A controller named %s already exists and multipath is disabled",
				  added->name);
	nvl_for_each_path_opts(opts, params)
	{
		bool wants_both = !strcmp(opts->multipath, "multipath");
		bool conflicts = is_failover
					 ? wants_both
					 : *opts->multipath && !wants_both &&
						   (*added->multipath || !nvl_controller_is_failover(params));

		if (conflicts)
			return nvl_refuse(
				change, "multipath", EINVAL,
				"A controller named %s already exists, but with multipath '%s'; all of its "
				"paths must have the same mode",
				added->name, opts->multipath);
	}
	return 0;
}

/* A path that leaves multipath_opts out gets those of the controller. */
static int check_new_path(struct nvl_change *change, const struct nvl_controller_params *params,
			  struct nvl_controller_opts *added)
{
	const struct nvl_controller_opts *first = params->paths;
	struct nvl_multipath_opts ours = first->multipath_opts, theirs = added->multipath_opts;
	static const struct nvl_multipath_opts defaults = { "active_passive", "round_robin", 1 };

	nvl_multipath_opts_inherit(&ours, &change->config->settings->nvme_opts.multipath_opts);
	nvl_multipath_opts_inherit(&ours, &defaults);
	nvl_multipath_opts_inherit(&theirs, &ours);
	added->multipath_opts = first->multipath_opts;
	if (check_mode(change, params, added))
		return change->rc;
	if (strcmp(first->at.subnqn, added->at.subnqn) != 0)
		return nvl_refuse(change, "subnqn", EINVAL,
				  "A controller named %s already exists, but uses a different subnqn (%s)",
				  first->name, first->at.subnqn);
	if (strcmp(first->at.hostnqn, added->at.hostnqn) != 0)
		return nvl_refuse(change, "hostnqn", EINVAL,
				  "A controller named %s already exists, but uses a different hostnqn (%s)",
				  first->name, *first->at.hostnqn ? first->at.hostnqn : "none was given");
	if (strcmp(ours.policy, theirs.policy) != 0 || strcmp(ours.selector, theirs.selector) != 0 ||
	    ours.min_io != theirs.min_io)
		return nvl_refuse(
			change, "multipath_opts", EINVAL,
			"A controller named %s already exists, but with the policy %s, the selector %s and "
			"min_io %u",
			first->name, ours.policy, ours.selector, ours.min_io);
	if (params->more_paths + 1 == NVL_PATHS_MAX)
		return nvl_refuse(change, "name", ENOSPC,
				  "controller '%s' has %u paths, the most there can be", first->name,
				  NVL_PATHS_MAX);
	if (change->patience != NVL_KEEP && !change->config->settings->nvme_opts.keep_alive_timeout_ms)
		return nvl_refuse(change, "multipath", EINVAL, NVL_PATHS_NEED_KEEP_ALIVE);
	return 0;
}

/* The new path may be the one that brings a controller which waits. If not, it waits with the others. */
static int add_path(struct nvl_change *change, struct nvl_object *old, struct nvl_controller_params *params,
		    struct nvl_controller_opts *added)
{
	struct nvl_id id = nvl_id_of_name(old->name);

	if (check_new_path(change, params, added))
		return change->rc;
	params->paths[++params->more_paths] = *added;
	params->awaits_paths = change->patience >= NVL_AWAIT;
	if (nvl_config_update(change, old, params))
		return change->rc;

	struct nvl_object *object = nvl_config_find(change->config, &id);

	if (object->live)
		nvl_found_disks_follow(object);
	else if (change->config->target && change->config->target->started)
		nvl_object_attempt(object);
	nvl_retry_ready(change->config);
	return 0;
}

/* At a prompt, a call without `multipath` corrects a controller that waits, and so replaces it. */
static bool concerns_paths(const struct nvl_change *change, const struct nvl_object *old,
			   const struct nvl_controller_opts *wanted)
{
	const struct nvl_controller_params *params = old->params;

	if (!nvl_object_is_wanted(old) || !nvl_controller_is_remote(params->paths) ||
	    !nvl_controller_is_remote(wanted))
		return false;
	if (nvl_paths_find(params, wanted))
		return params->more_paths;
	return old->is_present || params->more_paths || *wanted->multipath || change->patience >= NVL_AWAIT;
}

static int refuse_discovered(struct nvl_change *change, const struct nvl_object *object)
{
	return nvl_refuse(change, "name", EBUSY,
			  "controller '%s' already exists, and follows discovery service '%s'; call "
			  "bdev_nvme_stop_discovery first",
			  object->name->text,
			  ((const struct nvl_controller_params *)object->params)->discovery);
}

static int attach(struct nvl_change *change, struct nvl_controller_params *params)
{
	struct nvl_controller_opts wanted = *params->paths;
	struct nvl_id id = nvl_controller_kind.key(params);
	struct nvl_object *old = nvl_config_find(change->config, &id);
	struct nvl_error ignored;

	if (old && old->kind->is_found)
		return refuse_discovered(change, old);
	if (!old || old->is_busy || nvl_controller_opts_settle(&wanted, true, &ignored))
		return nvl_config_add(change, &nvl_controller_kind, params);

	bool is_path = concerns_paths(change, old, &wanted);

	if (!is_path && (!old->live || (old->came_late && !nvl_controller_has_failed(old))))
		return nvl_config_add(change, &nvl_controller_kind, params);
	if (nvl_path_settle(change, &wanted))
		return change->rc;
	memcpy(params, old->params, sizeof(*params));
	if (!is_path)
		return attach_again(change, old, params, &wanted);

	const struct nvl_controller_opts *known = nvl_paths_find(params, &wanted);

	return known ? repeat_path(change, old, known, &wanted) : add_path(change, old, params, &wanted);
}

int nvl_config_attach_controller(struct nvl_change *change, const struct nvl_controller_opts *opts)
{
	struct nvl_controller_params *params = nvl_controller_params_copy(change, NULL);

	if (!params)
		return change->rc;
	*params->paths = *opts;

	int rc = attach(change, params);

	free(params);
	return rc;
}

static bool matches_text(const char *given, const char *text)
{
	return !*given || !strcasecmp(given, text);
}

static bool is_same_address(const char *given, const char *traddr)
{
	char address[NVL_PCI_ADDRESS_SIZE];

	return matches_text(given, traddr) ||
	       (!nvl_pci_parse_address(given, address, NULL) && !strcmp(address, traddr));
}

/* A drive that has moved answers to its configured address and to its present one. */
static bool matches(const struct nvl_path_filter *filter, const struct nvl_controller_opts *opts,
		    const struct nvl_object *object)
{
	const struct nvl_controller *live = object->is_busy ? NULL : object->live;

	if (!nvl_controller_is_remote(opts))
		return is_same_address(filter->traddr, opts->at.traddr) ||
		       (live && is_same_address(filter->traddr, live->opts.at.traddr));
	return matches_text(filter->trtype, opts->trtype) && matches_text(filter->traddr, opts->at.traddr) &&
	       matches_text(filter->adrfam, nvl_nvme_remote_adrfam(&opts->at)) &&
	       matches_text(filter->trsvcid, nvl_nvme_remote_trsvcid(&opts->at)) &&
	       (!*filter->subnqn || !strcmp(filter->subnqn, opts->at.subnqn)) &&
	       matches_text(filter->hostaddr, opts->at.hostaddr);
}

int nvl_config_detach_paths(struct nvl_change *change, struct nvl_object *object,
			    const struct nvl_path_filter *filter)
{
	const struct nvl_controller_params *old = object->params;
	struct nvl_id id = nvl_id_of_name(object->name);
	unsigned kept = 0;

	if (object->kind->is_found)
		return refuse_discovered(change, object);

	struct nvl_controller_params *params = nvl_controller_params_copy(change, old);

	if (!params)
		return change->rc;
	nvl_for_each_path_opts(opts, old) if (!matches(filter, opts, object)) params->paths[kept++] = *opts;
	params->more_paths = kept - 1;
	if (kept > old->more_paths)
		nvl_refuse(change, "traddr", ENODEV,
			   "No such device: controller '%s' has traddr %s%s, and no path that matches; see "
			   "bdev_nvme_get_controllers",
			   id.text, old->paths->at.traddr, old->more_paths ? " and others" : "");
	else if (kept)
		nvl_config_update(change, object, params);
	else
		nvl_config_remove(change, &id, 0);
	free(params);
	return change->rc;
}

int nvl_config_set_controller_keys(struct nvl_change *change, struct nvl_object *object, const char *key,
				   const char *ctrlr_key)
{
	if (!nvl_controller_is_remote(object->params))
		return nvl_refuse(change, "name", EINVAL, "name '%s' is a PCIe drive, which has no keys",
				  object->name->text);
	if (object->kind->is_found)
		return refuse_discovered(change, object);

	struct nvl_controller_params *params = nvl_controller_params_copy(change, object->params);

	if (!params)
		return change->rc;
	nvl_for_each_path_opts(opts, params)
	{
		NVL_TEXT_COPY(opts->dhchap_key, key);
		NVL_TEXT_COPY(opts->dhchap_ctrlr_key, ctrlr_key);
	}
	nvl_config_update(change, object, params);
	free(params);
	return change->rc;
}
