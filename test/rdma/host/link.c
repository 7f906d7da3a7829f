#include "link.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PATIENCE_MS 60000
#define RETRY_FOR_EVER 7

struct destination destination;

void give_up(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	fputs("rdma_host: ", stderr);
	vfprintf(stderr, format, arguments);
	fputc('\n', stderr);
	va_end(arguments);
	exit(1);
}

struct offer good_offer(uint16_t qid, uint16_t cntlid)
{
	return (struct offer){
		.request = { .qid = qid,
			     .hrqsize = QUEUE_SIZE + 1,
			     .hsqsize = QUEUE_SIZE - 1,
			     .cntlid = cntlid },
		.length = sizeof(struct nvl_rdma_request),
		.responder_resources = 16,
	};
}

static struct rdma_cm_event *next_event(struct link *link)
{
	struct pollfd ready = { .fd = link->events->fd, .events = POLLIN };
	struct rdma_cm_event *event;

	CHECK(poll(&ready, 1, PATIENCE_MS) == 1, "the connection manager has nothing to say");
	CHECK(!rdma_get_cm_event(link->events, &event), "rdma_get_cm_event: %m");
	return event;
}

static void expect_event(struct link *link, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = next_event(link);

	CHECK(event->event == type, "got %s, not %s", rdma_event_str(event->event), rdma_event_str(type));
	rdma_ack_cm_event(event);
}

static void resolve(struct link *link)
{
	struct addrinfo *found, hints = { .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV };

	CHECK(!getaddrinfo(destination.address, destination.port, &hints, &found), "bad address or port");
	link->events = rdma_create_event_channel();
	CHECK(link->events && !rdma_create_id(link->events, &link->id, NULL, RDMA_PS_TCP), "no ID: %m");
	CHECK(!rdma_resolve_addr(link->id, NULL, found->ai_addr, PATIENCE_MS), "rdma_resolve_addr: %m");
	freeaddrinfo(found);
	expect_event(link, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(link->id, PATIENCE_MS), "rdma_resolve_route: %m");
	expect_event(link, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static void make_queue_pair(struct link *link)
{
	link->completions = ibv_create_comp_channel(link->id->verbs);
	CHECK(link->completions && !fcntl(link->completions->fd, F_SETFL, O_NONBLOCK), "no channel: %m");
	link->cq = ibv_create_cq(link->id->verbs, 4 * SLOTS, NULL, link->completions, 0);

	struct ibv_qp_init_attr attributes = {
		.send_cq = link->cq,
		.recv_cq = link->cq,
		.cap = { .max_send_wr = 2 * SLOTS,
			 .max_recv_wr = SLOTS,
			 .max_send_sge = 1,
			 .max_recv_sge = 1 },
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = 1,
	};

	CHECK(link->cq && !rdma_create_qp(link->id, NULL, &attributes), "no queue pair: %m");
}

static void post_receive(struct link *link, uint64_t slot)
{
	struct ibv_sge sge = { (uintptr_t)&link->memory->response[slot], sizeof(struct nvl_cqe),
			       link->mr->lkey };
	struct ibv_recv_wr *refused, request = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 };

	CHECK(!ibv_post_recv(link->id->qp, &request, &refused), "cannot post a receive");
}

static void give_memory(struct link *link, unsigned receives)
{
	link->memory = calloc(1, sizeof(*link->memory));
	CHECK(link->memory, "no memory");
	link->mr = ibv_reg_mr(link->id->pd, link->memory, sizeof(*link->memory),
			      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
				      IBV_ACCESS_MW_BIND);
	CHECK(link->mr, "ibv_reg_mr: %m");
	for (unsigned slot = 0; slot < receives; slot++)
		post_receive(link, slot);
}

static unsigned take_answer(struct link *link)
{
	struct rdma_cm_event *event = next_event(link);
	const struct rdma_conn_param *answer = &event->param.conn;
	struct nvl_rdma_reject reject = { 0 };

	if (event->event == RDMA_CM_EVENT_ESTABLISHED) {
		CHECK(answer->private_data_len >= sizeof(link->accepted), "the accept has no private data");
		memcpy(&link->accepted, answer->private_data, sizeof(link->accepted));
	} else {
		CHECK(event->event == RDMA_CM_EVENT_REJECTED, "got %s", rdma_event_str(event->event));
		CHECK(answer->private_data_len >= sizeof(reject), "the reject has no private data");
		memcpy(&reject, answer->private_data, sizeof(reject));
		CHECK(!reject.recfmt && reject.sts, "rejected for reason %d, with no status", event->status);
	}
	rdma_ack_cm_event(event);
	return reject.sts;
}

unsigned link_open(struct link *link, const struct offer *offer, unsigned receives)
{
	struct rdma_conn_param parameters = {
		.private_data = &offer->request,
		.private_data_len = offer->length,
		.responder_resources = offer->responder_resources,
		.retry_count = RETRY_FOR_EVER,
		.rnr_retry_count = RETRY_FOR_EVER,
	};

	*link = (struct link){ .posts_no_receives = !receives };
	resolve(link);
	make_queue_pair(link);
	CHECK(!rdma_connect(link->id, &parameters), "rdma_connect: %m");

	unsigned status = take_answer(link);

	if (!status)
		give_memory(link, NVL_MAX(receives, 1U));
	return status;
}

void link_close(struct link *link)
{
	rdma_disconnect(link->id);
	rdma_destroy_qp(link->id);
	if (link->mr)
		ibv_dereg_mr(link->mr);
	ibv_destroy_cq(link->cq);
	ibv_destroy_comp_channel(link->completions);
	rdma_destroy_id(link->id);
	rdma_destroy_event_channel(link->events);
	free(link->memory);
}

void link_send(struct link *link, unsigned slot, size_t length)
{
	struct ibv_sge sge = { (uintptr_t)&link->memory->capsule[slot], (uint32_t)length, link->mr->lkey };
	struct ibv_send_wr *refused, request = {
		.wr_id = NO_RECEIVE, .sg_list = &sge, .num_sge = !!length, .opcode = IBV_WR_SEND
	};

	/* If the queue pair has failed, link_receive says so. */
	ibv_post_send(link->id->qp, &request, &refused);
}

/* False if the connection manager has news instead. */
static bool next_completion(struct link *link, struct ibv_wc *done)
{
	struct pollfd ready[] = { { link->completions->fd, POLLIN }, { link->events->fd, POLLIN } };
	struct ibv_cq *cq;
	void *context;

	while (ibv_poll_cq(link->cq, 1, done) != 1) {
		if (ready[1].revents)
			return false;
		ibv_req_notify_cq(link->cq, 0);
		if (ibv_poll_cq(link->cq, 1, done) == 1)
			break;
		CHECK(poll(ready, 2, PATIENCE_MS) > 0, "the target neither answers nor disconnects");
		if (!ibv_get_cq_event(link->completions, &cq, &context))
			ibv_ack_cq_events(cq, 1);
	}
	return true;
}

int link_receive(struct link *link)
{
	struct ibv_wc done;

	do {
		if (!next_completion(link, &done) || done.status != IBV_WC_SUCCESS)
			return LINK_ENDED;
	} while (done.wr_id == NO_RECEIVE);
	CHECK(done.byte_len == sizeof(link->last), "a response has %u bytes", done.byte_len);
	link->last = link->memory->response[done.wr_id];
	/* Soft-RoCE sets the kernel's bit for it, which is not IBV_WC_WITH_INV. */
	link->invalidated = done.wc_flags ? done.invalidated_rkey : 0;
	if (!link->posts_no_receives)
		post_receive(link, done.wr_id);
	return link->last.status >> 1 & NVL_SC_MASK;
}

void link_await_end(struct link *link)
{
	expect_event(link, RDMA_CM_EVENT_DISCONNECTED);
}

struct nvl_keyed_sgl link_keyed(const struct link *link, size_t offset, size_t length)
{
	return (struct nvl_keyed_sgl){ (uintptr_t)link->memory->data + offset, length, link->mr->rkey,
				       NVL_SGL_KEYED };
}

struct ibv_mw *link_bind_window(struct link *link, uint32_t *key)
{
	struct ibv_mw *window = ibv_alloc_mw(link->id->pd, IBV_MW_TYPE_2);

	CHECK(window, "ibv_alloc_mw: %m");
	*key = ibv_inc_rkey(window->rkey);

	struct ibv_send_wr *refused, request = {
		.wr_id = NO_RECEIVE,
		.opcode = IBV_WR_BIND_MW,
		.bind_mw = { window,
			     *key,
			     { link->mr, (uintptr_t)link->memory->data, DATA_SIZE,
			       IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE } },
	};

	CHECK(!ibv_post_send(link->id->qp, &request, &refused), "cannot bind a window");
	return window;
}
