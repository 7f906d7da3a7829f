/* Methods about keys. They deal in names and paths, never in secrets. */
#include "rpc/method.h"

struct key_args {
	char name[NVL_KEY_NAME_SIZE], path[NVL_KEY_PATH_SIZE];
};

static int add_key(struct nvl_call *call, const void *arguments)
{
	const struct key_args *args = arguments;
	struct nvl_target *target = call->target;
	struct nvl_key *key = nvl_keyring_find(&target->keyring, args->name);

	/* Its file has come back. */
	if (key && key->kind == NVL_KEY_UNREAD && !target->is_rehearsal && !strcmp(key->path, args->path))
		return nvl_unlocked(target, nvl_key_read(key, call->err));

	int rc = nvl_keyring_prepare(&target->keyring, args->name, args->path, &key, call->err);

	if (rc)
		return rc;
	rc = target->is_rehearsal ? 0 : nvl_unlocked(target, nvl_key_read(key, call->err));
	if (rc && !call->is_restoring) {
		nvl_key_drop(key);
		return rc;
	}
	/* Without the key its hosts could not be listed, and allow_any_host would let them in unasked. */
	if (rc)
		nvl_warn("key '%s': %s; whoever needs it is refused until keyring_file_add_key is repeated",
			 key->name, call->err->message);
	nvl_keyring_add(&target->keyring, key);
	return 0;
}

static int remove_key(struct nvl_call *call, const void *args)
{
	return nvl_keyring_remove(&call->target->keyring, ((const struct key_args *)args)->name, call->err);
}

static int get_keys(struct nvl_call *call, NVL_UNUSED const void *args)
{
	struct json_object *rows = nvl_call_result(call, json_object_new_array());

	nvl_list_for_each(key, &call->target->keyring.keys, struct nvl_key, link) {
		struct json_object *row = nvl_put_object(rows, NULL);

		nvl_put_text(row, "name", key->name);
		nvl_put_text(row, "module", "keyring_file");
		nvl_put_bool(row, "removed", false);
		nvl_put_bool(row, "probed", false);
		nvl_put_uint(row, "refcnt", nvl_load(key->references));
		nvl_put_text(row, "path", key->path);
		if (nvl_load(key->kind) == NVL_KEY_UNREAD)
			nvl_put_bool(row, "missing", true);
	}
	return 0;
}

void nvl_save_keyring(struct nvl_rpc *rpc, struct json_object *section)
{
	nvl_list_for_each(key, &rpc->target->keyring.keys, struct nvl_key, link) {
		struct json_object *params = nvl_config_add(section, "keyring_file_add_key");

		nvl_put_text(params, "name", key->name);
		nvl_put_text(params, "path", key->path);
	}
}

void nvl_put_host_keys(struct json_object *object, const struct nvl_host_keys *keys)
{
	if (keys->psk)
		nvl_put_text(object, "psk", keys->psk->name);
	if (keys->dhchap_key)
		nvl_put_text(object, "dhchap_key", keys->dhchap_key->name);
	if (keys->dhchap_ctrlr_key)
		nvl_put_text(object, "dhchap_ctrlr_key", keys->dhchap_ctrlr_key->name);
}

#define ARG(field, text) NVL_PARAM(TEXT, struct key_args, field, .flags = NVL_REQUIRED, .help = (text))

const struct nvl_method nvl_keyring_methods[] = {
	{ "keyring_file_add_key", NULL, "Read a DH-HMAC-CHAP or TLS key from a file, and give it a name",
	  NVL_ANY_TIME | NVL_LENIENT,
	  NVL_ARGS(struct key_args, ARG(name, "The key's name"),
		   ARG(path, "Absolute path of a file that only its owner can read")),
	  .positional = "name path", .run = add_key },
	{ "keyring_file_remove_key", NULL, "Forget a key that is not in use", NVL_ANY_TIME,
	  NVL_ARGS(struct key_args, ARG(name, "The key's name")), .positional = "name", .run = remove_key },
	{ "keyring_get_keys", NULL, "List the keys' names and files", NVL_ANY_TIME | NVL_READ_ONLY,
	  .run = get_keys },
	NVL_METHODS_END,
};
