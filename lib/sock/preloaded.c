/* The posix and ssl sockets under a preloaded TCP stack. They ask for readiness with poll in every turn,
 * because that keeps no state in the stack, and so works on whichever thread has a socket now. Such a stack
 * cannot wake a reactor, which therefore only naps. */
#include "sock/group.h"

#include "util/log.h"
#include "util/preload.h"
#include "util/wait.h"

#define SOCKETS_PER_POLL 64
/* VPP's poll does not report that the peer has closed, so quiet sockets are looked at this often. */
#define PEEK_PERIOD (20 * MSEC)

struct preloaded_group {
	struct nvl_sock_group base;
	uint64_t peek_at;
	uint8_t wire[NVL_GROUP_WIRE];
};

struct batch {
	unsigned count;
	struct pollfd fds[SOCKETS_PER_POLL];
	struct nvl_sock *socks[SOCKETS_PER_POLL];
};

static struct preloaded_group *preloaded_of(struct nvl_sock_group *group)
{
	return nvl_container_of(group, struct preloaded_group, base);
}

static int create(NVL_UNUSED struct nvl_sock_group *group)
{
	return 0;
}

static void destroy(NVL_UNUSED struct nvl_sock_group *group)
{
}

static int add_socket(struct nvl_sock *sock)
{
	/* A socket that has moved keeps the age of its input. */
	if (!sock->drained_at)
		sock->drained_at = sock->group->reactor->now;
	return 0;
}

static void remove_socket(NVL_UNUSED struct nvl_sock *sock)
{
}

static void send_once(struct nvl_sock *sock)
{
	if (sock->tls)
		nvl_sock_write_tls(sock, preloaded_of(sock->group)->wire);
	else
		nvl_sock_write(sock);
}

static void flush(struct nvl_sock_group *group)
{
	nvl_list_drain(sock, &group->to_send, struct nvl_sock, send_link)
		send_once(sock);
}

static void peek(struct nvl_sock *sock)
{
	ssize_t got = recv(sock->fd, &(char){ 0 }, 1, MSG_PEEK);

	if (got < 0 && errno == EAGAIN)
		sock->drained_at = sock->group->reactor->now;
	else if (!got || (got < 0 && errno != EINTR))
		nvl_sock_end(sock, got ? errno : 0);
}

static void serve(struct nvl_sock *sock, short events, bool is_peek_due)
{
	/* Nothing here uses the error queue, so an error is the end. */
	if (events & ~(POLLIN | POLLOUT)) {
		nvl_sock_hung_up(sock);
		return;
	}
	if (events & POLLOUT)
		nvl_sock_unblock(sock);
	if (!(events & POLLIN))
		sock->drained_at = sock->group->reactor->now;
	else if (sock->tls)
		nvl_sock_read_tls(sock, preloaded_of(sock->group)->wire);
	else
		nvl_sock_read(sock);
	if (!sock->ended && (events & POLLIN || is_peek_due))
		peek(sock);
	/* Answer now, so that this host works while the next one is served. */
	if (events && nvl_list_linked(&sock->send_link)) {
		nvl_list_remove(&sock->send_link);
		send_once(sock);
	}
}

/* Empties the batch, and returns whether any of its sockets was ready. */
static bool serve_batch(struct batch *batch, bool is_peek_due)
{
	int ready = batch->count ? nvl_poll_now(batch->fds, batch->count) : 0;

	for (unsigned i = 0; ready >= 0 && i < batch->count; i++)
		if (!batch->socks[i]->ended)
			serve(batch->socks[i], batch->fds[i].revents, is_peek_due);
	batch->count = 0;
	return ready > 0;
}

/* Sockets leave the list only between polls. */
static bool poll_sockets(struct nvl_sock_group *base, NVL_UNUSED bool spin)
{
	struct preloaded_group *group = preloaded_of(base);
	bool is_peek_due = base->reactor->now >= group->peek_at, worked = false;
	struct batch batch;

	batch.count = 0;
	if (is_peek_due)
		group->peek_at = base->reactor->now + PEEK_PERIOD;
	nvl_list_for_each(sock, &base->sockets, struct nvl_sock, link) {
		if (sock->ended)
			continue;
		batch.socks[batch.count] = sock;
		batch.fds[batch.count++] =
			(struct pollfd){ sock->fd,
					 (short)(POLLIN | POLLRDHUP | (sock->blocked ? POLLOUT : 0)) };
		if (batch.count == SOCKETS_PER_POLL)
			worked |= serve_batch(&batch, is_peek_due);
	}
	return serve_batch(&batch, is_peek_due) || worked;
}

static unsigned watch(NVL_UNUSED struct nvl_sock_group *group, NVL_UNUSED struct pollfd *fds,
		      NVL_UNUSED unsigned room)
{
	return 0;
}

static const struct nvl_sock_impl preloaded_sockets = {
	.group_size = sizeof(struct preloaded_group),
	.when_quiet = NVL_WAITING,
	.create = create,
	.destroy = destroy,
	.add = add_socket,
	.remove = remove_socket,
	.poll = poll_sockets,
	.watch = watch,
	.flush = flush,
};

void nvl_sock_layer_follow_preload(struct nvl_sock_layer *layer)
{
	if (!nvl_preloaded_stack())
		return;
	nvl_notice("TCP goes through %s, so all sockets are posix or ssl; uring, zero-copy send, busy "
		   "polling and "
		   "kernel TLS have no effect",
		   nvl_preloaded_stack());
	if (layer->config.default_kind == NVL_SOCK_URING)
		nvl_sock_config_fall_back(&layer->config);
	for (unsigned kind = 0; kind < NVL_SOCK_KINDS; kind++) {
		struct nvl_sock_opts *opts = &layer->config.opts[kind];

		layer->impl[kind] = &preloaded_sockets;
		opts->enable_zerocopy_send_server = opts->enable_zerocopy_send_client = false;
		opts->enable_ktls = false;
		opts->busy_poll_usecs = 0;
	}
}
