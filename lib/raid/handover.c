/* Arrays in an upgrade. The new program assembles them anew.
 *
 * A mirror whose writes have all ended has equal members, whatever its bitmap says. The record says so, which
 * spares both a flush in the pause and a resync after it. Only a rebuild or a resync that is under way needs
 * the last sweep of a close, to store how far it has come. */
#include "raid/mirror.h"

#include "bdev/handover.h"

#include <stdlib.h>

static bool has_metadata(const struct rd_array *array)
{
	return array->side || array->header.flags & RD_HAS_SUPERBLOCK;
}

static void save_header(struct nvl_bdev *bdev, struct nvl_writer *writer)
{
	const struct rd_array *array = rd_array_of(bdev);

	if (has_metadata(array))
		return;

	uint8_t *bytes = calloc(1, RD_HEADER_MAX);

	if (!bytes) {
		nvl_save_fail(writer, ENOMEM, "out of memory");
		return;
	}
	nvl_rd_encode(&array->header, RD_SIDE_SLOT, bytes);
	nvl_save_bytes(writer, "header", bytes, rd_header_length(&array->header));
	free(bytes);
}

const struct nvl_bdev_handover nvl_rd_stripe_handover = { .save = save_header };

static bool is_side_busy(const struct rd_mirror *mirror)
{
	return mirror->array.side && nvl_bdev_in_flight(mirror->array.side);
}

/* A member may have failed since the pause. One that is away, and still current, may lose writes that the
 * next program would never miss. */
static void check_still(const struct rd_mirror *mirror, struct nvl_writer *writer)
{
	if (is_side_busy(mirror))
		nvl_save_fail(writer, ETIMEDOUT, "bdev '%s': its side file has not finished its I/O",
			      rd_name(mirror));
	else if (mirror->suspects || mirror->may_differ)
		nvl_save_fail(writer, EAGAIN, "bdev '%s': a member has just failed; repeat the call",
			      rd_name(mirror));
	else if (mirror->commit.needs_header && !mirror->is_settled)
		nvl_save_fail(writer, EIO, "bdev '%s': its metadata cannot be written", rd_name(mirror));
	rd_for_each_slot(slot, mirror->dirty_count ? mirror->current
						   : 0) if (nvl_load(mirror->disks[slot]->is_unavailable))
		nvl_save_fail(writer, EHOSTUNREACH,
			      "bdev '%s': its member '%s' is away with writes that are not flushed",
			      rd_name(mirror), mirror->disks[slot]->opts.name);
}

static void save_scrub(const struct rd_sync *sync, struct nvl_writer *writer)
{
	const struct nvl_raid_scrub_report *scrub = &sync->scrub;

	if (scrub->kind == NVL_RAID_SCRUB_STOP)
		return;
	nvl_save_object(writer, "scrub");
	nvl_save_bool(writer, "repairs", scrub->kind == NVL_RAID_SCRUB_REPAIR);
	nvl_save_bool(writer, "running", scrub->is_running);
	nvl_save_bool(writer, "complete", scrub->is_complete);
	if (sync->scrub_source != NVL_RAID_ANY_SLOT)
		nvl_save_uint(writer, "source", sync->scrub_source);
	nvl_save_uint(writer, "offset", sync->scrubbed);
	nvl_save_uint(writer, "differing_blocks", scrub->differing_blocks);
	nvl_save_uint(writer, "repaired_blocks", scrub->repaired_blocks);
	nvl_save_uint(writer, "first_difference", scrub->first_difference);
	nvl_save_end(writer);
}

static void save_mirror(struct nvl_bdev *bdev, struct nvl_writer *writer)
{
	const struct rd_mirror *mirror = rd_mirror_of(bdev);

	check_still(mirror, writer);
	save_header(bdev, writer);
	if (!has_metadata(&mirror->array))
		nvl_save_bytes(writer, "bitmap", mirror->bitmap,
			       (size_t)rd_sector_count(mirror->region_count) * RD_SECTOR);
	nvl_save_bool(writer, "in_sync", !mirror->unsynced_count);
	nvl_save_bool(writer, "lost_writes", mirror->has_untold_loss);
	nvl_save_uint(writer, "bitmap_writes", mirror->bitmap_writes);
	nvl_save_uint(writer, "synced_bytes", mirror->synced_bytes);
	nvl_save_uint(writer, "unreadable_blocks", mirror->unreadable_blocks);
	save_scrub(&mirror->sync, writer);
	nvl_save_list(writer, "slots");
	for (unsigned slot = 0; slot < mirror->array.header.slot_count; slot++) {
		nvl_save_object(writer, NULL);
		nvl_save_uint(writer, "read_errors", mirror->members[slot].read_errors);
		nvl_save_uint(writer, "failures", mirror->members[slot].failures);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
}

static void restore_scrub(struct rd_mirror *mirror, struct nvl_reader saved)
{
	struct rd_sync *sync = &mirror->sync;
	uint32_t block_size = mirror->array.base.block_size;
	uint64_t size = mirror->array.header.blocks * block_size;

	if (!saved.member)
		return;
	sync->scrubbed = nvl_saved_uint(saved, "offset", size) / block_size * block_size;
	sync->scrub_source = nvl_saved_has(saved, "source")
				     ? (unsigned)nvl_saved_uint(saved, "source", NVL_RAID_MIRRORS_MAX - 1)
				     : NVL_RAID_ANY_SLOT;
	sync->scrub = (struct nvl_raid_scrub_report){
		.kind = nvl_saved_bool(saved, "repairs") ? NVL_RAID_SCRUB_REPAIR : NVL_RAID_SCRUB_CHECK,
		.is_running = nvl_saved_bool(saved, "running") && sync->scrubbed < size,
		.is_complete = nvl_saved_bool(saved, "complete"),
		.differing_blocks = nvl_saved_uint(saved, "differing_blocks", UINT64_MAX),
		.repaired_blocks = nvl_saved_uint(saved, "repaired_blocks", UINT64_MAX),
		.first_difference = nvl_saved_uint(saved, "first_difference", size),
	};
}

static void restore_at_home(struct rd_mirror *mirror, void *arg)
{
	struct nvl_reader saved = *(struct nvl_reader *)arg;
	struct rd_member *member = mirror->members;

	if (nvl_saved_bool(saved, "lost_writes"))
		nvl_store(mirror->has_untold_loss, true);
	mirror->bitmap_writes += nvl_saved_uint(saved, "bitmap_writes", INT64_MAX);
	mirror->synced_bytes += nvl_saved_uint(saved, "synced_bytes", INT64_MAX);
	nvl_atomic_add(mirror->unreadable_blocks, nvl_saved_uint(saved, "unreadable_blocks", INT64_MAX));
	restore_scrub(mirror, nvl_saved(saved, "scrub"));
	nvl_for_each_saved(slot, saved, "slots") {
		if (member == mirror->members + NVL_RAID_MIRRORS_MAX)
			break;
		nvl_atomic_add(member->read_errors, nvl_saved_uint(slot, "read_errors", INT64_MAX));
		member++->failures += nvl_saved_uint(slot, "failures", INT64_MAX);
	}
	nvl_rd_run(mirror);
}

static void restore_mirror(struct nvl_bdev *bdev, struct nvl_reader saved)
{
	nvl_rd_call(rd_mirror_of(bdev), restore_at_home, &saved);
}

const struct nvl_bdev_handover nvl_rd_mirror_handover = {
	.pause = nvl_raid_pause,
	.resume = nvl_raid_resume,
	.save = save_mirror,
	.restore = restore_mirror,
};

static int read_saved_header(struct nvl_reader saved, struct rd_header *header, struct nvl_error *err)
{
	size_t len;
	const void *stored = nvl_saved_bytes(saved, "header", RD_HEADER_MAX, &len);
	uint8_t *bytes = calloc(1, RD_HEADER_MAX);

	if (!bytes)
		return nvl_fail_no_memory(err);

	int rc = nvl_rd_decode(memcpy(bytes, stored, len), header);

	free(bytes);
	return rc ? nvl_fail(err, EUCLEAN, "the header that was handed over cannot be read") : 0;
}

/* Only a member that was stale may be missing. */
static int place_members(struct rd_plan *plan, struct nvl_bdev *const *disks, unsigned count,
			 struct nvl_error *err)
{
	for (unsigned index = 0; index < plan->header.slot_count; index++) {
		struct rd_slot *slot = &plan->header.slots[index];

		for (unsigned i = 0; slot->state != RD_EMPTY && i < count; i++)
			if (disks[i] && nvl_uuid_equal(&disks[i]->uuid, &slot->disk))
				plan->disks[index] = disks[i];
		if (slot->state == RD_REBUILDING)
			slot->state = RD_STALE;
		if (plan->disks[index])
			plan->reactors = plan->disks[index]->reactors;
		else if (slot->state == RD_CURRENT)
			return nvl_fail(err, ENODEV, "its member in slot %u has not come back", index);
	}
	return plan->reactors ? 0 : nvl_fail(err, ENODEV, "none of its members has come back");
}

int nvl_raid_take_over(const struct nvl_raid_opts *opts, struct nvl_bdev *const *disks, unsigned count,
		       struct nvl_bdev **out, struct nvl_error *err)
{
	struct rd_plan *plan = calloc(1, sizeof(*plan));

	if (!plan)
		return nvl_fail_no_memory(err);

	int rc = read_saved_header(opts->saved, &plan->header, err);

	rc = rc ?: place_members(plan, disks, count, err);
	rc = rc ?: nvl_rd_open(opts, plan, out, err);
	free(plan);
	return rc;
}
