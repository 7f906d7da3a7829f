/* Methods that change transports and subsystems. */
#include "rpc/method.h"

#include "util/clock.h"

#include <strings.h>

#define SUBSYSTEMS_MAX 65536
#define UNUSABLE_KEY "nvlane-unusable"

struct config_args {
	char poll_groups_mask[512], discovery_filter[64];
	uint32_t discovery_filters, max_subsystems, dhchap_digests, dhchap_dhgroups;
	uint16_t crdt1, crdt2, crdt3;
};

struct subsystem_args {
	char nqn[NVL_NQN_SIZE], host[NVL_NQN_SIZE];
	char psk[NVL_KEY_NAME_SIZE], dhchap_key[NVL_KEY_NAME_SIZE], dhchap_ctrlr_key[NVL_KEY_NAME_SIZE];
	struct nvl_ns_opts namespace;
	struct nvl_listen_address listen_address;
	uint32_t nsid, timeout_ms, sock_impl, ana_state;
	bool allow_any_host, secure_channel;
};

/* In the order of NVL_MATCH_*. */
static const char *const filter_names[] = { "transport", "address", "svcid", "match_any", NULL };
#define FILTER_BITS (NVL_MATCH_TRANSPORT | NVL_MATCH_ADDRESS | NVL_MATCH_SERVICE)

static int parse_filter(const char *text, unsigned *filter, struct nvl_error *err)
{
	*filter = 0;
	for (const char *at = text; *at; at += strspn(at, ", ")) {
		size_t len = strcspn(at, ", "), i = 0;

		while (filter_names[i] &&
		       (strlen(filter_names[i]) != len || strncasecmp(filter_names[i], at, len) != 0))
			i++;
		if (!filter_names[i])
			return nvl_fail(err, EINVAL,
					"discovery_filter '%s' must be match_any, or a list of transport, "
					"address and svcid",
					text);
		*filter |= 1U << i;
		at += len;
	}
	return 0;
}

static int parse_poll_cores(const struct nvl_reactors *reactors, const char *text, cpu_set_t *cores,
			    struct nvl_error *err)
{
	int matched = 0;

	if (nvl_cpus_parse(text, cores, err)) {
		nvl_error_prefix(err, "poll_groups_mask ");
		return -EINVAL;
	}
	for (unsigned i = 0; i < reactors->count; i++)
		matched += !!CPU_ISSET(reactors->at[i]->core.id, cores);
	if (reactors->count && matched != CPU_COUNT(cores)) /* a rehearsal has none */
		return nvl_fail(err, EINVAL, "poll_groups_mask '%s' names a core that has no reactor; see -m",
				text);
	return 0;
}

/* The filter has two names. A saved call may have both, with the one that was given last at the end. */
static bool filter_array_wins(struct json_object *params)
{
	bool wins = false;

	if (!params)
		return false;
	json_object_object_foreach(params, key, value) {
		if (value && !strcmp(key, "discovery_filters"))
			wins = true;
		else if (value && !strcmp(key, "discovery_filter"))
			wins = false;
	}
	return wins;
}

static int set_config(struct nvl_call *call, const void *arguments)
{
	const struct config_args *args = arguments;
	struct nvl_settings *settings = &call->target->settings;
	unsigned filter = json_object_object_get(call->request->params, "discovery_filters")
				  ? args->discovery_filters
				  : settings->discovery_filter;
	cpu_set_t cores = settings->poll_group_cores;

	if ((args->discovery_filter[0] && parse_filter(args->discovery_filter, &filter, call->err)) ||
	    (args->poll_groups_mask[0] &&
	     parse_poll_cores(&call->target->reactors, args->poll_groups_mask, &cores, call->err)))
		return -EINVAL;
	if (nvl_dhchap_check_params(args->dhchap_digests, args->dhchap_dhgroups, call->err))
		return -EINVAL;
	if (json_object_object_get(call->request->params, "dhchap_digests"))
		settings->dhchap_digests = args->dhchap_digests;
	if (json_object_object_get(call->request->params, "dhchap_dhgroups"))
		settings->dhchap_dhgroups = args->dhchap_dhgroups;
	if (filter_array_wins(call->request->params))
		filter = args->discovery_filters;
	settings->discovery_filter = filter & FILTER_BITS;
	settings->poll_group_cores = cores;
	return 0;
}

static int set_max_subsystems(struct nvl_call *call, const void *args)
{
	call->target->settings.max_subsystems = ((const struct config_args *)args)->max_subsystems;
	return 0;
}

static int set_retry_delays(struct nvl_call *call, NVL_UNUSED const void *arguments)
{
	uint16_t *delays = call->target->settings.retry_delays;
	struct config_args args = { .crdt1 = delays[0], .crdt2 = delays[1], .crdt3 = delays[2] };

	nvl_call_overlay(call, &args);
	delays[0] = args.crdt1;
	delays[1] = args.crdt2;
	delays[2] = args.crdt3;
	return 0;
}

static int create_transport(struct nvl_call *call, const void *args)
{
	return nvl_target_create_transport(call->target, args, call->err);
}

static int create_subsystem(struct nvl_call *call, const void *args)
{
	return nvl_target_create_subsystem(call->target, args, call->err);
}

static int delete_subsystem(struct nvl_call *call, const void *args)
{
	return nvl_target_delete_subsystem(call->target, ((const struct subsystem_args *)args)->nqn,
					   call->err);
}

/* The `data` of the methods that act on the subsystem that `nqn` names. */
typedef int subsystem_action(struct nvl_call *call, struct nvl_subsystem *subsystem,
			     const struct subsystem_args *args);

static int on_subsystem(struct nvl_call *call, const void *arguments)
{
	const struct subsystem_args *args = arguments;
	struct nvl_subsystem *subsystem = nvl_target_find_subsystem(call->target, args->nqn, call->err);

	return subsystem ? ((subsystem_action *)call->method->data)(call, subsystem, args) : -ENODEV;
}

static int add_ns(struct nvl_call *call, struct nvl_subsystem *subsystem, const struct subsystem_args *args)
{
	uint32_t nsid;
	int rc = nvl_target_add_ns(call->target, subsystem, &args->namespace, &nsid, call->err);

	if (!rc)
		nvl_call_result(call, json_object_new_int64(nsid));
	return rc;
}

static int remove_ns(struct nvl_call *call, struct nvl_subsystem *subsystem,
		     const struct subsystem_args *args)
{
	return nvl_target_remove_ns(call->target, subsystem, args->nsid, call->err);
}

static int add_listener(struct nvl_call *call, struct nvl_subsystem *subsystem,
			const struct subsystem_args *args)
{
	bool chosen = json_object_object_get(call->request->params, "sock_impl");
	struct nvl_listener_opts opts = { chosen ? args->sock_impl : NVL_SOCK_KINDS, args->ana_state,
					  args->secure_channel };

	return nvl_target_add_listener(call->target, subsystem, &args->listen_address, &opts, call->err);
}

static int remove_listener(struct nvl_call *call, struct nvl_subsystem *subsystem,
			   const struct subsystem_args *args)
{
	return nvl_target_remove_listener(call->target, subsystem, &args->listen_address, call->err);
}

static int look_up_keys(struct nvl_call *call, const struct subsystem_args *args, struct nvl_host_keys *keys)
{
	const struct nvl_keyring *ring = &call->target->keyring;

	if (nvl_keyring_look_up(ring, "psk", args->psk, NVL_KEY_TLS, &keys->psk, call->err))
		return -EINVAL;
	return nvl_keyring_look_up_dhchap(ring, args->dhchap_key, args->dhchap_ctrlr_key, &keys->dhchap_key,
					  &keys->dhchap_ctrlr_key, call->err);
}

/* Of a call that has failed, perhaps over another parameter. NULL unless it names a subsystem and a host. */
static struct nvl_subsystem *decode_names(struct nvl_call *call, struct subsystem_args *args)
{
	struct json_object *params = call->request->params, *names = json_object_new_object();
	struct nvl_error ignored;

	nvl_put(names, "nqn", json_object_get(json_object_object_get(params, "nqn")));
	nvl_put(names, "host", json_object_get(json_object_object_get(params, "host")));

	int rc = nvl_params_decode(&(struct nvl_decoder){ .err = &ignored }, call->method->params, names,
				   args);

	json_object_put(names);
	return rc ? NULL : nvl_target_find_subsystem(call->target, args->nqn, &ignored);
}

static bool names_key(const struct nvl_call *call, const char *parameter)
{
	return json_object_get_string_len(json_object_object_get(call->request->params, parameter)) > 0;
}

/* A host that is added twice keeps what it has, unless that is less than the second call asks for. */
static bool is_harmless_repeat(const struct nvl_call *call, const struct nvl_host *host)
{
	return host && call->err->code == EEXIST && (host->keys.psk || !names_key(call, "psk")) &&
	       (host->keys.dhchap_key || !names_key(call, "dhchap_key"));
}

/* A load that goes on after an error must not leave the host without keys, or to allow_any_host. So it gets
 * one that can never be read, also after a restart. */
static void shut_out(struct nvl_call *call)
{
	struct subsystem_args args = { 0 };
	struct nvl_subsystem *subsystem = decode_names(call, &args);
	struct nvl_host *host = subsystem ? nvl_subsystem_find_host(subsystem, args.host) : NULL;
	struct nvl_keyring *ring = &call->target->keyring;
	struct nvl_key *key = nvl_keyring_find(ring, UNUSABLE_KEY);

	if (!subsystem || is_harmless_repeat(call, host))
		return;
	if (!key && !nvl_keyring_prepare(ring, UNUSABLE_KEY, "/dev/null", &key, NULL))
		nvl_keyring_add(ring, key);
	if (!key)
		return;

	struct nvl_host_keys keys = { .psk = names_key(call, "psk") ? key : NULL, .dhchap_key = key };

	if (host)
		nvl_subsystem_set_keys(subsystem, host, &keys);
	else
		nvl_subsystem_add_host_with_keys(subsystem, args.host, &keys, NULL);
}

static int set_keys(struct nvl_call *call, struct nvl_subsystem *subsystem, const struct subsystem_args *args)
{
	struct nvl_host *host = nvl_subsystem_find_host(subsystem, args->host);
	struct nvl_host_keys keys;

	if (!host)
		return nvl_fail(call->err, ENOENT, "host '%s' is not on the list of %s", args->host,
				args->nqn);

	int rc = look_up_keys(call, args, &keys);

	if (!rc)
		nvl_subsystem_set_keys(subsystem, host, &keys);
	return rc;
}

static int add_host(struct nvl_call *call, struct nvl_subsystem *subsystem, const struct subsystem_args *args)
{
	struct nvl_host_keys keys;
	int rc = look_up_keys(call, args, &keys);

	return rc ? rc : nvl_subsystem_add_host_with_keys(subsystem, args->host, &keys, call->err);
}

static int remove_host(struct nvl_call *call, struct nvl_subsystem *subsystem,
		       const struct subsystem_args *args)
{
	return nvl_target_remove_host(call->target, subsystem, args->host, args->timeout_ms * MSEC,
				      call->err);
}

static int allow_any_host(struct nvl_call *call, struct nvl_subsystem *subsystem,
			  const struct subsystem_args *args)
{
	nvl_list_for_each(listener, &subsystem->listeners, struct nvl_listener, link)
		if (args->allow_any_host && listener->port.is_secure)
			return nvl_fail(call->err, EINVAL,
					"allow_any_host cannot go with secure_channel; remove the listener "
					"on traddr %s, trsvcid %s first",
					listener->port.address.traddr, listener->port.address.trsvcid);
	nvl_subsystem_allow_any_host(subsystem, args->allow_any_host);
	return 0;
}

static int pause_accepting(struct nvl_call *call, const void *args)
{
	nvl_store(call->target->acceptor.paused_until,
		  nvl_clock_now() + ((const struct subsystem_args *)args)->timeout_ms * MSEC);
	return 0;
}

#define CONFIG(kind, field, ...) NVL_PARAM(kind, struct config_args, field, __VA_ARGS__)
#define ARG(kind, field, ...) NVL_PARAM(kind, struct subsystem_args, field, __VA_ARGS__)
#define ADDRESS_PART(kind, field, ...) NVL_PARAM(kind, struct nvl_listen_address, field, __VA_ARGS__)
#define PASSTHRU(key) NVL_IGNORED(BOOL, key, .help = "No command is passed through")
#define NQN ARG(TEXT, nqn, .flags = NVL_REQUIRED, .help = "The subsystem")
#define HOST ARG(TEXT, host, .flags = NVL_REQUIRED, .help = "The host's NQN")
#define DHCHAP_KEYS                                                                                          \
	ARG(TEXT, dhchap_key, .help = "Name of the key that the host must prove it has"),                    \
		ARG(TEXT, dhchap_ctrlr_key,                                                                  \
		    .help = "Name of the key that the target proves it has, if the host asks")
#define ADDRESS                                                                                              \
	ARG(OBJECT, listen_address, .flags = NVL_REQUIRED, .members = nvl_address_params,                    \
	    .help = "The address")
#define ACTION(action, flag)                                                                                 \
	.target_flag = (flag), .failure_code = NVL_RPC_INVALID_PARAMS, .run = on_subsystem, .data = (action)

const struct nvl_param nvl_address_params[] = {
	ADDRESS_PART(TEXT, trtype, .flags = NVL_REQUIRED, .cli = "-t", .help = "Transport: TCP or RDMA"),
	ADDRESS_PART(CHOICE, adrfam, .cli = "-f", .choices = nvl_adrfam_names,
		     .help = "Address family; that of traddr if left out"),
	ADDRESS_PART(TEXT, traddr, .flags = NVL_REQUIRED, .cli = "-a",
		     .help = "IP address; 0.0.0.0 or :: for all"),
	ADDRESS_PART(TEXT, trsvcid, .flags = NVL_NUMBER_TOO, .cli = "-s", .dflt_text = "4420",
		     .help = "Port"),
	NVL_PARAMS_END,
};

static const struct nvl_param passthru_params[] = {
	PASSTHRU("identify_ctrlr"),  PASSTHRU("identify_uuid_list"),
	PASSTHRU("get_log_page"),    PASSTHRU("get_set_features"),
	PASSTHRU("sanitize"),	     PASSTHRU("security_send_recv"),
	PASSTHRU("fw_update"),	     PASSTHRU("nvme_mi"),
	PASSTHRU("vendor_specific"), NVL_PARAMS_END,
};

static const struct nvl_param config_params[] = {
	CONFIG(TEXT, poll_groups_mask, .cli = "-m",
	       .help = "The cores that take connections; all if left out"),
	CONFIG(TEXT, discovery_filter, .cli = "-d",
	       .help = "Discovery shows only listeners that match its connection in these: transport, "
		       "address, svcid"),
	CONFIG(SET, discovery_filters, .choices = filter_names, .help = "The same, as an array"),
	NVL_UNSTORED(OBJECT, "admin_cmd_passthru", .members = passthru_params,
		     .help = "No command is passed through"),
	NVL_IGNORED(UINT, "acceptor_poll_rate", .cli = "-r", .help = "Connections are accepted as they come"),
	NVL_IGNORED(TEXT, "conn_sched", .cli = "-s", .help = "See enable_placement_id"),
	NVL_DHCHAP_PARAMS(struct config_args),
	NVL_IGNORED(TEXT, "dup_host_policy", .dflt_text = "allow",
		    .help = "A host may have any number of controllers"),
	NVL_PARAMS_END,
};

const struct nvl_method nvl_nvmf_methods[] = {
	{ "nvmf_set_config", "set_nvmf_target_config", "Set the target's options", NVL_AT_STARTUP,
	  config_params, sizeof(struct config_args), .saved_in = "nvmf", .run = set_config },
	{ "nvmf_set_max_subsystems", "set_nvmf_target_max_subsystems",
	  "Set how many subsystems there may be; 1,024 otherwise", NVL_AT_STARTUP,
	  NVL_ARGS(struct config_args,
		   CONFIG(UINT, max_subsystems, .flags = NVL_REQUIRED, .cli = "-x", .min = 1,
			  .max = SUBSYSTEMS_MAX, .help = "The number, without discovery")),
	  .saved_in = "nvmf", .run = set_max_subsystems },
	{ "nvmf_set_crdt", NULL, "Set the delays that hosts are asked to keep before a retry", NVL_AT_STARTUP,
	  NVL_ARGS(struct config_args,
		   CONFIG(UINT, crdt1, .cli = "-t1", .help = "The delay for every retry, in units of 100 ms"),
		   CONFIG(UINT, crdt2, .cli = "-t2", .help = "Only shown in Identify"),
		   CONFIG(UINT, crdt3, .cli = "-t3", .help = "Only shown in Identify")),
	  .saved_in = "nvmf", .run = set_retry_delays },
	{ "nvmf_create_transport", NULL, "Create a transport", NVL_AT_RUNTIME | NVL_LENIENT,
	  nvl_transport_params, sizeof(struct nvl_transport_args), .target_flag = "-g",
	  .failure_code = NVL_RPC_INTERNAL_ERROR, .run = create_transport },
	{ "nvmf_create_subsystem", "nvmf_subsystem_create", "Create a subsystem", NVL_AT_RUNTIME,
	  nvl_subsystem_params, sizeof(struct nvl_subsystem_opts), .positional = "nqn", .target_flag = "-t",
	  .failure_code = NVL_RPC_INTERNAL_ERROR, .run = create_subsystem },
	{ "nvmf_delete_subsystem", "delete_nvmf_subsystem",
	  "Delete a subsystem and end its connections; its disks stay", NVL_AT_RUNTIME,
	  NVL_ARGS(struct subsystem_args, NQN), .positional = "nqn", .target_flag = "-t",
	  .failure_code = NVL_RPC_INVALID_PARAMS, .run = delete_subsystem },
	{ "nvmf_subsystem_add_ns", NULL, "Export a disk as a namespace; gives its ID",
	  NVL_AT_RUNTIME | NVL_LENIENT,
	  NVL_ARGS(struct subsystem_args, NQN,
		   ARG(OBJECT, namespace, .flags = NVL_REQUIRED, .members = nvl_ns_params,
		       .help = "The namespace")),
	  .positional = "nqn bdev_name", ACTION(add_ns, "-t") },
	{ "nvmf_subsystem_remove_ns", NULL, "Remove a namespace, once its I/O has ended", NVL_AT_RUNTIME,
	  NVL_ARGS(struct subsystem_args, NQN,
		   ARG(UINT, nsid, .flags = NVL_REQUIRED, .help = "Namespace ID")),
	  .positional = "nqn nsid", ACTION(remove_ns, "-t") },
	{ "nvmf_subsystem_add_listener", NULL, "Serve a subsystem on an address",
	  NVL_AT_RUNTIME | NVL_LENIENT,
	  NVL_ARGS(struct subsystem_args, NQN, ADDRESS,
		   ARG(CHOICE, sock_impl, .cli = "-S", .choices = nvl_sock_kind_names,
		       .help = "Socket implementation, if not the default"),
		   ARG(BOOL, secure_channel, .cli = "-k", .help = "Require TLS; each host needs a psk"),
		   ARG(CHOICE, ana_state, .cli = "-n", .choices = nvl_ana_state_names,
		       .dflt = NVL_ANA_OPTIMIZED, .help = "ANA state of every group"),
		   NVL_IGNORED(INT, "numa_id", .dflt = -1, .help = "The NIC's node is looked up")),
	  .positional = "nqn", ACTION(add_listener, "-p") },
	{ "nvmf_pause_accepting", NULL,
	  "Keep new connections waiting, so that no host is refused while listeners are added", NVL_QUERY,
	  NVL_ARGS(struct subsystem_args, ARG(UINT, timeout_ms, .flags = NVL_REQUIRED, .max = 60000,
					      .help = "For how long from now; 0 ends the pause")),
	  .positional = "timeout_ms", .run = pause_accepting },
	{ "nvmf_subsystem_remove_listener", NULL,
	  "Stop serving a subsystem on an address, and end its connections there", NVL_AT_RUNTIME,
	  NVL_ARGS(struct subsystem_args, NQN, ADDRESS), .positional = "nqn", ACTION(remove_listener, "-p") },
	{ "nvmf_subsystem_add_host", NULL, "Allow a host", NVL_AT_RUNTIME | NVL_LENIENT,
	  NVL_ARGS(struct subsystem_args, NQN, HOST, ARG(TEXT, psk, .help = "Name of the host's TLS key"),
		   DHCHAP_KEYS),
	  .positional = "nqn host", ACTION(add_host, "-t"), .fail_closed = shut_out },
	{ "nvmf_subsystem_set_keys", NULL,
	  "Replace a host's DH-HMAC-CHAP keys; one that is left out is taken away", NVL_AT_RUNTIME,
	  NVL_ARGS(struct subsystem_args, NQN, HOST, DHCHAP_KEYS), .positional = "nqn host",
	  ACTION(set_keys, "-t"), .fail_closed = shut_out },
	{ "nvmf_subsystem_remove_host", NULL, "Take a host off the list, and end its connections",
	  NVL_AT_RUNTIME,
	  NVL_ARGS(struct subsystem_args, NQN, HOST,
		   ARG(UINT, timeout_ms, .cli = "-T", .max = 3600000,
		       .help = "How long to wait for its I/O; 0 for 30 s")),
	  .positional = "nqn host", ACTION(remove_host, "-t") },
	{ "nvmf_subsystem_allow_any_host", NULL,
	  "Let every host connect, or only those on the list; connections stay", NVL_AT_RUNTIME,
	  NVL_ARGS(struct subsystem_args, NQN,
		   ARG(BOOL, allow_any_host, .flags = NVL_REQUIRED, .cli = "-e --enable !-d !--disable",
		       .help = "Whether any host may")),
	  .positional = "nqn", ACTION(allow_any_host, "-t") },
	NVL_METHODS_END,
};
