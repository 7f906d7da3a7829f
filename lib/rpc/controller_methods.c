/* Methods about NVMe controllers: PCIe drives and remote ones. */
#include "rpc/method.h"

#include "env/pci.h"
#include "rpc/health.h"
#include "util/text.h"

#include <strings.h>

struct controller_args {
	char name[NVL_BDEV_NAME_SIZE], traddr[256];
	char dhchap_key[NVL_KEY_NAME_SIZE], dhchap_ctrlr_key[NVL_KEY_NAME_SIZE];
};

static int attach(struct nvl_call *call, const void *args)
{
	struct nvl_id id = nvl_controller_kind.key(args);

	if (nvl_config_attach_controller(&call->change, args))
		return call->change.rc;

	const struct nvl_controller *controller = nvl_config_find(call->change.config, &id)->live;
	const struct nvl_nvme_identity *identity = controller ? &controller->ctrlr->id : NULL;
	struct json_object *names = nvl_call_result(call, json_object_new_array());

	for (unsigned i = 0; identity && i < identity->ns_count; i++)
		if (identity->ns[i].user)
			nvl_put_text(names, NULL, ((const struct nvl_bdev *)identity->ns[i].user)->opts.name);
	return 0;
}

static int get_controller(struct nvl_call *call, const void *args)
{
	struct nvl_id id = nvl_id_of(NVL_CONTROLLER, "%s", ((const struct controller_args *)args)->name);

	call->change.outcome = nvl_config_get(&call->change, &id, "name");
	return call->change.rc;
}

static bool is_same_address(const char *given, const char *traddr)
{
	char address[NVL_PCI_ADDRESS_SIZE];

	return !strcmp(given, traddr) ||
	       (!nvl_pci_parse_address(given, address, NULL) && !strcmp(address, traddr));
}

static int detach(struct nvl_call *call, const void *arguments)
{
	const struct controller_args *args = arguments;

	if (get_controller(call, args) || !call->change.outcome)
		return call->change.rc;

	const char *traddr = ((const struct nvl_controller_opts *)call->change.outcome->params)->at.traddr;
	struct nvl_id id = nvl_id_of_name(call->change.outcome->name);
	const struct nvl_controller *live = call->change.outcome->is_busy ? NULL : call->change.outcome->live;

	/* A drive that has moved answers to its configured address and to its present one. */
	if (args->traddr[0] && !is_same_address(args->traddr, traddr) &&
	    !(live && is_same_address(args->traddr, live->opts.at.traddr)))
		return nvl_refuse(&call->change, "traddr", ENODEV,
				  "No such device: controller '%s' has traddr %s, not '%s'", args->name,
				  traddr, args->traddr);
	return nvl_config_remove(&call->change, &id, 0);
}

static int reset(struct nvl_call *call, const void *args)
{
	struct nvl_object *object = call->change.outcome;
	const struct nvl_controller *controller = nvl_target_find_controller(
		call->target, ((const struct controller_args *)args)->name, call->err);

	return controller ? nvl_config_reset_controller(&call->change, object, controller->opts.at.traddr)
			  : -ENODEV;
}

static int set_keys(struct nvl_call *call, const void *arguments)
{
	const struct controller_args *args = arguments;

	if (get_controller(call, args) || !call->change.outcome)
		return call->change.rc;

	struct nvl_controller_opts opts = *(const struct nvl_controller_opts *)call->change.outcome->params;

	if (!nvl_controller_is_remote(&opts))
		return nvl_refuse(&call->change, "name", EINVAL,
				  "name '%s' is a PCIe drive, which has no keys", opts.name);
	NVL_TEXT_COPY(opts.dhchap_key, args->dhchap_key);
	NVL_TEXT_COPY(opts.dhchap_ctrlr_key, args->dhchap_ctrlr_key);
	return nvl_config_update(&call->change, call->change.outcome, &opts);
}

void nvl_put_controller_address(struct json_object *object, const struct nvl_controller *controller)
{
	struct json_object *trid = nvl_put_object(object, "trid");

	nvl_put_text(trid, "trtype", controller->opts.trtype);
	nvl_put_text(trid, "traddr", controller->opts.at.traddr);
	if (!nvl_controller_is_remote(&controller->opts))
		return;
	nvl_put_text(trid, "adrfam",
		     strchr(controller->opts.at.traddr, ':') ||
				     !strcasecmp(controller->opts.at.adrfam, "ipv6")
			     ? "IPv6"
			     : "IPv4");
	nvl_put_text(trid, "trsvcid",
		     controller->opts.at.trsvcid[0] ? controller->opts.at.trsvcid : NVL_DEFAULT_PORT);
	nvl_put_text(trid, "subnqn", controller->opts.at.subnqn);
}

static int get_controllers(struct nvl_call *call, const void *arguments)
{
	const struct controller_args *args = arguments;
	struct json_object *rows = nvl_call_result(call, json_object_new_array());

	if (args->name[0] && !nvl_target_find_controller(call->target, args->name, call->err))
		return -ENODEV;
	nvl_list_for_each(controller, &call->target->controllers, struct nvl_controller, link) {
		if (args->name[0] && strcmp(args->name, controller->opts.name) != 0)
			continue;

		struct json_object *row = nvl_put_object(rows, NULL);

		nvl_put_text(row, "name", controller->opts.name);

		struct json_object *path = nvl_put_object(nvl_put_array(row, "ctrlrs"), NULL);

		nvl_put_text(path, "state", nvl_nvme_state_names[nvl_load(controller->ctrlr->state)]);
		nvl_put_controller_address(path, controller);
		nvl_put_uint(path, "cntlid", nvl_load(controller->ctrlr->id.cntlid));
		nvl_put_int(path, "numa_id", controller->ctrlr->node);
		nvl_put_uint(path, "num_io_queues", controller->ctrlr->queue_count);
		nvl_put_uint(path, "resets", nvl_load(controller->ctrlr->resets));
		nvl_put_uint(path, "aborts", nvl_load(controller->ctrlr->aborts));
		nvl_put_controller_health(path, controller->ctrlr);
	}
	return 0;
}

#define ONE_PATH "A controller has one path"

const struct nvl_method nvl_controller_methods[] = {
	{ "bdev_nvme_set_options", "set_bdev_nvme_options",
	  "Set the driver's options, before any controller is attached", NVL_ANY_TIME, nvl_nvme_params,
	  sizeof(struct nvl_nvme_opts), .kind = &nvl_nvme_options_kind, .edit = nvl_method_set_options },
	{ "bdev_nvme_attach_controller", "construct_nvme_bdev",
	  "Take a PCIe drive, or connect to a remote controller; each namespace becomes a disk",
	  NVL_AT_RUNTIME | NVL_GIVES_NAMES, nvl_controller_params, sizeof(struct nvl_controller_opts),
	  .kind = &nvl_controller_kind, .edit = attach },
	{ "bdev_nvme_detach_controller", "delete_nvme_controller", "Shut a controller down and let go of it",
	  NVL_AT_RUNTIME,
	  NVL_ARGS(struct controller_args,
		   NVL_PARAM(TEXT, struct controller_args, name, .flags = NVL_REQUIRED,
			     .help = "The controller"),
		   NVL_PARAM(TEXT, struct controller_args, traddr, .cli = "-a",
			     .help = "Its address, as a check"),
		   NVL_IGNORED(TEXT, "trtype", .cli = "-t", .help = ONE_PATH),
		   NVL_IGNORED(TEXT, "adrfam", .cli = "-f", .help = ONE_PATH),
		   NVL_IGNORED(TEXT, "trsvcid", .cli = "-s", .help = ONE_PATH),
		   NVL_IGNORED(TEXT, "subnqn", .cli = "-n", .help = ONE_PATH),
		   NVL_IGNORED(TEXT, "hostaddr", .cli = "-i", .help = ONE_PATH),
		   NVL_IGNORED(TEXT, "hostsvcid", .cli = "-c", .help = ONE_PATH)),
	  .positional = "name", .kind = &nvl_controller_kind, .edit = detach },
	{ "bdev_nvme_reset_controller", NULL, "Reset a controller; its I/O waits meanwhile",
	  NVL_AT_RUNTIME | NVL_NOT_STATE,
	  NVL_ARGS(struct controller_args,
		   NVL_PARAM(TEXT, struct controller_args, name, .flags = NVL_REQUIRED,
			     .help = "The controller"),
		   NVL_IGNORED(UINT, "cntlid", .cli = "-c", .help = ONE_PATH)),
	  .positional = "name", .check = get_controller, .run = reset },
	{ "bdev_nvme_set_keys", NULL,
	  "Replace a remote controller's DH-HMAC-CHAP keys, and authenticate again", NVL_AT_RUNTIME,
	  NVL_ARGS(struct controller_args,
		   NVL_PARAM(TEXT, struct controller_args, name, .flags = NVL_REQUIRED,
			     .help = "The controller"),
		   NVL_CONTROLLER_KEY_PARAMS(struct controller_args)),
	  .positional = "name", .kind = &nvl_controller_kind, .edit = set_keys },
	{ "bdev_nvme_get_controllers", "get_nvme_controllers", "List the attached controllers", NVL_QUERY,
	  NVL_ARGS(struct controller_args,
		   NVL_PARAM(TEXT, struct controller_args, name, .cli = "-n", .help = "Only this one")),
	  .run = get_controllers },
	NVL_METHODS_END,
};
