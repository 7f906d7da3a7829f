/* The listening sockets of an upgrade. They stay open throughout, so hosts that connect meanwhile wait in
 * their backlogs. */
#include "sock/handover.h"

#include "util/text.h"

#include <stdlib.h>
#include <unistd.h>

struct listener {
	struct nvl_index_link by_name;
	int fd; /* -1 once it has been taken */
	char name[NVL_ENDPOINT_TEXT_SIZE];
};

struct nvl_inherited_listeners {
	struct nvl_index by_name;
	size_t count;
	struct listener at[];
};

void nvl_acceptor_save(const struct nvl_acceptor *acceptor, struct nvl_writer *writer)
{
	nvl_save_uint(writer, "accept_from", nvl_load(acceptor->paused_until));
	nvl_save_list(writer, "listeners");
	nvl_list_for_each(listening, &acceptor->all_listening, struct nvl_listening, link)
		nvl_save_fd(writer, NULL, listening->fd);
	nvl_save_end(writer);
}

static bool read_name(int fd, char name[NVL_ENDPOINT_TEXT_SIZE])
{
	union nvl_endpoint at = { 0 };
	int listens = 0;

	if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){ sizeof(listens) }) ||
	    !listens || getsockname(fd, &at.any, &(socklen_t){ sizeof(at) }))
		return false;
	nvl_endpoint_format(&at, name);
	return true;
}

int nvl_acceptor_inherit(struct nvl_acceptor *acceptor, struct nvl_reader saved, struct nvl_error *err)
{
	size_t count = nvl_saved_count(nvl_saved(saved, "listeners"));
	struct nvl_inherited_listeners *all = calloc(1, sizeof(*all) + count * sizeof(all->at[0]));

	if (!all)
		return nvl_fail_no_memory(err);
	acceptor->inherited = all;
	acceptor->is_upgrading = true;
	acceptor->paused_until = nvl_saved_uint(saved, "accept_from", UINT64_MAX);
	nvl_for_each_saved(item, saved, "listeners") {
		struct listener *listener = &all->at[all->count];

		listener->fd = nvl_saved_fd(item, NULL);
		if (listener->fd < 0)
			continue;
		if (!read_name(listener->fd, listener->name)) {
			close(listener->fd);
			continue;
		}
		nvl_index_add(&all->by_name, &listener->by_name, nvl_text_hash(listener->name));
		all->count++;
	}
	return 0;
}

static int take(struct nvl_inherited_listeners *all, struct listener *listener)
{
	int fd = listener->fd;

	nvl_index_remove(&all->by_name, &listener->by_name);
	listener->fd = -1;
	return fd;
}

int nvl_acceptor_take_inherited(struct nvl_acceptor *acceptor, const union nvl_endpoint *at)
{
	char name[NVL_ENDPOINT_TEXT_SIZE];

	if (!acceptor->inherited)
		return -1;

	uint32_t hash = nvl_text_hash(nvl_endpoint_format(at, name));

	nvl_index_for_each(listener, &acceptor->inherited->by_name, hash, struct listener, by_name)
		if (!strcmp(listener->name, name))
			return take(acceptor->inherited, listener);
	return -1;
}

void nvl_acceptor_drop_inherited(struct nvl_acceptor *acceptor)
{
	struct nvl_inherited_listeners *all = acceptor->inherited;

	for (size_t i = 0; all && i < all->count; i++)
		if (all->at[i].fd >= 0)
			close(take(all, &all->at[i]));
	free(all);
	acceptor->inherited = NULL;
}
