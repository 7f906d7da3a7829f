/* A stand-in for a disk that is not there yet. It lets a namespace describe itself to hosts as it did before
 * a restart, so that they keep their block devices. It gets no I/O. */
#pragma once

#include "bdev/bdev.h"

/* All that hosts can learn about a disk. `blocks` is 0 if nothing is known. */
struct nvl_bdev_profile {
	struct nvl_uuid uuid;
	uint64_t blocks;
	uint32_t block_size, physical_block_size, atomic_write_size, discard_granularity;
	bool read_only, is_thin, unmapped_reads_zero, shared, has_other_hosts, writes_if_equal;
};

extern const struct nvl_bdev_driver nvl_absent_driver;

struct nvl_bdev_profile nvl_bdev_profile_of(const struct nvl_bdev *bdev);
bool nvl_bdev_profiles_equal(const struct nvl_bdev *one, const struct nvl_bdev *other);
int nvl_absent_create(const char *name, const struct nvl_bdev_profile *profile, struct nvl_reactors *reactors,
		      struct nvl_bdev **out, struct nvl_error *err);

static inline bool nvl_bdev_is_absent(const struct nvl_bdev *bdev)
{
	return bdev->driver == &nvl_absent_driver;
}

/* A stand-in that has been made available stands for a disk that is about to return from an upgrade. Hosts'
 * commands are held, but the hosts are told nothing. */
static inline bool nvl_bdev_is_returning(const struct nvl_bdev *bdev)
{
	return nvl_bdev_is_absent(bdev) && !nvl_load(bdev->is_unavailable);
}
