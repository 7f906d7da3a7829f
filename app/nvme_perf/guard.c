#include "guard.h"

#include "env/memory.h"
#include "signatures.h"
#include "util/clock.h"
#include "util/log.h"

/* Not on a stack, since a read that is given up may still end. */
struct inspection {
	struct disk_ends ends;
	struct nvl_bdev_io io;
	struct nvl_msg start;
	struct nvl_bdev_channel *channel;
	bool has_ended;
};

static void note_end(struct nvl_bdev_io *io)
{
	nvl_store(nvl_container_of(io, struct inspection, io)->has_ended, true);
}

static void submit(struct nvl_msg *msg)
{
	struct inspection *inspection = nvl_container_of(msg, struct inspection, start);

	nvl_bdev_submit(inspection->channel, &inspection->io);
}

static int read_part(struct inspection *inspection, struct disk *disk, uint8_t *data, uint64_t offset,
		     uint64_t len, struct nvl_error *err)
{
	inspection->io = (struct nvl_bdev_io){
		.op = NVL_BDEV_READ, .offset = offset, .len = len, .data = data, .done = note_end
	};
	inspection->has_ended = false;
	inspection->channel = disk->bdev->channel[nvl_drive_of(disk->bdev)->users[0]->index];
	nvl_post(inspection->channel->reactor, &inspection->start, submit);
	if (!nvl_wait_until(nvl_load(inspection->has_ended), PATIENCE))
		return nvl_fail(err, ETIMEDOUT, "%s did not answer a read within %" PRIu64 " s", disk->name,
				PATIENCE / SEC);
	if (inspection->io.status)
		return nvl_fail(
			err, EIO,
			"cannot tell whether %s is in use: a read failed with status %#x; --force writes "
			"without looking",
			disk->name, inspection->io.status & NVL_SC_MASK);
	disk_count_io(disk, &inspection->io, &disk->guard_reads);
	return 0;
}

static int inspect(struct inspection *inspection, struct disk *disk, struct nvl_error *err)
{
	struct disk_ends *ends = &inspection->ends;
	uint64_t tail = NVL_MIN(disk->size, (uint64_t)SIGNATURES_TAIL), offset;
	int rc = read_part(inspection, disk, ends->head, 0, NVL_MIN(disk->size, SIGNATURES_HEAD), err);

	if (!rc)
		rc = read_part(inspection, disk, ends->tail, disk->size - tail, tail, err);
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
	struct inspection *inspection = nvl_dma_alloc(sizeof(*inspection), NVL_ANY_NODE);
	struct nvl_error latest;
	int rc = 0;

	if (!inspection)
		return nvl_fail_no_memory(err);
	/* --force covers all disks, so the user must hear of all. */
	for (unsigned i = 0; i < disks->count && rc != -ETIMEDOUT; i++) {
		if (!inspect(inspection, &disks->at[i], &latest))
			continue;
		if (rc)
			nvl_log(NVL_LOG_ERROR, "%s", err->message);
		*err = latest;
		rc = -latest.code;
	}
	if (rc != -ETIMEDOUT)
		nvl_dma_free(inspection, sizeof(*inspection));
	return rc;
}
