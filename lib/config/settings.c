/* Options of the target as a whole. Each method that sets options has one object, which collects the
 * parameters of all its calls. Only those parameters are saved, so a saved configuration follows the defaults
 * of the release that loads it. */
#include "config/kinds.h"

#include "config/record.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>

struct nvl_id nvl_setting_key(const void *params)
{
	return nvl_id_of(NVL_SETTINGS, "%s", ((const struct nvl_setting *)params)->name);
}

void nvl_setting_save(const struct nvl_kind *kind, const void *params, struct json_object *calls)
{
	struct json_object *call = nvl_put_object(calls, NULL);

	nvl_put_text(call, "method", kind->method);
	nvl_put(call, "params", json_tokener_parse(((const struct nvl_setting *)params)->given));
}

static int apply(struct nvl_change *change, const struct nvl_kind *kind, const struct nvl_setting *setting,
		 struct nvl_settings *settings)
{
	const struct nvl_setting_rule *rule = kind->data;

	if (!rule->apply)
		return 0;

	struct json_object *given = json_tokener_parse(setting->given);
	void *args = calloc(1, rule->args_size);
	int rc;

	if (given && args) {
		nvl_params_set_defaults(kind->params, args);
		nvl_params_decode(&(struct nvl_decoder){ .err = &change->next }, kind->params, given, args);
		rc = rule->apply(change, args, given, settings);
	} else {
		rc = nvl_blame(change, NULL, nvl_fail_no_memory(&change->next));
	}
	json_object_put(given);
	free(args);
	return rc;
}

void nvl_setting_check(struct nvl_change *change, struct nvl_object *object)
{
	struct nvl_settings scratch = *change->config->settings;

	apply(change, object->kind, object->params, &scratch);
}

static bool have_same_effect(const struct nvl_kind *kind, const struct nvl_setting *one,
			     const struct nvl_setting *other)
{
	struct nvl_error err;
	struct nvl_change change = { .err = &err };
	struct nvl_settings these, those;

	nvl_settings_init(&these);
	memcpy(&those, &these, sizeof(those));
	apply(&change, kind, one, &these);
	if (other)
		apply(&change, kind, other, &those);
	/* One began as a copy of the other, padding and all. */
	/* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,cert-exp42-c,cert-flp37-c) */
	return !change.rc && !memcmp(&these, &those, sizeof(these));
}

bool nvl_setting_is_same(const struct nvl_kind *kind, const void *params, const void *others)
{
	return have_same_effect(kind, params, others);
}

int nvl_setting_create(struct nvl_change *change, struct nvl_object *object)
{
	return apply(change, object->kind, object->params, object->config->settings);
}

int nvl_setting_update(struct nvl_object *object, NVL_UNUSED const struct nvl_object *old,
		       struct nvl_error *err)
{
	return nvl_setting_create(&(struct nvl_change){ .config = object->config, .err = err }, object);
}

/* Only a failed apply removes a setting, and only one that has no required parameter. */
int nvl_setting_remove(struct nvl_object *object, struct nvl_error *err)
{
	struct nvl_change change = { .config = object->config, .err = err };

	return apply(&change, object->kind, &(struct nvl_setting){ .given = "{}" }, object->config->settings);
}

/* A later key goes last, so that it also wins over another name for the same setting. */
static bool merge(const struct nvl_kind *kind, struct json_object *params, struct nvl_setting *setting)
{
	struct json_object *all = json_tokener_parse(setting->given);

	if (all && params) {
		json_object_object_foreach(params, key, value) {
			if (!value || !nvl_params_find(kind->params, key))
				continue;
			json_object_object_del(all, key);
			nvl_put(all, key, json_object_get(value));
		}
	}

	bool fits = all && NVL_TEXT_COPY(setting->given, nvl_json_text(all));

	json_object_put(all);
	return fits;
}

/* Fills in `setting` with what has been given so far, and returns the object that has it, if any. */
static struct nvl_object *look_up(struct nvl_config *config, const struct nvl_kind *kind,
				  struct json_object *params, struct nvl_setting *setting)
{
	struct nvl_sock_opts sockets = { 0 };
	struct nvl_error ignored;

	*setting = (struct nvl_setting){ .given = "{}" };
	NVL_TEXT_COPY(setting->name, kind->method);
	if (((const struct nvl_setting_rule *)kind->data)->is_per_socket_kind) {
		nvl_params_decode(&(struct nvl_decoder){ .err = &ignored }, kind->params, params, &sockets);
		snprintf(setting->name, sizeof(setting->name), "%s\t%s", kind->method,
			 nvl_sock_kind_names[sockets.impl_name]);
	}

	struct nvl_id id = nvl_setting_key(setting);
	struct nvl_object *object = nvl_config_find(config, &id);

	if (object)
		*setting = *(const struct nvl_setting *)object->params;
	return object;
}

int nvl_setting_change(struct nvl_change *change, const struct nvl_kind *kind, struct json_object *params)
{
	struct nvl_config *config = change->config;
	struct nvl_setting setting;
	struct nvl_object *old = look_up(config, kind, params, &setting);

	if (!merge(kind, params, &setting))
		return nvl_refuse(change, NULL, EINVAL, "the options of %s are longer than %u bytes",
				  kind->method, (unsigned)NVL_SETTING_SIZE - 1);
	change->patience = NVL_FAIL;

	int rc = old ? nvl_config_update(change, old, &setting) : nvl_config_add(change, kind, &setting);

	/* Later checks need a draft's settings too. */
	return rc || config->target ? rc : apply(change, kind, &setting, config->settings);
}

bool nvl_setting_would_change(struct nvl_config *config, const struct nvl_kind *kind,
			      struct json_object *params)
{
	struct nvl_setting setting;
	const struct nvl_object *old = look_up(config, kind, params, &setting);

	return !merge(kind, params, &setting) || !have_same_effect(kind, &setting, old ? old->params : NULL);
}
