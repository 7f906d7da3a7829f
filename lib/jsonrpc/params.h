/* Parameter tables, to and from JSON. */
#pragma once

#include "jsonrpc/build.h"
#include "util/error.h"
#include "util/param.h"

#define NVL_PARAM_DEPTH 2
/* A name that is at most this many edits from a known one is taken for a misspelling of it. */
#define NVL_TYPO_MAX 2U

struct nvl_decoder {
	const char *method;			/* for the log; NULL to log nothing */
	bool lenient;				/* unknown keys at the top are logged, not refused */
	bool quiet;				/* the call has been logged before */
	const char *fault[NVL_PARAM_DEPTH + 1]; /* the keys that lead to a bad or missing value */
	struct nvl_error *err;
	/* Optional. It hears of each fault, and the decoding goes on as if that value had been left out. */
	void (*report)(struct nvl_decoder *decoder);
	bool lacks_required; /* with `report`: a required value is missing or bad */
};

/* Sets the fields that `params`, which may be NULL, names; the others keep their values. */
int nvl_params_decode(struct nvl_decoder *decoder, const struct nvl_param *table, struct json_object *params,
		      void *owner);

const struct nvl_param *nvl_params_find(const struct nvl_param *table, const char *key);

/* Whether an unknown key, with this value, looks as if it was meant to take access away from hosts. */
bool nvl_key_restricts_access(const char *key, struct json_object *value);

/* The Levenshtein distance of two names. It ignores letter case, and all but the first 48 bytes. */
unsigned nvl_edit_distance(const char *a, const char *b);

/* Adds every stored parameter to `object`, and returns that. */
struct json_object *nvl_params_encode(struct json_object *object, const struct nvl_param *table,
				      const void *owner);

/* Adds a description of each parameter to `array`. */
void nvl_params_describe(struct json_object *array, const struct nvl_param *table);
