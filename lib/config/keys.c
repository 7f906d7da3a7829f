/* Keys. An object's `live` is its struct nvl_key. */
#include "config/kinds.h"

#define PARAM(field, text)                                                                                   \
	NVL_PARAM(TEXT, struct nvl_key_params, field, .flags = NVL_REQUIRED, .help = (text))

const struct nvl_param nvl_key_params[] = {
	PARAM(name, "The key's name"),
	PARAM(path, "Absolute path of a file that only its owner can read"),
	NVL_PARAMS_END,
};

void nvl_link_key(struct nvl_change *change, struct nvl_object *object, const char *param, const char *name)
{
	if (*name)
		nvl_link(change, object, NVL_USES, param, nvl_id_of(NVL_KEY, "%s", name));
}

void nvl_check_dhchap_names(struct nvl_change *change, const char *key, const char *ctrlr_key)
{
	if (*ctrlr_key && !*key)
		nvl_refuse(change, "dhchap_ctrlr_key", EINVAL,
			   "dhchap_ctrlr_key needs dhchap_key: the host proves itself first");
}

static struct nvl_id key_of(const void *params)
{
	return nvl_id_of(NVL_KEY, "%s", ((const struct nvl_key_params *)params)->name);
}

static void check(struct nvl_change *change, struct nvl_object *object)
{
	const struct nvl_key_params *params = object->params;

	if (*params->path != '/')
		nvl_refuse(change, "path", EINVAL, "path '%s' must be absolute", params->path);
}

static int create(struct nvl_change *change, struct nvl_object *object)
{
	const struct nvl_key_params *params = object->params;
	struct nvl_target *target = object->config->target;
	struct nvl_key *key = object->live ?: nvl_key_new(params->name, params->path);

	if (key && key->kind != NVL_KEY_UNREAD) /* an upgrade has brought its secret along */
		return 0;

	int rc = key ? nvl_unlocked(target, nvl_key_read(key, change->err)) : nvl_fail_no_memory(change->err);

	if (object->live)
		return rc;
	if (rc) {
		nvl_key_drop(key);
		return rc;
	}
	nvl_keyring_add(&target->keyring, key);
	object->live = key;
	return 0;
}

/* A key that waits gets an unread placeholder, which lets nobody in. Without one, the key's hosts could not
 * be listed, and allow_any_host would let them in without authentication. */
static bool reserve(struct nvl_object *object)
{
	const struct nvl_key_params *params = object->params;

	object->live = nvl_key_new(params->name, params->path);
	if (object->live)
		nvl_keyring_add(&object->config->target->keyring, object->live);
	return object->live;
}

static int remove_key(struct nvl_object *object, struct nvl_error *err)
{
	return nvl_keyring_remove(&object->config->target->keyring, object->name->text, err);
}

const struct nvl_kind nvl_key_kind = {
	.family = NVL_KEY,
	.method = "keyring_file_add_key",
	.params = nvl_key_params,
	.size = sizeof(struct nvl_key_params),
	.at_startup = true,
	.may_wait = true,
	.is_widely_used = true,
	.key = key_of,
	.check = check,
	.create = create,
	.reserve = reserve,
	.remove = remove_key,
};
