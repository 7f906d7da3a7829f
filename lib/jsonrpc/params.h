/* Parameter tables, to and from JSON. */
#pragma once

#include "jsonrpc/build.h"
#include "util/error.h"
#include "util/param.h"

#define NVL_PARAM_DEPTH 2

struct nvl_decoder {
	const char *method;			/* for the log; NULL to log nothing */
	bool lenient;				/* unknown keys at the top are logged, not refused */
	const char *fault[NVL_PARAM_DEPTH + 1]; /* the keys that lead to a bad value */
	struct nvl_error *err;
};

/* Sets the fields that `params`, which may be NULL, names; the others keep their values. */
int nvl_params_decode(struct nvl_decoder *decoder, const struct nvl_param *table, struct json_object *params,
		      void *owner);

/* Adds every stored parameter to `object`, and returns that. */
struct json_object *nvl_params_encode(struct json_object *object, const struct nvl_param *table,
				      const void *owner);

/* Adds a description of each parameter to `array`. */
void nvl_params_describe(struct json_object *array, const struct nvl_param *table);
