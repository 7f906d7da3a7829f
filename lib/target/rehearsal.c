/* What a rehearsal has in place of the machine. */
#include "target/target.h"

#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>

void nvl_rehearse_host(char *host, size_t size, bool ipv6)
{
	uint32_t hash = nvl_text_hash(host);

	/* From ranges that no interface has. */
	if (nvl_endpoint_is_name(host))
		snprintf(host, size, ipv6 ? "100::%u:%u:%u" : "240.%u.%u.%u", hash >> 16 & 0xff,
			 hash >> 8 & 0xff, hash & 0xff);
}

int nvl_rehearse_lock(struct nvl_target *target, const struct nvl_bdev_opts *opts, struct nvl_error *err)
{
	if (!opts->filename[0] || opts->readonly)
		return 0;
	nvl_list_for_each(other, &target->bdevs, struct nvl_bdev, link)
		if (!other->opts.readonly && !(other->opts.shared && opts->shared) &&
		    !strcmp(other->opts.filename, opts->filename))
			return nvl_fail(
				err, EBUSY,
				"filename '%s' is in use by bdev '%s'; if both must write to it, create "
				"both with shared: true",
				opts->filename, other->opts.name);
	return 0;
}

int nvl_rehearse_bind(const union nvl_endpoint *at, const union nvl_endpoint *taken, struct nvl_error *err)
{
	char name[NVL_ENDPOINT_TEXT_SIZE], other[NVL_ENDPOINT_TEXT_SIZE];

	if (at->any.sa_family != taken->any.sa_family || nvl_endpoint_port(at) != nvl_endpoint_port(taken) ||
	    !(nvl_endpoint_is_wildcard(at) || nvl_endpoint_is_wildcard(taken)))
		return 0;
	return nvl_fail(
		err, EADDRINUSE,
		"cannot listen on %s beside %s, since a wildcard address takes the whole port; use the "
		"same address for both, or another port",
		nvl_endpoint_format(at, name), nvl_endpoint_format(taken, other));
}

int nvl_rehearse_attach(struct nvl_target *target, const struct nvl_drive_opts *opts, struct nvl_drive **out,
			struct nvl_error *err)
{
	struct nvl_nvme_remote at = opts->at;
	bool ipv6 = strchr(at.adrfam, '6') ||
		    (!at.adrfam[0] && (strchr(at.traddr, ':') || strchr(at.hostaddr, ':')));

	nvl_rehearse_host(at.traddr, sizeof(at.traddr), ipv6);
	nvl_rehearse_host(at.hostaddr, sizeof(at.hostaddr), ipv6);
	if (nvl_drive_is_remote(opts) && nvl_nvme_check_remote(&at, err))
		return -EINVAL;

	struct nvl_drive *drive = nvl_alloc_lines(sizeof(*drive));
	struct nvl_nvme_ctrlr *ctrlr = nvl_alloc_lines(sizeof(*ctrlr));

	if (!drive || !ctrlr) {
		free(drive);
		free(ctrlr);
		return nvl_fail_no_memory(err);
	}
	drive->opts = *opts;
	nvl_key_hold(opts->at.tls_key);
	drive->env = &target->drive_env;
	drive->ctrlr = ctrlr;
	NVL_TEXT_COPY(ctrlr->subnqn, opts->name); /* its disks' UUIDs follow from that */
	nvl_list_append(&target->drives, &drive->link);
	*out = drive;
	return 0;
}

void nvl_rehearse_detach(struct nvl_drive *drive)
{
	nvl_key_drop(drive->opts.at.tls_key);
	free(drive->ctrlr);
	free(drive);
}

/* The N of NAMEnN, or 0. */
static uint32_t nsid_in(const char *disk, const char *drive)
{
	size_t len = strlen(drive);
	char *end;

	if (strncmp(disk, drive, len) != 0 || disk[len] != 'n' || disk[len + 1] < '1' || disk[len + 1] > '9')
		return 0;

	unsigned long long nsid = strtoull(disk + len + 1, &end, 10);

	return *end || nsid >= NVL_NSID_ALL ? 0 : (uint32_t)nsid;
}

bool nvl_rehearse_namespace(struct nvl_target *target, const char *name)
{
	nvl_list_for_each(drive, &target->drives, struct nvl_drive, link) {
		struct nvl_nvme_identity *id = &drive->ctrlr->id;
		uint32_t nsid = nsid_in(name, drive->opts.name);
		struct nvl_bdev *bdev;

		if (!nsid || id->ns_count == NVL_NVME_MAX_NAMESPACES)
			continue;
		id->ns[id->ns_count] = (struct nvl_nvme_ns){ .nsid = nsid, .block_shift = 9, .blocks = 1 };
		return !nvl_drive_create_bdev(drive, &id->ns[id->ns_count++], &bdev, NULL) &&
		       !nvl_target_adopt_bdev(target, bdev, NULL);
	}
	return false;
}

bool nvl_rehearsal_hides_uuids(struct nvl_target *target)
{
	nvl_list_for_each(bdev, &target->bdevs, struct nvl_bdev, link)
		if ((bdev->opts.filename[0] || nvl_rbd_opts_of(bdev)) && nvl_uuid_is_null(&bdev->opts.uuid))
			return true;
	return !nvl_list_empty(&target->drives);
}
