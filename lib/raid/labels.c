/* Reading and writing headers with blocking calls. An open mirror writes its own; see rounds.c. */
#include "raid/array.h"

#include <stdlib.h>

static bool has_room(const struct nvl_bdev *disk)
{
	return nvl_load(disk->blocks) >= rd_superblock_blocks(disk->block_size);
}

static int explain(const struct nvl_bdev *disk, int rc, struct nvl_error *err)
{
	const char *name = disk->opts.name;

	if (rc == -ENOTSUP)
		return nvl_fail(err, ENOTSUP, "bdev '%s' belongs to an array of a newer release of nvlane",
				name);
	if (rc == -EUCLEAN)
		return nvl_fail(err, EUCLEAN, "both copies of the array's header on bdev '%s' are damaged",
				name);
	return rc ? nvl_fail(err, ENOENT, "bdev '%s' holds no array's header", name) : 0;
}

int nvl_rd_read_header(struct nvl_bdev *disk, uint64_t timeout, struct rd_header *header, unsigned *older,
		       struct nvl_error *err)
{
	if (!has_room(disk))
		return explain(disk, -ENOENT, err);

	uint64_t len = rd_whole_blocks(RD_HEADER_MAX, disk->block_size);
	uint8_t *bytes = malloc(2 * len);
	const uint8_t *copies[2] = { NULL };
	int failure = 0;

	if (!bytes)
		return nvl_fail_no_memory(err);
	for (unsigned copy = 0; copy < 2 && (!failure || failure == -EIO); copy++) {
		int rc = nvl_bdev_read(disk, rd_header_offset(copy, disk->block_size), bytes + copy * len,
				       len, timeout, err);

		failure = rc ?: failure;
		copies[copy] = rc ? NULL : bytes + copy * len;
	}

	int rc = nvl_rd_decode_newer(copies, header, older);

	free(bytes);
	if (failure && (rc || failure != -EIO))
		return failure;
	if (!rc && header->own_slot != RD_SIDE_SLOT && header->block_size != disk->block_size)
		return nvl_fail(err, EUCLEAN, "bdev '%s' has blocks of %u bytes, but had %u in array '%s'",
				disk->opts.name, disk->block_size, header->block_size, header->name);
	return explain(disk, rc, err);
}

int nvl_rd_write_header(struct nvl_bdev *disk, uint64_t timeout, const struct rd_header *header,
			unsigned slot, struct nvl_error *err)
{
	uint64_t len = rd_whole_blocks(RD_HEADER_MAX, disk->block_size);
	struct rd_header *scratch = malloc(len);
	unsigned older = 0;

	if (!scratch)
		return nvl_fail_no_memory(err);

	int rc = nvl_rd_read_header(disk, timeout, scratch, &older, err);

	if (rc != -ETIMEDOUT)
		rc = 0;
	memset(scratch, 0, len);
	nvl_rd_encode(header, slot, (uint8_t *)scratch);
	for (unsigned i = 0; i < 2 && !rc; i++)
		rc = nvl_bdev_write(disk, rd_header_offset(older ^ i, disk->block_size), scratch, len,
				    timeout, err)
			     ?: nvl_bdev_flush(disk, timeout, err);
	free(scratch);
	return rc;
}

int nvl_raid_probe(struct nvl_bdev *disk, uint64_t timeout, struct nvl_raid_label *label,
		   struct nvl_error *err)
{
	struct rd_header *header = malloc(sizeof(*header));
	int rc = header ? nvl_rd_read_header(disk, timeout, header, &(unsigned){ 0 }, err)
			: nvl_fail_no_memory(err);

	if (!rc)
		nvl_rd_fill_label(header, label);
	free(header);
	return rc;
}

/* A disk that has lost earlier writes fails one flush for that, which says nothing about this one. */
int nvl_raid_erase(struct nvl_bdev *disk, uint64_t timeout, struct nvl_error *err)
{
	uint64_t len = rd_superblock_blocks(disk->block_size) * disk->block_size;
	int rc = has_room(disk) ? -EIO : 0;

	for (unsigned attempt = 0; attempt < 2 && rc == -EIO; attempt++)
		rc = nvl_bdev_clear(disk, NVL_BDEV_ZERO, 0, len, timeout, err)
			     ?: nvl_bdev_flush(disk, timeout, err);
	return rc;
}
