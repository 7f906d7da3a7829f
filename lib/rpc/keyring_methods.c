/* Methods about keys. They deal in names and paths, never in secrets. */
#include "rpc/method.h"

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

const struct nvl_method nvl_keyring_methods[] = {
	{ "keyring_file_add_key", NULL, "Read a DH-HMAC-CHAP or TLS key from a file, and give it a name",
	  NVL_ANY_TIME | NVL_LENIENT, nvl_key_params, sizeof(struct nvl_key_params),
	  .positional = "name path", .kind = &nvl_key_kind, .edit = nvl_method_add },
	{ "keyring_file_remove_key", NULL, "Forget a key that is not in use", NVL_ANY_TIME,
	  NVL_ARGS(struct nvl_key_params, NVL_PARAM(TEXT, struct nvl_key_params, name, .flags = NVL_REQUIRED,
						    .help = "The key's name")),
	  .positional = "name", .kind = &nvl_key_kind, .edit = nvl_method_remove },
	{ "keyring_get_keys", NULL, "List the keys' names and files", NVL_ANY_TIME | NVL_READ_ONLY,
	  .run = get_keys },
	NVL_METHODS_END,
};
