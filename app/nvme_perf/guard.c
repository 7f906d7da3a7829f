#include "guard.h"

#include "bdev/signatures.h"
#include "util/log.h"

static void count_read(struct disk *disk, uint64_t offset, uint64_t len)
{
	disk_count_io(disk, &(struct nvl_bdev_io){ .op = NVL_BDEV_READ, .offset = offset, .len = len },
		      &disk->guard_reads);
}

static int inspect(struct disk *disk, struct nvl_error *err)
{
	struct nvl_signature found;
	struct nvl_error cause;
	int rc = nvl_bdev_find_signature(disk->bdev, PATIENCE, &found, &cause);

	if (rc == -ETIMEDOUT)
		return nvl_fail(err, ETIMEDOUT, "%s did not answer a read within %" PRIu64 " s", disk->name,
				PATIENCE / SEC);
	if (rc)
		return nvl_fail(err, -rc,
				"cannot tell whether %s is in use: %s; --force writes without looking",
				disk->name, cause.message);
	count_read(disk, 0, found.head_len);
	count_read(disk, disk->size - found.tail_len, found.tail_len);
	if (found.what)
		return nvl_fail(err, EEXIST,
				"%s has %s (signature at byte %" PRIu64
				"), which this workload would destroy; "
				"nothing was written, and --force writes anyway",
				disk->name, found.what, found.offset);
	return 0;
}

int guard_disks(struct disks *disks, struct nvl_error *err)
{
	struct nvl_error latest;
	int rc = 0;

	/* --force covers all disks, so the user must hear of all. */
	for (unsigned i = 0; i < disks->count && rc != -ETIMEDOUT; i++) {
		int outcome = inspect(&disks->at[i], &latest);

		if (!outcome)
			continue;
		if (rc)
			nvl_log(NVL_LOG_ERROR, "%s", err->message);
		*err = latest;
		rc = outcome;
	}
	return rc;
}
