/* The send queue: replies, and RDMA reads of the host's data. The work of a turn is posted in one call.
 *
 * Work requests complete in order, so only reads and the last entry of each call ask for a completion. */
#include "nvmf_rdma/conn.h"

#include "util/log.h"

struct batch {
	struct nvl_rdma_conn *conn;
	unsigned count;
	struct ibv_send_wr work[NVL_RDMA_BATCH_MAX];
	struct ibv_sge parts[NVL_RDMA_BATCH_MAX];
};

static void queue(struct nvl_list *list, struct nvl_req *req)
{
	nvl_list_append(list, &req->link);
	nvl_defer(req->qp->group->reactor, &nvl_rdma_conn_of(req->qp)->flush);
}

void nvl_rdma_reply(struct nvl_req *req)
{
	struct nvl_rdma_conn *conn = nvl_rdma_conn_of(req->qp);

	conn->replies++;
	queue(&conn->to_reply, req);
}

void nvl_rdma_fetch(struct nvl_req *req)
{
	if (likely(nvl_req_own_buffer(req)))
		queue(&nvl_rdma_conn_of(req->qp)->to_fetch, req);
	else
		nvl_req_complete(req, NVL_SC_INTERNAL);
}

static void post(struct batch *batch)
{
	struct nvl_rdma_conn *conn = batch->conn;
	struct ibv_send_wr *refused;

	if (!batch->count)
		return;
	batch->work[batch->count - 1].next = NULL;
	batch->work[batch->count - 1].send_flags |= IBV_SEND_SIGNALED;
	if (unlikely(ibv_post_send(conn->verbs, batch->work, &refused)))
		nvl_rdma_break(conn, "the device takes no more work for it");
	nvl_count(conn->group->counts.send_calls, 1);
	nvl_count(conn->group->counts.sends, batch->count);
	batch->count = 0;
}

static struct ibv_send_wr *add(struct batch *batch, enum ibv_wr_opcode opcode, const void *data, uint32_t len,
			       uint32_t key)
{
	if (unlikely(batch->count == NVL_RDMA_BATCH_MAX))
		post(batch);

	struct ibv_send_wr *work = &batch->work[batch->count];

	batch->parts[batch->count] = (struct ibv_sge){ (uintptr_t)data, len, key };
	*work = (struct ibv_send_wr){ .wr_id = ++batch->conn->posted << NVL_WORK_SHIFT | NVL_WORK_SEND_QUEUE,
				      .next = work + 1,
				      .sg_list = &batch->parts[batch->count++],
				      .num_sge = 1,
				      .opcode = opcode };
	return work;
}

/* Moves the data of the request's next descriptor. */
static struct ibv_send_wr *add_transfer(struct batch *batch, enum ibv_wr_opcode opcode,
					struct nvl_rdma_req *req, uint32_t key)
{
	const struct nvl_keyed_sgl *sgl = &req->descriptors[req->next_descriptor++];
	uint32_t len = NVL_MIN((uint32_t)sgl->length, req->base.len - req->moved);
	struct ibv_send_wr *work = add(batch, opcode, req->base.data + req->moved, len, key);

	work->wr.rdma.remote_addr = sgl->address;
	work->wr.rdma.rkey = sgl->key;
	req->moved += len;
	return work;
}

/* Reads as much of the request's next descriptor as one buffer of the enclosure holds. */
static struct ibv_send_wr *add_enclosed_read(struct batch *batch, struct nvl_rdma_req *req)
{
	const struct nvl_keyed_sgl *sgl = &req->descriptors[req->next_descriptor];
	uint32_t left = NVL_MIN((uint32_t)sgl->length - req->landed, req->base.len - req->moved);
	struct ibv_send_wr *work = add(batch, IBV_WR_RDMA_READ, NULL, 0, 0);

	*work->sg_list = nvl_rdma_begin_landing(batch->conn->enclosure, req->base.data + req->moved, left);
	work->wr.rdma.remote_addr = sgl->address + req->landed;
	work->wr.rdma.rkey = sgl->key;
	req->moved += work->sg_list->length;
	req->landed += work->sg_list->length;
	if (req->landed == sgl->length) {
		req->next_descriptor++;
		req->landed = 0;
	}
	return work;
}

static void put_on_wire(struct batch *batch, struct nvl_rdma_req *req)
{
	req->ends_at = batch->conn->posted;
	nvl_list_remove(&req->base.link);
	nvl_list_append(&batch->conn->on_wire, &req->base.link);
	nvl_rdma_drop_descriptors(req);
	if (unlikely(nvl_rdma_of(req->base.qp->transport)->opts.no_wr_batching))
		post(batch);
}

/* Looks up the memory key of the request's buffer. If there is none, the request fails, and its error reply
 * is queued behind the other replies. */
static const struct nvl_rdma_key *find_key(struct nvl_rdma_conn *conn, struct nvl_req *req)
{
	struct nvl_error err;
	const struct nvl_rdma_key *key = nvl_rdma_key_of(conn->keys, req->data, req->len, &err);

	if (likely(key))
		return key;
	nvl_warn_limited("%s: queue %u: %s", conn->qp.name, conn->qp.qid, err.message);
	conn->replies -= req->state == NVL_REQ_REPLYING;
	nvl_list_remove(&req->link);
	nvl_req_complete(req, NVL_SC_INTERNAL);
	return NULL;
}

static uint32_t room(const struct nvl_rdma_conn *conn)
{
	return conn->send_depth - (uint32_t)(conn->posted - conn->ended);
}

static void add_replies(struct batch *batch)
{
	struct nvl_rdma_conn *conn = batch->conn;

	while (!nvl_list_empty(&conn->to_reply)) {
		struct nvl_rdma_req *req =
			nvl_container_of(conn->to_reply.next, struct nvl_rdma_req, base.link);

		if (unlikely(room(conn) <= (req->base.to_host ? req->descriptor_count : 0U)))
			return;
		if (req->base.to_host) {
			const struct nvl_rdma_key *key = find_key(conn, &req->base);

			if (unlikely(!key))
				continue;
			while (req->moved < req->base.len && req->next_descriptor < req->descriptor_count)
				add_transfer(batch, IBV_WR_RDMA_WRITE, req, key->local);
		}

		bool invalidates = req->invalidates && conn->can_invalidate;
		struct ibv_send_wr *send = add(batch, invalidates ? IBV_WR_SEND_WITH_INV : IBV_WR_SEND,
					       &req->base.cqe, sizeof(req->base.cqe), 0);

		send->send_flags = IBV_SEND_INLINE;
		send->invalidate_rkey = invalidates ? req->invalidated_key : 0;
		put_on_wire(batch, req);
	}
}

/* Posts no more reads than `reads_max`. A further read would wait inside the device, and block the replies
 * behind it. */
static void add_reads(struct batch *batch)
{
	struct nvl_rdma_conn *conn = batch->conn;

	while (!nvl_list_empty(&conn->to_fetch) && conn->reads < conn->reads_max && room(conn)) {
		struct nvl_rdma_req *req =
			nvl_container_of(conn->to_fetch.next, struct nvl_rdma_req, base.link);
		struct ibv_send_wr *read;

		if (unlikely(conn->enclosure)) {
			read = add_enclosed_read(batch, req);
		} else {
			const struct nvl_rdma_key *key = find_key(conn, &req->base);

			if (unlikely(!key))
				continue;
			read = add_transfer(batch, IBV_WR_RDMA_READ, req, key->local);
		}
		read->wr_id |= NVL_WORK_READ;
		read->send_flags = IBV_SEND_SIGNALED;
		conn->reads++;
		if (req->moved == req->base.len || req->next_descriptor == req->descriptor_count)
			put_on_wire(batch, req);
	}
}

void nvl_rdma_flush(struct nvl_task *task)
{
	struct nvl_rdma_conn *conn = nvl_container_of(task, struct nvl_rdma_conn, flush);
	struct nvl_reactor *reactor = conn->group->reactor;
	struct batch batch;

	nvl_assert_on_reactor(conn->group->reactor);
	if (unlikely(conn->qp.closing))
		return;
	/* Post receives before replies, because the host answers a reply with its next command. If that
	 * command finds no receive, RoCE pauses and iWARP disconnects. */
	nvl_rdma_receives_post(conn->group->srq ? &conn->group->shared : &conn->own);
	batch.conn = conn;
	batch.count = 0;
	if (conn->posted == conn->ended)
		conn->progress_at = reactor->now;
	add_replies(&batch);
	add_reads(&batch);
	post(&batch);
	if (unlikely(!nvl_timer_armed(&conn->watchdog))) /* before the first step of its countdown ends */
		nvl_after(reactor, &conn->watchdog, conn->qp.transport->opts.data_timeout_sec * SEC / 2);
}

void nvl_rdma_work_ended(struct nvl_rdma_conn *conn, uint64_t id)
{
	nvl_assert_on_reactor(conn->group->reactor);
	conn->ended = id >> NVL_WORK_SHIFT;
	conn->reads -= !!(id & NVL_WORK_READ);
	if (id & NVL_WORK_READ && unlikely(conn->enclosure))
		nvl_rdma_end_landing(conn->enclosure);
	conn->progress_at = conn->group->reactor->now;
	while (!nvl_list_empty(&conn->on_wire)) {
		struct nvl_rdma_req *req =
			nvl_container_of(conn->on_wire.next, struct nvl_rdma_req, base.link);

		if (req->ends_at > conn->ended)
			break;
		nvl_list_remove(&req->base.link);
		if (req->base.state == NVL_REQ_REPLYING) {
			conn->replies--;
			nvl_req_release(&req->base);
		} else {
			nvl_req_advance(&req->base);
		}
	}
	if (unlikely(conn->early_count))
		nvl_rdma_begin_early_commands(conn);
	if (!nvl_list_empty(&conn->to_reply) || !nvl_list_empty(&conn->to_fetch))
		nvl_defer(conn->group->reactor, &conn->flush);
}
