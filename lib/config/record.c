/* A record is an object's first call, with three more keys: "object" has its family and the parts of its
 * name, "then" has any further calls, and "seen" has what it has seen of the machine. */
#include "config/record.h"

#include "config/reservations.h"
#include "config/state_file.h"
#include "util/log.h"

#include <stdlib.h>

static const struct section {
	const char *name;
	const char *depends_on[4];
} sections[] = {
	{ "keyring" },
	{ "iobuf" },
	{ "sock" },
	{ "accel" },
	{ "bdev", { "keyring", "sock" } },
	{ "scheduler" },
	{ "nvmf", { "bdev", "keyring", "sock" } },
};

struct json_object *nvl_put_call(struct json_object *calls, const char *method)
{
	struct json_object *call = nvl_put_object(calls, NULL);

	nvl_put_text(call, "method", method);
	return nvl_put_object(call, "params");
}

void nvl_params_save(const struct nvl_kind *kind, const void *params, struct json_object *calls)
{
	if (kind->save)
		kind->save(kind, params, calls);
	else if (kind->method)
		nvl_params_encode(nvl_put_call(calls, kind->method), kind->params, params);
}

static struct json_object *new_record(const struct nvl_object *object)
{
	struct json_object *record = json_object_new_object(), *parts = nvl_put_array(record, "object");

	nvl_put_text(parts, NULL, nvl_families[object->kind->family].name);
	for (const char *at = object->name->text;; at++) {
		size_t len = strcspn(at, "\t");

		nvl_put(parts, NULL, json_object_new_string_len(at, (int)len));
		at += len;
		if (!*at)
			return record;
	}
}

/* Returns NULL for an object that needs no saving. */
static struct json_object *encode(const struct nvl_object *object)
{
	const struct nvl_kind *kind = object->kind;
	struct json_object *calls = json_object_new_array(), *record = new_record(object),
			   *seen = json_object_new_object();

	nvl_params_save(kind, object->params, calls);
	if (kind->seen)
		nvl_params_encode(seen, kind->seen, object->params);

	struct json_object *first = calls ? json_object_array_get_idx(calls, 0) : NULL;
	bool has_seen = seen && json_object_object_length(seen);

	if (first) {
		nvl_put(record, "method", json_object_get(json_object_object_get(first, "method")));
		nvl_put(record, "params", json_object_get(json_object_object_get(first, "params")));
		json_object_array_del_idx(calls, 0, 1);
		if (json_object_array_length(calls))
			nvl_put(record, "then", json_object_get(calls));
	}
	if (has_seen)
		nvl_put(record, "seen", json_object_get(seen));
	json_object_put(calls);
	json_object_put(seen);
	if (first || has_seen)
		return record;
	json_object_put(record);
	return NULL;
}

void nvl_record_drop(struct nvl_object *object)
{
	struct nvl_state_file *state = object->config->state;

	if (!object->record)
		return;
	free(object->record);
	object->record = NULL;
	if (!state)
		return;

	struct json_object *removal = new_record(object);

	nvl_put_bool(removal, "removed", true);
	nvl_state_file_add(state, nvl_json_text(removal), 2);
	json_object_put(removal);
}

void nvl_record_store(struct nvl_object *object)
{
	struct nvl_state_file *state = object->config->state;

	if (!state)
		return;

	struct json_object *record = encode(object);
	const char *text = record ? nvl_json_text(record) : NULL;

	if (!record) {
		nvl_record_drop(object);
	} else if (!object->record || strcmp(object->record, text) != 0) {
		char *copy = strdup(text);

		nvl_state_file_add(state, copy, object->record != NULL);
		free(object->record);
		object->record = copy;
	}
	json_object_put(record);
}

struct saving {
	const char *section;
	struct json_object *calls;
};

static void save_calls(struct nvl_object *object, void *arg)
{
	const struct saving *saving = arg;
	const struct nvl_kind *kind = object->kind;
	const char *section = kind->section ?: nvl_families[kind->family].section;

	if (nvl_object_is_wanted(object) && !strcmp(section, saving->section))
		nvl_params_save(kind, object->params, saving->calls);
}

struct json_object *nvl_config_section(struct nvl_config *config, const char *name)
{
	struct saving saving = { 0 };

	for (const struct section *section = sections; section < sections + NVL_COUNT(sections); section++) {
		if (name && strcmp(section->name, name) != 0)
			continue;
		saving = (struct saving){ section->name, saving.calls ?: json_object_new_array() };
		nvl_config_walk(config, save_calls, &saving);
	}
	return saving.calls;
}

struct json_object *nvl_config_section_names(void)
{
	struct json_object *names = json_object_new_array();

	for (const struct section *section = sections; section < sections + NVL_COUNT(sections); section++) {
		struct json_object *row = nvl_put_object(names, NULL);

		nvl_put_text(row, "subsystem", section->name);

		struct json_object *needs = nvl_put_array(row, "depends_on");

		for (const char *const *need = section->depends_on; *need; need++)
			nvl_put_text(needs, NULL, *need);
	}
	return names;
}

static void add_record(struct nvl_object *object, void *text)
{
	if (!object->record && nvl_object_is_wanted(object)) /* memory was short when it changed */
		nvl_record_store(object);
	if (object->record)
		nvl_state_text_add(text, object->record);
}

static void add_encoded(struct nvl_object *object, void *text)
{
	struct json_object *record = nvl_object_is_wanted(object) ? encode(object) : NULL;

	if (record)
		nvl_state_text_add(text, nvl_json_text(record));
	json_object_put(record);
}

char *nvl_record_all(struct nvl_config *config)
{
	struct nvl_state_text text = { 0 };

	nvl_config_walk(config, config->state ? add_record : add_encoded, &text);
	return nvl_state_text_finish(&text);
}

bool nvl_record_adopt(struct nvl_config *config)
{
	if (!config->state->inherited)
		return false;

	char *state = nvl_record_all(config);
	bool is_current = nvl_state_file_adopt(config->state, state);

	free(state);
	return is_current;
}

static int rewrite(struct nvl_config *config, struct nvl_error *err)
{
	struct nvl_state_text text = { 0 };

	nvl_config_walk(config, add_record, &text);
	return nvl_unlocked(config->target, nvl_state_file_rewrite(config->state, &text, err));
}

static bool is_saved(const struct nvl_config *config)
{
	return config->state && !config->state->is_paused;
}

int nvl_record_prepare(struct nvl_config *config, struct nvl_error *err)
{
	struct nvl_target *target = config->target;

	if (!is_saved(config))
		return 0;

	int rc = nvl_unlocked(target, nvl_state_file_can_append(config->state)) ? 0 : rewrite(config, err);

	return rc ?: nvl_unlocked(target, nvl_state_file_reserve(config->state, err));
}

/* Rewriting the file to drop stale records needs room for a second copy. If that fails, the changes are
 * appended instead. */
static int save_changes(struct nvl_config *config, struct nvl_error *err)
{
	struct nvl_state_file *state = config->state;

	if (!is_saved(config) || !nvl_state_file_has_changes(state))
		return 0;

	bool can_append = nvl_unlocked(config->target, nvl_state_file_can_append(state));

	if (!can_append || nvl_state_file_should_shrink(state)) {
		int rc = rewrite(config, err);

		if (!rc || !nvl_unlocked(config->target, nvl_state_file_can_append(state)))
			return rc;
	}
	return nvl_unlocked(config->target, nvl_state_file_append(state, err));
}

int nvl_record_save(struct nvl_config *config, struct nvl_error *err)
{
	int rc = save_changes(config, err);

	if (!rc && is_saved(config) && !config->is_applying)
		nvl_reservations_sweep(config);
	return rc;
}

void nvl_record_save_quietly(struct nvl_config *config)
{
	struct nvl_error err;

	/* During an apply or the start, the table is only half made, and must not be saved. Both save it when
	 * they end. */
	if (!config->state || !config->state->changes.count || config->is_applying || config->is_starting)
		return;
	if (nvl_record_save(config, &err))
		nvl_warn_limited("%s", err.message);
}

const char *nvl_record_path(const struct nvl_config *config)
{
	return config->state ? config->state->path : NULL;
}

/* A target that has stopped in order leaves one entry for each object, which is easiest to read and edit. */
void nvl_record_close(struct nvl_config *config)
{
	struct nvl_error err;

	if (!config->state)
		return;

	bool is_outdated = is_saved(config) && (config->state->stale || config->state->changes.count);
	int rc = is_outdated ? rewrite(config, &err) : 0;

	if (!rc && is_saved(config))
		nvl_reservations_sweep(config);
	nvl_reservations_forget(config);
	nvl_state_file_close(config->state);
	config->state = NULL;
}
