/* JSON text as people write it. json-c does the parsing; this adds comments, limits, duplicate keys and
 * lines. */
#pragma once

#include "util/error.h"

#include <json.h>

#define NVL_JSON_MAX_DEPTH 32U
#define NVL_JSON_NOWHERE SIZE_MAX

/* Finds the end of one value in a stream. Zero it before each value. */
struct nvl_json_framer {
	size_t at;
	unsigned depth;
};

/* The length of the first value, or 0 if more is needed. Text that is broken ends at its fault. */
size_t nvl_json_frame(struct nvl_json_framer *framer, const char *text, size_t len);

/* The text must be one object or array. On failure `*fault_at` is an offset into it. Text whose only fault is
 * a duplicate key or an escaped NUL gives both a value and a fault; with none, `*fault_at` is
 * NVL_JSON_NOWHERE. */
struct json_object *nvl_json_parse(const char *text, size_t len, size_t *fault_at, struct nvl_error *err);

/* For text that has parsed. Given the offset of an object or an array, these return the offset of one of its
 * values, or NVL_JSON_NOWHERE. */
size_t nvl_json_member_at(const char *text, size_t len, size_t object, const char *key);
size_t nvl_json_element_at(const char *text, size_t len, size_t array, size_t index);

unsigned nvl_json_line_of(const char *text, size_t offset);
