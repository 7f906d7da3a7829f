/* Transports. */
#include "config/kinds.h"

#include "config/record.h"
#include "util/log.h"
#include "util/text.h"

static struct nvl_id key_of(const void *params)
{
	return nvl_id_of(NVL_TRANSPORT, "%s", ((const struct nvl_transport_args *)params)->trtype);
}

static void settle(struct nvl_change *change, NVL_UNUSED const struct nvl_kind *kind, void *params)
{
	struct nvl_transport_args *args = params;
	int type = nvl_trtype_of(args->trtype, &change->next);

	if (nvl_blame(change, "trtype", NVL_MIN(type, 0)))
		return;
	NVL_TEXT_COPY(args->trtype, nvl_trtypes[type].name);
	if (args->common.in_capsule_data_size > args->common.max_io_size)
		nvl_refuse(change, "in_capsule_data_size", EINVAL,
			   "in_capsule_data_size %u is above max_io_size %u",
			   args->common.in_capsule_data_size, args->common.max_io_size);
	if (args->max_qpairs_per_ctrlr == 1)
		nvl_refuse(change, "max_qpairs_per_ctrlr", EINVAL,
			   "max_qpairs_per_ctrlr 1 leaves no I/O queue");
	else if (args->max_qpairs_per_ctrlr)
		args->common.max_io_qpairs_per_ctrlr = args->max_qpairs_per_ctrlr - 1;
	for (const struct nvl_param *param = nvl_trtypes[type].foreign_params; param->name; param++)
		if (!change->is_quiet && !nvl_param_is_default(param, args))
			nvl_notice("nvmf_create_transport: %s has no effect (%s)", param->name, param->help);
}

static void check(struct nvl_change *change, struct nvl_object *object)
{
	if (!NVL_WITH_RDMA && nvl_trtype_of(object->name->text, NULL) == NVL_TRTYPE_RDMA)
		nvl_refuse(change, "trtype", ENOTSUP, NVL_NO_RDMA);
}

static void save(const struct nvl_kind *kind, const void *params, struct json_object *calls)
{
	int type = nvl_trtype_of(((const struct nvl_transport_args *)params)->trtype, NULL);

	nvl_params_encode(nvl_put_call(calls, kind->method), nvl_trtypes[NVL_MAX(type, 0)].params, params);
}

static int create(struct nvl_change *change, struct nvl_object *object)
{
	return nvl_target_create_transport(object->config->target, object->params, change->err);
}

/* Controllers that exist keep the timeout that they were granted. */
static int update(struct nvl_object *object, NVL_UNUSED const struct nvl_object *old,
		  NVL_UNUSED struct nvl_error *err)
{
	const struct nvl_transport_args *args = object->params;
	struct nvl_target_transport *live =
		&object->config->target->transports[nvl_trtype_of(args->trtype, NULL)];

	live->config = *args;
	nvl_store(live->base->opts.kas, args->common.kas);
	nvl_store(live->base->opts.min_kato, args->common.min_kato);
	nvl_store(live->base->opts.cqt, args->common.cqt);
	return 0;
}

static int remove_transport(struct nvl_object *object, struct nvl_error *err)
{
	return nvl_target_delete_transport(object->config->target, nvl_trtype_of(object->name->text, NULL),
					   err);
}

const struct nvl_kind nvl_transport_kind = {
	.family = NVL_TRANSPORT,
	.method = "nvmf_create_transport",
	.params = nvl_transport_params,
	.size = sizeof(struct nvl_transport_args),
	.mutable = NVL_CHOICES("kas", "min_kato", "cqt"),
	.may_wait = true,
	.is_widely_used = true,
	.settle = settle,
	.key = key_of,
	.check = check,
	.save = save,
	.create = create,
	.update = update,
	.remove = remove_transport,
};
