/* A command ends only when both its response and the completion of its send have arrived, in either order.
 * Until the send completes, the device may read the capsule and the data again. Only the last send of a batch
 * asks for a completion. */
#include "nvme/rdma_queue.h"

#include "spec/rdma.h"
#include "util/log.h"

#include <stdlib.h>

/* A queue has this many spare receives, so that receives can be reposted in batches even at queue depth 1. */
#define RECEIVE_BATCH 16U
/* This bit of a work request's ID marks a send. The low bits are the index of the command or the receive. */
#define IS_SEND (UINT64_C(1) << 32)

_Static_assert(NVL_NVME_MAX_TRANSFER <= 1U << NVL_STAGE_SHIFT_MAX,
	       "every transfer must fit a staging buffer");

struct nvl_rdma_command {
	struct nvl_sqe sqe;
	struct nvl_list link;
	struct nvl_cqe response;
	uint64_t batch; /* `send_posts` when it was submitted */
	bool awaits_response, awaits_send;
	struct nvl_rdma_stage *stage; /* NULL without data */
	void *destination;	      /* of the data that the target writes there, or NULL */
	uint32_t len;
	struct ibv_sge parts[2];
	struct ibv_send_wr request;
} NVL_OWN_LINE;

struct nvl_rdma_receive {
	struct nvl_cqe response;
	struct ibv_sge part;
	struct ibv_recv_wr request;
} NVL_OWN_LINE;

/* Stops posting and completing on this queue. Its commands are issued again on the next connection. */
static NVL_COLD void give_up(struct nvl_rdma_queue *queue, const char *reason)
{
	queue->is_open = false;
	nvl_nvme_report_link_error(queue->base.ctrlr, reason);
}

static bool describe_data(struct nvl_rdma_queue *queue, struct nvl_rdma_command *command, void *data,
			  uint32_t len)
{
	struct nvl_keyed_sgl keyed = { .type = NVL_SGL_KEYED };
	struct nvl_sqe *sqe = &command->sqe;
	bool to_target = (sqe->opcode == NVL_OPC_FABRICS ? sqe->fctype : sqe->opcode) & 1;
	struct nvl_error err;

	if (likely(len)) {
		struct nvl_rdma_stage *stage = nvl_rdma_stage_take(&queue->staging, len, &err);

		if (unlikely(!stage)) {
			nvl_log_limited(NVL_LOG_ERROR, "controller %s: %s", queue->base.ctrlr->address,
					err.message);
			return false;
		}
		command->stage = stage;
		command->destination = to_target ? NULL : data;
		command->len = len;
		if (to_target)
			memcpy(stage->data, data, len);
		else if (unlikely(!queue->base.qid)) /* what the target leaves out must read as zeros */
			memset(stage->data, 0, len);
		if (to_target && sqe->opcode != NVL_OPC_FABRICS && len <= queue->capsule_data) {
			sqe->sgl = (struct nvl_sgl){ .length = len, .type = NVL_SGL_IN_CAPSULE };
			command->parts[1] = (struct ibv_sge){ (uintptr_t)stage->data, len, stage->local_key };
			command->request.num_sge = 2;
			command->request.send_flags = 0;
			return true;
		}
		keyed = (struct nvl_keyed_sgl){ (uintptr_t)stage->data, len, stage->remote_key,
						NVL_SGL_KEYED };
	}
	memcpy(&sqe->sgl, &keyed, sizeof(keyed));
	command->request.num_sge = 1;
	command->request.send_flags = queue->sends_inline ? IBV_SEND_INLINE : 0;
	return true;
}

void nvl_rdma_queue_submit(struct nvl_nvme_queue *base, const struct nvl_sqe *sqe, void *data, uint32_t len)
{
	struct nvl_rdma_queue *queue = nvl_rdma_queue_of(base);

	if (unlikely(!queue->is_open))
		return;

	struct nvl_rdma_command *command = &queue->commands[sqe->cid];

	command->sqe = *sqe;
	command->sqe.flags |= NVL_SQE_USES_SGL;
	if (unlikely(!describe_data(queue, command, data, len))) {
		/* The other half must not go alone, or the target could pair it with half of another pair. */
		if (sqe->flags & NVL_SQE_FUSED) {
			give_up(queue, "there is no buffer for a fused command");
			return;
		}
		command->response =
			(struct nvl_cqe){ .cid = sqe->cid, .status = (NVL_SC_INTERNAL | NVL_SC_DNR) << 1 };
		nvl_list_append(&queue->finished, &command->link);
		return;
	}
	command->awaits_response = command->awaits_send = true;
	command->batch = queue->send_posts;
	command->request.next = NULL;
	if (queue->first_unposted)
		queue->last_unposted->next = &command->request;
	else
		queue->first_unposted = &command->request;
	queue->last_unposted = &command->request;
	nvl_list_append(&queue->sending, &command->link);
	queue->sends++;
}

static int post_receives(struct nvl_rdma_queue *queue)
{
	struct ibv_recv_wr *first = queue->to_repost, *refused;

	queue->to_repost = NULL;
	queue->to_repost_count = 0;
	queue->receive_posts++;
	return ibv_post_recv(queue->qp, first, &refused);
}

void nvl_rdma_queue_ring(struct nvl_nvme_queue *base)
{
	struct nvl_rdma_queue *queue = nvl_rdma_queue_of(base);
	struct ibv_send_wr *first = queue->first_unposted, *refused;

	if (!first || unlikely(!queue->is_open))
		return;
	queue->first_unposted = NULL;
	queue->last_unposted->send_flags |= IBV_SEND_SIGNALED;
	queue->send_posts++;

	int error = queue->to_repost_count >= RECEIVE_BATCH ? post_receives(queue) : 0;

	if (!error)
		error = ibv_post_send(queue->qp, first, &refused);
	if (error)
		give_up(queue, "the RDMA device refused a work request");
}

static void post_at_end_of_turn(struct nvl_task *task)
{
	nvl_rdma_queue_ring(&nvl_container_of(task, struct nvl_rdma_queue, poster)->base);
}

static void finish(struct nvl_rdma_queue *queue, struct nvl_rdma_command *command)
{
	/* Copy the response, because completing the command may reuse its slot at once. */
	struct nvl_cqe response = command->response;

	if (likely(command->stage)) {
		if (command->destination && likely(!(response.status >> 1)))
			memcpy(command->destination, command->stage->data, command->len);
		nvl_rdma_stage_give_back(&queue->staging, command->stage);
		command->stage = NULL;
	}
	if (likely(queue->on_reactor))
		nvl_nvme_queue_complete(&queue->base, &response, queue->base.reactor->now);
	else
		nvl_list_append(&queue->finished, &command->link);
}

/* Sends complete in order, so the completion of `last` also stands for every send before it. */
static void take_sent(struct nvl_rdma_queue *queue, const struct nvl_rdma_command *last)
{
	for (bool more = true; more;) {
		struct nvl_rdma_command *command =
			nvl_container_of(nvl_list_pop(&queue->sending), struct nvl_rdma_command, link);

		more = command != last;
		command->awaits_send = false;
		if (unlikely(!command->awaits_response))
			finish(queue, command);
	}
}

static void queue_for_repost(struct nvl_rdma_queue *queue, struct nvl_rdma_receive *receive)
{
	receive->request.next = queue->to_repost;
	queue->to_repost = &receive->request;
	queue->to_repost_count++;
}

static void take_response(struct nvl_rdma_queue *queue, struct nvl_rdma_receive *receive, uint32_t len)
{
	uint16_t cid = receive->response.cid;
	struct nvl_rdma_command *command = cid < queue->base.entries ? &queue->commands[cid] : NULL;

	if (unlikely(len != sizeof(receive->response))) {
		give_up(queue, "it sent a response that is too short");
	} else if (unlikely(!command || !command->awaits_response || command->batch == queue->send_posts)) {
		give_up(queue, "it answered a command that it did not have");
	} else {
		command->response = receive->response;
		command->awaits_response = false;
		queue_for_repost(queue, receive);
		if (likely(!command->awaits_send))
			finish(queue, command);
	}
}

static void take_completions(struct nvl_rdma_cq *cq, const struct ibv_wc *done, unsigned count)
{
	struct nvl_rdma_queue *queue = nvl_container_of(cq, struct nvl_rdma_queue, cq);

	for (const struct ibv_wc *end = done + count; done < end && likely(queue->is_open); done++) {
		if (unlikely(done->status))
			give_up(queue, ibv_wc_status_str(done->status));
		else if (done->wr_id & IS_SEND)
			take_sent(queue, &queue->commands[(uint32_t)done->wr_id]);
		else
			take_response(queue, &queue->receives[done->wr_id], done->byte_len);
	}
	if (queue->first_unposted && likely(queue->on_reactor))
		nvl_defer(queue->base.reactor, &queue->poster);
}

void nvl_rdma_queue_pump(struct nvl_rdma_queue *queue)
{
	if (!queue->is_open)
		return;
	nvl_rdma_queue_ring(&queue->base);
	if (queue->cq.armed)
		nvl_rdma_cq_end_wait(&queue->cq);
	nvl_rdma_cq_drain(&queue->cq);
}

/* On a reactor, responses complete their commands directly. Only commands that could not be sent are then
 * returned here. */
unsigned nvl_rdma_queue_reap(struct nvl_nvme_queue *base, struct nvl_cqe *cqes, unsigned room)
{
	struct nvl_rdma_queue *queue = nvl_rdma_queue_of(base);
	unsigned count = 0;

	while (count < room && queue->commands && !nvl_list_empty(&queue->finished))
		cqes[count++] =
			nvl_container_of(nvl_list_pop(&queue->finished), struct nvl_rdma_command, link)
				->response;
	return count;
}

void nvl_rdma_queue_enter(struct nvl_nvme_queue *base)
{
	struct nvl_rdma_queue *queue = nvl_rdma_queue_of(base);

	queue->on_reactor = true;
	nvl_rdma_cq_attach(&queue->cq, base->reactor);
}

void nvl_rdma_queue_leave(struct nvl_nvme_queue *base)
{
	struct nvl_rdma_queue *queue = nvl_rdma_queue_of(base);

	if (!queue->on_reactor)
		return;
	queue->is_open = queue->on_reactor = false;
	nvl_list_remove(&queue->poster.link);
	nvl_rdma_cq_detach(&queue->cq);
}

static unsigned receive_count(const struct nvl_rdma_queue *queue)
{
	return queue->base.entries + RECEIVE_BATCH;
}

static int make_queue_pair(struct nvl_rdma_queue *queue, struct nvl_error *err)
{
	const struct nvl_rdma_domain *domain = queue->domain;
	const struct nvl_nvme_link *link = &queue->base.ctrlr->link;
	unsigned sends = queue->base.entries, receives = receive_count(queue);
	bool carries_data = queue->base.qid && link->takes_offsets && domain->limits.max_sge > 1;

	if (receives > (unsigned)domain->limits.max_qp_wr ||
	    sends + receives > (unsigned)domain->limits.max_cqe)
		return nvl_fail(err, EINVAL, "%s cannot hold a queue of %u commands; lower io_queue_size",
				domain->name, sends - 1);

	int rc = nvl_rdma_cq_create(&queue->cq, domain, sends + receives, queue->base.qid, err);

	if (rc)
		return rc;
	queue->cq.handle = take_completions;
	queue->capsule_data = carries_data ? link->capsule_data : 0;

	/* There is no way to query a device's limit on inline data, so try with inline sends first, and then
	 * without. */
	for (int sends_inline = 1; sends_inline >= 0; sends_inline--) {
		struct ibv_qp_init_attr wanted = {
			.qp_type = IBV_QPT_RC,
			.send_cq = queue->cq.cq,
			.recv_cq = queue->cq.cq,
			.cap = { .max_send_wr = sends,
				 .max_recv_wr = receives,
				 .max_send_sge = carries_data ? 2 : 1,
				 .max_recv_sge = 1,
				 .max_inline_data = sends_inline ? sizeof(struct nvl_sqe) : 0 },
		};

		if (!rdma_create_qp(queue->id, queue->staging.pd, &wanted)) {
			queue->qp = queue->id->qp;
			queue->sends_inline = sends_inline;
			return 0;
		}
	}
	return nvl_rdma_fail(err, errno, "make a queue pair", domain->name);
}

static int make_capsules(struct nvl_rdma_queue *queue, struct nvl_error *err)
{
	const struct nvl_rdma_domain *domain = queue->domain;
	size_t size = queue->base.entries * sizeof(queue->commands[0]) +
		      receive_count(queue) * sizeof(queue->receives[0]);

	queue->commands = nvl_alloc_lines(size);
	if (!queue->commands)
		return nvl_fail_no_memory(err);
	queue->receives = (struct nvl_rdma_receive *)(queue->commands + queue->base.entries);
	queue->mr = ibv_reg_mr(queue->staging.pd, queue->commands, size, IBV_ACCESS_LOCAL_WRITE);
	if (!queue->mr)
		return nvl_rdma_fail(err, errno, "register a queue's capsules", domain->name);
	for (unsigned i = 0; i < queue->base.entries; i++) {
		struct nvl_rdma_command *command = &queue->commands[i];

		command->parts[0] =
			(struct ibv_sge){ (uintptr_t)&command->sqe, sizeof(command->sqe), queue->mr->lkey };
		command->request = (struct ibv_send_wr){ .wr_id = IS_SEND | i,
							 .sg_list = command->parts,
							 .opcode = IBV_WR_SEND };
	}
	for (unsigned i = 0; i < receive_count(queue); i++) {
		struct nvl_rdma_receive *receive = &queue->receives[i];

		receive->part = (struct ibv_sge){ (uintptr_t)&receive->response, sizeof(receive->response),
						  queue->mr->lkey };
		receive->request =
			(struct ibv_recv_wr){ .wr_id = i, .sg_list = &receive->part, .num_sge = 1 };
		queue_for_repost(queue, receive);
	}

	int error = post_receives(queue);

	return error ? nvl_rdma_fail(err, error, "post receives", domain->name) : 0;
}

int nvl_rdma_queue_build(struct nvl_rdma_queue *queue, struct nvl_error *err)
{
	nvl_list_init(&queue->sending);
	nvl_list_init(&queue->finished);
	queue->poster.run = post_at_end_of_turn;

	int rc = nvl_rdma_domain_get(queue->id->verbs, &queue->domain, err);

	if (!rc)
		rc = nvl_rdma_staging_open(&queue->staging, queue->domain, err);
	if (!rc)
		rc = make_queue_pair(queue, err);
	if (!rc)
		rc = make_capsules(queue, err);
	queue->is_open = !rc;
	return rc;
}

void nvl_rdma_queue_destroy(struct nvl_rdma_queue *queue)
{
	struct nvl_rdma_domain *domain = queue->domain;

	if (queue->sends)
		nvl_debug(NVL_DEBUG_NVME,
			  "controller %s, queue %u: %" PRIu64 " commands, %" PRIu64 " send posts, %" PRIu64
			  " receive posts, %" PRIu64 " polls that found work, %" PRIu64 " armings",
			  queue->base.ctrlr->address, queue->base.qid, queue->sends, queue->send_posts,
			  queue->receive_posts, queue->cq.polls - queue->cq.idle_polls, queue->cq.armings);
	if (queue->qp)
		rdma_destroy_qp(queue->id);
	nvl_rdma_cq_destroy(&queue->cq);
	if (queue->mr)
		ibv_dereg_mr(queue->mr);
	free(queue->commands);
	nvl_rdma_staging_close(&queue->staging);
	if (domain)
		nvl_rdma_domain_put(domain);
	/* Leave `base` as it is, because the reactor continues to queue I/O there. */
	memset(&queue->base + 1, 0, sizeof(*queue) - sizeof(queue->base));
}
