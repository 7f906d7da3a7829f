/* Short ways to build JSON values. */
#pragma once

#include "util/uuid.h"

#include <json.h>

/* Adds `value` to an object under `key`, or to an array if `key` is NULL. Returns `value`. */
static inline struct json_object *nvl_put(struct json_object *to, const char *key, struct json_object *value)
{
	if (to && (key ? json_object_object_add(to, key, value) : json_object_array_add(to, value)) == 0)
		return value;
	json_object_put(value);
	return NULL;
}

static inline struct json_object *nvl_put_object(struct json_object *to, const char *key)
{
	return nvl_put(to, key, json_object_new_object());
}

static inline struct json_object *nvl_put_array(struct json_object *to, const char *key)
{
	return nvl_put(to, key, json_object_new_array());
}

static inline void nvl_put_text(struct json_object *to, const char *key, const char *text)
{
	nvl_put(to, key, json_object_new_string(text));
}

static inline void nvl_put_uint(struct json_object *to, const char *key, uint64_t number)
{
	nvl_put(to, key, json_object_new_uint64(number));
}

static inline void nvl_put_int(struct json_object *to, const char *key, int64_t number)
{
	nvl_put(to, key, json_object_new_int64(number));
}

static inline void nvl_put_bool(struct json_object *to, const char *key, bool truth)
{
	nvl_put(to, key, json_object_new_boolean(truth));
}

static inline void nvl_put_uuid(struct json_object *to, const char *key, const struct nvl_uuid *uuid)
{
	char text[NVL_UUID_TEXT_SIZE];

	nvl_put_text(to, key, nvl_uuid_format(uuid, text));
}

static inline const char *nvl_json_text(struct json_object *value)
{
	return json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
}
