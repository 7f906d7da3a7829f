/* The hosts that see a namespace which has no_auto_visible. */
#include "config/kinds.h"

#define PARAM(kind, field, text)                                                                             \
	NVL_PARAM(kind, struct nvl_ns_host_params, field, .flags = NVL_REQUIRED, .help = (text))

const struct nvl_param nvl_ns_host_params[] = {
	PARAM(TEXT, nqn, "The subsystem"),
	PARAM(UINT, nsid, "Namespace ID"),
	PARAM(TEXT, host, "The host's NQN"),
	NVL_PARAMS_END,
};

static struct nvl_id key_of(const void *params)
{
	const struct nvl_ns_host_params *host = params;

	return nvl_id_of(NVL_NS_HOST, "%s\t%u\t%s", host->nqn, host->nsid, host->host);
}

int nvl_namespace_check_hidden(struct nvl_change *change, const struct nvl_object *namespace)
{
	if (!namespace || namespace->is_faulty)
		return 0;

	const struct nvl_ns_opts *opts = &((const struct nvl_namespace_params *)namespace->params)->namespace;

	if (opts->no_auto_visible)
		return 0;
	return nvl_refuse(change, "nsid", EINVAL,
			  "every host sees namespace %u; add it with no_auto_visible to choose", opts->nsid);
}

static void settle(struct nvl_change *change, NVL_UNUSED const struct nvl_kind *kind, void *params)
{
	nvl_namespace_check_nsid(change, ((const struct nvl_ns_host_params *)params)->nqn);
}

static void check(struct nvl_change *change, struct nvl_object *object)
{
	nvl_namespace_check_hidden(change, nvl_object_needed(object, NVL_NAMESPACE));
	nvl_check_host_nqn(change, object, ((const struct nvl_ns_host_params *)object->params)->host);
}

/* When one of these two has returned, no command begins under the old rules. */
static int create(struct nvl_change *change, struct nvl_object *object)
{
	const struct nvl_ns_host_params *params = object->params;
	struct nvl_subsystem *subsystem = nvl_live_subsystem_of(object);
	int rc = nvl_ns_add_host(subsystem, nvl_ns_find(subsystem, params->nsid), params->host, change->err);

	nvl_reactors_sync(&object->config->target->reactors);
	return rc;
}

static int remove_host(struct nvl_object *object, NVL_UNUSED struct nvl_error *err)
{
	const struct nvl_ns_host_params *params = object->params;
	struct nvl_subsystem *subsystem = nvl_live_subsystem_of(object);

	nvl_ns_remove_host(subsystem, nvl_ns_find(subsystem, params->nsid), params->host);
	nvl_reactors_sync(&object->config->target->reactors);
	return 0;
}

const struct nvl_kind nvl_ns_host_kind = {
	.family = NVL_NS_HOST,
	.method = "nvmf_ns_add_host",
	.params = nvl_ns_host_params,
	.size = sizeof(struct nvl_ns_host_params),
	.may_wait = true,
	.may_repeat = true,
	.grants_access = true,
	.settle = settle,
	.key = key_of,
	.check = check,
	.create = create,
	.remove = remove_host,
};
