/* A controller over NVMe/TCP: Connect, and properties in place of registers. */
#include "nvme/tcp.h"

#include "sock/connect.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define CONNECT_TIMEOUT (10 * SEC)
#define UUID_NQN "nqn.2014-08.org.nvmexpress:uuid:"
#define PROPERTY_8_BYTES 1

struct tcp_ctrlr {
	struct nvl_nvme_ctrlr base; /* first, because the core frees it */
	struct nvl_nvme_remote remote;
	struct nvl_sock_layer *sockets;
	struct nvl_connecting how;
	struct nvl_connect_data identity;
};

static struct tcp_ctrlr *tcp_of(struct nvl_nvme_ctrlr *ctrlr)
{
	return nvl_container_of(ctrlr, struct tcp_ctrlr, base);
}

static uint64_t use_property(struct nvl_nvme_ctrlr *ctrlr, enum nvl_fabrics_type type, uint32_t offset,
			     uint32_t value)
{
	struct nvl_nvme_command command = { .what = "a property command",
					    .sqe = { .opcode = NVL_OPC_FABRICS, .fctype = type },
					    .timeout = tcp_of(ctrlr)->how.timeout };

	command.sqe.property.size = offset == NVL_REG_CAP ? PROPERTY_8_BYTES : 0;
	command.sqe.property.offset = offset;
	command.sqe.property.value = value;
	if (!nvl_nvme_execute(ctrlr->admin, &command, NULL))
		return command.cqe.result;
	nvl_nvme_report_trouble(ctrlr, "it refused a property command");
	return UINT64_MAX;
}

static uint32_t tcp_read32(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg)
{
	bool upper_half = reg == NVL_REG_CAP + 4;

	return (uint32_t)(use_property(ctrlr, NVL_FC_PROPERTY_GET, upper_half ? NVL_REG_CAP : reg, 0) >>
			  (upper_half ? 32 : 0));
}

static void tcp_write32(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg, uint32_t value)
{
	use_property(ctrlr, NVL_FC_PROPERTY_SET, reg, value);
}

static int explain_refusal(const struct tcp_ctrlr *tcp, const struct nvl_nvme_queue *queue, uint16_t status,
			   struct nvl_error *err)
{
	const char *address = tcp->base.address;

	if (status == NVL_SC_CONNECT_HOST)
		return nvl_fail(err, EACCES, "%s does not allow hostnqn '%s'; add it there, or give another",
				address, tcp->identity.hostnqn);
	if (status == NVL_SC_CONNECT_INVALID && !queue->qid)
		return nvl_fail(err, ENODEV,
				"%s refused the Connect: check subnqn; nvme_perf --discover lists those at "
				"that address",
				address);
	if (status == NVL_SC_CONNECT_BUSY)
		return nvl_fail(err, EBUSY, "%s has no room for another controller", address);
	return nvl_fail(err, EIO, "%s refused the Connect of queue %u with status %#x", address, queue->qid,
			status);
}

static int send_connect(struct tcp_ctrlr *tcp, struct nvl_nvme_queue *queue, struct nvl_error *err)
{
	struct nvl_nvme_command command = { .what = "Connect",
					    .sqe = { .opcode = NVL_OPC_FABRICS, .fctype = NVL_FC_CONNECT },
					    .data = &tcp->identity,
					    .len = sizeof(tcp->identity),
					    .timeout = tcp->how.timeout };

	command.sqe.connect.qid = queue->qid;
	command.sqe.connect.sqsize = queue->entries - 1;
	command.sqe.connect.attributes =
		tcp->remote.disable_sq_flow_control ? NVL_CONNECT_NO_FLOW_CONTROL : 0;
	if (!queue->qid) {
		command.sqe.connect.kato = tcp->base.opts.keep_alive_timeout_ms;
		tcp->identity.cntlid = NVL_CNTLID_ANY;
	}

	int rc = nvl_nvme_execute(queue, &command, err);

	if (rc)
		return rc == -EIO ? explain_refusal(tcp, queue, command.cqe.status >> 1 & NVL_SC_MASK, err)
				  : rc;
	if (command.cqe.result & NVL_CONNECT_NEEDS_AUTHENTICATION)
		return nvl_fail(err, EACCES, "%s asks for authentication, which nvlane does not have",
				tcp->base.address);
	if (!queue->qid)
		tcp->identity.cntlid = (uint16_t)command.cqe.result;
	return 0;
}

static int tcp_connect_queue(struct nvl_nvme_queue *queue, struct nvl_error *err)
{
	struct tcp_ctrlr *tcp = tcp_of(queue->ctrlr);
	const struct nvl_sock_config *config = &tcp->sockets->config;
	uint8_t digests = (tcp->remote.hdgst ? NVL_PDU_HDGST : 0) | (tcp->remote.ddgst ? NVL_PDU_DDGST : 0);
	int fd = nvl_sock_connect(&tcp->how, &config->opts[config->default_kind], err);
	int rc = fd < 0 ? fd
			: nvl_host_shake_hands(nvl_host_conn_of(queue), fd, digests, tcp->how.timeout, err);

	return rc ? rc : send_connect(tcp, queue, err);
}

static int tcp_open(struct nvl_nvme_ctrlr *ctrlr, NVL_UNUSED const char *address, struct nvl_error *err)
{
	nvl_store(ctrlr->link.trouble, NULL);
	ctrlr->link.next_keep_alive = NVL_NVME_NEVER; /* until it is enabled */

	int rc = tcp_connect_queue(ctrlr->admin, err);

	if (rc)
		nvl_host_leave(ctrlr->admin);
	return rc;
}

/* The I/O queues are frozen, so none is in a group. */
static void tcp_close(struct nvl_nvme_ctrlr *ctrlr)
{
	for (unsigned i = 0; i < ctrlr->queue_count; i++)
		nvl_host_leave(ctrlr->queues[i]);
	nvl_host_leave(ctrlr->admin);
}

static int tcp_watched_fd(struct nvl_nvme_ctrlr *ctrlr)
{
	return nvl_host_conn_of(ctrlr->admin)->sock.fd;
}

static int tcp_disconnect_queue(struct nvl_nvme_queue *queue)
{
	nvl_host_leave(queue);
	return 0;
}

static void tcp_free_queue(struct nvl_nvme_queue *queue)
{
	free(nvl_host_conn_of(queue));
}

static void tcp_enter(struct nvl_nvme_queue *queue)
{
	nvl_host_enter(nvl_host_conn_of(queue), tcp_of(queue->ctrlr)->sockets);
}

/* A turn's commands go out together, at its end. */
static void tcp_ring(NVL_UNUSED struct nvl_nvme_queue *queue)
{
}

static const struct nvl_nvme_transport tcp_transport = {
	.is_fabric = true,
	.read32 = tcp_read32,
	.write32 = tcp_write32,
	.open = tcp_open,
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
};

static int resolve(const struct nvl_nvme_remote *remote, struct nvl_connecting *how, struct nvl_error *err)
{
	int family = !strcasecmp(remote->adrfam, "ipv4") ? AF_INET : AF_UNSPEC;
	char *end;

	if (!remote->subnqn[0])
		return nvl_fail(err, EINVAL,
				"subnqn is missing; nvme_perf --discover lists those at an address");
	if (!strcasecmp(remote->adrfam, "ipv6"))
		family = AF_INET6;
	if (remote->adrfam[0] && family == AF_UNSPEC)
		return nvl_fail(err, EINVAL, "adrfam '%s' is neither ipv4 nor ipv6", remote->adrfam);

	long priority = strtol(remote->priority, &end, 10);

	if (*end || priority < 0 || priority > INT16_MAX)
		return nvl_fail(err, EINVAL, "priority '%s' is not a number from 0 to %d", remote->priority,
				INT16_MAX);
	how->priority = (int)priority;

	int rc = nvl_endpoint_resolve(&how->to, family, remote->traddr,
				      remote->trsvcid[0] ? remote->trsvcid : NVL_DEFAULT_PORT, err);

	if (rc || !remote->hostaddr[0])
		return rc;
	if (nvl_endpoint_resolve(&how->from, how->to.any.sa_family, remote->hostaddr, NVL_DEFAULT_PORT,
				 err)) {
		nvl_error_prefix(err, "hostaddr: ");
		return -EINVAL;
	}
	how->from.v4.sin_port = 0; /* the same place for IPv6 */
	return 0;
}

int nvl_nvme_check_remote(const struct nvl_nvme_remote *remote, struct nvl_error *err)
{
	struct nvl_connecting how = { 0 };

	return resolve(remote, &how, err);
}

static struct nvl_uuid this_process;

static void name_this_process(void)
{
	nvl_uuid_random(&this_process);
}

/* Targets expect one host ID for each host NQN. */
static void describe_host(const struct nvl_nvme_remote *remote, struct nvl_connect_data *identity)
{
	static pthread_once_t named = PTHREAD_ONCE_INIT;
	char text[NVL_UUID_TEXT_SIZE];
	struct nvl_uuid id;

	pthread_once(&named, name_this_process);
	if (remote->hostnqn[0])
		NVL_TEXT_COPY(identity->hostnqn, remote->hostnqn);
	else
		snprintf(identity->hostnqn, sizeof(identity->hostnqn), UUID_NQN "%s",
			 nvl_uuid_format(&this_process, text));
	if (strncmp(identity->hostnqn, UUID_NQN, strlen(UUID_NQN)) != 0 ||
	    !nvl_uuid_parse(identity->hostnqn + strlen(UUID_NQN), &id))
		nvl_uuid_derive(&id, "nvlane host %s", identity->hostnqn);
	memcpy(identity->hostid, id.bytes, sizeof(id.bytes));
	NVL_TEXT_COPY(identity->subnqn, remote->subnqn);
}

static bool is_called_off(struct nvl_connecting *how)
{
	return nvl_nvme_is_called_off(&nvl_container_of(how, struct tcp_ctrlr, how)->base);
}

static int prepare(struct tcp_ctrlr *tcp, struct nvl_error *err)
{
	struct nvl_nvme_ctrlr *ctrlr = &tcp->base;
	char name[NVL_ENDPOINT_TEXT_SIZE];
	int rc = resolve(&tcp->remote, &tcp->how, err);

	if (rc)
		return rc;
	tcp->how.timeout = NVL_MAX(tcp->remote.fabrics_connect_timeout_us * USEC,
				   ctrlr->opts.tcp_connect_timeout_ms * MSEC);
	if (!tcp->how.timeout)
		tcp->how.timeout = CONNECT_TIMEOUT;
	tcp->how.is_called_off = is_called_off;
	describe_host(&tcp->remote, &tcp->identity);
	snprintf(ctrlr->address, sizeof(ctrlr->address), "%s at %s", tcp->remote.subnqn,
		 nvl_endpoint_format(&tcp->how.to, name));
	NVL_TEXT_COPY(ctrlr->subnqn, tcp->remote.subnqn);
	ctrlr->transport = &tcp_transport;
	ctrlr->node = -1;
	ctrlr->admin = nvl_host_alloc_queue(ctrlr, 0, NVL_NVME_ADMIN_ENTRIES, -1);
	return ctrlr->admin ? 0 : nvl_fail_no_memory(err);
}

int nvl_nvme_attach_tcp(const struct nvl_nvme_remote *remote, const struct nvl_nvme_opts *opts,
			struct nvl_sock_layer *sockets, unsigned queues, const int *nodes,
			struct nvl_nvme_ctrlr **out, struct nvl_error *err)
{
	struct tcp_ctrlr *tcp = nvl_alloc_lines(sizeof(*tcp));

	if (!tcp)
		return nvl_fail_no_memory(err);
	tcp->base.opts = *opts;
	tcp->remote = *remote;
	tcp->sockets = sockets;

	int rc = prepare(tcp, err);

	if (!rc)
		rc = tcp_open(&tcp->base, NULL, err);
	if (rc) {
		free(tcp->base.admin);
		free(tcp);
		return rc;
	}
	*out = &tcp->base;
	return nvl_nvme_start(&tcp->base, queues, nodes, err);
}
