/* NVMe controllers, on PCIe or on other machines. An object's `live` is its struct nvl_controller. */
#include "config/controllers.h"

#include "config/record.h"
#include "config/retry.h"
#include "target/drive_search.h"
#include "target/heritage.h"
#include "util/log.h"
#include "util/text.h"

#include <stdlib.h>

static const struct nvl_param seen_params[] = {
	NVL_PARAM(TEXT, struct nvl_controller_opts, identity, .flags = NVL_SAVE_IF_SET,
		  .help = "Which PCIe drive it was"),
	NVL_PARAMS_END,
};

static struct nvl_id key_of(const void *params)
{
	return nvl_id_of(NVL_CONTROLLER, "%s", ((const struct nvl_controller_opts *)params)->name);
}

struct nvl_id nvl_path_place(const struct nvl_controller_opts *opts)
{
	bool is_remote = nvl_controller_is_remote(opts);

	return nvl_id_of(NVL_LABEL, "controller\t%s\t%s\t%s\t%s", opts->trtype, opts->at.traddr,
			 is_remote ? nvl_nvme_remote_trsvcid(&opts->at) : "",
			 is_remote ? opts->at.subnqn : "");
}

static int check_remote(const struct nvl_controller_opts *opts, struct nvl_error *err)
{
	struct nvl_nvme_remote at = opts->at;
	bool is_ipv6 = strchr(at.adrfam, '6') ||
		       (!*at.adrfam && (strchr(at.traddr, ':') || strchr(at.hostaddr, ':')));

	/* A name may stand for an address of either family, so only attaching can tell whether the two agree.
	 */
	if (!*at.adrfam && nvl_endpoint_is_name(at.traddr) && *at.hostaddr)
		is_ipv6 = strchr(at.hostaddr, ':');
	nvl_address_stand_in(at.traddr, sizeof(at.traddr), is_ipv6);
	nvl_address_stand_in(at.hostaddr, sizeof(at.hostaddr), is_ipv6);
	return nvl_nvme_check_remote(&at, err);
}

int nvl_path_settle(struct nvl_change *change, struct nvl_controller_opts *opts)
{
	int rc = nvl_blame(change, NULL, nvl_controller_opts_settle(opts, change->is_quiet, &change->next));

	if (rc || !nvl_controller_is_remote(opts) || change->patience == NVL_KEEP)
		return rc;
	return nvl_blame(change, NULL, check_remote(opts, &change->next));
}

static void settle(struct nvl_change *change, NVL_UNUSED const struct nvl_kind *kind, void *params)
{
	nvl_for_each_path_opts(opts, (struct nvl_controller_params *)params) nvl_path_settle(change, opts);
}

static void needs(struct nvl_change *change, struct nvl_object *object)
{
	const struct nvl_controller_params *params = object->params;

	if (*params->discovery)
		nvl_link(change, object, NVL_PART_OF, "name",
			 nvl_id_of(NVL_DISCOVERY, "%s", params->discovery));
	nvl_for_each_path_opts(opts, params)
	{
		nvl_link_key(change, object, "psk", opts->psk);
		nvl_link_key(change, object, "dhchap_key", opts->dhchap_key);
		nvl_link_key(change, object, "dhchap_ctrlr_key", opts->dhchap_ctrlr_key);
		nvl_link(change, object, NVL_CARRIES, "traddr", nvl_path_place(opts));
	}
}

bool nvl_controller_has_failed(const struct nvl_object *object)
{
	const struct nvl_controller *controller = object->live;

	return controller && !object->is_busy && nvl_load(controller->ctrlr->state) == NVL_NVME_FAILED;
}

int nvl_controller_refuse_twin(struct nvl_change *change, const char *param, const struct nvl_object *other)
{
	const struct nvl_controller_opts *opts = other->params;

	return nvl_refuse(
		change, param, EEXIST, "a controller with the name '%s' and traddr %s already exists%s",
		opts->name, opts->at.traddr,
		nvl_controller_has_failed(other) ? "; it has failed: attach it as it was, or detach it" : "");
}

static void check(struct nvl_change *change, struct nvl_object *object)
{
	nvl_for_each_path_opts(opts, (const struct nvl_controller_params *)object->params)
	{
		struct nvl_id place = nvl_path_place(opts);
		const struct nvl_object *twin = nvl_object_rival(object, &place);

		nvl_check_dhchap_names(change, opts->dhchap_key, opts->dhchap_ctrlr_key);
		if (twin && twin->name != object->name)
			nvl_controller_refuse_twin(change, "traddr", twin);
	}
}

static void save(const struct nvl_kind *kind, const void *params, struct json_object *calls)
{
	nvl_for_each_path_opts(opts, (const struct nvl_controller_params *)params)
		nvl_params_encode(nvl_put_call(calls, kind->method), kind->params, opts);
}

/* One path must stay, so that the disks stay. */
static bool can_update(const void *params, const void *others)
{
	const struct nvl_controller_params *wanted = params, *old = others;

	if (!nvl_controller_is_remote(wanted->paths))
		return false;
	nvl_for_each_path_opts(opts, wanted)
		nvl_for_each_path_opts(before, old) if (nvl_path_connects_alike(opts, before)) return true;
	return false;
}

static void inherit(NVL_UNUSED const struct nvl_kind *kind, void *params, const struct nvl_object *old)
{
	struct nvl_controller_opts *opts = params;
	const struct nvl_controller_opts *before = old->params;

	if (!strcmp(nvl_path_place(opts).text, nvl_path_place(before).text))
		NVL_TEXT_COPY(opts->identity, before->identity);
}

/* Some cheap drives share one serial number. Only their addresses tell those apart. */
static bool shares_identity(const struct nvl_object *object)
{
	const struct nvl_controller_opts *opts = object->params;

	nvl_list_for_each(other, &object->config->objects[NVL_CONTROLLER], struct nvl_object, in_family) {
		const struct nvl_controller_opts *its = other->params;

		if (other->name != object->name && !strcmp(its->identity, opts->identity))
			return true;
	}
	return false;
}

/* After an upgrade hosts are waiting, so a path that was connected goes before one that may be silent. */
static bool attach_earlier_path(struct nvl_object *object)
{
	struct nvl_target *target = object->config->target;
	struct nvl_controller_params *params = object->params;
	struct nvl_controller *controller;
	struct nvl_error ignored;

	nvl_for_each_path_opts(opts, params)
	{
		if (!nvl_saved_bool(nvl_heritage_path(target, opts), "connected"))
			continue;
		if (opts == params->paths ||
		    nvl_target_attach_controller(target, opts, &controller, &ignored))
			return false;
		object->live = controller;
		return true;
	}
	return false;
}

/* The first path that can be connected brings the controller. The others are added afterwards. */
static int attach_any_path(struct nvl_change *change, struct nvl_object *object)
{
	struct nvl_controller_params *params = object->params;
	struct nvl_controller *controller;
	struct nvl_error later;
	int first_rc = 0;

	nvl_for_each_path_opts(opts, params)
	{
		int rc = nvl_target_attach_controller(object->config->target, opts, &controller,
						      first_rc ? &later : change->err);

		if (!rc) {
			object->live = controller;
			return 0;
		}
		first_rc = first_rc ?: rc;
		if (nvl_load(object->config->target->stopping))
			break;
	}
	return first_rc;
}

static int create(struct nvl_change *change, struct nvl_object *object)
{
	struct nvl_controller_params *params = object->params;
	struct nvl_controller_opts *opts = params->paths;

	opts->may_search = *opts->identity && !shares_identity(object);

	int rc = attach_earlier_path(object) ? 0 : attach_any_path(change, object);

	if (rc)
		return rc;
	params->awaits_paths = true;
	if (!nvl_controller_is_remote(opts))
		nvl_drive_identify(((struct nvl_controller *)object->live)->ctrlr, opts->identity);
	return 0;
}

static void find(struct nvl_object *object)
{
	const struct nvl_controller_params *params = object->params;

	nvl_found_disks_follow(object);
	if (params->more_paths)
		nvl_paths_await(object->config, object->live, params);
}

int nvl_controller_accept_replacement(struct nvl_change *change, struct nvl_object *object)
{
	struct nvl_controller_opts *opts = object->params;
	char known[sizeof(opts->identity)];

	if (object->is_busy)
		return nvl_refuse_busy(change, object);
	NVL_TEXT_COPY(known, opts->identity);
	*opts->identity = '\0';

	int rc = nvl_object_attempt(object);

	if (rc) {
		NVL_TEXT_COPY(opts->identity, known);
		return nvl_refuse(change, "name", -rc, "%s",
				  object->error ? object->error->message : "out of memory");
	}
	nvl_notice("controller '%s' now has '%s', in place of '%s'", opts->name, opts->identity, known);
	nvl_list_for_each(link, &object->name->links, struct nvl_link, in_name)
		if (nvl_object_is_replaced(link->from))
			*((struct nvl_bdev_opts *)link->from->params)->identity = '\0';
	nvl_found_disks_follow(object);
	nvl_retry_ready(change->config);
	return 0;
}

/* A PCIe drive is updated only when it has moved to another slot, which needs nothing more. */
static int update(struct nvl_object *object, const struct nvl_object *old, struct nvl_error *err)
{
	return nvl_controller_is_remote(object->params) ? nvl_paths_update(object, old, err) : 0;
}

static int detach(struct nvl_object *object, struct nvl_error *err)
{
	return nvl_target_detach_controller(object->config->target, object->live, err);
}

/* clang-format off */
#define CONTROLLER_KIND \
	.family = NVL_CONTROLLER, .params = nvl_controller_params, .size = sizeof(struct nvl_controller_params), \
	.may_wait = true, .is_remote = true, .settle = settle, .key = key_of, .needs = needs, .check = check, \
	.create = create, .find = find, .update = update, .remove = detach
/* clang-format on */

const struct nvl_kind nvl_controller_kind = {
	CONTROLLER_KIND,     .method = "bdev_nvme_attach_controller",
	.seen = seen_params, .inherit = inherit,
	.save = save,	     .can_update = can_update,
};

const struct nvl_kind nvl_discovered_controller_kind = { CONTROLLER_KIND, .is_found = true };

struct nvl_controller_params *nvl_controller_params_copy(struct nvl_change *change, const void *params)
{
	struct nvl_controller_params *copy = calloc(1, sizeof(*copy));

	if (!copy)
		nvl_blame(change, NULL, nvl_fail_no_memory(&change->next));
	else if (params)
		memcpy(copy, params, sizeof(*copy));
	return copy;
}
