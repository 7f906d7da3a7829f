/* Reading and writing with plain system calls. Large payloads go straight into their buffers, the rest into a
 * shared chunk. */
#include "sock/group.h"

#define CHUNK_SIZE (256 * KIB)
#define CHUNK_MIN_ROOM (32 * KIB)

static bool prepare_chunk(struct nvl_sock_group *group)
{
	struct nvl_pool *pool = &group->reactor->pool;

	if (likely(group->chunk && group->chunk->holders == 1)) {
		group->chunk_used = 0;
	} else if (!group->chunk || group->chunk_used > CHUNK_SIZE - CHUNK_MIN_ROOM) {
		if (group->chunk)
			nvl_buf_put(pool, group->chunk);
		group->chunk = nvl_buf_get(pool, CHUNK_SIZE);
		group->chunk_used = 0;
	}
	return group->chunk != NULL;
}

NVL_SPECIALISED ssize_t read_parts(struct nvl_sock *sock, struct iovec parts[2], bool is_tls)
{
	if (is_tls)
		return nvl_tls_read(sock->tls, parts, 2);
	if (!parts[0].iov_len)
		return recv(sock->fd, parts[1].iov_base, parts[1].iov_len, 0);

	ssize_t got = recvmsg(sock->fd, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 2 }, 0);

	/* VPP's recvmsg also gives 0 when there is merely no input. Its recv tells the two apart. */
	return likely(got) ? got : recv(sock->fd, parts[0].iov_base, parts[0].iov_len, 0);
}

/* Returns the bytes read if more may be waiting, and otherwise 0. */
NVL_SPECIALISED size_t receive_once(struct nvl_sock_group *group, struct nvl_sock *sock, size_t budget,
				    bool is_tls)
{
	if (unlikely(!prepare_chunk(group))) {
		nvl_sock_end(sock, ENOMEM);
		return 0;
	}

	size_t room = CHUNK_SIZE - group->chunk_used, direct = NVL_MIN(sock->direct_len, budget);
	size_t beyond = sock->read_ahead ? sock->read_ahead : room;
	struct iovec parts[] = {
		{ sock->direct, direct },
		{ group->chunk->data + group->chunk_used, direct < sock->direct_len ? 0 : beyond },
	};
	ssize_t got = read_parts(sock, parts, is_tls);

	if (unlikely(got <= 0)) {
		if (!got || (errno != EAGAIN && errno != EINTR))
			nvl_sock_end(sock, got ? errno : 0);
		return 0;
	}

	size_t direct_bytes = NVL_MIN((size_t)got, direct);
	bool may_hold = nvl_pool_may_hold_input(&group->reactor->pool, CHUNK_SIZE, 1);
	struct nvl_received bytes = { direct_bytes, parts[1].iov_base, (size_t)got - direct_bytes,
				      may_hold ? group->chunk : NULL };
	unsigned holders = group->chunk->holders;

	nvl_sock_deliver(sock, &bytes);
	if (group->chunk->holders > holders)
		group->chunk_used += NVL_ROUND_UP(bytes.len, NVL_CACHE_LINE);
	return is_tls || (size_t)got == direct + parts[1].iov_len ? (size_t)got : 0;
}

static size_t share_of_turn(const struct nvl_sock *sock)
{
	if (!sock->read_ahead || !nvl_sock_is_contended(sock))
		return (size_t)NVL_TURN_RECEIVE_BYTES;
	return (size_t)NVL_CONTENDED_RECEIVE_BYTES;
}

bool nvl_sock_read(struct nvl_sock *sock)
{
	struct nvl_sock_group *group = sock->group;
	size_t got = 1, budget = share_of_turn(sock);

	for (size_t total = 0; got && total < budget && !sock->ended; total += got)
		got = receive_once(group, sock, budget - total, false);
	return got && !sock->ended;
}

bool nvl_sock_send_gathered(struct nvl_sock *sock, const struct nvl_gather *gather)
{
	struct nvl_held_send *held = sock->zerocopy.current;
	int flags = NVL_SEND_FLAGS | (held ? MSG_ZEROCOPY : 0);
	struct msghdr message = { .msg_iov = gather->parts,
				  .msg_iovlen = (size_t)(gather->next - gather->parts) };
	ssize_t sent = message.msg_iovlen == 1 ? send(sock->fd, gather->parts->iov_base, gather->bytes, flags)
					       : sendmsg(sock->fd, &message, flags);

	if (unlikely(sent < 0))
		sent = -errno;
	if (unlikely(sent <= 0) && held) /* no report will come */
		nvl_zerocopy_note_report(held, false);
	return nvl_sock_report_send(sock, sent, gather->bytes);
}

bool nvl_sock_write(struct nvl_sock *sock)
{
	struct nvl_gather gather = nvl_group_gather(sock->group);
	bool has_output = nvl_sock_gather(sock, &gather);

	return has_output ? nvl_sock_send_gathered(sock, &gather) : false;
}

/* Everything that is read from the kernel is decrypted and delivered at once. No input stays buffered, so the
 * reactor can sleep, or the socket can move, after any turn. */
void nvl_sock_read_tls(struct nvl_sock *sock, uint8_t *wire)
{
	if (sock->ended)
		return;

	ssize_t got = recv(sock->fd, wire, NVL_MIN(share_of_turn(sock), NVL_GROUP_WIRE), 0);

	if (unlikely(got <= 0)) {
		if (!got || (errno != EAGAIN && errno != EINTR))
			nvl_sock_end(sock, got ? errno : 0);
		return;
	}
	nvl_tls_feed(sock->tls, wire, (size_t)got);
	while (!sock->ended && receive_once(sock->group, sock, SIZE_MAX, true))
		continue;
}

/* Returns whether the socket is now blocked. */
static bool await_room(struct nvl_sock *sock)
{
	nvl_list_remove(&sock->send_link);
	sock->blocked = !sock->ended;
	return sock->blocked;
}

/* Data counts as sent once it is encrypted. So blocks borrowed from a RAM disk are returned in this turn,
 * however little the kernel accepts. */
bool nvl_sock_write_tls(struct nvl_sock *sock, uint8_t *wire)
{
	struct nvl_gather gather = nvl_group_gather(sock->group);

	if (unlikely(nvl_tls_flush(sock->tls))) {
		if (errno != EAGAIN)
			nvl_sock_end(sock, errno);
		return await_room(sock);
	}
	/* Encrypting takes longer than copying, so always use the lower limit for a turn. */
	gather.budget = NVL_MIN(gather.budget, (size_t)NVL_CONTENDED_SEND_BYTES);

	bool has_output = nvl_sock_gather(sock, &gather);

	if (!has_output)
		return false;

	ssize_t sent = nvl_tls_send(sock->tls, gather.parts, (size_t)(gather.next - gather.parts), wire,
				    NVL_GROUP_WIRE);

	return nvl_sock_report_send(sock, sent < 0 ? -errno : sent, gather.bytes) ||
	       (nvl_tls_has_backlog(sock->tls) && await_room(sock));
}
