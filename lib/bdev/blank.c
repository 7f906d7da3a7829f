#include "bdev/blank.h"

#include "bdev/blocking.h"
#include "bdev/file.h"

#include <stdlib.h>
#include <unistd.h>

#define SAMPLE_SIZE (64 * KIB)
/* So few that a hard disk seeks for less than a second. */
#define EVEN_SAMPLES 60U
#define FILE_SAMPLES (16 * MIB / SAMPLE_SIZE)

struct search {
	struct nvl_bdev *bdev;
	bool (*counts)(uint64_t offset, const void *arg);
	const void *arg;
	uint64_t size, timeout;
	struct nvl_error *err;
	int rc;
	bool has_found;
	uint8_t data[MIB];
};

/* Returns where the read has ended. After a find or a failure that is the end of the disk. */
static uint64_t look_at(struct search *search, uint64_t offset, uint64_t len)
{
	uint32_t block_size = search->bdev->block_size;

	offset -= offset % block_size;
	if (search->rc || search->has_found || offset >= search->size)
		return search->size;
	len = NVL_MIN(NVL_MAX(len - len % block_size, block_size), search->size - offset);
	search->rc = nvl_bdev_read(search->bdev, offset, search->data, len, search->timeout, search->err);

	uint64_t first = search->rc ? len : 0;

	while (first < len && nvl_all_zero(search->data + first, block_size))
		first += block_size;
	search->has_found = first < len && (!search->counts || search->counts(offset + first, search->arg));
	return offset + len;
}

/* Returns -1 unless the disk has the bytes of a regular file, at the same offsets. */
static int file_of(struct nvl_bdev *bdev)
{
	while (bdev->driver->passes_flags_down)
		bdev = nvl_bdev_lower(bdev, 0);

	bool is_file_disk = bdev->driver->open == nvl_file_open;

	return is_file_disk && !nvl_file_of(bdev)->is_device ? nvl_file_of(bdev)->fd : -1;
}

/* Returns true if that has covered all of the file. */
static bool look_between_holes(struct search *search, int fd)
{
	uint64_t at = 0;

	for (unsigned i = 0; i < FILE_SAMPLES && at < search->size; i++) {
		off_t data = lseek(fd, (off_t)at, SEEK_DATA);

		if (data < 0)
			return errno == ENXIO;
		at = look_at(search, (uint64_t)data, SAMPLE_SIZE);
	}
	return at >= search->size;
}

/* Most users of a disk fill it from the start, so the samples are denser there. */
static void take_samples(struct search *search)
{
	uint64_t last_piece = MIB - MIB % search->bdev->block_size;

	look_at(search, 0, MIB);
	look_at(search, search->size - NVL_MIN(search->size, last_piece), last_piece);
	for (uint64_t offset = MIB; offset < search->size; offset *= 2)
		look_at(search, offset, SAMPLE_SIZE);
	for (unsigned i = 1; i <= EVEN_SAMPLES; i++)
		look_at(search, search->size / (EVEN_SAMPLES + 1) * i, SAMPLE_SIZE);
}

int nvl_bdev_seems_blank_where(struct nvl_bdev *bdev, bool (*counts)(uint64_t offset, const void *arg),
			       const void *arg, uint64_t timeout, bool *is_blank, struct nvl_error *err)
{
	struct search *search = calloc(1, sizeof(*search));
	int fd = file_of(bdev);

	if (!search)
		return nvl_fail_no_memory(err);
	search->bdev = bdev;
	search->counts = counts;
	search->arg = arg;
	search->size = nvl_load(bdev->blocks) * bdev->block_size;
	search->timeout = timeout;
	search->err = err;
	if (fd < 0 || !look_between_holes(search, fd))
		take_samples(search);

	int rc = search->rc;

	*is_blank = !rc && !search->has_found;
	free(search);
	return rc;
}

int nvl_bdev_seems_blank(struct nvl_bdev *bdev, uint64_t timeout, bool *is_blank, struct nvl_error *err)
{
	return nvl_bdev_seems_blank_where(bdev, NULL, NULL, timeout, is_blank, err);
}
