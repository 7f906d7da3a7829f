/* A program's own methods, and their results. */
#include "api/vendor.h"

#include "util/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define METHOD_NAME_MAX 63U
#define ERRNO_MAX 4095

struct vendor_method {
	struct nvl_method_spec spec;
	struct nvl_arg_table table;
};

__thread unsigned nvl_vendor_barred, nvl_vendor_methods_running;

int nvl_set_error(struct nvl_error *err, int code, const char *format, ...)
{
	char text[sizeof(err->message)];
	va_list values;

	code = code && code >= -ERRNO_MAX && code <= ERRNO_MAX ? abs(code) : EIO;
	va_start(values, format);
	errno = code;
	vsnprintf(text, sizeof(text), format, values);
	va_end(values);
	return nvl_fail(err, code, "%s", text);
}

int nvl_vendor_outcome(int rc, const char *who, struct nvl_error *err)
{
	char text[sizeof(err->message)] = "";
	int code = rc < 0 && rc >= -ERRNO_MAX ? -rc : EIO;

	if (!rc)
		return 0;
	memcpy(text, err->message, sizeof(text) - 1);
	return *text ? nvl_fail(err, code, "%s", text) : nvl_fail(err, code, "%s failed: %m", who);
}

static int run(struct nvl_call *call, const void *values)
{
	const struct vendor_method *method = call->method->data;
	const struct nvl_method_spec *spec = &method->spec;
	struct nvl_args args = { method->table.rows, values, call->target, spec->read_only };
	struct json_object *result = json_object_new_object();
	struct nvl_reply *reply = (struct nvl_reply *)result;

	if (!result)
		return nvl_fail_no_memory(call->err);
	*call->err->message = '\0';
	nvl_vendor_methods_running++;

	int rc = spec->read_only ? nvl_with_calls_barred(
					   spec->run(spec->context, call->target, &args, reply, call->err))
				 : nvl_unlocked(call->target, spec->run(spec->context, call->target, &args,
									reply, call->err));

	nvl_vendor_methods_running--;
	if (json_object_object_length(result))
		nvl_call_result(call, result);
	else
		json_object_put(result);
	return nvl_vendor_outcome(rc, spec->name, call->err);
}

static int add(struct vendor_method *method, const struct nvl_method_spec *their_spec, struct nvl_error *err)
{
	const struct nvl_method_spec *spec = &method->spec;
	int rc = nvl_api_copy_opts(&method->spec, sizeof(*spec), their_spec, err);

	if (!rc)
		rc = nvl_vendor_check_name("method", spec->name, true, METHOD_NAME_MAX, err);
	if (!rc)
		rc = nvl_vendor_check_help(spec->name, spec->help, err);
	if (!rc && !spec->run)
		rc = nvl_fail(err, EINVAL, "the method '%s' has no function to run", spec->name);
	if (!rc)
		rc = nvl_arg_table_add(&method->table, spec->args, err);
	if (rc)
		return rc;

	struct nvl_method row = { .name = spec->name,
				  .help = spec->help,
				  .flags = spec->read_only ? NVL_QUERY : NVL_AT_RUNTIME | NVL_NOT_STATE,
				  .params = method->table.rows,
				  .size = method->table.size,
				  .run = run,
				  .data = method };

	return nvl_methods_add(&row, 1, err);
}

int nvl_register_method(const struct nvl_method_spec *spec, struct nvl_error *err)
{
	struct vendor_method *method = calloc(1, sizeof(*method));
	int rc = method ? add(method, spec, err) : nvl_fail_no_memory(err);

	if (rc)
		free(method);
	return rc; /* NOLINT(clang-analyzer-unix.Malloc): the table of methods has it */
}

/* To be freed. NULL without memory. */
static char *as_utf8(const char *text)
{
	size_t len = strlen(text), size = 4 * len + 8;

	if (nvl_text_utf8_span(text) == len)
		return strdup(text);

	char *escaped = malloc(size);

	if (escaped)
		nvl_text_escape(escaped, size, text);
	return escaped;
}

static struct nvl_reply *put(struct nvl_reply *reply, const char *key, struct json_object *value)
{
	struct json_object *to = (struct json_object *)reply;
	bool needs_key = json_object_is_type(to, json_type_object);
	char *clean_key = needs_key && key ? as_utf8(key) : NULL;
	struct json_object *added = nvl_put(needs_key && !clean_key ? NULL : to, clean_key, value);

	free(clean_key);
	return (struct nvl_reply *)added;
}

void nvl_reply_text(struct nvl_reply *to, const char *key, const char *text)
{
	char *clean = text ? as_utf8(text) : NULL;

	put(to, key, clean ? json_object_new_string(clean) : NULL);
	free(clean);
}

void nvl_reply_uint(struct nvl_reply *to, const char *key, uint64_t number)
{
	put(to, key, json_object_new_uint64(number));
}

void nvl_reply_bool(struct nvl_reply *to, const char *key, bool truth)
{
	put(to, key, json_object_new_boolean(truth));
}

struct nvl_reply *nvl_reply_object(struct nvl_reply *to, const char *key)
{
	return put(to, key, json_object_new_object());
}

struct nvl_reply *nvl_reply_array(struct nvl_reply *to, const char *key)
{
	return put(to, key, json_object_new_array());
}
