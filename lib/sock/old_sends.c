#include "sock/old_sends.h"

#include "sock/group.h"

#include <dirent.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <stdlib.h>
#include <sys/ioctl.h>

/* Packets of a connection that has been reset may still be in the NIC's queues. */
#define GRACE (1 * SEC)

struct sender {
	int fd;
	uint64_t cookie; /* tells the socket from a later one with the same descriptor */
	uint64_t end;	 /* what its count of acknowledged bytes has to reach */
};

static struct {
	bool has_searched, is_unknown;
	struct sender *senders;
	size_t count;
	uint64_t ended_at;
} old;

static void visit_flight(struct nvl_flight *flight, void (*visit)(const struct nvl_lent *lent, void *arg),
			 void *arg)
{
	nvl_list_for_each(send, &flight->sends, struct nvl_held_send, link)
		for (uint32_t i = 0; i < send->lent_count; i++)
			visit(&nvl_held_send_lent(send)[i], arg);
}

void nvl_old_sends_visit(const struct nvl_sock_layer *layer,
			 void (*visit)(const struct nvl_lent *lent, void *arg), void *arg)
{
	for (unsigned i = 0; i < layer->reactors->count * NVL_SOCK_KINDS; i++) {
		struct nvl_sock_group *group = layer->group[i / NVL_SOCK_KINDS][i % NVL_SOCK_KINDS];

		if (!group)
			continue;
		nvl_list_for_each(sock, &group->sockets, struct nvl_sock, link)
			if (sock->zerocopy.flight)
				visit_flight(sock->zerocopy.flight, visit, arg);
		nvl_list_for_each(flight, &group->zerocopy.flights, struct nvl_flight, link)
			visit_flight(flight, visit, arg);
	}
}

/* Returns false unless it is a TCP socket with bytes that are unacknowledged. An acknowledgement between the
 * two last calls makes `end` too high, which only delays the release. */
static bool measure(int fd, struct sender *sender, uint64_t *acked)
{
	struct tcp_info counts = { 0 };
	int queued = 0;

	*sender = (struct sender){ .fd = fd };
	if (getsockopt(fd, SOL_SOCKET, SO_COOKIE, &sender->cookie, &(socklen_t){ sizeof(uint64_t) }) ||
	    ioctl(fd, SIOCOUTQ, &queued) || queued <= 0 ||
	    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &counts, &(socklen_t){ sizeof(counts) }))
		return false;
	*acked = counts.tcpi_bytes_acked;
	sender->end = counts.tcpi_bytes_acked + (uint64_t)queued;
	return true;
}

static void note_if_sending(int fd)
{
	struct sender sender;
	uint64_t acked;

	if (!measure(fd, &sender, &acked))
		return;

	struct sender *senders = reallocarray(old.senders, old.count + 1, sizeof(*senders));

	old.is_unknown |= !senders;
	if (!senders)
		return;
	old.senders = senders;
	senders[old.count++] = sender;
}

void nvl_old_sends_find(void)
{
	if (old.has_searched)
		return;

	DIR *descriptors = opendir("/proc/self/fd");

	old.has_searched = true;
	old.is_unknown = !descriptors;
	if (!descriptors)
		return;
	for (const struct dirent *entry; (entry = readdir(descriptors));) /* NOLINT(concurrency-mt-unsafe) */
		if (*entry->d_name != '.')
			note_if_sending((int)strtol(entry->d_name, NULL, 10));
	closedir(descriptors);
}

static bool is_sending(const struct sender *sender)
{
	struct sender now;
	uint64_t acked;

	return measure(sender->fd, &now, &acked) && now.cookie == sender->cookie && acked < sender->end;
}

bool nvl_old_sends_remain(uint64_t now)
{
	while (old.count && !is_sending(&old.senders[old.count - 1]))
		old.count--;
	if (old.count || old.is_unknown)
		return true;
	free(old.senders);
	old.senders = NULL;
	old.ended_at = old.ended_at ?: now;
	return now < old.ended_at + GRACE;
}
