#include "guard.h"

#include "bdev/blocking.h"
#include "signatures.h"
#include "util/log.h"

#include <stdlib.h>

static int read_part(struct disk *disk, uint8_t *data, uint64_t offset, uint64_t len, struct nvl_error *err)
{
	struct nvl_error cause;
	int rc = nvl_bdev_read(disk->bdev, offset, data, len, PATIENCE, &cause);

	if (rc == -ETIMEDOUT)
		return nvl_fail(err, ETIMEDOUT, "%s did not answer a read within %" PRIu64 " s", disk->name,
				PATIENCE / SEC);
	if (rc)
		return nvl_fail(err, -rc,
				"cannot tell whether %s is in use: %s; --force writes without looking",
				disk->name, cause.message);
	disk_count_io(disk, &(struct nvl_bdev_io){ .op = NVL_BDEV_READ, .offset = offset, .len = len },
		      &disk->guard_reads);
	return 0;
}

static int inspect(struct disk_ends *ends, struct disk *disk, struct nvl_error *err)
{
	uint64_t tail = NVL_MIN(disk->size, (uint64_t)SIGNATURES_TAIL), offset;
	int rc = read_part(disk, ends->head, 0, NVL_MIN(disk->size, SIGNATURES_HEAD), err);

	if (!rc)
		rc = read_part(disk, ends->tail, disk->size - tail, tail, err);
	if (rc)
		return rc;
	ends->size = disk->size;

	const char *found = find_signature(ends, &offset);

	if (found)
		return nvl_fail(err, EEXIST,
				"%s has %s (signature at byte %" PRIu64
				"), which this workload would destroy; "
				"nothing was written, and --force writes anyway",
				disk->name, found, offset);
	return 0;
}

int guard_disks(struct disks *disks, struct nvl_error *err)
{
	struct disk_ends *ends = nvl_alloc_lines(sizeof(*ends));
	struct nvl_error latest;
	int rc = 0;

	if (!ends)
		return nvl_fail_no_memory(err);
	/* --force covers all disks, so the user must hear of all. */
	for (unsigned i = 0; i < disks->count && rc != -ETIMEDOUT; i++) {
		int outcome = inspect(ends, &disks->at[i], &latest);

		if (!outcome)
			continue;
		if (rc)
			nvl_log(NVL_LOG_ERROR, "%s", err->message);
		*err = latest;
		rc = outcome;
	}
	free(ends);
	return rc;
}
