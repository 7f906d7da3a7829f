/* One client's stream of requests and replies. Private to lib/jsonrpc. */
#pragma once

#include "jsonrpc/server.h"
#include "jsonrpc/text.h"
#include "util/list.h"

enum nvl_client_state {
	NVL_CLIENT_READY,
	NVL_CLIENT_WAITING, /* its method said "not yet" */
	NVL_CLIENT_SLOW,    /* a worker thread is running its request */
	NVL_CLIENT_SLOW_DONE,
};

struct nvl_rpc_client {
	struct nvl_rpc_server *server;
	int fd;
	enum nvl_client_state state;
	bool input_ended, broken;
	struct nvl_list link; /* in the queue of slow requests */

	struct json_object *message; /* a request, or a batch */
	struct json_object *replies; /* of a batch */
	size_t next_in_batch;
	bool ambiguous; /* it has a duplicate key or a NUL, which `request.err` names */
	struct json_object *id;
	struct nvl_rpc_request request;
	int code;
	uint64_t asked_at;

	char *output;
	size_t output_len, output_sent;
	struct nvl_json_framer framer;
	size_t input_len;
	char input[NVL_RPC_REQUEST_MAX];
};

void nvl_client_read(struct nvl_rpc_client *client);
void nvl_client_write(struct nvl_rpc_client *client);

/* Fills in `request` from the input. Malformed requests are answered here. False if there is none, or if an
 * earlier reply has not gone out yet. */
bool nvl_client_next_request(struct nvl_rpc_client *client);

/* Answers `request` with `code`. */
void nvl_client_answer(struct nvl_rpc_client *client);
void nvl_client_free(struct nvl_rpc_client *client);

/* A request that has not been answered is saved as one that has not been taken from the message yet. */
void nvl_client_save(const struct nvl_rpc_client *client, struct nvl_writer *writer);
/* For a new client that has its `fd`. */
void nvl_client_restore(struct nvl_rpc_client *client, struct nvl_reader saved);
