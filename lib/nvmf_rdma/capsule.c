/* Decodes a host's command capsule and its SGL. */
#include "nvmf_rdma/conn.h"

#include <stdlib.h>

/* A command that arrived while no request slot was free. That is legal, because a host may see a reply and
 * send its next command before the target has polled the completion of that reply's send. */
struct early_command {
	struct nvl_list link;
	struct nvl_sqe sqe;
	struct nvl_buf *data;
	uint32_t data_len;
};

static uint16_t take_descriptors(struct nvl_rdma_req *req, const struct nvl_keyed_sgl *descriptors,
				 unsigned count)
{
	for (const struct nvl_keyed_sgl *sgl = descriptors; sgl < descriptors + count; sgl++) {
		if (sgl->type == NVL_SGL_KEYED_INVALIDATE) {
			req->invalidates = true;
			req->invalidated_key = sgl->key;
		} else if (unlikely(sgl->type != NVL_SGL_KEYED)) {
			return NVL_SC_SGL_TYPE;
		}
		if (unlikely(!sgl->length && count > 1))
			return NVL_SC_SGL_LENGTH;
		req->base.len += sgl->length;
	}
	req->descriptors = descriptors;
	req->descriptor_count = (uint8_t)count;
	return NVL_SC_SUCCESS;
}

static uint16_t check_in_capsule(const struct nvl_sgl *sgl, uint32_t data_len)
{
	if (unlikely(sgl->address > data_len))
		return NVL_SC_SGL_OFFSET;
	return likely(sgl->length <= data_len - sgl->address) ? NVL_SC_SUCCESS : NVL_SC_SGL_LENGTH;
}

static uint16_t take_segment(struct nvl_rdma_req *req, const struct nvl_sgl *sgl)
{
	unsigned count = sgl->length / sizeof(struct nvl_keyed_sgl);

	if (!count || sgl->length % sizeof(struct nvl_keyed_sgl))
		return NVL_SC_SGL_SEGMENT;
	if (count > NVL_RDMA_DESCRIPTORS_MAX)
		return NVL_SC_SGL_COUNT;
	/* Move the descriptors to the start of the buffer, so that they are aligned. */
	memmove(req->capsule->data, req->capsule->data + sgl->address, sgl->length);
	return take_descriptors(req, (const struct nvl_keyed_sgl *)req->capsule->data, count);
}

/* The request's `capsule` has `data_len` bytes, or is NULL. */
static uint16_t read_sgl(struct nvl_rdma_req *req, uint32_t data_len)
{
	const struct nvl_sgl *sgl = &req->base.cmd.sgl;

	if (sgl->type == NVL_SGL_KEYED || sgl->type == NVL_SGL_KEYED_INVALIDATE) {
		memcpy(&req->only, sgl, sizeof(req->only));
		return take_descriptors(req, &req->only, 1);
	}
	if (sgl->type != NVL_SGL_IN_CAPSULE && sgl->type != NVL_SGL_LAST_SEGMENT)
		return sgl->length ? NVL_SC_SGL_TYPE : NVL_SC_SUCCESS;

	uint16_t status = check_in_capsule(sgl, data_len);

	if (unlikely(status || sgl->type == NVL_SGL_LAST_SEGMENT))
		return status ? status : take_segment(req, sgl);
	if (likely(sgl->length)) {
		req->base.buf = req->capsule;
		req->base.data = req->capsule->data + sgl->address;
		req->base.len = sgl->length;
		req->capsule = NULL;
	}
	return NVL_SC_SUCCESS;
}

void nvl_rdma_drop_descriptors(struct nvl_rdma_req *req)
{
	if (likely(!req->capsule))
		return;
	nvl_buf_put(nvl_qpair_pool(req->base.qp), req->capsule);
	req->capsule = NULL;
}

static bool has_free_slot(const struct nvl_rdma_conn *conn)
{
	return conn->qp.slots_busy < conn->qp.slot_count;
}

static void begin_command(struct nvl_rdma_conn *conn, const struct nvl_sqe *sqe, struct nvl_buf *data,
			  uint32_t data_len)
{
	struct nvl_rdma_req *req = nvl_rdma_req_of(nvl_req_begin(&conn->qp, sqe));

	req->capsule = data;
	req->descriptor_count = req->next_descriptor = 0;
	req->moved = req->landed = 0;
	req->invalidates = false;
	/* Blocks borrowed from a RAM disk are valid only during this turn, but the device may read them
	 * later. */
	req->base.no_borrowing = true;

	uint16_t status = read_sgl(req, data_len);

	if (unlikely(status))
		nvl_req_complete(&req->base, status | NVL_SC_DNR);
	else
		nvl_req_advance(&req->base);
}

static NVL_COLD void keep_for_later(struct nvl_rdma_conn *conn, struct nvl_rdma_receive *receive,
				    uint32_t data_len)
{
	bool overrun = conn->early_count >= conn->replies + (conn->qp.slot_count - conn->qp.slots_busy);
	struct early_command *command = overrun ? NULL : malloc(sizeof(*command));

	if (!command) {
		nvl_rdma_break(conn, overrun ? "the host has more commands outstanding than the queue holds"
					     : "the target is out of memory");
		return;
	}
	*command = (struct early_command){ .sqe = *receive->sqe,
					   .data = data_len ? nvl_rdma_receive_take_data(receive) : NULL,
					   .data_len = data_len };
	nvl_list_append(&conn->early, &command->link);
	conn->early_count++;
	nvl_count(conn->group->counts.early_requests, 1);
}

void nvl_rdma_take_capsule(struct nvl_rdma_conn *conn, struct nvl_rdma_receive *receive, uint32_t len)
{
	uint32_t data_len = len - (uint32_t)sizeof(struct nvl_sqe);

	nvl_assert_on_reactor(conn->group->reactor);
	if (unlikely(len < sizeof(struct nvl_sqe))) {
		nvl_rdma_break(conn, "it sent a capsule that is shorter than a command");
		return;
	}
	if (unlikely(conn->qp.finishing)) /* the host sends it again after it has reconnected */
		return;
	nvl_count(conn->group->counts.requests, 1);
	if (likely(has_free_slot(conn) && !conn->early_count))
		begin_command(conn, receive->sqe, data_len ? nvl_rdma_receive_take_data(receive) : NULL,
			      data_len);
	else
		keep_for_later(conn, receive, data_len);
}

static struct early_command *take_oldest(struct nvl_rdma_conn *conn)
{
	conn->early_count--;
	return nvl_container_of(nvl_list_pop(&conn->early), struct early_command, link);
}

void nvl_rdma_begin_early_commands(struct nvl_rdma_conn *conn)
{
	while (conn->early_count && has_free_slot(conn) && !conn->qp.closing && !conn->qp.finishing) {
		struct early_command *command = take_oldest(conn);

		begin_command(conn, &command->sqe, command->data, command->data_len);
		free(command);
	}
}

void nvl_rdma_drop_early_commands(struct nvl_rdma_conn *conn)
{
	while (conn->early_count) {
		struct early_command *command = take_oldest(conn);

		if (command->data)
			nvl_buf_put(nvl_qpair_pool(&conn->qp), command->data);
		free(command);
	}
}
