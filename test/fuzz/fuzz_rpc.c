/* JSON through the real parser, decoder and methods. The input is a byte of flags, the size of the pieces in
 * which requests arrive, and text: a file if the flags say so, then a separator, and a client's requests. */
#include "json_edits.h"
#include "ptpl_file.h"
#include "strict_json.h"
#include "wire.h"

#include "config/record.h"
#include "config/retry.h"
#include "jsonrpc/client.h"
#include "rpc/method.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define TEXT_AT 2U
#define SEPARATOR '\x1e'
#define PIECES_MAX 64U

/* seeds.py has these too. */
enum flag {
	CONFIG_FILE = 1 << 0,
	STATE_FILE = 1 << 1, /* the text is its contents, unless it is a configuration file's */
	IGNORE_ERRORS = 1 << 2,
	WAIT_FOR_RPC = 1 << 3,
	FEW_ALLOWED = 1 << 4,
	SLOW_READER = 1 << 5,
	PTPL_FILE = 1 << 6, /* all of the text is one, and no target starts */
};

static char config_path[PATH_MAX], state_path[PATH_MAX];
static struct nvl_rpc_service service;
static struct nvl_target *target;

/* The server's threads and socket are left out; this file drives a client as they do. */
REPLACE(nvl_rpc_server_open);
int fake_nvl_rpc_server_open(NVL_UNUSED const char *path, const struct nvl_rpc_service *given,
			     struct nvl_rpc_server **out, NVL_UNUSED struct nvl_error *err)
{
	service = *given;
	*out = NULL;
	return 0;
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
	target->rpc = nvl_rpc_create(target);
	nvl_rpc_listen(target->rpc, "", flags & FEW_ALLOWED ? "rpc_get_methods, bdev_null_create" : NULL,
		       err);
	return !(flags & STATE_FILE && nvl_target_use_state_file(target, state_path, &found, err)) &&
	       !(flags & CONFIG_FILE && !found &&
		 nvl_target_load_config(target, config_path, flags & IGNORE_ERRORS, err)) &&
	       (flags & WAIT_FOR_RPC || !nvl_target_start(target, err));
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

/* `saved` is the configuration before the call, and is brought up to date. */
static void call(struct nvl_rpc_client *client, struct json_object **saved)
{
	struct nvl_rpc_request *request = &client->request;
	bool had_started = target->started;

	request->waited = 0;
	client->code = service.call(service.context, request);
	if (client->code == NVL_RPC_NOT_YET) {
		request->waited = UINT64_MAX;
		client->code = service.call(service.context, request);
	}

	struct json_object *after = nvl_config_section(target->config, NULL);
	bool may_change = !client->code && service.is_slow(service.context, request->method);

	/* A start that fails keeps what it had made of its file. */
	REQUIRE(may_change || had_started != target->started || json_object_equal(*saved, after),
		"%s gave %d, and changed %s into %s", request->method, client->code, nvl_json_text(*saved),
		nvl_json_text(after));
	json_object_put(*saved);
	*saved = after;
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

/* Options that were set at different times may come back in another order. */
static bool have_same_calls(struct json_object *some, struct json_object *others)
{
	size_t count = json_object_array_length(some), found = 0;

	for (size_t i = 0; i < count; i++) {
		for (size_t j = 0; found == i && j < json_object_array_length(others); j++)
			found += json_object_equal(json_object_array_get_idx(some, i),
						   json_object_array_get_idx(others, (i + j) % count));
	}
	return found == count && json_object_array_length(others) == count;
}

static bool lacks_a_key(void)
{
	nvl_list_for_each(key, &target->keyring.keys, struct nvl_key, link)
		if (key->kind == NVL_KEY_UNREAD)
			return true;
	return false;
}

/* What was saved, in the state file or as save_config would, must start a target like this one. */
static void restart(void)
{
	struct json_object *saved = nvl_config_section(target->config, NULL);
	bool has_state = target->config->state;
	unsigned flags = has_state ? STATE_FILE : CONFIG_FILE | (lacks_a_key() ? IGNORE_ERRORS : 0);
	struct nvl_error err;

	if (!has_state) {
		char *text;
		int len = asprintf(&text, "{\"subsystems\":[{\"config\":%s}]}", nvl_json_text(saved));

		REQUIRE(len > 0 && is_strict_json(text), "the saved configuration is not JSON: %s", text);
		write_file(config_path, text, (size_t)len);
		free(text);
	}
	machine_halt();
	REQUIRE(start(flags, 1, &err), "what was saved does not load: %s\n%s", err.message,
		nvl_json_text(saved));

	struct json_object *loaded = nvl_config_section(target->config, NULL);

	/* A state file also has waiting calls, and one of them may succeed now. */
	REQUIRE(has_state ? json_object_array_length(loaded) >= json_object_array_length(saved)
			  : have_same_calls(saved, loaded),
		"%s was saved, and loads as %s", nvl_json_text(saved), nvl_json_text(loaded));
	json_object_put(saved);
	json_object_put(loaded);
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
	if (start(flags, 0, &err)) {
		if (text < end)
			serve(text, (size_t)(end - text), data[1], flags);
		if (target->started)
			restart();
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
