/* What creating and assembling share: the checks of a disk, and making the bdev. */
#include "raid/array.h"

#include "util/clock.h"
#include "util/text.h"

uint64_t nvl_rd_random(void)
{
	struct nvl_uuid uuid;
	uint64_t halves[2];

	nvl_uuid_random(&uuid);
	memcpy(halves, &uuid, sizeof(halves));
	return halves[0] ^ halves[1];
}

/* NOLINTNEXTLINE(misc-no-recursion): no deeper than NVL_BDEV_HEIGHT_MAX */
bool nvl_rd_is_volatile(const struct nvl_bdev *disk)
{
	bool is_volatile = disk->is_volatile || (disk->driver == &nvl_null_driver && !disk->opts.taken_over);

	for (unsigned i = 0; nvl_bdev_has_fixed_lower(disk) && i < disk->lower_count; i++)
		is_volatile |=
			!disk->lower[i]->user.only_reads && nvl_rd_is_volatile(nvl_bdev_lower(disk, i));
	return is_volatile;
}

void nvl_rd_note_disk(struct rd_slot *slot, const struct nvl_bdev *disk)
{
	slot->disk = disk->uuid;
	slot->flags =
		(nvl_bdev_is_remote(disk) ? RD_REMOTE : 0) | (nvl_rd_is_volatile(disk) ? RD_VOLATILE : 0);
}

int nvl_rd_check_idle(const struct nvl_bdev *disk, struct nvl_error *err)
{
	if (nvl_load(disk->is_unavailable))
		return nvl_fail(err, EIO, "bdev '%s' is unavailable", disk->opts.name);
	if (!nvl_wait_until(!nvl_bdev_in_flight(disk), 20 * MSEC))
		return nvl_fail(err, EBUSY, "bdev '%s' still has I/O from earlier", disk->opts.name);
	return 0;
}

int nvl_rd_check_member(const struct rd_header *header, const struct nvl_bdev *disk, uint64_t blocks,
			struct nvl_error *err)
{
	const char *name = disk->opts.name;
	bool is_written = header->level == NVL_RAID1 || header->flags & RD_HAS_SUPERBLOCK;

	if (disk->block_size != header->block_size)
		return nvl_fail(err, EINVAL, "bdev '%s' has blocks of %u bytes, and raid bdev '%s' of %u",
				name, disk->block_size, header->name, header->block_size);
	if (nvl_load(disk->blocks) < header->data_offset + blocks)
		return nvl_fail(err, ENOSPC,
				"bdev '%s' has %" PRIu64 " blocks, and raid bdev '%s' needs %" PRIu64, name,
				nvl_load(disk->blocks), header->name, header->data_offset + blocks);
	if (is_written && disk->read_only)
		return nvl_fail(err, EROFS, "bdev '%s' is read-only", name);
	if (is_written && nvl_bdev_is_shared(disk))
		return nvl_fail(
			err, EINVAL,
			"bdev '%s' is shared with other daemons, and an array's metadata has one writer",
			name);
	return 0;
}

int nvl_rd_check_opts(const struct nvl_raid_opts *opts, unsigned count, struct nvl_error *err)
{
	const struct nvl_bdev *side = opts->side;

	if (!opts->name || !*opts->name || strlen(opts->name) >= NVL_RAID_NAME_SIZE)
		return nvl_fail(err, EINVAL, "the name of a raid bdev has 1 to %u bytes",
				NVL_RAID_NAME_SIZE - 1);
	if (count > NVL_RAID_MEMBERS_MAX)
		return nvl_fail(err, EINVAL, "a raid bdev has at most %u members", NVL_RAID_MEMBERS_MAX);
	if (side && (4 * KIB % side->block_size || side->blocks * side->block_size < NVL_RAID_METADATA_SIZE))
		return nvl_fail(err, EINVAL, "the side file of raid bdev '%s' is too small", opts->name);
	return 0;
}

int nvl_rd_write_headers(const struct rd_array *array, const struct rd_header *header, struct nvl_error *err)
{
	int rc =
		array->side ? nvl_rd_write_header(array->side, array->timeout, header, RD_SIDE_SLOT, err) : 0;

	for (unsigned slot = 0; !rc && header->data_offset && slot < header->slot_count; slot++)
		rc = nvl_rd_write_header(nvl_bdev_lower(&array->base, slot), array->timeout, header, slot,
					 err);
	return rc;
}

static int claim_disks(struct rd_array *array, const struct rd_plan *plan, struct nvl_error *err)
{
	int rc = 0;

	for (unsigned slot = 0; !rc && slot < plan->header.slot_count; slot++)
		if (plan->disks[slot])
			rc = nvl_bdev_add_lower(&array->base, plan->disks[slot], false, err);
	return rc;
}

static int erase_disks(const struct rd_array *array, struct nvl_error *err)
{
	const struct nvl_bdev *bdev = &array->base;
	int rc = array->side ? nvl_raid_erase(array->side, array->timeout, err) : 0;

	for (unsigned i = 0; !rc && array->header.data_offset && i < bdev->lower_count; i++)
		rc = nvl_raid_erase(nvl_bdev_lower(bdev, i), array->timeout, err);
	return rc;
}

/* A disk that has lost earlier writes fails one flush for that. One that is busy has hung already. */
static int flush_disk(const struct rd_array *array, struct nvl_bdev *disk, struct nvl_error *err)
{
	int rc = nvl_bdev_in_flight(disk) || nvl_load(disk->is_unavailable) ? 0 : -EIO;

	for (unsigned attempt = 0; attempt < 2 && rc == -EIO; attempt++)
		rc = nvl_bdev_flush(disk, array->timeout, err);
	return rc;
}

/* A process that was killed may have left its last header in a cache. A power cut could then take away what
 * this start relies on, such as a new size, or tear that copy while the other one is being written. */
static int flush_headers(const struct rd_array *array, struct nvl_error *err)
{
	const struct nvl_bdev *bdev = &array->base;
	int rc = array->side ? flush_disk(array, array->side, err) : 0;

	for (unsigned i = 0; array->header.data_offset && i < bdev->lower_count; i++)
		rc = flush_disk(array, nvl_bdev_lower(bdev, i), err) ?: rc;
	return rc;
}

static int start(struct rd_array *array, const struct nvl_raid_opts *opts, const struct rd_plan *plan,
		 struct nvl_error *err)
{
	int rc = plan->is_new ? erase_disks(array, err) : 0;

	if (rc)
		return rc;
	if (array->header.level == NVL_RAID1) {
		/* The mirror deals with a disk that fails once it writes there. */
		if (!plan->is_new && !plan->is_taken)
			flush_headers(array, NULL);
		return nvl_rd_start_mirror(array, opts, plan, err);
	}
	if (!plan->is_new)
		return array->header.stamp.generation > 1 ? flush_headers(array, err) : 0;
	array->header.stamp.generation++;
	return nvl_rd_write_headers(array, &array->header, err);
}

int nvl_rd_open(const struct nvl_raid_opts *opts, const struct rd_plan *plan, struct nvl_bdev **out,
		struct nvl_error *err)
{
	const struct rd_header *header = &plan->header;
	bool is_mirror = header->level == NVL_RAID1;
	struct nvl_bdev_opts disk_opts = { .uuid = header->uuid,
					   .num_blocks = header->blocks,
					   .block_size = header->block_size };

	NVL_TEXT_COPY(disk_opts.name, opts->name);

	struct nvl_bdev *bdev =
		nvl_bdev_new(is_mirror ? &nvl_mirror_driver : &nvl_stripe_driver, &disk_opts, plan->reactors);

	if (!bdev)
		return nvl_fail_no_memory(err);

	struct rd_array *array = rd_array_of(bdev);

	bdev->keeps_size = true;
	array->side = is_mirror || !opts->has_superblock ? opts->side : NULL;
	array->timeout = rd_timeout(opts);
	array->header = *header;
	array->header.stamp.session = nvl_rd_random();
	pthread_mutex_init(&array->info_lock, NULL);

	int rc = claim_disks(array, plan, err) ?: nvl_bdev_open(bdev, err);

	if (rc) {
		nvl_bdev_free(bdev);
		return rc;
	}
	rc = start(array, opts, plan, err);
	if (rc)
		nvl_bdev_destroy(bdev);
	else
		*out = bdev;
	return rc;
}
