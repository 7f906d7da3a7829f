#include "bdev/absent.h"

#include "util/text.h"

struct nvl_bdev_profile nvl_bdev_profile_of(const struct nvl_bdev *bdev)
{
	return (struct nvl_bdev_profile){ .uuid = bdev->uuid,
					  .blocks = bdev->blocks,
					  .block_size = bdev->block_size,
					  .physical_block_size = bdev->physical_block_size,
					  .atomic_write_size = bdev->atomic_write_size,
					  .discard_granularity = bdev->discard_granularity,
					  .read_only = nvl_load(bdev->read_only),
					  .is_thin = bdev->is_thin,
					  .unmapped_reads_zero = bdev->unmapped_reads_zero,
					  .shared = nvl_bdev_is_shared(bdev),
					  .has_other_hosts = nvl_bdev_has_other_hosts(bdev),
					  .writes_if_equal = nvl_bdev_writes_if_equal(bdev) };
}

bool nvl_bdev_profiles_equal(const struct nvl_bdev *one, const struct nvl_bdev *other)
{
	struct nvl_bdev_profile a = nvl_bdev_profile_of(one), b = nvl_bdev_profile_of(other);

	return nvl_uuid_equal(&a.uuid, &b.uuid) && a.blocks == b.blocks && a.block_size == b.block_size &&
	       a.physical_block_size == b.physical_block_size && a.atomic_write_size == b.atomic_write_size &&
	       a.discard_granularity == b.discard_granularity && a.read_only == b.read_only &&
	       a.is_thin == b.is_thin && a.unmapped_reads_zero == b.unmapped_reads_zero &&
	       a.shared == b.shared && a.has_other_hosts == b.has_other_hosts &&
	       a.writes_if_equal == b.writes_if_equal;
}

static int absent_open(struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	const struct nvl_bdev_profile *profile = bdev->context;

	bdev->context = NULL;
	bdev->uuid = profile->uuid;
	bdev->blocks = profile->blocks;
	bdev->block_size = profile->block_size ?: 512;
	bdev->physical_block_size = profile->physical_block_size;
	bdev->atomic_write_size = profile->atomic_write_size;
	bdev->discard_granularity = profile->discard_granularity;
	bdev->read_only = profile->read_only;
	bdev->is_thin = profile->is_thin;
	bdev->unmapped_reads_zero = profile->unmapped_reads_zero;
	bdev->opts.shared = profile->shared;
	bdev->has_other_hosts = profile->has_other_hosts;
	bdev->writes_if_equal = profile->writes_if_equal;
	bdev->is_unavailable = true;
	return 0;
}

static void absent_submit(struct nvl_bdev_io *io)
{
	nvl_bdev_complete(io, NVL_SC_PATH_ERROR);
}

const struct nvl_bdev_driver nvl_absent_driver = {
	.name = "absent",
	.size = sizeof(struct nvl_bdev),
	.channel_size = sizeof(struct nvl_bdev_channel),
	.open = absent_open,
	.submit = absent_submit,
};

int nvl_absent_create(const char *name, const struct nvl_bdev_profile *profile, struct nvl_reactors *reactors,
		      struct nvl_bdev **out, struct nvl_error *err)
{
	struct nvl_bdev_opts opts = { 0 };
	struct nvl_bdev_profile copy = *profile;

	NVL_TEXT_COPY(opts.name, name);
	return nvl_bdev_create(&nvl_absent_driver, &opts, &copy, reactors, out, err);
}
