/* Makes and ends the RDMA connections of a remote controller.
 *
 * The connections share one event channel of the connection manager. Its events are read by whichever thread
 * is polling a queue synchronously. */
#include "nvme/fabric.h"

#include "nvme/own_stalls.h"
#include "nvme/rdma_queue.h"
#include "spec/rdma.h"
#include "util/wait.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* The largest value that the retry fields hold. As the receiver-not-ready retry count, it means no limit. */
#define RETRIES 7

/* The connection manager's event for one step of connecting. */
struct outcome {
	bool is_known;
	enum rdma_cm_event_type type;
	int status;
	struct nvl_rdma_reject reject;
};

struct rdma_ctrlr {
	struct nvl_fabric fabric;
	struct rdma_event_channel *events;
	int epoll_fd; /* watches `events` and the admin queue; valid while `events` is set */
	struct rdma_cm_id *connecting;
	struct outcome outcome;
};

static struct rdma_ctrlr *rdma_of(struct nvl_nvme_ctrlr *ctrlr)
{
	return nvl_container_of(ctrlr, struct rdma_ctrlr, fabric.base);
}

static void take_event(struct rdma_ctrlr *rdma, const struct rdma_cm_event *event)
{
	struct nvl_nvme_ctrlr *ctrlr = &rdma->fabric.base;
	const struct rdma_conn_param *peer = &event->param.conn;

	if (event->id == rdma->connecting && !rdma->outcome.is_known) {
		rdma->outcome =
			(struct outcome){ .is_known = true, .type = event->event, .status = event->status };
		if (event->event == RDMA_CM_EVENT_REJECTED && peer->private_data &&
		    peer->private_data_len >= sizeof(rdma->outcome.reject))
			memcpy(&rdma->outcome.reject, peer->private_data, sizeof(rdma->outcome.reject));
	} else if (event->event == RDMA_CM_EVENT_DEVICE_REMOVAL) {
		nvl_nvme_report_link_error(ctrlr, "the RDMA device has been removed");
	} else if (event->event == RDMA_CM_EVENT_ADDR_CHANGE) {
		nvl_nvme_report_link_error(ctrlr, "the local address has moved to another port");
	} else {
		nvl_nvme_report_link_error(ctrlr, "it closed the connection");
	}
}

static void take_events(struct rdma_ctrlr *rdma)
{
	struct rdma_cm_event *event;

	while (rdma->events && !rdma_get_cm_event(rdma->events, &event)) {
		take_event(rdma, event);
		rdma_ack_cm_event(event);
	}
}

static const char *explain_rejection(uint16_t status)
{
	static const char *const reasons[] = {
		[NVL_REJECT_LENGTH] = "the private data has a wrong length",
		[NVL_REJECT_FORMAT] = "it does not know the format of the private data",
		[NVL_REJECT_QID] = "the queue's ID is not valid",
		[NVL_REJECT_HSQSIZE] = "the send queue's size is not valid; try a lower io_queue_size",
		[NVL_REJECT_HRQSIZE] = "the receive queue's size is not valid; try a lower io_queue_size",
		[NVL_REJECT_NO_RESOURCES] = "it has no resources for another queue",
		[NVL_REJECT_IRD] = "it cannot work with this host's limit on incoming reads",
		[NVL_REJECT_ORD] = "it cannot work with this host's limit on outgoing reads",
		[NVL_REJECT_CNTLID] = "the controller's ID is not valid",
	};

	return status < NVL_COUNT(reasons) ? reasons[status] : "its reason is unknown";
}

static int fail_to_connect(struct rdma_ctrlr *rdma, enum rdma_cm_event_type step, int error,
			   struct nvl_error *err)
{
	char name[NVL_ENDPOINT_TEXT_SIZE];

	return nvl_fail(err, error, "cannot connect to %s over RDMA: %m; %s",
			nvl_endpoint_format(&rdma->fabric.how.to, name),
			step == RDMA_CM_EVENT_ESTABLISHED
				? "is a target listening there?"
				: "does the route to it lead through an RDMA device? See: rdma link");
}

/* Takes the connection manager's events. Returns whether the wait for the current step is over. */
static bool poll_step(struct rdma_ctrlr *rdma)
{
	struct nvl_nvme_ctrlr *ctrlr = &rdma->fabric.base;

	take_events(rdma);
	return rdma->outcome.is_known || nvl_load(ctrlr->link.error) || nvl_nvme_is_cancelled(ctrlr);
}

/* Waits for the event that ends one step of connecting. `begun` is the result of the call that began the
 * step. */
static int await(struct rdma_ctrlr *rdma, int begun, enum rdma_cm_event_type wanted, struct nvl_error *err)
{
	struct nvl_nvme_ctrlr *ctrlr = &rdma->fabric.base;
	const struct outcome *outcome = &rdma->outcome;

	if (begun)
		return fail_to_connect(rdma, wanted, errno, err);
	rdma->outcome = (struct outcome){ 0 };
	nvl_nvme_wait_until(&rdma->fabric.base, poll_step(rdma), rdma->fabric.how.timeout);
	if (outcome->reject.sts)
		return nvl_fail(err, ECONNREFUSED, "%s rejected the connection with status %u: %s",
				ctrlr->address, outcome->reject.sts, explain_rejection(outcome->reject.sts));
	if (nvl_load(ctrlr->link.error))
		return nvl_fail(err, ECONNABORTED, "cannot connect to %s: %s", ctrlr->address,
				nvl_load(ctrlr->link.error));
	if (!outcome->is_known)
		return fail_to_connect(rdma, wanted, ETIMEDOUT, err);
	if (outcome->type == wanted)
		return 0;
	if (outcome->type == RDMA_CM_EVENT_REJECTED)
		return fail_to_connect(rdma, wanted, ECONNREFUSED, err);
	return fail_to_connect(rdma, wanted, outcome->status < 0 ? -outcome->status : ECONNABORTED, err);
}

static int find_route(struct rdma_ctrlr *rdma, struct rdma_cm_id *id, struct nvl_error *err)
{
	struct nvl_connecting *how = &rdma->fabric.how;
	int timeout_ms = (int)NVL_MAX(how->timeout / MSEC, 1);

	if (how->from.any.sa_family && rdma_bind_addr(id, &how->from.any))
		return nvl_fail(err, errno,
				"cannot connect from hostaddr %s: %m; it must be an RDMA device's",
				rdma->fabric.remote.hostaddr);

	int rc = await(rdma, rdma_resolve_addr(id, NULL, &how->to.any, timeout_ms),
		       RDMA_CM_EVENT_ADDR_RESOLVED, err);

	return rc ? rc : await(rdma, rdma_resolve_route(id, timeout_ms), RDMA_CM_EVENT_ROUTE_RESOLVED, err);
}

static int establish(struct rdma_ctrlr *rdma, struct nvl_rdma_queue *queue, struct nvl_error *err)
{
	struct nvl_rdma_request request = { .qid = queue->base.qid,
					    .hrqsize = queue->base.entries,
					    .hsqsize = queue->base.entries - 1,
					    .cntlid = queue->base.qid ? rdma->fabric.identity.cntlid : 0 };
	struct rdma_conn_param param = {
		.private_data = &request,
		.private_data_len = sizeof(request),
		/* librdmacm takes UINT8_MAX to mean the device's maximum. */
		.responder_resources = (uint8_t)NVL_MIN(queue->domain->limits.max_qp_rd_atom, UINT8_MAX - 1),
		.flow_control = 1,
		.retry_count = RETRIES,
		.rnr_retry_count = RETRIES,
	};

	return await(rdma, rdma_connect(queue->id, &param), RDMA_CM_EVENT_ESTABLISHED, err);
}

static int watch(struct rdma_ctrlr *rdma, int fd, struct nvl_error *err)
{
	if (rdma->epoll_fd < 0 || fcntl(fd, F_SETFL, O_NONBLOCK) ||
	    nvl_epoll_change(rdma->epoll_fd, EPOLL_CTL_ADD, fd, EPOLLIN))
		return nvl_fail(err, errno, "cannot watch controller %s: %m", rdma->fabric.base.address);
	return 0;
}

static int open_events(struct rdma_ctrlr *rdma, struct nvl_error *err)
{
	int rc = nvl_rdma_check_devices(err);

	if (rc)
		return rc;
	rdma->events = rdma_create_event_channel();
	if (!rdma->events)
		return nvl_fail(err, errno, "cannot open the RDMA connection manager: %m");
	nvl_rdma_watch_idle_devices();
	rdma->epoll_fd = nvl_epoll_create();
	return watch(rdma, rdma->events->fd, err);
}

/* After a failure the caller closes the controller, which frees whatever was made here. */
static int connect_queue(struct nvl_nvme_queue *base, struct nvl_error *err)
{
	struct rdma_ctrlr *rdma = rdma_of(base->ctrlr);
	struct nvl_rdma_queue *queue = nvl_rdma_queue_of(base);
	int rc = base->qid ? 0 : open_events(rdma, err);

	if (rc)
		return rc;
	if (rdma_create_id(rdma->events, &queue->id, NULL, RDMA_PS_TCP))
		return nvl_fail(err, errno, "cannot begin an RDMA connection: %m");
	rdma->connecting = queue->id;
	rc = find_route(rdma, queue->id, err);
	if (!rc)
		rc = nvl_rdma_queue_build(queue, err);
	if (!rc && !base->qid)
		rc = watch(rdma, queue->cq.channel->fd, err);
	if (!rc)
		rc = establish(rdma, queue, err);
	rdma->connecting = NULL;
	return rc ? rc : nvl_fabric_send_connect(base, err);
}

static int disconnect_queue(struct nvl_nvme_queue *base)
{
	struct nvl_rdma_queue *queue = nvl_rdma_queue_of(base);
	struct rdma_cm_id *id = queue->id;

	if (!id)
		return 0;
	if (queue->qp)
		rdma_disconnect(id);
	nvl_rdma_queue_destroy(queue);
	rdma_destroy_id(id);
	return 0;
}

static void do_nothing(NVL_UNUSED struct nvl_nvme_queue *queue, NVL_UNUSED uint64_t now, NVL_UNUSED void *arg)
{
}

/* Releases every resource of the RDMA device, so that the kernel need not wait for nvlane when the device is
 * removed. */
static void close_ctrlr(struct nvl_nvme_ctrlr *ctrlr)
{
	struct rdma_ctrlr *rdma = rdma_of(ctrlr);

	/* A completion queue may be destroyed only after its reactor has begun another turn, so visit each
	 * reactor once more. When the monitor has been stopped, that extra visit has already happened. */
	if (ctrlr->monitor.user && ctrlr->queue_count && nvl_rdma_queue_of(ctrlr->queues[0])->id)
		nvl_nvme_visit(ctrlr, do_nothing, NULL);
	for (unsigned i = 0; i < ctrlr->queue_count; i++)
		disconnect_queue(ctrlr->queues[i]);
	disconnect_queue(ctrlr->admin);
	if (rdma->events) {
		if (rdma->epoll_fd >= 0)
			close(rdma->epoll_fd);
		rdma_destroy_event_channel(rdma->events);
		rdma->events = NULL;
	}
	nvl_rdma_watch_idle_devices();
}

static int watched_fd(struct nvl_nvme_ctrlr *ctrlr)
{
	if (!nvl_rdma_cq_begin_wait(&nvl_rdma_queue_of(ctrlr->admin)->cq))
		nvl_nvme_wake_monitor(ctrlr);
	return rdma_of(ctrlr)->epoll_fd;
}

static unsigned reap(struct nvl_nvme_queue *base, struct nvl_cqe *cqes, unsigned room)
{
	struct nvl_rdma_queue *queue = nvl_rdma_queue_of(base);

	/* Read the connection manager's events before the completions, so that a response that arrived before
	 * a disconnection is not missed. */
	if (unlikely(!queue->on_reactor)) {
		take_events(rdma_of(base->ctrlr));
		nvl_rdma_queue_pump(queue);
	}
	return nvl_rdma_queue_reap(base, cqes, room);
}

static struct nvl_nvme_queue *alloc_queue(struct nvl_nvme_ctrlr *ctrlr, uint16_t qid, uint16_t entries,
					  NVL_UNUSED int node)
{
	struct nvl_rdma_queue *queue = nvl_alloc_lines(sizeof(*queue));

	if (!queue)
		return NULL;
	queue->base = (struct nvl_nvme_queue){
		.ctrlr = ctrlr, .transport = ctrlr->transport, .qid = qid, .entries = entries
	};
	return &queue->base;
}

static void free_queue(struct nvl_nvme_queue *base)
{
	free(nvl_rdma_queue_of(base));
}

const struct nvl_fabric_kind nvl_rdma_fabric = {
	.ctrlr_size = sizeof(struct rdma_ctrlr),
	.transport = {
		.is_fabric = true,
		.read32 = nvl_fabric_read32,
		.write32 = nvl_fabric_write32,
		.open = nvl_fabric_open,
		.close = close_ctrlr,
		.watched_fd = watched_fd,
		.alloc_queue = alloc_queue,
		.connect_queue = connect_queue,
		.disconnect_queue = disconnect_queue,
		.free_queue = free_queue,
		.enter = nvl_rdma_queue_enter,
		.leave = nvl_rdma_queue_leave,
		.submit = nvl_rdma_queue_submit,
		.ring = nvl_rdma_queue_ring,
		.reap = reap,
	},
};
