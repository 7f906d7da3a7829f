/* A JSON-RPC 2.0 server. One thread serves the clients and answers quick methods; each slow call gets a
 * thread of its own. Each client's requests are answered in order. */
#pragma once

#include "handover/record.h"
#include "jsonrpc/build.h"
#include "util/error.h"

#define NVL_RPC_CLIENTS_MAX 64U
#define NVL_RPC_REQUEST_MAX (256 * KIB)

enum nvl_rpc_code {
	NVL_RPC_NOT_YET = 1, /* ask again shortly; only a quick method may say so */
	NVL_RPC_WRONG_STATE = -1,
	NVL_RPC_PARSE_ERROR = -32700,
	NVL_RPC_INVALID_REQUEST = -32600,
	NVL_RPC_NO_METHOD = -32601,
	NVL_RPC_INVALID_PARAMS = -32602,
	NVL_RPC_INTERNAL_ERROR = -32603,
};

struct nvl_rpc_request {
	const char *method;
	struct json_object *params;
	uint64_t waited;
	bool has_begun; /* a slow method sets this before it has any effect; see nvl_rpc_server_save */

	struct json_object *result;
	struct nvl_error err;
	const char *reason;	     /* a word for scripts; optional */
	struct json_object *details; /* further members of the error's data; optional */
};

struct nvl_rpc_service {
	bool (*is_slow)(void *context, const char *method);
	/* Returns 0 with `result` set, or the error's code with `err` set. */
	int (*call)(void *context, struct nvl_rpc_request *request);
	void *context;
};

struct nvl_rpc_server;

/* Takes the socket. Clients can connect, but get no answer before nvl_rpc_server_start. */
int nvl_rpc_server_open(const char *path, const struct nvl_rpc_service *service, struct nvl_rpc_server **out,
			struct nvl_error *err);
int nvl_rpc_server_start(struct nvl_rpc_server *server, struct nvl_error *err);

/* Waits for the methods that are running. */
void nvl_rpc_server_close(struct nvl_rpc_server *server);

/* For an upgrade. While the server is held, it reads, answers and starts nothing. The caller must not have a
 * lock that a quick method needs. */
void nvl_rpc_server_hold(struct nvl_rpc_server *server, bool hold);
/* The server is held. Slow requests that have begun must be about to return, except for `upgrade`. The others
 * must not begin, since the next program runs them. */
void nvl_rpc_server_save(struct nvl_rpc_server *server, const struct nvl_rpc_request *upgrade,
			 struct nvl_writer *writer);
/* In place of nvl_rpc_server_open. */
int nvl_rpc_server_inherit(struct nvl_reader saved, const struct nvl_rpc_service *service,
			   struct nvl_rpc_server **out, struct nvl_error *err);
/* Before the start, answers the request that was `upgrade`, if a client made it. It takes the `result` of
 * `outcome`, or with a `code` its `err` and `reason`. */
void nvl_rpc_server_answer_upgrade(struct nvl_rpc_server *server, int code,
				   const struct nvl_rpc_request *outcome);
