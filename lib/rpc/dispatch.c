/* Checking a call against its row, and running it. */
#include "rpc/method.h"

#include "jsonrpc/text.h"
#include "util/log.h"

#include <stdlib.h>

#define TARGET_NAME "nvmf_tgt"
/* The objects and arrays around a parameter's value in a saved configuration. */
#define SAVED_DEPTH 6U

bool nvl_method_is_current(const struct nvl_method *method, const struct nvl_target *target)
{
	return method->flags & (target->started ? NVL_AT_RUNTIME : NVL_AT_STARTUP);
}

bool nvl_method_is_allowed(const struct nvl_method *method, const struct nvl_rpc *rpc)
{
	for (const char *at = rpc->allowed; at && *at; at += strspn(at, ", ")) {
		size_t len = strcspn(at, ", ");

		if (len == strlen(method->name) && !memcmp(at, method->name, len))
			return true;
		at += len;
	}
	return !rpc->allowed;
}

static int check_state(struct nvl_call *call)
{
	const char *name = call->method->name;

	if (nvl_method_is_current(call->method, call->target))
		return 0;
	if (call->target->started)
		nvl_error_set(
			call->err, EPERM,
			"Method may only be called before framework is initialized: for %s, start nvmf_tgt "
			"with --wait-for-rpc and call it before framework_start_init",
			name);
	else
		nvl_error_set(call->err, EPERM,
			      "Method may only be called after framework is initialized: call "
			      "framework_start_init before %s",
			      name);
	return NVL_RPC_WRONG_STATE;
}

/* There is one target, and it has the name of SPDK's default one. */
static int take_target_name(struct nvl_call *call)
{
	struct json_object *params = call->request->params, *name;

	if (!call->method->target_flag || !json_object_object_get_ex(params, "tgt_name", &name))
		return 0;
	if (name && strcmp(json_object_get_string(name), TARGET_NAME) != 0) {
		call->decoder.fault[0] = "tgt_name";
		nvl_error_set(call->err, ENODEV,
			      "Unable to find target: tgt_name %.200s; the only one is " TARGET_NAME,
			      nvl_json_text(name));
		return NVL_RPC_INTERNAL_ERROR;
	}
	json_object_object_del(params, "tgt_name");
	return 0;
}

void nvl_call_overlay(struct nvl_call *call, void *settings)
{
	struct nvl_decoder quiet = { .lenient = true };

	nvl_params_decode(&quiet, call->method->params, call->request->params, settings);
}

/* A later key goes last, so that it also wins over another name for the same setting. Only an unknown key can
 * be too deep to load again, and it has no effect. */
static void remember_settings(struct nvl_call *call)
{
	struct json_object *kept = json_object_object_get(call->rpc->settings, call->method->name);

	if (!kept)
		kept = nvl_put_object(call->rpc->settings, call->method->name);
	if (!kept || !call->request->params)
		return;
	json_object_object_foreach(call->request->params, key, value) {
		struct json_object *copy = NULL; /* json-c's counts are not safe between threads */

		if (!value || nvl_json_depth(value) > NVL_JSON_MAX_DEPTH - SAVED_DEPTH ||
		    json_object_deep_copy(value, &copy, NULL))
			continue;
		json_object_object_del(kept, key);
		nvl_put(kept, key, copy);
	}
}

static int decode_and_run(struct nvl_call *call, void *args)
{
	const struct nvl_method *method = call->method;

	nvl_params_set_defaults(method->params, args);
	call->decoder.method = method->name;
	call->decoder.lenient = method->flags & NVL_LENIENT;
	call->decoder.err = call->err;

	int rc = nvl_params_decode(&call->decoder, method->params, call->request->params, args);

	call->is_decoded = !rc;
	if (!rc && method->run)
		rc = method->run(call, args);
	else if (!rc)
		nvl_notice("%s has no effect (%s)", method->name, method->help);
	if (!rc && method->saved_in)
		remember_settings(call);
	return rc;
}

static int code_of(struct nvl_call *call, int rc)
{
	int code = rc;

	if (rc == -EINVAL)
		code = NVL_RPC_INVALID_PARAMS;
	else if (rc < 0 && rc != -ETIMEDOUT && call->method->failure_code)
		code = call->method->failure_code;
	if (code == NVL_RPC_INVALID_PARAMS)
		nvl_error_prefix(call->err, "Invalid parameters: ");
	return code;
}

int nvl_call_run(struct nvl_call *call)
{
	struct nvl_rpc_request *request = call->request;

	call->target = call->rpc->target;
	call->err = &request->err;

	int code = check_state(call);

	if (code)
		return code;
	code = take_target_name(call);
	if (!code) {
		void *args = calloc(1, call->method->size + 1);

		code = code_of(call, args ? decode_and_run(call, args) : nvl_fail_no_memory(call->err));
		free(args);
	}
	if (code && call->is_restoring && call->method->fail_closed)
		call->method->fail_closed(call);
	if (code) {
		json_object_put(request->result);
		request->result = NULL;
	} else if (!request->result) {
		request->result = json_object_new_boolean(true);
	}
	return code;
}

static bool is_slow(NVL_UNUSED void *context, const char *name)
{
	const struct nvl_method *method = nvl_method_find(name);

	return method && !(method->flags & NVL_READ_ONLY);
}

int nvl_rpc_call(struct nvl_rpc *rpc, const struct nvl_method *method, struct nvl_rpc_request *request)
{
	struct nvl_call call = { .rpc = rpc, .method = method, .request = request };
	struct nvl_target *target = rpc->target;
	int code;

	if (method->flags & NVL_READ_ONLY) {
		pthread_mutex_lock(&target->lock);
		code = nvl_call_run(&call);
		pthread_mutex_unlock(&target->lock);
	} else {
		nvl_target_begin(target);
		code = rpc->state && !(method->flags & NVL_NOT_STATE) ? nvl_state_run_and_save(&call)
								      : nvl_call_run(&call);
		nvl_target_end(target);
	}
	if (code != NVL_RPC_NOT_YET)
		nvl_debug(NVL_DEBUG_RPC, "%s: %s", request->method, code ? request->err.message : "done");
	return code;
}

static int serve_call(void *rpc, struct nvl_rpc_request *request)
{
	const struct nvl_method *method = nvl_method_find(request->method);

	if (method && nvl_method_is_allowed(method, rpc))
		return nvl_rpc_call(rpc, method, request);
	nvl_error_set(&request->err, ENOSYS, "Method not found: '%.200s' %s", request->method,
		      method ? "is not in --rpcs-allowed" : "is not among those that rpc_get_methods lists");
	return NVL_RPC_NO_METHOD;
}

struct nvl_rpc *nvl_rpc_create(struct nvl_target *target)
{
	struct nvl_rpc *rpc = malloc(sizeof(*rpc));

	if (rpc)
		*rpc = (struct nvl_rpc){ .target = target,
					 .settings = json_object_new_object(),
					 .levels = { NVL_LOG_NOTICE, nvl_log_get_level() } };
	return rpc;
}

int nvl_rpc_listen(struct nvl_rpc *rpc, const char *path, const char *allowed, struct nvl_error *err)
{
	struct nvl_rpc_service service = { is_slow, serve_call, rpc };

	if (allowed) {
		rpc->allowed = strdup(allowed);
		if (!rpc->allowed)
			return nvl_fail_no_memory(err);
	}
	return nvl_rpc_server_open(path, &service, &rpc->server, err);
}

void nvl_rpc_destroy(struct nvl_rpc *rpc)
{
	if (rpc->server)
		nvl_rpc_server_close(rpc->server);
	nvl_retries_stop(rpc);
	if (rpc->state) { /* drives outlive it */
		nvl_target_begin(rpc->target);
		rpc->target->disks_came = NULL;
		nvl_target_end(rpc->target);
	}
	nvl_config_file_free(rpc->file);
	nvl_state_free(rpc->state);
	json_object_put(rpc->settings);
	free(rpc->allowed);
	free(rpc);
}
