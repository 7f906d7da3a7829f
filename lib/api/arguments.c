/* From a program's arguments to a method's parameters. The method's own decoder checks the values. */
#include "api/call.h"

#include "jsonrpc/text.h"
#include "util/text.h"

#include <stdlib.h>

#define OPTION_NAME_SIZE 128

struct builder {
	const struct nvl_method *method;
	struct json_object *params;
	struct nvl_error *err;
};

/* A parameter, and the object that it is a member of, if any. */
struct place {
	const struct nvl_param *param, *object;
};

static struct place find(const struct nvl_param *table, const char *name)
{
	struct place found = { 0 };

	for (const struct nvl_param *param = table; param && param->name; param++) {
		if (!strcmp(param->name, name))
			return (struct place){ param, NULL };
		for (const struct nvl_param *member = param->members; member && member->name; member++)
			if (!strcmp(member->name, name))
				found = (struct place){ member, param };
	}
	return found;
}

/* Returns the nearer match for `name`. `best` is NULL until a candidate is near enough for `name` to be a
 * misspelling of it. */
static const char *nearer(const char *name, const char *best, const char *candidate)
{
	unsigned to_beat = best ? nvl_edit_distance(name, best) : NVL_TYPO_MAX + 1;

	return nvl_edit_distance(name, candidate) < to_beat ? candidate : best;
}

/* An unknown option is refused even if the method would only log it. That leniency is meant for other
 * programs' configuration files. */
static int refuse_unknown(const struct builder *builder, const char *name)
{
	const char *meant = NULL;

	for (const struct nvl_param *param = builder->method->params; param && param->name; param++) {
		meant = nearer(name, meant, param->name);
		for (const struct nvl_param *member = param->members; member && member->name; member++)
			meant = nearer(name, meant, member->name);
	}
	if (meant)
		return nvl_fail(builder->err, EINVAL, "%s has no parameter '%s'; did you mean %s?",
				builder->method->name, name, meant);
	return nvl_fail(builder->err, EINVAL, "%s has no parameter '%s'; leave it out", builder->method->name,
			name);
}

static struct json_object *owner_of(const struct builder *builder, struct place place)
{
	return place.object ? json_object_object_get(builder->params, place.object->name) : builder->params;
}

static bool is_given(const struct builder *builder, struct place place)
{
	return json_object_object_get_ex(owner_of(builder, place), place.param->name, NULL);
}

/* Takes `value`, which is NULL if there was no memory for it. */
static int put(const struct builder *builder, struct place place, struct json_object *value)
{
	struct json_object *owner = owner_of(builder, place);

	if (!owner && place.object)
		owner = nvl_put_object(builder->params, place.object->name);
	if (!is_given(builder, place))
		return nvl_put(owner, place.param->name, value) ? 0 : nvl_fail_no_memory(builder->err);
	json_object_put(value);
	return nvl_fail(builder->err, EINVAL, "%s is given twice; keep one field or option",
			place.param->name);
}

static struct json_object *list_of(const char *text)
{
	struct json_object *list = json_object_new_array();

	for (const char *at = text + strspn(text, ", "); *at; at += strspn(at, ", ")) {
		size_t len = strcspn(at, ", ");

		if (!nvl_put(list, NULL, json_object_new_string_len(at, (int)len))) {
			json_object_put(list);
			return NULL;
		}
		at += len;
	}
	return list;
}

static int put_integer(const struct builder *builder, struct place place, const char *text)
{
	const char *digits = text + (*text == '-');

	if (!*digits || digits[strspn(digits, "0123456789")])
		return nvl_fail(builder->err, EINVAL, "%s '%.100s' must be a decimal integer",
				place.param->name, text);
	errno = 0;

	long long number = strtoll(text, NULL, 10);

	if (errno)
		return nvl_fail(builder->err, EINVAL, "%s '%.100s' is outside its range", place.param->name,
				text);
	return put(builder, place, json_object_new_int64(number));
}

/* Each option gives one member. */
static int put_in_map(const struct builder *builder, struct place place, const char *text)
{
	const char *name = place.param->name, *equals = strchr(text, '=');

	if (!equals)
		return nvl_fail(builder->err, EINVAL, "write each setting as %s=KEY=VALUE", name);

	int rc = is_given(builder, place) ? 0 : put(builder, place, json_object_new_object());
	char *key = rc ? NULL : strndup(text, (size_t)(equals - text));
	struct json_object *map = json_object_object_get(owner_of(builder, place), name);

	if (key && json_object_object_get(map, key))
		rc = nvl_fail(builder->err, EINVAL, "%s's %.40s is given twice", name, key);
	else if (!key || !nvl_put(map, key, json_object_new_string(equals + 1)))
		rc = nvl_fail_no_memory(builder->err);
	free(key);
	return rc;
}

static int put_text(const struct builder *builder, struct place place, const char *text)
{
	const struct nvl_param *param = place.param;

	if (param->type == NVL_PARAM_MAP)
		return put_in_map(builder, place, text);
	if (strnlen(text, NVL_RPC_REQUEST_MAX + 1) > NVL_RPC_REQUEST_MAX)
		return nvl_fail(builder->err, EINVAL, "%s '%.40s...' is longer than any call may be, %u KiB",
				param->name, text, (unsigned)(NVL_RPC_REQUEST_MAX / KIB));
	if (!nvl_text_is_printable(text))
		return nvl_fail(builder->err, EINVAL, "%s '%.200s' holds a control character or is not UTF-8",
				param->name, text);
	if ((param->type == NVL_PARAM_BOOL || param->flags & NVL_BOOL_TOO) &&
	    (!strcmp(text, "true") || !strcmp(text, "false")))
		return put(builder, place, json_object_new_boolean(*text == 't'));
	switch (param->type) {
	case NVL_PARAM_UINT:
	case NVL_PARAM_INT:
		return put_integer(builder, place, text);
	case NVL_PARAM_SET:
	case NVL_PARAM_LIST:
		return put(builder, place, list_of(text));
	case NVL_PARAM_OBJECT:
		return nvl_fail(builder->err, EINVAL,
				"%s is an object; give each of its members as an option", param->name);
	default:
		return put(builder, place, json_object_new_string(text));
	}
}

static int add_option(const struct builder *builder, const char *option, const char *also_known_to)
{
	char name[OPTION_NAME_SIZE];
	size_t len = strcspn(option, "=");

	if (!len || !option[len])
		return nvl_fail(builder->err, EINVAL, "the option '%.200s' is not name=value", option);
	nvl_text_copy(name, NVL_MIN(len + 1, sizeof(name)), option);

	struct place place = find(builder->method->params, name);

	if (place.param)
		return put_text(builder, place, option + len + 1);
	if (also_known_to && find(nvl_method_find(also_known_to)->params, name).param)
		return 0;
	return refuse_unknown(builder, name);
}

static int add_field(const struct builder *builder, const struct nvl_api_field *field)
{
	struct place place = find(builder->method->params, field->name);

	if (!place.param && field->other_name)
		place = find(builder->method->params, field->other_name);
	if (!place.param)
		return field->text || field->number ? refuse_unknown(builder, field->name) : 0;
	if (field->text)
		return put_text(builder, place, field->text);
	if (field->number)
		return put(builder, place,
			   place.param->type == NVL_PARAM_BOOL ? json_object_new_boolean(true)
							       : json_object_new_uint64(field->number));
	return field->dflt && !is_given(builder, place) ? put_text(builder, place, field->dflt) : 0;
}

/* Adds an empty object for each required one that is missing. The decoder's error then names the missing
 * member, which is the name that the caller knows. */
static int add_required_objects(const struct builder *builder)
{
	for (const struct nvl_param *param = builder->method->params; param && param->name; param++)
		if (param->members && param->flags & NVL_REQUIRED &&
		    !nvl_put_object(builder->params, param->name))
			return nvl_fail_no_memory(builder->err);
	return 0;
}

static int parse(const char *json, struct json_object **params, struct nvl_error *err)
{
	size_t len = strnlen(json, NVL_RPC_REQUEST_MAX + 1), fault_at;
	struct nvl_error fault;

	if (len > NVL_RPC_REQUEST_MAX)
		return nvl_fail(err, EINVAL, "params_json is longer than %u KiB",
				(unsigned)(NVL_RPC_REQUEST_MAX / KIB));
	*params = nvl_json_parse(json, len, &fault_at, &fault);
	if (fault_at != NVL_JSON_NOWHERE)
		return nvl_fail(err, fault.code, "params_json, line %u: %s", nvl_json_line_of(json, fault_at),
				fault.message);
	if (!json_object_is_type(*params, json_type_object))
		return nvl_fail(err, EINVAL, "params_json must be an object, not an array");
	return 0;
}

int nvl_api_make_params(const struct nvl_api_call *call, const struct nvl_method *method,
			struct json_object **params, struct nvl_error *err)
{
	*params = NULL;
	if (!call->fields)
		return call->json ? parse(call->json, params, err) : 0;
	*params = json_object_new_object();

	struct builder builder = { method, *params, err };
	int rc = *params ? add_required_objects(&builder) : nvl_fail_no_memory(err);

	for (const char *const *option = call->options; !rc && option && *option; option++)
		rc = add_option(&builder, *option, call->also_known_to);
	for (const struct nvl_api_field *field = call->fields; !rc && field->name; field++)
		rc = add_field(&builder, field);
	return rc;
}
