/* A program's call of an RPC method. */
#pragma once

#include "api/api.h"
#include "rpc/method.h"

#include <nvlane/setup.h>

/* A typed argument. It is left out if it has neither a text nor a number. A list ends with a nameless one. */
struct nvl_api_field {
	const char *name;
	const char *other_name; /* for a method that has no `name` */
	const char *text;
	uint64_t number;  /* 1 for true */
	const char *dflt; /* if no option gives it either */
};

struct nvl_api_call {
	/* One of these three says what to run. */
	const char *method, *kind_to_create, *disk_to_delete;

	/* The parameters come either from `json` or from the fields after it. Each may be NULL. */
	const char *json;
	const struct nvl_api_field *fields;
	const char *const *options;
	const char *also_known_to; /* options that only this other method has are dropped */

	/* Where the result goes, if anywhere. */
	char **result_json;
	uint32_t *result_number;
};

/* Every call of nvlane/setup.h comes through here, and nothing before it takes a lock or waits. */
int nvl_api_call(struct nvl_target *target, const struct nvl_api_call *call, struct nvl_error *err);

/* The call's arguments, as a client would send them. `*params` may be NULL, and is the caller's even after a
 * failure. */
int nvl_api_make_params(const struct nvl_api_call *call, const struct nvl_method *method,
			struct json_object **params, struct nvl_error *err);
