/* A connection request: checking it, choosing its reactor, and making its queue pair. */
#include "nvmf_rdma/conn.h"

#include "util/log.h"

#include <stdlib.h>

/* The receiver-not-ready retry count that means no limit. If a host never posts a receive, data_timeout_sec
 * ends the connection. */
#define RETRY_FOR_EVER 7
/* How long a host waits before it retries when the target has no receive posted. The connection manager's
 * default is 655 ms. */
#define NOT_READY_PAUSE_1280_US 14

/* The manager cannot wait for an evicted connection to go, since it has a part in that itself. So this many
 * of those may be on their way out, beyond max_connections. */
#define EVICTED_MAX 256U

struct request {
	struct nvl_rdma_transport *rdma;
	struct rdma_cm_id *id;
	struct nvl_rdma_request data;
	uint32_t reads_max;
	struct nvl_error why;
};

#define refuse(request, status, ...)                                                                         \
	(nvl_error_set(&(request)->why, EINVAL, __VA_ARGS__), NVL_REJECT_##status)

static enum nvl_rdma_reject_status check(struct request *request, const struct rdma_conn_param *param)
{
	const struct nvl_transport_opts *opts = &request->rdma->base.opts;
	const struct nvl_rdma_request *data = &request->data;

	if (!param->private_data || param->private_data_len < sizeof(*data))
		return refuse(request, LENGTH, "its private data has only %u bytes", param->private_data_len);
	memcpy(&request->data, param->private_data, sizeof(*data));
	request->reads_max = param->initiator_depth;
	if (data->recfmt)
		return refuse(request, FORMAT, "its record format %u is unknown", data->recfmt);
	if (data->qid > opts->max_io_qpairs_per_ctrlr)
		return refuse(request, QID, "its queue ID %u is above max_io_qpairs_per_ctrlr", data->qid);
	if (!data->hsqsize || data->hsqsize >= (data->qid ? opts->max_queue_depth : opts->max_aq_depth))
		return refuse(request, HSQSIZE, "its queue size %u is not from 2 to %s", data->hsqsize + 1U,
			      data->qid ? "max_queue_depth" : "max_aq_depth");
	/* HSQSIZE is 0's based and HRQSIZE is not, but old hosts send the same value in both. So equal values
	 * are accepted. */
	if (data->hrqsize < data->hsqsize)
		return refuse(request, HRQSIZE, "it has %u receives for %u commands", data->hrqsize,
			      data->hsqsize + 1U);
	if (!request->reads_max)
		return refuse(request, IRD, "it allows no RDMA reads");
	return 0;
}

static enum nvl_rdma_reject_status make_room(struct request *request, const union nvl_endpoint *peer)
{
	static const char full[] = "the transport has max_connections already, or all that memory allows";
	struct nvl_transport *transport = &request->rdma->base;
	unsigned connections = nvl_admission_count_open(transport),
		 limit = nvl_transport_max_connections(transport);
	char address[NVL_HOST_TEXT_SIZE];

	if (connections < limit)
		return 0;
	nvl_endpoint_host(peer, address);

	bool has_evicted =
		connections - limit < EVICTED_MAX ? nvl_admission_evict(transport, address, full) : false;

	return has_evicted ? 0 : refuse(request, NO_RESOURCES, "%s", full);
}

/* Returns how many entries of the completion queue a connection may need. When a queue pair fails, every
 * entry of its queues completes at once. */
static unsigned completions_of(const struct nvl_rdma_conn *conn, const struct nvl_rdma_group *group)
{
	return conn->send_depth + (group->srq ? 0 : conn->depth);
}

void nvl_rdma_count_conn(struct nvl_rdma_conn *conn, int sign)
{
	struct nvl_rdma_group *group = conn->group;

	nvl_assert_locked(&conn->group->device->rdma->lock);
	group->device->rdma->load[group->reactor->index][conn->qid != 0] += (unsigned)sign;
	group->completions_promised += (unsigned)sign * completions_of(conn, group);
}

/* Chooses the least loaded reactor, on which the queue pair then stays. Admin and I/O queues are counted
 * separately. Otherwise hosts with one of each could put all I/O queues on every second reactor. */
static struct nvl_rdma_group *choose_group(const struct nvl_rdma_device *device,
					   const struct nvl_rdma_conn *conn)
{
	struct nvl_rdma_group *best = NULL;
	unsigned least = UINT_MAX;

	for (unsigned i = 0; i < NVL_MAX_REACTORS; i++) {
		struct nvl_rdma_group *group = device->group[i];
		unsigned load = device->rdma->load[i][conn->qid != 0];

		if (group && load < least &&
		    group->completions_promised + completions_of(conn, group) <=
			    (unsigned)device->domain->limits.max_cqe) {
			best = group;
			least = load;
		}
	}
	return best;
}

static int make_queue_pair(struct nvl_rdma_conn *conn, struct nvl_error *err)
{
	struct nvl_rdma_group *group = conn->group;
	const struct nvl_rdma_domain *domain = conn->keys->domain;
	struct ibv_cq *cq = group->cq.cq;
	int needed = (int)(group->completions_promised + completions_of(conn, group));
	int error = needed > cq->cqe
			    ? ibv_resize_cq(cq, NVL_MIN(NVL_MAX(needed, 2 * cq->cqe), domain->limits.max_cqe))
			    : 0;
	struct ibv_qp_init_attr wanted = {
		.send_cq = cq,
		.recv_cq = cq,
		.srq = group->srq,
		.cap = { .max_send_wr = conn->send_depth,
			 .max_recv_wr = group->srq ? 0 : conn->depth,
			 .max_send_sge = 1,
			 .max_recv_sge = group->srq ? 0 : 2,
			 .max_inline_data = sizeof(struct nvl_cqe) },
		.qp_type = IBV_QPT_RC,
	};

	if (error)
		return nvl_rdma_fail(err, abs(error), "enlarge a completion queue (raise num_cqe)",
				     domain->name);
	if (rdma_create_qp(conn->id, domain->pd, &wanted))
		return nvl_rdma_fail(err, errno, "make a queue pair", domain->name);
	conn->verbs = conn->id->qp;
	return 0;
}

static int set_up(struct nvl_rdma_conn *conn, struct request *request, struct nvl_rdma_device *device)
{
	const struct ibv_device_attr *limits = &device->domain->limits;

	conn->id = request->id;
	conn->qid = request->data.qid;
	conn->depth = request->data.hsqsize + 1U;
	/* Stay just below a power of two, because devices round the size up to one. Work that finds the send
	 * queue full waits. */
	conn->send_depth = NVL_MAX(2 * conn->depth - 1, NVL_RDMA_REPLY_MAX);
	conn->send_depth = NVL_MIN(conn->send_depth, (uint32_t)limits->max_qp_wr);
	conn->reads_max = NVL_MIN(request->reads_max, (uint32_t)limits->max_qp_init_rd_atom);
	conn->can_invalidate = limits->device_cap_flags & IBV_DEVICE_MEM_MGT_EXTENSIONS;
	conn->flush.run = nvl_rdma_flush;
	conn->watchdog.fire = nvl_rdma_check_on_host;
	nvl_list_init(&conn->to_reply);
	nvl_list_init(&conn->to_fetch);
	nvl_list_init(&conn->on_wire);
	nvl_list_init(&conn->early);
	conn->kept = reallocarray(NULL, conn->qp.slot_count, sizeof(struct nvl_buf *));
	conn->group = choose_group(device, conn);
	if (!conn->kept)
		return nvl_fail_no_memory(&request->why);
	if (!conn->group)
		return nvl_fail(&request->why, ENOSPC,
				"the completion queues of %s are as large as they can be",
				device->domain->name);
	conn->keys = &conn->group->keys;

	int rc = nvl_rdma_is_iwarp(device->domain) ? nvl_rdma_enclose(conn, &request->why) : 0;

	return rc ? rc : make_queue_pair(conn, &request->why);
}

static union nvl_endpoint endpoint_of(const struct sockaddr *address)
{
	union nvl_endpoint at;

	memcpy(&at, address, sizeof(at)); /* librdmacm keeps it in a sockaddr_storage */
	return at;
}

static enum nvl_rdma_reject_status launch(struct request *request, struct nvl_rdma_port *port,
					  const union nvl_endpoint *peer)
{
	union nvl_endpoint local = endpoint_of(rdma_get_local_addr(request->id));
	struct nvl_rdma_device *device;

	if (nvl_rdma_device_get(request->rdma, request->id, &device, &request->why))
		return NVL_REJECT_NO_RESOURCES;
	if (request->data.hsqsize >= device->domain->limits.max_qp_wr)
		return refuse(request, HSQSIZE, "its queue is deeper than %s allows", device->domain->name);

	struct nvl_rdma_conn *conn = nvl_alloc_lines(sizeof(*conn));

	if (!conn || !nvl_qpair_init(&conn->qp, &port->base.port)) {
		free(conn);
		return refuse(request, NO_RESOURCES, "the target is out of memory");
	}
	if (set_up(conn, request, device)) {
		nvl_rdma_free_enclosure(conn->enclosure);
		free(conn->qp.slots);
		free(conn->kept);
		free(conn);
		return NVL_REJECT_NO_RESOURCES;
	}
	nvl_ip_describe(&local, &conn->qp.local);
	nvl_ip_describe(peer, &conn->qp.peer);
	nvl_endpoint_format(peer, conn->qp.name);
	request->id->context = conn;
	nvl_list_append(&device->conns, &conn->link);
	nvl_rdma_count_conn(conn, 1);
	nvl_atomic_add(request->rdma->base.connections, 1);
	nvl_admission_launch(&conn->qp, conn->group->reactor);
	return 0;
}

void nvl_rdma_reject(struct rdma_cm_id *id, enum nvl_rdma_reject_status status)
{
	struct nvl_rdma_reject data = { .sts = (uint16_t)status };

	rdma_reject(id, &data, sizeof(data));
}

bool nvl_rdma_admit(struct nvl_rdma_port *port, const struct rdma_cm_event *event)
{
	struct request request = { .rdma = nvl_rdma_of(port->base.port.transport), .id = event->id };
	union nvl_endpoint peer = endpoint_of(rdma_get_peer_addr(event->id));
	enum nvl_rdma_reject_status status = check(&request, &event->param.conn);
	char name[NVL_ENDPOINT_TEXT_SIZE];

	if (!status)
		status = make_room(&request, &peer);
	if (!status)
		status = launch(&request, port, &peer);
	if (!status)
		return true;
	nvl_warn_limited("%s: refused: %s", nvl_endpoint_format(&peer, name), request.why.message);
	nvl_rdma_reject(event->id, status);
	return false;
}

void nvl_rdma_accept(struct nvl_rdma_conn *conn)
{
	struct nvl_rdma_accept data = { .crqsize = (uint16_t)conn->depth };
	struct rdma_conn_param param = { .private_data = &data,
					 .private_data_len = sizeof(data),
					 .initiator_depth = (uint8_t)conn->reads_max,
					 .rnr_retry_count = RETRY_FOR_EVER,
					 .srq = conn->group->srq != NULL };

	nvl_assert_locked(&conn->group->device->rdma->lock);
	conn->accepted = !conn->hung_up && !rdma_accept(conn->id, &param);
	if (!conn->accepted)
		nvl_rdma_hang_up(conn);
	else if (conn->id->verbs->device->transport_type == IBV_TRANSPORT_IB) /* RoCE too */
		ibv_modify_qp(conn->verbs, &(struct ibv_qp_attr){ .min_rnr_timer = NOT_READY_PAUSE_1280_US },
			      IBV_QP_MIN_RNR_TIMER);
}
