/* What all found objects share. No call declares one. It is listed when its parent brings it, or earlier,
 * when another object needs it and it may still come. */
#include "config/kinds.h"

#include "config/retry.h"

struct nvl_object *nvl_found_object_list(struct nvl_config *config, const struct nvl_kind *kind,
					 const void *params, const char *why)
{
	struct nvl_object *object = nvl_object_new(config, kind, params);
	struct nvl_error err;

	if (!object)
		return NULL;
	nvl_object_link(&(struct nvl_change){ .config = config, .err = &err }, object);
	nvl_object_bind(object);
	if (!config->target) {
		object->state = NVL_OBJECT_LIVE;
		object->is_present = true;
		return object;
	}
	nvl_error_set(&err, why ? ENOLINK : EINPROGRESS, "%s", why ?: "its first attempt has not ended");
	nvl_object_set_pending(object, NVL_OBJECT_WAITING, &err);
	return object;
}

void nvl_found_object_arrive(struct nvl_config *config, const struct nvl_kind *kind, const void *params)
{
	struct nvl_id id = kind->key(params);
	struct nvl_object *object =
		nvl_config_find(config, &id) ?: nvl_found_object_list(config, kind, params, NULL);

	if (object && object->kind == kind && object->state == NVL_OBJECT_WAITING)
		nvl_object_attempt(object);
}

int nvl_found_object_leave(NVL_UNUSED struct nvl_object *object, NVL_UNUSED struct nvl_error *err)
{
	return 0;
}

void nvl_disk_expect(struct nvl_change *change, const struct nvl_id *id)
{
	static void (*const sources[])(struct nvl_change *, const char *) = {
		nvl_found_disk_expect,
		nvl_part_expect,
		nvl_volume_expect,
		nvl_array_expect,
	};

	for (size_t i = 0; i < NVL_COUNT(sources) && !nvl_config_find(change->config, id); i++)
		sources[i](change, id->text);
}
