#include "raid/format.h"

#include "pdu/digest.h"

#define CHECKED_FROM offsetof(struct rd_header, version)

uint64_t nvl_rd_slot_blocks(const struct rd_header *header, unsigned slot)
{
	uint64_t blocks = header->member_blocks;

	for (unsigned i = 0; i < header->extent_count; i++)
		if (header->extents[i].slot == slot)
			blocks += header->extents[i].blocks;
	return blocks;
}

void nvl_rd_encode(const struct rd_header *header, unsigned own_slot, uint8_t *bytes)
{
	size_t extents_at = RD_FIXED_SIZE + header->slot_count * sizeof(struct rd_slot);
	uint32_t length = rd_header_length(header), version = RD_VERSION, crc;
	uint16_t slot = (uint16_t)own_slot;

	memcpy(bytes, header, extents_at);
	memcpy(bytes + extents_at, header->extents, length - extents_at);
	memcpy(bytes, RD_MAGIC, sizeof(header->magic)); /* NOLINT(bugprone-not-null-terminated-result) */
	memcpy(bytes + offsetof(struct rd_header, version), &version, sizeof(version));
	memcpy(bytes + offsetof(struct rd_header, length), &length, sizeof(length));
	memcpy(bytes + offsetof(struct rd_header, own_slot), &slot, sizeof(slot));
	crc = nvl_digest(bytes + CHECKED_FROM, length - CHECKED_FROM);
	memcpy(bytes + offsetof(struct rd_header, crc), &crc, sizeof(crc));
}

static bool is_sound_mirror(const struct rd_header *header)
{
	bool has_current = false;

	if (header->slot_count < 2 || header->slot_count > NVL_RAID_MIRRORS_MAX || header->extent_count ||
	    header->strip_blocks || header->member_blocks != header->blocks)
		return false;
	if (!nvl_is_power_of_2(header->region_blocks) ||
	    header->region_blocks > RD_REGION_SIZE_MAX / header->block_size ||
	    header->blocks > header->region_blocks * NVL_RAID_REGIONS_MAX)
		return false;
	for (unsigned i = 0; i < header->slot_count; i++) {
		const struct rd_slot *slot = &header->slots[i];
		bool is_complete = slot->rebuilt == RD_COMPLETE;

		if (slot->state > RD_SEPARATE || (!is_complete && slot->rebuilt > rd_region_count(header)) ||
		    (slot->state == RD_CURRENT && (!is_complete || slot->flags & RD_RETIRED)))
			return false;
		has_current |= slot->state == RD_CURRENT;
	}
	return has_current;
}

static bool are_sound_extents(const struct rd_header *header)
{
	bool is_used[NVL_RAID_MEMBERS_MAX] = { false };
	uint64_t blocks = 0;

	for (unsigned i = 0; i < header->extent_count; i++) {
		const struct rd_extent *extent = &header->extents[i];

		if (extent->slot >= header->slot_count || !extent->blocks ||
		    extent->blocks > header->blocks - blocks || extent->blocks % header->strip_blocks)
			return false;
		blocks += extent->blocks;
		is_used[extent->slot] = true;
	}
	return blocks == header->blocks && !header->member_blocks &&
	       !memchr(is_used, false, header->slot_count);
}

static bool is_sound_stripe(const struct rd_header *header)
{
	if (header->region_blocks || header->strip_blocks > header->blocks ||
	    !nvl_is_power_of_2(header->strip_blocks * header->block_size))
		return false;
	for (unsigned i = 0; i < header->slot_count; i++)
		if (header->slots[i].state != RD_CURRENT)
			return false;
	if (header->level == NVL_RAID_CONCAT)
		return are_sound_extents(header);
	return !header->extent_count && header->blocks % header->slot_count == 0 &&
	       header->member_blocks == header->blocks / header->slot_count &&
	       header->member_blocks % header->strip_blocks == 0;
}

static bool is_sound(const struct rd_header *header)
{
	uint32_t block_size = header->block_size;
	bool has_superblock = header->flags & RD_HAS_SUPERBLOCK;

	if (header->level > NVL_RAID_CONCAT || !block_size || block_size % RD_SECTOR ||
	    block_size > NVL_BDEV_BLOCK_MAX || header->flags >= 2 * RD_SUPERSEDED)
		return false;
	if (!header->name[0] || !memchr(header->name, 0, sizeof(header->name)) ||
	    nvl_uuid_is_null(&header->uuid))
		return false;
	if (header->own_slot != RD_SIDE_SLOT && (!has_superblock || header->own_slot >= header->slot_count))
		return false;
	if (!header->stamp.generation || header->stamp.generation > INT64_MAX || !header->blocks ||
	    header->blocks > INT64_MAX / block_size ||
	    header->data_offset != (has_superblock ? rd_superblock_blocks(block_size) : 0))
		return false;
	return header->level == NVL_RAID1 ? is_sound_mirror(header) : is_sound_stripe(header);
}

int nvl_rd_decode(const uint8_t *bytes, struct rd_header *header)
{
	memset(header, 0, sizeof(*header));
	memcpy(header, bytes, RD_FIXED_SIZE);
	if (memcmp(header->magic, RD_MAGIC, sizeof(header->magic)) != 0)
		return -ENOENT;
	if (header->length < RD_FIXED_SIZE || header->length > RD_HEADER_MAX ||
	    header->crc != nvl_digest(bytes + CHECKED_FROM, header->length - CHECKED_FROM))
		return -EUCLEAN;
	if (header->version > RD_VERSION)
		return -ENOTSUP;
	if (!header->version || !header->slot_count || header->slot_count > NVL_RAID_MEMBERS_MAX ||
	    header->extent_count > RD_EXTENTS_MAX || header->length != rd_header_length(header))
		return -EUCLEAN;

	size_t slots_len = header->slot_count * sizeof(struct rd_slot);

	memcpy(header->slots, bytes + RD_FIXED_SIZE, slots_len);
	memcpy(header->extents, bytes + RD_FIXED_SIZE + slots_len,
	       header->extent_count * sizeof(struct rd_extent));
	return is_sound(header) ? 0 : -EUCLEAN;
}

int nvl_rd_decode_newer(const uint8_t *const copies[2], struct rd_header *header, unsigned *older)
{
	int first = copies[0] ? nvl_rd_decode(copies[0], header) : -ENOENT;
	uint64_t generation = first ? 0 : header->stamp.generation;
	int second = copies[1] ? nvl_rd_decode(copies[1], header) : -ENOENT;

	*older = 0;
	/* A newer release may have been stopped between its two writes. */
	if (first == -ENOTSUP || second == -ENOTSUP)
		return -ENOTSUP;
	if (!second && header->stamp.generation >= generation)
		return 0;
	if (first)
		return first == -ENOENT ? second : first;
	*older = 1;
	return nvl_rd_decode(copies[0], header);
}

static uint32_t crc_of_sector(const struct nvl_uuid *array, uint32_t index, const uint8_t *sector)
{
	uint32_t crc = nvl_digest_continue(nvl_digest(array, sizeof(*array)), &index, sizeof(index));

	return nvl_digest_continue(crc, sector, RD_SECTOR_REGIONS / 8);
}

void nvl_rd_seal_sector(const struct nvl_uuid *array, uint32_t index, uint8_t *sector)
{
	uint32_t crc = crc_of_sector(array, index, sector);

	memcpy(sector + RD_SECTOR_REGIONS / 8, &crc, sizeof(crc));
}

bool nvl_rd_sector_is_sound(const struct nvl_uuid *array, uint32_t index, const uint8_t *sector)
{
	uint32_t crc = crc_of_sector(array, index, sector);

	return !memcmp(sector + RD_SECTOR_REGIONS / 8, &crc, sizeof(crc));
}

enum rd_kinship nvl_rd_kinship(const struct rd_header *newest, const struct rd_header *member)
{
	if (!nvl_uuid_equal(&newest->uuid, &member->uuid) || member->own_slot >= newest->slot_count)
		return RD_STRANGER;

	const struct rd_slot *slot = &newest->slots[member->own_slot];
	struct rd_stamp stamp = member->stamp;
	bool is_held_session = stamp.session == slot->held.session;
	bool is_offered_session = stamp.session == slot->offered.session;

	if (slot->state == RD_EMPTY || slot->id != member->slots[member->own_slot].id)
		return RD_STRANGER;
	if (stamp.generation < slot->held.generation)
		return is_held_session || !(member->flags & RD_WAS_FORCED) ? RD_OLD_COPY : RD_DIVERGED;
	if (stamp.generation == slot->held.generation)
		return is_held_session ? RD_ANCESTOR : RD_DIVERGED;
	return is_offered_session && stamp.generation <= slot->offered.generation ? RD_ANCESTOR : RD_DIVERGED;
}

void nvl_rd_fill_label(const struct rd_header *header, struct nvl_raid_label *label)
{
	*label = (struct nvl_raid_label){ .uuid = header->uuid,
					  .level = header->level,
					  .has_superblock = header->flags & RD_HAS_SUPERBLOCK,
					  .slot_count = header->slot_count,
					  .slot = NVL_MIN(header->own_slot, header->slot_count),
					  .block_size = header->block_size,
					  .strip_size = header->strip_blocks * header->block_size,
					  .size = header->blocks * header->block_size,
					  .generation = header->stamp.generation };
	memcpy(label->name, header->name, sizeof(label->name));
	for (unsigned slot = 0; slot < header->slot_count; slot++)
		label->has_remote_member |= header->slots[slot].flags & RD_REMOTE;
	label->was_remote = label->slot < label->slot_count && header->slots[label->slot].flags & RD_REMOTE;
}
