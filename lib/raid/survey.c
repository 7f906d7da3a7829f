#include "raid/assembly.h"

#include <stdlib.h>

static int read_header(struct rd_survey *survey, struct rd_finding *finding, struct nvl_error *err)
{
	bool is_side = finding == &survey->side;
	struct rd_header *header = malloc(sizeof(*header));
	int rc = header ? nvl_rd_read_header(finding->disk, rd_timeout(survey->opts), header,
					     &finding->older_copy, err)
			: nvl_fail_no_memory(err);

	if (!rc && nvl_uuid_is_null(&survey->uuid))
		survey->uuid = header->uuid;
	if (!rc && nvl_uuid_equal(&survey->uuid, &header->uuid) &&
	    is_side == (header->own_slot == RD_SIDE_SLOT) &&
	    survey->opts->has_superblock == ((header->flags & RD_HAS_SUPERBLOCK) != 0))
		finding->header = header;
	else
		free(header);
	return rc;
}

int nvl_rd_check_taken(struct nvl_bdev *disk, uint64_t timeout, struct nvl_error *err)
{
	if (!nvl_bdev_is_remote(disk))
		return 0;

	void *block = malloc(disk->block_size);
	int rc = block ? nvl_bdev_read(disk, 0, block, disk->block_size, timeout, err)
		       : nvl_fail_no_memory(err);

	free(block);
	return rc == -EIO ? 0 : rc; /* a bad block says nothing against the rest of the disk */
}

/* Only fails for what rules out any start. */
static int look_at(struct rd_survey *survey, struct rd_finding *finding, struct nvl_error *err)
{
	const struct nvl_raid_opts *opts = survey->opts;
	bool is_side = finding == &survey->side;
	struct nvl_error reason = { 0 };
	int rc = (is_side ? 0 : nvl_bdev_check_unused(finding->disk, &reason))
			 ?: nvl_rd_check_idle(finding->disk, &reason);

	if (!rc && (opts->has_superblock || is_side))
		rc = read_header(survey, finding, &reason);
	else if (!rc)
		rc = nvl_rd_check_taken(finding->disk, rd_timeout(opts), &reason);
	finding->is_usable = !rc;
	finding->is_taken = rc == -EREMOTE;
	if (!rc || rc == -ENOENT)
		return 0;
	if (rc == -ENOTSUP || rc == -ENOMEM || (is_side && !opts->has_superblock))
		return nvl_fail(err, -rc, "%s", reason.message);
	if (!survey->failure && !is_side) {
		survey->failure = rc;
		survey->reason = reason;
	}
	return 0;
}

static void consider(struct rd_survey *survey, const struct rd_header *header)
{
	if (header && (!survey->newest || header->stamp.generation > survey->newest->stamp.generation))
		survey->newest = header;
}

int nvl_rd_survey(struct rd_survey *survey, struct nvl_bdev *const *disks, struct nvl_error *err)
{
	int rc = 0;

	survey->uuid = survey->opts->uuid;
	for (unsigned i = 0; !rc && i < survey->count; i++) {
		survey->disks[i].disk = disks[i];
		rc = disks[i] ? look_at(survey, &survey->disks[i], err) : 0;
		consider(survey, survey->disks[i].header);
	}
	survey->side.disk = survey->opts->side;
	if (!rc && survey->side.disk)
		rc = look_at(survey, &survey->side, err);
	consider(survey, survey->side.header);
	if (rc || survey->newest)
		return rc;
	/* A disk that cannot be read may well hold the array, so the caller must not create it anew. */
	if (survey->failure && survey->opts->has_superblock)
		return nvl_fail(err, survey->failure == -EUCLEAN ? EUCLEAN : ENODEV, "%s",
				survey->reason.message);
	return nvl_fail(err, ENOENT, "there is no metadata of raid bdev '%s'", survey->opts->name);
}

void nvl_rd_free_survey(struct rd_survey *survey)
{
	for (unsigned i = 0; i < survey->count; i++)
		free(survey->disks[i].header);
	free(survey->side.header);
	free(survey);
}
