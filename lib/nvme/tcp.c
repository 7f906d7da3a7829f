/* A controller over NVMe/TCP. */
#include "nvme/tcp.h"

#include "nvme/fabric.h"

#include <stdlib.h>

static int tcp_connect_queue(struct nvl_nvme_queue *queue, struct nvl_error *err)
{
	struct nvl_fabric *tcp = nvl_fabric_of(queue->ctrlr);
	const struct nvl_sock_config *config = &tcp->sockets->config;
	uint8_t digests = (tcp->remote.hdgst ? NVL_PDU_HDGST : 0) | (tcp->remote.ddgst ? NVL_PDU_DDGST : 0);
	struct nvl_tls *tls = NULL;
	int fd = tcp->remote.tls_key ? nvl_host_connect_tls(queue->ctrlr, &tls, err)
				     : nvl_sock_connect(&tcp->how, &config->opts[config->default_kind], err);
	int rc =
		fd < 0 ? fd
		       : nvl_host_handshake(nvl_host_conn_of(queue), fd, tls, digests, tcp->how.timeout, err);

	return rc ? rc : nvl_fabric_send_connect(queue, err);
}

/* The I/O queues are frozen by now, so none of their sockets is in a reactor's group. */
static void tcp_close(struct nvl_nvme_ctrlr *ctrlr)
{
	for (unsigned i = 0; i < ctrlr->queue_count; i++)
		nvl_host_leave(ctrlr->queues[i]);
	nvl_host_leave(ctrlr->admin);
	for (unsigned i = 0; i < ctrlr->queue_count; i++)
		nvl_host_await_sends(ctrlr->queues[i]);
}

static int tcp_watched_fd(struct nvl_nvme_ctrlr *ctrlr)
{
	return nvl_host_conn_of(ctrlr->admin)->sock.fd;
}

static int tcp_disconnect_queue(struct nvl_nvme_queue *queue)
{
	nvl_host_leave(queue);
	nvl_host_await_sends(queue);
	return 0;
}

static void tcp_free_queue(struct nvl_nvme_queue *queue)
{
	free(nvl_host_conn_of(queue));
}

static void tcp_enter(struct nvl_nvme_queue *queue)
{
	nvl_host_enter(nvl_host_conn_of(queue), nvl_fabric_of(queue->ctrlr)->sockets);
}

/* There is nothing to do: the socket group sends all commands of a turn together, at the end of the turn. */
static void tcp_ring(NVL_UNUSED struct nvl_nvme_queue *queue)
{
}

const struct nvl_fabric_kind nvl_tcp_fabric = {
.ctrlr_size = sizeof(struct nvl_fabric),
.transport = {
	.is_fabric = true,
	.read32 = nvl_fabric_read32,
	.write32 = nvl_fabric_write32,
	.open = nvl_fabric_open,
	.close = tcp_close,
	.watched_fd = tcp_watched_fd,
	.alloc_queue = nvl_host_alloc_queue,
	.connect_queue = tcp_connect_queue,
	.disconnect_queue = tcp_disconnect_queue,
	.free_queue = tcp_free_queue,
	.enter = tcp_enter,
	.leave = nvl_host_leave,
	.submit = nvl_host_submit,
	.ring = tcp_ring,
	.reap = nvl_host_reap,
},
};
