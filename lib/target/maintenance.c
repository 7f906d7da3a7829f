#include "target/maintenance.h"

#include "util/file.h"
#include "util/log.h"

#include <stdlib.h>
#include <sys/stat.h>

/* The command is a user of each bdev that it may harm, so that nobody else can become one while it runs. */
struct hold {
	struct nvl_bdev_user user;
	struct hold *next;
};

/* A drive with two ports or with virtual functions can be attached more than once. */
static bool share_namespaces(const struct nvl_nvme_ctrlr *a, const struct nvl_nvme_ctrlr *b)
{
	if (*a->subnqn || *b->subnqn)
		return !strcmp(a->subnqn, b->subnqn);
	return a->id.vendor == b->id.vendor && !strcmp(a->id.model, b->id.model) &&
	       !strcmp(a->id.serial, b->id.serial);
}

static int take_hold(struct nvl_bdev *bdev, struct hold **holds, struct nvl_error *err)
{
	struct hold *hold = malloc(sizeof(*hold));

	if (!hold)
		return nvl_fail_no_memory(err);
	*hold = (struct hold){ .user = { .type = NVL_USER_JOB, .name = "a command of bdev_nvme_send_cmd" },
			       .next = *holds };

	int rc = nvl_bdev_attach(bdev, &hold->user, err);

	if (rc) {
		free(hold);
		return rc;
	}
	nvl_controller_of(bdev)->holds++;
	*holds = hold;
	return 0;
}

static void drop_holds(struct hold *holds)
{
	while (holds) {
		struct hold *next = holds->next;

		nvl_controller_of(holds->user.bdev)->holds--;
		nvl_bdev_detach(&holds->user);
		free(holds);
		holds = next;
	}
}

/* The monitors change their tables of namespaces at any time, so this goes by the target's bdevs. */
static int hold_disks(struct nvl_target *target, const struct nvl_nvme_ctrlr *ctrlr, uint32_t nsid,
		      struct hold **holds, struct nvl_error *err)
{
	nvl_list_for_each(bdev, &target->bdevs, struct nvl_bdev, link) {
		const struct nvl_controller *owner = nvl_controller_of(bdev);

		if (!owner || !share_namespaces(owner->ctrlr, ctrlr))
			continue;

		int rc = nsid == NVL_NSID_ALL || nsid == nvl_controller_ns_of(bdev)->nsid
				 ? take_hold(bdev, holds, err)
				 : 0;

		if (rc)
			return rc;
	}
	return 0;
}

/* The namespaces are read again even after a failure, since the command may have done a part of its work. */
static int send_and_rescan(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_raw *raw, bool rescans,
			   struct nvl_error *err)
{
	int rc = nvl_nvme_send_raw(ctrlr, raw, err);

	if (rescans)
		nvl_nvme_rescan(ctrlr);
	return rc;
}

int nvl_target_send_raw(struct nvl_target *target, struct nvl_controller *controller,
			struct nvl_nvme_raw *raw, struct nvl_error *err)
{
	struct nvl_nvme_ctrlr *ctrlr = nvl_controller_live_path(controller)->ctrlr;
	enum nvl_nvme_harm harm = NVL_NVME_HARMS_ALL;
	struct hold *holds = NULL;
	int rc = nvl_yielding(target, nvl_nvme_judge_raw(ctrlr, raw, &harm, err));

	if (rc)
		return rc;
	if (harm >= NVL_NVME_HARMS_NS)
		rc = hold_disks(target, ctrlr, harm == NVL_NVME_HARMS_NS ? raw->sqe.nsid : NVL_NSID_ALL,
				&holds, err);
	if (rc) {
		drop_holds(holds);
		nvl_error_prefix(err, "opcode %#x could destroy or reshape %s, and ", raw->sqe.opcode,
				 harm == NVL_NVME_HARMS_NS ? "its namespace" : "any namespace");
		return rc;
	}

	bool rescans = harm != NVL_NVME_HARMLESS && (!raw->is_io || harm == NVL_NVME_HARMS_ALL);

	if (rescans)
		nvl_notice("controller '%s' gets the raw opcode %#x, for namespace %#x",
			   controller->opts.name, raw->sqe.opcode, raw->sqe.nsid);
	rc = nvl_yielding(target, send_and_rescan(ctrlr, raw, rescans, err));
	drop_holds(holds);
	if (rescans)
		nvl_yielding(target, (nvl_nvme_report_changes(ctrlr), 0));
	return rc;
}

static int commit_file(struct nvl_nvme_ctrlr *ctrlr, const char *path, const char **needs,
		       struct nvl_error *err)
{
	struct stat about;
	char *image = NULL;
	size_t size = 0;

	/* Opening a pipe could wait for ever. */
	if (!stat(path, &about) && !S_ISREG(about.st_mode))
		return nvl_fail(err, EINVAL, "filename '%s' is not a regular file", path);

	int rc = nvl_file_read_all(path, NVL_FIRMWARE_SIZE_MAX, &image, &size, err);

	if (rc)
		return rc;
	if (!size || size % 4)
		rc = nvl_fail(err, EINVAL,
			      "filename '%s' has %zu bytes, but a firmware image has a multiple of 4", path,
			      size);
	else
		rc = nvl_nvme_commit_firmware(ctrlr, image, size, needs, err);
	free(image);
	return rc;
}

int nvl_target_apply_firmware(struct nvl_target *target, struct nvl_controller *controller, const char *path,
			      const char **needs, struct nvl_error *err)
{
	struct nvl_controller *live = nvl_controller_live_path(controller);
	int rc = nvl_yielding(target, commit_file(live->ctrlr, path, needs, err));

	if (rc)
		return rc;
	nvl_notice("controller '%s' has taken the firmware %s", controller->opts.name, path);
	if (*needs)
		return 0;
	rc = nvl_target_reset_controller(target, live, live->opts.at.traddr, err);
	if (rc)
		nvl_error_prefix(err, "the firmware is committed, but the reset has failed: ");
	return rc;
}
