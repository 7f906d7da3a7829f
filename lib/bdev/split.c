#include "bdev/split.h"

#include "bdev/stack.h"

struct part {
	struct nvl_bdev base;
	uint64_t offset; /* in bytes */
};

uint64_t nvl_part_offset_blocks(const struct nvl_bdev *part)
{
	return nvl_container_of(part, struct part, base)->offset / part->block_size;
}

/* The disk below promises a unit only for aligned I/O, so a part that begins elsewhere has a smaller one. */
static uint32_t aligned_unit(const struct part *part, uint32_t unit)
{
	return unit && part->offset % unit ? 0 : unit;
}

static int part_open(struct nvl_bdev *bdev, struct nvl_error *err)
{
	struct part *part = nvl_container_of(bdev, struct part, base);
	uint64_t offset_blocks = ((const struct nvl_part_opts *)bdev->opts.whole)->offset_blocks;
	char text[NVL_UUID_TEXT_SIZE];

	bdev->opts.whole = NULL;
	/* Hosts store the UUID, so the text that it is derived from must never change. */
	nvl_uuid_derive(&bdev->uuid, "nvlane part of %s at %" PRIu64 " for %" PRIu64,
			nvl_uuid_format(&nvl_bdev_lower(bdev, 0)->uuid, text), offset_blocks,
			bdev->opts.num_blocks);

	int rc = nvl_stack_open(bdev, err);

	part->offset = offset_blocks * bdev->block_size;
	bdev->blocks = bdev->opts.num_blocks;
	bdev->keeps_size = true;
	bdev->physical_block_size = aligned_unit(part, bdev->physical_block_size);
	bdev->atomic_write_size = aligned_unit(part, bdev->atomic_write_size);
	bdev->discard_granularity = aligned_unit(part, bdev->discard_granularity);
	return rc;
}

static void part_submit(struct nvl_bdev_io *upper)
{
	const struct nvl_bdev *bdev = upper->channel->bdev;
	uint64_t offset = nvl_container_of(bdev, struct part, base)->offset;
	uint64_t size_below = nvl_load(nvl_bdev_lower(bdev, 0)->blocks) * bdev->block_size;
	bool has_range = upper->op != NVL_BDEV_FLUSH;

	if (unlikely(has_range && offset + upper->offset + upper->len > size_below)) { /* it has shrunk */
		nvl_bdev_complete(upper, NVL_SC_LBA_OUT_OF_RANGE | NVL_SC_DNR);
		return;
	}

	struct nvl_stack_io *io = nvl_stack_begin(upper);

	if (!io)
		return;
	io->lower.offset += has_range ? offset : 0;
	nvl_stack_pass_down(io);
}

static const struct nvl_param part_params[] = {
	NVL_BDEV_OPT(TEXT, base_bdev_name, .flags = NVL_NAMES_DISK, .help = "The disk below it"),
	NVL_PARAMS_END,
};

const struct nvl_bdev_driver nvl_part_driver = {
	.name = "split",
	.product = "Split Disk",
	.params = part_params,
	.size = sizeof(struct part),
	.channel_size = sizeof(struct nvl_stack_channel),
	.open = part_open,
	.close_channel = nvl_stack_close_channel,
	.submit = part_submit,
};
