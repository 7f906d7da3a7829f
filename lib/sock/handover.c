#include "sock/handover.h"

#include "sock/group.h"

/* Putting a setting back waits while its NIC is being reconfigured. */
#define NIC_SETTINGS_PATIENCE (500 * MSEC)
#define NUMA_NODE_MAX 4095

void nvl_sock_set_paused(struct nvl_sock *sock, bool is_paused)
{
	nvl_assert_on_reactor(sock->group->reactor);
	sock->is_paused = is_paused;
	sock->send_queue.moved_at = sock->group->reactor->now;
	sock->group->impl->follow_pause(sock);
}

struct pause {
	struct nvl_sock_layer *layer;
	bool is_paused;
};

static void pause_polling(struct nvl_reactor *reactor, void *arg)
{
	const struct pause *pause = arg;

	for (unsigned kind = 0; kind < NVL_SOCK_KINDS; kind++) {
		struct nvl_sock_group *group = pause->layer->group[reactor->index][kind];
		bool is_allowed = group && !pause->is_paused && nvl_sock_may_poll(group->opts);

		if (!group || group->busy.is_allowed == is_allowed)
			continue;
		group->busy.is_allowed = is_allowed;
		nvl_list_for_each(sock, &group->sockets, struct nvl_sock, link) {
			nvl_busy_poll_track(sock);
			nvl_list_append_once(&group->active, &sock->active_link);
		}
	}
}

void nvl_sock_layer_set_paused(struct nvl_sock_layer *layer, bool is_paused)
{
	nvl_reactors_call(layer->reactors, pause_polling, &(struct pause){ layer, is_paused });

	bool are_back = is_paused ? nvl_napi_table_await_empty(&layer->napis, NIC_SETTINGS_PATIENCE) : true;

	if (!are_back)
		nvl_warn("the interrupt settings of some NIC queues were not put back in time for the "
			 "upgrade, "
			 "and will stay as they are when the target stops");
}

void nvl_sock_guard_held_sends(struct nvl_sock *sock)
{
	if (!sock->group || !sock->zerocopy.flight || !sock->zerocopy.flight->count)
		return;
	sock->zerocopy.has_old_sends = true; /* in case the upgrade is called off */
	setsockopt(sock->fd, SOL_SOCKET, SO_LINGER, &(struct linger){ .l_onoff = 1 }, sizeof(struct linger));
}

void nvl_sock_save(const struct nvl_sock *sock, struct nvl_writer *writer)
{
	const struct nvl_zerocopy *zerocopy = &sock->zerocopy;

	if (!sock->is_paused)
		nvl_save_fail(writer, EAGAIN, "a connection was still being read; try again");
	nvl_save_fd(writer, "socket", sock->fd);
	/* The kernel counts only the sends with MSG_ZEROCOPY, and not those through io_uring. */
	nvl_save_uint(writer, "zerocopy_sends",
		      sock->kind == NVL_SOCK_POSIX ? zerocopy->next_number : zerocopy->first_number);
	if (sock->place.alone.node >= 0)
		nvl_save_uint(writer, "numa_node", (uint64_t)sock->place.alone.node);
	if (!sock->tls)
		return;
	nvl_save_object(writer, "tls");
	nvl_tls_save(sock->tls, writer);
	nvl_save_end(writer);
}

bool nvl_sock_restore(struct nvl_sock *sock, struct nvl_sock_layer *layer, enum nvl_sock_kind kind, int fd,
		      const struct nvl_sock_handler *handler, struct nvl_reactor *reactor,
		      struct nvl_reader saved)
{
	bool is_automatic = nvl_sock_init(sock, layer, kind, fd, handler);
	int node = nvl_saved_has(saved, "numa_node") ? (int)nvl_saved_uint(saved, "numa_node", NUMA_NODE_MAX)
						     : -1;

	nvl_place_add(&layer->placement, &sock->place, sock->id, node, is_automatic);
	nvl_place_keep(&layer->placement, &sock->place, reactor->index);
	sock->is_paused = true;
	sock->blocked = true; /* so that nothing asks for a send before it has a group */
	sock->zerocopy.has_old_sends = true;
	sock->zerocopy.first_number = (uint32_t)nvl_saved_uint(saved, "zerocopy_sends", UINT32_MAX);
	sock->zerocopy.next_number = sock->zerocopy.first_number;
	sock->send_queue.charge = nvl_sock_unacknowledged(sock, 0);
	if (nvl_saved_has(saved, "tls") != (kind == NVL_SOCK_SSL))
		nvl_saved_reject(saved);
	else if (kind == NVL_SOCK_SSL)
		sock->tls = nvl_tls_restore(fd, nvl_saved(saved, "tls"));
	if (sock->tls)
		sock->send_queue.charge += nvl_tls_backlog_size(sock->tls);
	return !*saved.is_damaged && (sock->tls || kind != NVL_SOCK_SSL);
}
