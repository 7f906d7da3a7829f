/* Methods about NVMe drives. */
#include "rpc/method.h"

#include "env/pci.h"

#include <strings.h>

struct drive_args {
	char name[NVL_BDEV_NAME_SIZE], traddr[256];
	char dhchap_key[NVL_KEY_NAME_SIZE], dhchap_ctrlr_key[NVL_KEY_NAME_SIZE];
};

static int set_options(struct nvl_call *call, const void *arguments)
{
	const struct nvl_nvme_opts *args = arguments;

	if (nvl_dhchap_check_params(args->dhchap_digests, args->dhchap_dhgroups, call->err))
		return -EINVAL;
	if (!nvl_list_empty(&call->target->drives))
		return nvl_fail(
			call->err, EPERM,
			"a controller is attached; set the options before bdev_nvme_attach_controller");
	nvl_call_overlay(call, &call->target->nvme_opts);
	return 0;
}

static int attach(struct nvl_call *call, const void *args)
{
	struct nvl_drive *drive;
	int rc = nvl_target_attach_drive(call->target, args, &drive, call->err);

	if (rc)
		return rc;

	struct json_object *names = nvl_call_result(call, json_object_new_array());

	nvl_list_for_each(bdev, &call->target->bdevs, struct nvl_bdev, link)
		if (nvl_drive_of(bdev) == drive)
			nvl_put_text(names, NULL, bdev->opts.name);
	return 0;
}

static int detach(struct nvl_call *call, const void *arguments)
{
	const struct drive_args *args = arguments;
	struct nvl_drive *drive = nvl_target_find_drive(call->target, args->name, call->err);
	char address[NVL_PCI_ADDRESS_SIZE];

	if (!drive)
		return -ENODEV;
	if (args->traddr[0] && strcmp(args->traddr, drive->opts.at.traddr) != 0 &&
	    (nvl_pci_parse_address(args->traddr, address, NULL) ||
	     strcmp(address, drive->opts.at.traddr) != 0))
		return nvl_fail(call->err, ENODEV, "No such device: controller '%s' has traddr %s, not '%s'",
				args->name, drive->opts.at.traddr, args->traddr);
	return nvl_target_detach_drive(call->target, drive, call->err);
}

static int reset(struct nvl_call *call, const void *arguments)
{
	const struct drive_args *args = arguments;
	struct nvl_drive *drive = nvl_target_find_drive(call->target, args->name, call->err);

	return drive ? nvl_target_reset_drive(call->target, drive, drive->opts.at.traddr, call->err)
		     : -ENODEV;
}

static int set_keys(struct nvl_call *call, const void *arguments)
{
	const struct drive_args *args = arguments;
	struct nvl_drive *drive = nvl_target_find_drive(call->target, args->name, call->err);

	return drive ? nvl_target_set_drive_keys(call->target, drive, args->dhchap_key,
						 args->dhchap_ctrlr_key, call->err)
		     : -ENODEV;
}

void nvl_put_drive_address(struct json_object *object, const struct nvl_drive *drive)
{
	struct json_object *trid = nvl_put_object(object, "trid");

	nvl_put_text(trid, "trtype", drive->opts.trtype);
	nvl_put_text(trid, "traddr", drive->opts.at.traddr);
	if (!nvl_drive_is_remote(&drive->opts))
		return;
	nvl_put_text(trid, "adrfam",
		     strchr(drive->opts.at.traddr, ':') || !strcasecmp(drive->opts.at.adrfam, "ipv6")
			     ? "IPv6"
			     : "IPv4");
	nvl_put_text(trid, "trsvcid", drive->opts.at.trsvcid[0] ? drive->opts.at.trsvcid : NVL_DEFAULT_PORT);
	nvl_put_text(trid, "subnqn", drive->opts.at.subnqn);
}

static int get_controllers(struct nvl_call *call, const void *arguments)
{
	static const char *const states[] = { [NVL_NVME_ENABLED] = "enabled",
					      [NVL_NVME_RESETTING] = "resetting",
					      [NVL_NVME_FAILED] = "failed" };
	const struct drive_args *args = arguments;
	struct json_object *rows = nvl_call_result(call, json_object_new_array());

	if (args->name[0] && !nvl_target_find_drive(call->target, args->name, call->err))
		return -ENODEV;
	nvl_list_for_each(drive, &call->target->drives, struct nvl_drive, link) {
		if (args->name[0] && strcmp(args->name, drive->opts.name) != 0)
			continue;

		struct json_object *row = nvl_put_object(rows, NULL);

		nvl_put_text(row, "name", drive->opts.name);

		struct json_object *path = nvl_put_object(nvl_put_array(row, "ctrlrs"), NULL);

		nvl_put_text(path, "state", states[nvl_load(drive->ctrlr->state)]);
		nvl_put_drive_address(path, drive);
		nvl_put_uint(path, "cntlid", nvl_load(drive->ctrlr->id.cntlid));
		nvl_put_int(path, "numa_id", drive->ctrlr->node);
		nvl_put_uint(path, "num_io_queues", drive->ctrlr->queue_count);
		nvl_put_uint(path, "resets", nvl_load(drive->ctrlr->resets));
		nvl_put_uint(path, "aborts", nvl_load(drive->ctrlr->aborts));
	}
	return 0;
}

#define ONE_PATH "A drive has one path"

const struct nvl_method nvl_drive_methods[] = {
	{ "bdev_nvme_set_options", "set_bdev_nvme_options",
	  "Set the driver's options, before any drive is attached", NVL_ANY_TIME, nvl_nvme_params,
	  sizeof(struct nvl_nvme_opts), .saved_in = "bdev", .run = set_options },
	{ "bdev_nvme_attach_controller", "construct_nvme_bdev",
	  "Take a PCIe drive, or connect to a remote controller; each namespace becomes a disk",
	  NVL_AT_RUNTIME, nvl_drive_params, sizeof(struct nvl_drive_opts), .run = attach },
	{ "bdev_nvme_detach_controller", "delete_nvme_controller", "Shut a drive down and let go of it",
	  NVL_AT_RUNTIME,
	  NVL_ARGS(struct drive_args,
		   NVL_PARAM(TEXT, struct drive_args, name, .flags = NVL_REQUIRED, .help = "The controller"),
		   NVL_PARAM(TEXT, struct drive_args, traddr, .cli = "-a", .help = "Its address, as a check"),
		   NVL_IGNORED(TEXT, "trtype", .cli = "-t", .help = ONE_PATH),
		   NVL_IGNORED(TEXT, "adrfam", .cli = "-f", .help = ONE_PATH),
		   NVL_IGNORED(TEXT, "trsvcid", .cli = "-s", .help = ONE_PATH),
		   NVL_IGNORED(TEXT, "subnqn", .cli = "-n", .help = ONE_PATH),
		   NVL_IGNORED(TEXT, "hostaddr", .cli = "-i", .help = ONE_PATH),
		   NVL_IGNORED(TEXT, "hostsvcid", .cli = "-c", .help = ONE_PATH)),
	  .positional = "name", .run = detach },
	{ "bdev_nvme_reset_controller", NULL, "Reset a drive; its I/O waits meanwhile", NVL_AT_RUNTIME,
	  NVL_ARGS(struct drive_args,
		   NVL_PARAM(TEXT, struct drive_args, name, .flags = NVL_REQUIRED, .help = "The controller"),
		   NVL_IGNORED(UINT, "cntlid", .cli = "-c", .help = ONE_PATH)),
	  .positional = "name", .run = reset },
	{ "bdev_nvme_set_keys", NULL,
	  "Replace a remote controller's DH-HMAC-CHAP keys, and authenticate again", NVL_AT_RUNTIME,
	  NVL_ARGS(struct drive_args,
		   NVL_PARAM(TEXT, struct drive_args, name, .flags = NVL_REQUIRED, .help = "The controller"),
		   NVL_DRIVE_KEY_PARAMS(struct drive_args)),
	  .positional = "name", .run = set_keys },
	{ "bdev_nvme_get_controllers", "get_nvme_controllers", "List the attached drives", NVL_QUERY,
	  NVL_ARGS(struct drive_args,
		   NVL_PARAM(TEXT, struct drive_args, name, .cli = "-n", .help = "Only this one")),
	  .run = get_controllers },
	NVL_METHODS_END,
};
