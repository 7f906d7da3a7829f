/* JSON through the real parser, decoder and methods. The input is a byte of flags, the size of the pieces in
 * which requests arrive, and text: a file if the flags say so, then a separator, and a client's requests. */
#include "json_edits.h"
#include "ptpl_file.h"
#include "strict_json.h"
#include "wire.h"

#include "config/kinds.h"
#include "config/record.h"
#include "config/retry.h"
#include "config/state_file.h"
#include "jsonrpc/client.h"
#include "rpc/method.h"
#include "util/file.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define TEXT_AT 2U
#define SEPARATOR '\x1e'
#define PIECES_MAX 64U
/* No method has this name. A request with it makes the late files come, and time pass. */
#define WAIT_METHOD "wait"
#define RETRY_ROUNDS 3U

/* seeds.py has these too. */
enum flag {
	CONFIG_FILE = 1 << 0,
	STATE_FILE = 1 << 1, /* the text is its contents, unless it is a configuration file's */
	IGNORE_ERRORS = 1 << 2,
	WAIT_FOR_RPC = 1 << 3,
	FEW_ALLOWED = 1 << 4,
	SLOW_READER = 1 << 5,
	PTPL_FILE = 1 << 6, /* all of the text is one, and no target starts */
	KILLED = 1 << 7,    /* the restart gets the state file as it was before the stop */
};

static char config_path[PATH_MAX], state_path[PATH_MAX];
static struct nvl_rpc_service service;
static struct nvl_target *target;
static unsigned decode_errors;

/* The server's threads and socket are left out; this file drives a client as they do. */
REPLACE(nvl_rpc_server_open);
int fake_nvl_rpc_server_open(NVL_UNUSED const char *path, const struct nvl_rpc_service *given,
			     struct nvl_rpc_server **out, NVL_UNUSED struct nvl_error *err)
{
	service = *given;
	*out = NULL;
	return 0;
}

/* Only the decoder of a call's own parameters knows the method. */
REPLACE(nvl_params_decode);
KEEP_REAL(nvl_params_decode);
int fake_nvl_params_decode(struct nvl_decoder *decoder, const struct nvl_param *table,
			   struct json_object *params, void *owner)
{
	int rc = real_nvl_params_decode(decoder, table, params, owner);

	decode_errors += rc && decoder->method;
	return rc;
}

static void write_file(const char *path, const void *data, size_t len)
{
	FILE *file = fopen(path, "we");

	REQUIRE(file && fwrite(data, 1, len, file) == len && !fclose(file), "cannot write %s: %m", path);
}

static bool start(unsigned flags, uint32_t seed, struct nvl_error *err)
{
	bool found = false;

	target = machine_boot(seed);

	bool is_sound = flags & CONFIG_FILE && !nvl_rpc_check_file(config_path, NULL, NULL, err);

	decode_errors = 0;
	target->rpc = nvl_rpc_create(target);
	nvl_rpc_listen(target->rpc, "", flags & FEW_ALLOWED ? "rpc_get_methods, bdev_null_create" : NULL,
		       err);

	bool is_up = !(flags & STATE_FILE && nvl_target_use_state_file(target, state_path, &found, err)) &&
		     !(flags & CONFIG_FILE && !found &&
		       nvl_target_load_config(target, config_path, flags & IGNORE_ERRORS, err)) &&
		     (flags & WAIT_FOR_RPC || !nvl_target_start(target, err));

	REQUIRE(!is_sound || !decode_errors, "a file passes the check, and has a bad parameter: %s",
		is_up ? "see the log" : err->message);
	return is_up;
}

/* Stands in for the thread nvl-retry. An object may have to wait a round for a rival to give way. */
static void retry(void)
{
	for (unsigned round = 0; round < RETRY_ROUNDS && !nvl_list_empty(&target->config->pending); round++) {
		machine_wait(2 * SEC);
		pthread_mutex_lock(&target->lock);
		nvl_retry_due(target->config);
		pthread_mutex_unlock(&target->lock);
	}
}

static void check_answer(struct json_object *answer)
{
	struct json_object *error = json_object_object_get(answer, "error");

	REQUIRE(json_object_object_get_ex(answer, "id", NULL) && json_object_object_get(answer, "jsonrpc") &&
			!error != !json_object_object_get(answer, "result"),
		"this is no JSON-RPC answer: %s", nvl_json_text(answer));
	REQUIRE(!error || (json_object_get_int(json_object_object_get(error, "code")) < 0 &&
			   json_object_get_string_len(json_object_object_get(error, "message"))),
		"an error lacks its code or its message: %s", nvl_json_text(answer));
}

static void check_line(const char *line)
{
	REQUIRE(is_strict_json(line), "an answer is not JSON: %s", line);

	struct json_tokener *tokener = json_tokener_new_ex(2 * NVL_JSON_MAX_DEPTH);
	struct json_object *value = json_tokener_parse_ex(tokener, line, -1);

	if (json_object_is_type(value, json_type_array))
		for (size_t i = 0; i < json_object_array_length(value); i++)
			check_answer(json_object_array_get_idx(value, i));
	else
		check_answer(value);
	json_object_put(value);
	json_tokener_free(tokener);
}

static void check_output(struct bytes *output)
{
	for (size_t at = 0; at < output->len;) {
		char *line = (char *)output->data + at, *end = memchr(line, '\n', output->len - at);

		REQUIRE(end && !memchr(line, '\0', (size_t)(end - line)), "an answer is cut short");
		*end = '\0';
		check_line(line);
		at += (size_t)(end - line) + 1;
	}
}

/* A disk that stops waiting gains what only opening it can tell: its UUID and its block size. And an object
 * that waited for a disk by its UUID has that disk's name afterwards. */
/* NOLINTNEXTLINE(misc-no-recursion): as deep as the JSON */
static bool is_same_but_settled(struct json_object *before, struct json_object *after)
{
	if (!json_object_is_type(before, json_type_object))
		return json_object_equal(before, after);
	json_object_object_foreach(before, key, value) {
		struct nvl_uuid uuid;
		bool is_unset = !strcmp(key, "block_size") && !json_object_get_int(value);
		bool is_alias = strstr(key, "name") && json_object_is_type(value, json_type_string) &&
				nvl_uuid_parse(json_object_get_string(value), &uuid);

		if (!is_unset && !is_alias && !is_same_but_settled(value, json_object_object_get(after, key)))
			return false;
	}
	return true;
}

/* Objects may come back in another order. */
static bool have_same_calls(struct json_object *some, struct json_object *others, bool may_settle)
{
	size_t count = json_object_array_length(some), found = 0;

	for (size_t i = 0; i < count; i++) {
		for (size_t j = 0; found == i && j < json_object_array_length(others); j++) {
			struct json_object *one = json_object_array_get_idx(some, i);
			struct json_object *other = json_object_array_get_idx(others, (i + j) % count);

			found += json_object_equal(one, other) ||
				 (may_settle && is_same_but_settled(one, other));
		}
	}
	return found == count && json_object_array_length(others) == count;
}

static void require_unchanged(struct json_object *saved, bool may_settle, const char *by)
{
	struct json_object *now = nvl_config_section(target->config, NULL);

	REQUIRE(have_same_calls(saved, now, may_settle), "%s has changed %s into %s", by,
		nvl_json_text(saved), nvl_json_text(now));
	json_object_put(now);
}

/* Applies a configuration that the target matches already. */
static void apply_in_vain(struct json_object *params, bool must_succeed, const char *what)
{
	struct json_object *saved = nvl_config_section(target->config, NULL);
	struct nvl_rpc_request request = { .method = "framework_apply_config", .params = params };
	int code = nvl_rpc_call(&(struct nvl_call){
		.rpc = target->rpc, .method = nvl_method_find(request.method), .request = &request });

	REQUIRE(!code || !must_succeed, "%s fails: %s %s\n%s", what, request.err.message,
		nvl_json_text(request.details), nvl_json_text(params));
	REQUIRE(code || !json_object_array_length(json_object_object_get(request.result, "changes")),
		"%s gives %s\n%s", what, nvl_json_text(request.result), nvl_json_text(params));
	require_unchanged(saved, false, what);
	json_object_put(request.result);
	json_object_put(request.details);
	json_object_put(saved);
}

static bool is_call_of(const struct nvl_rpc_request *request, const char *name)
{
	return nvl_method_find(request->method) == nvl_method_find(name);
}

/* A start or a load that fails keeps what it had made of its file. No removal drains, since there is no I/O.
 */
static bool may_have_changed(const struct nvl_rpc_request *request, int code)
{
	if (is_call_of(request, "framework_start_init") || is_call_of(request, "framework_load_config"))
		return true;
	return !code && service.is_slow(service.context, request->method) &&
	       !(is_call_of(request, "framework_apply_config") &&
		 json_object_get_boolean(json_object_object_get(request->params, "dry_run")));
}

/* `saved` is the configuration before the call, and is brought up to date. */
static void call(struct nvl_rpc_client *client, struct json_object **saved)
{
	struct nvl_rpc_request *request = &client->request;

	request->waited = 0;
	client->code = service.call(service.context, request);
	if (client->code == NVL_RPC_NOT_YET) {
		request->waited = UINT64_MAX;
		client->code = service.call(service.context, request);
	}
	REQUIRE(client->code >= 0 || request->reason, "%s fails without a reason", request->method);
	if (!strcmp(request->method, WAIT_METHOD)) {
		late_files_exist = true;
		retry();
	} else if (!may_have_changed(request, client->code)) {
		require_unchanged(*saved, false, request->method);
	} else if (is_call_of(request, "framework_apply_config") &&
		   json_object_object_get(request->params, "config")) {
		apply_in_vain(request->params, true, "a second apply");
	}
	json_object_put(*saved);
	*saved = nvl_config_section(target->config, NULL);
	if (client->code != NVL_RPC_NOT_YET)
		nvl_client_answer(client);
}

static void serve(const uint8_t *text, size_t len, size_t piece_size, unsigned flags)
{
	struct nvl_rpc_client *client = malloc(sizeof(*client));
	struct json_object *saved = nvl_config_section(target->config, NULL);
	struct wire *wire = wire_create();

	memset(client, 0, offsetof(struct nvl_rpc_client, input));
	client->fd = wire->fd;
	for (size_t at = 0, piece = 0; client->output || !(client->input_ended || client->broken); piece++) {
		size_t size = piece_size && piece < PIECES_MAX ? NVL_MIN(piece_size, len - at) : len - at;

		bytes_append(&wire->to_target, text + at, size);
		at += size;
		wire->hung_up = at == len;
		wire->room = flags & SLOW_READER && piece < PIECES_MAX ? piece : WIRE_UNLIMITED;
		nvl_client_read(client);
		nvl_client_write(client);
		while (nvl_client_next_request(client))
			call(client, &saved);
	}
	check_output(&wire->from_target);
	nvl_client_free(client);
	json_object_put(saved);
}

/* The result is the `params` of an apply. */
static struct json_object *wrap_in_file(struct json_object *calls)
{
	struct json_object *params = json_object_new_object();
	struct json_object *sections = nvl_put_array(nvl_put_object(params, "config"), "subsystems");

	nvl_put(nvl_put_object(sections, NULL), "config", json_object_get(calls));
	nvl_put_bool(params, "prune", true);
	return params;
}

/* An orderly stop rewrites the state file, and a kill leaves its log of changes. */
static void stop(bool is_kill)
{
	struct nvl_error err;
	char *text = NULL;
	size_t len;

	REQUIRE(!is_kill || !nvl_file_read_all(state_path, NVL_CONFIG_FILE_MAX, &text, &len, &err),
		"there is no state file: %s", err.message);
	machine_halt();
	if (text)
		write_file(state_path, text, len);
	free(text);
}

/* A late disk might have brought it. A file that names it gets an error once that disk is there, so only a
 * state file keeps what waits for it. */
static bool awaits_volume(void)
{
	nvl_list_for_each(object, &target->config->pending, struct nvl_object, in_pending)
		if (object->kind == &nvl_volume_kind)
			return true;
	return false;
}

/* What was saved, in the state file or as save_config would, must start a target like this one. An object
 * that waits may be one that a check refuses, and a state file that was edited may exceed a limit. */
static void restart(unsigned first_flags)
{
	retry();

	struct json_object *saved = nvl_config_section(target->config, NULL), *params = wrap_in_file(saved);
	const char *text = nvl_json_text(json_object_object_get(params, "config"));
	bool has_state = target->config->state, is_whole = nvl_list_empty(&target->config->pending);
	bool keeps_all = has_state || !awaits_volume();
	struct nvl_error err;

	REQUIRE(is_strict_json(text), "the saved configuration is not JSON: %s", text);
	write_file(config_path, text, strlen(text));
	apply_in_vain(params, is_whole && !target->rpc->has_restored, "applying what was saved");
	stop(has_state && first_flags & KILLED);
	REQUIRE(start(has_state ? STATE_FILE : CONFIG_FILE | (is_whole ? 0 : IGNORE_ERRORS), 1, &err),
		"what was saved does not load: %s\n%s", err.message, nvl_json_text(saved));
	if (keeps_all)
		require_unchanged(saved, !is_whole, "a restart");
	retry();
	REQUIRE(!is_whole || nvl_list_empty(&target->config->pending), "something waits after a restart: %s",
		nvl_json_text(saved));
	json_object_put(saved);
	json_object_put(params);
}

/* After a start that has failed, the state file does not hold what runs: it must be left as it was. */
static void finish(unsigned flags)
{
	if (target->config->state && target->rpc->start_failed)
		REQUIRE(target->config->state->is_paused, "half of a start may become the state");
	else if (target->started && !target->config->makes_store) /* no disk here would keep its volumes */
		restart(flags);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (size < TEXT_AT)
		return 0;

	const uint8_t *text = data + TEXT_AT, *end = data + size;
	unsigned flags = data[0];
	struct nvl_error err = { 0 };

	snprintf(config_path, sizeof(config_path), "%s/config.json", scratch_directory());
	snprintf(state_path, sizeof(state_path), "%s/state.json", scratch_directory());
	if (flags & PTPL_FILE) {
		write_file(config_path, text, (size_t)(end - text));
		ptpl_file_try(config_path);
		unlink(config_path);
		return 0;
	}
	if (flags & (CONFIG_FILE | STATE_FILE)) {
		const uint8_t *file_end = memchr(text, SEPARATOR, (size_t)(end - text)) ?: end;

		write_file(flags & CONFIG_FILE ? config_path : state_path, text, (size_t)(file_end - text));
		text = file_end + (file_end < end);
	}
	late_files_exist = false;
	if (start(flags, 0, &err)) {
		if (text < end)
			serve(text, (size_t)(end - text), data[1], flags);
		finish(flags);
	} else {
		REQUIRE(strstr(err.message, scratch_directory()), "an error does not name its file: %s",
			err.message);
	}
	machine_halt();
	wires_destroy();
	unlink(config_path);
	unlink(state_path);
	return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed)
{
	if (size <= TEXT_AT || size > room || !pick(&seed, 4))
		return LLVMFuzzerMutate(data, size, room);
	if (!pick(&seed, 16))
		data[pick(&seed, TEXT_AT)] ^= (uint8_t)(1U << pick(&seed, 8));
	return TEXT_AT + json_mutate(data + TEXT_AT, size - TEXT_AT, room - TEXT_AT, &seed);
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *one, size_t one_size, const uint8_t *other, size_t other_size,
				 uint8_t *out, size_t room, unsigned seed)
{
	if (one_size <= TEXT_AT || one_size > room)
		return 0;
	memcpy(out, one, one_size);
	return TEXT_AT +
	       json_graft(out + TEXT_AT, one_size - TEXT_AT, room - TEXT_AT, other, other_size, &seed);
}
