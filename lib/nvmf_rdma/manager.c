/* The manager: listening, and the thread that takes the events of connections and devices. */
#include "nvmf_rdma/conn.h"

#include "env/env.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/wait.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define CAPSULE_DATA_MAX (128 * KIB)
#define WATCHED_MAX 258
#define EVENTS_A_ROUND 64
#define BUSY_PERIOD_MS 10
#define RETRY_PERIOD_MS 1000

static int open_port(struct nvl_rdma_transport *rdma, struct nvl_rdma_port *port, struct nvl_error *err)
{
	struct nvl_rdma_device *device;
	char name[NVL_ENDPOINT_TEXT_SIZE];
	struct rdma_cm_id *id;
	int rc = 0;

	nvl_endpoint_format(&port->base.at, name);
	if (rdma_create_id(rdma->channel, &id, port, RDMA_PS_TCP))
		return nvl_fail(err, errno, "cannot listen on %s: %m", name);
	rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &(int){ 1 }, sizeof(int));
	if (rdma_bind_addr(id, &port->base.at.any) || rdma_listen(id, (int)rdma->opts.acceptor_backlog))
		rc = nvl_fail(
			err, errno, "cannot listen on %s for RDMA: %m; %s", name,
			errno == EADDRINUSE
				? "another program, or a listener on the wildcard address, has that port"
				: "it must be an address of an interface that 'rdma link' shows");
	else if (id->verbs)
		rc = nvl_rdma_device_get(rdma, id, &device, err);
	else if (!port->base.port.wildcard)
		rc = nvl_fail(err, ENODEV, "cannot listen on %s for RDMA: no RDMA device has that address",
			      name);
	if (rc)
		rdma_destroy_id(id);
	else
		port->id = id;
	return rc;
}

static void close_port(struct nvl_rdma_port *port)
{
	if (port->id)
		rdma_destroy_id(port->id);
	port->id = NULL;
}

int nvl_rdma_listen(struct nvl_port *base, struct nvl_error *err)
{
	struct nvl_rdma_port *port = nvl_container_of(base, struct nvl_rdma_port, base.port);
	struct nvl_rdma_transport *rdma = nvl_rdma_of(base->transport);

	pthread_mutex_lock(&rdma->lock);

	int rc = open_port(rdma, port, err);

	if (!rc)
		nvl_list_append(&rdma->ports, &port->link);
	pthread_mutex_unlock(&rdma->lock);
	eventfd_write(rdma->mailbox.wake_fd, 1); /* there may be a new device to watch */
	return rc;
}

void nvl_rdma_unlisten(struct nvl_port *base)
{
	struct nvl_rdma_port *port = nvl_container_of(base, struct nvl_rdma_port, base.port);
	struct nvl_rdma_transport *rdma = nvl_rdma_of(base->transport);

	pthread_mutex_lock(&rdma->lock);
	close_port(port);
	nvl_list_remove(&port->link);
	pthread_mutex_unlock(&rdma->lock);
}

static void lose_device(struct nvl_rdma_transport *rdma, const struct ibv_context *verbs, const char *how)
{
	nvl_list_for_each(port, &rdma->ports, struct nvl_rdma_port, link)
		if (port->id && port->id->verbs == verbs)
			close_port(port);
	nvl_list_for_each(device, &rdma->devices, struct nvl_rdma_device, link) {
		if (device->domain->verbs != verbs || device->is_lost)
			continue;
		nvl_warn("the RDMA device %s %s; its connections end, and its listeners wait for it",
			 device->domain->name, how);
		device->is_lost = true;
		nvl_list_for_each(conn, &device->conns, struct nvl_rdma_conn, link)
			nvl_rdma_hang_up(conn);
	}
}

static struct nvl_rdma_port *find_port(struct nvl_rdma_transport *rdma, const struct rdma_cm_id *id)
{
	nvl_list_for_each(port, &rdma->ports, struct nvl_rdma_port, link)
		if (port->id == id)
			return port;
	return NULL;
}

/* The event is acknowledged early, because an ID cannot be destroyed while it has an unacknowledged event. */
static void take_event(struct nvl_rdma_transport *rdma, struct rdma_cm_event *event)
{
	enum rdma_cm_event_type type = event->event;
	struct rdma_cm_id *id = event->id;
	bool refused = false;

	if (type == RDMA_CM_EVENT_CONNECT_REQUEST)
		refused = !nvl_rdma_admit(event->listen_id->context, event);
	rdma_ack_cm_event(event);
	if (refused)
		rdma_destroy_id(id);
	if (type == RDMA_CM_EVENT_CONNECT_REQUEST || type == RDMA_CM_EVENT_ESTABLISHED)
		return;

	struct nvl_rdma_port *port = find_port(rdma, id);

	if (type == RDMA_CM_EVENT_DEVICE_REMOVAL && id->verbs)
		lose_device(rdma, id->verbs, "has been removed");
	else if (port) /* its address has moved */
		close_port(port);
	else if (id->context) /* a removal ID has no context */
		nvl_rdma_hang_up(id->context);
}

/* The initiator may use the same device, so `qp` may be one of its queue pairs and already destroyed. The
 * pointer is therefore compared, and never dereferenced. */
static void take_queue_pair_event(struct nvl_rdma_device *device, const struct ibv_qp *qp, bool took_last)
{
	nvl_list_for_each(conn, &device->conns, struct nvl_rdma_conn, link) {
		if (conn->verbs != qp)
			continue;
		conn->took_last_receive |= took_last;
		nvl_rdma_hang_up(conn);
		if (took_last && conn->drain_at)
			nvl_rdma_begin_drain(conn);
	}
}

static bool is_ours(const struct nvl_rdma_device *device, const void *queue)
{
	for (unsigned i = 0; i < NVL_MAX_REACTORS; i++)
		if (device->group[i] && (queue == device->group[i]->cq.cq || queue == device->group[i]->srq))
			return true;
	return false;
}

static void take_device_event(struct nvl_rdma_device *device, const struct ibv_async_event *event)
{
	enum ibv_event_type type = event->event_type;

	if (type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR || type == IBV_EVENT_QP_ACCESS_ERR ||
	    type == IBV_EVENT_QP_LAST_WQE_REACHED)
		take_queue_pair_event(device, event->element.qp, type == IBV_EVENT_QP_LAST_WQE_REACHED);
	else if (type == IBV_EVENT_DEVICE_FATAL ||
		 (type == IBV_EVENT_CQ_ERR && is_ours(device, event->element.cq)) ||
		 (type == IBV_EVENT_SRQ_ERR && is_ours(device, event->element.srq)))
		lose_device(device->rdma, device->domain->verbs, "has failed");
	else if (type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_PORT_ACTIVE)
		nvl_log_limited(NVL_LOG_NOTICE, "port %d of the RDMA device %s is %s",
				event->element.port_num, device->domain->name,
				type == IBV_EVENT_PORT_ERR ? "down" : "up");
}

static void poll_device_events(struct nvl_rdma_device *device)
{
	struct ibv_context *verbs = device->domain->verbs;
	struct pollfd events = { .fd = verbs->async_fd, .events = POLLIN };
	struct ibv_async_event event;

	for (int i = 0; i < EVENTS_A_ROUND && !device->is_lost && poll(&events, 1, 0) > 0; i++) {
		if (ibv_get_async_event(verbs, &event)) {
			if (errno != EAGAIN)
				lose_device(device->rdma, verbs, "has been removed");
			break;
		}
		ibv_ack_async_event(&event);
		take_device_event(device, &event);
	}
	if (device->is_lost && nvl_list_empty(&device->conns)) {
		nvl_rdma_device_close(device);
		nvl_rdma_forget_removed_devices();
	}
}

/* Returns whether some port is still without its device. */
static bool retry_ports(struct nvl_rdma_transport *rdma, uint64_t now)
{
	bool is_due = now >= rdma->next_retry, waiting = false;
	char name[NVL_ENDPOINT_TEXT_SIZE];
	struct nvl_error err;

	nvl_list_for_each(port, &rdma->ports, struct nvl_rdma_port, link) {
		if (!port->id && is_due) {
			int rc = open_port(rdma, port, &err);

			if (!rc)
				nvl_notice("listening on %s for RDMA again",
					   nvl_endpoint_format(&port->base.at, name));
		}
		waiting |= !port->id;
	}
	if (is_due && waiting)
		rdma->next_retry = now + RETRY_PERIOD_MS * MSEC / 2;
	return waiting;
}

/* Does one round of the manager's work. Returns how long the thread may sleep, in milliseconds, or -1 for no
 * limit. */
static int do_round(struct nvl_rdma_transport *rdma)
{
	struct rdma_cm_event *event;

	nvl_mailbox_deliver(&rdma->mailbox);
	for (int i = 0; i < EVENTS_A_ROUND && !rdma_get_cm_event(rdma->channel, &event); i++)
		take_event(rdma, event);
	nvl_list_for_each(device, &rdma->devices, struct nvl_rdma_device, link)
		poll_device_events(device);
	if (!nvl_acceptor_is_holding(rdma->env.acceptor))
		nvl_list_drain(conn, &rdma->unaccepted, struct nvl_rdma_conn, wait_link)
			nvl_rdma_accept(conn);

	uint64_t now = nvl_clock_now();
	bool ports_wait = retry_ports(rdma, now);

	nvl_list_for_each(conn, &rdma->disconnecting, struct nvl_rdma_conn, wait_link)
		if (conn->drain_at <= now)
			nvl_rdma_begin_drain(conn);
	if (!nvl_list_empty(&rdma->unaccepted) || !nvl_list_empty(&rdma->disconnecting))
		return BUSY_PERIOD_MS;
	return ports_wait ? RETRY_PERIOD_MS : -1;
}

static void *run_manager(void *arg)
{
	struct nvl_rdma_transport *rdma = arg;

	while (!nvl_load(rdma->stopping)) {
		struct pollfd fds[WATCHED_MAX] = { { rdma->mailbox.wake_fd, POLLIN },
						   { rdma->channel->fd, POLLIN } };
		unsigned count = 2;

		pthread_mutex_lock(&rdma->lock);

		int timeout = do_round(rdma);

		nvl_list_for_each(device, &rdma->devices, struct nvl_rdma_device, link)
			if (!device->is_lost && count < WATCHED_MAX)
				fds[count++] = (struct pollfd){ device->domain->verbs->async_fd, POLLIN };
		pthread_mutex_unlock(&rdma->lock);
		if (nvl_mailbox_begin_sleep(&rdma->mailbox))
			nvl_wait(fds, count, nvl_timeout_of_ms(timeout));
		nvl_mailbox_end_sleep(&rdma->mailbox, fds[0].revents);
	}
	return NULL;
}

static void close_descriptors(struct nvl_rdma_transport *rdma)
{
	if (rdma->channel)
		rdma_destroy_event_channel(rdma->channel);
	if (rdma->mailbox.wake_fd >= 0)
		close(rdma->mailbox.wake_fd);
}

static int start(struct nvl_rdma_transport *rdma, struct nvl_error *err)
{
	int rc = nvl_rdma_check_devices(err);

	if (rc)
		return rc;
	rdma->channel = rdma_create_event_channel();
	rdma->mailbox.wake_fd = rdma->channel ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
	if (rdma->mailbox.wake_fd < 0 || fcntl(rdma->channel->fd, F_SETFL, O_NONBLOCK))
		rc = -errno;
	else
		rc = nvl_env_start_thread(&rdma->thread, "nvl-rdma", run_manager, rdma);
	if (!rc)
		return 0;
	close_descriptors(rdma);
	return nvl_fail(err, -rc, "cannot start RDMA's connection manager: %m");
}

int nvl_rdma_create(const struct nvl_ip_env *env, const struct nvl_transport_opts *common,
		    const struct nvl_rdma_opts *opts, struct nvl_transport **out, struct nvl_error *err)
{
	if (common->in_capsule_data_size > CAPSULE_DATA_MAX)
		return nvl_fail(
			err, EINVAL,
			"in_capsule_data_size %u is above RDMA's %u, since every receive takes as much",
			common->in_capsule_data_size, CAPSULE_DATA_MAX);

	struct nvl_rdma_transport *rdma = nvl_alloc_lines(sizeof(*rdma));

	if (!rdma)
		return nvl_fail_no_memory(err);
	*rdma = (struct nvl_rdma_transport){
		.base = { .ops = &nvl_rdma_ops, .nvmf = env->nvmf, .opts = *common },
		.opts = *opts,
		.env = *env,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.devices_lock = PTHREAD_MUTEX_INITIALIZER
	};
	nvl_admission_init(&rdma->base.admission);
	nvl_list_init(&rdma->ports);
	nvl_list_init(&rdma->devices);
	nvl_list_init(&rdma->unaccepted);
	nvl_list_init(&rdma->disconnecting);

	int rc = env->nvmf->reactors->count ? start(rdma, err) : 0;

	if (rc)
		free(rdma);
	else
		*out = &rdma->base;
	return rc;
}

void nvl_rdma_stop(struct nvl_transport *transport)
{
	struct nvl_rdma_transport *rdma = nvl_rdma_of(transport);

	if (!rdma->channel)
		return;
	nvl_store(rdma->stopping, true);
	eventfd_write(rdma->mailbox.wake_fd, 1);
	pthread_join(rdma->thread, NULL);
	if (nvl_load(transport->connections))
		return;
	nvl_list_for_each(device, &rdma->devices, struct nvl_rdma_device, link)
		nvl_rdma_device_close(device);
	close_descriptors(rdma);
}
