/* The target is drained while this object exists. The state file keeps it, because work on a machine often
 * takes a reboot. It is no part of a configuration: it is in no section, and an apply leaves it alone. */
#include "config/kinds.h"

#include "util/log.h"

static const struct nvl_param no_params[] = { NVL_PARAMS_END };

static struct nvl_id key_of(NVL_UNUSED const void *params)
{
	return nvl_id_of(NVL_SETTINGS, "nvmf_drain");
}

static bool is_same(NVL_UNUSED const struct nvl_kind *kind, NVL_UNUSED const void *params,
		    NVL_UNUSED const void *others)
{
	return true;
}

/* When it has returned, no command begins under the old states. */
static void set_drained(struct nvl_target *target, bool is_drained)
{
	nvl_nvmf_set_drained(target->nvmf, is_drained);
	nvl_reactors_sync(&target->reactors);
}

static int create(NVL_UNUSED struct nvl_change *change, struct nvl_object *object)
{
	set_drained(object->config->target, true);
	nvl_notice("the target is drained: its paths are inaccessible until nvmf_undrain");
	return 0;
}

static int remove_drain(struct nvl_object *object, NVL_UNUSED struct nvl_error *err)
{
	set_drained(object->config->target, false);
	nvl_notice("the target is no longer drained");
	return 0;
}

const struct nvl_kind nvl_drain_kind = {
	.family = NVL_SETTINGS,
	.method = "nvmf_drain",
	.section = "",
	.params = no_params,
	.size = 1,
	.may_repeat = true,
	.key = key_of,
	.is_same = is_same,
	.create = create,
	.remove = remove_drain,
};
