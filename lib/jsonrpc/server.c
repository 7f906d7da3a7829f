#include "jsonrpc/client.h"

#include "env/env.h"
#include "jsonrpc/socket.h"
#include "reactor/workers.h"
#include "util/clock.h"
#include "util/wait.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#define ASK_AGAIN_MS 10
#define RETURN_TIME (3 * SEC)

struct nvl_rpc_server {
	struct nvl_rpc_service service;
	struct nvl_rpc_socket socket;
	int wake_fd;
	unsigned client_count;
	bool has_thread, stopping;
	pthread_t thread;
	struct nvl_rpc_client *clients[NVL_RPC_CLIENTS_MAX];
	struct nvl_workers slow;
	pthread_mutex_t turn;		 /* the server's thread has it, except while it waits */
	struct nvl_rpc_client *upgrader; /* who has asked the previous program for the upgrade */
};

static void call_slow_method(struct nvl_list *job)
{
	struct nvl_rpc_client *client = nvl_container_of(job, struct nvl_rpc_client, link);
	struct nvl_rpc_server *server = client->server;

	client->code = server->service.call(server->service.context, &client->request);
	nvl_store(client->state, NVL_CLIENT_SLOW_DONE);
	eventfd_write(server->wake_fd, 1);
}

static void call_quick_method(struct nvl_rpc_server *server, struct nvl_rpc_client *client)
{
	client->request.waited = nvl_clock_now() - client->asked_at;
	client->code = server->service.call(server->service.context, &client->request);
	client->state = client->code == NVL_RPC_NOT_YET ? NVL_CLIENT_WAITING : NVL_CLIENT_READY;
	if (client->state == NVL_CLIENT_READY)
		nvl_client_answer(client);
}

static void collect_slow_answer(struct nvl_rpc_client *client)
{
	if (nvl_load(client->state) == NVL_CLIENT_SLOW_DONE) {
		client->state = NVL_CLIENT_READY;
		nvl_client_answer(client);
	}
}

/* False when the client is finished. */
static bool serve(struct nvl_rpc_server *server, struct nvl_rpc_client *client, int events)
{
	if (events & ~POLLOUT)
		nvl_client_read(client);
	nvl_client_write(client);
	collect_slow_answer(client);
	if (nvl_load(client->state) == NVL_CLIENT_WAITING) {
		if (events & POLLHUP)
			return false;
		call_quick_method(server, client);
	}
	while (nvl_load(client->state) == NVL_CLIENT_READY && nvl_client_next_request(client)) {
		client->asked_at = nvl_clock_now();
		if (!server->service.is_slow(server->service.context, client->request.method)) {
			call_quick_method(server, client);
			continue;
		}
		client->state = NVL_CLIENT_SLOW;
		client->request.has_begun = false;
		if (nvl_workers_submit(&server->slow, &client->link))
			continue;
		client->code = nvl_fail(&client->request.err, EAGAIN,
					"cannot start a thread for the call; repeat it");
		client->request.reason = "no_room";
		client->state = NVL_CLIENT_READY;
		nvl_client_answer(client);
	}
	return nvl_load(client->state) != NVL_CLIENT_READY || client->output ||
	       !(client->input_ended || client->broken);
}

/* Takes `fd` over. Returns NULL if that is -1, or without memory. */
static struct nvl_rpc_client *add_client(struct nvl_rpc_server *server, int fd)
{
	struct nvl_rpc_client *client = fd >= 0 ? malloc(sizeof(*client)) : NULL;

	if (!client) {
		if (fd >= 0)
			close(fd);
		return NULL;
	}
	memset(client, 0, offsetof(struct nvl_rpc_client, input));
	client->fd = fd;
	client->server = server;
	server->clients[server->client_count++] = client;
	return client;
}

static void accept_client(struct nvl_rpc_server *server)
{
	if (!add_client(server, accept4(server->socket.fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)))
		nvl_clock_sleep(ASK_AGAIN_MS * MSEC);
}

static struct pollfd interest_of(const struct nvl_rpc_client *client)
{
	enum nvl_client_state state = nvl_load(client->state);

	if (state >= NVL_CLIENT_SLOW)
		return (struct pollfd){ .fd = -1 };
	if (state == NVL_CLIENT_WAITING)
		return (struct pollfd){ .fd = client->fd };
	return (struct pollfd){ .fd = client->fd, .events = client->output ? POLLOUT : POLLIN };
}

static void *serve_clients(void *arg)
{
	struct nvl_rpc_server *server = arg;

	pthread_mutex_lock(&server->turn);
	while (!nvl_load(server->stopping)) {
		struct pollfd fds[NVL_RPC_CLIENTS_MAX + 2];
		unsigned count = server->client_count;
		int timeout = -1;

		for (unsigned i = 0; i < count; i++) {
			fds[i] = interest_of(server->clients[i]);
			if (nvl_load(server->clients[i]->state) == NVL_CLIENT_WAITING)
				timeout = ASK_AGAIN_MS;
		}
		fds[count] = (struct pollfd){ .fd = server->wake_fd, .events = POLLIN };
		fds[count + 1] = (struct pollfd){ .fd = count < NVL_RPC_CLIENTS_MAX ? server->socket.fd : -1,
						  .events = POLLIN };
		pthread_mutex_unlock(&server->turn);
		nvl_wait(fds, count + 2, nvl_timeout_of_ms(timeout));
		pthread_mutex_lock(&server->turn);
		if (fds[count].revents)
			eventfd_read(server->wake_fd, &(eventfd_t){ 0 });
		for (unsigned i = count; i--;) {
			if (serve(server, server->clients[i], fds[i].revents))
				continue;
			nvl_client_free(server->clients[i]);
			server->clients[i] = server->clients[--server->client_count];
		}
		if (fds[count + 1].revents)
			accept_client(server);
	}
	pthread_mutex_unlock(&server->turn);
	return NULL;
}

/* Without a `path`, it takes the socket from `saved`. */
static int open_server(const char *path, struct nvl_reader saved, const struct nvl_rpc_service *service,
		       struct nvl_rpc_server **out, struct nvl_error *err)
{
	struct nvl_rpc_server *server = malloc(sizeof(*server));

	if (!server)
		return nvl_fail_no_memory(err);
	*server = (struct nvl_rpc_server){ .service = *service,
					   .turn = PTHREAD_MUTEX_INITIALIZER,
					   .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) };
	nvl_workers_init(&server->slow, "nvl-control", NVL_RPC_CLIENTS_MAX, call_slow_method);

	int rc = server->wake_fd < 0 ? nvl_fail(err, errno, "cannot create an eventfd: %m")
		 : path		     ? nvl_rpc_socket_open(&server->socket, path, err)
				     : nvl_rpc_socket_inherit(&server->socket, saved, err);

	if (rc) {
		if (server->wake_fd >= 0)
			close(server->wake_fd);
		free(server);
		return rc;
	}
	*out = server;
	return 0;
}

int nvl_rpc_server_open(const char *path, const struct nvl_rpc_service *service, struct nvl_rpc_server **out,
			struct nvl_error *err)
{
	return open_server(path, (struct nvl_reader){ 0 }, service, out, err);
}

int nvl_rpc_server_start(struct nvl_rpc_server *server, struct nvl_error *err)
{
	/* One thread for changes stays, so that they can be made when the limit on threads has been reached.
	 */
	int rc = nvl_workers_keep_one(&server->slow);

	if (!rc)
		rc = nvl_env_start_thread(&server->thread, "nvl-rpc", serve_clients, server);
	server->has_thread = !rc;
	return rc ? nvl_fail(err, -rc, "cannot start the RPC server: %m") : 0;
}

void nvl_rpc_server_close(struct nvl_rpc_server *server)
{
	nvl_store(server->stopping, true);
	eventfd_write(server->wake_fd, 1);
	if (server->has_thread)
		pthread_join(server->thread, NULL);
	nvl_workers_stop(&server->slow);
	for (unsigned i = 0; i < server->client_count; i++) {
		collect_slow_answer(server->clients[i]);
		nvl_client_free(server->clients[i]);
	}
	nvl_rpc_socket_close(&server->socket);
	close(server->wake_fd);
	free(server);
}

void nvl_rpc_server_hold(struct nvl_rpc_server *server, bool hold)
{
	if (hold)
		pthread_mutex_lock(&server->turn);
	else
		pthread_mutex_unlock(&server->turn);
}

void nvl_rpc_server_save(struct nvl_rpc_server *server, const struct nvl_rpc_request *upgrade,
			 struct nvl_writer *writer)
{
	nvl_rpc_socket_save(&server->socket, writer);
	nvl_save_list(writer, "clients");
	for (unsigned i = 0; i < server->client_count; i++) {
		struct nvl_rpc_client *client = server->clients[i];
		bool is_upgrader = &client->request == upgrade;

		if (!is_upgrader && client->request.has_begun &&
		    !nvl_wait_until(nvl_load(client->state) != NVL_CLIENT_SLOW, RETURN_TIME))
			nvl_save_fail(writer, EBUSY, "another client's call has not returned");
		collect_slow_answer(client);
		nvl_save_object(writer, NULL);
		nvl_save_bool(writer, "asked_for_upgrade", is_upgrader);
		nvl_client_save(client, writer);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
	eventfd_write(server->wake_fd, 1); /* in case the upgrade is called off, with new answers to send */
}

int nvl_rpc_server_inherit(struct nvl_reader saved, const struct nvl_rpc_service *service,
			   struct nvl_rpc_server **out, struct nvl_error *err)
{
	int rc = open_server(NULL, saved, service, out, err);

	if (rc)
		return rc;

	struct nvl_rpc_server *server = *out;

	nvl_for_each_saved(item, saved, "clients") {
		struct nvl_rpc_client *client = server->client_count < NVL_RPC_CLIENTS_MAX
							? add_client(server, nvl_saved_fd(item, "socket"))
							: NULL;

		if (client)
			nvl_client_restore(client, item);
		if (client && nvl_saved_bool(item, "asked_for_upgrade"))
			server->upgrader = client;
	}
	eventfd_write(server->wake_fd, 1); /* no event announces the input that clients have brought along */
	return 0;
}

void nvl_rpc_server_answer_upgrade(struct nvl_rpc_server *server, int code,
				   const struct nvl_rpc_request *outcome)
{
	struct nvl_rpc_client *client = server->upgrader;

	server->upgrader = NULL;
	if (!client || !nvl_client_next_request(client)) {
		json_object_put(outcome->result);
		return;
	}
	client->code = code;
	client->request.result = outcome->result;
	client->request.err = outcome->err;
	client->request.reason = outcome->reason;
	nvl_client_answer(client);
}
