#include "target/target.h"

#include "util/log.h"
#include "util/text.h"

#include <strings.h>

#define VFIO_USER "Concerns vfio-user"

/* clang-format off */
#define OPT(kind, field, ...) NVL_PARAM(kind, struct nvl_transport_args, field, __VA_ARGS__)
#define OWN(part, kind, field, ...) \
	{ .name = #field, .type = NVL_PARAM_##kind, .offset = offsetof(struct nvl_transport_args, part.field), \
	  .size = sizeof(((struct nvl_transport_args *)0)->part.field), __VA_ARGS__ }
#define COMMON_PARAMS \
	OPT(TEXT, trtype, .flags = NVL_REQUIRED, .cli = "-t", .help = "Transport: TCP or RDMA"), \
	NVL_TRANSPORT_PARAMS
#define TCP_PARAMS \
	OWN(tcp, BOOL, c2h_success, .cli = "!-o !--c2h-success", .dflt = true, \
	    .help = "TCP: end a good read with its data, where the host has turned flow control off"), \
	OWN(tcp, UINT, sock_priority, .cli = "-y", .max = 16, .help = "TCP: SO_PRIORITY of the connections")
#define RDMA_PARAMS \
	OWN(rdma, UINT, max_srq_depth, .cli = "-s", .dflt = 4096, .min = 1, .max = NVL_RDMA_SRQ_MAX, \
	    .help = "RDMA: receives that the connections of one reactor and device share"), \
	OWN(rdma, BOOL, no_srq, .cli = "-r", .help = "RDMA: give each queue pair its own receives"), \
	OWN(rdma, UINT, num_cqe, .cli = "-d", .dflt = 4096, .min = 1, .max = INT32_MAX, \
	    .help = "RDMA: the first size of a completion queue; it grows as needed"), \
	OWN(rdma, BOOL, no_wr_batching, .cli = "-w", .help = "RDMA: post each command's work by itself"), \
	OWN(rdma, UINT, acceptor_backlog, .cli = "-l", .dflt = 100, .min = 1, .max = INT32_MAX, \
	    .help = "RDMA: connection requests that may wait")
/* clang-format on */

const struct nvl_param nvl_transport_params[] = {
	COMMON_PARAMS,
	TCP_PARAMS,
	RDMA_PARAMS,
	OPT(UINT, max_qpairs_per_ctrlr, .cli = "-p", .max = 65535,
	    .help = "The old form of max_io_qpairs_per_ctrlr, which counts the admin queue too"),
	NVL_IGNORED(UINT, "control_msg_num", .cli = "-e", .dflt = 32, .help = NVL_POOLS_SIZE_THEMSELVES),
	NVL_IGNORED(BOOL, "disable_mappable_bar0", .cli = "-M", .help = VFIO_USER),
	NVL_IGNORED(BOOL, "disable_adaptive_irq", .cli = "-I", .help = VFIO_USER),
	NVL_IGNORED(BOOL, "disable_shadow_doorbells", .cli = "-S", .help = VFIO_USER),
	NVL_PARAMS_END,
};

static const struct kind {
	const char *name;
	const struct nvl_param *params, *foreign_params;
} kinds[] = {
	[NVL_TRTYPE_TCP] = { "TCP", NVL_PARAMS(COMMON_PARAMS, TCP_PARAMS), NVL_PARAMS(RDMA_PARAMS) },
	[NVL_TRTYPE_RDMA] = { "RDMA", NVL_PARAMS(COMMON_PARAMS, RDMA_PARAMS), NVL_PARAMS(TCP_PARAMS) },
};

struct nvl_target_transport *nvl_target_find_transport(struct nvl_target *target, const char *trtype,
						       struct nvl_error *err)
{
	for (enum nvl_trtype type = 0; type < NVL_TRTYPES; type++)
		if (!strcasecmp(trtype, kinds[type].name))
			return &target->transports[type];
	nvl_error_set(err, EINVAL, "trtype '%s' is not a transport of this target; use tcp or rdma", trtype);
	return NULL;
}

static int create(struct nvl_target *target, enum nvl_trtype type, const struct nvl_transport_args *config,
		  struct nvl_transport **out, struct nvl_error *err)
{
	struct nvl_ip_env env = { target->nvmf, &target->sockets, &target->acceptor };

	if (type == NVL_TRTYPE_TCP)
		return nvl_tcp_create(&env, &config->common, &config->tcp, out, err);
#if NVL_WITH_RDMA
	return nvl_unlocked(target, nvl_rdma_create(&env, &config->common, &config->rdma, out, err));
#else
	return nvl_fail(
		err, ENOTSUP,
		"this build has no RDMA; install librdmacm-dev, and build with ./configure --with-rdma");
#endif
}

int nvl_target_create_transport(struct nvl_target *target, const struct nvl_transport_args *given,
				struct nvl_error *err)
{
	struct nvl_target_transport *transport = nvl_target_find_transport(target, given->trtype, err);
	struct nvl_transport_args config = *given;
	struct nvl_transport *base;

	if (!transport)
		return -EINVAL;
	if (transport->base)
		return nvl_fail(err, EEXIST, "Transport type '%s' already exists", given->trtype);
	if (config.common.in_capsule_data_size > config.common.max_io_size)
		return nvl_fail(err, EINVAL, "in_capsule_data_size %u is above max_io_size %u",
				config.common.in_capsule_data_size, config.common.max_io_size);
	if (config.max_qpairs_per_ctrlr == 1)
		return nvl_fail(err, EINVAL, "max_qpairs_per_ctrlr 1 leaves no I/O queue");
	if (config.max_qpairs_per_ctrlr)
		config.common.max_io_qpairs_per_ctrlr = config.max_qpairs_per_ctrlr - 1;

	enum nvl_trtype type = (enum nvl_trtype)(transport - target->transports);
	int rc = create(target, type, &config, &base, err);

	if (rc)
		return rc;
	for (const struct nvl_param *param = kinds[type].foreign_params; param->name; param++)
		if (!nvl_param_is_default(param, &config))
			nvl_notice("nvmf_create_transport: %s has no effect (%s)", param->name, param->help);
	NVL_TEXT_COPY(config.trtype, kinds[type].name);
	*transport = (struct nvl_target_transport){ base, config, kinds[type].params };
	return 0;
}
