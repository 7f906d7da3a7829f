/* Loading a configuration file: its start-up methods, then the rest, and its listeners last of all. */
#include "rpc/method.h"

#include "jsonrpc/text.h"
#include "util/file.h"
#include "util/text.h"

#include <stdlib.h>

#define NOT_IN_BATCH SIZE_MAX

enum pass { CHECK, STARTUP, RUNTIME, LISTENERS };

struct nvl_config_file {
	char path[PATH_MAX];
	char *text;
	size_t len;
	struct json_object *root;
	bool ignore_errors;
};

/* Where a walk is: enough to find the line again. */
struct walk {
	struct nvl_rpc *rpc;
	struct nvl_config_file *file;
	enum pass pass;
	size_t section, entry, in_batch;
	struct nvl_error *err;
};

/* Follows `keys` from `at` as far as they lead. */
static size_t descend(const struct nvl_config_file *file, size_t at, const char *const *keys)
{
	for (size_t next; keys && *keys &&
			  (next = nvl_json_member_at(file->text, file->len, at, *keys)) != NVL_JSON_NOWHERE;
	     keys++)
		at = next;
	return at;
}

static size_t element(const struct nvl_config_file *file, size_t at, const char *key, size_t index)
{
	size_t array = key ? descend(file, at, NVL_CHOICES(key)) : at;
	size_t found = nvl_json_element_at(file->text, file->len, array, index);

	return found == NVL_JSON_NOWHERE ? array : found;
}

static size_t section_at(const struct walk *walk)
{
	return element(walk->file, 0, "subsystems", walk->section);
}

static size_t entry_at(const struct walk *walk)
{
	size_t at = element(walk->file, section_at(walk), "config", walk->entry);

	return walk->in_batch == NOT_IN_BATCH ? at : element(walk->file, at, NULL, walk->in_batch);
}

static int blame(const struct nvl_config_file *file, size_t at, struct nvl_error *err)
{
	nvl_error_prefix(err, "%s:%u: ", file->path, nvl_json_line_of(file->text, at));
	return -EINVAL;
}

#define malformed(walk, at, ...)                                                                             \
	(nvl_error_set((walk)->err, EINVAL, __VA_ARGS__), blame((walk)->file, (at), (walk)->err))

static enum pass pass_of(const struct nvl_method *method)
{
	if (method->flags & NVL_AT_STARTUP)
		return STARTUP;
	return strcmp(method->name, "nvmf_subsystem_add_listener") ? RUNTIME : LISTENERS;
}

static const char *stray_key(struct json_object *object, const char *const *known)
{
	json_object_object_foreach(object, key, value) {
		const char *const *name = known;

		(void)value;
		while (*name && strcmp(*name, key) != 0)
			name++;
		if (!*name)
			return key;
	}
	return NULL;
}

static int check_entry(struct walk *walk, struct json_object *entry)
{
	struct json_object *name = json_object_object_get(entry, "method");

	if (!json_object_is_type(name, json_type_string))
		return malformed(walk, entry_at(walk),
				 "each entry of \"config\" must be an object with a \"method\"");

	const char *stray = stray_key(entry, NVL_CHOICES("method", "params", "id", "jsonrpc"));

	if (stray)
		return malformed(walk, descend(walk->file, entry_at(walk), NVL_CHOICES(stray)),
				 "unknown key \"%.100s\"; an entry has \"method\" and \"params\"", stray);
	if (!nvl_method_find(json_object_get_string(name)))
		return malformed(walk, descend(walk->file, entry_at(walk), NVL_CHOICES("method")),
				 "Method not found: %.200s is not a method of this target",
				 nvl_json_text(name));
	return 0;
}

static int run_entry(struct walk *walk, struct json_object *entry)
{
	const char *name = json_object_get_string(json_object_object_get(entry, "method"));
	struct nvl_rpc_request request = { .method = name,
					   .params = json_object_object_get(entry, "params"),
					   .waited = UINT64_MAX };
	struct nvl_call call = { .rpc = walk->rpc,
				 .method = name ? nvl_method_find(name) : NULL,
				 .request = &request };

	if (!call.method || pass_of(call.method) != walk->pass || call.method->flags & NVL_NOT_FROM_FILES)
		return 0;

	int code = nvl_call_run(&call);

	json_object_put(request.result);
	if (code >= 0)
		return 0;

	size_t at = entry_at(walk);

	at = call.decoder.fault[0]
		     ? descend(walk->file, descend(walk->file, at, NVL_CHOICES("params")), call.decoder.fault)
		     : descend(walk->file, at, NVL_CHOICES("method"));
	return malformed(walk, at, "%s: %s", name, request.err.message);
}

static int visit_entry(struct walk *walk, struct json_object *entry)
{
	int rc = walk->pass == CHECK ? check_entry(walk, entry) : run_entry(walk, entry);

	if (!rc || !walk->file->ignore_errors)
		return rc;
	nvl_warn("%s; going on", walk->err->message);
	return 0;
}

static int visit_section(struct walk *walk, struct json_object *section)
{
	struct json_object *entries = NULL;
	int rc = 0;

	if (!json_object_object_get_ex(section, "config", &entries) &&
	    (!json_object_is_type(section, json_type_object) || stray_key(section, NVL_CHOICES("subsystem"))))
		return malformed(
			walk, section_at(walk),
			"each entry of \"subsystems\" must be an object with \"subsystem\" and \"config\"");
	if (entries && !json_object_is_type(entries, json_type_array))
		return malformed(walk, descend(walk->file, section_at(walk), NVL_CHOICES("config")),
				 "\"config\" must be an array or null");
	for (walk->entry = 0; !rc && entries && walk->entry < json_object_array_length(entries);
	     walk->entry++) {
		struct json_object *entry = json_object_array_get_idx(entries, walk->entry);

		walk->in_batch = NOT_IN_BATCH;
		if (!json_object_is_type(entry, json_type_array)) {
			rc = visit_entry(walk, entry);
			continue;
		}
		for (walk->in_batch = 0; !rc && walk->in_batch < json_object_array_length(entry);
		     walk->in_batch++)
			rc = visit_entry(walk, json_object_array_get_idx(entry, walk->in_batch));
	}
	return rc;
}

static int walk_file(struct nvl_rpc *rpc, enum pass pass, struct nvl_error *err)
{
	struct walk walk = { .rpc = rpc, .file = rpc->file, .pass = pass, .err = err };
	struct json_object *sections = json_object_object_get(rpc->file->root, "subsystems");
	int rc = 0;

	if (!json_object_is_type(sections, json_type_array))
		return malformed(
			&walk, descend(walk.file, 0, NVL_CHOICES("subsystems")),
			"the file must be an object with an array \"subsystems\", as save_config writes it");
	for (; !rc && walk.section < json_object_array_length(sections); walk.section++)
		rc = visit_section(&walk, json_object_array_get_idx(sections, walk.section));
	return rc;
}

void nvl_config_file_free(struct nvl_config_file *file)
{
	if (!file)
		return;
	json_object_put(file->root);
	free(file->text);
	free(file);
}

int nvl_rpc_load_file(struct nvl_rpc *rpc, const char *path, bool ignore_errors, struct nvl_error *err)
{
	struct nvl_config_file *file = rpc->file = calloc(1, sizeof(*file));
	size_t fault_at;

	if (!file)
		return nvl_fail_no_memory(err);
	NVL_TEXT_COPY(file->path, path);
	file->ignore_errors = ignore_errors;

	int rc = nvl_file_read_all(path, NVL_CONFIG_FILE_MAX, &file->text, &file->len, err);

	if (rc)
		return rc;
	file->root = nvl_json_parse(file->text, file->len, &fault_at, err);
	rc = fault_at == NVL_JSON_NOWHERE ? walk_file(rpc, CHECK, err) : blame(file, fault_at, err);
	return rc ? rc : walk_file(rpc, STARTUP, err);
}

int nvl_rpc_start_target(struct nvl_rpc *rpc, struct nvl_error *err)
{
	int rc = nvl_target_start_serving(rpc->target, err);

	/* Subsystems share ports, so one listener would open the way to others that have none yet. */
	nvl_acceptor_hold(&rpc->target->acceptor, true);
	if (!rc && rpc->file)
		rc = walk_file(rpc, RUNTIME, err);
	if (!rc && rpc->file)
		rc = walk_file(rpc, LISTENERS, err);
	if (!rc && rpc->state)
		rc = nvl_state_restore(rpc, err);
	nvl_acceptor_hold(&rpc->target->acceptor, false);
	nvl_config_file_free(rpc->file);
	rpc->file = NULL;
	if (!rc)
		return nvl_state_save(rpc, err);
	/* What runs now is only a part of the file, and must not replace it. */
	nvl_state_free(rpc->state);
	rpc->state = NULL;
	return rc;
}
