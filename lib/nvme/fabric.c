/* A remote controller, whatever its transport: its address, Connect, and properties in place of registers. */
#include "nvme/fabric.h"

#include "env/memory.h"
#include "nvme/handover.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define CONNECT_TIMEOUT (10 * SEC)
#define UUID_NQN "nqn.2014-08.org.nvmexpress:uuid:"
#define PROPERTY_8_BYTES 1

static uint64_t use_property(struct nvl_nvme_ctrlr *ctrlr, enum nvl_fabrics_type type, uint32_t offset,
			     uint32_t value)
{
	struct nvl_nvme_command command = { .what = "a property command",
					    .sqe = { .opcode = NVL_OPC_FABRICS, .fctype = type },
					    .timeout = nvl_fabric_of(ctrlr)->how.timeout };

	command.sqe.property.attrib = offset == NVL_REG_CAP ? PROPERTY_8_BYTES : 0;
	command.sqe.property.ofst = offset;
	command.sqe.property.value = value;
	if (!nvl_nvme_execute(ctrlr->admin, &command, NULL))
		return command.cqe.result;
	nvl_nvme_report_link_error(ctrlr, "it refused a property command");
	return UINT64_MAX;
}

uint32_t nvl_fabric_read32(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg)
{
	bool upper_half = reg == NVL_REG_CAP + 4;

	return (uint32_t)(use_property(ctrlr, NVL_FC_PROPERTY_GET, upper_half ? NVL_REG_CAP : reg, 0) >>
			  (upper_half ? 32 : 0));
}

void nvl_fabric_write32(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg, uint32_t value)
{
	use_property(ctrlr, NVL_FC_PROPERTY_SET, reg, value);
}

static int explain_refusal(const struct nvl_fabric *fabric, const struct nvl_nvme_queue *queue,
			   uint16_t status, struct nvl_error *err)
{
	const char *address = fabric->base.address;

	if (status == NVL_SC_CONNECT_HOST)
		return nvl_fail(err, EACCES, "%s does not allow hostnqn '%s'; add it there, or give another",
				address, fabric->identity.hostnqn);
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

int nvl_fabric_send_connect(struct nvl_nvme_queue *queue, struct nvl_error *err)
{
	struct nvl_fabric *fabric = nvl_fabric_of(queue->ctrlr);
	struct nvl_nvme_command command = { .what = "Connect",
					    .sqe = { .opcode = NVL_OPC_FABRICS, .fctype = NVL_FC_CONNECT },
					    .data = fabric->base.admin_data,
					    .len = sizeof(fabric->identity),
					    .timeout = fabric->how.timeout };

	command.sqe.connect.qid = queue->qid;
	command.sqe.connect.sqsize = queue->entries - 1;
	command.sqe.connect.cattr = fabric->remote.disable_sq_flow_control ? NVL_CONNECT_NO_FLOW_CONTROL : 0;
	if (!queue->qid) {
		command.sqe.connect.kato = fabric->base.opts.keep_alive_timeout_ms;
		fabric->identity.cntlid = NVL_CNTLID_ANY;
	}
	memcpy(command.data, &fabric->identity, command.len);

	int rc = nvl_nvme_execute(queue, &command, err);

	if (rc)
		return rc == -EIO ? explain_refusal(fabric, queue, command.cqe.status >> 1 & NVL_SC_MASK, err)
				  : rc;
	if (!queue->qid)
		fabric->identity.cntlid = (uint16_t)command.cqe.result;
	return nvl_fabric_authenticate(queue, command.cqe.result, err);
}

int nvl_fabric_open(struct nvl_nvme_ctrlr *ctrlr, NVL_UNUSED const char *address, struct nvl_error *err)
{
	nvl_store(ctrlr->link.error, NULL);
	/* Send no Keep Alive until the controller is enabled. */
	ctrlr->link.next_keep_alive = NVL_NVME_NEVER;

	int rc = ctrlr->transport->connect_queue(ctrlr->admin, err);

	if (rc)
		ctrlr->transport->close(ctrlr);
	return rc;
}

/* Returns NULL if the transport was left out of the build. */
static const struct nvl_fabric_kind *kind_for(const struct nvl_nvme_remote *remote)
{
#if NVL_WITH_RDMA
	return remote->is_rdma ? &nvl_rdma_fabric : &nvl_tcp_fabric;
#else
	return remote->is_rdma ? NULL : &nvl_tcp_fabric;
#endif
}

static int resolve(const struct nvl_nvme_remote *remote, struct nvl_connecting *how, struct nvl_error *err)
{
	int family = !strcasecmp(remote->adrfam, "ipv4") ? AF_INET : AF_UNSPEC;
	char *end;

	if (!kind_for(remote))
		return nvl_fail(err, ENOTSUP,
				"RDMA was left out of this build; install rdma-core (Debian: librdmacm-dev), "
				"and run ./configure --with-rdma");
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
	how->from.v4.sin_port = 0; /* the port has the same offset for IPv6 */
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
	if (nvl_uuid_is_null(&this_process))
		nvl_uuid_random(&this_process);
}

static const struct nvl_uuid *default_host(void)
{
	static pthread_once_t named = PTHREAD_ONCE_INIT;

	pthread_once(&named, name_this_process);
	return &this_process;
}

void nvl_nvme_save_default_host(struct nvl_writer *writer)
{
	nvl_save_bytes(writer, "default_host", default_host()->bytes, sizeof(this_process.bytes));
}

void nvl_nvme_restore_default_host(struct nvl_reader saved)
{
	nvl_saved_copy(saved, "default_host", this_process.bytes, sizeof(this_process.bytes));
}

/* Targets expect each host NQN to have one host ID, so the ID is derived from the NQN. */
static void describe_host(const struct nvl_nvme_remote *remote, struct nvl_connect_data *identity)
{
	char text[NVL_UUID_TEXT_SIZE];
	struct nvl_uuid id;

	if (remote->hostnqn[0])
		NVL_TEXT_COPY(identity->hostnqn, remote->hostnqn);
	else
		snprintf(identity->hostnqn, sizeof(identity->hostnqn), UUID_NQN "%s",
			 nvl_uuid_format(default_host(), text));
	if (strncmp(identity->hostnqn, UUID_NQN, strlen(UUID_NQN)) != 0 ||
	    !nvl_uuid_parse(identity->hostnqn + strlen(UUID_NQN), &id))
		nvl_uuid_derive(&id, "nvlane host %s", identity->hostnqn);
	memcpy(identity->hostid, id.bytes, sizeof(id.bytes));
	NVL_TEXT_COPY(identity->subnqn, remote->subnqn);
}

const char *nvl_nvme_hostnqn(struct nvl_nvme_ctrlr *ctrlr)
{
	return nvl_fabric_of(ctrlr)->identity.hostnqn;
}

static bool is_cancelled(struct nvl_connecting *how)
{
	return nvl_nvme_is_cancelled(&nvl_container_of(how, struct nvl_fabric, how)->base);
}

static int prepare(struct nvl_fabric *fabric, struct nvl_error *err)
{
	struct nvl_nvme_ctrlr *ctrlr = &fabric->base;
	char name[NVL_ENDPOINT_TEXT_SIZE];
	int rc = resolve(&fabric->remote, &fabric->how, err);

	if (rc)
		return rc;
	fabric->how.timeout = NVL_MAX(fabric->remote.fabrics_connect_timeout_us * USEC,
				      fabric->remote.is_rdma ? 0 : ctrlr->opts.tcp_connect_timeout_ms * MSEC);
	if (!fabric->how.timeout)
		fabric->how.timeout = CONNECT_TIMEOUT;
	fabric->how.is_cancelled = is_cancelled;
	describe_host(&fabric->remote, &fabric->identity);
	snprintf(ctrlr->address, sizeof(ctrlr->address), "%s at %s", fabric->remote.subnqn,
		 nvl_endpoint_format(&fabric->how.to, name));
	NVL_TEXT_COPY(ctrlr->subnqn, fabric->remote.subnqn);
	ctrlr->transport = &kind_for(&fabric->remote)->transport;
	ctrlr->node = -1;
	ctrlr->admin = ctrlr->transport->alloc_queue(ctrlr, 0, NVL_NVME_ADMIN_ENTRIES, -1);
	ctrlr->admin_data = nvl_dma_alloc(NVL_IDENTIFY_SIZE, -1);
	return ctrlr->admin && ctrlr->admin_data ? 0 : nvl_fail_no_memory(err);
}

int nvl_nvme_attach_remote(const struct nvl_nvme_remote *remote, const struct nvl_nvme_opts *opts,
			   struct nvl_sock_layer *sockets, unsigned queues, const int *nodes,
			   struct nvl_nvme_ctrlr **out, struct nvl_error *err)
{
	const struct nvl_fabric_kind *kind = kind_for(remote);
	struct nvl_fabric *fabric = nvl_alloc_lines(kind ? kind->ctrlr_size : sizeof(*fabric));

	if (!fabric)
		return nvl_fail_no_memory(err);
	fabric->base.opts = *opts;
	fabric->remote = *remote;
	fabric->sockets = sockets;

	int rc = prepare(fabric, err);

	if (!rc)
		rc = nvl_fabric_open(&fabric->base, NULL, err);
	if (rc) {
		if (fabric->base.admin)
			fabric->base.transport->free_queue(fabric->base.admin);
		nvl_dma_free(fabric->base.admin_data, NVL_IDENTIFY_SIZE);
		free(fabric);
		return rc;
	}
	*out = &fabric->base;
	return nvl_nvme_start(&fabric->base, queues, nodes, err);
}
