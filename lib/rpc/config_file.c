/* Loading a configuration file: its start-up methods, then the rest, and its listeners last of all. */
#include "rpc/config_file.h"

#include "jsonrpc/text.h"
#include "util/file.h"
#include "util/text.h"

#include <stdlib.h>

#define NOT_IN_BATCH SIZE_MAX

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

static size_t section_at(const struct nvl_walk *walk)
{
	return element(walk->file, 0, "subsystems", walk->section);
}

static size_t entry_at(const struct nvl_walk *walk)
{
	size_t at = walk->file->is_state ? element(walk->file, 0, "calls", walk->entry)
					 : element(walk->file, section_at(walk), "config", walk->entry);

	return walk->in_batch == NOT_IN_BATCH ? at : element(walk->file, at, NULL, walk->in_batch);
}

size_t nvl_config_offset(const struct nvl_walk *walk, const char *key, const char *const *keys)
{
	return descend(walk->file, descend(walk->file, entry_at(walk), NVL_CHOICES(key)), keys);
}

static int blame(const struct nvl_config_file *file, size_t at, struct nvl_error *err)
{
	if (file->check)
		nvl_check_note(file, at, err->message);
	else
		nvl_error_prefix(err, "%s:%u: ", file->path, nvl_json_line_of(file->text, at));
	return -EINVAL;
}

#define malformed(walk, at, ...)                                                                             \
	(nvl_error_set((walk)->err, EINVAL, __VA_ARGS__), blame((walk)->file, (at), (walk)->err))

enum nvl_pass nvl_config_pass_of(const struct nvl_method *method)
{
	if (method->flags & NVL_AT_STARTUP)
		return NVL_PASS_STARTUP;
	if (!strcmp(method->name, "nvmf_subsystem_add_listener") ||
	    !strcmp(method->name, "nvmf_subsystem_listener_set_ana_state"))
		return NVL_PASS_LISTENERS;
	return NVL_PASS_RUNTIME;
}

const struct nvl_method *nvl_method_guess(const char *name)
{
	const struct nvl_method *nearest = NULL;
	unsigned least = NVL_TYPO_MAX + 1;

	for (const struct nvl_method *method = NULL; (method = nvl_method_next(method));) {
		unsigned distance = nvl_edit_distance(name, method->name);

		if (distance < least)
			nearest = method;
		least = NVL_MIN(least, distance);
	}
	return nearest;
}

static bool is_among(const char *key, const char *const *known)
{
	while (*known && strcmp(*known, key) != 0)
		known++;
	return *known;
}

static int check_method(struct nvl_walk *walk, struct json_object *name)
{
	if (nvl_method_find(json_object_get_string(name)))
		return 0;

	const struct nvl_method *meant = nvl_method_guess(json_object_get_string(name));

	return malformed(walk, nvl_config_offset(walk, "method", NULL),
			 "Method not found: %.200s is not a method of this target; %s%s%s",
			 nvl_json_text(name), meant ? "did you mean " : "remove the call",
			 meant ? meant->name : "", meant ? "?" : "");
}

static int check_entry(struct nvl_walk *walk, struct json_object *entry)
{
	struct json_object *name = json_object_object_get(entry, "method");
	int rc = 0;

	if (!json_object_is_type(name, json_type_string))
		return malformed(walk, entry_at(walk),
				 "each entry of \"%s\" must be an object with a \"method\"",
				 walk->file->is_state ? "calls" : "config");
	json_object_object_foreach(entry, key, value) {
		(void)value;
		if (!walk->file->is_state && !is_among(key, NVL_CHOICES("method", "params", "id", "jsonrpc")))
			rc = malformed(walk, nvl_config_offset(walk, key, NULL),
				       "unknown key \"%.100s\"; an entry has \"method\" and \"params\"", key);
		if (rc && (!walk->file->check || walk->file->check->overflowed))
			return rc;
	}
	return check_method(walk, name);
}

static int run_entry(struct nvl_walk *walk, struct json_object *entry)
{
	const char *name = json_object_get_string(json_object_object_get(entry, "method"));
	struct nvl_rpc_request request = { .method = name,
					   .params = json_object_object_get(entry, "params"),
					   .waited = UINT64_MAX };
	struct nvl_call call = { .rpc = walk->rpc,
				 .method = name ? nvl_method_find(name) : NULL,
				 .request = &request,
				 .is_restoring = walk->file->ignore_errors };

	if (!call.method || nvl_config_pass_of(call.method) != walk->pass ||
	    call.method->flags & NVL_NOT_FROM_FILES)
		return 0;

	int code = nvl_call_run(&call);

	json_object_put(request.result);
	if (code >= 0)
		return 0;

	size_t at = nvl_config_offset(walk, call.decoder.fault[0] ? "params" : "method", call.decoder.fault);

	return malformed(walk, at, "%s: %s", name, request.err.message);
}

static int visit_entry(struct nvl_walk *walk, struct json_object *entry)
{
	const struct nvl_check *check = walk->file->check;

	if (check && !check->overflowed && walk->pass == NVL_PASS_SHAPE)
		check_entry(walk, entry);
	else if (check && !check->overflowed)
		nvl_check_call(walk, entry);
	if (check)
		return 0;

	int rc = walk->pass == NVL_PASS_SHAPE ? check_entry(walk, entry) : run_entry(walk, entry);

	if (!rc || !walk->file->ignore_errors)
		return rc;
	nvl_warn("%s; going on", walk->err->message);
	return 0;
}

static int check_section(struct nvl_walk *walk, struct json_object *section)
{
	struct json_object *entries = NULL;
	bool is_empty =
		json_object_is_type(section, json_type_object) &&
		json_object_object_length(section) == json_object_object_get_ex(section, "subsystem", NULL);

	if (!json_object_object_get_ex(section, "config", &entries) && !is_empty)
		return malformed(
			walk, section_at(walk),
			"each entry of \"subsystems\" must be an object with \"subsystem\" and \"config\"");
	if (entries && !json_object_is_type(entries, json_type_array))
		return malformed(walk, descend(walk->file, section_at(walk), NVL_CHOICES("config")),
				 "\"config\" must be an array or null");
	return 0;
}

static int visit_entries(struct nvl_walk *walk, struct json_object *entries)
{
	int rc = 0;

	for (walk->entry = 0; !rc && walk->entry < json_object_array_length(entries); walk->entry++) {
		struct json_object *entry = json_object_array_get_idx(entries, walk->entry);

		walk->in_batch = NOT_IN_BATCH;
		if (!json_object_is_type(entry, json_type_array) || walk->file->is_state) {
			rc = visit_entry(walk, entry);
			continue;
		}
		for (walk->in_batch = 0; !rc && walk->in_batch < json_object_array_length(entry);
		     walk->in_batch++)
			rc = visit_entry(walk, json_object_array_get_idx(entry, walk->in_batch));
	}
	return rc;
}

static int visit_section(struct nvl_walk *walk, struct json_object *section)
{
	struct json_object *entries = json_object_object_get(section, "config");
	struct nvl_check *check = walk->file->check;
	int rc = walk->pass == NVL_PASS_SHAPE && !(check && check->overflowed) ? check_section(walk, section)
									       : 0;

	if (rc && check)
		check->skipped_section = true;
	if (json_object_is_type(entries, json_type_array))
		return visit_entries(walk, entries);
	return check ? 0 : rc;
}

int nvl_config_walk(struct nvl_rpc *rpc, enum nvl_pass pass, struct nvl_error *err)
{
	struct nvl_walk walk = { .rpc = rpc, .file = rpc->file, .pass = pass, .err = err };
	struct json_object *sections = json_object_object_get(rpc->file->root, "subsystems");
	int rc = 0;

	if (rpc->file->is_state)
		return visit_entries(&walk, json_object_object_get(rpc->file->root, "calls"));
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
	rc = fault_at == NVL_JSON_NOWHERE ? nvl_config_walk(rpc, NVL_PASS_SHAPE, err)
					  : blame(file, fault_at, err);
	return rc ? rc : nvl_config_walk(rpc, NVL_PASS_STARTUP, err);
}

int nvl_rpc_start_target(struct nvl_rpc *rpc, struct nvl_error *err)
{
	int rc = nvl_target_start_serving(rpc->target, err);

	/* Subsystems share ports, so one listener would open the way to others that have none yet. */
	nvl_acceptor_hold(&rpc->target->acceptor, true);
	if (!rc && rpc->file)
		rc = nvl_config_walk(rpc, NVL_PASS_RUNTIME, err);
	if (!rc && rpc->file)
		rc = nvl_config_walk(rpc, NVL_PASS_LISTENERS, err);
	if (!rc && rpc->state)
		rc = nvl_state_restore(rpc, err);
	nvl_acceptor_hold(&rpc->target->acceptor, false);
	nvl_config_file_free(rpc->file);
	rpc->file = NULL;
	return rpc->state ? nvl_state_end_start(rpc, rc, err) : rc;
}
