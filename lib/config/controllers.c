/* NVMe controllers, on PCIe or on other machines. An object's `live` is its struct nvl_drive. */
#include "config/kinds.h"

#include "config/retry.h"
#include "target/drive_search.h"
#include "util/log.h"
#include "util/text.h"

static const struct nvl_param seen_params[] = {
	NVL_PARAM(TEXT, struct nvl_controller_opts, identity, .flags = NVL_SAVE_IF_SET,
		  .help = "Which PCIe drive it was"),
	NVL_PARAMS_END,
};

static struct nvl_id key_of(const void *params)
{
	return nvl_id_of(NVL_CONTROLLER, "%s", ((const struct nvl_controller_opts *)params)->name);
}

static struct nvl_id place_of(const struct nvl_controller_opts *opts)
{
	bool is_remote = nvl_controller_is_remote(opts);

	return nvl_id_of(NVL_LABEL, "controller\t%s\t%s\t%s\t%s", opts->trtype, opts->at.traddr,
			 is_remote ? opts->at.trsvcid : "", is_remote ? opts->at.subnqn : "");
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

static void settle(struct nvl_change *change, NVL_UNUSED const struct nvl_kind *kind, void *params)
{
	struct nvl_controller_opts *opts = params;

	if (!nvl_blame(change, NULL, nvl_controller_opts_settle(opts, change->is_quiet, &change->next)) &&
	    nvl_controller_is_remote(opts) && change->patience != NVL_KEEP)
		nvl_blame(change, NULL, check_remote(opts, &change->next));
}

static void needs(struct nvl_change *change, struct nvl_object *object)
{
	const struct nvl_controller_opts *opts = object->params;

	nvl_link_key(change, object, "psk", opts->psk);
	nvl_link_key(change, object, "dhchap_key", opts->dhchap_key);
	nvl_link_key(change, object, "dhchap_ctrlr_key", opts->dhchap_ctrlr_key);
	nvl_link(change, object, NVL_CARRIES, "traddr", place_of(opts));
}

static bool has_failed(const struct nvl_object *object)
{
	const struct nvl_controller *controller = object->live;

	return controller && !object->is_busy && nvl_load(controller->ctrlr->state) == NVL_NVME_FAILED;
}

static int refuse_twin(struct nvl_change *change, const char *param, const struct nvl_object *other)
{
	const struct nvl_controller_opts *opts = other->params;

	return nvl_refuse(change, param, EEXIST,
			  "a controller with the name '%s' and traddr %s already exists%s", opts->name,
			  opts->at.traddr,
			  has_failed(other) ? "; it has failed: attach it as it was, or detach it" : "");
}

static void check(struct nvl_change *change, struct nvl_object *object)
{
	const struct nvl_controller_opts *opts = object->params;
	struct nvl_id place = place_of(opts);
	const struct nvl_object *twin = nvl_object_rival(object, &place);

	nvl_check_dhchap_names(change, opts->dhchap_key, opts->dhchap_ctrlr_key);
	if (twin && twin->name != object->name)
		refuse_twin(change, "traddr", twin);
}

static void inherit(NVL_UNUSED const struct nvl_kind *kind, void *params, const struct nvl_object *old)
{
	struct nvl_controller_opts *opts = params;
	const struct nvl_controller_opts *before = old->params;

	if (!strcmp(place_of(opts).text, place_of(before).text))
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

static int create(struct nvl_change *change, struct nvl_object *object)
{
	struct nvl_controller_opts *opts = object->params;
	struct nvl_controller *controller;

	opts->may_search = *opts->identity && !shares_identity(object);

	int rc = nvl_target_attach_controller(object->config->target, opts, &controller, change->err);

	if (rc)
		return rc;
	object->live = controller;
	if (!nvl_controller_is_remote(opts))
		nvl_drive_identify(controller->ctrlr, opts->identity);
	return 0;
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

static bool have_same_keys(const struct nvl_controller_opts *a, const struct nvl_controller_opts *b)
{
	return !strcmp(a->dhchap_key, b->dhchap_key) && !strcmp(a->dhchap_ctrlr_key, b->dhchap_ctrlr_key);
}

static int update(struct nvl_object *object, const struct nvl_object *old, struct nvl_error *err)
{
	const struct nvl_controller_opts *opts = object->params;

	if (!nvl_controller_is_remote(opts) ||
	    strcmp(opts->at.traddr, ((struct nvl_controller_opts *)old->params)->at.traddr) != 0)
		return 0; /* a drive has moved to another slot */
	return nvl_target_set_controller_keys(object->config->target, object->live, opts->dhchap_key,
					      opts->dhchap_ctrlr_key, err);
}

static int detach(struct nvl_object *object, struct nvl_error *err)
{
	return nvl_target_detach_controller(object->config->target, object->live, err);
}

const struct nvl_kind nvl_controller_kind = {
	.family = NVL_CONTROLLER,
	.method = "bdev_nvme_attach_controller",
	.params = nvl_controller_params,
	.size = sizeof(struct nvl_controller_opts),
	.seen = seen_params,
	.mutable = NVL_CHOICES("dhchap_key", "dhchap_ctrlr_key"),
	.may_wait = true,
	.is_remote = true,
	.settle = settle,
	.key = key_of,
	.needs = needs,
	.check = check,
	.inherit = inherit,
	.create = create,
	.find = nvl_found_disks_follow,
	.update = update,
	.remove = detach,
};

int nvl_config_reset_controller(struct nvl_change *change, struct nvl_object *object, const char *address)
{
	if (object->is_busy)
		return nvl_refuse_busy(change, object);
	object->is_busy = true;

	int rc = nvl_target_reset_controller(object->config->target, object->live, address, &change->next);

	object->is_busy = false;
	return nvl_blame(change, NULL, rc);
}

/* A remote controller that is attached again connects as it did before. A drive may be in another slot. */
static bool may_be_the_same(const struct nvl_controller_opts *a, const struct nvl_controller_opts *b)
{
	if (!nvl_controller_is_remote(a) || !nvl_controller_is_remote(b))
		return nvl_controller_is_remote(a) == nvl_controller_is_remote(b);
	return !strcmp(place_of(a).text, place_of(b).text) && !strcmp(a->at.hostnqn, b->at.hostnqn) &&
	       !strcmp(a->at.hostaddr, b->at.hostaddr) && !strcmp(a->at.priority, b->at.priority) &&
	       a->at.hdgst == b->at.hdgst && a->at.ddgst == b->at.ddgst && !strcmp(a->psk, b->psk) &&
	       have_same_keys(a, b);
}

int nvl_config_attach_controller(struct nvl_change *change, const struct nvl_controller_opts *opts)
{
	struct nvl_id id = key_of(opts);
	struct nvl_object *old = nvl_config_find(change->config, &id);
	struct nvl_controller_opts wanted = *opts;

	if (!old || !old->live || old->is_busy || (old->came_late && !has_failed(old)))
		return nvl_config_add(change, &nvl_controller_kind, opts);
	settle(change, old->kind, &wanted);
	if (change->rc)
		return change->rc;

	struct nvl_id place = place_of(&wanted);
	struct nvl_name *label = nvl_config_find_name(change->config, &place);
	struct nvl_object *there =
		label ? nvl_list_first(&label->links, struct nvl_link, in_name)->from : old;
	struct nvl_controller_opts moved = *(const struct nvl_controller_opts *)old->params;

	if (!has_failed(old) || !may_be_the_same(&moved, &wanted))
		return refuse_twin(change, "name", old);
	if (there != old)
		return refuse_twin(change, "traddr", there);
	if (nvl_config_reset_controller(change, old, wanted.at.traddr))
		return change->rc;
	if (!NVL_TEXT_COPY(moved.at.traddr, wanted.at.traddr) || nvl_controller_is_remote(&moved))
		return 0;
	return nvl_config_update(change, old, &moved);
}
