#include "jsonrpc/client.h"

#include "jsonrpc/params.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

void nvl_client_read(struct nvl_rpc_client *client)
{
	size_t room = sizeof(client->input) - client->input_len;
	ssize_t got = room ? recv(client->fd, client->input + client->input_len, room, 0) : 0;

	if (got > 0)
		client->input_len += (size_t)got;
	else if (room && (!got || (errno != EAGAIN && errno != EINTR)))
		client->input_ended = true;
}

void nvl_client_write(struct nvl_rpc_client *client)
{
	if (!client->output)
		return;

	ssize_t sent = send(client->fd, client->output + client->output_sent,
			    client->output_len - client->output_sent, MSG_NOSIGNAL);

	if (sent < 0 && (errno == EAGAIN || errno == EINTR))
		return;
	client->output_sent = sent < 0 ? client->output_len : client->output_sent + (size_t)sent;
	if (client->output_sent == client->output_len) {
		free(client->output);
		client->output = NULL;
	}
}

/* Takes the value. */
static void send_value(struct nvl_rpc_client *client, struct json_object *value)
{
	int len = asprintf(&client->output, "%s\n", nvl_json_text(value));

	json_object_put(value);
	if (len < 0) {
		client->output = NULL;
		client->broken = true;
		return;
	}
	client->output_len = (size_t)len;
	client->output_sent = 0;
	nvl_client_write(client);
}

static void put_error_data(struct json_object *data, struct nvl_rpc_request *request, int code)
{
	const char *reason = code == NVL_RPC_INVALID_PARAMS ? "invalid_parameter" : "invalid_request";

	nvl_put_text(data, "reason", request->reason ?: reason);
	if (!request->details)
		return;
	json_object_object_foreach(request->details, key, value)
		nvl_put(data, key, json_object_get(value));
}

static void reply(struct nvl_rpc_client *client, int code)
{
	struct json_object *answer = json_object_new_object();

	nvl_put_text(answer, "jsonrpc", "2.0");
	nvl_put(answer, "id", json_object_get(client->id));
	if (code) {
		struct json_object *error = nvl_put_object(answer, "error");

		nvl_put_int(error, "code", code);
		nvl_put_text(error, "message", client->request.err.message);
		put_error_data(nvl_put_object(error, "data"), &client->request, code);
	} else {
		nvl_put(answer, "result", json_object_get(client->request.result));
	}
	if (client->replies)
		nvl_put(client->replies, NULL, answer);
	else
		send_value(client, answer);
}

void nvl_client_answer(struct nvl_rpc_client *client)
{
	if (client->id)
		reply(client, client->code);
	json_object_put(client->request.result);
	json_object_put(client->request.details);
	client->request.result = client->request.details = NULL;
	client->request.reason = NULL;
}

static bool take_message(struct nvl_rpc_client *client)
{
	size_t len = nvl_json_frame(&client->framer, client->input, client->input_len), fault_at = 0;
	struct nvl_error *err = &client->request.err;

	if (!len && client->input_ended && client->framer.depth)
		len = client->input_len;
	if (!len && client->input_len < sizeof(client->input))
		return false;
	if (len)
		client->message = nvl_json_parse(client->input, len, &fault_at, err);
	else
		nvl_error_set(err, E2BIG, "the request is too long: it may have %u KiB",
			      NVL_RPC_REQUEST_MAX / KIB);
	if (!client->message) { /* nothing tells where the next request would start */
		nvl_error_prefix(err, "Parse error: ");
		client->id = NULL;
		reply(client, NVL_RPC_PARSE_ERROR);
		client->broken = true;
		return false;
	}
	client->ambiguous = fault_at != NVL_JSON_NOWHERE;
	if (client->ambiguous)
		nvl_error_prefix(err, "Invalid parameters: ");
	client->input_len -= len;
	memmove(client->input, client->input + len, client->input_len);
	client->framer = (struct nvl_json_framer){ 0 };
	client->next_in_batch = 0;
	if (json_object_is_type(client->message, json_type_array) &&
	    json_object_array_length(client->message))
		client->replies = json_object_new_array();
	return true;
}

static void finish_message(struct nvl_rpc_client *client)
{
	if (client->replies && json_object_array_length(client->replies))
		send_value(client, client->replies);
	else
		json_object_put(client->replies);
	json_object_put(client->message);
	client->message = client->replies = NULL;
}

static const char *read_envelope(struct nvl_rpc_client *client, struct json_object *envelope)
{
	struct json_object *id = json_object_object_get(envelope, "id");
	struct json_object *version = json_object_object_get(envelope, "jsonrpc");
	struct json_object *method = json_object_object_get(envelope, "method");

	client->id = NULL;
	if (!json_object_is_type(envelope, json_type_object))
		return "it must be an object";
	if (json_object_is_type(id, json_type_object) || json_object_is_type(id, json_type_array) ||
	    json_object_is_type(id, json_type_boolean))
		return "id must be a string, a number or null";
	client->id = id;
	if (version && (!json_object_is_type(version, json_type_string) ||
			strcmp(json_object_get_string(version), "2.0") != 0))
		return "jsonrpc must be \"2.0\"";
	if (!json_object_is_type(method, json_type_string))
		return "method must be a string";
	client->request.method = json_object_get_string(method);
	client->request.params = json_object_object_get(envelope, "params");
	if (client->request.params && !json_object_is_type(client->request.params, json_type_object) &&
	    !json_object_is_type(client->request.params, json_type_array))
		return "params must be an object";
	json_object_object_foreach(envelope, key, value)
		if (value != client->request.params && nvl_key_restricts_access(key, value))
			return "a key that restricts access stands beside params, and not inside it";
	return NULL;
}

bool nvl_client_next_request(struct nvl_rpc_client *client)
{
	while (!client->output && !client->broken && (client->message || take_message(client))) {
		size_t index = client->next_in_batch++;

		if (index == (client->replies ? json_object_array_length(client->message) : 1)) {
			finish_message(client);
			continue;
		}

		const char *fault = read_envelope(
			client, client->replies ? json_object_array_get_idx(client->message, index)
						: client->message);

		if (client->ambiguous) {
			reply(client, NVL_RPC_INVALID_PARAMS);
		} else if (fault) {
			nvl_error_set(&client->request.err, EINVAL, "Invalid request: %s", fault);
			reply(client, NVL_RPC_INVALID_REQUEST);
		} else {
			return true;
		}
	}
	return false;
}

void nvl_client_free(struct nvl_rpc_client *client)
{
	close(client->fd);
	json_object_put(client->request.result);
	json_object_put(client->replies);
	json_object_put(client->message);
	free(client->output);
	free(client);
}

static void save_json(struct nvl_writer *writer, const char *name, struct json_object *value)
{
	const char *text = value ? nvl_json_text(value) : NULL;

	if (text)
		nvl_save_text(writer, name, text);
	else if (value)
		nvl_save_fail(writer, ENOMEM, "out of memory");
}

void nvl_client_save(const struct nvl_rpc_client *client, struct nvl_writer *writer)
{
	nvl_save_fd(writer, "socket", client->fd);
	nvl_save_bytes(writer, "input", client->input, client->input_len);
	nvl_save_bool(writer, "input_ended", client->input_ended);
	nvl_save_bool(writer, "is_broken", client->broken);
	if (client->output)
		nvl_save_bytes(writer, "output", client->output + client->output_sent,
			       client->output_len - client->output_sent);
	save_json(writer, "message", client->message);
	save_json(writer, "replies", client->replies);
	nvl_save_uint(writer, "answered",
		      client->next_in_batch - (nvl_load(client->state) != NVL_CLIENT_READY));
}

/* A batch's replies are nested more deeply than a request may be. */
static struct json_object *restore_json(struct nvl_rpc_client *client, struct nvl_reader saved,
					const char *name)
{
	const char *text = nvl_saved_text(saved, name, INT32_MAX);
	struct json_tokener *tokener = *text ? json_tokener_new_ex(4 * NVL_JSON_MAX_DEPTH) : NULL;
	struct json_object *value = tokener ? json_tokener_parse_ex(tokener, text, -1) : NULL;

	if (tokener)
		json_tokener_free(tokener);
	client->broken |= *text && !value;
	return value;
}

void nvl_client_restore(struct nvl_rpc_client *client, struct nvl_reader saved)
{
	const void *input = nvl_saved_bytes(saved, "input", sizeof(client->input), &client->input_len);
	const void *output = nvl_saved_bytes(saved, "output", SIZE_MAX, &client->output_len);

	memcpy(client->input, input, client->input_len);
	client->input_ended = nvl_saved_bool(saved, "input_ended");
	client->broken = nvl_saved_bool(saved, "is_broken");
	client->output = client->output_len ? malloc(client->output_len) : NULL;
	if (client->output)
		memcpy(client->output, output, client->output_len);
	client->broken |= client->output_len && !client->output;
	client->message = restore_json(client, saved, "message");
	client->replies = restore_json(client, saved, "replies");

	bool is_batch = json_object_is_type(client->message, json_type_array) &&
			json_object_is_type(client->replies, json_type_array);

	client->broken |= client->replies && !is_batch;
	if (client->message)
		client->next_in_batch = nvl_saved_uint(
			saved, "answered", is_batch ? json_object_array_length(client->message) : 1);
}
