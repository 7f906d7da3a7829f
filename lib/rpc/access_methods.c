/* Methods about which host reaches what, and by which path: ANA, visible namespaces and referrals. */
#include "rpc/method.h"

#include "util/text.h"

struct access_args {
	char nqn[NVL_NQN_SIZE], host[NVL_NQN_SIZE], subnqn[NVL_NQN_SIZE];
	struct nvl_listen_address listen_address, address;
	uint32_t nsid, anagrpid, ana_state;
	bool secure_channel;
};

/* The `data` of the methods that act on a namespace. */
typedef int ns_action(struct nvl_subsystem *subsystem, struct nvl_ns *ns, const struct access_args *args,
		      struct nvl_error *err);

/* When it has returned, no command begins under the old rules. */
static int conclude(struct nvl_call *call, int rc)
{
	if (!rc)
		nvl_reactors_sync(&call->target->reactors);
	return rc;
}

static int on_namespace(struct nvl_call *call, const void *arguments)
{
	const struct access_args *args = arguments;
	struct nvl_subsystem *subsystem = nvl_target_find_subsystem(call->target, args->nqn, call->err);
	struct nvl_ns *ns = subsystem ? nvl_ns_find(subsystem, args->nsid) : NULL;

	if (!subsystem)
		return -ENODEV;
	if (!ns)
		return nvl_fail(call->err, ENOENT, "%s has no namespace with nsid %u", args->nqn, args->nsid);
	return conclude(call, ((ns_action *)call->method->data)(subsystem, ns, args, call->err));
}

static int add_host(struct nvl_subsystem *subsystem, struct nvl_ns *ns, const struct access_args *args,
		    struct nvl_error *err)
{
	return nvl_ns_add_host(subsystem, ns, args->host, err);
}

static int remove_host(struct nvl_subsystem *subsystem, struct nvl_ns *ns, const struct access_args *args,
		       struct nvl_error *err)
{
	return nvl_ns_remove_host(subsystem, ns, args->host, err);
}

static int set_group(struct nvl_subsystem *subsystem, struct nvl_ns *ns, const struct access_args *args,
		     struct nvl_error *err)
{
	int rc = nvl_ana_check_group(subsystem, args->anagrpid, err);

	if (!rc)
		nvl_ana_set_group(subsystem, ns, args->anagrpid);
	return rc;
}

static int set_state(struct nvl_call *call, const void *arguments)
{
	const struct access_args *args = arguments;
	struct nvl_subsystem *subsystem = nvl_target_find_subsystem(call->target, args->nqn, call->err);
	struct nvl_listener *listener;
	int rc = subsystem ? nvl_ana_check_group(subsystem, args->anagrpid, call->err) : -ENODEV;

	if (!rc && !args->ana_state)
		rc = nvl_fail(call->err, EINVAL, "ana_state must not be empty");
	if (!rc)
		rc = nvl_target_find_listener(call->target, subsystem, &args->listen_address, &listener,
					      call->err);
	if (!rc)
		nvl_ana_set_state(subsystem, listener, args->anagrpid, args->ana_state);
	return conclude(call, rc);
}

typedef int referral_action(struct nvl_nvmf *nvmf, const struct nvl_referral *wanted, struct nvl_error *err);

static int on_referral(struct nvl_call *call, const void *arguments)
{
	const struct access_args *args = arguments;
	struct nvl_referral referral = { .secure_channel = args->secure_channel };
	int rc = nvl_target_describe_referral(call->target, &args->address, &referral, call->err);

	NVL_TEXT_COPY(referral.subnqn, *args->subnqn ? args->subnqn : NVL_DISCOVERY_NQN);
	return rc ? rc : ((referral_action *)call->method->data)(call->target->nvmf, &referral, call->err);
}

void nvl_put_referral(struct json_object *row, const struct nvl_referral *referral)
{
	nvl_put_named_address(nvl_put_object(row, "address"), referral->trtype, &referral->address);
	nvl_put_bool(row, "secure_channel", referral->secure_channel);
	nvl_put_text(row, "subnqn", referral->subnqn);
}

static int get_referrals(struct nvl_call *call, NVL_UNUSED const void *args)
{
	struct nvl_nvmf *nvmf = call->target->nvmf;
	struct json_object *rows = nvl_call_result(call, json_object_new_array());

	nvl_list_for_each(referral, &nvmf->referrals, struct nvl_referral, link)
		nvl_put_referral(nvl_put_object(rows, NULL), referral);
	return 0;
}

#define ARG(kind, field, ...) NVL_PARAM(kind, struct access_args, field, __VA_ARGS__)
#define NQN ARG(TEXT, nqn, .flags = NVL_REQUIRED, .help = "The subsystem")
#define NSID ARG(UINT, nsid, .flags = NVL_REQUIRED, .help = "Namespace ID")
#define HOST ARG(TEXT, host, .flags = NVL_REQUIRED, .help = "The host's NQN")
#define REFERRAL                                                                                             \
	ARG(OBJECT, address, .flags = NVL_REQUIRED, .members = nvl_address_params,                           \
	    .help = "Where hosts are sent"),                                                                 \
		ARG(TEXT, subnqn, .cli = "-n", .dflt_text = NVL_DISCOVERY_NQN,                               \
		    .help = "The subsystem that is there")
#define RUN(function, action, flag)                                                                          \
	.target_flag = (flag), .failure_code = NVL_RPC_INVALID_PARAMS, .run = (function), .data = (action)

const struct nvl_method nvl_access_methods[] = {
	{ "nvmf_subsystem_listener_set_ana_state", NULL, "Set a listener's ANA state, and tell its hosts",
	  NVL_AT_RUNTIME,
	  NVL_ARGS(struct access_args, NQN,
		   ARG(OBJECT, listen_address, .flags = NVL_REQUIRED, .members = nvl_address_params,
		       .help = "The listener"),
		   ARG(CHOICE, ana_state, .flags = NVL_REQUIRED, .cli = "-n", .choices = nvl_ana_state_names,
		       .help = "The new state"),
		   ARG(UINT, anagrpid, .cli = "-g", .help = "The group; 0 for all")),
	  .positional = "nqn", RUN(set_state, NULL, "-p") },
	{ "nvmf_subsystem_set_ns_ana_group", NULL, "Move a namespace to another ANA group", NVL_AT_RUNTIME,
	  NVL_ARGS(struct access_args, NQN, NSID,
		   ARG(UINT, anagrpid, .flags = NVL_REQUIRED, .min = 1, .help = "The group")),
	  .positional = "nqn nsid anagrpid", RUN(on_namespace, set_group, "-t") },
	{ "nvmf_ns_add_host", NULL, "Show a namespace that has no_auto_visible to a host", NVL_AT_RUNTIME,
	  NVL_ARGS(struct access_args, NQN, NSID, HOST), .positional = "nqn nsid host",
	  RUN(on_namespace, add_host, "-t") },
	{ "nvmf_ns_remove_host", NULL, "Hide it from that host again", NVL_AT_RUNTIME,
	  NVL_ARGS(struct access_args, NQN, NSID, HOST), .positional = "nqn nsid host",
	  RUN(on_namespace, remove_host, "-t") },
	{ "nvmf_discovery_add_referral", NULL, "Have the discovery log send hosts to another target too",
	  NVL_AT_RUNTIME | NVL_LENIENT,
	  NVL_ARGS(struct access_args, REFERRAL,
		   ARG(BOOL, secure_channel, .cli = "-k", .help = "Say that it requires TLS")),
	  RUN(on_referral, nvl_referral_add, "-p") },
	{ "nvmf_discovery_remove_referral", NULL, "Remove a referral", NVL_AT_RUNTIME,
	  NVL_ARGS(struct access_args, REFERRAL), RUN(on_referral, nvl_referral_remove, "-p") },
	{ "nvmf_discovery_get_referrals", NULL, "List the referrals", NVL_QUERY, .target_flag = "-t",
	  .run = get_referrals },
	NVL_METHODS_END,
};
