/* The layout of a new array. */
#include "raid/array.h"

#include "util/text.h"

#include <stdlib.h>

/* Small regions make a resync short, and large ones spare writes of the bitmap. */
#define REGIONS_WANTED 1024U
#define REGIONS_AT_FIRST_MAX (1U << 18)
#define REGION_SIZE_MIN MIB
#define REGION_SIZE_USUAL_MAX (64 * MIB)

static uint64_t room_on(const struct rd_header *header, const struct nvl_bdev *disk)
{
	uint64_t blocks = nvl_load(disk->blocks);

	blocks -= NVL_MIN(blocks, header->data_offset);
	return header->strip_blocks ? blocks - blocks % header->strip_blocks : blocks;
}

static uint64_t smallest_room(const struct rd_header *header, struct nvl_bdev *const *disks)
{
	uint64_t blocks = UINT64_MAX;

	for (unsigned slot = 0; slot < header->slot_count; slot++)
		if (disks[slot])
			blocks = NVL_MIN(blocks, room_on(header, disks[slot]));
	return blocks;
}

/* Without a superblock only the last member can grow, so that the layout stays the one that SPDK's
 * configuration describes. */
static void extend_concat(struct rd_header *header, struct nvl_bdev *const *disks, uint64_t blocks_max)
{
	bool may_append = !header->extent_count || header->flags & RD_HAS_SUPERBLOCK;

	for (unsigned slot = may_append ? 0 : header->slot_count - 1U; slot < header->slot_count; slot++) {
		uint64_t used = nvl_rd_slot_blocks(header, slot), room = room_on(header, disks[slot]);
		bool is_last = header->extent_count && header->extents[header->extent_count - 1].slot == slot;

		if (room <= used || room - used > blocks_max - header->blocks ||
		    (!is_last && header->extent_count == RD_EXTENTS_MAX))
			continue;
		if (!is_last)
			header->extents[header->extent_count++] = (struct rd_extent){ .slot = (uint8_t)slot };

		struct rd_extent *extent = &header->extents[header->extent_count - 1];

		extent->blocks = (extent->blocks + room - used) & ((UINT64_C(1) << 56) - 1);
		header->blocks += room - used;
	}
}

void nvl_rd_use_room(struct rd_header *header, struct nvl_bdev *const *disks)
{
	uint64_t blocks_max = INT64_MAX / header->block_size;
	unsigned data_members = header->level == NVL_RAID0 ? header->slot_count : 1;

	if (header->level == NVL_RAID_CONCAT) {
		extend_concat(header, disks, blocks_max);
		return;
	}
	nvl_assert(data_members);

	uint64_t room = NVL_MIN(smallest_room(header, disks), blocks_max / data_members);

	if (header->strip_blocks)
		room -= room % header->strip_blocks;
	if (header->region_blocks)
		room = NVL_MIN(room, header->region_blocks * NVL_RAID_REGIONS_MAX);
	header->member_blocks = NVL_MAX(header->member_blocks, room);
	header->blocks = header->member_blocks * data_members;
}

static int choose_regions(struct rd_header *header, uint64_t wanted, struct nvl_error *err)
{
	uint64_t size = header->blocks * header->block_size;

	if (!wanted) {
		wanted = NVL_MIN(NVL_MAX(size / REGIONS_WANTED, REGION_SIZE_MIN), REGION_SIZE_USUAL_MAX);
		wanted = NVL_MAX(wanted, size / REGIONS_AT_FIRST_MAX);
	}
	header->region_blocks = 1;
	while (header->region_blocks * header->block_size < NVL_MIN(wanted, RD_REGION_SIZE_MAX / 2))
		header->region_blocks *= 2;
	if (header->blocks > header->region_blocks * NVL_RAID_REGIONS_MAX)
		return nvl_fail(err, EINVAL, "raid bdev '%s' would have more than %u regions", header->name,
				NVL_RAID_REGIONS_MAX);
	return 0;
}

static int check_shape(const struct nvl_raid_opts *opts, struct nvl_bdev *const *disks, unsigned count,
		       struct nvl_error *err)
{
	bool is_mirror = opts->level == NVL_RAID1;
	unsigned present = 0;

	for (unsigned slot = 0; slot < count; slot++)
		present += disks[slot] != NULL;
	if (is_mirror && (count < 2 || count > NVL_RAID_MIRRORS_MAX))
		return nvl_fail(err, EINVAL, "a raid1 bdev has 2 to %u members", NVL_RAID_MIRRORS_MAX);
	if (!present || (!is_mirror && present < count))
		return nvl_fail(err, EINVAL, "raid bdev '%s' has too few members", opts->name);
	if (is_mirror && opts->strip_size)
		return nvl_fail(err, EINVAL, "a raid1 bdev has no strips, so its strip size must be 0");
	for (unsigned slot = 0; !is_mirror && slot < count; slot++)
		if (!nvl_is_power_of_2(opts->strip_size) || opts->strip_size % disks[slot]->block_size)
			return nvl_fail(err, EINVAL,
					"the strip size must be a power of 2, and whole blocks of %u bytes",
					disks[slot]->block_size);
	return 0;
}

static void begin_header(struct rd_header *header, const struct nvl_raid_opts *opts, uint32_t block_size)
{
	NVL_TEXT_COPY(header->name, opts->name);
	header->uuid = opts->uuid;
	if (nvl_uuid_is_null(&header->uuid))
		nvl_uuid_random(&header->uuid);
	header->flags = opts->has_superblock ? RD_HAS_SUPERBLOCK : 0;
	header->level = (uint16_t)opts->level;
	header->own_slot = RD_SIDE_SLOT;
	header->block_size = block_size;
	header->data_offset = opts->has_superblock ? rd_superblock_blocks(block_size) : 0;
	header->strip_blocks = opts->strip_size / block_size;
}

static int lay_out(struct rd_plan *plan, const struct nvl_raid_opts *opts, struct nvl_error *err)
{
	struct rd_header *header = &plan->header;
	unsigned first = 0;

	while (!plan->disks[first])
		first++;
	begin_header(header, opts, plan->disks[first]->block_size);
	plan->reactors = plan->disks[first]->reactors;
	for (unsigned slot = first; slot < header->slot_count; slot++) {
		const struct nvl_bdev *disk = plan->disks[slot];
		bool is_copy = slot > first && opts->copies_first && opts->level == NVL_RAID1;

		if (!disk)
			continue;

		int rc = nvl_bdev_check_unused(disk, err) ?: nvl_rd_check_idle(disk, err);

		rc = rc ?: nvl_rd_check_member(header, disk, NVL_MAX(header->strip_blocks, 1), err);
		if (rc)
			return rc;
		header->slots[slot] = (struct rd_slot){ .id = (uint32_t)nvl_rd_random(),
							.state = is_copy ? RD_STALE : RD_CURRENT,
							.rebuilt = is_copy ? 0 : RD_COMPLETE };
		nvl_rd_note_disk(&header->slots[slot], disk);
	}
	nvl_rd_use_room(header, plan->disks);
	if (opts->level == NVL_RAID_CONCAT && header->extent_count < header->slot_count)
		return nvl_fail(err, EINVAL, "raid bdev '%s' would have 8 EiB or more", opts->name);
	return opts->level == NVL_RAID1 ? choose_regions(header, opts->region_size, err) : 0;
}

int nvl_raid_create(const struct nvl_raid_opts *opts, struct nvl_bdev *const *disks, unsigned count,
		    struct nvl_bdev **out, struct nvl_error *err)
{
	int rc = nvl_rd_check_opts(opts, count, err) ?: check_shape(opts, disks, count, err);

	if (rc)
		return rc;

	struct rd_plan *plan = calloc(1, sizeof(*plan));

	if (!plan)
		return nvl_fail_no_memory(err);
	plan->is_new = plan->needs_header = true;
	plan->header.slot_count = (uint16_t)count;
	memcpy(plan->disks, disks, count * sizeof(struct nvl_bdev *));
	rc = lay_out(plan, opts, err) ?: nvl_rd_open(opts, plan, out, err);
	free(plan);
	return rc;
}
